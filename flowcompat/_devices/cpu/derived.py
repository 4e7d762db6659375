"""Keeps arrays that were computed from weights, for as long as the weights provably have not changed."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable

from flowcompat._core.backend import Array
from flowcompat._core.storage import UntypedStorage
from flowcompat._core.tensor import Tensor

LIMIT = 2 << 30  # bytes. Past it nothing more is kept: evicting would only thrash, as a model's layers come in a cycle.

_kept: weakref.WeakKeyDictionary[UntypedStorage, tuple[int, dict[Hashable, Array]]] = weakref.WeakKeyDictionary()
_alive: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()


def derived(tensor: Tensor, purpose: Hashable, compute: Callable[[], Array]) -> Array:
    storage = tensor._settle()
    stamp = storage.stamp()
    if stamp is None:
        _kept.pop(storage, None)
        return compute()
    if _kept.get(storage, (None,))[0] != stamp:
        _kept[storage] = stamp, {}
    arrays, key = _kept[storage][1], (purpose, tensor._kind, tensor._offset, tensor._layout())
    array = arrays.get(key)
    if array is None:
        array = compute()
        if array.nbytes + sum(other.nbytes for other in list(_alive.values())) <= LIMIT:
            arrays[key] = _alive[id(array)] = array
    return array
