"""Storages and tensors that are still in their file, and the checks that make it safe to view them."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import flowcompat as flow
from flowcompat._core.tensor import over_storage
from flowcompat.serialization.errors import Malformed, Unsupported
from flowcompat.serialization.rules import Shape
from flowcompat.serialization.source import Blob

MAX_DIMENSIONS = 64
_MAX_BYTES = 2**63 - 1


def dtype_named(name: str) -> flow.dtype:
    """Return the dtype that torch calls `name`."""
    dtype = getattr(flow, name, None)
    if not isinstance(dtype, flow.dtype):
        raise Unsupported(f"it holds tensors of dtype {name}, which flowcompat lacks")
    return dtype


def is_count(value: object) -> bool:
    """Whether a value from a file is a size or position that 64 bits can hold."""
    return type(value) is int and 0 <= value <= _MAX_BYTES


def checked_shape(shape: Any, itemsize: int) -> Shape:
    """Return a shape read from a file, if a tensor could have it."""
    if not isinstance(shape, (tuple, list)) or len(shape) > MAX_DIMENSIONS or not all(map(is_count, shape)):
        raise Malformed(f"{reprlib.repr(shape)} is not a shape of at most {MAX_DIMENSIONS} sizes")
    if math.prod(size or 1 for size in shape) * itemsize > _MAX_BYTES:
        raise Malformed(f"the shape {list(shape)} is too large for any tensor")
    return tuple(shape)


def dense_strides(shape: Shape) -> Shape:
    """Return the strides of a contiguous tensor."""
    return tuple(math.prod(size or 1 for size in shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Geometry:
    """Where a tensor's elements lie in its storage."""

    dtype: flow.dtype
    offset: int
    shape: Shape
    stride: Shape

    @classmethod
    def checked(cls, dtype: Any, offset: Any, shape: Any, stride: Any) -> Geometry:
        """Validate values read from a file."""
        if not isinstance(dtype, flow.dtype):
            raise Malformed(f"a tensor has a {type(dtype).__name__} for its dtype")
        shape = checked_shape(shape, dtype.itemsize)
        if not isinstance(stride, (tuple, list)) or len(stride) != len(shape):
            raise Malformed(f"a tensor of shape {list(shape)} has the strides {reprlib.repr(stride)}")
        if not all(is_count(step) and is_count(step * dtype.itemsize) for step in (offset, *stride)):
            raise Malformed(f"a tensor has the offset {reprlib.repr(offset)} and the strides {reprlib.repr(stride)}")
        return cls(dtype, offset, shape, tuple(stride))

    @property
    def span(self) -> int:
        """The number of bytes from the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        return (1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride))) * self.dtype.itemsize

    def require_within(self, nbytes: int) -> None:
        """Refuse a tensor that reaches outside a storage of `nbytes`."""
        needed = self.span and self.offset * self.dtype.itemsize + self.span
        if needed > nbytes:
            raise Malformed(f"a tensor of shape {list(self.shape)} needs {needed:,} bytes of a storage of {nbytes:,}")

    def view(self, storage: flow.UntypedStorage) -> flow.Tensor:
        """Return the tensor over `storage`."""
        self.require_within(storage.nbytes())
        return over_storage(storage, self.dtype, self.shape, self.stride, self.offset)


@dataclass(frozen=True)
class StoredStorage:
    """A storage that has not been read: `nbytes` of a blob from byte `start` on."""

    blob: Blob
    dtype: flow.dtype
    nbytes: int
    start: int = 0
    byteswapped: bool = False

    def part(self, start: int, nbytes: int) -> StoredStorage:
        """Return a range of this storage."""
        return replace(self, start=self.start + start, nbytes=nbytes)

    def read(self) -> flow.UntypedStorage:
        """Read the bytes into new CPU memory."""
        storage = flow.UntypedStorage(self.nbytes, device="cpu")
        data = storage.host_bytes()
        self.blob.read_into(data.data, self.start)
        if self.byteswapped:
            width = self.dtype.itemsize // (2 if self.dtype.is_complex else 1)
            data.view(f"u{width}").byteswap(inplace=True)
        return storage

    def tensor(self, geometry: Geometry) -> LazyTensor:
        """Return a tensor that reads only its own part of this storage."""
        geometry.require_within(self.nbytes)
        part = self.part(geometry.span and geometry.offset * geometry.dtype.itemsize, geometry.span)
        at_start = replace(geometry, offset=0)
        return LazyTensor(geometry.dtype, geometry.shape, lambda: at_start.view(part.read()), (part, at_start))


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """A tensor that is read anew on each call of `read`. Tied tensors have equal `identity`."""

    dtype: flow.dtype
    shape: Shape
    read: Callable[[], flow.Tensor]
    identity: Hashable

    @property
    def nbytes(self) -> int:
        """The size of the elements, laid out densely."""
        return math.prod(self.shape) * self.dtype.itemsize

    def derive(
        self, step: Hashable, change: Callable[[flow.Tensor], flow.Tensor], shape: Shape | None = None
    ) -> LazyTensor:
        """Return the result of `change`, still unread. Tied tensors stay tied through the same `step`."""
        shape = self.shape if shape is None else shape
        return LazyTensor(self.dtype, shape, lambda: change(self.read()), (self.identity, step))

    def reshape(self, shape: Shape) -> LazyTensor:
        """Return the same elements in another shape."""
        return self.derive(shape, lambda tensor: tensor.reshape(shape), shape)

    def t(self) -> LazyTensor:
        """Return the transpose of a matrix."""
        return self.derive("t", lambda tensor: tensor.t(), self.shape[::-1])

    def read_bytes(self) -> memoryview:
        """Return the elements in row-major order."""
        tensor = self.read().contiguous()
        start = tensor.storage_offset() * self.dtype.itemsize
        return tensor.untyped_storage().host_bytes()[start : start + self.nbytes].data
