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
from flowcompat._core.backend import Backend, Shape
from flowcompat._core.dispatch import composite
from flowcompat._core.formula import formula
from flowcompat._core.primitive import common_backend, fused
from flowcompat._core.state import state
from flowcompat._core.tensor import Tensor
from flowcompat._operators.addressing import counting, outlier
from flowcompat._operators.layer_arguments import require_dtype_of, require_floating
from flowcompat._operators.loss_reduction import chosen, reduced
from flowcompat._operators.matmul import linear


class _Targets:
    """For each sample: its class, whether it is ignored, and its weight. Each keeps the class axis, with size 1.

    `ignored` is None if none is, and `weights` if all are 1.
    """

    def __init__(self, input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> None:
        if target.dtype not in (dtypes.int64, dtypes.uint8):
            raise RuntimeError(f"expected target dtype to be Long or Byte, but got {target.dtype.label}")
        common_backend("nll_loss", (input, target, weight))
        self.index, classes, ignore_index = target.unsqueeze(1).long(), input.shape[1], operator.index(ignore_index)
        self.ignored = self.weights = None
        if 0 <= ignore_index < classes or outlier(self.index, 0, classes) is not None:
            self.ignored = self.index == ignore_index
            self.index = self.index.masked_fill(self.ignored, 0)
            if (wrong := outlier(self.index, 0, classes)) is not None:
                raise IndexError(f"Target {wrong} is out of bounds.")
            self.weights = (~self.ignored).to(input.dtype.opmath)
        if weight is not None:
            self.weights = self._unless_ignored(weight[self.index].to(input.dtype.opmath))

    def _unless_ignored(self, values: Tensor) -> Tensor:
        return values if self.ignored is None else values.masked_fill(self.ignored, 0)

    def weighted(self, values: Tensor) -> Tensor:
        return values if self.weights is None else values * self.weights

    def _averaged(self, values: Tensor, reduction: str) -> Tensor:
        if reduction != "mean":
            return values
        return values / (self.index.numel() if self.weights is None else self.weights.sum())

    def reduce(self, losses: Tensor, reduction: str) -> Tensor:
        losses = self._unless_ignored(losses)
        return losses.squeeze(1).clone() if reduction == "none" else self._averaged(losses.sum(), reduction)

    def spread(self, grad: Tensor, reduction: str) -> Tensor:
        """The gradient of each sample's unweighted loss, in a shape that broadcasts."""
        grad = (grad.unsqueeze(1) if reduction == "none" else grad).to(grad.dtype.opmath)
        return self._unless_ignored(self.weighted(self._averaged(grad, reduction)))

    def as_numbers(self, input: Tensor) -> tuple[Tensor, Tensor]:
        """All the classes, and the targets, as floats that a formula can compare."""
        classes = input.shape[1]
        dtype = dtypes.float32 if classes <= 1 << 24 else dtypes.float64
        return _class_numbers(classes, input.ndim, dtype, input._kind.backend), self.index.to(dtype)


@functools.lru_cache(8)
def _class_numbers(classes: int, rank: int, dtype: dtypes.dtype, backend: Backend) -> Tensor:
    return counting(classes, backend, (classes, *[1] * (rank - 2))).to(dtype)


@formula
def _log_partition(input: Tensor, classes: Tensor, target: Tensor, *, dims: Shape) -> tuple[Tensor, ...]:
    """In two parts, since their sum would round away the second when the logits are large. Then the loss."""
    peak = input.amax(dims, keepdim=True)
    log_total = (input - peak).exp().sum(dims, keepdim=True).log()
    return peak, log_total, peak - input.where(classes == target, 0).sum(dims, keepdim=True) + log_total


@formula
def _probability_errors(
    input: Tensor, classes: Tensor, target: Tensor, peak: Tensor, log_total: Tensor, scale: Tensor
) -> Tensor:
    probabilities = (input - peak - log_total).exp()
    return (probabilities - 1).where(classes == target, probabilities) * scale


def _from_log_probabilities(input: Tensor, targets: _Targets, reduction: str) -> Tensor:
    picked = input.gather(1, targets.index).to(input.dtype.opmath)
    return targets.reduce(-targets.weighted(picked), reduction).to(input.dtype)


def _log_probability_gradient(grad: Tensor, input_shape: Shape, targets: _Targets, reduction: str) -> Tensor:
    slopes = -targets.spread(grad, reduction).to(grad.dtype).expand(targets.index.shape)
    return grad.new_zeros(input_shape).scatter_(1, targets.index, slopes)


def _from_logits(input: Tensor, numbers: Any, partition: Any, targets: _Targets, reduction: str) -> Tensor:
    return targets.reduce(targets.weighted(partition[2]), reduction).to(input.dtype)


def _logit_gradient(
    grad: Tensor, input: Tensor, numbers: Any, partition: Any, targets: _Targets, reduction: str
) -> Tensor:
    if state.grad:  # a higher order needs the partition with its history
        partition = _log_partition(input, *numbers, dims=(1,))
    return _probability_errors(input, *numbers, *partition[:2], targets.spread(grad, reduction))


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
    numbers = targets.as_numbers(input)
    partition = _log_partition(input.detach(), *numbers, dims=(1,))
    loss = _recorded(_from_logits, _logit_gradient, input.ndim)(input, numbers, partition, targets, reduction)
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
