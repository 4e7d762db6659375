"""Single ops from each family, on small and large matrices, contiguous and transposed. Both engines share a process."""

import importlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

SIZES = {"small": (16, 32), "large": (1024, 2048)}

# Of the engine, two float matrices, and a matrix of valid indices for either dimension.
OPS: dict[str, Callable[[Any, Any, Any, Any], Any]] = {
    "add": lambda t, a, b, i: a + b,
    "add_": lambda t, a, b, i: a.add_(b),
    "mul scalar": lambda t, a, b, i: a * 2.5,
    "add broadcast": lambda t, a, b, i: a + b[0],
    "add int64": lambda t, a, b, i: i + i,
    "compare": lambda t, a, b, i: a > b,
    "where": lambda t, a, b, i: t.where(a > 0, a, b),
    "clamp": lambda t, a, b, i: a.clamp(-1, 1),
    "exp": lambda t, a, b, i: a.exp(),
    "sin": lambda t, a, b, i: a.sin(),
    "pow": lambda t, a, b, i: a.abs() ** 1.7,
    "gelu": lambda t, a, b, i: t.nn.functional.gelu(a),
    "softmax": lambda t, a, b, i: a.softmax(-1),
    "layer_norm": lambda t, a, b, i: t.nn.functional.layer_norm(a, a.shape[1:]),
    "cross_entropy": lambda t, a, b, i: t.nn.functional.cross_entropy(a, i[:, 0]),
    "dropout": lambda t, a, b, i: t.nn.functional.dropout(a, 0.1),
    "sum": lambda t, a, b, i: a.sum(),
    "sum(0)": lambda t, a, b, i: a.sum(0),
    "mean(1)": lambda t, a, b, i: a.mean(1),
    "var(1)": lambda t, a, b, i: a.var(1),
    "norm": lambda t, a, b, i: a.norm(),
    "max(1)": lambda t, a, b, i: a.max(1),
    "argmax": lambda t, a, b, i: a.argmax(1),
    "cumsum": lambda t, a, b, i: a.cumsum(1),
    "sort": lambda t, a, b, i: a.sort(1),
    "topk": lambda t, a, b, i: a.topk(5),
    "clone": lambda t, a, b, i: a.clone(),
    "contiguous": lambda t, a, b, i: a.t().contiguous(),
    "to bfloat16": lambda t, a, b, i: a.bfloat16(),
    "to int64": lambda t, a, b, i: a.long(),
    "zeros_like": lambda t, a, b, i: t.zeros_like(a),
    "randn_like": lambda t, a, b, i: t.randn_like(a),
    "view": lambda t, a, b, i: a.unsqueeze(0),
    "slice": lambda t, a, b, i: a[1:, ::2],
    "cat": lambda t, a, b, i: t.cat([a, b], 1),
    "flip": lambda t, a, b, i: a.flip(1),
    "pad": lambda t, a, b, i: t.nn.functional.pad(a, (1, 2, 3, 4)),
    "index rows": lambda t, a, b, i: a[i[:, 0]],
    "mask": lambda t, a, b, i: a[b > 0],
    "gather": lambda t, a, b, i: a.gather(1, i),
    "scatter_add": lambda t, a, b, i: a.scatter_add(1, i, b),
    "index_add": lambda t, a, b, i: a.index_add(0, i[:, 0], b),
    "mm": lambda t, a, b, i: a @ b.t(),
    "mv": lambda t, a, b, i: a @ b[0],
    "max_pool2d": lambda t, a, b, i: t.nn.functional.max_pool2d(a.unflatten(0, (1, 8, -1)), 2),
    "avg_pool2d": lambda t, a, b, i: t.nn.functional.avg_pool2d(a.unflatten(0, (1, 8, -1)), 2),
    "nearest": lambda t, a, b, i: t.nn.functional.interpolate(a.unflatten(0, (1, 8, -1)), scale_factor=2),
    "bilinear": lambda t, a, b, i: t.nn.functional.interpolate(a.unflatten(0, (1, 8, -1)), None, 1.5, "bilinear"),
    "rfft": lambda t, a, b, i: t.fft.rfft(a),
}


def _operands(engine: Any, shape: tuple[int, int], transposed: bool, device: str) -> list[Any]:
    rng = np.random.default_rng(0)
    arrays = [*rng.standard_normal((2, *shape), np.float32), rng.integers(0, min(shape), shape)]
    tensors = [engine.tensor(array, device=device) for array in arrays]
    return [each.t().contiguous().t() for each in tensors] if transposed else tensors


def _seconds(call: Callable[[], Any], finish: Callable[[], None], repeats: int) -> float:
    call()
    time.sleep(0.02)  # lets the other engine's threads stop spinning
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.05:
        started = time.perf_counter()
        for _ in range(repeats):
            call()
        finish()
        times.append(time.perf_counter() - started)
    return min(times) / repeats


def sweep(names: list[str], device: str) -> Iterator[tuple[str, list[tuple[float, float]]]]:
    """For each op, PyTorch's time and ours: small, small transposed, large, large transposed."""
    engines = [importlib.import_module(name) for name in ("torch", "flowcompat")]
    for name in names:
        pairs = []
        for size, shape in SIZES.items():
            for transposed in (False, True):
                pair = []
                for engine in engines:
                    call = partial(OPS[name], engine, *_operands(engine, shape, transposed, device))
                    finish = engine.get_device_module(device).synchronize
                    pair.append(_seconds(call, finish, 100 if size == "small" else 1))
                pairs.append((pair[0], pair[1]))
        yield name, pairs
