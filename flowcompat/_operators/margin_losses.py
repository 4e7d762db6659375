"""Losses that want one score or distance to beat another by a margin."""

from __future__ import annotations

import functools
from collections.abc import Callable

from flowcompat._core import dtypes
from flowcompat._core.dispatch import composite
from flowcompat._core.tensor import Tensor
from flowcompat._operators.distances import pairwise_distance
from flowcompat._operators.layer_arguments import require_dtype_of, require_floating
from flowcompat._operators.loss_reduction import chosen, reduced


def _require_same_rank(name: str, *tensors: Tensor) -> None:
    if len({tensor.ndim for tensor in tensors}) > 1:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors)
        raise RuntimeError(f"{name}: the tensors are expected to have the same number of dimensions, but got {shapes}")


@composite("torch", name="hinge_embedding_loss")
def _hinge_embedding(input: Tensor, target: Tensor, margin: float = 1.0, reduction: int | str = 0) -> Tensor:
    """The function in `nn.functional`, with a numbered reduction."""
    losses = (float(margin) - input).clamp_min(0).where(target != 1, 0) + input.where(target != -1, 0)
    return reduced(losses, chosen(reduction))


@composite("nn.functional")
def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The input where the target is 1, and its shortfall from `margin` where the target is -1."""
    return _hinge_embedding(input, target, margin, chosen(reduction, size_average, reduce))


@composite("torch", name="margin_ranking_loss")
def _margin_ranking(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, reduction: int | str = 0
) -> Tensor:
    """The function in `nn.functional`, with a numbered reduction."""
    _require_same_rank("margin_ranking_loss", input1, input2, target)
    return reduced((target * (input2 - input1) + float(margin)).clamp_min(0), chosen(reduction))


@composite("nn.functional")
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """By how much the first input (target 1) or the second (target -1) fails to lead by `margin`."""
    return _margin_ranking(input1, input2, target, margin, chosen(reduction, size_average, reduce))


@composite("torch", name="cosine_embedding_loss")
def _cosine_embedding(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, reduction: int | str = 0
) -> Tensor:
    """The function in `nn.functional`, with a numbered reduction."""
    if target.ndim > 1:
        raise RuntimeError("0D or 1D target tensor expected, multi-target not supported")
    if not input1.ndim == input2.ndim == target.ndim + 1:
        raise RuntimeError(
            f"{target.ndim}D target tensor expects {target.ndim + 1}D input tensors, "
            f"but found inputs with sizes {list(input1.shape)} and {list(input2.shape)}."
        )
    first, second = ((vectors * vectors).sum(-1) + 1e-12 for vectors in (input1, input2))
    cosine = (input1 * input2).sum(-1) / (first * second).sqrt()
    losses = (1 - cosine).where(target == 1, 0) + (cosine - margin).clamp_min(0).where(target == -1, 0)
    return reduced(losses, chosen(reduction))


@composite("nn.functional")
def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """One minus the cosine where the target is 1, and the cosine's excess over `margin` where it is -1."""
    return _cosine_embedding(input1, input2, target, margin, chosen(reduction, size_average, reduce))


def _triplet_losses(
    anchor: Tensor, positive: Tensor, negative: Tensor, distance: Callable[..., Tensor], margin: float, swap: bool
) -> Tensor:
    if margin <= 0:
        raise ValueError(f"margin must be greater than 0, got {margin}")
    _require_same_rank("triplet loss", anchor, positive, negative)
    near, far = distance(anchor, positive), distance(anchor, negative)
    if swap:
        far = far.minimum(distance(positive, negative))
    return (margin + near - far).clamp_min(0)


@composite("nn.functional")
def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """By how much the negative fails to be `margin` further from the anchor (with `swap`, from both) than the other."""
    distance = pairwise_distance if distance_function is None else distance_function
    return reduced(_triplet_losses(anchor, positive, negative, distance, margin, swap), chosen(reduction))


@composite("torch", name="triplet_margin_loss")
def _triplet_margin(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: int | str = 0,
) -> Tensor:
    """The function in `nn.functional`, with a numbered reduction."""
    distance = functools.partial(pairwise_distance, p=p, eps=eps)
    return reduced(_triplet_losses(anchor, positive, negative, distance, margin, swap), chosen(reduction))


@composite("nn.functional")
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`triplet_margin_with_distance_loss`, with the `p`-norm as the distance."""
    return _triplet_margin(anchor, positive, negative, margin, p, eps, swap, chosen(reduction, size_average, reduce))


def _score_rows(name: str, input: Tensor, target: Tensor, lowest: int) -> Tensor:
    """The input as (samples, classes), once the targets are known to be classes of it."""
    require_floating(name, input)
    if input.ndim > 2 or input.shape[-1:] == (0,):
        raise RuntimeError(
            f"Expected non-empty vector or matrix with optional 0-dim batch size, but got: {list(input.shape)}"
        )
    if target.dtype is not dtypes.int64:
        raise RuntimeError(f"expected scalar type Long but found {target.dtype.label}")
    scores = input if input.ndim == 2 else input.reshape(1, -1)
    if not target.is_meta and ((target < lowest) | (target >= scores.shape[1])).any():
        raise RuntimeError(f"{name}: target out of range for {scores.shape[1]} classes")
    return scores


@composite("nn.functional")
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """By how much the target class fails to lead each other one by `margin`, to the power `p`, averaged."""
    if p not in (1, 2) or (weight is not None and weight.ndim != 1):
        raise ValueError("only p == 1 and p == 2 supported, and weight must be one-dimensional")
    scores = _score_rows("multi_margin_loss", input, target, 0)
    if target.ndim > 1 or target.numel() != len(scores):
        raise RuntimeError(f"inconsistent target size, expected {len(scores)} but got {list(target.shape)}")
    if weight is not None and len(weight) != scores.shape[1]:
        raise RuntimeError(f"inconsistent weight size, expected {scores.shape[1]} but got {list(weight.shape)}")
    require_dtype_of(input, weight)
    index = target.reshape(-1, 1)
    shortfall = (margin - scores.gather(1, index) + scores).relu().scatter(1, index, 0)
    losses = (shortfall if p == 1 else shortfall.square()).mean(1)
    losses = losses if weight is None else losses * weight[index[:, 0]]
    return reduced(losses.reshape(target.shape), chosen(reduction, size_average, reduce))


@composite("nn.functional")
def multilabel_margin_loss(
    input: Tensor, target: Tensor, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> Tensor:
    """By how much each target class fails to lead each other class by 1. A row of targets ends at its first -1."""
    scores = _score_rows("multilabel_margin_loss", input, target, -1)
    if target.numel() != input.numel() or (target.shape != input.shape and 2 in (input.ndim, target.ndim)):
        raise RuntimeError(f"inconsistent target size: {list(target.shape)} for input of size: {list(input.shape)}")
    labels = target.reshape(scores.shape)
    listed = (labels < 0).cumsum(1) == 0
    if not labels.is_meta:  # the work below grows with the longest list of labels
        longest = int(listed.any(0).sum())
        labels, listed = labels[:, :longest], listed[:, :longest]
    index = labels.clamp_min(0)
    others = index.new_zeros(scores.shape).scatter_add(1, index, listed.long()) == 0
    shortfall = (1 - scores.gather(1, index).unsqueeze(2) + scores.unsqueeze(1)).relu()
    losses = shortfall.where(listed.unsqueeze(2) & others.unsqueeze(1), 0).sum(1).mean(1)
    return reduced(losses.reshape(input.shape[:-1]), chosen(reduction, size_average, reduce))
