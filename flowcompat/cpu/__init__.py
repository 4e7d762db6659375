"""The CPU under the interface of an accelerator. Its work is finished when a call returns, so nothing waits."""

from flowcompat._compat import inert
from flowcompat._compat.modules import module_getattr

set_device = synchronize = inert.nothing
stream = StreamContext = inert.Scope


class Event:
    """A point in the CPU's work, always already reached."""

    record = synchronize = wait = inert.nothing

    def query(self) -> bool:
        """True."""
        return True


class Stream:
    """The CPU's one queue of work, always empty."""

    def __init__(self, priority: int = -1) -> None:
        self.priority = priority

    synchronize = wait_event = wait_stream = inert.nothing

    def record_event(self) -> Event:
        """An event that has been reached."""
        return Event()


_STREAM = Stream()


def is_available() -> bool:
    """True."""
    return True


is_initialized = is_available


def device_count() -> int:
    """One, however many cores it has."""
    return 1


def current_device() -> str:
    """The name of the device."""
    return "cpu"


def current_stream(device: object = None) -> Stream:
    """The one stream."""
    return _STREAM


__getattr__ = module_getattr(__name__)
