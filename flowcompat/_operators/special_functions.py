"""The error, gamma and Bessel functions that tensors have as methods. `flowcompat.special` has the rarer ones."""

from __future__ import annotations

import math
from typing import Any

from flowcompat._core import dtypes
from flowcompat._core.backend import Array, scipy_for
from flowcompat._core.dispatch import composite, export
from flowcompat._core.elementwise import Function, Promote, binary
from flowcompat._core.primitive import like, primitive
from flowcompat._core.tensor import Tensor
from flowcompat._operators.pointwise import BOTH, floating, scipy_ufunc, to_floating

ERF_SLOPE = 2 / math.sqrt(math.pi)  # at zero
_EVERYWHERE = (*BOTH, "special")
_REAL: dict[str, Any] = {"accepts": "f", "exports": _EVERYWHERE}

floating("erf", scipy_ufunc("erf"), lambda grad, input: grad * ERF_SLOPE * (-input.square()).exp(), **_REAL)
floating("erfc", scipy_ufunc("erfc"), lambda grad, input: grad * -ERF_SLOPE * (-input.square()).exp(), **_REAL)
floating("erfinv", scipy_ufunc("erfinv"), lambda grad, result: grad * result.square().exp() / ERF_SLOPE, True, **_REAL)


def _lgamma_kernel(xp: Any) -> Function:
    return lambda x: xp.where(x == -math.inf, math.inf, scipy_for(xp, "special").gammaln(x))


lgamma = floating("lgamma", _lgamma_kernel, lambda grad, input: grad * input.digamma(), True, accepts="f")
digamma = floating("digamma", scipy_ufunc("digamma"), lambda grad, input: grad * input.polygamma(1), True, **_REAL)
export(lgamma, ["gammaln"], ["special"])
export(digamma, ["psi"], ["special"])


def hurwitz_zeta(xp: Any, x: Array, q: Array) -> Array:
    """The sum of `(q + k) ** -x` over the natural numbers."""
    return scipy_for(xp, "special").zeta(x, q)


@primitive(like, "PolygammaBackward0", {"input": lambda grad, input, n: grad * input.polygamma(n + 1)}, widen=True)
def _polygamma(xp: Any, input: Array, n: int) -> Array:
    turned, input = math.pi * input, input.astype("float64")
    if n == 1:  # reflected, since the series takes a step for each integer below zero
        mirrored = input < 0.5
        series = hurwitz_zeta(xp, 2.0, xp.where(mirrored, 1 - input, input))
        return xp.where(mirrored, (math.pi / xp.sin(turned)) ** 2 - series, series)
    return (-1) ** (n + 1) * xp.exp(math.lgamma(n + 1)) * hurwitz_zeta(xp, n + 1.0, input)


@composite("torch", "special")
def polygamma(n: int, input: Tensor) -> Tensor:
    """The `n`-th derivative of `digamma`."""
    if n < 0:
        raise RuntimeError("polygamma(n, x) does not support negative n.")
    if input.is_complex():
        raise NotImplementedError(f"\"polygamma\" not implemented for '{input.dtype.label}'")
    return _polygamma(to_floating(input), int(n)) if n else digamma(input)


@composite("Tensor", name="polygamma", inplace=True)
def _polygamma_method(input: Tensor, n: int) -> Tensor:
    """The `n`-th derivative of `digamma`."""
    return polygamma(n, input)


@composite(*BOTH, inplace=True)
def mvlgamma(input: Tensor, p: int) -> Tensor:
    """The logarithm of the gamma function of dimension `p`."""
    if p < 1:
        raise RuntimeError("p has to be greater than or equal to 1")
    if input.dtype is dtypes.bool_:
        raise RuntimeError("The input tensor may not be a boolean tensor.")
    input = to_floating(input)
    offsets = input.new_tensor([-step / 2 for step in range(p)])
    return (input.unsqueeze(-1) + offsets).lgamma().sum(-1) + p * (p - 1) * math.log(math.pi) / 4


export(mvlgamma, ["multigammaln"], ["special"])


def _no_shape_grad(grad: Tensor) -> Tensor:
    raise NotImplementedError(
        "the derivative of the incomplete gamma function by its first argument is not implemented"
    )


def _gamma_density(shape: Tensor, x: Tensor) -> Tensor:
    return ((shape - 1) * x.log() - x - shape.lgamma()).exp()


def _incomplete_gamma(name: str, scipy_name: str, sign: int) -> None:
    grads = {"input": _no_shape_grad, "other": lambda grad, input, other: sign * grad * _gamma_density(input, other)}
    form = binary(name, scipy_ufunc(scipy_name), promote=Promote.TO_FLOAT, accepts="f", grads=grads)
    export(form, [scipy_name], ["special"])


_incomplete_gamma("igamma", "gammainc", 1)
_incomplete_gamma("igammac", "gammaincc", -1)


def _i1_grad(grad: Tensor, input: Tensor, result: Tensor) -> Tensor:
    return grad * (input.i0() - result / input.masked_fill(input == 0, 1)).masked_fill(input == 0, 0.5)


floating("i0", scipy_ufunc("i0"), lambda grad, input: grad * i1(input), **_REAL)
i1: Function = floating("i1", scipy_ufunc("i1"), _i1_grad, False, accepts="f", exports=["special"])
