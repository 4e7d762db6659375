"""`tensor[index]`, for reading and for writing."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowcompat._core import dtypes
from flowcompat._core.autograd.graph import requires_grad
from flowcompat._core.backend import CPU, Array, Shape
from flowcompat._core.dispatch import composite
from flowcompat._core.elementwise import NUMBERS
from flowcompat._core.primitive import Spec, primitive
from flowcompat._core.state import state
from flowcompat._core.tensor import Tensor, from_host
from flowcompat._core.view import Geometry, view_op
from flowcompat._operators.addressing import add_at, addressed_shape, outlier, read_at, write_at
from flowcompat._operators.construction import tensor_from
from flowcompat._operators.creation import checked_scalar
from flowcompat._operators.reshaping import unsqueeze, unsqueezed
from flowcompat._operators.views import OPEN_END, embedded, select, selected, slice_along, sliced

# A key is a basic index in a form that can be hashed: integers, None, ..., and (start, stop, step) for each slice.
Key = tuple[Any, ...]
_WHOLE = (None, None, None)
_BOUNDS = {int, type(None)}
_MASKS = (dtypes.bool_, dtypes.uint8)
_MOST_DIMS = 32  # a longer list is never taken for a tuple of indices
_RECORDED: dict[Any, Any] = {unsqueezed: unsqueeze, selected: select, sliced: slice_along}
_INVALID = "only integers, slices (`:`), ellipsis (`...`), None and long or byte Variables are valid indices"


def _plain_key(index: Any) -> Key | None:
    """The key for an index made of Python's own integers, slices, None and `...`; None for any other."""
    key = []
    for item in index if type(index) is tuple else (index,):
        if type(item) is slice:
            start, stop, step = item = item.start, item.stop, item.step
            if type(start) not in _BOUNDS or type(stop) not in _BOUNDS or type(step) not in _BOUNDS:
                return None
        elif type(item) is not int and item is not None and item is not ...:
            return None
        key.append(item)
    return tuple(key)


def _spare_dims(rank: int, named: int) -> int:
    if named > rank:
        if not rank:
            raise IndexError("invalid index of a 0-dim tensor (too many indices for tensor of dimension 0)")
        raise IndexError(f"too many indices for tensor of dimension {rank}")
    return rank - named


def _steps(shape: Shape, key: Key) -> list[tuple[Any, ...]]:
    """A key as views to take one after the other: (rule, dim, *arguments)."""
    spare = _spare_dims(len(shape), sum(item is not None and item is not ... for item in key))
    steps: list[tuple[Any, ...]] = []
    source = dim = 0
    for item in key:
        if item is ...:
            source, dim, spare = source + spare, dim + spare, 0
        elif item is None:
            steps.append((unsqueezed, dim))
            dim += 1
        elif type(item) is int:
            if not -shape[source] <= item < shape[source]:
                raise IndexError(f"index {item} is out of bounds for dimension {source} with size {shape[source]}")
            steps.append((selected, dim, item))
            source += 1
        else:
            start, stop, step = item
            if step is not None and step <= 0:
                raise ValueError("step must be greater than zero" if step else "slice step cannot be zero")
            if len(key) == 1 or len(range(shape[source])[start:stop:step]) < shape[source]:
                steps.append((sliced, dim, start or 0, OPEN_END if stop is None else stop, step or 1))
            source, dim = source + 1, dim + 1
    return steps


@view_op("AliasBackward0", lambda grad, input_shape, key: embedded(grad, input_shape, _view_by_key, key))
def _view_by_key(shape: Shape, strides: Shape, key: Key) -> Geometry:
    offset = 0
    for rule, *arguments in _steps(shape, key):
        shape, strides, shift = rule(shape, strides, *arguments)
        offset += shift
    return shape, strides, offset


def _basic(input: Tensor, key: Key) -> Tensor:
    """One step, unless autograd is looking: tools that walk the graph expect a node for each part of the index."""
    if not (state.grad and requires_grad(input)):
        return _view_by_key(input, key)
    view = input
    for rule, *arguments in _steps(input._array.shape, key):
        view = _RECORDED[rule](view, *arguments)
    return input.as_subclass(Tensor) if view is input else view


def _items(index: Any) -> Sequence[Any]:
    """The parts of an index. A short list is a tuple of parts if any of them is more than a number."""
    if isinstance(index, tuple):
        return index
    if isinstance(index, list) and len(index) < _MOST_DIMS:
        nested = (Tensor, slice, Sequence, np.ndarray)
        if any(item is None or item is ... or isinstance(item, nested) for item in index):
            return index
    return (index,)


def _normalised(item: Any) -> Any:
    """One part of an index as a part of a key, a bool, or a tensor that has dimensions."""
    if item is None or item is ... or isinstance(item, bool):
        return item
    if isinstance(item, slice):
        bounds = item.start, item.stop, item.step
        return tuple([None if bound is None else operator.index(bound) for bound in bounds])
    if isinstance(item, np.bool_):
        return bool(item)
    if isinstance(item, (Sequence, np.ndarray)) and not isinstance(item, str):
        item = tensor_from(item, None, CPU)
        item = item if item.dtype in _MASKS else item.long()
    if isinstance(item, Tensor):
        if item._array.ndim or item.dtype.category > dtypes.INTEGRAL or item.is_meta:
            return item
        return bool(item) if item.dtype in _MASKS else int(item)
    if hasattr(type(item), "__index__"):
        return operator.index(item)
    raise IndexError(f"{_INVALID} (got {type(item).__name__})")


def _dims_named(item: Any) -> int:
    if isinstance(item, Tensor):
        return item.ndim if item.dtype in _MASKS else 1
    return int(type(item) in (int, tuple))


def _divided(input: Tensor, index: Any) -> tuple[Tensor, list[Tensor | None]]:
    """Apply the basic parts of an index. What is left has a tensor or None for each dimension of that view."""
    items = [_normalised(item) for item in _items(index)]
    spare = _spare_dims(input._array.ndim, sum(map(_dims_named, items)))
    key: list[Any] = []
    indices: list[Tensor | None] = []
    for item in items:
        if item is ...:
            key += [_WHOLE] * spare
            indices += [None] * spare
            spare = 0
        elif isinstance(item, Tensor):
            key += [_WHOLE] * _dims_named(item)
            indices.append(item)
        elif isinstance(item, bool):  # a mask on a new dimension
            key.append(None)
            indices.append(from_host(np.zeros(int(item), np.int64)))
        else:
            key.append(item)
            indices += [None] * (type(item) is not int)
    while indices and indices[-1] is None:
        indices.pop()
    untouched = indices and all(item == _WHOLE for item in key)
    return input if untouched else _basic(input, tuple(key)), indices


def _check_mask(mask: Tensor, shape: Shape, dim: int) -> None:
    for own, size in enumerate(mask.shape):
        if size != shape[dim + own]:
            raise IndexError(
                f"The shape of the mask {list(mask.shape)} at index {own} does not match the shape of the indexed "
                f"tensor {list(shape)} at index {dim + own}"
            )


def _address(input: Tensor, indices: Sequence[Tensor | None]) -> tuple[Tensor, int, list[Tensor]]:
    """`input` with the indexed dimensions side by side, the first of those, and a checked integer tensor for each."""
    shape, backend = input._array.shape, input._kind.backend
    by_dim: dict[int, Tensor] = {}
    dim = 0
    for index in indices:
        if index is None:
            dim += 1
        elif index._kind.dtype in _MASKS:
            _check_mask(index, shape, dim)
            by_dim.update(enumerate(_nonzero(index).unbind(), dim))
            dim += index.ndim
        elif index._kind.dtype in (dtypes.int64, dtypes.int32):
            by_dim[dim] = index
            dim += 1
        else:
            raise IndexError(f"tensors used as indices must be long, int, byte or bool tensors, not {index.dtype}")
    dims, tensors = list(by_dim), list(by_dim.values())
    if len(tensors) == 1 or 0 not in addressed_shape((), 0, tensors):
        for dim, index in by_dim.items():
            if (wrong := outlier(index, -shape[dim], shape[dim])) is not None:
                raise IndexError(f"index {wrong} is out of bounds for dimension {dim} with size {shape[dim]}")
    tensors = [
        each.to(backend.device) if each._kind.backend is CPU and backend is not CPU else each for each in tensors
    ]
    if dims[-1] - dims[0] < len(dims):
        return input, dims[0], tensors
    return input.movedim(dims, list(range(len(dims)))), 0, tensors


@composite("Tensor")
def __getitem__(input: Tensor, index: Any) -> Tensor:
    key = _plain_key(index)
    if key is not None:
        return _basic(input, key)
    view, indices = _divided(input, index)
    if not indices:
        return view
    view, start, tensors = _address(view, indices)
    return read_at(view, start, *tensors)


def _without_leading_ones(values: Tensor, rank: int) -> Tensor:
    extra = values._array.ndim - rank
    return values[(0,) * extra] if extra > 0 and set(values.shape[:extra]) == {1} else values


def _put(input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> None:
    *skipped, last = indices
    one_mask = last is not None and last.dtype is dtypes.bool_ and all(each is None for each in skipped)
    if last is not None and one_mask and values.numel() == 1 and not accumulate:
        _check_mask(last, input._array.shape, len(skipped))  # no need to find out where the mask is set
        mask = last.to(input.device)[(..., *[None] * (input.ndim - len(skipped) - last.ndim))]
        input.masked_fill_(mask, values.reshape(()))
        return
    if values.dtype is not input.dtype:
        raise RuntimeError(
            "Index put requires the source and destination dtypes match, "
            f"got {input.dtype.label} for the destination and {values.dtype.label} for the source."
        )
    if input.is_meta and any(each is not None and each.dtype in _MASKS for each in indices):
        return  # neither places to find nor values to change
    view, start, tensors = _address(input, indices)
    shape = addressed_shape(view._array.shape, start, tensors)
    values = _without_leading_ones(values, len(shape))
    if values.ndim > len(shape) or any(own not in (1, size) for own, size in zip(values.shape[::-1], shape[::-1])):
        raise RuntimeError(
            f"shape mismatch: value tensor of shape {list(values.shape)} cannot be broadcast to indexing result "
            f"of shape {list(shape)}"
        )
    (add_at if accumulate else write_at).inplace(view, values, start, *tensors)


@composite("Tensor")
def __setitem__(input: Tensor, index: Any, value: Any) -> None:
    if not isinstance(value, (Tensor, *NUMBERS)):
        raise TypeError(f"can't assign a {type(value).__name__} to a {input.type()}")
    key = _plain_key(index)
    view, indices = _divided(input, index) if key is None else (_basic(input, key), [])
    if indices:
        values = value if isinstance(value, Tensor) else from_host(checked_scalar(value, input.dtype))
        _put(view, indices, values, accumulate=False)
    elif isinstance(value, Tensor):
        value = _without_leading_ones(value, view._array.ndim)
        view.copy_(value if value._array.shape == view._array.shape else value.expand_as(view))
    else:
        view.fill_(value)


@composite("Tensor")
def __delitem__(input: Tensor, index: Any) -> None:
    raise TypeError("Tensor does not support deleting items")


@composite("Tensor")
def __contains__(input: Tensor, element: Any) -> bool:
    if not isinstance(element, (Tensor, *NUMBERS)):
        raise RuntimeError(f"Tensor.__contains__ only supports Tensor or scalar, but you passed in a {type(element)}.")
    return bool((input == element).any())


@composite("torch", "Tensor")
def index_put_(input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> Tensor:
    """`input[indices] = values`, or with `accumulate` a `+=` that counts repeated indices each time."""
    if not isinstance(indices, (tuple, list)) or not all(isinstance(each, Tensor) for each in indices):
        raise TypeError("index_put_(): argument 'indices' must be tuple of Tensors")
    if not indices:
        raise RuntimeError("index_put_(): at least one index must be provided")
    _spare_dims(input.ndim, sum(map(_dims_named, indices)))
    _put(input, indices, values, accumulate)
    return input


@composite("torch", "Tensor")
def index_put(input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> Tensor:
    """`index_put_` on a copy."""
    return index_put_(input.clone(), indices, values, accumulate)


@primitive(lambda input: Spec(None, dtypes.int64), widen=True)
def _nonzero(xp: Any, input: Array) -> Array:
    flat = xp.flatnonzero(input != 0)  # much quicker than `nonzero` on several dimensions
    if input.ndim < 2 or not flat.size:
        return xp.broadcast_to(flat, (input.ndim, flat.size)).copy()
    return xp.stack(xp.unravel_index(flat, input.shape))


@composite("torch", "Tensor")
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """The positions of the elements that are not zero: a row for each or, `as_tuple`, a vector for each dimension."""
    if as_tuple:
        return _nonzero(input if input.ndim else input[None]).unbind()
    return _nonzero(input).t().detach()  # a column at a time in memory, as in torch


@composite("torch", "Tensor")
def argwhere(input: Tensor) -> Tensor:
    """`nonzero`, under numpy's name."""
    return nonzero(input)


@composite("torch", "Tensor")
def nonzero_static(input: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    """`nonzero`, cut or filled up to `size` rows."""
    result = input.new_full((size, input.ndim), fill_value, dtype=dtypes.int64)
    if not input.is_meta:
        found = nonzero(input)[:size]
        result[: len(found)] = found
    return result
