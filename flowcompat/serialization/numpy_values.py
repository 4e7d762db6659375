"""Rebuild pickled numpy values without numpy's own `__setstate__`, which trusts sizes and pointers in its input."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowcompat.serialization.errors import Malformed, Unsupported
from flowcompat.serialization.stored import checked_shape

_IF_TRUSTED = "If you trust it, pass weights_only=False"


@dataclass(frozen=True, eq=False)
class Draft:
    """Holds a value's place until the pickle gives its state, from which `finish` makes it."""

    finish: Callable[[Any], Any]


def dtype(code: Any, align: Any = False, copy: Any = True) -> Draft:
    """Begin a dtype from its type code, such as "f4"."""
    if not isinstance(code, str) or not re.fullmatch(r"[biufcSUVOMm]\d{1,9}", code):
        raise Unsupported(f"it holds a numpy dtype that is not a built-in one. {_IF_TRUSTED}")
    return Draft(lambda state: _finish_dtype(code, *state[1:5], *state[8:]))


def _finish_dtype(code: str, order: str, subarray: Any, names: Any, fields: Any, extra: Any = None) -> np.dtype[Any]:
    if order not in ("<", ">", "|", "="):
        raise Malformed("a numpy dtype has no byte order")
    if code[0] == "O":
        return np.dtype(object)
    if code[0] in "Mm":
        unit, count = extra[1][:2]
        return np.dtype(f"{order}{code}[{int(count)}{_as_bytes(unit).decode()}]")
    if subarray is not None:
        return np.dtype((_plain(subarray[0]), checked_shape(subarray[1], 1)))
    if names is not None:
        formats = [_plain(fields[name][0]) for name in names]
        offsets = [fields[name][1] for name in names]
        return np.dtype({"names": list(names), "formats": formats, "offsets": offsets, "itemsize": int(code[1:])})
    return np.dtype(order + code)


def _plain(kind: Any) -> np.dtype[Any]:
    """Insist on a dtype whose bytes are data, never pointers."""
    if not isinstance(kind, np.dtype) or kind.hasobject:
        raise Unsupported(f"it holds a numpy record or raw bytes that stand for Python objects. {_IF_TRUSTED}")
    return kind


def _as_bytes(data: Any) -> bytes | bytearray:
    if isinstance(data, str):  # as Python 2 wrote them
        return data.encode("latin1")
    if not isinstance(data, (bytes, bytearray)):
        raise Malformed(f"a numpy value has a {type(data).__name__} for its bytes")
    return data


def array(kind: Any, shape: Any, code: Any) -> Draft:
    """Begin an array. The arguments are always the same placeholders."""
    return Draft(lambda state: _finish_array(*state[-4:]))


def _finish_array(shape: Any, kind: Any, fortran: Any, data: Any) -> np.ndarray:
    if isinstance(kind, np.dtype) and kind.kind == "O" and isinstance(data, list):
        return np.fromiter(data, object, len(data)).reshape(checked_shape(shape, 1))
    return from_buffer(data, kind, shape, "F" if fortran else "C")


def from_buffer(data: Any, kind: Any, shape: Any, order: Any, axes: Any = None) -> np.ndarray:
    """Make an array from its bytes."""
    kind, data = _plain(kind), _as_bytes(data)
    shape = checked_shape(shape, kind.itemsize)
    if not kind.itemsize or math.prod(shape) * kind.itemsize != len(data):
        raise Malformed(f"a numpy array of shape {list(shape)} and dtype {kind} has {len(data):,} bytes")
    flat = np.frombuffer(data, kind).copy()
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


def scalar(kind: Any, data: Any = b"") -> Any:
    """Make a scalar from its bytes."""
    if _plain(kind).kind in "SU" and not kind.itemsize:
        return kind.type()
    return from_buffer(data, kind, (), "C")[()]
