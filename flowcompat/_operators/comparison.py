"""Comparisons and tests of elements, and logical and bitwise ops."""

from __future__ import annotations

import math
from typing import Any

from flowcompat._core import dtypes, geometry
from flowcompat._core.backend import Array
from flowcompat._core.dispatch import composite
from flowcompat._core.elementwise import Promote, binary, result_type, scalar_array, unary
from flowcompat._core.primitive import Spec, common_backend, primitive
from flowcompat._core.tensor import Tensor, from_host
from flowcompat._operators.pointwise import BOTH, ufunc

binary("eq", ufunc("equal"), operator="eq", promote=Promote.TO_BOOL)
binary("ne", ufunc("not_equal"), aliases=["not_equal"], operator="ne", promote=Promote.TO_BOOL)
for _name, _long in {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}.items():
    binary(_name, ufunc(_long), aliases=[_long], operator=_name, promote=Promote.TO_BOOL, accepts="bif")

for _name in ("and", "or", "xor"):
    binary(f"logical_{_name}", ufunc(f"logical_{_name}"), promote=Promote.TO_BOOL)
    binary(f"bitwise_{_name}", ufunc(f"bitwise_{_name}"), operator=_name, accepts="bi")
unary("logical_not", ufunc("logical_not"), promote=Promote.TO_BOOL)
unary("bitwise_not", ufunc("invert"), operator="invert", accepts="bi")
binary("bitwise_left_shift", ufunc("left_shift"), operator="lshift", accepts="i")
binary("bitwise_right_shift", ufunc("right_shift"), operator="rshift", accepts="i")

_TEST: dict[str, Any] = {"promote": Promote.TO_BOOL, "inplace": False}
for _name in ("isnan", "isinf", "isfinite", "isreal"):
    unary(_name, ufunc(_name), **_TEST)
unary("isposinf", lambda xp: lambda x: x == math.inf, accepts="bif", **_TEST)
unary("isneginf", lambda xp: lambda x: x == -math.inf, accepts="bif", **_TEST)


def _isclose_rule(input: Tensor, other: Tensor, rtol: float, atol: float, equal_nan: bool) -> Spec:
    if input.dtype is not other.dtype:
        raise RuntimeError(f"{input.dtype.label} did not match {other.dtype.label}")
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if not tolerance >= 0:
            raise RuntimeError(f"{name} must be greater than or equal to zero, but got {tolerance}")
    return Spec(geometry.broadcast_shapes(input._array.shape, other._array.shape), dtypes.bool_)


@primitive(_isclose_rule, widen=True)
def _isclose(xp: Any, input: Array, other: Array, rtol: float, atol: float, equal_nan: bool) -> Array:
    close = input == other
    if equal_nan:
        close = close | (xp.isnan(input) & xp.isnan(other))
    if not (rtol or atol):
        return close
    if input.dtype.kind not in "fc":
        input, other = (each.astype(dtypes.get_default_dtype().opmath.numpy) for each in (input, other))
    error = xp.abs(input - other)
    return close | (xp.isfinite(error) & (error <= atol + xp.abs(rtol * other)))


@composite(*BOTH)
def isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Where `input` is within `atol + rtol * abs(other)` of `other`."""
    return _isclose(input, other, float(rtol), float(atol), equal_nan)


@composite(*BOTH)
def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Whether `isclose` holds everywhere."""
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


@composite(*BOTH)
def equal(input: Tensor, other: Tensor) -> bool:
    """Whether two tensors have the same shape and elements."""
    common_backend("equal", (input, other))
    return input._array.shape == other._array.shape and bool((input == other).all())


@primitive(lambda elements, candidates, invert: Spec(elements._array.shape, dtypes.bool_), widen=True)
def _isin(xp: Any, elements: Array, candidates: Array, invert: bool) -> Array:
    if elements.size * candidates.size > 4096:
        return xp.isin(elements, candidates, invert=invert)
    found = (elements[..., None] == candidates.ravel()).any(-1)  # generation loops ask about a few tokens at a time
    return ~found if invert else found


@composite("torch")
def isin(elements: Any, test_elements: Any, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """Which of `elements` are among `test_elements`. The answer does not depend on `assume_unique`."""
    dtype = result_type(elements, test_elements)
    if dtype is dtypes.bool_ or dtype.is_complex:
        raise RuntimeError(f"Unsupported input type encountered for isin(): {dtype.label}")
    pair = (elements, test_elements)
    return _isin(*[x.to(dtype) if isinstance(x, Tensor) else from_host(scalar_array(x, dtype)) for x in pair], invert)
