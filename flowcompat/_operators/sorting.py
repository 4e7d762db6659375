"""Sorting, and picking elements by their rank. NaN counts as the largest value, and ties keep their order."""

from __future__ import annotations

import math
import operator
from typing import Any

from flowcompat._core import dtypes
from flowcompat._core.backend import Array
from flowcompat._core.dispatch import composite, return_type
from flowcompat._core.geometry import wrap_dim
from flowcompat._core.primitive import Spec, like, primitive
from flowcompat._core.tensor import Tensor
from flowcompat._operators.extrema import among_equals, pick, picked_rule, to_indices
from flowcompat._operators.pointwise import BOTH, check_floating, check_real
from flowcompat._operators.scans import positions, scan

_SHORT = 256  # below this length, the quicker methods for long lines only add overhead
_Sort, _Topk, _Kthvalue, _Median, _Nanmedian, _Mode = (
    return_type(name, "values", "indices") for name in ("sort", "topk", "kthvalue", "median", "nanmedian", "mode")
)


def _integer_keys(xp: Any, input: Array) -> Array:
    """int32 that is ordered as `input`, which is float32 or a narrower integer."""
    if input.dtype.kind != "f":
        return input.astype("int32")
    bits = (input + 0.0).view("int32")  # adding zero makes -0.0 positive
    return xp.where(xp.isnan(input), 0x7FFFFFFF, bits ^ ((bits >> 31) & 0x7FFFFFFF))


def stable_order(xp: Any, input: Array, dim: int, descending: bool = False) -> Array:
    """The indices that sort `input` along `dim`."""
    length = input.shape[dim]
    if _SHORT < length < 2**32 and input.itemsize <= 4 and input.dtype != "uint32":
        # With the index in its low bits no key is tied, so the vectorised unstable sort will do: ten times quicker.
        keys = _integer_keys(xp, input)
        packed = ((~keys if descending else keys).astype("int64") << 32) | positions(xp, input.shape, dim)
        packed.sort(dim)
        return packed & 0xFFFFFFFF
    if descending:
        return length - 1 - xp.flip(xp.argsort(xp.flip(input, dim), dim, kind="stable"), dim)
    return xp.argsort(input, dim, kind="stable")


def _alone(xp: Any, input: Array) -> tuple[Array, Array]:
    return input, xp.zeros((), "int64")


def _sort_rule(input: Tensor, dim: int, descending: bool) -> tuple[Spec, Spec]:
    check_real("sort", input)
    values = like(input)
    return values, Spec(values.shape, dtypes.int64, values.strides)


@primitive(_sort_rule, "SortBackward0", {"input": to_indices}, widen=True)
def _sort(xp: Any, input: Array, dim: int, descending: bool) -> tuple[Array, Array]:
    return pick(xp, input, stable_order(xp, input, dim, descending), dim, True) if input.ndim else _alone(xp, input)


@composite(*BOTH)
def sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = False) -> Any:
    """The elements in order along `dim`, and where each came from. The sort is always stable."""
    return _Sort(_sort(input, wrap_dim(dim, input._array.ndim), descending))


@composite(*BOTH)
def argsort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Tensor:
    """The indices that sort `input` along `dim`. The sort is always stable."""
    return _sort(input, wrap_dim(dim, input._array.ndim), descending)[1]


@composite(*BOTH)
def msort(input: Tensor) -> Tensor:
    """The elements in order along the first dimension."""
    return _sort(input, 0, False)[0]


def _length(input: Tensor, dim: int) -> int:
    return input._array.shape[dim] if input._array.ndim else 1


def _topk_rule(input: Tensor, k: int, dim: int, largest: bool) -> tuple[Spec, Spec]:
    check_real("topk", input)
    if not 0 <= k <= _length(input, dim):
        raise RuntimeError(f"selected index k out of range: k is {k}, and there are {_length(input, dim)} elements")
    shape = [k if place == dim else size for place, size in enumerate(input._array.shape)]
    return Spec(shape, input._kind.dtype), Spec(shape, dtypes.int64)


@primitive(_topk_rule, "TopkBackward0", {"input": to_indices}, widen=True)
def _topk(xp: Any, input: Array, k: int, dim: int, largest: bool) -> tuple[Array, Array]:
    if not input.ndim:
        return _alone(xp, input)
    length, before = input.shape[dim], (slice(None),) * dim
    if length <= _SHORT or not 0 < k < length // 2:
        return pick(xp, input, stable_order(xp, input, dim, largest)[(*before, slice(k))], dim, True)
    split = xp.argpartition(input, length - k if largest else k - 1, dim)
    chosen = xp.sort(split[(*before, slice(length - k, None) if largest else slice(k))], dim)
    values = xp.take_along_axis(input, chosen, dim)
    order = stable_order(xp, values, dim, largest)
    return xp.take_along_axis(values, order, dim), xp.take_along_axis(chosen, order, dim)


_topk.along = lambda k, dim, largest: [dim]


@composite(*BOTH)
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """The `k` largest or smallest elements along `dim`, with their indices. They always come sorted."""
    return _Topk(_topk(input, operator.index(k), wrap_dim(dim, input._array.ndim), largest))


@primitive(picked_rule, "KthvalueBackward0", {"input": to_indices}, widen=True)
def _kthvalue(xp: Any, input: Array, dim: int, keepdim: bool, k: int) -> tuple[Array, Array]:
    if not input.ndim:
        return _alone(xp, input)
    return pick(xp, input, stable_order(xp, input, dim)[(*[slice(None)] * dim, slice(k - 1, k))], dim, keepdim)


@composite(*BOTH)
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    """The `k`-th smallest element along `dim`, counting from 1, and its index."""
    k, dim = operator.index(k), wrap_dim(dim, input.ndim)
    if _length(input, dim) and not 1 <= k <= _length(input, dim):
        raise RuntimeError(f"kthvalue(): selected number k out of range for dimension {dim}: k is {k}")
    return _Kthvalue(_kthvalue(input, dim, keepdim, k))


@primitive(picked_rule, "MedianBackward1", {"input": to_indices}, widen=True)
def _median(xp: Any, input: Array, dim: int, keepdim: bool, skip_nan: bool) -> tuple[Array, Array]:
    if not input.ndim:
        return _alone(xp, input)
    numbers = (input == input).sum(dim, keepdims=True)
    rank = xp.maximum(numbers - 1, 0) // 2
    if not skip_nan:
        rank = xp.where(numbers < input.shape[dim], numbers, rank)  # the first NaN
    return pick(xp, input, xp.take_along_axis(stable_order(xp, input, dim), rank, dim), dim, keepdim)


@primitive(lambda input, skip_nan: Spec((), input.dtype), "MedianBackward0", {"input": among_equals}, widen=True)
def _median_of_all(xp: Any, input: Array, skip_nan: bool) -> Array:
    numbers = input[input == input]
    if not numbers.size or (numbers.size < input.size and not skip_nan):
        return xp.asarray(math.nan)
    middle = (numbers.size - 1) // 2
    return xp.partition(numbers, middle)[middle]


def _either_median(input: Tensor, dim: int | None, keepdim: bool, skip_nan: bool) -> Any:
    check_real("median", input)
    if dim is None:
        return _median_of_all(input, skip_nan)
    return (_Nanmedian if skip_nan else _Median)(_median(input, wrap_dim(dim, input.ndim), keepdim, skip_nan))


@composite(*BOTH)
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The middle element, or the lower of two: of all, or along `dim` with its index. NaN wins."""
    return _either_median(input, dim, keepdim, False)


@composite(*BOTH)
def nanmedian(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """`median` of the elements that are not NaN."""
    return _either_median(input, dim, keepdim, True)


@primitive(picked_rule, "ModeBackward0", {"input": to_indices}, widen=True)
def _mode(xp: Any, input: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    if not input.ndim:
        return _alone(xp, input)
    ordered, order = pick(xp, input, stable_order(xp, input, dim), dim, True)
    places = positions(xp, input.shape, dim)
    run_starts = scan(xp, xp.maximum, (ordered != xp.roll(ordered, 1, dim)) * places, dim)
    end_of_longest = (places - run_starts).argmax(dim, keepdims=True)
    return pick(xp, input, xp.take_along_axis(order, end_of_longest, dim), dim, keepdim)


@composite(*BOTH)
def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> Any:
    """The most frequent element along `dim`, the smallest if several are, and its last index."""
    return _Mode(_mode(input, wrap_dim(dim, input.ndim), keepdim))


def _quantile_levels(name: str, input: Tensor, q: Any) -> Tensor:
    levels = q if isinstance(q, Tensor) else input.new_full((), q)
    if levels.ndim > 1 or levels.dtype is not input.dtype:
        given = f"{levels.dtype} of shape {list(levels.shape)}"
        raise RuntimeError(f"{name}() q must be a scalar or 1D tensor of {input.dtype}, but is {given}")
    if not levels.is_meta and not ((levels >= 0) & (levels <= 1)).all():
        raise RuntimeError(f"{name}() q values must be in the range [0, 1], but got {levels.tolist()}")
    return levels


def _quantile(name: str, input: Tensor, q: Any, dim: int | None, keepdim: bool, interpolation: str) -> Tensor:
    check_floating(name, input.dtype, complex_too=False)
    if not input.numel():
        raise RuntimeError(f"{name}() input tensor must be non-empty")
    roundings = {"linear": "floor", "midpoint": "floor", "lower": "floor", "higher": "ceil", "nearest": "round"}
    if interpolation not in roundings:
        raise RuntimeError(f"{name}() interpolation must be one of {', '.join(roundings)}, but got {interpolation}")
    levels = _quantile_levels(name, input, q)
    dim = None if dim is None else wrap_dim(dim, input.ndim)
    if dim is None or not input.ndim:
        lines = input.reshape(*[1] * (input.ndim * keepdim), -1)
    else:
        lines = input.unsqueeze(-1).transpose(dim, -1) if keepdim else input.movedim(dim, -1)
    ordered, last = lines.sort()[0], lines.shape[-1] - 1
    numbers = (ordered == ordered).sum(-1, keepdim=True)
    exact = last < 1 / dtypes.finfo(input.dtype).eps  # or else the dtype cannot tell the ranks apart
    ranks = (levels if exact else levels.double()).reshape(-1) * (numbers - 1).clamp(min=0)
    if name == "quantile":
        ranks = ranks.masked_fill(numbers <= last, last)  # where a NaN is
    below = getattr(ranks, roundings[interpolation])().long()
    values = ordered.gather(-1, below)
    if interpolation in ("linear", "midpoint"):
        weight = (ranks - below).to(input.dtype) if interpolation == "linear" else 0.5
        values = values.lerp(ordered.gather(-1, ranks.ceil().long()), weight)
    return values.movedim(-1, 0) if levels.ndim else values.squeeze(-1)


@composite(*BOTH)
def quantile(
    input: Tensor, q: Any, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """The values below which the shares `q` of the elements along `dim` lie."""
    return _quantile("quantile", input, q, dim, keepdim, interpolation)


@composite(*BOTH)
def nanquantile(
    input: Tensor, q: Any, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """`quantile` of the elements that are not NaN."""
    return _quantile("nanquantile", input, q, dim, keepdim, interpolation)
