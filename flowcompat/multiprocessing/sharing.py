"""Storages in shared memory."""

from __future__ import annotations

import weakref

from flowcompat._core.storage import UntypedStorage
from flowcompat.multiprocessing.segment import Segment

# So that a segment which arrives twice, or comes back, is one storage.
_storages: weakref.WeakValueDictionary[tuple[int, int], UntypedStorage] = weakref.WeakValueDictionary()


def share(storage: UntypedStorage) -> None:
    """Move a CPU storage, with every tensor on it, to memory that other processes can map."""
    if storage.device.type != "cpu" or isinstance(storage.shared, Segment):
        return
    segment = Segment.holding(storage.host_bytes())
    storage.move_to(segment.map())
    storage.shared = segment
    _storages[segment.identity()] = storage


def adopt(segment: Segment) -> UntypedStorage:
    """This process's storage over a segment that another has shared."""
    storage = _storages.get(segment.identity())
    if storage is None:
        storage = UntypedStorage.over(segment.map(), foreign=True)
        storage.shared = segment
        _storages[segment.identity()] = storage
    return storage


def take(segment: Segment) -> UntypedStorage:
    """A storage over a segment that its sender has given up, which keeps no descriptor open."""
    storage = UntypedStorage.over(segment.map(), foreign=True)
    storage.shared = True
    return storage
