"""flowcompat has no xpu device. The calls that programs make whether or not there is one succeed."""

from flowcompat._compat import inert
from flowcompat._compat.modules import module_getattr

is_available = is_initialized = is_bf16_supported = is_current_stream_capturing = inert.never
empty_cache = manual_seed = manual_seed_all = seed = inert.nothing


def device_count() -> int:
    """Zero."""
    return 0


__getattr__ = module_getattr(__name__)
