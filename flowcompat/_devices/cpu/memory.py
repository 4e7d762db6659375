"""Reuses large buffers. Fresh memory from the system costs a page fault for every 4 KiB that is first touched."""

from __future__ import annotations

import collections
import math
import weakref
from typing import Any

import numpy as np

from flowcompat._core.backend import Array, Shape, host_address

_POOLED_FROM = 1 << 16  # bytes; malloc reuses smaller blocks well enough
_ALIGNMENT = 64
_SPARE = 1 << 27  # bytes of idle buffers that are always tolerated


class Buffers:
    """Every step is one atomic list or dict operation, since buffers come back from any thread at any moment."""

    def __init__(self) -> None:
        self._idle: dict[int, list[Array]] = collections.defaultdict(list)  # by size; the latest is warmest
        self._lent: dict[int, tuple[weakref.ref[Any], Array]] = {}
        self._returned: collections.deque[weakref.ref[Any]] = collections.deque()
        self._peak = 0

    def empty(self, shape: Shape, array_type: Any) -> Array:
        array_type = np.dtype(array_type)
        size = math.prod(shape) * array_type.itemsize
        if size < _POOLED_FROM:
            return np.empty(shape, array_type)
        block = self._take(size)
        # Every view keeps the first array of its chain alive, and the memoryview makes this one the first.
        lease = np.frombuffer(block.data, np.uint8)
        # A built-in as the callback: Python code there would swallow a Ctrl-C that came at that moment.
        reference = weakref.ref(lease, self._returned.append)
        self._lent[id(reference)] = reference, block
        return np.ndarray(shape, array_type, lease)

    def _take(self, size: int) -> Array:
        step = 1 << (size.bit_length() - 5)  # sixteen sizes to each doubling
        size = -(-size // step) * step
        self._take_back()
        try:
            return self._idle[size].pop()
        except IndexError:
            self._make_room(size)
        raw = np.empty(size + _ALIGNMENT, np.uint8)
        start = -host_address(raw) % _ALIGNMENT
        return raw[start : start + size]

    def _take_back(self) -> None:
        try:
            while self._returned:
                block = self._lent.pop(id(self._returned.popleft()))[1]
                self._idle[block.size].append(block)
        except IndexError:  # another thread took the last one
            pass

    def _make_room(self, size: int) -> None:
        """Before growing, drop idle buffers until all that we hold is little more than the most ever in use."""
        in_use = size + sum(block.size for _, block in list(self._lent.values()))
        self._peak = max(self._peak, in_use)
        excess = in_use + sum(each * len(blocks) for each, blocks in list(self._idle.items())) - self._peak - _SPARE
        for each, blocks in sorted(self._idle.items()):
            count = min(len(blocks), max(0, -(-excess // each)))
            del blocks[:count]
            excess -= count * each


buffers = Buffers()
