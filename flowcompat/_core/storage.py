"""The bytes behind tensors."""

from __future__ import annotations

import gc
import mmap
import operator
import os
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from flowcompat._core.backend import CPU, META, Array, Backend, backend_of
from flowcompat._core.device import device

_BYTE = np.dtype(np.uint8)


class UntypedStorage:
    """A block of bytes on one device, shared by a tensor and its views."""

    __slots__ = (
        "__weakref__",
        "_backend",
        "_derived",
        "_exports",
        "_memory",
        "_parent",
        "_resizable",
        "_writes",
        "shared",
    )
    _backend: Backend
    _memory: Array  # contiguous, of any shape and type
    _writes: int  # how often we wrote to it: what is derived from it and kept is keyed on this
    _exports: set[Any] | None  # weak references to whatever can write to it unseen
    _parent: UntypedStorage | None  # what it was sliced from, which then keeps both counts
    _derived: Any  # the stamp, and what kernels computed from the contents at that stamp
    _resizable: bool
    shared: Any  # the handle by which other processes reach it

    def __new__(cls, source: Any = 0, *, device: Any = None) -> UntypedStorage:
        backend = backend_of(device)
        if isinstance(source, (int, np.integer)):
            return cls.adopt(backend.empty((int(source),), _BYTE), backend)
        return cls.adopt(backend.upload(np.array(list(source), np.uint8)), backend)

    @classmethod
    def adopt(cls, memory: Array, backend: Backend) -> UntypedStorage:
        self = object.__new__(cls)
        self._memory, self._backend, self._resizable = memory, backend, True
        self._writes = 0
        self._derived = self._exports = self._parent = self.shared = None
        return self

    @classmethod
    def over(cls, memory: Array, foreign: bool = False, backend: Backend = CPU) -> UntypedStorage:
        """Use a flat uint8 array with no copy. It is `foreign` if others keep the means to write to it."""
        self = cls.adopt(memory, backend)
        self._resizable = not foreign
        if foreign:
            self.note_export()
        return self

    @classmethod
    def from_file(cls, filename: Any, shared: bool = False, nbytes: int = 0) -> UntypedStorage:
        """Map a file. Writes reach the file only if it is `shared`."""
        try:
            with open(filename, "a+b" if shared else "rb") as file:
                size = os.fstat(file.fileno()).st_size
                if nbytes > size and not shared:
                    raise RuntimeError(f"file <{filename}> size <{size}> is smaller than the required size <{nbytes}>")
                if nbytes > size:
                    file.truncate(nbytes)
                if nbytes == 0:
                    return cls(device="cpu")
                mapping = mmap.mmap(file.fileno(), nbytes, access=mmap.ACCESS_WRITE if shared else mmap.ACCESS_COPY)
        except OSError as error:
            raise RuntimeError(f"unable to open file <{filename}>: {error.strerror}") from error
        return cls.over(np.frombuffer(mapping, np.uint8), foreign=shared)

    @property
    def _bytes(self) -> Array:
        return self._backend.bytes_of(self._memory)

    @property
    def device(self) -> device:
        return self._backend.device

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def _cdata(self) -> int:
        return id(self)

    def nbytes(self) -> int:
        return self._memory.nbytes

    size = __len__ = nbytes

    def element_size(self) -> int:
        return 1

    def data_ptr(self) -> int:
        return self._backend.address(self._memory) if self._memory.size else 0

    def untyped(self) -> UntypedStorage:
        return self

    def resizable(self) -> bool:
        return self._resizable

    def is_shared(self) -> bool:
        return self.shared is not None or self.is_cuda

    def host_bytes(self) -> np.ndarray[Any, Any]:
        """The contents, for reading: the memory itself on the CPU, a copy otherwise."""
        return self._backend.download(self._bytes)

    def note_write(self) -> None:
        (self if self._parent is None else self._parent)._writes += 1

    def note_export(self, holder: Any = None) -> None:
        """Outsiders can write to it for as long as `holder` lives or, with none, for good."""
        owner = self if self._parent is None else self._parent
        exports = owner._exports = owner._exports or set()
        exports.add(None if holder is None else weakref.ref(holder, exports.discard))
        owner._writes += 1

    def stamp(self) -> int | None:
        """A number that changes whenever the contents do, or None while that cannot be known."""
        owner = self if self._parent is None else self._parent
        return None if owner._exports else owner._writes

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return int(self._bytes[operator.index(index)])
        if index.step not in (None, 1):
            raise RuntimeError(f"Trying to slice with a step of {index.step}, but only a step of 1 is supported")
        part = self.adopt(self._bytes[index], self._backend)
        part._parent, part._resizable = self if self._parent is None else self._parent, False
        return part

    def __setitem__(self, index: Any, value: int) -> None:
        self._backend.run(operator.setitem, self._bytes, index, value)
        self.note_write()

    def __iter__(self) -> Iterator[int]:
        return iter(self.tolist())

    def tolist(self) -> list[int]:
        return self.host_bytes().tolist()

    def fill_(self, value: int) -> UntypedStorage:
        self[:] = value
        return self

    def copy_(self, source: UntypedStorage, non_blocking: bool = False) -> UntypedStorage:
        if source.nbytes() != self.nbytes():
            raise RuntimeError(f"size does not match, self was {self.nbytes()} bytes but src was {source.nbytes()}")
        if self._backend is not META:
            self[:] = source._bytes if source._backend is self._backend else self._backend.upload(source.host_bytes())
        return self

    def to(self, *, device: Any, non_blocking: bool = False) -> UntypedStorage:
        if backend_of(device) is self._backend:
            return self
        return UntypedStorage(self.nbytes(), device=device).copy_(self)

    def cpu(self) -> UntypedStorage:
        return self.to(device="cpu")

    def cuda(self, device: Any = None, non_blocking: bool = False) -> UntypedStorage:
        return self.to(device="cuda" if device is None else device)

    def clone(self) -> UntypedStorage:
        return UntypedStorage(self.nbytes(), device=self.device).copy_(self)

    __copy__ = clone

    def __deepcopy__(self, memo: dict[int, Any]) -> UntypedStorage:
        return self.clone()

    def __reduce__(self) -> tuple[Any, ...]:
        contents = self.nbytes() if self._backend is META else self.host_bytes().tobytes()
        return _rebuild, (contents, self.device)

    def resize_(self, size: int) -> UntypedStorage:
        if size != self.nbytes():
            if not self._resizable:
                raise RuntimeError("Trying to resize storage that is not resizable")
            self.move_to(self._backend.empty((size,), _BYTE), resizable=True)
        return self

    def move_to(self, memory: Array, resizable: bool = False) -> None:
        """Carry the contents over to `memory`, and every tensor that uses them too."""
        kept = min(memory.size, self.nbytes())
        self._backend.run(operator.setitem, memory, slice(kept), self._bytes[:kept])
        self._memory, self._resizable, self._parent = memory, resizable, None
        self._writes += 1
        if not resizable:
            self.note_export()
        # A storage keeps no list of its tensors, which would tax every view. Moving is rare, so it searches.
        for user in gc.get_referrers(self):
            if hasattr(type(user), "_follow_storage"):
                user._follow_storage()

    def __repr__(self) -> str:
        lines = [] if self._backend is META else [f" {byte}" for byte in self.tolist()]
        return "\n".join([*lines, f"[torch.storage.UntypedStorage(device={self.device}) of size {self.nbytes()}]"])


def _rebuild(contents: bytes | int, place: device) -> UntypedStorage:
    if isinstance(contents, int):
        return UntypedStorage(contents, device=place)
    return UntypedStorage.over(np.frombuffer(contents, np.uint8).copy()).to(device=place)


class Export:
    """Stands between a storage and a numpy array that was handed out, so that the storage knows while it lives."""

    __slots__ = ("__array_interface__", "__weakref__", "array")

    def __init__(self, storage: UntypedStorage, array: Array) -> None:
        self.array, self.__array_interface__ = array, array.__array_interface__
        storage.note_export(self)
