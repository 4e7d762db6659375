"""Teach multiprocessing's pickler to pass CPU tensors by sharing their memory."""

from __future__ import annotations

import pickle
from multiprocessing import reduction
from multiprocessing.reduction import ForkingPickler
from typing import Any

from flowcompat._core.storage import UntypedStorage
from flowcompat._core.tensor import Tensor
from flowcompat.multiprocessing import segment, sharing


def rebuild_storage(ticket: Any) -> UntypedStorage:
    """Fetch the descriptor from the sender, which must still be running."""
    return sharing.adopt(segment.Segment(ticket.detach()))


def reduce_storage(storage: UntypedStorage) -> Any:
    """Share a CPU storage and send its descriptor; any other storage is copied."""
    if storage.device.type != "cpu" or not storage.nbytes() or not segment.SUPPORTED:
        return storage.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    sharing.share(storage)
    return rebuild_storage, (reduction.DupFd(storage.shared.descriptor),)


def reduce_tensor(tensor: Tensor) -> Any:
    """A tensor's usual pickle, unless it would silently lose its history."""
    if not tensor.is_leaf:
        raise RuntimeError(
            "Cowardly refusing to serialize non-leaf tensor which requires_grad: "
            "gradients cannot flow between processes, so call detach() before sending it."
        )
    return tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)


def init_reductions() -> None:
    """Register the reducers with every multiprocessing queue, pipe and process."""
    ForkingPickler.register(UntypedStorage, reduce_storage)
    ForkingPickler.register(Tensor, reduce_tensor)
