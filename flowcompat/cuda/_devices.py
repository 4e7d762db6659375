"""Which GPUs there are, and which is current."""

from dataclasses import dataclass
from typing import Any

import flowcompat as flow
from flowcompat._devices.cuda import cupy, device_count

__all__ = ["cupy", "device_count"]

Device = flow.device | str | int | None


def is_available() -> bool:
    """Whether there is a GPU that we can use."""
    return device_count() > 0


is_initialized = is_available  # looking for a GPU is all the setting up that there is


def init() -> None:
    """Raise, with the reason, unless there is a GPU."""
    cupy()


def current_device() -> int:
    """The index of the GPU that "cuda" means in this thread."""
    return cupy().cuda.runtime.getDevice()


def index_of(device: Device) -> int:
    """The index of the GPU that an argument names; the current one where it names none."""
    if isinstance(device, str | flow.device):
        place = flow.device(device)
        if place.type != "cuda":
            raise ValueError(f"Expected a cuda device, but got: {place}")
        device = place.index
    current = current_device()
    if device is not None and not 0 <= device < device_count():
        raise RuntimeError(f"CUDA error: invalid device ordinal {device}; there are {device_count()} GPUs")
    return current if device is None else device


def selected(device: Device) -> Any:
    """CuPy's handle on a GPU, which makes it current for a block."""
    return cupy().cuda.Device(index_of(device))


def set_device(device: Device) -> None:
    """Make a GPU current in this thread. A negative index changes nothing."""
    if not (isinstance(device, int) and device < 0):
        selected(device).use()


class device:
    """Makes a GPU current for a block. A negative index changes nothing."""

    def __init__(self, device: Device) -> None:
        self.idx = device if isinstance(device, int) and device < 0 else index_of(device)
        self._outer: list[int] = []

    def __enter__(self) -> None:
        self._outer.append(current_device() if self.idx >= 0 else -1)
        set_device(self.idx)

    def __exit__(self, *exception: object) -> None:
        set_device(self._outer.pop())


def device_of(obj: flow.Tensor) -> device:
    """Makes a tensor's GPU, if it is on one, current for a block."""
    return device(obj.device if obj.is_cuda else -1)


def synchronize(device: Device = None) -> None:
    """Wait for all the work on a GPU."""
    selected(device).synchronize()


@dataclass(frozen=True)
class DeviceProperties:
    """What a GPU is."""

    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int


def get_device_properties(device: Device = None) -> DeviceProperties:
    """The name, compute capability and size of a GPU."""
    found = cupy().cuda.runtime.getDeviceProperties(index_of(device))
    sizes = found["totalGlobalMem"], found["multiProcessorCount"]
    return DeviceProperties(found["name"].decode(), found["major"], found["minor"], *sizes)


def get_device_name(device: Device = None) -> str:
    """The name of a GPU."""
    return get_device_properties(device).name


def get_device_capability(device: Device = None) -> tuple[int, int]:
    """The compute capability of a GPU."""
    properties = get_device_properties(device)
    return properties.major, properties.minor


def is_tf32_supported() -> bool:
    """Whether the current GPU is of the Ampere generation or later."""
    return is_available() and get_device_capability() >= (8, 0)


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """Whether the current GPU computes in bfloat16, which came in hardware together with TF32."""
    return is_available() if including_emulation else is_tf32_supported()
