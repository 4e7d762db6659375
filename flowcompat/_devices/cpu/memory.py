"""Cuts large arrays out of segments that are kept. Fresh memory costs a page fault for every page first touched.

Segments are large enough for numpy to ask for huge pages, which also spares most misses in the address cache.
"""

from __future__ import annotations

import bisect
import math
import threading
import time
import weakref
from typing import Any

import numpy as np

from flowcompat._core.backend import Array, Shape, host_address

_POOLED_FROM = 1 << 16  # bytes; malloc reuses smaller blocks well enough
_SEGMENT = 1 << 27  # at least; only the pages that are touched count as memory in use
_GRAIN = 1 << 12
_IDLE_SECONDS = 10.0  # after which an unused segment goes back to the system


class _Segment:
    def __init__(self, size: int) -> None:
        self.memory, self.size = np.empty(size + _GRAIN, np.uint8), size
        address = host_address(self.memory)
        self.start = address + -address % _GRAIN
        self.bytes = self.memory.data[self.start - address :]
        self.idle_since: float | None = None


class Buffers:
    """Best fit, joining neighbours that are free. Each step takes before it gives, so Ctrl-C can only lose a block."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._segments: list[_Segment] = []
        self._by_size: list[tuple[int, int]] = []  # free blocks, as (size, address)
        self._starting: dict[int, tuple[int, _Segment]] = {}  # the same, by address
        self._ending: dict[int, int] = {}  # and their addresses, by their ends
        self._lent: dict[int, tuple[weakref.ref[Any], int, int, _Segment]] = {}
        self._returned: list[weakref.ref[Any]] = []

    def empty(self, shape: Shape, array_type: Any) -> Array:
        size = math.prod(shape) * array_type.itemsize
        # The lock is only ever tried, since a `__del__` may make a tensor in the middle of this.
        if size < _POOLED_FROM or self._lock.locked():
            return np.empty(shape, array_type)
        size += -size % _GRAIN
        with self._lock:
            address, segment = self._just_returned(size) or self._take(size)
            # Every view keeps the first array of its chain alive, and the memoryview makes this one the first.
            lease = np.frombuffer(segment.bytes, np.uint8, size, address - segment.start)
            # A built-in as the callback: Python code there would swallow a Ctrl-C that came at that moment.
            reference = weakref.ref(lease, self._returned.append)
            self._lent[id(reference)] = reference, address, size, segment
        return np.ndarray(shape, array_type, lease)

    def _just_returned(self, size: int) -> tuple[int, _Segment] | None:
        """The latest block of this very size to come back, which is still in the cache. The others are freed."""
        found = None
        while self._returned:
            _, address, own, segment = self._lent.pop(id(self._returned.pop()))
            if own == size and found is None:
                found = address, segment
            else:
                self._free(address, own, segment)
        return found

    def _take(self, size: int) -> tuple[int, _Segment]:
        place = bisect.bisect_left(self._by_size, (size, 0))
        if place < len(self._by_size):
            address = self._by_size[place][1]
            room, segment = self._unlist(address)
        else:
            self._drop_idle(0)
            segment = _Segment(max(size, _SEGMENT))
            self._segments.append(segment)
            address, room = segment.start, segment.size
        segment.idle_since = None
        if room > size:
            self._list(address + size, room - size, segment)
        return address, segment

    def _free(self, address: int, size: int, segment: _Segment) -> None:
        if address + size in self._starting:
            size += self._unlist(address + size)[0]
        if address in self._ending:
            address = self._ending[address]
            size += self._unlist(address)[0]
        self._list(address, size, segment)
        if size == segment.size:
            segment.idle_since = time.monotonic()
            self._drop_idle(_IDLE_SECONDS)

    def _list(self, address: int, size: int, segment: _Segment) -> None:
        self._starting[address] = size, segment
        self._ending[address + size] = address
        bisect.insort(self._by_size, (size, address))

    def _unlist(self, address: int) -> tuple[int, _Segment]:
        size = self._starting[address][0]
        place = bisect.bisect_left(self._by_size, (size, address))
        if self._by_size[place : place + 1] == [(size, address)]:
            del self._by_size[place]
        self._ending.pop(address + size, None)
        return self._starting.pop(address)

    def _drop_idle(self, seconds: float) -> None:
        now = time.monotonic()
        for segment in [each for each in self._segments if each.idle_since and now - each.idle_since >= seconds]:
            self._segments.remove(segment)
            self._unlist(segment.start)


buffers = Buffers()
