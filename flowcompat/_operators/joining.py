"""One tensor out of several."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

from flowcompat._core import dtypes, geometry
from flowcompat._core.backend import Shape
from flowcompat._core.device import contiguous_format
from flowcompat._core.dispatch import composite
from flowcompat._core.form import Form, form_of
from flowcompat._core.geometry import wrap_dim
from flowcompat._core.mutation import assign
from flowcompat._core.primitive import common_backend, different_devices, fused
from flowcompat._core.state import policy
from flowcompat._core.tensor import Tensor, allocate, allocate_as, forms
from flowcompat._operators.reshaping import atleast_1d, atleast_2d, atleast_3d
from flowcompat._operators.views import replaced

_SKIPPED = (0,)  # an empty vector joins tensors of any shape


def tensors_of(name: str, given: Any) -> Sequence[Tensor]:
    """Check an argument that has to be a list of one tensor or more."""
    if not isinstance(given, (tuple, list)):
        raise TypeError(f"{name}(): argument 'tensors' must be tuple of Tensors, not {type(given).__name__}")
    for place, each in enumerate(given):
        if not isinstance(each, Tensor):
            raise TypeError(f"expected Tensor as element {place} in argument 0, but got {type(each).__name__}")
    if not given:
        if name == "cat":
            raise ValueError("torch.cat(): expected a non-empty list of Tensors")
        raise RuntimeError(f"{name} expects a non-empty TensorList")
    return given


def _joined_shape(shapes: Sequence[Shape], dim: int) -> Shape:
    if () in shapes:
        raise RuntimeError(f"zero-dimensional tensor (at position {shapes.index(())}) cannot be concatenated")
    first = next((shape for shape in shapes if shape != _SKIPPED), None)
    if first is None:
        return _SKIPPED
    dim, length = wrap_dim(dim, len(first)), 0
    before, after = first[:dim], first[dim + 1 :]
    for place, shape in enumerate(shapes):
        if shape == _SKIPPED:
            continue
        if len(shape) != len(first):
            raise RuntimeError(f"Tensors must have same number of dimensions: got {len(first)} and {len(shape)}")
        if shape[:dim] != before or shape[dim + 1 :] != after:
            wanted, got = next(pair for pair in zip(replaced(first, dim), replaced(shape, dim)) if pair[0] != pair[1])
            raise RuntimeError(
                f"Sizes of tensors must match except in dimension {dim}. Expected size {wanted} but got size {got} "
                f"for tensor number {place} in the list."
            )
        length += shape[dim]
    return (*before, length, *after)


@geometry.remembered
def _joined_form(dim: int, *pieces: Form) -> Form:
    shape = _joined_shape([each.shape for each in pieces], dim)
    dtype = functools.reduce(dtypes.promote_types, [each.dtype for each in pieces])
    first, *others = dict.fromkeys(
        each.kind.backend for each in [x for x in pieces if x.shape != _SKIPPED] or pieces[:1]
    )
    if others:
        raise different_devices("cat", first, others[0])
    formats = {geometry.suggest_format(each.shape, each.strides) for each in pieces}
    strides = geometry.format_strides(shape, formats.pop() if len(formats) == 1 else contiguous_format)
    return form_of(first, dtype, shape, strides)


def _concatenated(dim: int, tensors: Sequence[Tensor]) -> Tensor:
    form = _joined_form(dim, *forms(tensors))
    result, kind = allocate_as(form), form.kind.dense
    arrays = [each._array for each in tensors if each._kind.dense is kind and each._array.size]
    if len(arrays) == len(tensors) and form.numel < policy.elementwise * len(arrays):
        kind.backend.run(kind.backend.xp.concatenate, arrays, dim, result._array)
    elif form.numel:
        pieces = [each for each in tensors if each._array.size]
        for part, piece in zip(result.split([each._array.shape[dim] for each in pieces], dim), pieces):
            assign(part, piece)
    return result


def _cat_grads(grad: Tensor, dim: int, tensors_shape: Sequence[Shape]) -> list[Any]:
    sizes = [shape[dim] for shape in tensors_shape if shape != _SKIPPED]
    pieces = iter(grad.split(sizes, dim) if sizes else ())
    return [None, *[grad.new_zeros(0) if shape == _SKIPPED else next(pieces) for shape in tensors_shape]]


@fused("CatBackward0", _cat_grads)
def _cat(dim: int, *tensors: Tensor) -> Tensor:
    return _concatenated(dim, tensors)


@composite("torch", aliases=["concat", "concatenate"])
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along a dimension that they have."""
    return _cat(operator.index(dim), *tensors_of("cat", tensors))


@fused("StackBackward0", lambda grad, dim: [None, *(grad.unbind(dim))])
def _stack(dim: int, *tensors: Tensor) -> Tensor:
    return _concatenated(dim, [each.unsqueeze(dim) for each in tensors])


@composite("torch")
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new dimension."""
    shape = tensors_of("stack", tensors)[0]._array.shape
    for place, each in enumerate(tensors):
        if each._array.shape != shape:
            raise RuntimeError(
                f"stack expects each tensor to be equal size, but got {list(shape)} at entry 0 "
                f"and {list(each.shape)} at entry {place}"
            )
    return _stack(wrap_dim(dim, len(shape) + 1), *tensors)


@composite("torch")
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join vectors end to end, and anything larger side by side."""
    pieces = atleast_1d(tensors_of("hstack", tensors))
    return cat(pieces, int(pieces[0].ndim > 1))


@composite("torch", aliases=["row_stack"])
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors as rows."""
    return cat(atleast_2d(tensors_of("vstack", tensors)), 0)


@composite("torch")
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors along the third dimension."""
    return cat(atleast_3d(tensors_of("dstack", tensors)), 2)


@composite("torch")
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors as columns."""
    pieces = tensors_of("column_stack", tensors)
    return cat([each if each.ndim > 1 else each.reshape(each.numel(), 1) for each in pieces], 1)


@composite("torch")
def block_diag(*tensors: Tensor) -> Tensor:
    """A matrix with these along its diagonal, and zeros elsewhere."""
    if not tensors:
        return allocate((1, 0), dtypes.get_default_dtype())
    blocks = atleast_2d(tensors_of("block_diag", tensors))
    for place, block in enumerate(blocks):
        if block.ndim > 2:
            raise RuntimeError(
                f"torch.block_diag: Input tensors must have 2 or fewer dimensions. "
                f"Input {place} has {block.ndim} dimensions"
            )
    dtype = functools.reduce(dtypes.promote_types, [block.dtype for block in blocks])
    shape = sum(len(block) for block in blocks), sum(block.size(1) for block in blocks)
    result = allocate(shape, dtype, common_backend("block_diag", blocks)).zero_()
    row = column = 0
    for block in blocks:
        height, width = block.shape
        result[row : row + height, column : column + width] = block
        row, column = row + height, column + width
    return result
