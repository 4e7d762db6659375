"""GPUs, through CuPy, which is imported only when one is asked for."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np

from flowcompat._core.backend import PROVIDERS, Array, Backend, OutOfMemoryError, Shape
from flowcompat._core.device import device
from flowcompat._devices.cuda.arrays import ArrayModule


@functools.cache
def _probe() -> tuple[int, str]:
    """How many GPUs we can use, and if none, why."""
    if importlib.util.find_spec("cupy") is None:
        return 0, "CuPy is not installed. Install flowcompat with its 'cuda12' or 'cuda13' extra to use a GPU"
    try:
        return importlib.import_module("cupy").cuda.runtime.getDeviceCount(), "CuPy found no NVIDIA GPU"
    except (ImportError, RuntimeError, OSError) as error:
        return 0, f"CuPy cannot reach an NVIDIA GPU ({error})"


def device_count() -> int:
    return _probe()[0]


def cupy() -> Any:
    """The CuPy module, or the reason why there is no GPU as an error."""
    count, reason = _probe()
    if not count:
        raise RuntimeError(f"CUDA is not available: {reason}.")
    return importlib.import_module("cupy")


@functools.cache
def _supported(array_type: Any) -> np.dtype[Any]:
    """Of the types that numpy itself lacks, CuPy has only bfloat16."""
    dtype = np.dtype(array_type)
    if not hasattr(np, dtype.name) and dtype.name != "bfloat16":
        raise NotImplementedError(f"CuPy has no {dtype.name}: convert the tensor to a wider dtype on the CPU first")
    return dtype


class CudaBackend(Backend):
    """One GPU. Kernels run with it as CuPy's current device."""

    address = staticmethod(lambda array: array.data.ptr)

    def __init__(self, index: int) -> None:
        super().__init__(device("cuda", index))
        self.xp, self.index = ArrayModule(cupy()), index
        self._errstate = importlib.import_module("cupyx").errstate

    def run(self, kernel: Callable[..., Any], *args: Any) -> Any:
        try:
            # By default CuPy does not say when a factorisation fails, and returns what it had got to.
            with self.xp.cuda.Device(self.index), self._errstate(linalg="raise"):
                return super().run(kernel, *args)
        except self.xp.cuda.memory.OutOfMemoryError as error:
            raise OutOfMemoryError(f"CUDA out of memory on {self.device}. {error}") from error

    def empty(self, shape: Shape, array_type: Any) -> Array:
        return self.run(self.xp.empty, shape, _supported(array_type))

    def window(self, shape: Shape, array_type: Any, memory: Array, offset: int, strides: Shape) -> Array:
        return self.xp.ndarray(shape, _supported(array_type), memory.data + offset, strides)

    def upload(self, array: np.ndarray[Any, Any]) -> Array:
        return self.run(self.xp.asarray, array, _supported(array.dtype))

    def download(self, array: Array) -> np.ndarray[Any, Any]:
        return self.run(array.get)


@functools.cache
def _backend(index: int) -> CudaBackend:
    cupy()
    if index >= device_count():
        raise RuntimeError(f"CUDA error: invalid device ordinal {index}; there are {device_count()} GPUs")
    return CudaBackend(index)


PROVIDERS["cuda"] = lambda index: _backend(cupy().cuda.runtime.getDevice() if index is None else index)
