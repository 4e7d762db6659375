"""Losses that compare each element of the input with one of the target."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from flowcompat._core.dispatch import composite
from flowcompat._core.elementwise import result_type
from flowcompat._core.formula import formula
from flowcompat._core.geometry import broadcast_shapes
from flowcompat._core.primitive import fused
from flowcompat._core.tensor import Tensor
from flowcompat._operators.activations import log_sigmoid_of, logsigmoid
from flowcompat._operators.layer_arguments import require_floating, warn
from flowcompat._operators.loss_reduction import chosen, reduced

Body = Callable[..., Tensor]


def _elementwise_loss(node: str, values: Body, *slopes: Body) -> Body:
    """The op `(input, target, option, reduction)`, from formulas of the first three: the loss and its derivatives."""
    forward = formula(values)

    def chained(slope: Body) -> Body:
        return formula(lambda input, target, option, grad, share: slope(input, target, option) * (grad * share))

    backward = [chained(slope) for slope in slopes]

    def gradients(
        grad: Tensor, needs: Sequence[bool], input: Tensor, target: Tensor, option: Any, reduction: str
    ) -> list[Tensor | None]:
        share = 1 / max(input.numel(), 1) if reduction == "mean" else 1.0
        return [rule(input, target, option, grad, share) if need else None for rule, need in zip(backward, needs)]

    @fused(f"{node}Backward0", gradients)
    def loss(input: Tensor, target: Tensor, option: Any, reduction: str) -> Tensor:
        require_floating(node, input)
        return reduced(forward(input, target, option), reduction)

    return loss


def _difference_loss(node: str, values: Body, slope: Body) -> Body:
    """The same, from formulas of `(input - target, option)`."""
    return _elementwise_loss(
        node,
        lambda input, target, option: values(input - target, option),
        lambda input, target, option: slope(input - target, option),
        lambda input, target, option: -slope(input - target, option),
    )


def _paired(input: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Both in their common dtype and shape."""
    dtype = result_type(input, target)
    if input.shape != target.shape:
        warn(
            f"Using a target size ({target.shape}) that is different to the input size ({input.shape}). "
            "They are broadcast, which is rarely what was meant."
        )
        shape = broadcast_shapes(input.shape, target.shape)
        input, target = input.expand(shape), target.expand(shape)
    return input.to(dtype), target.to(dtype)


def _weighted(losses: Tensor, weight: Tensor, input: Tensor) -> Tensor:
    if weight.shape != input.shape:
        raise ValueError(f"Weights and input must have the same size, but got {weight.shape} and {input.shape}")
    return losses * weight


def _by_weight(losses: Tensor, weight: Tensor, input: Tensor, reduction: str) -> Tensor:
    losses = _weighted(losses, weight, input)
    return losses.sum() / weight.sum() if reduction == "mean" else reduced(losses, reduction)


_MSE = _difference_loss("MseLoss", lambda error, _: error.square(), lambda error, _: error * 2)


@composite("nn.functional")
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The squared error."""
    reduction = chosen(reduction, size_average, reduce)
    if weight is None:
        return _MSE(*_paired(input, target), None, reduction)
    return _by_weight(_MSE(*_paired(input, target), None, "none"), weight, input, reduction)


@composite("nn.functional")
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The absolute error."""
    reduction, (first, second) = chosen(reduction, size_average, reduce), _paired(input, target)
    losses = (first - second).abs()
    return reduced(losses, reduction) if weight is None else _by_weight(losses, weight, input, reduction)


def _huber(error: Tensor, delta: float) -> Tensor:
    size = error.abs()
    return (error.square() * 0.5).where(size < delta, (size - delta * 0.5) * delta)


def _huber_slope(error: Tensor, delta: float) -> Tensor:
    return error.clamp(-delta, delta)


_HUBER = _difference_loss("HuberLoss", _huber, _huber_slope)
_SMOOTH_L1 = _difference_loss(
    "SmoothL1Loss", lambda error, beta: _huber(error, beta) / beta, lambda error, beta: _huber_slope(error, beta) / beta
)


@composite("nn.functional")
def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    """Half the squared error up to `delta`, and a straight line from there."""
    if delta <= 0:
        raise RuntimeError(f"huber_loss does not support non-positive values for delta, but got {delta}")
    if weight is None:
        return _HUBER(*_paired(input, target), float(delta), chosen(reduction))
    return reduced(_weighted(_HUBER(*_paired(input, target), float(delta), "none"), weight, input), chosen(reduction))


@composite("nn.functional")
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """The absolute error, with a parabola in place of its corner within `beta` of zero."""
    if beta < 0:
        raise RuntimeError(f"smooth_l1_loss does not support negative values for beta, but got {beta}")
    if beta == 0:
        return l1_loss(input, target, size_average, reduce, reduction)
    return _SMOOTH_L1(*_paired(input, target), float(beta), chosen(reduction, size_average, reduce))


def _at_least(values: Tensor, bound: float) -> Tensor:
    return values.masked_fill(values < bound, bound)


def _binary_entropy(input: Tensor, target: Tensor, _: None) -> Tensor:
    return (target - 1) * _at_least((-input).log1p(), -100) - target * _at_least(input.log(), -100)


_BCE = _elementwise_loss(
    "BinaryCrossEntropy",
    _binary_entropy,
    lambda input, target, _: (input - target) / _at_least((1 - input) * input, 1e-12),
    lambda input, target, _: (-input).log1p() - input.log(),
)


def _binary_loss(op: Body, input: Tensor, target: Tensor, option: Any, weight: Tensor | None, reduction: str) -> Tensor:
    if target.shape != input.shape:
        raise ValueError(f"Target size ({target.shape}) must be the same as input size ({input.shape})")
    if weight is None:
        return op(input, target, option, reduction)
    return reduced((op(input, target, option, "none") * weight.expand_as(input)).to(input.dtype), reduction)


@composite("nn.functional")
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The cross entropy of probabilities with target ones. No logarithm counts as less than -100."""
    if target.dtype is not input.dtype:
        raise RuntimeError(f"Found dtype {target.dtype.label} but expected {input.dtype.label}")
    for name, values in (("input", input), ("target", target)):
        if not values.is_meta and not ((values >= 0) & (values <= 1)).all():
            raise RuntimeError(f"all elements of {name} should be between 0 and 1")
    return _binary_loss(_BCE, input, target, None, weight, chosen(reduction, size_average, reduce))


def _positive_share(target: Tensor, pos_weight: Tensor | None) -> Tensor:
    return target if pos_weight is None else target * pos_weight


def _logit_entropy(input: Tensor, target: Tensor, pos_weight: Tensor | None) -> Tensor:
    log_positive = log_sigmoid_of(input)
    return (target - 1) * (log_positive - input) - _positive_share(target, pos_weight) * log_positive


def _logit_slope(input: Tensor, target: Tensor, pos_weight: Tensor | None) -> Tensor:
    positive = _positive_share(target, pos_weight)
    return (positive + (1 - target)) * input.sigmoid() - positive


_BCE_WITH_LOGITS = _elementwise_loss(
    "BinaryCrossEntropyWithLogits",
    _logit_entropy,
    _logit_slope,
    lambda input, target, pos_weight: log_sigmoid_of(-input) - _positive_share(log_sigmoid_of(input), pos_weight),
    lambda input, target, pos_weight: -target * log_sigmoid_of(input),
)


@composite("nn.functional")
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of the input's sigmoid, without its overflow. `pos_weight` scales the positive term."""
    if not target.is_floating_point():
        raise RuntimeError(f"result type Float can't be cast to the desired output type {target.dtype.label}")
    pos_weight = None if pos_weight is None else pos_weight.to(target.dtype).expand_as(input)
    reduction, logits = chosen(reduction, size_average, reduce), input.to(result_type(input, target))
    return _binary_loss(_BCE_WITH_LOGITS, logits, target, pos_weight, weight, reduction).to(target.dtype)


@composite("torch", name="binary_cross_entropy_with_logits")
def _torch_binary_cross_entropy_with_logits(
    input: Tensor, target: Tensor, weight: Tensor | None = None, pos_weight: Tensor | None = None, reduction: int = 0
) -> Tensor:
    """The function in `nn.functional`, with a numbered reduction."""
    return binary_cross_entropy_with_logits(input, target, weight, reduction=reduction, pos_weight=pos_weight)


@composite("nn.functional")
def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The binary cross entropy of logits, averaged over the classes in the last dimension."""
    losses = (target - 1) * logsigmoid(-input) - target * logsigmoid(input)
    return reduced((losses if weight is None else losses * weight).mean(-1), chosen(reduction, size_average, reduce))


_SOFT_MARGIN = _elementwise_loss(
    "SoftMarginLoss",
    lambda input, target, _: -log_sigmoid_of(input * target),
    lambda input, target, _: -target * (-input * target).sigmoid(),
    lambda input, target, _: -input * (-input * target).sigmoid(),
)


@composite("nn.functional")
def soft_margin_loss(
    input: Tensor, target: Tensor, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> Tensor:
    """`log(1 + exp(-target * input))`, for targets of 1 and -1."""
    return _SOFT_MARGIN(input, target.to(input.dtype).expand_as(input), None, chosen(reduction, size_average, reduce))


@composite("torch", name="kl_div")
def _divergence(input: Tensor, target: Tensor, reduction: int | str = 0, *, log_target: bool = False) -> Tensor:
    """The function in `nn.functional`, with a numbered reduction."""
    if not (input.is_floating_point() and target.is_floating_point()):
        raise RuntimeError(f"kl_div: only floating-point inputs are supported, but got {input.dtype}, {target.dtype}")
    losses = target.exp() * (target - input) if log_target else target.xlogy(target) - target * input
    return reduced(losses, chosen(reduction))


@composite("nn.functional")
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """The Kullback-Leibler divergence of log-probabilities from target probabilities, or from their logarithms."""
    if reduction == "batchmean" and size_average is None and reduce is None:
        total = _divergence(input, target, "sum", log_target=log_target)
        return total / input.shape[0] if input.ndim else total
    reduction = chosen(reduction, size_average, reduce)
    if reduction == "mean":
        warn("reduction: 'mean' divides by the number of elements. 'batchmean' gives the divergence as it is defined.")
    return _divergence(input, target, reduction, log_target=log_target)


@composite("nn.functional")
def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: float = 1e-8,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The negative log-likelihood of counts, given rates or their logarithms. `full` adds Stirling's `log(n!)`."""
    losses = input.exp() - target * input if log_input else input - target * (input + eps).log()
    if full:
        log_factorial = target * target.log() - target + (target * (2 * math.pi)).log() * 0.5
        losses = losses + log_factorial.masked_fill(target <= 1, 0)
    return reduced(losses, chosen(reduction, size_average, reduce))


@composite("torch", name="poisson_nll_loss")
def _torch_poisson_nll_loss(
    input: Tensor, target: Tensor, log_input: bool, full: bool, eps: float, reduction: int
) -> Tensor:
    """The function in `nn.functional`, with a numbered reduction."""
    return poisson_nll_loss(input, target, log_input, full, eps=eps, reduction=reduction)


@composite("nn.functional")
def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """The negative log-likelihood of the target, given means and variances. `full` adds the constant term."""
    variance = var if isinstance(var, Tensor) else input.new_full(input.shape, var)
    if not variance.is_meta and (variance < 0).any():
        raise ValueError("var has negative entry/entries")
    if variance.shape != input.shape and variance.shape == input.shape[:-1]:
        variance = variance.unsqueeze(-1)
    mismatched = [own for own, size in zip(variance.shape, input.shape) if own != size]
    if variance.ndim != input.ndim or mismatched not in ([], [1]):
        raise ValueError(f"var is of incorrect size: {list(variance.shape)} for an input of {list(input.shape)}")
    variance = variance.clone()
    variance.detach().clamp_(min=eps)  # autograd does not see the bound, so a small variance can still learn
    losses = (variance.log() + (input - target).square() / variance) * 0.5
    return reduced(losses + math.log(2 * math.pi) / 2 if full else losses, chosen(reduction))
