"""Python's multiprocessing, with tensors passed in shared memory and `spawn`."""

import multiprocessing
from multiprocessing import *  # noqa: F403

from flowcompat.multiprocessing.reductions import init_reductions
from flowcompat.multiprocessing.spawn import (
    ProcessContext,
    ProcessExitedException,
    ProcessRaisedException,
    SpawnContext,
    spawn,
    start_processes,
)

__all__ = [
    "ProcessContext", "ProcessExitedException", "ProcessRaisedException", "SpawnContext", "get_all_sharing_strategies",
    "get_sharing_strategy", "set_sharing_strategy", "spawn", "start_processes",
]  # fmt: skip
__all__ += multiprocessing.__all__

_sharing_strategy = "file_descriptor"


def get_all_sharing_strategies() -> set[str]:
    """The names that `set_sharing_strategy` takes."""
    return {"file_descriptor", "file_system"}


def get_sharing_strategy() -> str:
    """The name last given to `set_sharing_strategy`."""
    return _sharing_strategy


def set_sharing_strategy(new_strategy: str) -> None:
    """Record a strategy. One transport serves both: it leaks no files, and a loader's batches hold no descriptors."""
    global _sharing_strategy
    if new_strategy not in get_all_sharing_strategies():
        raise AssertionError(f"invalid sharing strategy {new_strategy!r}: use one of {get_all_sharing_strategies()}")
    _sharing_strategy = new_strategy


init_reductions()
