"""Special functions. Most come from scipy, which is imported on first use."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from flowcompat._core.backend import Array, scipy_for
from flowcompat._core.dispatch import EXPORTS, composite
from flowcompat._core.elementwise import Elementwise, Function, Promote, binary, unary
from flowcompat._core.namespace import publish
from flowcompat._core.tensor import Tensor
from flowcompat._operators import pointwise, special_functions

_RECORD: dict[str, Any] = {"exports": ["special"], "inplace": False, "promote": Promote.TO_FLOAT, "accepts": "f"}
_ROOT_TAU = math.sqrt(math.tau)


def _define(name: str, kernel: pointwise.Kernel | str, grad: Function | None = None) -> Function:
    """A function of one real tensor. A kernel that is a string is scipy's of that name."""
    kernel = pointwise.scipy_ufunc(kernel) if isinstance(kernel, str) else kernel
    node = f"Special{name.title().replace('_', '')}Backward0"
    return unary(name, kernel, grads=grad and {"input": grad}, node=node, **_RECORD)


def _i1e_grad(grad: Tensor, input: Tensor, result: Tensor) -> Tensor:
    slope = _i0e(input) - result * (input.sgn() + input.masked_fill(input == 0, 1).reciprocal())
    return grad * slope.masked_fill(input == 0, 0.5)


def _airy_kernel(xp: Any) -> Function:
    airy = scipy_for(np, "special").airy  # CuPy has none
    return lambda x: airy(x if xp is np else x.get())[0]


_i0e: Function = _define("i0e", "i0e", lambda grad, input, result: grad * (_i1e(input) - input.sgn() * result))
_i1e: Function = _define("i1e", "i1e", _i1e_grad)
_define("entr", "entr", lambda grad, input: -grad * (1 + input.log()))
_define("erfcx", "erfcx", lambda grad, input, result: grad * (2 * input * result - special_functions.ERF_SLOPE))
_define("ndtr", "ndtr", lambda grad, input: grad * (input.square() / -2).exp() / _ROOT_TAU)
_define("ndtri", "ndtri", lambda grad, result: grad * (result.square() / 2).exp() * _ROOT_TAU)
_define("log_ndtr", "log_ndtr", lambda grad, input, result: grad * (input.square() / -2 - result).exp() / _ROOT_TAU)
_define("airy_ai", _airy_kernel)
_define("spherical_bessel_j0", lambda xp: lambda x: xp.where(x == 0, 1, xp.where(xp.isinf(x), 0, xp.sin(x) / x)))
for _order in "01":
    _define(f"bessel_j{_order}", f"j{_order}")
    _define(f"bessel_y{_order}", f"y{_order}")
    _define(f"modified_bessel_i{_order}", f"i{_order}")
    _define(f"modified_bessel_k{_order}", f"k{_order}")
    _define(f"scaled_modified_bessel_k{_order}", f"k{_order}e")


def _no_order_grad(grad: Tensor) -> Tensor:
    raise NotImplementedError("the derivative of zeta by its first argument is not implemented")


_zeta: Function = binary(
    "zeta",
    lambda xp: lambda x, q: special_functions.hurwitz_zeta(xp, x, q),
    grads={"input": _no_order_grad, "other": lambda grad, input, other: -grad * input * _zeta(input + 1, other)},
    node="SpecialZetaBackward0",
    **_RECORD,
)

Step = Callable[[Array, int, Array, Array], Array]  # from x, k and the polynomials of degrees k and k - 1, the next


def _by_recurrence(xp: Any, x: Array, degrees: Array, first: Array, step: Step) -> Array:
    """Each element's polynomial, given that of degree 1. Negative degrees give 0."""
    result = xp.where(degrees < 0, 0, xp.where(degrees == 0, 1, first))
    earlier, current = xp.ones_like(first), first
    for k in range(1, int(degrees.max()) if degrees.size else 0):
        earlier, current = current, step(x, k, current, earlier)
        result = xp.where(degrees > k, current, result)
        if not (xp.isfinite(current) & (degrees > k)).any():
            return xp.where(degrees > k + 1, math.nan, result)  # after overflow there is only inf - inf
    return result


def _polynomial(name: str, values: Callable[[Any, Array, Array], Array]) -> None:
    def kernel(xp: Any) -> Function:
        return lambda x, n: values(xp, x, xp.where(xp.isfinite(n), n, -1).astype("int64"))

    op = Elementwise(name, ["x", "n"], kernel, promote=Promote.TO_FLOAT, accepts="f")

    def function(x: Any, n: Any) -> Tensor:
        """The polynomial of degree `n`, at `x`."""
        return op(x, n)

    composite("special", name=name)(function)


def _recurrent(name: str, first: Function, step: Step) -> None:
    _polynomial(name, lambda xp, x, degrees: _by_recurrence(xp, x, degrees, first(x), step))


def _chebyshev(kind: str, slope: int, offset: int) -> None:
    """The kinds share their recurrence, and differ in the polynomial of degree 1."""

    def values(xp: Any, x: Array, degrees: Array) -> Array:
        x = x.astype("float64")
        # Within [-1, 1] the recurrence solves to sines and cosines, whose cost does not grow with the degree.
        inside, angle, first = xp.abs(x) <= 1, xp.arccos(x), slope * x + offset
        ratio = xp.where(xp.abs(x) == 1, degrees * x ** (degrees - 1), xp.sin(degrees * angle) / xp.sin(angle))
        closed = xp.where(degrees < 0, 0, xp.cos(degrees * angle) + (first - x) * ratio)
        grown = _by_recurrence(xp, x, xp.where(inside, 0, degrees), first, lambda x, k, p, q: 2 * x * p - q)
        return xp.where(inside, closed, grown)

    _polynomial(f"chebyshev_polynomial_{kind}", values)
    _polynomial(f"shifted_chebyshev_polynomial_{kind}", lambda xp, x, degrees: values(xp, 2 * x - 1, degrees))


_chebyshev("t", 1, 0)
_chebyshev("u", 2, 0)
_chebyshev("v", 2, -1)
_chebyshev("w", 2, 1)
_recurrent("hermite_polynomial_h", lambda x: 2 * x, lambda x, k, p, q: 2 * x * p - 2 * k * q)
_recurrent("hermite_polynomial_he", lambda x: x, lambda x, k, p, q: x * p - k * q)
_recurrent("laguerre_polynomial_l", lambda x: 1 - x, lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1))
_recurrent("legendre_polynomial_p", lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1))

softmax, log_softmax = EXPORTS[""]["softmax"], EXPORTS[""]["log_softmax"]
__getattr__ = publish(globals())
