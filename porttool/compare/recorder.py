"""Runs a script on whatever `import torch` gives, and records what passes through its modules."""

import functools
import os
import random
import runpy
import sys
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from porttool.compare.recording import (
    INPUT,
    INPUT_GRADIENT,
    OUTPUT,
    OUTPUT_GRADIENT,
    PARAMETER_GRADIENT,
    ROUNDING,
    Entry,
    Recording,
    load,
    near_zero,
    sketch,
)


class Recorder:
    """Hooks on every module, which fill `recording`."""

    def __init__(self, recording: Recording, reference: list[Entry]) -> None:
        self._twins = {entry.key: entry for entry in reference}
        self._recording = recording
        self._alive: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._paths: dict[int, str] = {}
        self._roots: Counter[str] = Counter()
        self._calls: Counter[tuple[str, str]] = Counter()
        self._watched: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        torch.nn.modules.module.register_module_forward_pre_hook(self._before)
        torch.nn.modules.module.register_module_forward_hook(self._after)

    def _before(self, module: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if self._recording.truncated:
            return None
        where = self._begin(module, INPUT)
        for part, tensor in _tensors(args):
            self._add(*where, INPUT, part, tensor)
        if not torch.is_grad_enabled():
            return None
        # A hook on the tensor itself would see the gradients of all its users added up. On a view it sees this one's.
        views = {}
        for index, tensor in enumerate(args):
            if type(tensor) is torch.Tensor and tensor.requires_grad and id(tensor) not in views:
                keep = getattr(module, "inplace", False) or getattr(tensor, "__dict__", None)
                views[id(tensor)] = tensor if keep else tensor.view_as(tensor)
                views[id(tensor)].register_hook(functools.partial(self._add, *where, INPUT_GRADIENT, str(index)))
        return tuple(views.get(id(each), each) for each in args)

    def _after(self, module: Any, args: tuple[Any, ...], output: Any) -> None:
        if self._recording.truncated:
            return
        where = self._begin(module, OUTPUT)
        for part, tensor in _tensors(output):
            self._add(*where, OUTPUT, part, tensor)
            if tensor.grad_fn is not None:
                tensor.register_hook(functools.partial(self._add, *where, OUTPUT_GRADIENT, part))
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.requires_grad and id(parameter) not in self._watched:
                self._watched[id(parameter)] = parameter
                parameter.register_hook(functools.partial(self._add_parameter_gradient, *where[:2], name))

    def _begin(self, module: Any, kind: str) -> tuple[str, str, int]:
        """The module's path and class, and which of its calls this is."""
        if id(module) not in self._alive:
            root = type(module).__name__
            self._roots[root] += 1
            prefix = root if self._roots[root] == 1 else f"{root}#{self._roots[root]}"
            for path, each in module.named_modules(prefix=prefix):
                if id(each) not in self._alive:
                    self._alive[id(each)], self._paths[id(each)] = each, path
        path = self._paths[id(module)]
        self._calls[path, kind] += 1
        return path, type(module).__name__, self._calls[path, kind]

    def _add_parameter_gradient(self, path: str, layer: str, name: str, gradient: Any) -> None:
        self._calls[path, f".{name}"] += 1
        self._add(path, layer, self._calls[path, f".{name}"], PARAMETER_GRADIENT, name, gradient)

    def _add(self, path: str, layer: str, call: int, kind: str, part: str, tensor: Any) -> None:
        recording = self._recording
        recording.truncated |= len(recording.entries) >= recording.limit
        if recording.truncated or tensor is None or tensor.is_meta:
            return
        try:
            plain = tensor.detach().to_dense().cpu() if tensor.is_sparse else tensor.detach().cpu()
            is_narrow = plain.is_floating_point() and plain.element_size() < 4
            values = (plain.float() if is_narrow else plain.resolve_conj()).numpy()
        except (RuntimeError, TypeError):
            return  # it has no values of its own, as under vmap
        summary, non_finite = sketch(values)
        dtype = str(tensor.dtype).rpartition(".")[2]
        meets_kinks = kind in (INPUT, OUTPUT) and tensor.requires_grad and tensor.is_floating_point()
        small = near_zero(values) if meets_kinks else []
        entry = Entry(path, layer, kind, part, call, list(tensor.shape), dtype, non_finite, small)
        recording.entries.append(entry)
        recording.sketches.append(summary)
        twin = self._twins.get(entry.key)
        if meets_kinks and twin and twin.shape == entry.shape:
            _take_same_side_of_zero(tensor, values, twin)


def _take_same_side_of_zero(tensor: Any, values: np.ndarray, twin: Entry) -> None:
    """One value that rounds to -1e-8 here and 1e-8 there would flip a ReLU, and change every gradient before it."""
    for place, wanted in twin.near_zero:
        found = float(values.flat[place])
        if found * wanted < 0 and abs(found) < ROUNDING * np.abs(values).max():
            tensor.data[tuple(map(int, np.unravel_index(place, values.shape)))] = wanted


def _tensors(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(item, f"{path}.{key}" if path else str(key))


def main() -> None:
    """Takes the recording's path, the other run's or nothing, the seed, the limit, the script and its arguments."""
    _, out, reference, seed, limit, *sys.argv = sys.argv
    engine = "flowcompat" if torch.__name__ == "flowcompat" else "PyTorch"
    recording = Recording(f"{engine} {torch.__version__}", int(seed), int(limit), [], [])
    Recorder(recording, load(Path(reference)).entries if reference else [])
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(recording.seed)
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    process = os.getpid()
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            recording.failure = f"{type(error).__name__}: {error}"
        raise
    finally:
        if os.getpid() == process:
            recording.save(Path(out))


if __name__ == "__main__":
    main()
