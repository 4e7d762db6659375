"""Streams and events. All of a GPU's work goes into one queue, which is an order that any use of streams allows."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

import flowcompat as flow
from flowcompat._compat import inert
from flowcompat.cuda._devices import Device, cupy, index_of, selected, set_device
from flowcompat.cuda._devices import device as on_device

is_current_stream_capturing = inert.never


class Event:
    """A point in a GPU's work."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self._options = {"disable_timing": not enable_timing, "block": blocking}
        self._event: Any = None

    wait = inert.nothing

    def record(self, stream: Stream | None = None) -> None:
        """Mark the end of the work queued so far."""
        with selected(stream.device if stream else None):
            self._event = cupy().cuda.Event(**self._options)
            self._event.record()

    def query(self) -> bool:
        """Whether the GPU has got there."""
        return self._event is None or self._event.done

    def synchronize(self) -> None:
        """Wait until the GPU has got there."""
        if self._event is not None:
            self._event.synchronize()

    def elapsed_time(self, end_event: Event) -> float:
        """The milliseconds from this event to a later one."""
        if self._event is None or end_event._event is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return cupy().cuda.get_elapsed_time(self._event, end_event._event)


class Stream:
    """A name for a GPU's queue."""

    def __init__(self, device: Device = None, priority: int = 0) -> None:
        self.device, self.priority = flow.device("cuda", index_of(device)), priority

    wait_event = wait_stream = inert.nothing

    @property
    def cuda_stream(self) -> int:
        with selected(self.device):
            return cupy().cuda.get_current_stream().ptr

    def synchronize(self) -> None:
        """Wait for the work queued so far."""
        selected(self.device).synchronize()

    def query(self) -> bool:
        """Whether the work queued so far has finished."""
        with selected(self.device):
            return cupy().cuda.get_current_stream().done

    def record_event(self, event: Event | None = None) -> Event:
        """Mark the end of the work queued so far."""
        event = event or Event()
        event.record(self)
        return event


class _Chosen(threading.local):
    def __init__(self) -> None:
        self.streams: dict[int, Stream] = {}


_chosen = _Chosen()
_defaults: dict[int, Stream] = {}


def default_stream(device: Device = None) -> Stream:
    """The stream that a GPU starts with."""
    return _defaults.setdefault(index_of(device), Stream(device))


def current_stream(device: Device = None) -> Stream:
    """The stream that this thread last chose for a GPU."""
    return _chosen.streams.get(index_of(device)) or default_stream(device)


def set_stream(stream: Stream | None) -> None:
    """Make a stream and its GPU current."""
    if stream is not None:
        set_device(stream.device)
        _chosen.streams[index_of(stream.device)] = stream


class StreamContext:
    """Makes a stream and its GPU current for a block. None changes nothing."""

    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        if self.stream is not None:
            self._undo.enter_context(on_device(self.stream.device))
            self._undo.callback(set_stream, current_stream())
            set_stream(self.stream)

    def __exit__(self, *exception: object) -> None:
        self._undo.close()


stream = StreamContext
