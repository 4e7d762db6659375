"""Views that may show an element twice, reach anywhere in the storage, or read its bytes as another dtype."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from flowcompat._core import dtypes, geometry
from flowcompat._core.autograd.derivative import Derivative
from flowcompat._core.backend import Shape
from flowcompat._core.dispatch import attribute, composite, export
from flowcompat._core.geometry import integers, wrap_dim
from flowcompat._core.tensor import Tensor
from flowcompat._core.view import Geometry, free_view, view_op
from flowcompat._operators.addressing import counting
from flowcompat._operators.views import replaced


def _may_overlap(shape: Shape, strides: Shape) -> bool:
    reach = 0
    for stride, size in sorted(zip(strides, shape)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def _deposited(values: Tensor, length: int, strides: Shape, offset: int) -> Tensor:
    """A vector that holds at each place the sum of the values that this layout puts there."""
    shape, memory = values._array.shape, values.new_zeros(length)
    if not _may_overlap(shape, strides):
        memory.as_strided(shape, strides, offset).copy_(values)
        return memory
    places = counting(length, values._kind.backend).as_strided(shape, strides, offset)
    return memory.index_put((places,), values, accumulate=True)


def _as_strided_grad(
    grad: Tensor, input_shape: Shape, input_strides: Shape, input_offset: int, stride: Shape, storage_offset: int
) -> Tensor:
    if 0 in input_shape or not grad.numel():
        return grad.new_zeros(input_shape)
    start = min(input_offset, storage_offset)
    own_end = input_offset + geometry.extent(input_shape, input_strides)
    length = max(own_end, storage_offset + geometry.extent(grad.shape, stride)) - start
    memory = _deposited(grad, length, stride, storage_offset - start)
    if _may_overlap(input_shape, input_strides):  # elements that share a place share its gradient
        memory = memory / _deposited(grad.new_ones(input_shape), length, input_strides, input_offset - start).clamp(1)
    return memory.as_strided(input_shape, input_strides, input_offset - start)


_AS_STRIDED = Derivative("AsStridedBackward0", ["input", "stride", "storage_offset"], {"input": _as_strided_grad})


@composite("torch", "Tensor")
def as_strided(input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Tensor:
    """A view of the storage with any shape, strides and offset that stay within it."""
    offset = input.storage_offset() if storage_offset is None else operator.index(storage_offset)
    strides = integers((stride,))
    return free_view(input, input.dtype, (integers((size,)), strides, offset), _AS_STRIDED, strides, offset)


def _unfold_grad(grad: Tensor, input_shape: Shape, dimension: int, size: int, step: int) -> Tensor:
    if not grad.numel():
        return grad.new_zeros(input_shape)
    _, strides, _ = _windows(input_shape, geometry.contiguous_strides(input_shape), dimension, size, step)
    return _deposited(grad, math.prod(input_shape), strides, 0).view(input_shape)


def _windows(shape: Shape, strides: Shape, dimension: int, size: int, step: int) -> Geometry:
    dim = wrap_dim(dimension, len(shape))
    length = shape[dim] if shape else 1
    if not 0 <= size <= length:
        raise RuntimeError(f"maximum size for tensor at dimension {dim} is {length} but size is {size}")
    if step <= 0:
        raise RuntimeError(f"step is {step} but must be > 0")
    if not shape:
        return (size,), (1,), 0
    count, stride = (length - size) // step + 1, strides[dim]
    return (*replaced(shape, dim, count), size), (*replaced(strides, dim, min(step, length) * stride), stride), 0


_unfold = view_op("UnfoldBackward0", _unfold_grad)(_windows)


@composite("Tensor")
def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """A view of the windows along a dimension, each lying in a new last dimension."""
    return _unfold(input, *integers((dimension, size, step)))


def view_as_dtype(input: Tensor, dtype: dtypes.dtype) -> Tensor:
    """The same bytes as elements of another type. If their width differs, so does the last dimension."""
    (shape, strides), offset = input._layout(), input.storage_offset()
    old, new = input.itemsize, dtype.itemsize
    if old != new:
        change = f"to view {input.dtype.label} as {dtype.label} (different element sizes)"
        if not shape:
            raise RuntimeError(f"self.dim() cannot be 0 {change}")
        if strides[-1] != 1:
            raise RuntimeError(f"self.stride(-1) must be 1 {change}, but got {strides[-1]}")
        counts = {"size(-1)": shape[-1], "storage_offset()": offset}
        counts.update((f"stride({dim})", stride) for dim, stride in enumerate(strides[:-1]))
        for name, count in counts.items():
            if count * old % new:
                raise RuntimeError(f"self.{name} must be divisible by {new // old} {change}, but got {count}")
        shape = (*shape[:-1], shape[-1] * old // new)
        strides = (*[stride * old // new for stride in strides[:-1]], 1)
    return free_view(input, dtype, (shape, strides, offset * old // new))


def _pairs_as_complex(grad: Tensor) -> Tensor:
    return view_as_complex(grad.new_empty(grad.shape).copy_(grad))


_AS_REAL = Derivative("ViewAsRealBackward0", ["input"], {"input": _pairs_as_complex})
_AS_COMPLEX = Derivative("ViewAsComplexBackward0", ["input"], {"input": lambda grad: view_as_real(grad)})


@composite("torch")
def view_as_real(input: Tensor) -> Tensor:
    """A view of complex numbers as pairs, in a new last dimension."""
    if not input.dtype.is_complex:
        raise RuntimeError(f"view_as_real is only supported for complex tensors, but got {input.dtype}")
    shape, strides = input._layout()
    where = (*shape, 2), (*[2 * stride for stride in strides], 1), 2 * input.storage_offset()
    return free_view(input, input.dtype.to_real(), where, _AS_REAL)


@composite("torch")
def view_as_complex(input: Tensor) -> Tensor:
    """A view of the pairs in the last dimension as complex numbers."""
    dtype, (shape, strides), offset = input.dtype.to_complex(), input._layout(), input.storage_offset()
    if dtype is input.dtype:
        raise RuntimeError(f"view_as_complex is only supported for real tensors, but got {dtype}")
    if shape[-1:] != (2,):
        raise RuntimeError(f"Tensor must have a last dimension of size 2, but has size {list(shape)}")
    if strides[-1] != 1:
        raise RuntimeError(f"Tensor must have a last dimension with stride 1, but has strides {strides}")
    if any(stride % 2 and size != 1 for size, stride in zip(shape, strides[:-1])):
        raise RuntimeError(f"Tensor must have a stride divisible by 2 for all but last dimension, but has {strides}")
    if offset % 2:
        raise RuntimeError(f"Tensor must have a storage_offset divisible by 2, but has {offset}")
    where = shape[:-1], tuple(stride // 2 for stride in strides[:-1]), offset // 2
    return free_view(input, dtype, where, _AS_COMPLEX)


export(view_as_real, ["_view_as_real"], ["Tensor"])
export(view_as_complex, ["_view_as_complex"], ["Tensor"])


def real(input: Tensor) -> Tensor:
    """A view of the real parts."""
    return view_as_real(input).select(-1, 0) if input._kind.dtype.is_complex else input


def imag(input: Tensor) -> Tensor:
    """A view of the imaginary parts."""
    if not input._kind.dtype.is_complex:
        raise RuntimeError("imag is not implemented for tensors with non-complex dtypes.")
    return view_as_real(input).select(-1, 1)


def _assignable(name: str) -> property:
    reader = getattr(Tensor, name)
    return reader.setter(lambda input, value: reader.fget(input).__setitem__(..., value))


for _part in (real, imag):
    composite("torch")(_part)
    attribute(_part)
    export(_assignable(_part.__name__), [_part.__name__], ["Tensor"])
