"""Finding which bin or group each element falls in, and counting them."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from flowcompat._core import dtypes
from flowcompat._core.backend import Array
from flowcompat._core.dispatch import composite, return_type
from flowcompat._core.elementwise import result_type
from flowcompat._core.geometry import wrap_dim
from flowcompat._core.primitive import Spec, primitive
from flowcompat._core.tensor import Tensor
from flowcompat._operators.creation import linspace
from flowcompat._operators.pointwise import BOTH, check_floating, check_real


def _unique_rule(input: Tensor, dim: int | None, consecutive: bool, inverse: bool) -> tuple[Spec, Spec, Spec]:
    check_real("unique", input)
    return Spec(None, input.dtype), Spec(None, dtypes.int64), Spec(None, dtypes.int64)


@primitive(_unique_rule, widen=True)
def _unique(xp: Any, input: Array, dim: int | None, consecutive: bool, inverse: bool) -> tuple[Array, Array, Array]:
    items = input.ravel() if dim is None else xp.moveaxis(input, dim, 0)
    count = len(items)
    rows = items.reshape(count, math.prod(items.shape[1:]))
    order: Any = slice(None)
    if not consecutive and rows.size:
        if dim is None and not inverse:
            items = xp.sort(items)
        else:
            order = xp.argsort(items) if dim is None else xp.lexsort(rows.T[::-1])
            items = items[order]
        rows = items.reshape(rows.shape)
    fresh = xp.ones(count + 1, bool)  # whether a group starts here; the one past the end closes the last
    fresh[1:count] = (rows[1:] != rows[:-1]).any(1)
    starts = xp.flatnonzero(fresh)
    groups = xp.empty(count if inverse else 0, "int64")
    if inverse:
        groups[order] = xp.cumsum(fresh[:count]) - 1
    values = items[starts[:-1]]
    if dim is None:
        return values, groups.reshape(input.shape if inverse else 0), xp.diff(starts)
    return xp.moveaxis(values, 0, dim), groups, xp.diff(starts)


def _groups(input: Tensor, dim: int | None, consecutive: bool, inverse: bool, counts: bool) -> Any:
    if dim is not None:
        input.size(dim)  # a 0-d tensor has none
        dim = wrap_dim(dim, input.ndim)
    values, *extras = _unique(input, dim, consecutive, inverse)
    wanted = [extra for extra, asked in zip(extras, (inverse, counts)) if asked]
    return (values, *wanted) if wanted else values


@composite(*BOTH)
def unique(
    input: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False, dim: Any = None
) -> Any:
    """The distinct elements, or slices along `dim`. They always come sorted."""
    return _groups(input, dim, False, return_inverse, return_counts)


@composite(*BOTH)
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: Any = None
) -> Any:
    """One element, or slice along `dim`, of each run of equal ones."""
    return _groups(input, dim, True, return_inverse, return_counts)


def _search_rule(edges: Tensor, values: Tensor, right: bool, dtype: dtypes.dtype) -> Spec:
    check_real("searchsorted", edges)
    if edges.ndim != 1 and not (edges.ndim and edges.ndim == values.ndim and edges.shape[:-1] == values.shape[:-1]):
        raise RuntimeError(
            "torch.searchsorted(): the boundaries should have 1 dimension, or all but their last should match the "
            f"input's, but the shapes are {list(edges.shape)} and {list(values.shape)}"
        )
    return Spec(values.shape, dtype)


@primitive(_search_rule, widen=True)
def _searchsorted(xp: Any, edges: Array, values: Array, right: bool, dtype: dtypes.dtype) -> Array:
    if edges.ndim == 1:
        return xp.searchsorted(edges, values, "right" if right else "left")
    # A binary search of all rows at once, which settles one bit of the answers in each pass.
    length, found = edges.shape[-1], xp.zeros(values.shape, "int64")
    for bit in reversed(range(length.bit_length())):
        further = xp.minimum(found + (1 << bit), length)
        edge = xp.take_along_axis(edges, further - 1, -1)
        found = xp.where(edge > values if right else edge >= values, found, further)
    return found


@composite("torch")
def searchsorted(
    sorted_sequence: Tensor,
    input: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Where each value would go in the innermost dimension of a sorted sequence."""
    if side not in (None, "right", "right" if right else "left"):
        raise RuntimeError(f"torch.searchsorted(): side must be 'left' or 'right' and agree with right, not {side!r}")
    if sorter is not None:
        if sorter.shape != sorted_sequence.shape or sorter.dtype is not dtypes.int64:
            raise RuntimeError("torch.searchsorted(): sorter must be an int64 tensor of the boundaries' shape")
        sorted_sequence = sorted_sequence.gather(-1, sorter)
    dtype = result_type(sorted_sequence, input)
    values = input.to(dtype) if isinstance(input, Tensor) else sorted_sequence.new_full((), input, dtype=dtype)
    index_type = dtypes.int32 if out_int32 else dtypes.int64
    return _searchsorted(sorted_sequence.to(dtype), values, right or side == "right", index_type)


@composite("torch")
def bucketize(input: Any, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    """The index of the bucket that each value falls in."""
    if boundaries.ndim != 1:
        raise RuntimeError(f"boundaries tensor must be 1 dimension, but got dim({boundaries.ndim})")
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


def _bincount_rule(input: Tensor, weights: Tensor | None, minlength: int) -> Spec:
    if input.ndim != 1 or input.dtype.category != dtypes.INTEGRAL:
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    if minlength < 0:
        raise RuntimeError(f"minlength should be >= 0, but is {minlength}")
    if weights is not None and weights.shape != input.shape:
        raise RuntimeError("weights should be 1-d and have the same length as input")
    if weights is None or not input.numel():
        return Spec(None, dtypes.int64)
    return Spec(None, dtypes.float32 if weights.dtype is dtypes.float32 else dtypes.float64)


@primitive(_bincount_rule, widen=True)
def _bincount(xp: Any, input: Array, weights: Array | None, minlength: int) -> Array:
    if not input.size:
        return xp.zeros(minlength, "int64")
    if input.min() < 0:
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    if max(int(input.max()), minlength) >= 2**48:
        raise RuntimeError(f"bincount: can't allocate memory for {max(int(input.max()) + 1, minlength)} bins")
    return xp.bincount(input.astype("int64", copy=False), weights, minlength)


@composite(*BOTH)
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each integer occurs, or the sum of its weights."""
    return _bincount(input, weights, operator.index(minlength))


def _outer_edges(name: str, values: Tensor, given: Sequence[float] | None, margin: float) -> tuple[float, float]:
    """The range of a histogram, widened by `margin` if it is a single point."""
    if given is None:
        given = [bound.item() for bound in values.aminmax()] if values.numel() else (0, 1)
    low, high = map(float, given)
    if not (math.isfinite(low) and math.isfinite(high)):
        raise RuntimeError(f"torch.{name}: range of [{low}, {high}] is not finite")
    if low > high:
        raise RuntimeError(f"torch.{name}: max must be larger than min, but the range is [{low}, {high}]")
    return (low - margin, high + margin) if low == high else (low, high)


def _check_bins(name: str, bins: int) -> None:
    if operator.index(bins) <= 0:
        raise RuntimeError(f"torch.{name}: bins must be > 0, but got {bins}")


@composite(*BOTH)
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Counts in equal bins from `min` to `max`. If those are equal, the data's own range is used."""
    _check_bins("histc", bins)
    check_real("histc", input)
    if input.is_meta:
        return input.new_empty(bins)
    values = input.detach().flatten().to(input.dtype.opmath)
    low, high = _outer_edges("histc", values, None if min == max else (min, max), 1)
    values = values[(values >= low) & (values <= high)]
    places = ((values - low) * bins / (high - low)).long().clamp(0, bins - 1)
    return bincount(places, None, bins).to(input.dtype)


def _bin_edges(values: Tensor, bins: Any, range: Sequence[float] | None) -> Tensor:
    if not isinstance(bins, Tensor):
        _check_bins("histogram", bins)
        low, high = _outer_edges("histogram", values, range, 0.5)
        return linspace(low, high, bins + 1, dtype=values.dtype, device=values.device)
    if range is not None:
        raise TypeError("histogram() received an invalid combination of arguments: both bin edges and a range")
    if bins.ndim != 1 or bins.numel() < 2 or bins.dtype is not values.dtype:
        given = f"{bins.dtype} of shape {list(bins.shape)}"
        raise RuntimeError(f"torch.histogram: bins must be two or more edges of {values.dtype}, but got {given}")
    return bins.detach().clone()


_Histogram, _Histogramdd = (return_type(name, "hist", "bin_edges") for name in ("histogram", "histogramdd"))


@composite("torch")
def histogramdd(
    input: Tensor, bins: Any, range: Any = None, weight: Tensor | None = None, density: bool = False
) -> Any:
    """A histogram of the points whose coordinates lie along the last dimension, and its edges."""
    check_floating("histogramdd", input.dtype, complex_too=False)
    if input.ndim < 2:
        raise RuntimeError(f"torch.histogramdd: input tensor should have at least 2 dimensions, but got {input.ndim}")
    columns = input.detach().flatten(0, -2).unbind(1)
    bins = bins if isinstance(bins, (tuple, list)) else [bins] * len(columns)
    if len(bins) != len(columns) or (range is not None and len(range) != 2 * len(columns)):
        raise RuntimeError(f"torch.histogramdd: expected bins and a range for each of {len(columns)} dimensions")
    if weight is not None and (weight.dtype is not input.dtype or weight.shape != input.shape[:-1]):
        raise RuntimeError(f"torch.histogramdd: expected weights of {input.dtype} and shape {list(input.shape[:-1])}")
    edges = [_bin_edges(column, bins[n], range and range[2 * n : 2 * n + 2]) for n, column in enumerate(columns)]
    places = input.new_zeros(input.shape[:-1].numel(), dtype=dtypes.int64)
    inside, volumes = places == 0, input.new_ones(())
    for column, edge in zip(columns, edges):
        inside &= (column >= edge[0]) & (column <= edge[-1])
        places = places * (len(edge) - 1) + bucketize(column, edge[1:-1], right=True)
        volumes = volumes.unsqueeze(-1) * edge.diff()
    weights = None if weight is None else weight.detach().flatten()[inside]
    counts = bincount(places[inside], weights, volumes.numel()).to(input.dtype).view(volumes.shape)
    return _Histogramdd((counts / counts.sum() / volumes if density else counts, tuple(edges)))


@composite(*BOTH)
def histogram(
    input: Tensor, bins: Any = 100, *, range: Any = None, weight: Tensor | None = None, density: bool = False
) -> Any:
    """A histogram of the elements, and its edges. `bins` is a count or the edges."""
    weight = None if weight is None else weight.reshape(-1)
    counts, edges = histogramdd(input.reshape(-1, 1), [bins], range, weight, density)
    return _Histogram((counts, edges[0]))
