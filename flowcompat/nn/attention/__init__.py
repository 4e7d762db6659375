"""The choice between torch's attention kernels. All compute the same function, and flowcompat has one per device."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterable, Iterator

from flowcompat._compat.modules import module_getattr

__all__ = ["SDPBackend", "sdpa_kernel"]
__getattr__ = module_getattr(__name__)

WARN_FOR_UNFUSED_KERNELS = False


class SDPBackend(enum.Enum):
    """The implementations of `scaled_dot_product_attention` that programs may ask for."""

    ERROR = -1
    MATH = 0
    FLASH_ATTENTION = 1
    EFFICIENT_ATTENTION = 2
    CUDNN_ATTENTION = 3
    OVERRIDEABLE = 4


@contextlib.contextmanager
def sdpa_kernel(backends: SDPBackend | Iterable[SDPBackend], set_priority: bool = False) -> Iterator[dict[str, bool]]:
    """A block in which attention may use only `backends`. The device's own kernel serves as any of them."""
    chosen = list(backends) if isinstance(backends, Iterable) else [backends]
    if not all(isinstance(backend, SDPBackend) for backend in chosen):
        raise AssertionError(f"Backend must be an SDPBackend or a list of them, but got {backends!r}")
    yield {}
