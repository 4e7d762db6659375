"""How the losses of single elements become the loss that is returned."""

from __future__ import annotations

from flowcompat._core.tensor import Tensor
from flowcompat._operators.layer_arguments import warn

_REDUCTIONS = ("none", "mean", "sum")  # the functions in the top-level namespace number them in this order


def chosen(reduction: str | int, size_average: bool | None = None, reduce: bool | None = None) -> str:
    """The name of the reduction. The two old switches win if either is given."""
    if size_average is not None or reduce is not None:
        reduction = "none" if reduce is not None and not reduce else "mean" if size_average in (None, True) else "sum"
        warn(f"size_average and reduce args will be deprecated, please use reduction='{reduction}' instead.")
    elif reduction == "elementwise_mean":
        warn("reduction='elementwise_mean' is deprecated. Please use reduction='mean' instead.")
        return "mean"
    if reduction in (0, 1, 2):
        return _REDUCTIONS[int(reduction)]
    if reduction not in _REDUCTIONS:
        raise ValueError(f"{reduction} is not a valid value for reduction")
    return str(reduction)


def reduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()
