"""Views that reorder, repeat or pick out elements."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from flowcompat._core import geometry
from flowcompat._core.backend import Shape
from flowcompat._core.dispatch import attribute, composite
from flowcompat._core.geometry import Size, integers, wrap_dim
from flowcompat._core.tensor import Tensor, allocate
from flowcompat._core.view import Geometry, view_op

OPEN_END = 2**63 - 1
_int = operator.index


def sizes_of(given: Sequence[Any], by_keyword: Any) -> Shape:
    """The sizes of a call that takes them spread out, as one sequence, or by keyword."""
    if given and by_keyword is None:
        return integers(given)
    if given or by_keyword is None:
        raise TypeError("expected the sizes once: as integers, as one sequence or by keyword")
    return integers((by_keyword,))


def replaced(values: Shape, place: int, *new: int) -> Shape:
    """`values`, with any number of others in the place of one."""
    return (*values[:place], *new, *values[place + 1 :])


def embedded(grad: Tensor, shape: Shape, view: Callable[..., Tensor], *args: Any) -> Tensor:
    """The gradient of a view that shows no element twice: zeros, with `grad` where the view looks."""
    whole = allocate(shape, grad._kind.dtype, grad._kind.backend).zero_()
    view(whole, *args).copy_(grad)
    return whole


def _reordered(shape: Shape, strides: Shape, order: Sequence[int]) -> Geometry:
    return tuple(shape[dim] for dim in order), tuple(strides[dim] for dim in order), 0


@view_op("TransposeBackward0", lambda grad, dim0, dim1: grad.transpose(dim0, dim1))
def _transpose(shape: Shape, strides: Shape, dim0: int, dim1: int) -> Geometry:
    dim0, dim1 = wrap_dim(dim0, len(shape)), wrap_dim(dim1, len(shape))
    return _reordered(shape, strides, [{dim0: dim1, dim1: dim0}.get(dim, dim) for dim in range(len(shape))])


@composite("torch", "Tensor")
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """A view with two dimensions swapped."""
    return _transpose(input, _int(dim0), _int(dim1))


composite("torch", "Tensor", name="swapdims")(transpose.__wrapped__)  # type: ignore[attr-defined]


@composite("torch", "Tensor")
def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    """`transpose`, under numpy's names."""
    return transpose(input, axis0, axis1)


@view_op("TBackward0", lambda grad: grad.t())
def _t(shape: Shape, strides: Shape) -> Geometry:
    if len(shape) > 2:
        raise RuntimeError(f"t() expects a tensor with <= 2 dimensions, but self is {len(shape)}D")
    return shape[::-1], strides[::-1], 0


@composite("torch", "Tensor")
def t(input: Tensor) -> Tensor:
    """The transpose of a matrix; a vector or a number stays as it is."""
    return _t(input)


def _unpermuted(grad: Tensor, dims: Shape) -> Tensor:
    return grad.permute(sorted(range(len(dims)), key=lambda place: dims[place] % len(dims)))


@view_op("PermuteBackward0", _unpermuted)
def _permute(shape: Shape, strides: Shape, dims: Shape) -> Geometry:
    if len(dims) != len(shape):
        raise RuntimeError(
            "permute(sparse_coo): number of dimensions in the tensor input does not match the length of the desired "
            f"ordering of dimensions i.e. input.dim() = {len(shape)} is not equal to len(dims) = {len(dims)}"
        )
    order = [wrap_dim(dim, len(shape)) for dim in dims]
    if len(set(order)) < len(order):
        raise RuntimeError(f"permute(): duplicate dims are not allowed, but got {list(dims)}")
    return _reordered(shape, strides, order)


@composite("torch", "Tensor")
def permute(input: Tensor, *order: Any, dims: Sequence[int] | None = None) -> Tensor:
    """A view with the dimensions in another order."""
    return _permute(input, sizes_of(order, dims))


@composite("torch", "Tensor", aliases=["moveaxis"])
def movedim(input: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """A view with some dimensions moved, and the others in their old order."""
    rank = input.ndim
    sources, places = ([wrap_dim(dim, rank) for dim in integers((each,))] for each in (source, destination))
    if len(sources) != len(places):
        raise RuntimeError(
            f"movedim: Invalid source or destination dims: source ({source} dims) should contain the same number "
            f"of dims as destination ({destination} dims)"
        )
    for name, dims in (("source", sources), ("destination", places)):
        if len(set(dims)) < len(dims):
            raise RuntimeError(f"movedim: repeated dim in `{name}` ({dims})")
    moved, others = dict(zip(places, sources)), (dim for dim in range(rank) if dim not in sources)
    return _permute(input, tuple(moved[place] if place in moved else next(others) for place in range(rank)))


@attribute
def T(input: Tensor) -> Tensor:
    """A view with the dimensions reversed."""
    return _permute(input, tuple(range(input._array.ndim - 1, -1, -1)))


@attribute
def H(input: Tensor) -> Tensor:
    """The conjugate transpose of a matrix."""
    if input.ndim not in (0, 2):
        raise RuntimeError(f"tensor.H is only supported on matrices (2-D tensors). Got {input.ndim}-D tensor.")
    return mH(input)


@attribute
def mT(input: Tensor) -> Tensor:
    """A view with the last two dimensions swapped."""
    rank = input._array.ndim
    if rank == 1:
        raise RuntimeError("tensor.mT is only supported on matrices or batches of matrices. Got 1-D tensor.")
    return _transpose(input, -2, -1) if rank else input


@attribute
def mH(input: Tensor) -> Tensor:
    """The conjugate transpose of each matrix."""
    return mT(input).conj() if input.is_complex() else mT(input)


composite("torch", "Tensor", name="adjoint")(mH.__wrapped__)  # type: ignore[attr-defined]


@view_op("ExpandBackward0", lambda grad, input_shape: grad.sum_to_size(input_shape))
def _expand(shape: Shape, strides: Shape, size: Shape) -> Geometry:
    added = len(size) - len(shape)
    if added < 0:
        raise RuntimeError(
            f"expand({list(shape)}, size={list(size)}): the number of sizes provided ({len(size)}) must be greater "
            f"or equal to the number of dimensions in the tensor ({len(shape)})"
        )
    sizes, steps, reach = list(size), [0] * len(size), 0
    for dim in reversed(range(len(size))):
        own, step = (shape[dim - added], strides[dim - added]) if dim >= added else (1, reach)
        if size[dim] == -1 and dim < added:
            raise RuntimeError(
                f"The expanded size of the tensor (-1) isn't allowed in a leading, non-existing dimension {dim}"
            )
        if size[dim] in (-1, own):
            sizes[dim], steps[dim] = own, step
        elif own != 1 or size[dim] < 0:
            raise RuntimeError(
                f"The expanded size of the tensor ({size[dim]}) must match the existing size ({own}) at non-singleton "
                f"dimension {dim}.  Target sizes: {list(size)}.  Tensor sizes: {list(shape)}"
            )
        reach = sizes[dim] * steps[dim]
    return tuple(sizes), tuple(steps), 0


@composite("Tensor")
def expand(input: Tensor, *sizes: Any, size: Sequence[int] | None = None, implicit: bool = False) -> Tensor:
    """A view in which dimensions of size 1 repeat. `implicit` is a note for torch's tracer and changes nothing."""
    return _expand(input, sizes_of(sizes, size))


@composite("torch", "Tensor")
def broadcast_to(input: Tensor, *sizes: Any, size: Sequence[int] | None = None) -> Tensor:
    """`expand`, under numpy's name."""
    return _expand(input, sizes_of(sizes, size))


@composite("Tensor")
def expand_as(input: Tensor, other: Tensor) -> Tensor:
    """`expand` to the shape of `other`."""
    return _expand(input, other._array.shape)


@composite("torch")
def broadcast_shapes(*shapes: Any) -> Size:
    """The shape that tensors of these shapes broadcast to."""
    given = [integers((shape,)) for shape in shapes]
    if any(size < 0 for shape in given for size in shape):
        raise RuntimeError(f"Trying to create tensor with negative dimension: {given}")
    return Size(geometry.broadcast_shapes(*given))


@composite("torch")
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The tensors, expanded to one shape."""
    if not all(isinstance(each, Tensor) for each in tensors):
        raise TypeError(f"broadcast_tensors(): expected Tensors, but got {[type(each).__name__ for each in tensors]}")
    shape = geometry.broadcast_shapes(*[each._array.shape for each in tensors])
    return tuple([each if each._array.shape == shape else _expand(each, shape) for each in tensors])


@composite("Tensor")
def sum_to_size(input: Tensor, *sizes: Any, size: Sequence[int] | None = None) -> Tensor:
    """Undo broadcasting from the given shape, by summing."""
    wanted, shape = sizes_of(sizes, size), input._array.shape
    if wanted == shape:
        return input
    added = len(shape) - len(wanted)
    if added < 0 or any(goal not in (1, own) for goal, own in zip(wanted, shape[added:])):
        raise RuntimeError(f"size {list(wanted)} is not expandable to size {list(shape)}.")
    dims = [dim for dim, own in enumerate(shape) if dim < added or wanted[dim - added] != own]
    total = input.sum(dims, keepdim=True)
    return total.view(wanted) if added else total


def selected(shape: Shape, strides: Shape, dim: int, index: int) -> Geometry:
    """The geometry of one position along a dimension."""
    if not shape:
        raise IndexError("select() cannot be applied to a 0-dim tensor.")
    dim = wrap_dim(dim, len(shape))
    if not -shape[dim] <= index < shape[dim]:
        raise IndexError(f"select(): index {index} out of range for tensor of size {list(shape)} at dimension {dim}")
    return replaced(shape, dim), replaced(strides, dim), index % shape[dim] * strides[dim]


def _select_grad(grad: Tensor, input_shape: Shape, dim: int, index: int) -> Tensor:
    return embedded(grad, input_shape, _select, dim, index)


_select = view_op("SelectBackward0", _select_grad)(selected)


@composite("torch", "Tensor")
def select(input: Tensor, dim: int, index: int) -> Tensor:
    """A view of one position along `dim`, without that dimension."""
    return _select(input, _int(dim), _int(index))


def sliced(shape: Shape, strides: Shape, dim: int, start: Any, end: Any, step: int) -> Geometry:
    """The geometry of `start:end:step` along a dimension."""
    if not shape:
        raise IndexError("slice() cannot be applied to a 0-dim tensor.")
    if step <= 0:
        raise RuntimeError(f"slice step must be positive, but got {step}")
    dim = wrap_dim(dim, len(shape))
    kept = range(shape[dim])[start:end:step]
    stride = strides[dim] * min(step, shape[dim] or 1)  # a longer step shows the same, and could overflow
    return replaced(shape, dim, len(kept)), replaced(strides, dim, stride), kept.start * strides[dim]


def _slice_grad(grad: Tensor, input_shape: Shape, dim: int, start: int, end: int, step: int) -> Tensor:
    return embedded(grad, input_shape, slice_along, dim, start, end, step)


slice_along = view_op("SliceBackward0", _slice_grad)(sliced)


@composite("torch", "Tensor")
def narrow(input: Tensor, dim: int, start: Any, length: int) -> Tensor:
    """A view of `length` positions along `dim`."""
    shape, start, length = input._array.shape, _int(start), _int(length)
    if not shape:
        raise RuntimeError("narrow() cannot be applied to a 0-dim tensor.")
    size = shape[wrap_dim(dim, len(shape))]
    if length < 0:
        raise RuntimeError(f"narrow(): length must be non-negative, but got {length}")
    if not -size <= start <= size:
        raise IndexError(f"start out of range (expected to be in range of [{-size}, {size}], but got {start})")
    start += size * (start < 0)
    if start + length > size:
        raise RuntimeError(f"start ({start}) + length ({length}) exceeds dimension size ({size}).")
    return slice_along(input, _int(dim), start, start + length, 1)


def _diagonal_grad(grad: Tensor, input_shape: Shape, offset: int, dim1: int, dim2: int) -> Tensor:
    return embedded(grad, input_shape, _diagonal, offset, dim1, dim2)


@view_op("DiagonalBackward0", _diagonal_grad)
def _diagonal(shape: Shape, strides: Shape, offset: int, dim1: int, dim2: int) -> Geometry:
    rows, columns = wrap_dim(dim1, len(shape)), wrap_dim(dim2, len(shape))
    if rows == columns:
        raise RuntimeError(f"diagonal dimensions cannot be identical {dim1}, {dim2}")
    down, right = max(-offset, 0), max(offset, 0)
    length = max(min(shape[rows] - down, shape[columns] - right), 0)
    sizes, steps, _ = _reordered(shape, strides, [dim for dim in range(len(shape)) if dim not in (rows, columns)])
    shift = down * strides[rows] + right * strides[columns] if length else 0
    return (*sizes, length), (*steps, strides[rows] + strides[columns]), shift


@composite("torch", "Tensor")
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view of a diagonal of two dimensions, as the last dimension."""
    return _diagonal(input, _int(offset), _int(dim1), _int(dim2))
