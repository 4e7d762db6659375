"""Writing or combining values at the places that index tensors and masks name."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from flowcompat._core import dtypes
from flowcompat._core.device import contiguous_format
from flowcompat._core.dispatch import composite
from flowcompat._core.geometry import wrap_dim
from flowcompat._core.primitive import Writer
from flowcompat._core.tensor import Tensor
from flowcompat._operators.addressing import add_at, adder, maximum_at, minimum_at, multiply_at, overwriter, write_at
from flowcompat._operators.gathering import address_along, flat_index, index_vector, unravel_index, with_dimension
from flowcompat._operators.views import broadcast_tensors, replaced

_scatter, _scatter_add = overwriter("ScatterBackward0"), adder("ScatterAddBackward0")
_index_copy, _index_add = overwriter("IndexCopyBackward0"), adder("IndexAddBackward0")
_index_fill, _masked_scatter = overwriter("IndexFillBackward0"), overwriter("MaskedScatterBackward0")
_REDUCERS = {"sum": add_at, "mean": add_at, "prod": multiply_at, "amax": maximum_at, "amin": minimum_at}


def _with_copying_form(changing: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Export an in-place method, and the op that does the same to a copy."""

    format = None if changing.__name__ in ("index_fill_", "put_") else contiguous_format

    @functools.wraps(changing)
    def copying(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return changing(input.clone(memory_format=format), *args, **kwargs)

    composite("torch", "Tensor", name=changing.__name__.removesuffix("_"))(copying)
    return composite("Tensor")(changing)


def _same_dtype(name: str, input: Tensor, source: Tensor) -> None:
    if source.dtype is not input.dtype:
        raise RuntimeError(
            f"{name}(): Expected self.dtype to be equal to src.dtype: self ({input.dtype.label}) and source "
            f"({source.dtype.label}) must have the same scalar type"
        )


def _neutral(reduce: str, dtype: dtypes.dtype) -> Any:
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    if dtype.category == dtypes.INTEGRAL:
        return dtypes.iinfo(dtype).min if reduce == "amax" else dtypes.iinfo(dtype).max
    if dtype is dtypes.bool_:
        return reduce == "amin"
    return -math.inf if reduce == "amax" else math.inf


def _reduce_at(target: Tensor, values: Tensor, address: Sequence[Any], reduce: str, include_self: bool) -> None:
    reduce = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    if reduce not in _REDUCERS:
        raise RuntimeError(f"reduce argument must be either sum, prod, mean, amax or amin, got {reduce}")
    if not include_self:
        write_at.inplace(target, target.new_full((), _neutral(reduce, target.dtype)), *address)
    # Not in place, since some of the gradients need both the old values and the new.
    result = _REDUCERS[reduce](
        target.clone() if target.requires_grad or values.requires_grad else target, values, *address
    )
    if reduce == "mean":
        counts = target.new_full(target.shape, int(include_self), dtype=dtypes.int64)
        counts = add_at.inplace(counts, counts.new_ones(()), *address).clamp(min=1)
        result = result // counts if result.dtype.category <= dtypes.INTEGRAL else result / counts
    target.copy_(result)


def _scatter_operands(name: str, input: Tensor, dim: int, index: Tensor, src: Any) -> tuple[Any, ...] | None:
    """Target, values and address; None if there is nothing to do."""
    target, dim = with_dimension(input), wrap_dim(dim, input.ndim)
    if isinstance(src, Tensor):
        _same_dtype(name, input, src)
    if not index.numel():
        return None
    address = address_along(name, target, dim, index)
    if not isinstance(src, Tensor):
        return target, input.new_full((), src), 0, *address
    values, shape = with_dimension(src), address[dim].shape
    if values.ndim != len(shape) or any(size > own for size, own in zip(shape, values.shape)):
        raise RuntimeError(
            f"{name}(): Expected index {list(index.shape)} to have as many dimensions as src {list(src.shape)}, "
            "and to be no larger"
        )
    return target, values if values.shape == shape else values[tuple(map(slice, shape))], 0, *address


@_with_copying_form
def scatter_(
    input: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None, reduce: str | None = None
) -> Tensor:
    """Write each element of `src` at its place, moved along `dim` to where `index` says."""
    if (src is None) == (value is None):
        raise TypeError("scatter() takes either src or value")
    ops: dict[str | None, Writer] = {None: _scatter, "add": _scatter_add, "multiply": multiply_at}
    if reduce not in ops:
        raise RuntimeError(f"reduce argument must be either add or multiply, got {reduce}")
    if operands := _scatter_operands("scatter", input, dim, index, value if src is None else src):
        ops[reduce].inplace(*operands)
    return input


@_with_copying_form
def scatter_add_(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`scatter`, adding to what is there."""
    return scatter_(input, dim, index, src, reduce="add")


@_with_copying_form
def scatter_reduce_(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`scatter`, combining all that meets at one place by "sum", "prod", "mean", "amax" or "amin"."""
    if operands := _scatter_operands("scatter_reduce", input, dim, index, src):
        _reduce_at(operands[0], operands[1], operands[2:], reduce, include_self)
    return input


def _index_operands(name: str, input: Tensor, dim: int, index: Tensor, source: Tensor) -> tuple[Any, ...]:
    """Target, values and address."""
    target, values, dim = with_dimension(input), with_dimension(source), wrap_dim(dim, input.ndim)
    _same_dtype(name, input, source)
    index = index_vector(name, index, target.size(dim))
    if values.ndim != target.ndim or replaced(values.shape, dim) != replaced(target.shape, dim):
        raise RuntimeError(
            f"{name}(): source tensor shape must match self tensor shape, excluding the specified dimension. "
            f"Got self.shape = {list(input.shape)} source.shape = {list(source.shape)}"
        )
    if len(index) != values.size(dim):
        error = IndexError if name == "index_copy_" else RuntimeError
        raise error(
            f"{name}(): Number of indices ({len(index)}) should be equal to source.size(dim) ({values.size(dim)})"
        )
    return target, values, dim, index


@_with_copying_form
def index_copy_(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Write the slices of `source` to the positions along `dim` that `index` lists."""
    _index_copy.inplace(*_index_operands("index_copy_", input, dim, index, source))
    return input


@_with_copying_form
def index_add_(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    """`index_copy`, adding `alpha` times the slices to what is there."""
    target, values, *address = _index_operands("index_add_", input, dim, index, source)
    _index_add.inplace(target, values if alpha == 1 else values * values.new_full((), alpha), *address)
    return input


@_with_copying_form
def index_reduce_(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`index_copy`, combining all that meets at one position by "prod", "mean", "amax" or "amin"."""
    target, values, *address = _index_operands("index_reduce_", input, dim, index, source)
    _reduce_at(target, values, address, reduce, include_self)
    return input


@_with_copying_form
def index_fill_(input: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """Set the positions along `dim` that `index` lists to one value."""
    target, dim = with_dimension(input), wrap_dim(dim, input.ndim)
    index = index_vector("index_fill_", index, target.size(dim), -target.size(dim))
    if isinstance(value, Tensor) and value.requires_grad:
        index = (index % target.size(dim)).unique()  # a position counts once towards the value's gradient
    _index_fill.inplace(target, input.new_empty(()).fill_(value), dim, index)
    return input


@_with_copying_form
def put_(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """Write, or add, elements at their places in the flattened tensor."""
    _same_dtype("put_", input, source)
    if index.numel() != source.numel():
        raise IndexError(
            "put_(): Expected source and index to have the same number of elements, "
            f"but got source.numel() = {source.numel()}, index.numel() = {index.numel()}"
        )
    target, places = with_dimension(input), flat_index("put_", input, index).reshape(-1)
    if places.numel():
        (add_at if accumulate else write_at).inplace(
            target, source.reshape(-1), 0, *unravel_index(places, target.shape)
        )
    return input


@composite("Tensor")
def masked_scatter_(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Write the elements of `source`, in order, where `mask` is set."""
    _same_dtype("masked_scatter_", input, source)
    if mask.dtype is not dtypes.bool_:
        raise RuntimeError(f"masked_scatter_ only supports boolean masks, but got mask with dtype {mask.dtype.label}")
    target, mask = with_dimension(input), mask.expand_as(input)
    if input.is_meta:
        return input
    address = mask.nonzero(as_tuple=True)
    count = len(address[0])
    if count > source.numel():
        raise RuntimeError(f"Number of elements of source < number of ones in mask: {source.numel()} < {count}")
    _masked_scatter.inplace(target, source.reshape(-1)[:count], 0, *address)
    return input


@composite("torch", "Tensor")
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """`masked_scatter_` on a copy, which broadcasts with the mask."""
    input, mask = broadcast_tensors(input, mask)
    return masked_scatter_(input.new_empty(input.shape).copy_(input), mask, source)
