"""The array module of a GPU: CuPy, except where it would silently give other numbers than numpy."""

from __future__ import annotations

import functools
from typing import Any

from flowcompat._core.backend import Array


class ArrayModule:
    """What kernels get as `xp`."""

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        for name in ("logical_and", "logical_or", "logical_xor", "logical_not"):
            setattr(self, name, functools.partial(_of_truths, getattr(cupy, name)))

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._cupy, name)
        setattr(self, name, value)
        return value

    def copyto(self, target: Array, source: Array, casting: str = "same_kind") -> None:
        """CuPy may use memcpy, which is undefined for arrays that overlap."""
        overlaps = self._cupy.may_share_memory(target, source)
        self._cupy.copyto(target, source.copy() if overlaps else source, casting=casting)

    def argpartition(self, array: Array, kth: int, axis: int) -> Array:
        """CuPy's selection compares with `<`, which NaN defeats. Its sort puts NaN last."""
        return array.argsort(axis)

    def fmod(self, x: Array, y: Array) -> Array:
        """CuPy takes integers through float64, which loses the low bits of large ones."""
        if x.dtype.kind == "f":
            return self._cupy.fmod(x, y)
        rest = x % y
        return self.where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)

    def remainder(self, x: Array, y: Array) -> Array:
        """CuPy subtracts a rounded multiple, which is inexact, and NaN for an infinite divisor."""
        if x.dtype.kind != "f":
            return x % y
        rest = self.fmod(x, y)
        return self.where(_wrong_side(rest, y), rest + y, rest)

    def floor_divide(self, x: Array, y: Array) -> Array:
        """CuPy floors the rounded quotient, so that `1 // 0.1` would be 10."""
        if x.dtype.kind != "f":
            return x // y
        rest, quotient = self.fmod(x, y), x / y
        whole = self.rint((x - rest) / y - _wrong_side(rest, y))
        return self.where(y == 0, quotient, self.copysign(whole, quotient))


def _wrong_side(rest: Array, divisor: Array) -> Array:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def _of_truths(logical: Any, *arrays: Array) -> Array:
    """CuPy's logical functions take no complex numbers."""
    return logical(*[array != 0 if array.dtype.kind == "c" else array for array in arrays])
