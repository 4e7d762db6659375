"""What a pickle may name under `weights_only`, and what it may do with each name."""

from __future__ import annotations

import argparse
import collections
import datetime
import decimal
import functools
import types
from collections.abc import Callable, Iterable
from contextlib import ContextDecorator
from dataclasses import dataclass
from typing import Any

import numpy as np

import flowcompat as flow
from flowcompat.serialization import names, numpy_values, rebuild
from flowcompat.serialization.errors import Malformed
from flowcompat.serialization.names import Name
from flowcompat.version import TorchVersion

SafeGlobal = Callable[..., Any] | tuple[Callable[..., Any], str]

_added: dict[SafeGlobal, None] = {}


@dataclass(frozen=True)
class Permit:
    """The value that a name stands for. With none of the options it can be stored, but not used."""

    value: Any
    call: Callable[..., Any] | None = None  # runs when the pickle calls the value
    create: Callable[..., Any] | None = None  # runs when the pickle asks for a bare instance
    stateful: bool = False  # what those return may be given attributes and items
    trusted: bool = False  # the user vouches for it, so pickle's ordinary rules apply


def _guarded(value: Any, *accepted: type, stateful: bool = False) -> Permit:
    """Permit calls with arguments of the accepted types, which rules out `bytearray(10**12)` and its like."""

    def call(*arguments: Any) -> Any:
        for argument in arguments:
            if not isinstance(argument, accepted):
                raise Malformed(f"it passes a {type(argument).__name__} to {value.__name__}")
        return value(*arguments)

    return Permit(value, call, call, stateful)


def _blank(kind: type) -> Permit:
    """Permit instances that are filled in from the file, with no constructor run."""
    return Permit(kind, create=lambda: object.__new__(kind), stateful=True)


def _latin1(text: Any, encoding: Any) -> bytes:
    if encoding not in ("latin1", "latin-1"):
        raise Malformed("it asks for a codec other than latin1")
    return str.encode(text, "latin1")


def _bytearray(data: Any = b"", encoding: Any = None) -> bytearray:
    return bytearray(memoryview(data) if encoding is None else _latin1(data, encoding))


@functools.cache
def _fixed_permits() -> dict[Name, Permit]:
    nothing = type(None)
    permits = {name: Permit(kind) for name, kind in names.STORAGE_NAMES.items()}
    permits |= {name: Permit(function, function) for name, function in (names.REBUILDERS | names.LACKING).items()}
    permits |= {name: _guarded(kind, str) for name, kind in names.PATHS.items()}
    permits |= {("builtins", kind.__name__): Permit(kind) for kind in (bool, int, float, str, tuple, list, dict)}
    for permit in (
        _guarded(set, list),
        _guarded(frozenset, list),
        _guarded(bytes),
        _guarded(complex, int, float),
        _guarded(range, int),
        _guarded(slice, int, nothing),
        Permit(bytearray, _bytearray),
        _guarded(collections.OrderedDict, list, stateful=True),
        _guarded(collections.Counter, dict, stateful=True),
        _guarded(collections.defaultdict, type, nothing, stateful=True),
        _guarded(collections.deque, list, tuple, int, nothing, stateful=True),
        _guarded(types.SimpleNamespace, stateful=True),
        _blank(argparse.Namespace),
        _guarded(datetime.date, bytes),
        _guarded(datetime.time, bytes, datetime.timezone),
        _guarded(datetime.datetime, bytes, datetime.timezone),
        _guarded(datetime.timedelta, int),
        _guarded(datetime.timezone, datetime.timedelta, str),
        _guarded(decimal.Decimal, str),
        Permit(np.ndarray),
        Permit(np.dtype, numpy_values.dtype),
        *(Permit(kind) for kind in set(np.sctypeDict.values())),
    ):
        permits[permit.value.__module__, permit.value.__name__] = permit
    for core in ("numpy.core", "numpy._core"):
        permits[f"{core}.multiarray", "_reconstruct"] = Permit(numpy_values.array, numpy_values.array)
        permits[f"{core}.multiarray", "scalar"] = Permit(numpy_values.scalar, numpy_values.scalar)
        permits[f"{core}.numeric", "_frombuffer"] = Permit(numpy_values.from_buffer, numpy_values.from_buffer)
    return permits | {
        ("_codecs", "encode"): Permit(_latin1, _latin1),
        ("torch", "Size"): _guarded(flow.Size, tuple, list),
        ("torch", "device"): _guarded(flow.device, str, int),
        ("torch", "Tensor"): Permit(flow.Tensor),
        ("torch.nn.parameter", "Parameter"): Permit(flow.nn.Parameter, rebuild.parameter),
        ("torch.torch_version", "TorchVersion"): _guarded(TorchVersion, str),
    }


def data_permit(module: str, name: str) -> Permit | None:
    """Return the permit for a tensor or a plain value."""
    if permit := _fixed_permits().get((module, name)):
        return permit
    if module == "torch" and name.isidentifier():
        value = vars(flow).get(name)
        if isinstance(value, flow.dtype) or (isinstance(value, type) and name.endswith("Tensor")):
            return Permit(value)
    if module == "torch" and name.startswith(("per_tensor_", "per_channel_")):
        return Permit(f"torch.{name}")  # a quantization scheme, whose tensor is refused with the reason
    return None


def _layer_permit(module: str, name: str) -> Permit | None:
    """Return the permit for a stock layer, or for a function that one keeps as its activation."""
    if not name.isidentifier() or name.startswith("__"):
        return None
    if names.is_within(module, "torch.nn.modules") or module == "torch.nn.parallel.data_parallel":
        value = names.our_object(module, name)
        if isinstance(value, type) and issubclass(value, flow.nn.Module):
            return _blank(value)
    elif module in ("torch.nn.functional", "torch._C._nn") and not name.startswith("_"):
        value = getattr(flow.nn.functional, name, None)
        if isinstance(value, types.FunctionType) and names.is_within(value.__module__, "flowcompat"):
            return Permit(value)
    return None


def _added_permit(module: str, name: str) -> Permit | None:
    ours = names.our_object(module, name) if _added and names.is_within(module, "torch") else None
    value: Any
    for entry in list(_added):
        value, spelling = entry if isinstance(entry, tuple) else (entry, f"{entry.__module__}.{entry.__qualname__}")
        if spelling == f"{module}.{name}" or value is ours:
            return Permit(value, value, functools.partial(value.__new__, value), stateful=True, trusted=True)
    return None


def permit_for(module: str, name: str) -> Permit | None:
    """Return what `weights_only` allows for a name, if anything."""
    return data_permit(module, name) or _added_permit(module, name) or _layer_permit(module, name)


def add_safe_globals(safe_globals: Iterable[SafeGlobal]) -> None:
    """Let `load` use these classes and functions. A pair `(object, "module.name")` gives the name in the file."""
    entries = list(safe_globals)
    for entry in entries:
        paired = isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[1], str)
        if not paired and not hasattr(entry, "__qualname__"):
            raise TypeError(f'add_safe_globals takes classes, functions or (object, "module.name"), but got {entry!r}')
    _added.update(dict.fromkeys(entries))


def get_safe_globals() -> list[SafeGlobal]:
    """Return what has been added with `add_safe_globals`."""
    return list(_added)


def clear_safe_globals() -> None:
    """Forget everything added with `add_safe_globals`."""
    _added.clear()


class safe_globals(ContextDecorator):
    """Allow classes and functions for the length of a `with` block."""

    def __init__(self, safe_globals: Iterable[SafeGlobal]) -> None:
        self.safe_globals = list(safe_globals)
        self._new: list[list[SafeGlobal]] = []

    def __enter__(self) -> None:
        new = [entry for entry in self.safe_globals if entry not in _added]
        add_safe_globals(new)
        self._new.append(new)

    def __exit__(self, *exception: object) -> None:
        for entry in self._new.pop():
            _added.pop(entry, None)
