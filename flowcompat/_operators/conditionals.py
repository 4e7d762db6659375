"""Ops that pick each element from one of their operands: by a mask, or by size."""

from __future__ import annotations

import warnings
from typing import Any

from flowcompat._core import dtypes
from flowcompat._core.dispatch import composite
from flowcompat._core.elementwise import Elementwise, Function, binary
from flowcompat._core.tensor import Tensor, from_host
from flowcompat._operators.creation import checked_scalar
from flowcompat._operators.pointwise import BOTH, PRIVATE, ufunc

_where: Elementwise = Elementwise(
    "where",
    ["condition", "input", "other"],
    ufunc("where"),
    masks=1,
    grads={
        "input": lambda grad, condition: _where(condition, grad, 0),
        "other": lambda grad, condition: _where(condition, 0, grad),
    },
)


@composite("torch")
def where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    """`input` where the condition holds and `other` elsewhere. With neither, the indices at which it holds."""
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    if condition._kind.dtype is dtypes.uint8:
        warnings.warn("where received a uint8 condition tensor. Use a boolean condition instead.", stacklevel=3)
        condition = condition.bool()
    if condition._kind.dtype is not dtypes.bool_:
        raise RuntimeError(
            f"where expected condition to be a boolean tensor, but got a tensor with dtype {condition.dtype.label}"
        )
    return _where(condition, input, other)


@composite("Tensor", name="where")
def _where_method(input: Tensor, condition: Tensor, other: Any) -> Tensor:
    """This tensor where the condition holds, and `other` elsewhere."""
    return where(condition, input, other)


_masked_fill = Elementwise(
    "masked_fill",
    ["mask", "input", "value"],
    lambda xp: lambda mask, input, value: xp.where(mask, value, input),
    masks=1,
    grads={"input": lambda grad, mask: _where(mask, 0, grad), "value": lambda grad, mask: _where(mask, grad, 0)},
)


@composite(*BOTH, inplace=True)
def masked_fill(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    """`input` with `value` wherever the mask is true."""
    dtype = input._kind.dtype
    if mask._kind.dtype is not dtypes.bool_:
        raise RuntimeError(f"masked_fill_ only supports boolean masks, but got mask with dtype {mask.dtype.name}")
    if isinstance(value, Tensor):
        if value.ndim:
            raise RuntimeError(
                f"masked_fill_ only supports a 0-dimensional value tensor, but got tensor with {value.ndim} "
                "dimension(s)."
            )
        value = value.to(input.device if value.is_cuda else value.device, dtype)
    else:
        element = checked_scalar(value, dtype)
        if dtypes.of_scalar(value).category > dtype.category:
            value = from_host(element)
    result = _masked_fill(mask, input, value)
    return result if result._kind.contiguous else result.contiguous()


def _share(grad: Tensor, tied: Tensor, beaten: Tensor) -> Tensor:
    return _where(beaten, 0, _where(tied, grad / 2, grad))


_TO_LARGER: dict[str, Function] = {
    "input": lambda grad, input, other: _share(grad, input == other, input < other),
    "other": lambda grad, input, other: _share(grad, input == other, other < input),
}
_TO_SMALLER: dict[str, Function] = {
    "input": lambda grad, input, other: _share(grad, input == other, input > other),
    "other": lambda grad, input, other: _share(grad, input == other, other > input),
}
maximum = binary("maximum", ufunc("maximum"), accepts="bif", inplace=False, grads=_TO_LARGER)
minimum = binary("minimum", ufunc("minimum"), accepts="bif", inplace=False, grads=_TO_SMALLER)
binary("fmax", ufunc("fmax"), accepts="bif", inplace=False, grads=_TO_LARGER)
binary("fmin", ufunc("fmin"), accepts="bif", inplace=False, grads=_TO_SMALLER)


def _one_bound(name: str, node: str, grad: Function) -> Function:
    return binary(name, ufunc(name), accepts="bif", grads={"input": grad}, node=node, **PRIVATE)


def _two_bounds(node: str, **grads: Function) -> Elementwise:
    def kernel(xp: Any) -> Function:
        return lambda input, low, high: xp.minimum(xp.maximum(input, low), high)

    return Elementwise("clamp", ["input", "min", "max"], kernel, accepts="bif", node=node, grads=grads)


def _between_grad(grad: Tensor, input: Tensor, min: Tensor, max: Tensor) -> Tensor:
    return _share(grad, ((input == min) | (input == max)) & (min < max), (input < min) | (input > max))


def _lower_bound_grad(grad: Tensor, input: Tensor, min: Tensor, max: Tensor) -> Tensor:
    return _where((input == min) & (min < max), grad / 2, _where((input < min) & (min <= max), grad, 0))


def _upper_bound_grad(grad: Tensor, input: Tensor, min: Tensor, max: Tensor) -> Tensor:
    return _where((input == max) & (min < max), grad / 2, _where((input > max) | (max < min), grad, 0))


# An element that lies on a bound gets no gradient if the bound is a number, and shares it with a tensor.
_at_least = _one_bound("maximum", "ClampMinBackward0", lambda grad, input, other: _where(input > other, grad, 0))
_at_most = _one_bound("minimum", "ClampMaxBackward0", lambda grad, input, other: _where(input < other, grad, 0))
_between_numbers = _two_bounds(
    "ClampBackward1", input=lambda grad, input, min, max: _where((input > min) & (input < max), grad, 0)
)
_between_tensors = _two_bounds("ClampBackward0", input=_between_grad, min=_lower_bound_grad, max=_upper_bound_grad)


def _bounding(input: Tensor, low: Any, high: Any) -> tuple[Any, ...]:
    """The record for these bounds, and then those of them that are given."""
    if low is None and high is None:
        raise RuntimeError("torch.clamp: At least one of 'min' or 'max' must not be None")
    if input._kind.dtype.category == dtypes.INTEGRAL:
        for bound in (low, high):
            if type(bound) is int:
                checked_scalar(bound, input.dtype)
    tensors = isinstance(low, Tensor) or isinstance(high, Tensor)
    if low is None:
        return minimum if tensors else _at_most, high
    if high is None:
        return maximum if tensors else _at_least, low
    return _between_tensors if tensors else _between_numbers, low, high


@composite(*BOTH, aliases=["clip"])
def clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """Each element, moved into the range from `min` to `max`. A NaN bound gives NaN."""
    op, *bounds = _bounding(input, min, max)
    return op(input, *bounds)


@composite(*BOTH, aliases=["clip_"])
def clamp_(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """`clamp`, written into `input`."""
    op, *bounds = _bounding(input, min, max)
    return getattr(op, "op", op).inplace(input, *bounds)


@composite(*BOTH, inplace=BOTH)
def clamp_min(input: Tensor, min: Any) -> Tensor:
    """Each element, raised to `min` if it is lower."""
    return clamp(input, min)


@composite(*BOTH, inplace=BOTH)
def clamp_max(input: Tensor, max: Any) -> Tensor:
    """Each element, lowered to `max` if it is higher."""
    return clamp(input, None, max)


_heaviside = binary(
    "heaviside", lambda xp: lambda x, at_zero: xp.where(x == 0, at_zero, x > 0), accepts="bif", **PRIVATE
)


@composite(*BOTH, inplace=True)
def heaviside(input: Tensor, values: Tensor) -> Tensor:
    """0 below zero, 1 above it, and `values` at zero."""
    if input.dtype is not values.dtype:
        raise RuntimeError("heaviside is not yet implemented for tensors with different dtypes.")
    return _heaviside(input, values)
