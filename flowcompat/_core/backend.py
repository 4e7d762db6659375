"""What the core needs from a device: memory, an array module, and a table of tuned kernels."""

from __future__ import annotations

import contextvars
import ctypes
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from flowcompat._core import dtypes
from flowcompat._core.device import device
from flowcompat._core.state import state

Array = Any  # a numpy or cupy array
Shape = tuple[int, ...]

# numpy keeps its error settings in a context variable. Kernels run in a copy of this context, so they give
# inf and NaN silently, as torch does, while the user's own settings stay as they are.
QUIET = contextvars.Context()
QUIET.run(np.seterr, all="ignore")

_read_pointer = ctypes.c_void_p.from_address
DATA_FIELD = object.__basicsize__


def host_address(array: Array) -> int:
    """`array.ctypes.data` at a fifth of its cost: numpy's C ABI puts the data pointer right after the object header."""
    if type(array) is not np.ndarray:
        return array.ctypes.data
    return _read_pointer(id(array) + DATA_FIELD).value or 0


class OutOfMemoryError(RuntimeError):
    """A GPU has no room for a tensor."""


class Kind:
    """Device, dtype and whether the layout is contiguous, interned, so that one `is` compares all three."""

    __slots__ = ("backend", "contiguous", "dense", "device", "dtype", "strided")
    dense: Kind
    strided: Kind

    def __init__(self, backend: Backend, dtype: dtypes.dtype, contiguous: bool) -> None:
        self.backend, self.device, self.dtype, self.contiguous = backend, backend.device, dtype, contiguous


class Backend:
    """One device. This class is the host's; others override what differs."""

    xp: Any = np
    address = staticmethod(host_address)

    def __init__(self, place: device) -> None:
        self.device = place
        # By op name. Each takes the op's tensors and may return None to leave a case to the reference kernel.
        self.tuned: dict[str, Callable[..., Any]] = {}
        self.kinds: dict[dtypes.dtype, Kind] = {}  # the contiguous kind of each dtype
        for dtype in dtypes.BY_NAME.values():
            dense, strided = Kind(self, dtype, True), Kind(self, dtype, False)
            dense.dense = strided.dense = self.kinds[dtype] = dense
            dense.strided = strided.strided = strided

    def empty(self, shape: Shape, array_type: Any) -> Array:
        return np.empty(shape, array_type)

    # `(shape, array type, memory, offset, strides)`: an array over a contiguous one. The last two count bytes.
    window: Any = staticmethod(np.ndarray)

    def bytes_of(self, array: Array) -> Array:
        """The memory of a contiguous array, as flat bytes."""
        return array.reshape(-1).view(np.uint8)

    def run(self, kernel: Callable[..., Any], *args: Any) -> Any:
        return QUIET.copy().run(kernel, *args)

    def upload(self, array: np.ndarray[Any, Any]) -> Array:
        """A host array as an array of this device, without a copy where none is needed."""
        return array

    def download(self, array: Array) -> np.ndarray[Any, Any]:
        return array


class MetaBackend(Backend):
    """Shapes without data: every array is one element, seen through strides of zero."""

    _element = bytes(16)
    address = staticmethod(lambda array: 0)

    def empty(self, shape: Shape, array_type: Any) -> Array:
        return np.ndarray(shape, array_type, self._element, 0, (0,) * len(shape))

    def window(self, shape: Shape, array_type: Any, memory: Array, offset: int, strides: Shape) -> Array:
        return self.empty(shape, array_type)

    def bytes_of(self, array: Array) -> Array:
        return self.empty((array.nbytes,), np.uint8)

    def run(self, kernel: Callable[..., Any], *args: Any) -> Any:
        return None

    def upload(self, array: np.ndarray[Any, Any]) -> Array:
        return self.empty(array.shape, array.dtype)

    def download(self, array: Array) -> np.ndarray[Any, Any]:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")


CPU = Backend(device("cpu"))
META = MetaBackend(device("meta"))

# By device type: a function from an index (None for the current device) to the backend. `_devices` adds cuda.
PROVIDERS: dict[str, Callable[[int | None], Backend]] = {"cpu": lambda index: CPU, "meta": lambda index: META}


def backend_of(place: Any = None) -> Backend:
    """The backend for whatever a `device=` argument may be. None means the default device."""
    if place is None:
        place = state.default_device
        if place is None:
            return CPU
    if place is CPU.device:
        return CPU
    place = device(place)
    if place.type not in PROVIDERS:
        raise RuntimeError(f"flowcompat cannot hold tensors on {place}: its devices are {', '.join(PROVIDERS)}")
    return PROVIDERS[place.type](place.index)


def scipy_for(xp: Any, name: str) -> Any:
    """`scipy.<name>`, or its CuPy counterpart, imported on first use."""
    return importlib.import_module(f"scipy.{name}" if xp is np else f"cupyx.scipy.{name}")
