"""The same elements in the same order, under another shape."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from flowcompat._core import dtypes, geometry
from flowcompat._core.backend import Shape
from flowcompat._core.device import contiguous_format
from flowcompat._core.dispatch import composite
from flowcompat._core.geometry import integers, wrap_dim, wrap_dims
from flowcompat._core.tensor import Tensor, wrap
from flowcompat._core.view import Geometry, view_op
from flowcompat._operators.strided import view_as_dtype
from flowcompat._operators.views import replaced, sizes_of

_int = operator.index


@geometry.remembered
def _inferred(size: Shape, count: int) -> Shape:
    """`size`, with its -1 worked out so that it holds `count` elements."""
    if min(size, default=0) < -1:
        raise RuntimeError(f"invalid shape dimension {min(size)} in shape {list(size)}")
    if size.count(-1) > 1:
        raise RuntimeError(f"only one dimension can be inferred, but got shape {list(size)}")
    known = abs(math.prod(size))
    if -1 in size and known == count == 0:
        raise RuntimeError(
            f"cannot reshape tensor of 0 elements into shape {list(size)} because the unspecified dimension size -1 "
            "can be any value and is ambiguous"
        )
    full = replaced(size, size.index(-1), count // known) if -1 in size and known else size
    if math.prod(full) != count:
        raise RuntimeError(f"shape '{list(size)}' is invalid for input of size {count}")
    return full


def _runs(shape: Shape, strides: Shape) -> list[tuple[int, int]]:
    """The evenly spaced stretches of a layout as (count, stride), the innermost first."""
    runs = [(1, strides[-1] if strides else 1)]
    for size, stride in zip(shape[::-1], strides[::-1]):
        count, step = runs[-1]
        if size == 1 or stride == count * step:
            runs[-1] = (count * size, step)
        else:
            runs.append((size, stride))
    return runs


def _reshaped(shape: Shape, strides: Shape, size: Shape) -> Geometry | None:
    """None if no view has this size: each run has to be made up of whole new dimensions."""
    size = _inferred(size, math.prod(shape))
    if 0 in shape:
        return size, strides if size == shape else geometry.contiguous_strides(size), 0
    steps, waiting = [], list(size)
    for count, step in _runs(shape, strides):
        covered = 1
        while waiting and (covered < count or waiting[-1] == 1):
            steps.append(covered * step)
            covered *= waiting.pop()
        if covered != count:
            return None
    return size, tuple(steps[::-1]), 0


def _reshape_grad(grad: Tensor, input_shape: Shape) -> Tensor:
    return grad.reshape(input_shape)


_view = view_op("ViewBackward0", _reshape_grad)(_reshaped)
_view_of_copy = view_op("UnsafeViewBackward0", _reshape_grad)(_reshaped)


@composite("Tensor")
def view(input: Tensor, *sizes: Any, size: Sequence[int] | None = None, dtype: Any = None) -> Tensor:
    """A view with another shape, or of the same bytes as another dtype."""
    if not sizes and dtype is not None and size is None:
        return view_as_dtype(input, dtypes.as_dtype(dtype))
    if sizes and type(sizes[0]) is dtypes.dtype and len(sizes) == 1:
        return view_as_dtype(input, sizes[0])
    result = _view(input, integers(sizes) if sizes and size is None else sizes_of(sizes, size))
    if result is None:
        raise RuntimeError(
            "view size is not compatible with input tensor's size and stride (at least one dimension spans across "
            "two contiguous subspaces). Use .reshape(...) instead."
        )
    return result


def _view_or_copy(input: Tensor, size: Shape) -> Tensor:
    result = _view(input, size)
    if result is not None:
        return result
    copy = input.clone(memory_format=contiguous_format)
    if not copy._requires_grad:
        return wrap(copy._array.reshape(size), copy._kind)
    result = _view_of_copy(copy, size)
    result._base = None  # nobody else can reach the copy
    return result


@composite("torch", "Tensor")
def reshape(input: Tensor, *sizes: Any, shape: Sequence[int] | None = None) -> Tensor:
    """The elements under another shape: a view if there is one, or else a copy."""
    return _view_or_copy(input, sizes_of(sizes, shape))


@composite("Tensor")
def view_as(input: Tensor, other: Tensor) -> Tensor:
    """`view` with the shape of `other`."""
    return view(input, other._array.shape)


@composite("Tensor")
def reshape_as(input: Tensor, other: Tensor) -> Tensor:
    """`reshape` to the shape of `other`."""
    return _view_or_copy(input, other._array.shape)


@composite("torch", "Tensor")
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge a range of dimensions, both ends included."""
    shape = input._array.shape
    first, last = wrap_dim(start_dim, len(shape)), wrap_dim(end_dim, len(shape))
    if first > last:
        raise RuntimeError("flatten() has invalid args: start_dim cannot come after end_dim")
    if first == last and shape:
        return input
    return _view_or_copy(input, (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))


@composite("torch", "Tensor")
def ravel(input: Tensor) -> Tensor:
    """The elements as a contiguous vector."""
    return _view(input.contiguous(), (-1,))


@composite("torch", "Tensor")
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """A view with one dimension divided into several."""
    parts = integers((sizes,))
    if not parts:
        raise RuntimeError("unflatten: sizes must be non-empty")
    length = input.size(dim)
    try:
        parts = _inferred(parts, length)
    except RuntimeError as error:
        raise RuntimeError(
            f"unflatten: Provided sizes {list(parts)} don't multiply up to the size of dim {dim} ({length}) "
            f"in the input tensor: {error}"
        ) from None
    return _view(input, replaced(input._array.shape, wrap_dim(dim, input.ndim), *parts))


def _squeezed(shape: Shape, strides: Shape, dim: int | Shape | None) -> Geometry:
    chosen = range(len(shape)) if dim is None else wrap_dims(dim, len(shape))
    kept = [place for place, size in enumerate(shape) if size != 1 or place not in chosen]
    return tuple(shape[place] for place in kept), tuple(strides[place] for place in kept), 0


_squeeze_all, _squeeze_one, _squeeze_some = (view_op(f"SqueezeBackward{n}", _reshape_grad)(_squeezed) for n in range(3))


@composite("torch", "Tensor")
def squeeze(input: Tensor, *dims: Any, dim: int | Sequence[int] | None = None) -> Tensor:
    """A view without the dimensions of size 1: all of them, or those named."""
    if not dims and dim is None:
        return _squeeze_all(input, None)
    chosen = sizes_of(dims, dim)
    return _squeeze_one(input, chosen[0]) if len(chosen) == 1 else _squeeze_some(input, chosen)


def unsqueezed(shape: Shape, strides: Shape, dim: int) -> Geometry:
    """The geometry with a new dimension of size 1."""
    dim = wrap_dim(dim, len(shape) + 1)
    stride = shape[dim] * strides[dim] if dim < len(shape) else 1
    return (*shape[:dim], 1, *shape[dim:]), (*strides[:dim], stride, *strides[dim:]), 0


_unsqueeze = view_op("UnsqueezeBackward0", lambda grad, dim: grad.squeeze(dim))(unsqueezed)


@composite("torch", "Tensor")
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """A view with a new dimension of size 1."""
    return _unsqueeze(input, _int(dim))


def _at_least(rank: int, tensors: Sequence[Any]) -> Any:
    def raised(tensor: Any) -> Tensor:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"atleast_{rank}d(): expected Tensors, but got {type(tensor).__name__}")
        while tensor.ndim < rank:
            tensor = _unsqueeze(tensor, -1 if tensor.ndim == 2 else 0)
        return tensor

    given = tensors[0] if len(tensors) == 1 else tensors
    return tuple(map(raised, given)) if isinstance(given, (tuple, list)) else raised(given)


@composite("torch")
def atleast_1d(*tensors: Any) -> Any:
    """Each tensor, with a number made a vector."""
    return _at_least(1, tensors)


@composite("torch")
def atleast_2d(*tensors: Any) -> Any:
    """Each tensor, with a number or a vector made a row."""
    return _at_least(2, tensors)


@composite("torch")
def atleast_3d(*tensors: Any) -> Any:
    """Each tensor, with a matrix or less given a depth of 1."""
    return _at_least(3, tensors)
