"""Circular and hyperbolic functions, and their inverses."""

from __future__ import annotations

import math

from flowcompat._core.elementwise import Function, Promote, binary
from flowcompat._core.formula import formula
from flowcompat._core.tensor import Tensor
from flowcompat._operators.pointwise import BOTH, floating, ufunc


@formula
def _tanh_grad(grad: Tensor, result: Tensor) -> Tensor:
    return grad * (1 - result * result)


def _sinc_grad(grad: Tensor, input: Tensor) -> Tensor:
    turned = input * math.pi
    slope = (turned * turned.cos() - turned.sin()) / (turned * input)
    return (grad * slope.conj()).masked_fill(input == 0, 0)


def _acosh_grad(grad: Tensor, input: Tensor) -> Tensor:
    if input.is_complex():  # two roots, for the right branch
        return grad * ((input + 1).rsqrt() * (input - 1).rsqrt()).conj()
    return grad * (input.square() - 1).rsqrt()


floating("sin", ufunc("sin"), lambda grad, input: grad * input.cos().conj())
floating("cos", ufunc("cos"), lambda grad, input: grad * -input.sin().conj())
floating("tan", ufunc("tan"), lambda grad, result: grad * (1 + result.square()).conj())
floating("sinh", ufunc("sinh"), lambda grad, input: grad * input.cosh().conj())
floating("cosh", ufunc("cosh"), lambda grad, input: grad * input.sinh().conj())
floating("tanh", ufunc("tanh"), lambda grad, result: _tanh_grad(grad, result.conj()))
floating("sinc", ufunc("sinc"), _sinc_grad, exports=(*BOTH, "special"))
floating("deg2rad", ufunc("deg2rad"), lambda grad: grad.deg2rad(), accepts="f")
floating("rad2deg", ufunc("rad2deg"), lambda grad: grad.rad2deg(), accepts="f")

_INVERSES: dict[str, Function] = {
    "sin": lambda grad, input: grad * (1 - input.square()).rsqrt().conj(),
    "cos": lambda grad, input: grad * -(1 - input.square()).rsqrt().conj(),
    "tan": lambda grad, input: grad / (1 + input.square()).conj(),
    "sinh": lambda grad, input: grad * (1 + input.square()).rsqrt().conj(),
    "cosh": _acosh_grad,
    "tanh": lambda grad, input: grad / (1 - input.square()).conj(),
}
for _name, _grad in _INVERSES.items():
    floating(f"a{_name}", ufunc(f"arc{_name}"), _grad, aliases=[f"arc{_name}"])


def _over_squared_radius(numerator: Tensor, input: Tensor, other: Tensor) -> Tensor:
    squared = input.to(numerator.dtype).square() + other.to(numerator.dtype).square()
    return (numerator / squared).masked_fill(squared == 0, 0)


binary(
    "atan2",
    ufunc("arctan2"),
    aliases=["arctan2"],
    promote=Promote.TO_FLOAT,
    accepts="f",
    grads={
        "input": lambda grad, input, other: _over_squared_radius(grad * other, input, other),
        "other": lambda grad, input, other: _over_squared_radius(-grad * input, input, other),
    },
)
