"""GPU memory, as CuPy's pool accounts for it."""

from flowcompat.cuda._devices import Device, cupy, device_count, index_of, is_available, selected

_peaks: dict[int, int] = {}  # by GPU: the most that the pool has held before giving memory back


def memory_allocated(device: Device = None) -> int:
    """The bytes that tensors occupy."""
    if not is_available():
        return 0
    with selected(device):
        return cupy().get_default_memory_pool().used_bytes()


def memory_reserved(device: Device = None) -> int:
    """The bytes that the pool holds, in use or not."""
    if not is_available():
        return 0
    with selected(device):
        return cupy().get_default_memory_pool().total_bytes()


def max_memory_reserved(device: Device = None) -> int:
    """The most that the pool has held since the last reset."""
    return max(_peaks.get(index_of(device), 0), memory_reserved(device)) if is_available() else 0


def max_memory_allocated(device: Device = None) -> int:
    """An upper bound on what tensors have occupied since the last reset: CuPy's pool records no peak of its use."""
    return max_memory_reserved(device)


def reset_peak_memory_stats(device: Device = None) -> None:
    """Measure peaks from now on."""
    with selected(device):
        cupy().get_default_memory_pool().free_all_blocks()
    _peaks.pop(index_of(device), None)


reset_max_memory_allocated = reset_peak_memory_stats


def memory_stats(device: Device = None) -> dict[str, int]:
    """The current and peak figures, under torch's keys."""
    if not is_available():
        return {}
    return {
        "allocated_bytes.all.current": memory_allocated(device),
        "allocated_bytes.all.peak": max_memory_allocated(device),
        "reserved_bytes.all.current": memory_reserved(device),
        "reserved_bytes.all.peak": max_memory_reserved(device),
    }


def empty_cache() -> None:
    """Give back the memory that no tensor uses."""
    for index in range(device_count()):
        if memory_reserved(index):
            _peaks[index] = max_memory_reserved(index)
            with selected(index):
                cupy().get_default_memory_pool().free_all_blocks()


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """The free and the total bytes of a GPU."""
    return selected(device).mem_info


def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    """Limit the pool to a share of a GPU's memory."""
    with selected(device):
        cupy().get_default_memory_pool().set_limit(fraction=fraction)
