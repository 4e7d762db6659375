"""oneDNN's switches. flowcompat does not call oneDNN."""

from contextlib import AbstractContextManager

from flowcompat._compat import inert
from flowcompat._compat.settings import overridden

enabled = True
deterministic = allow_tf32 = False

is_available = inert.never


def flags(enabled: bool = False, deterministic: bool = False, allow_tf32: bool = True) -> AbstractContextManager[None]:
    """Set all the switches for a block."""
    return overridden(__name__, **locals())
