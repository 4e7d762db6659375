"""Keeps arrays that were computed from weights, for as long as the weights provably have not changed."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any

from flowcompat._core.backend import Array
from flowcompat._core.tensor import Tensor

LIMIT = 2 << 30  # bytes. Past it nothing more is kept: evicting would only thrash, as a model's layers come in a cycle.

_alive: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()


def kept_for(tensor: Tensor) -> dict[Hashable, Any] | None:
    """The notes on this tensor's storage, which are emptied when that changes. None if a change could go unseen."""
    storage = tensor._storage
    if storage is None:
        storage = tensor._settle()
    stamp = storage.stamp()
    if storage._derived is None or storage._derived[0] != stamp:
        storage._derived = None if stamp is None else (stamp, {})
    return storage._derived and storage._derived[1]


def has_room_for(size: int) -> bool:
    return size + sum(other.nbytes for other in list(_alive.values())) <= LIMIT


def derived(tensor: Tensor, purpose: Hashable, compute: Callable[[], Array]) -> Array:
    kept = kept_for(tensor)
    if kept is None:
        return compute()
    key = purpose, tensor._kind, tensor._offset, tensor._layout()
    array = kept.get(key)
    if array is None:
        array = compute()
        if has_room_for(array.nbytes):
            kept[key] = _alive[id(array)] = array
    return array
