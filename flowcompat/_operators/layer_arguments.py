"""Checks of the arguments that many of the functions behind layers have in common."""

from __future__ import annotations

import operator
import sys
import warnings
from typing import Any

from flowcompat._core.backend import Shape
from flowcompat._core.tensor import Tensor


def require_floating(name: str, input: Tensor) -> None:
    dtype = input._kind.dtype
    if not dtype.is_floating_point:
        raise NotImplementedError(f"\"{name}\" not implemented for '{dtype.label}'")


def require_dtype_of(input: Tensor, other: Tensor | None) -> None:
    if other is not None and other.dtype is not input.dtype:
        raise RuntimeError(f"expected scalar type {input.dtype.label} but found {other.dtype.label}")


def per_axis(name: str, value: Any, axes: int, least: int = 1) -> Shape:
    """An integer for each spatial axis, from that many or from one for all."""
    values = tuple(map(operator.index, value)) if isinstance(value, (tuple, list)) else (operator.index(value),)
    if len(values) not in (1, axes):
        raise RuntimeError(f"{name} must either be a single int, or a tuple of {axes} ints, but got {value}")
    if min(values) < least:
        raise RuntimeError(f"{name} must be {'greater than zero' if least else 'non-negative'}, but got {value}")
    return values * axes if len(values) < axes else values


def warn(message: str) -> None:
    """Warn at the user's line, however many of our frames lie in between."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("flowcompat."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
