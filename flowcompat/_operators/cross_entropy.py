"""The negative log-likelihood of classes, from log-probabilities or straight from logits.

From logits, the log-probabilities are never stored: the forward pass only reads the input, and the backward pass
reads it once more to write its gradient.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from flowcompat._core import dtypes
from flowcompat._core.autograd.graph import requires_grad
from flowcompat._core.backend import Array, Shape
from flowcompat._core.dispatch import composite
from flowcompat._core.formula import formula
from flowcompat._core.primitive import Spec, fused, primitive
from flowcompat._core.state import state
from flowcompat._core.tensor import Tensor
from flowcompat._operators.layer_arguments import require_dtype_of, require_floating
from flowcompat._operators.loss_reduction import chosen, reduced
from flowcompat._operators.matmul import linear


def _target_specs(target: Tensor, classes: int, ignore_index: int) -> tuple[Spec, Spec]:
    if target.dtype not in (dtypes.int64, dtypes.uint8):
        raise RuntimeError(f"expected target dtype to be Long or Byte, but got {target.dtype.label}")
    return Spec(target.shape, dtypes.int64), Spec(target.shape, dtypes.bool_)


@primitive(_target_specs)
def _read_targets(xp: Any, target: Array, classes: int, ignore_index: int) -> tuple[Array, Array]:
    """Classes that are safe to index with, and which of them stand in for ignored ones."""
    ignored = target == ignore_index
    index = xp.where(ignored, 0, target)
    wrong = (index < 0) | (index >= classes)
    if wrong.any():
        raise IndexError(f"Target {int(target[wrong][0])} is out of bounds.")
    return index, ignored


class _Targets:
    """For each sample: its class, whether it is ignored, and its weight. Each keeps the class axis, with size 1."""

    def __init__(self, input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> None:
        self.index, self.ignored = _read_targets(target.unsqueeze(1), input.shape[1], operator.index(ignore_index))
        weights = ~self.ignored if weight is None else weight[self.index].masked_fill(self.ignored, 0)
        self.weights = weights.to(input.dtype.opmath)

    def reduce(self, losses: Tensor, reduction: str) -> Tensor:
        losses = losses.masked_fill(self.ignored, 0)
        if reduction == "none":
            return losses.squeeze(1)
        return losses.sum() / self.weights.sum() if reduction == "mean" else losses.sum()

    def spread(self, grad: Tensor, reduction: str) -> Tensor:
        """The gradient of each sample's unweighted loss."""
        shares = self.weights / self.weights.sum() if reduction == "mean" else self.weights
        return (shares * (grad.unsqueeze(1) if reduction == "none" else grad)).masked_fill(self.ignored, 0)


@formula
def _log_partition(input: Tensor, *, dims: Shape) -> tuple[Tensor, Tensor]:
    """In two parts, since their sum would round away the second when the logits are large."""
    peak = input.amax(dims, keepdim=True)
    return peak, (input - peak).exp().sum(dims, keepdim=True).log()


@formula
def _scaled_probabilities(input: Tensor, peak: Tensor, log_total: Tensor, scale: Tensor) -> Tensor:
    return (input - peak - log_total).exp() * scale


def _from_log_probabilities(input: Tensor, targets: _Targets, reduction: str) -> Tensor:
    return targets.reduce(input.gather(1, targets.index) * -targets.weights, reduction).to(input.dtype)


def _log_probability_gradient(grad: Tensor, input_shape: Shape, targets: _Targets, reduction: str) -> Tensor:
    return grad.new_zeros(input_shape).scatter_(1, targets.index, -targets.spread(grad, reduction).to(grad.dtype))


def _from_logits(input: Tensor, partition: tuple[Tensor, Tensor], targets: _Targets, reduction: str) -> Tensor:
    peak, log_total = partition
    surprise = peak.to(log_total.dtype) - input.gather(1, targets.index) + log_total
    return targets.reduce(surprise * targets.weights, reduction).to(input.dtype)


def _logit_gradient(
    grad: Tensor, input: Tensor, partition: tuple[Tensor, Tensor], targets: _Targets, reduction: str
) -> Tensor:
    if state.grad:  # a higher order needs the partition with its history
        partition = _log_partition(input, dims=(1,))
    scale = targets.spread(grad, reduction)
    return _scaled_probabilities(input, *partition, scale).scatter_add_(1, targets.index, -scale.to(input.dtype))


@functools.cache
def _recorded(function: Callable[..., Tensor], gradient: Callable[..., Tensor], rank: int) -> Callable[..., Tensor]:
    return fused("NllLossBackward0" if rank == 2 else "NllLoss2DBackward0", {"input": gradient})(function)


def _check_weight(input: Tensor, weight: Tensor | None) -> None:
    if weight is not None and weight.shape != input.shape[1:2]:
        raise RuntimeError(
            f"weight tensor should be defined either for all {input.shape[1]} classes or no classes "
            f"but got weight tensor of shape: {list(weight.shape)}"
        )


def _checked_targets(input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> _Targets:
    require_floating("nll_loss", input)
    if input.ndim < 2:
        raise ValueError(f"Expected 1 or more dimensions (got {input.ndim})")
    if target.shape[:1] != input.shape[:1]:
        given = target.shape[0] if target.ndim else 0
        raise ValueError(f"Expected input batch_size ({input.shape[0]}) to match target batch_size ({given}).")
    if input.ndim == 2 and target.ndim > 1:
        raise RuntimeError("0D or 1D target tensor expected, multi-target not supported")
    if target.shape[1:] != input.shape[2:]:
        raise RuntimeError(f"Expected target size {[input.shape[0], *input.shape[2:]]}, got {list(target.shape)}")
    _check_weight(input, weight)
    require_dtype_of(input, weight)
    if weight is not None and state.grad and requires_grad(weight):
        raise RuntimeError("The function 'nll_loss' is not differentiable with respect to argument 'weight'.")
    return _Targets(input, target, weight, ignore_index)


@composite("nn.functional")
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The negated log-probability of each target class. A mean is weighted by the classes' `weight`."""
    reduction = chosen(reduction, size_average, reduce)
    if input.ndim == 1:
        return nll_loss(input[None], target.reshape(-1), weight, None, ignore_index, None, reduction).squeeze()
    targets = _checked_targets(input, target, weight, ignore_index)
    return _recorded(_from_log_probabilities, _log_probability_gradient, input.ndim)(input, targets, reduction)


def _weighted_log_softmax(input: Tensor, weight: Tensor | None) -> Tensor:
    scores = input.log_softmax(1)
    return scores if weight is None else scores * weight.view(-1, *[1] * (input.ndim - 2))


def _against_probabilities(
    input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, reduction: str, smoothing: float
) -> Tensor:
    if not target.is_floating_point():
        raise RuntimeError(
            f"Expected floating point type for target with class probabilities, got {target.dtype.label}"
        )
    if ignore_index >= 0:
        raise RuntimeError("ignore_index is not supported for floating point target")
    _check_weight(input, weight)
    if smoothing:
        target = target * (1 - smoothing) + smoothing / input.shape[1]
    return reduced(-(_weighted_log_softmax(input, weight) * target).sum(1), reduction)


@composite("nn.functional")
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross entropy of logits with target classes, or with target probabilities of the same shape."""
    reduction = chosen(reduction, size_average, reduce)
    if label_smoothing > 1:
        raise RuntimeError(f"label_smoothing must be between 0.0 and 1.0. Got: {label_smoothing}")
    if input.ndim == 1:
        target = target[None] if target.shape == input.shape else target.reshape(-1)
        return cross_entropy(
            input[None], target, weight, None, ignore_index, None, reduction, label_smoothing
        ).squeeze()
    smoothing = max(label_smoothing, 0)
    if target.shape == input.shape:
        return _against_probabilities(input, target, weight, ignore_index, reduction, smoothing)
    targets = _checked_targets(input, target, weight, ignore_index)
    partition = _log_partition(input.detach(), dims=(1,))
    loss = _recorded(_from_logits, _logit_gradient, input.ndim)(input, partition, targets, reduction)
    if not smoothing:
        return loss
    uniform = targets.reduce(-_weighted_log_softmax(input, weight).mean(1, keepdim=True), reduction)
    return (loss * (1 - smoothing) + uniform * smoothing).to(input.dtype)


@composite("nn.functional")
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
) -> Tensor:
    """`cross_entropy` of a linear layer's output. The logits are made whole, however `options` would chunk them."""
    if input.ndim not in (1, 2) or linear_weight.ndim < 2 or linear_weight.shape[-1] != input.shape[-1]:
        raise RuntimeError(
            f"linear_cross_entropy: input of shape {list(input.shape)} and linear_weight of shape "
            f"{list(linear_weight.shape)} are not ([batch,] features) and (classes, ..., features)"
        )
    outputs = linear_weight.shape[:-1]
    if linear_bias is not None and linear_bias.shape != outputs:
        raise RuntimeError(f"expected linear_bias of shape {list(outputs)}, but got {list(linear_bias.shape)}")
    projection = linear_weight.reshape(math.prod(outputs), input.shape[-1])
    logits = linear(input, projection, None if linear_bias is None else linear_bias.reshape(-1))
    logits = logits.reshape((*input.shape[:-1], *outputs))
    ignore_index = -100 if ignore_index is None else ignore_index
    return cross_entropy(logits, target, weight, None, ignore_index, None, reduction, label_smoothing)
