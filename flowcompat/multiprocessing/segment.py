"""Shared memory that has no name, so that the system frees it however its users end."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

SUPPORTED = os.name == "posix"


def _release_with(owner: Any, release: Callable[..., Any], *args: Any) -> None:
    # Not at exit: the memory must outlive whatever still runs then.
    weakref.finalize(owner, release, *args).atexit = False


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("flowcompat")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class _Mapping:
    """Mapped pages for numpy to view. Python's `mmap` would hold a descriptor, of which a process has few."""

    def __init__(self, descriptor: int, size: int) -> None:
        libc = _libc()
        address = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0)
        if address == -1:
            code = ctypes.get_errno()
            raise OSError(code, f"cannot map {size} bytes of shared memory: {os.strerror(code)}")
        _release_with(self, libc.munmap, address, size)
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, False)}


class Segment:
    """An open file in memory, which is closed when this object goes; its mappings outlive it."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        _release_with(self, os.close, descriptor)

    @classmethod
    def holding(cls, data: np.ndarray) -> Segment:
        """A new segment with a copy of the bytes in `data`."""
        if not SUPPORTED:
            raise NotImplementedError("flowcompat has shared-memory tensors on Linux and macOS only")
        segment = cls(_anonymous_file())
        # Written, not mapped and filled: when memory runs out this raises, where that would be a bus error.
        with open(segment.descriptor, "wb", closefd=False) as file:
            file.write(data.data)
        return segment

    def identity(self) -> tuple[int, int]:
        """What tells this segment from all others, in any process."""
        status = os.fstat(self.descriptor)
        return status.st_dev, status.st_ino

    def map(self) -> np.ndarray:
        """The segment's bytes, in place."""
        size = os.fstat(self.descriptor).st_size
        return np.asarray(_Mapping(self.descriptor, size)) if size else np.empty(0, np.uint8)
