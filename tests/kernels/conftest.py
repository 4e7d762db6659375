import ctypes
import math
import mmap
import sys

import numpy as np
import pytest

import flowcompat as flow
from flowcompat._codegen import target
from flowcompat._core.backend import CPU, host_address
from flowcompat._devices.cpu import pool
from flowcompat._devices.cpu.pool import _Scratch


def fenced(shape, array_type):
    """An array that ends at a page which may not be touched, and is full of NaN, as is the page before it."""
    size = math.prod(shape) * np.dtype(array_type).itemsize
    usable = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE + mmap.PAGESIZE
    memory = mmap.mmap(-1, usable + mmap.PAGESIZE)
    everything = np.frombuffer(memory, np.uint8)
    everything[:] = 0xFF
    fence = ctypes.c_void_p(host_address(everything) + usable)
    assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return np.ndarray(shape, array_type, memory, usable - size)


class FencedScratch(_Scratch):
    """Made anew for each launch, so that it is never larger than the launch asked for."""

    def reserve(self, size):
        memory = fenced((size,), np.uint8)
        return size, host_address(memory), memory


@pytest.fixture(params=["AVX512", "AVX2", "NEON"])
def tuned(request, monkeypatch, generated_kernels):
    """Generated code of each vector shape, on three threads and fenced memory. Gives the kernels that took a call."""
    monkeypatch.setattr(target, "forced", getattr(target, request.param))
    monkeypatch.setattr(pool, "threads", 3)
    if sys.platform != "win32":
        monkeypatch.setattr(CPU, "empty", fenced)
        monkeypatch.setattr(pool, "_scratch", FencedScratch())
    taken = set()

    def watched(name, kernel):
        def call(*args):
            result = kernel(*args)
            if result is not None:
                taken.add(name)
            return result

        return call

    monkeypatch.setattr(CPU, "tuned", {name: watched(name, kernel) for name, kernel in CPU.tuned.items()})
    with flow.no_grad():
        yield taken
