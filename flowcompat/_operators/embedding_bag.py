"""Sums, means and maxima of bags of embeddings."""

from __future__ import annotations

import math

from flowcompat._core import dtypes
from flowcompat._core.dispatch import composite
from flowcompat._core.tensor import Tensor
from flowcompat._operators.binning import searchsorted
from flowcompat._operators.creation import arange
from flowcompat._operators.gathering import embedding
from flowcompat._operators.joining import cat
from flowcompat._operators.layer_arguments import require_dtype_of


def _bag_numbers(input: Tensor, offsets: Tensor | None, include_last_offset: bool) -> tuple[Tensor, int]:
    """The bag of each index, and how many bags there are. Indices past a last offset get that number."""
    places = arange(input.numel(), device=input.device)
    if input.ndim == 2:
        if offsets is not None:
            raise ValueError("if input is 2D, then offsets has to be None, as each row is a bag")
        return places // max(input.shape[1], 1), len(input)
    if input.ndim != 1:
        raise ValueError(f"input has to be 1D or 2D Tensor, but got Tensor of dimension {input.ndim}")
    if offsets is None or offsets.ndim != 1:
        raise ValueError("offsets has to be a 1D Tensor when the input is one")
    if offsets.dtype.category != dtypes.INTEGRAL or len(offsets) < include_last_offset:
        raise RuntimeError(f"embedding_bag: bad offsets, of type {offsets.dtype} and size {list(offsets.shape)}")
    checkable = len(offsets) and not offsets.is_meta
    if checkable and (offsets[0] != 0 or offsets[-1] > len(input) or (offsets.diff() < 0).any()):
        raise RuntimeError(f"embedding_bag: offsets have to rise from 0 to at most {len(input)}, the input's length")
    bags = searchsorted(offsets.long(), places, right=True) - 1
    return bags.clamp_min(0), len(offsets) - include_last_offset


def _maxima(rows: Tensor, bags: Tensor, slots: int) -> Tensor:
    """The first of equal maxima is the one chosen, and so gets the whole gradient. An empty bag gives zeros."""
    (count, width), values = rows.shape, rows.detach()
    index = bags.unsqueeze(1).expand_as(rows)
    peaks = values.new_full((slots, width), -math.inf).scatter_reduce(0, index, values, "amax")
    places = arange(count, device=rows.device).unsqueeze(1).where((values == peaks[bags]) | values.isnan(), count)
    winners = places.new_full((slots, width), count).scatter_reduce(0, index, places, "amin")
    return cat([rows, rows.new_zeros(1, width)]).gather(0, winners)


@composite("nn.functional")
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """Combine the embeddings in each bag: a row of a 2-D input, or a run of a 1-D one that starts at an offset."""
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"mode has to be one of sum, mean or max, but got {mode!r}")
    if mode == "max" and (scale_grad_by_freq or sparse):
        raise ValueError("max mode supports neither scaling the gradient by the frequency nor sparse weights")
    if weight.ndim != 2:
        raise ValueError(f"weight has to be a 2D Tensor, but got Tensor of dimension {weight.ndim}")
    if per_sample_weights is not None and per_sample_weights.shape != input.shape:
        raise ValueError(f"embedding_bag: per_sample_weights must have the input's shape, {list(input.shape)}")
    if per_sample_weights is not None and mode != "sum":
        raise NotImplementedError(f"embedding_bag: per_sample_weights is only supported for mode='sum', not {mode!r}")
    require_dtype_of(weight, per_sample_weights)
    (bags, count), indices = _bag_numbers(input, offsets, bool(include_last_offset)), input.reshape(-1)
    indices = indices.long() if indices.dtype.category == dtypes.INTEGRAL else indices
    rows = embedding(indices, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
    rows = rows.to(weight.dtype.opmath)
    if padding_idx is not None:  # into one more bag, which is dropped
        bags = bags.masked_fill(indices == padding_idx % len(weight), count)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(-1, 1)
    if mode == "max":
        result = _maxima(rows, bags, count + 1)
    else:
        result = rows.new_zeros(count + 1, rows.shape[1]).index_add(0, bags, rows)
    if mode == "mean":
        sizes = bags.new_zeros(count + 1).index_add(0, bags, bags.new_ones(len(bags)))
        result = result / sizes.clamp_min(1).unsqueeze(1)
    return result[:count].to(weight.dtype, copy=True)
