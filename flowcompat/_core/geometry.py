"""Arithmetic on shapes and strides. Strides count elements."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from flowcompat._core.backend import Shape
from flowcompat._core.device import channels_last, channels_last_3d, contiguous_format, memory_format

remembered = functools.lru_cache(maxsize=4096)


class Size(tuple[int, ...]):
    """A tensor's shape."""

    __slots__ = ()

    def __new__(cls, sizes: Iterable[Any] = ()) -> Size:
        return tuple.__new__(cls, map(operator.index, sizes))

    def numel(self) -> int:
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        if type(index) is slice:
            return tuple.__new__(Size, tuple.__getitem__(self, index))
        return tuple.__getitem__(self, index)

    def __add__(self, other: Any) -> Any:
        return Size((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __mul__(self, count: Any) -> Size:
        return Size(tuple(self) * count)

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"torch.Size({list(self)})"


def wrap_dim(dim: Any, rank: int) -> int:
    """Turn a possibly negative dimension into an index. A 0-d tensor accepts 0 and -1."""
    dim, rank = operator.index(dim), rank or 1
    if not -rank <= dim < rank:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})")
    return dim % rank


def wrap_dims(dims: Any, rank: int) -> Shape:
    """`wrap_dim` for one dimension or several, none of which may repeat."""
    if not isinstance(dims, (tuple, list)):
        return (wrap_dim(dims, rank),)
    wrapped = tuple([wrap_dim(dim, rank) for dim in dims])
    if len(set(wrapped)) < len(wrapped):
        raise RuntimeError(f"dim {max(wrapped, key=wrapped.count)} appears multiple times in the list of dims")
    return wrapped


def integers(given: Sequence[Any]) -> Shape:
    """The `*sizes` of a call, which are either the integers themselves or one sequence of them."""
    for size in given:
        if type(size) is not int:
            return tuple(map(operator.index, size if len(given) == 1 and isinstance(size, (tuple, list)) else given))
    return tuple(given)


@remembered
def broadcast_shapes(*shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim in range(-1, -len(shape) - 1, -1):
            if result[dim] == 1:
                result[dim] = shape[dim]
            elif shape[dim] not in (1, result[dim]):
                raise RuntimeError(
                    f"The size of tensor a ({result[dim]}) must match the size of tensor b ({shape[dim]}) "
                    f"at non-singleton dimension {dim + len(result)}"
                )
    return tuple(result)


def broadcast_strides(shape: Shape, strides: Shape, target: Shape) -> Shape:
    """The strides with which a tensor is walked as if it had the shape `target`."""
    missing = len(target) - len(shape)
    kept = (stride if size == wanted else 0 for size, stride, wanted in zip(shape, strides, target[missing:]))
    return (0,) * missing + tuple(kept)


def strides_in_order(shape: Shape, innermost_first: Iterable[int]) -> Shape:
    strides, step = [0] * len(shape), 1
    for dim in innermost_first:
        strides[dim] = step
        step *= shape[dim] or 1
    return tuple(strides)


@remembered
def contiguous_strides(shape: Shape) -> Shape:
    return strides_in_order(shape, reversed(range(len(shape))))


def _format_order(rank: int, format: memory_format) -> list[int] | None:
    if format is contiguous_format:
        return list(reversed(range(rank)))
    if format not in (channels_last, channels_last_3d):
        raise RuntimeError(f"unsupported memory format {format!r}")
    return [1, *range(rank - 1, 1, -1), 0] if rank == (4 if format is channels_last else 5) else None


def format_strides(shape: Shape, format: memory_format) -> Shape:
    order = _format_order(len(shape), format)
    if order is None:
        raise RuntimeError(f"required rank {4 if format is channels_last else 5} tensor to use {format.name} format")
    return strides_in_order(shape, order)


def _packed_in_order(shape: Shape, strides: Shape, order: Iterable[int]) -> bool:
    packed = strides_in_order(shape, order)
    return all(size == 1 or stride == wanted for size, stride, wanted in zip(shape, strides, packed))


@remembered
def has_format(shape: Shape, strides: Shape, format: memory_format = contiguous_format) -> bool:
    order = _format_order(len(shape), format)
    return order is not None and (
        (format is contiguous_format and 0 in shape) or _packed_in_order(shape, strides, order)
    )


@remembered
def is_dense(shape: Shape, strides: Shape) -> bool:
    """Whether the elements fill a block of memory, in some order, with no gap and no overlap."""
    return 0 in shape or _packed_in_order(shape, strides, sorted(range(len(shape)), key=strides.__getitem__))


@remembered
def suggest_format(shape: Shape, strides: Shape) -> memory_format:
    """The memory format that these strides resemble; convolution, pooling and the like keep it."""
    format = channels_last if len(shape) == 4 else channels_last_3d
    order = _format_order(len(shape), format)
    if order is None or 0 in shape or strides[1] == 0:
        return contiguous_format
    reach = strides[1]
    for dim in order:
        # With one channel and one pixel the strides fit both formats, and the ordinary one wins.
        if strides[dim] < reach or (dim == 0 and reach == strides[1]):
            return contiguous_format
        reach = strides[dim] * shape[dim]
    return format


@remembered
def elementwise_strides(shape: Shape, *operands: tuple[Shape, Shape]) -> Shape:
    """Dense strides for a result, in the order of the operands' (shape, strides). Earlier operands count more."""
    if all(own == shape for own, _ in operands):
        for format in (contiguous_format, channels_last):
            if all(has_format(shape, strides, format) for _, strides in operands):
                return format_strides(shape, format)
        if len(set(operands)) == 1 and is_dense(*operands[0]):
            return operands[0][1]
    walks = [broadcast_strides(*operand, shape) for operand in operands]

    def belongs_outside(dim: int, other: int) -> bool | None:
        for strides in walks:
            if strides[dim] and strides[other]:
                if strides[dim] != strides[other]:
                    return strides[dim] > strides[other]
                if shape[dim] > shape[other]:
                    return True
        return None

    # An insertion sort, because pairs with no verdict have to keep their places.
    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for place in reversed(range(start)):
            verdict = belongs_outside(order[place], order[moving])
            if verdict:
                order[place], order[moving], moving = order[moving], order[place], place
            elif verdict is not None:
                break
    return strides_in_order(shape, order)


def preserved_strides(shape: Shape, strides: Shape) -> Shape:
    """The strides of a copy under `preserve_format`."""
    return strides if is_dense(shape, strides) else elementwise_strides(shape, (shape, strides))


def extent(shape: Shape, strides: Shape) -> int:
    """How many elements of storage lie between the first element and the last, both included."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
