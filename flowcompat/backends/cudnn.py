"""cuDNN's switches. flowcompat does not call cuDNN."""

from contextlib import AbstractContextManager
from types import SimpleNamespace

from flowcompat._compat import inert
from flowcompat._compat.settings import overridden

enabled = allow_tf32 = True
benchmark = deterministic = False
benchmark_limit = 10
fp32_precision = "none"
conv, rnn = SimpleNamespace(fp32_precision="tf32"), SimpleNamespace(fp32_precision="tf32")

is_available = is_acceptable = inert.never
version = inert.nothing


def flags(
    enabled: bool = False,
    benchmark: bool = False,
    benchmark_limit: int = 10,
    deterministic: bool = False,
    allow_tf32: bool = True,
    fp32_precision: str = "none",
) -> AbstractContextManager[None]:
    """Set all the switches for a block."""
    return overridden(__name__, **locals())
