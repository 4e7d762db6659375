"""Rounding, and ops on how floating-point numbers are represented."""

from __future__ import annotations

import math
from typing import Any

from flowcompat._core import dtypes
from flowcompat._core.backend import Array
from flowcompat._core.dispatch import composite
from flowcompat._core.elementwise import Promote, binary, result_type, unary
from flowcompat._core.primitive import fused, like, primitive
from flowcompat._core.tensor import Tensor
from flowcompat._operators.pointwise import BOTH, PRIVATE, flat, ufunc

_STEPS: dict[str, Any] = {"accepts": "if", "grads": {"input": flat}}
unary("floor", ufunc("floor"), inplace=BOTH, **_STEPS)
unary("ceil", ufunc("ceil"), inplace=BOTH, **_STEPS)
unary("trunc", ufunc("trunc"), aliases=["fix"], inplace=BOTH, **_STEPS)
unary("frac", lambda xp: lambda x: x - xp.trunc(x), accepts="f", inplace=BOTH, grads={"input": lambda grad: grad})
_round = unary("round", ufunc("rint"), accepts="f", grads={"input": flat}, **PRIVATE)


@primitive(like, "RoundBackward1", {"input": flat}, widen=True)
def _round_decimals(xp: Any, input: Array, decimals: int) -> Array:
    scale = input.dtype.type(10.0 ** min(abs(decimals), 308))
    return xp.rint(input * scale) / scale if decimals > 0 else xp.rint(input / scale) * scale


@composite(*BOTH, "special", name="round", inplace=BOTH)
def round_(input: Tensor, *, decimals: int = 0) -> Tensor:
    """Round to so many decimal places. Halves go to the even neighbour."""
    if not decimals:
        return input.clone() if input.dtype.category == dtypes.INTEGRAL else _round(input)
    if not input.is_floating_point():
        raise NotImplementedError(f"\"round\" with decimals not implemented for '{input.dtype.label}'")
    return _round_decimals(input, decimals)


binary(
    "copysign",
    ufunc("copysign"),
    promote=Promote.TO_FLOAT,
    accepts="f",
    grads={"input": lambda grad, input, result: grad * (result / input).masked_fill(input == 0, 0), "other": flat},
)
unary("signbit", ufunc("signbit"), promote=Promote.TO_BOOL, accepts="bif", inplace=False)
_nextafter = binary("nextafter", ufunc("nextafter"), accepts="f", **PRIVATE)


@composite(*BOTH, inplace=True)
def nextafter(input: Tensor, other: Tensor) -> Tensor:
    """The next representable number after `input`, towards `other`."""
    return _step_towards(input, other)


@fused("NextafterBackward0", {"input": lambda grad: grad, "other": flat})
def _step_towards(input: Tensor, other: Tensor) -> Tensor:
    dtype = result_type(input, other)
    if dtype not in (dtypes.float16, dtypes.bfloat16):
        return _nextafter(input, other)
    # Kernels see half precision widened, so the step is taken on the bits: they count away from zero.
    input, other = input.to(dtype), other.to(dtype)
    start = input.where(input != 0, input.copysign(other))
    outwards = (other > start) ^ start.signbit()
    stepped = (start.view(dtypes.int16) + (outwards.short() * 2 - 1)).view(dtype)
    return stepped.where(input != other, other).masked_fill(input.isnan() | other.isnan(), math.nan)


@primitive(like, "NanToNumBackward0", {"input": lambda grad, input: grad * input.isfinite()}, widen=True)
def _nan_to_num(xp: Any, input: Array, nan: float, posinf: float, neginf: float) -> Array:
    return xp.nan_to_num(input, nan=nan, posinf=posinf, neginf=neginf)


@composite(*BOTH, inplace=BOTH)
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replace NaN and the infinities, by default with zero and the dtype's limits."""
    if input.dtype.category < dtypes.FLOATING:
        return input.clone()
    limits = dtypes.finfo(input.dtype)
    highest, lowest = limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
    return _nan_to_num(input, 0.0 if nan is None else float(nan), float(highest), float(lowest))
