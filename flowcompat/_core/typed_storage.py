"""The older, typed form of a storage."""

from __future__ import annotations

from typing import Any

import numpy as np

from flowcompat._core import dtypes
from flowcompat._core.storage import UntypedStorage
from flowcompat._core.tensor import Tensor, allocate, over_storage


class TypedStorage:
    """An untyped storage, counted in elements of one dtype."""

    dtype = dtypes.float32

    def __init__(
        self, source: Any = 0, *, wrap_storage: UntypedStorage | None = None, dtype: Any = None, device: Any = None
    ) -> None:
        self.dtype = dtype or self.dtype
        if wrap_storage is None:
            wrap_storage = allocate((0,), self.dtype).to(device).new(source).untyped_storage()
        self._untyped_storage = wrap_storage

    @classmethod
    def from_buffer(cls, buffer: Any) -> TypedStorage:
        """A copy of the bytes of an object with the buffer protocol."""
        return cls(wrap_storage=UntypedStorage.over(np.frombuffer(buffer, np.uint8).copy()))

    _from_buffer = from_buffer

    def _elements(self) -> Tensor:
        return over_storage(self._untyped_storage, self.dtype, (self.size(),), (1,), 0)

    def untyped(self) -> UntypedStorage:
        return self._untyped_storage

    def element_size(self) -> int:
        return self.dtype.itemsize

    def size(self) -> int:
        return self._untyped_storage.nbytes() // self.dtype.itemsize

    __len__ = size

    def tolist(self) -> list[Any]:
        return self._elements().tolist()

    def __getitem__(self, index: int) -> Any:
        return self._elements()[index].item()

    def __setitem__(self, index: int | slice, value: Any) -> None:
        self._elements()[index] = value

    def resize_(self, size: int) -> TypedStorage:
        self._untyped_storage.resize_(size * self.dtype.itemsize)
        return self

    def __getattr__(self, name: str) -> Any:
        if name not in ("data_ptr", "nbytes", "device", "is_cuda", "is_shared", "resizable", "_cdata"):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}': flowcompat lacks it")
        return getattr(self._untyped_storage, name)
