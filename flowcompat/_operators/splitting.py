"""Several views that together cover a tensor."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from flowcompat._core import dtypes
from flowcompat._core.backend import Shape
from flowcompat._core.dispatch import composite
from flowcompat._core.geometry import integers, wrap_dim
from flowcompat._core.tensor import Tensor
from flowcompat._core.view import Geometry, view_op
from flowcompat._operators.joining import cat, stack
from flowcompat._operators.views import replaced, selected, slice_along

Pieces = tuple[Tensor, ...]
_int = operator.index


def _length(name: str, shape: Shape, dim: int) -> int:
    if not shape:
        raise RuntimeError(f"{name} expects at least a 1-dimensional tensor")
    return shape[wrap_dim(dim, len(shape))]


def _pieces(shape: Shape, strides: Shape, split_sizes: Shape, dim: int) -> list[Geometry]:
    length = _length("split", shape, dim)
    if min(split_sizes, default=0) < 0:
        raise RuntimeError(
            f"split_with_sizes expects split_sizes have only non-negative entries, but got {list(split_sizes)}"
        )
    if sum(split_sizes) != length:
        raise RuntimeError(
            f"split_with_sizes expects split_sizes to sum exactly to {length} (input tensor's size at dimension "
            f"{dim}), but got split_sizes={list(split_sizes)}"
        )
    dim, starts = dim % len(shape), itertools.accumulate(split_sizes, initial=0)
    return [(replaced(shape, dim, size), strides, start * strides[dim]) for size, start in zip(split_sizes, starts)]


# Both gradients name more than they use, since pruning tools read it from the node.
_split_with_sizes = view_op("SplitWithSizesBackward0", lambda grad, dim, split_sizes, input_shape: cat(grad, dim))(
    _pieces
)


@view_op("SplitBackward0", lambda grad, dim, split_size, input_shape: cat(grad, dim))
def _split(shape: Shape, strides: Shape, split_size: int, dim: int) -> list[Geometry]:
    length = _length("split", shape, dim)
    if split_size < 0:
        raise RuntimeError(f"split expects split_size be non-negative, but got split_size={split_size}")
    if length and not split_size:
        raise RuntimeError(f"split_size can only be 0 if dimension size is 0, but got dimension size of {length}")
    sizes = tuple(min(split_size, length - start) for start in range(0, length or 1, split_size or 1))
    return _pieces(shape, strides, sizes, dim)


@composite("torch", "Tensor", aliases=["unsafe_split_with_sizes"])
def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> Pieces:
    """Views of consecutive pieces with the given sizes."""
    return _split_with_sizes(input, integers((split_sizes,)), _int(dim))


@composite("Tensor", name="split", aliases=["unsafe_split"])
def _split_method(input: Tensor, split_size: Any, dim: int = 0) -> Pieces:
    """Views of consecutive pieces: of one size, the last perhaps smaller, or of the sizes listed."""
    if isinstance(split_size, (tuple, list)):
        return _split_with_sizes(input, integers(split_size), _int(dim))
    return _split(input, _int(split_size), _int(dim))


@composite("torch", aliases=["unsafe_split"])
def split(tensor: Tensor, split_size_or_sections: Any, dim: int = 0) -> Pieces:
    """Views of consecutive pieces: of one size, the last perhaps smaller, or of the sizes listed."""
    return _split_method(tensor, split_size_or_sections, dim)


@composite("torch", "Tensor", aliases=["unsafe_chunk"])
def chunk(input: Tensor, chunks: int, dim: int = 0) -> Pieces:
    """Views of at most `chunks` pieces of one size, the last perhaps smaller."""
    chunks, length = _int(chunks), _length("chunk", input._array.shape, dim)
    if chunks <= 0:
        raise RuntimeError(f"chunk expects `chunks` to be greater than 0, got: {chunks}")
    if not length:
        return _split_with_sizes(input, (0,) * chunks, _int(dim))
    return _split(input, -(-length // chunks), _int(dim))


@view_op("UnbindBackward0", lambda grad, dim: stack(grad, dim))
def _unbind(shape: Shape, strides: Shape, dim: int) -> list[Geometry]:
    return [selected(shape, strides, dim, index) for index in range(shape[dim])]


@composite("torch", "Tensor")
def unbind(input: Tensor, dim: int = 0) -> Pieces:
    """A view of each position along `dim`."""
    return _unbind(input, _int(dim)) if input.size(dim) else ()


@composite("Tensor")
def __iter__(input: Tensor) -> Iterator[Tensor]:
    if not input.ndim:
        raise TypeError("iteration over a 0-d tensor")
    if input.requires_grad:  # one node for all rows, or else each row's gradient is as large as the tensor
        return iter(unbind(input))
    return map(input.__getitem__, range(len(input)))


@composite("torch", "Tensor")
def tensor_split(
    input: Tensor,
    tensor_indices_or_sections: Any = None,
    dim: int = 0,
    *,
    sections: int | None = None,
    indices: Sequence[int] | None = None,
) -> Pieces:
    """Views of a number of nearly equal pieces, or of the pieces between the given positions."""
    given: list[Any] = [each for each in (tensor_indices_or_sections, sections, indices) if each is not None]
    if len(given) != 1:
        raise TypeError("tensor_split() takes either a number of sections or indices")
    cuts, length = given[0], _length("tensor_split", input._array.shape, dim)
    if isinstance(cuts, Tensor):
        if cuts.dtype is not dtypes.int64 or cuts.ndim > 1:
            raise RuntimeError(
                "tensor_split expected tensor_indices_or_sections to have dtype of long and at most one dimension, "
                f"but got {cuts.dtype.label} and {cuts.ndim} dims"
            )
        cuts = cuts.tolist()
    if not isinstance(cuts, (tuple, list)):
        count = _int(cuts)
        if count <= 0:
            raise RuntimeError(f"number of sections must be larger than 0, got {count}")
        size, larger = divmod(length, count)
        cuts = [piece * size + min(piece, larger) for piece in range(1, count)]
    bounds = itertools.pairwise((0, *integers(cuts), length))
    return tuple(slice_along(input, _int(dim), start, end, 1) for start, end in bounds)


def _split_evenly(name: str, input: Tensor, cuts: Any, dim: int) -> Pieces:
    least = {"hsplit": 1, "vsplit": 2, "dsplit": 3}[name]
    if input.ndim < least:
        raise RuntimeError(
            f"torch.{name} requires a tensor with at least {least} dimension, "
            f"but got a tensor with {input.ndim} dimensions!"
        )
    if not isinstance(cuts, (tuple, list)) and (not cuts or input.size(dim) % _int(cuts)):
        raise RuntimeError(
            f"torch.{name} attempted to split along dimension {dim}, but the size of the dimension "
            f"{input.size(dim)} is not divisible by the split_size {cuts}!"
        )
    return tensor_split(input, cuts, dim)


@composite("torch", "Tensor")
def hsplit(input: Tensor, indices_or_sections: Any) -> Pieces:
    """`tensor_split` into columns, which have to come out even."""
    return _split_evenly("hsplit", input, indices_or_sections, int(input.ndim > 1))


@composite("torch", "Tensor")
def vsplit(input: Tensor, indices_or_sections: Any) -> Pieces:
    """`tensor_split` into rows, which have to come out even."""
    return _split_evenly("vsplit", input, indices_or_sections, 0)


@composite("torch", "Tensor")
def dsplit(input: Tensor, indices_or_sections: Any) -> Pieces:
    """`tensor_split` along the third dimension, which has to come out even."""
    return _split_evenly("dsplit", input, indices_or_sections, 2)
