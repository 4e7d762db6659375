"""Activation functions. Each is one formula forward and one backward."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from flowcompat._core import dtypes
from flowcompat._core.autograd.graph import requires_grad
from flowcompat._core.dispatch import composite, inplace_form
from flowcompat._core.elementwise import unary
from flowcompat._core.formula import formula
from flowcompat._core.geometry import wrap_dim
from flowcompat._core.primitive import fused
from flowcompat._core.state import state
from flowcompat._core.tensor import Tensor
from flowcompat._operators.layer_arguments import require_floating
from flowcompat._operators.pointwise import as_quick_as_ufunc

Body = Callable[..., Tensor]

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_GELU_CUBIC, _GELU_GAIN = 0.044715, math.sqrt(8 / math.pi)


class Activation:
    """An op of `values(input, *options)` and `gradient(grad, input, *options)`, which are bodies of formulas."""

    def __init__(self, node: str, values: Body, gradient: Body, integers: bool = False) -> None:
        self.name, self.integers = values.__name__.strip("_"), integers
        self.values, backward = formula(values), formula(gradient)
        rules = {"input": lambda grad, input, options: backward(grad, input, *options)}
        self.recorded = fused(f"{node}Backward0", rules)(lambda input, options: self.values(input, *options))

    def __call__(self, input: Tensor, *options: Any, inplace: bool = False) -> Tensor:
        dtype = input._kind.dtype
        if not dtype.is_floating_point:
            if not (self.integers and dtype.category == dtypes.INTEGRAL):
                require_floating(self.name, input)
            options = tuple(map(int, options))
        if state.grad and requires_grad(input):
            return (inplace_form(self.recorded) if inplace else self.recorded)(input, options)
        if not inplace:
            return self.values(input, *options)
        self.values.update([input], input, *options)
        return input


@formula
def _relu_gradient(grad: Tensor, result: Tensor) -> Tensor:
    return grad.masked_fill(result <= 0, 0)


_relu = unary(
    "relu",
    lambda xp: lambda input, out=None: xp.maximum(input, 0, out=out),
    inplace=["torch", "Tensor", "nn.functional"],
    accepts="if",
    grads={"input": lambda grad, result: _relu_gradient(grad, result)},
)
as_quick_as_ufunc(_relu)


@composite("nn.functional")
def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """Replace negative elements by zero."""
    return input.relu_() if inplace else input.relu()


def _gelu(input: Tensor) -> Tensor:
    return input * 0.5 * ((input * math.sqrt(0.5)).erf() + 1)


def _gelu_gradient(grad: Tensor, input: Tensor) -> Tensor:
    density = (input.square() * -0.5).exp() * (1 / math.sqrt(2 * math.pi))
    return grad * (((input * math.sqrt(0.5)).erf() + 1) * 0.5 + input * density)


def _gelu_gate(input: Tensor) -> Tensor:
    """`(1 + tanh(u)) / 2` as `sigmoid(2u)`, which is cheaper and does not cancel."""
    return (input * (input.square() * (_GELU_GAIN * _GELU_CUBIC) + _GELU_GAIN)).sigmoid()


def _gelu_tanh(input: Tensor) -> Tensor:
    return input * _gelu_gate(input)


def _gelu_tanh_gradient(grad: Tensor, input: Tensor) -> Tensor:
    gate, inner_slope = _gelu_gate(input), input.square() * (3 * _GELU_GAIN * _GELU_CUBIC) + _GELU_GAIN
    return grad * gate * (input * (1 - gate) * inner_slope + 1)


_GELUS = {
    "none": Activation("Gelu", _gelu, _gelu_gradient),
    "tanh": Activation("Gelu", _gelu_tanh, _gelu_tanh_gradient),
}


@composite("nn.functional")
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """Each element times the normal distribution function at it, or times that function's "tanh" estimate."""
    if approximate not in _GELUS:
        raise RuntimeError(f"approximate argument must be either none or tanh, but got {approximate!r}")
    return _GELUS[approximate](input)


def _silu(input: Tensor) -> Tensor:
    return input * input.sigmoid()


def _silu_gradient(grad: Tensor, input: Tensor) -> Tensor:
    gate = input.sigmoid()
    return grad * gate * (input * (1 - gate) + 1)


_SILU = Activation("Silu", _silu, _silu_gradient)


@composite("nn.functional")
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """Each element times its sigmoid."""
    if input._kind.dtype.is_complex:
        return input.mul_(input.sigmoid()) if inplace else _silu(input)
    return _SILU(input, inplace=inplace)


def _softplus(input: Tensor, beta: float, threshold: float) -> Tensor:
    scaled = input * beta
    linear = scaled > threshold
    return input.where(linear, scaled.masked_fill(linear, 0).exp().log1p() / beta)


def _softplus_gradient(grad: Tensor, input: Tensor, beta: float, threshold: float) -> Tensor:
    scaled = input * beta
    return grad.where(scaled > threshold, grad * scaled.sigmoid())


_SOFTPLUS = Activation("Softplus", _softplus, _softplus_gradient)


@composite("nn.functional")
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, or x itself where `beta * x` is above `threshold`."""
    return _SOFTPLUS(input, float(beta), float(threshold))


def _mish_gate(input: Tensor) -> Tensor:
    """`tanh(softplus(x))`, which is a rational function of `exp(x)`. Beyond 20 it is 1 in any precision."""
    power = input.masked_fill(input > 20, 20).exp()
    excess = power * (power + 2)
    return excess / (excess + 2)


def _mish(input: Tensor) -> Tensor:
    return input * _mish_gate(input)


def _mish_gradient(grad: Tensor, input: Tensor) -> Tensor:
    gate = _mish_gate(input)
    return grad * (gate + input * input.sigmoid() * (1 - gate.square()))


_MISH = Activation("Mish", _mish, _mish_gradient)


@composite("nn.functional")
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """Each element times the tanh of its softplus."""
    return _MISH(input, inplace=inplace)


def log_sigmoid_of(input: Tensor) -> Tensor:
    """For use in formulas. It cannot overflow, and zero lies wholly on one branch, so the slope there is right."""
    negative = input < 0
    return input.where(negative, 0) - input.where(negative, -input).exp().log1p()


_LOGSIGMOID = Activation("LogSigmoid", log_sigmoid_of, lambda grad, input: grad * (-input).sigmoid())


@composite("nn.functional")
def logsigmoid(input: Tensor) -> Tensor:
    """The logarithm of each element's sigmoid."""
    return _LOGSIGMOID(input.contiguous())


def _elu(input: Tensor, alpha: float, scale: float, rate: float) -> Tensor:
    positive = input > 0
    return input.where(positive, (input.masked_fill(positive, 0) * rate).expm1() * alpha) * scale


def _elu_gradient(grad: Tensor, input: Tensor, alpha: float, scale: float, rate: float) -> Tensor:
    positive = input > 0
    return grad.where(positive, grad * (input.masked_fill(positive, 0) * rate).exp() * (alpha * rate)) * scale


_ELU, _CELU = (Activation(node, _elu, _elu_gradient) for node in ("Elu", "Celu"))


@composite("nn.functional")
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """Replace each negative element by `alpha * (exp(x) - 1)`."""
    return _ELU(input, float(alpha), 1.0, 1.0, inplace=inplace)


@composite("nn.functional", "torch")
def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """`elu`, scaled so that it keeps a mean of 0 and a variance of 1."""
    return _ELU(input, _SELU_ALPHA, _SELU_SCALE, 1.0, inplace=inplace)


@composite("nn.functional", "torch")
def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """Replace each negative element by `alpha * (exp(x / alpha) - 1)`."""
    if alpha == 0:
        raise RuntimeError("ZeroDivisionError: alpha cannot be 0 for CELU")
    return _CELU(input, float(alpha), 1.0, 1 / float(alpha), inplace=inplace)


def _leaky_relu(input: Tensor, slope: Any) -> Tensor:
    return input.where(input > 0, input * slope)


def _leaky_relu_gradient(grad: Tensor, input: Tensor, slope: Any) -> Tensor:
    return grad.where(input > 0, grad * slope)


_LEAKY_RELU, _RRELU = (Activation(node, _leaky_relu, _leaky_relu_gradient) for node in ("LeakyRelu", "RreluWithNoise"))


@composite("nn.functional")
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """Multiply the negative elements by `negative_slope`."""
    return _LEAKY_RELU(input, float(negative_slope), inplace=inplace)


_PRELU_GRADS: dict[str, Body] = {
    "input": lambda grad, input, weight: _leaky_relu_gradient(grad, input, weight),
    "weight": lambda grad, input: (grad * input).masked_fill(input > 0, 0),
}


@fused("PreluKernelBackward0", _PRELU_GRADS)
def _prelu(input: Tensor, weight: Tensor) -> Tensor:
    return _LEAKY_RELU.values(input, weight)


@composite("nn.functional", "torch", "Tensor")
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """Multiply the negative elements by `weight`, which has one slope in all or one for each channel."""
    require_floating("prelu", input)
    if weight.dtype is not input.dtype:
        raise RuntimeError(f"prelu: Type promoting not supported. Got {input.dtype.label} and {weight.dtype.label}")
    slopes, channels = weight.numel(), input.shape[1] if input.ndim > 1 else 1
    if weight.ndim > 1:
        raise RuntimeError(f"prelu: Expected `weight` to be a scalar or 1D tensor, but got: ndim = {weight.ndim}")
    if slopes not in (1, channels):
        raise RuntimeError(
            "Mismatch of parameter numbers and input channel size. "
            f"Found parameter numbers = {slopes} and channel size = {channels}."
        )
    return _prelu(input, weight.reshape((slopes, *[1] * (input.ndim - 2)) if input.ndim > 1 else ()))


def _rrelu(input: Tensor, lower: float, upper: float, training: bool, generator: Any, inplace: bool) -> Tensor:
    if lower > upper:
        raise RuntimeError(f"Lower bound should be less than or equal to the upper bound, but got {lower} and {upper}")
    slope: Any = (lower + upper) / 2
    if training and not input.is_meta:
        # torch's stream: one double for each element that is not positive, in order.
        leaking = input <= 0
        drawn = input.new_empty(int(leaking.sum()), dtype=dtypes.float64).uniform_(lower, upper, generator=generator)
        slope = input.new_ones(input.shape).masked_scatter(leaking, drawn.to(input.dtype))
    return _RRELU(input if inplace else input.contiguous(), slope, inplace=inplace)


@composite("nn.functional")
def rrelu(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    """`leaky_relu` with slopes drawn between the bounds when training, and with their mean otherwise."""
    return _rrelu(input, lower, upper, training, None, inplace)


@composite("torch", name="rrelu", inplace=["torch", "nn.functional"])
def _rrelu_with_generator(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, generator: Any = None
) -> Tensor:
    """`nn.functional.rrelu`, drawing from `generator`."""
    return _rrelu(input, lower, upper, training, generator, False)


def _threshold(input: Tensor, threshold: float, value: float) -> Tensor:
    return input.where(~(input <= threshold), value)


def _threshold_gradient(grad: Tensor, input: Tensor, threshold: float, value: float) -> Tensor:
    return grad.masked_fill(input <= threshold, 0)


_THRESHOLD = Activation("Threshold", _threshold, _threshold_gradient, integers=True)


@composite("nn.functional", "torch")
def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """Replace the elements up to `threshold` by `value`."""
    return _THRESHOLD(input, threshold, value, inplace=inplace)


def _hardtanh(input: Tensor, low: float, high: float) -> Tensor:
    return input.clamp(low, high)


def _hardtanh_gradient(grad: Tensor, input: Tensor, low: float, high: float) -> Tensor:
    return grad.where((input > low) & (input < high), 0)


_HARDTANH = Activation("Hardtanh", _hardtanh, _hardtanh_gradient, integers=True)


@composite("nn.functional")
def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """Clamp the elements to a range."""
    if min_val > max_val:
        raise ValueError(f"min_val cannot be greater than max_val, but got {min_val} and {max_val}")
    if min_val < 0 and not input._kind.dtype.is_signed:
        raise RuntimeError("cannot do hardtanh on an unsigned type with negative limits")
    return _HARDTANH(input, min_val, max_val, inplace=inplace)


@composite("nn.functional")
def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """Clamp the elements to between 0 and 6."""
    return _HARDTANH(input, 0.0, 6.0, inplace=inplace)


def _hardsigmoid(input: Tensor) -> Tensor:
    return (input + 3).clamp(0, 6) / 6


def _hardsigmoid_gradient(grad: Tensor, input: Tensor) -> Tensor:
    return (grad / 6).where(input.abs() < 3, 0)


_HARDSIGMOID = Activation("Hardsigmoid", _hardsigmoid, _hardsigmoid_gradient)


@composite("nn.functional")
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """A ramp from 0 at -3 to 1 at 3."""
    return _HARDSIGMOID(input, inplace=inplace)


def _hardswish(input: Tensor) -> Tensor:
    return input * _hardsigmoid(input)


def _hardswish_gradient(grad: Tensor, input: Tensor) -> Tensor:
    return (grad * (input / 3 + 0.5)).where(input < 3, grad).masked_fill(input <= -3, 0)


_HARDSWISH = Activation("Hardswish", _hardswish, _hardswish_gradient)


@composite("nn.functional")
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """Each element times its `hardsigmoid`."""
    return _HARDSWISH(input, inplace=inplace)


def _hardshrink(input: Tensor, lambd: float) -> Tensor:
    return input.where(~(input.abs() <= lambd), 0)


def _softshrink(input: Tensor, lambd: float) -> Tensor:
    return input - input.clamp(-lambd, lambd)


def _shrink_gradient(grad: Tensor, input: Tensor, lambd: float) -> Tensor:
    return grad.where(input.abs() > lambd, 0)


_HARDSHRINK = Activation("Hardshrink", _hardshrink, _shrink_gradient)
_SOFTSHRINK = Activation("Softshrink", _softshrink, _shrink_gradient)


@composite("nn.functional", "torch", "Tensor")
def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """Zero the elements that are within `lambd` of zero."""
    return _HARDSHRINK(input, float(lambd))


@composite("nn.functional")
def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """Move each element `lambd` towards zero, and no further than to zero."""
    require_floating("softshrink", input)
    largest = dtypes.finfo(input.dtype).max
    if not 0 <= lambd <= largest:
        raise RuntimeError(f"lambda must be in range [0, {largest:g}] for {input.dtype}, but found {lambd}")
    return _SOFTSHRINK(input, float(lambd))


@composite("nn.functional")
def softsign(input: Tensor) -> Tensor:
    """`x / (1 + |x|)`."""
    return input / (input.abs() + 1)


@composite("nn.functional")
def tanhshrink(input: Tensor) -> Tensor:
    """`x - tanh(x)`."""
    return input - input.tanh()


@composite("nn.functional")
def sigmoid(input: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return input.sigmoid()


@composite("nn.functional")
def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return input.tanh()


@formula
def _gated(value: Tensor, gate: Tensor) -> Tensor:
    return value * gate.sigmoid()


@fused("GluBackward0")
def _glu(input: Tensor, dim: int) -> Tensor:
    half = input.shape[dim] // 2
    return _gated(input.narrow(dim, 0, half), input.narrow(dim, half, half))


@composite("nn.functional")
def glu(input: Tensor, dim: int = -1) -> Tensor:
    """Gate the first half of `input` along `dim` by the sigmoid of the second half."""
    require_floating("glu", input)
    if not input.ndim:
        raise RuntimeError("glu does not support scalars because halving size must be even")
    dim = wrap_dim(dim, input.ndim)
    if input.shape[dim] % 2:
        raise RuntimeError(f"Halving dimension must be even, but dimension {dim} is size {input.shape[dim]}")
    return _glu(input, dim)


def _export_inplace(function: Any, *namespaces: str) -> None:
    def changing(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return function.__wrapped__(input, *args, **kwargs, inplace=True)

    changing.__doc__ = f"`{function.__name__}`, in place."
    composite(*namespaces, name=f"{function.__name__}_")(changing)


for _function in (elu, leaky_relu, hardtanh):
    _export_inplace(_function, "nn.functional")
for _function in (selu, celu, threshold):
    _export_inplace(_function, "nn.functional", "torch")
