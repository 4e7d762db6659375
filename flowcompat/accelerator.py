"""The GPU under names that do not say which kind it is. For us it is always CUDA."""

import flowcompat as flow
from flowcompat import cuda
from flowcompat._compat.modules import module_getattr

is_available, device_count, synchronize = cuda.is_available, cuda.device_count, cuda.synchronize
current_device_index, set_device_index = cuda.current_device, cuda.set_device
current_stream, set_stream = cuda.current_stream, cuda.set_stream
empty_cache, get_memory_info, memory_stats = cuda.empty_cache, cuda.mem_get_info, cuda.memory_stats
memory_allocated, max_memory_allocated = cuda.memory_allocated, cuda.max_memory_allocated
memory_reserved, max_memory_reserved = cuda.memory_reserved, cuda.max_memory_reserved
reset_peak_memory_stats = cuda.reset_peak_memory_stats
random = cuda.random


def current_accelerator(check_available: bool = False) -> flow.device | None:
    """The type of the GPU, or None without one. No build of ours names a GPU that is not there, so we always check."""
    return flow.device("cuda") if is_available() else None


def device_index(device: int | None, /) -> cuda.device:
    """Makes a GPU current for a block. None changes nothing."""
    return cuda.device(-1 if device is None else device)


__getattr__ = module_getattr(__name__)
