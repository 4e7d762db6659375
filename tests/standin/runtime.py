"""Two pretended GPUs: which is current, their memory, and how failed factorisations are reported."""

import contextlib
import threading
from dataclasses import dataclass

import numpy as np

COUNT = 2
CAPACITY = 2**32  # the most bytes in one allocation


class _Thread(threading.local):
    device = 0
    linalg = "ignore"


current = _Thread()


class OutOfMemoryError(MemoryError):
    pass


class Device:
    def __init__(self, device=None):
        self.id = current.device if device is None else device
        self._outer = []

    def use(self):
        if not 0 <= self.id < COUNT:
            raise RuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
        current.device = self.id

    def synchronize(self):
        """Work is done as soon as it is asked for."""

    def __enter__(self):
        self._outer.append(current.device)
        self.use()
        return self

    def __exit__(self, *exception):
        current.device = self._outer.pop()


@dataclass(frozen=True, eq=False)
class MemoryPointer:
    owner: np.ndarray
    device_id: int
    offset: int = 0

    @property
    def ptr(self):
        return self.owner.ctypes.data + self.offset

    def __add__(self, offset):
        return MemoryPointer(self.owner, self.device_id, self.offset + offset)


def allocate(size):
    """Memory on the current GPU. It reads as NaN or -1 until it is written."""
    if size > CAPACITY:
        raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
    return MemoryPointer(np.full(size, 0xFF, np.uint8), current.device)


@contextlib.contextmanager
def errstate(*, linalg):
    before, current.linalg = current.linalg, linalg
    try:
        yield
    finally:
        current.linalg = before
