"""Times one case on one engine, in a process of its own, and prints the figures as JSON."""

import importlib
import json
import resource
import statistics
import sys
import time
from typing import Any

from benchmarks import architectures, programs

CASES = programs.CASES | architectures.CASES
SECONDS = 1.5


def measure(name: str, engine: str, device: str) -> dict[str, Any]:
    started = time.perf_counter()
    if engine == "flowcompat":
        importlib.import_module("mock_torch").enable()
    importlib.import_module("torch").manual_seed(0)
    step = CASES[name](device)
    result = step().detach().cpu().numpy().ravel()
    first = time.perf_counter() - started
    step()
    times: list[float] = []
    while len(times) < 3 or sum(times) < SECONDS:
        started = time.perf_counter()
        step().detach().cpu()
        times.append(time.perf_counter() - started)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    sample = result[:: result.size // 500 + 1].tolist()
    return {"step": statistics.median(times), "first": first, "memory": peak, "sample": sample}


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
