"""Signal processing."""

from flowcompat._core.namespace import publish
from flowcompat.signal import windows

__getattr__ = publish(globals())
