"""Normalisation over a layer, a group of channels, a batch or an instance.

They are one computation on different views of the input. The backward formulas work out the statistics again: the
data is in cache by then, only inputs need saving, and higher-order gradients follow with no rule of their own.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from flowcompat._core import dtypes, geometry
from flowcompat._core.autograd.graph import any_requires_grad
from flowcompat._core.backend import Shape
from flowcompat._core.device import contiguous_format
from flowcompat._core.dispatch import composite
from flowcompat._core.formula import formula
from flowcompat._core.primitive import fused
from flowcompat._core.state import state
from flowcompat._core.tensor import Tensor
from flowcompat._core.view import Geometry, view_op
from flowcompat._operators.layer_arguments import require_floating

Triple = tuple[Tensor, Tensor, Tensor]
Gradients = tuple[Tensor | None, ...]


def _moments(input: Tensor, dims: Shape) -> Triple:
    """The centred input, its mean and its variance. Two passes, since a sum of raw squares cancels."""
    mean = input.mean(dims, keepdim=True)
    centred = input - mean
    return centred, mean, centred.square().mean(dims, keepdim=True)


def _rescaled(centred: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    scale = (variance + eps).rsqrt()
    scaled = centred * (scale if weight is None else scale * weight)
    return scaled if bias is None else scaled + bias


def _through_moments(grad: Tensor, centred: Tensor, scale: Tensor, dims: Shape) -> Tensor:
    """The gradient of `centred * scale` for the input, which the mean and the scale depend on too."""
    slope = (grad * centred).mean(dims, keepdim=True) * scale.square()
    return (grad - grad.mean(dims, keepdim=True) - centred * slope) * scale


@formula
def _standardize(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, *, dims: Shape) -> Tensor:
    centred, _, variance = _moments(input, dims)
    return _rescaled(centred, variance, weight, bias, eps)


@formula
def _standardize_with_moments(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, *, dims: Shape
) -> Triple:
    centred, mean, variance = _moments(input, dims)
    return _rescaled(centred, variance, weight, bias, eps), mean, variance


@formula
def _standardize_by(
    input: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    return _rescaled(input - mean, variance, weight, bias, eps)


@formula
def _channel_moments(input: Tensor, *, dims: Shape) -> Triple:
    """The mean twice, since only a formula's later results stay in float32, and the variance."""
    _, mean, variance = _moments(input, dims)
    return mean, mean, variance


@formula
def _shifted_and_scaled(input: Tensor, mean: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    scaled = (input - mean) * scale
    return scaled if bias is None else scaled + bias


@formula
def _input_gradient(grad: Tensor, input: Tensor, weight: Tensor | None, eps: float, *, dims: Shape) -> Triple:
    centred, mean, variance = _moments(input, dims)
    scale = (variance + eps).rsqrt()
    return _through_moments(grad if weight is None else grad * weight, centred, scale, dims), mean, scale


@formula
def _parameter_gradients(grad: Tensor, input: Tensor, mean: Any, scale: Tensor, *, dims: Shape) -> tuple[Tensor, ...]:
    return (grad * (input - mean) * scale).sum(dims, keepdim=True), grad.sum(dims, keepdim=True)


@formula
def _blend(running: Tensor, current: Tensor, momentum: float, correction: float) -> Tensor:
    return running * (1 - momentum) + current * (momentum * correction)


def _check_dtypes(name: str, input: Tensor, *parameters: Tensor | None) -> None:
    """Parameters have the input's dtype, or float32 beside half-precision input."""
    require_floating(name, input)
    dtype = input._kind.dtype
    for parameter in parameters:
        if parameter is not None and parameter._kind.dtype is not dtype and parameter._kind.dtype is not dtype.opmath:
            raise RuntimeError(
                f"{name}: mixed dtype: expect parameter to have scalar type of {dtype.label}, "
                f"but found {parameter.dtype.label}"
            )


def _in_usual_format(input: Tensor) -> Tensor:
    """Contiguous or channels-last, whichever is nearer. The result of a formula is laid out the same way."""
    if input._kind.contiguous:
        return input
    return input.contiguous(memory_format=geometry.suggest_format(*input._layout()))


def _statistics(input: Tensor, dims: Shape, eps: float, *parameters: Tensor | None) -> tuple[Tensor, Tensor]:
    """The mean and inverse deviation that the `native_` forms return, in the dtype of the parameters."""
    dtype = next((parameter.dtype for parameter in parameters if parameter is not None), input.dtype)
    _, mean, variance = _moments(input.detach().to(input.dtype.opmath), dims)
    return mean.to(dtype), (variance + eps).rsqrt().to(dtype)


# Over the last dimensions


def _trailing_dims(input: Tensor, normalized_shape: Sequence[int], **parameters: Tensor | None) -> Shape:
    shape, wanted = input._array.shape, tuple(normalized_shape)
    if not wanted:
        raise RuntimeError("Expected normalized_shape to be at least 1-dimensional, but got normalized_shape = []")
    for name, parameter in parameters.items():
        if parameter is not None and parameter._array.shape != wanted:
            raise RuntimeError(
                f"Expected {name} to be of same shape as normalized_shape, but got {name} of shape "
                f"{list(parameter.shape)} and normalized_shape = {list(wanted)}"
            )
    if shape[-len(wanted) :] != wanted:
        raise RuntimeError(
            f"Given normalized_shape={list(wanted)}, expected input with shape [*, {', '.join(map(str, wanted))}], "
            f"but got input of size{list(shape)}"
        )
    return tuple(range(len(shape) - len(wanted), len(shape)))


def _as_rows(tensor: Tensor, dims: Shape) -> Tensor:
    shape = tensor.shape
    return tensor.reshape(math.prod(shape[: dims[0]]), math.prod(shape[dims[0] :]))


def _layer_norm_gradients(
    grad: Tensor, needs: Sequence[bool], input: Tensor, weight: Tensor | None, eps: float, dims: Shape
) -> Gradients:
    grad, rows = _as_rows(grad, dims), _as_rows(input, dims)
    gradient, mean, scale = _input_gradient(grad, rows, None if weight is None else weight.reshape(-1), eps, dims=(1,))
    sums = _parameter_gradients(grad, rows, mean, scale, dims=(0,)) if any(needs[1:]) else ()
    return gradient.reshape(input.shape), *[total.reshape(input.shape[dims[0] :]) for total in sums]


@fused("NativeLayerNormBackward0", _layer_norm_gradients)
def _layer_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, dims: Shape) -> Tensor:
    return _standardize(input if input._kind.contiguous else input.contiguous(), weight, bias, eps, dims=dims)


@composite("nn.functional")
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise over the last dimensions, whose sizes are `normalized_shape`, then scale and shift."""
    dims = _trailing_dims(input, normalized_shape, weight=weight, bias=bias)
    _check_dtypes("layer_norm", input, weight, bias)
    return _layer_norm(input, weight, bias, float(eps), dims)


@composite("torch", name="layer_norm")
def _torch_layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    """`nn.functional.layer_norm`. It never uses cuDNN, whatever `cudnn_enable` allows."""
    return layer_norm(input, normalized_shape, weight, bias, eps)


@composite("torch")
def native_layer_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Triple:
    """`layer_norm`, with the mean and the inverse deviation."""
    result = layer_norm(input, normalized_shape, weight, bias, eps)
    mean, scale = _statistics(input, _trailing_dims(input, normalized_shape), eps, weight, bias)
    return result, mean if input.numel() else mean.zero_(), scale


@formula
def _rms_values(input: Tensor, weight: Tensor | None, eps: float, *, dims: Shape) -> Tensor:
    return _rescaled(input, input.square().mean(dims, keepdim=True), weight, None, eps)


@formula
def _rms_gradient(grad: Tensor, input: Tensor, weight: Tensor | None, eps: float, *, dims: Shape) -> tuple[Tensor, ...]:
    scale = (input.square().mean(dims, keepdim=True) + eps).rsqrt()
    grad = grad if weight is None else grad * weight
    return (grad - input * ((grad * input).mean(dims, keepdim=True) * scale.square())) * scale, scale


def _rms_norm_gradients(
    grad: Tensor, needs: Sequence[bool], input: Tensor, weight: Tensor | None, eps: float, dims: Shape
) -> Gradients:
    grad, rows = _as_rows(grad, dims), _as_rows(input, dims)
    gradient, scale = _rms_gradient(grad, rows, None if weight is None else weight.reshape(-1), eps, dims=(1,))
    sums = _parameter_gradients(grad, rows, 0.0, scale, dims=(0,))[:1] if needs[1] else ()
    return gradient.reshape(input.shape), *[total.reshape(input.shape[dims[0] :]) for total in sums]


@fused("FusedRmsNormBackward0", _rms_norm_gradients)
def _rms_norm(input: Tensor, weight: Tensor | None, eps: float, dims: Shape) -> Tensor:
    return _in_usual_format(_rms_values(input, weight, eps, dims=dims))


@composite("nn.functional", "torch")
def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Divide by the root mean square over the last dimensions, then scale."""
    dims, dtype = _trailing_dims(input, normalized_shape, weight=weight), input._kind.dtype
    if not dtype.is_complex:
        require_floating("rms_norm", input)
    eps = dtypes.finfo(dtype.opmath).eps if eps is None else float(eps)
    if dtype.is_complex:  # the gradient formula takes no conjugates
        return _rms_values(input, weight, eps, dims=dims)
    return _rms_norm(input, weight, eps, dims)


# Over groups of channels


def _grouped(tensor: Any, groups: int) -> Any:
    """An input as (batch, group, channel in the group, position), or a vector by channel so that it broadcasts."""
    if tensor is None:
        return None
    shape = tensor._array.shape
    if len(shape) == 1:
        return tensor.view(groups, shape[0] // groups, 1)
    return tensor.reshape(shape[0], groups, shape[1] // groups, math.prod(shape[2:]))


def _group_norm_gradients(
    grad: Tensor, needs: Sequence[bool], input: Tensor, weight: Tensor | None, groups: int, eps: float
) -> Gradients:
    grad, blocks = _grouped(grad, groups), _grouped(input, groups)
    gradient, mean, scale = _input_gradient(grad, blocks, _grouped(weight, groups), eps, dims=(2, 3))
    sums = _parameter_gradients(grad, blocks, mean, scale, dims=(0, 3)) if any(needs[1:]) else ()
    return gradient.reshape(input.shape), *[total.reshape(-1) for total in sums]


@fused("NativeGroupNormBackward0", _group_norm_gradients)
def _group_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float) -> Tensor:
    blocks = _grouped(_in_usual_format(input), groups)
    weight, bias = _grouped(weight, groups), _grouped(bias, groups)
    if blocks._kind.contiguous:
        return _standardize(blocks, weight, bias, eps, dims=(2, 3)).reshape(input._array.shape)
    # Channels-last scatters a group all over memory, so take each channel's moments first, and pool those.
    _, means, variances = _channel_moments(blocks, dims=(3,))
    centred, mean, spread = _moments(means, (2,))
    scale = _rescaled(centred.new_ones(()), variances.mean(2, keepdim=True) + spread, weight, None, eps)
    result = _shifted_and_scaled(blocks, mean.expand_as(means).contiguous(), scale.expand_as(means).contiguous(), bias)
    return result.reshape(input._array.shape)


def _checked_group_norm(input: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    shape = input._array.shape
    if len(shape) < 2:
        raise RuntimeError(f"Expected at least 2 dimensions for input tensor but received {len(shape)}")
    if groups <= 0 or shape[1] % groups:
        raise RuntimeError(
            "Expected number of channels in input to be divisible by num_groups, "
            f"but got input of shape {list(shape)} and num_groups={groups}"
        )
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None and parameter._array.shape != shape[1:2]:
            raise RuntimeError(
                f"Expected {name} to be a vector of size equal to the number of channels in input, "
                f"but got {name} of shape {list(parameter.shape)} and input of shape {list(shape)}"
            )
    _check_dtypes("group_norm", input, weight, bias)
    return _group_norm(input, weight, bias, operator.index(groups), float(eps))


@composite("nn.functional")
def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Standardise each sample over each group of channels, then scale and shift by channel."""
    if input._array.size == num_groups and input.shape[1:2] == (num_groups,):
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {list(input.shape)}")
    return _checked_group_norm(input, num_groups, weight, bias, eps)


@composite("torch", name="group_norm")
def _torch_group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    """`nn.functional.group_norm`. It never uses cuDNN, whatever `cudnn_enabled` allows."""
    return _checked_group_norm(input, num_groups, weight, bias, eps)


@composite("torch")
def native_group_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, N: int, C: int, HxW: int, group: int, eps: float
) -> Triple:
    """`group_norm`, with the mean and the inverse deviation of each sample's groups."""
    if input.shape[:2] != (N, C) or input.numel() != N * C * HxW:
        raise RuntimeError(f"native_group_norm: input of shape {list(input.shape)} is not {N} x {C} x {HxW}")
    result = _checked_group_norm(input, group, weight, bias, eps)
    dtype = next((parameter.dtype for parameter in (weight, bias) if parameter is not None), input.dtype)
    _, mean, variance = _moments(_grouped(input, group).to(input.dtype.opmath), (2, 3))
    return result, mean.reshape(N, group).to(dtype), (variance + eps).rsqrt().reshape(N, group).to(dtype)


# Over the batch, or over each instance, with running statistics


@view_op("ViewBackward0", lambda grad, input_shape: grad.reshape(input_shape))
def _channel_view(shape: Shape, strides: Shape, name: str, channels: int, rank: int) -> Geometry:
    """A vector, shaped to broadcast along dimension 1. Views are planned once, so the check here costs nothing."""
    if shape != (channels,):
        raise RuntimeError(f"{name} should contain {channels} elements not {'x'.join(map(str, shape)) or 1}")
    ones = (1,) * (rank - 2)
    return shape + ones, strides + ones, 0


def _by_channel(name: str, vector: Tensor | None, input: Tensor) -> Any:
    shape = input._array.shape
    return None if vector is None else _channel_view(vector, name, shape[1], len(shape))


def _batch_dims(input: Tensor) -> Shape:
    return (0, *range(2, input._array.ndim))


@formula
def _batch_gradients(grad: Tensor, input: Tensor, weight: Tensor | None, eps: float, *, dims: Shape) -> Triple:
    centred, _, variance = _moments(input, dims)
    scale = (variance + eps).rsqrt()
    gradient, weighted = _through_moments(grad, centred, scale, dims), (grad * centred).sum(dims, keepdim=True) * scale
    return gradient if weight is None else gradient * weight, weighted, grad.sum(dims, keepdim=True)


def _training_gradients(grad: Triple, input: Tensor, weight: Tensor | None, eps: float) -> Gradients:
    weight = _by_channel("weight", weight, input)
    gradient, *sums = _batch_gradients(grad[0], input, weight, eps, dims=_batch_dims(input))
    if not input.numel():  # the scale is NaN then
        sums = [total.new_zeros(total.shape) for total in sums]
    return gradient, *[total.reshape(-1) for total in sums]


@fused("NativeBatchNormBackward0", _training_gradients)
def _training_batch_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Triple:
    """The result, and the mean and variance, which the caller detaches."""
    weight, bias = _by_channel("weight", weight, input), _by_channel("bias", bias, input)
    return _standardize_with_moments(_in_usual_format(input), weight, bias, eps, dims=_batch_dims(input))


def _frozen_gradients(
    grad: Tensor,
    needs: Sequence[bool],
    input: Tensor,
    weight: Tensor | None,
    running: tuple[Tensor, Tensor],
    eps: float,
) -> Gradients:
    mean, variance = (_by_channel("running statistics", each, input) for each in running)
    scale = (variance.to(variance.dtype.opmath) + eps).rsqrt()
    gain = scale if weight is None else scale * _by_channel("weight", weight, input)
    sums = _parameter_gradients(grad, input, mean, scale, dims=_batch_dims(input)) if any(needs[1:]) else ()
    return grad * gain if needs[0] else None, *[total.reshape(-1) for total in sums]


@fused("NativeBatchNormBackward0", _frozen_gradients)
def _frozen_batch_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, running: tuple[Tensor, Tensor], eps: float
) -> Tensor:
    mean, variance = _by_channel("running_mean", running[0], input), _by_channel("running_var", running[1], input)
    weight, bias = _by_channel("weight", weight, input), _by_channel("bias", bias, input)
    return _standardize_by(_in_usual_format(input), mean, variance, weight, bias, eps)


def _check_running(
    name: str, input: Tensor, mean: Tensor | None, variance: Tensor | None, *parameters: Tensor | None
) -> None:
    if input._array.ndim < 2:
        raise IndexError(f"{name}: expected an input with a batch and channels, but got size {list(input.shape)}")
    if (mean is None) != (variance is None):
        raise ValueError("running_mean and running_var must either both be None or neither be None")
    if state.grad and any_requires_grad((mean, variance)):
        raise RuntimeError(f"The function '{name}' is not differentiable with respect to its running statistics")
    _check_dtypes(name, input, mean, variance, *parameters)


def _from_running(
    input: Tensor, mean: Tensor | None, variance: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    if mean is None or variance is None:
        raise RuntimeError("running_mean must be defined in evaluation mode")
    if state.grad and any_requires_grad((input, weight, bias)):
        mean, variance = mean.clone(), variance.clone()  # a training step may move them before the backward pass
    return _frozen_batch_norm(input, weight, bias, (mean, variance), float(eps))


def _track(input: Tensor, running: Sequence[Any], current: Sequence[Tensor], count: int, momentum: float) -> None:
    """Move the running mean and variance towards those of `count` values. The variance is kept unbiased."""
    if running[0] is not None and input._array.size:
        corrections = (1.0, count / (count - 1) if count > 1 else math.nan)
        views = _by_channel("running_mean", running[0], input), _by_channel("running_var", running[1], input)
        for kept, value, correction in zip(views, current, corrections):
            _blend.update([kept], kept, value.detach().view(kept.shape), float(momentum), correction)


def _from_batch(
    input: Tensor, running: Sequence[Any], weight: Tensor | None, bias: Tensor | None, momentum: float, eps: float
) -> Triple:
    result, mean, variance = _training_batch_norm(input, weight, bias, float(eps))
    _track(input, running, (mean, variance), input._array.size // max(input._array.shape[1], 1), momentum)
    return result, mean, variance


@composite("nn.functional")
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise each channel: by the batch when training, which updates the running statistics, or else by those."""
    if input._array.shape == (0,):
        return input.clone()
    _check_running("batch_norm", input, running_mean, running_var, weight, bias)
    if eps < 0 or (training and eps == 0):
        raise ValueError(f"batch_norm eps must be {'positive during training' if training else 'non-negative'}: {eps}")
    if not training:
        return _from_running(input, running_mean, running_var, weight, bias, eps)
    if input._array.size == input._array.shape[1] > 0:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {input.shape}")
    return _from_batch(input, (running_mean, running_var), weight, bias, momentum, eps)[0]


@composite("torch")
def native_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Triple:
    """`batch_norm`, with the batch's mean and inverse deviation. Those are empty unless training."""
    _check_running("native_batch_norm", input, running_mean, running_var, weight, bias)
    dtype = next((each.dtype for each in (weight, bias, running_mean) if each is not None), input.dtype)
    if not training:
        result = _from_running(input, running_mean, running_var, weight, bias, eps)
        return result, input.new_empty(0, dtype=dtype), input.new_empty(0, dtype=dtype)
    result, mean, variance = _from_batch(input, (running_mean, running_var), weight, bias, momentum, eps)
    return result, mean.detach().reshape(-1).to(dtype), (variance.detach() + eps).rsqrt().reshape(-1).to(dtype)


@composite("torch", name="batch_norm")
def _torch_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """`nn.functional.batch_norm`. It never uses cuDNN, whatever `cudnn_enabled` allows."""
    return native_batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps)[0]


@composite("nn.functional")
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise each channel of each sample, by its own statistics or by the running ones."""
    _check_running("instance_norm", input, running_mean, running_var, weight, bias)
    input, positions = input.contiguous(memory_format=contiguous_format), math.prod(input.shape[2:])
    if not use_input_stats:
        return _from_running(input, running_mean, running_var, weight, bias, eps)
    if positions == 1:
        raise ValueError(f"Expected more than 1 spatial element when training, got input size {input.shape}")
    result = _checked_group_norm(input, input.shape[1] or 1, weight, bias, eps)
    if running_mean is not None:
        _, mean, variance = _moments(input.detach().to(input.dtype.opmath).flatten(2), (2,))
        _track(input, (running_mean, running_var), (mean.mean(0), variance.mean(0)), positions, momentum)
    return result


@composite("torch", name="instance_norm")
def _torch_instance_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """`nn.functional.instance_norm`. It never uses cuDNN, whatever `cudnn_enabled` allows."""
    return instance_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)


@composite("nn.functional")
def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """Divide each element by a power of the mean square of `size` neighbouring channels."""
    if input.ndim < 3:
        raise ValueError(f"Expected 3D or higher dimensionality input (got {input.ndim} dimensions)")
    if not input.numel():
        return input
    batch, channels, *rest = input.shape
    padded = input.new_zeros(batch, channels + size - 1, *rest)
    padded.narrow(1, size // 2, channels).copy_(input * input)
    totals = padded.unfold(1, size, 1).sum(-1)
    mean = totals / size if input.is_floating_point() else totals // size
    return input / (mean * alpha + k) ** beta
