"""Sharing memory with numpy, the buffer protocol and DLPack, with no copy."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from flowcompat._core import dtypes, geometry
from flowcompat._core.autograd.graph import requires_grad
from flowcompat._core.backend import CPU, Array, Backend, backend_of
from flowcompat._core.dispatch import composite, export
from flowcompat._core.state import state
from flowcompat._core.storage import Export, UntypedStorage
from flowcompat._core.tensor import Tensor, over_storage

_DLPACK_CPU, _DLPACK_CUDA = 1, 2


def _exported(input: Tensor) -> np.ndarray[Any, Any]:
    return np.asarray(Export(input._settle(), input._array))


@composite("Tensor")
def numpy(input: Tensor, *, force: bool = False) -> np.ndarray[Any, Any]:
    """An array on the same memory. With `force`, a copy where that cannot be."""
    if force:
        input = input.detach().cpu()
    if state.grad and requires_grad(input):
        raise RuntimeError("Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy() instead.")
    if input._kind.backend is not CPU:
        raise TypeError(
            f"can't convert {input.device} device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
    if input.dtype.bits_only or not hasattr(np, input.dtype.name):
        raise TypeError(f"Got unsupported ScalarType {input.dtype.label}")
    return _exported(input)


def _as_array(input: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
    return np.array(input.numpy(), dtype, copy=copy)


def _wrap_array(input: Tensor, array: Any, context: Any = None, return_scalar: bool = False) -> Tensor:
    """Gives the result of a numpy function of a tensor as a tensor; as bytes where it is boolean, like torch."""
    array = np.asarray(array)
    return from_numpy(array.astype(np.uint8) if array.dtype == bool else array)


def over_array(array: Array, backend: Backend) -> Tensor:
    """A tensor on memory that someone else owns and may write to."""
    dtype, xp = dtypes.of_numpy(array.dtype), backend.xp
    steps = [abs(step) if size <= 1 else step for size, step in zip(array.shape, array.strides)]
    if min(steps, default=0) < 0:
        raise ValueError(
            "At least one stride in the given numpy array is negative, and tensors with negative strides are not "
            "currently supported. (You can probably work around this by making a copy of your array with array.copy().)"
        )
    if any(step % dtype.itemsize for step in steps):
        raise ValueError("given numpy array strides not a multiple of the element byte size. Make a copy of the array.")
    strides = tuple(step // dtype.itemsize for step in steps)
    if array.flags.c_contiguous:
        flat = array.reshape(-1)
    else:
        flat = xp.lib.stride_tricks.as_strided(array, (geometry.extent(array.shape, strides),), (dtype.itemsize,))
    storage = UntypedStorage.over(flat.view(np.uint8), foreign=True, backend=backend)
    return over_storage(storage, dtype, array.shape, strides, 0)


def _warn_read_only(what: str) -> None:
    warnings.warn(f"The given {what} is not writable, so in-place ops on this tensor will raise.", stacklevel=4)


@composite("torch")
def from_numpy(array: Any, /) -> Tensor:
    """A tensor on the memory of a numpy array."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"expected np.ndarray (got {type(array).__name__})")
    if not array.flags.writeable:
        _warn_read_only("NumPy array")
    return over_array(np.asarray(array), CPU)


@composite("torch")
def frombuffer(
    buffer: Any, *, dtype: dtypes.dtype, count: int = -1, offset: int = 0, requires_grad: bool = False
) -> Tensor:
    """A 1-d tensor on the memory of an object with the buffer protocol."""
    memory, itemsize = np.frombuffer(buffer, np.uint8), dtypes.as_dtype(dtype).itemsize
    if not memory.size or not count:
        raise ValueError(f"both buffer length ({memory.size}) and count ({count}) must not be 0")
    if not 0 <= offset < memory.size:
        raise ValueError(
            f"offset ({offset} bytes) must be non-negative and less than the buffer length ({memory.size})"
        )
    if count < 0:
        count, rest = divmod(memory.size - offset, itemsize)
        if rest:
            raise ValueError(f"buffer length after offset ({memory.size - offset}) must be a multiple of {itemsize}")
    if offset + count * itemsize > memory.size:
        raise ValueError(f"{count} elements after offset {offset} must not exceed the buffer length ({memory.size})")
    if not memory.flags.writeable:
        _warn_read_only("buffer")
    storage = UntypedStorage.over(memory[offset : offset + count * itemsize], foreign=True)
    return over_storage(storage, dtype, (count,), (1,), 0).requires_grad_(requires_grad)


def _to_dlpack(input: Tensor, **options: Any) -> Any:
    if requires_grad(input):
        raise BufferError("Can't export tensors that require gradient, use tensor.detach()")
    if input.is_meta:
        raise BufferError("Can't export meta tensors, which have no data")
    if input._kind.backend is CPU:
        return _exported(input).__dlpack__(**options)
    input._settle().note_export()  # for good: we do not hear when the consumer lets go
    return input._array.__dlpack__(**options)


def _dlpack_device(input: Tensor) -> tuple[int, int]:
    return (_DLPACK_CUDA, input.get_device()) if input.is_cuda else (_DLPACK_CPU, 0)


class _Capsule:
    """Gives a bare capsule, the older form of the protocol, the methods that numpy asks for."""

    def __init__(self, capsule: Any) -> None:
        self.capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU, 0


@composite("torch")
def from_dlpack(ext_tensor: Any, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """A tensor on the memory of another library's array."""
    if isinstance(ext_tensor, Tensor):
        shared = ext_tensor.detach()
    else:
        source = ext_tensor if hasattr(ext_tensor, "__dlpack__") else _Capsule(ext_tensor)
        device_type, index = source.__dlpack_device__()
        backend = backend_of(index if device_type == _DLPACK_CUDA else "cpu")
        shared = over_array(backend.xp.from_dlpack(source), backend)
    result = shared.to(device, copy=bool(copy))
    if copy is False and result is not shared:
        raise ValueError(f"cannot move a DLPack array from {shared.device} to {device} with copy=False")
    return result


export(_as_array, ["__array__"], ["Tensor"])
export(_wrap_array, ["__array_wrap__"], ["Tensor"])
export(_to_dlpack, ["__dlpack__"], ["Tensor"])
export(_dlpack_device, ["__dlpack_device__"], ["Tensor"])
