"""What runs inside a loader's worker process."""

from __future__ import annotations

import contextlib
import enum
import os
import pickle
import queue
import random
import signal
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

import flowcompat as flow
from flowcompat.multiprocessing.parcel import Parcel
from flowcompat.utils.data._utils.fetch import Fetcher

GRACE_SECONDS = 1.0  # for a worker that is no longer wanted to finish its batch and clean up


@dataclass(frozen=True)
class WorkerInfo:
    """Which worker this process is, with its seed and its copy of the dataset."""

    id: int
    num_workers: int
    seed: int
    dataset: Any


_worker_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """This process's `WorkerInfo`, or None outside a loader's worker."""
    return _worker_info


class Signal(enum.Enum):
    """Messages other than keys and batches."""

    NEW_PASS = enum.auto()
    EXHAUSTED = enum.auto()
    STOP = enum.auto()


class _Verbatim(str):
    """KeyError prints its message's repr, which would put a whole traceback on one line."""

    def __repr__(self) -> str:
        return str(self)


@dataclass
class Failure:
    """An exception in a worker, in a form that always reaches the parent."""

    kind: type[Exception]
    message: str

    @classmethod
    def of(cls, error: Exception, worker: int) -> Failure:
        """Describe `error`, which is being handled."""
        kind = type(error)
        message = f"Caught {kind.__name__} in DataLoader worker process {worker}.\nOriginal {traceback.format_exc()}"
        # A class defined in a function cannot be pickled, and StopIteration would end the pass without a word.
        can_travel = "<locals>" not in kind.__qualname__ and kind is not StopIteration
        return cls(kind if can_travel else RuntimeError, message)

    def exception(self) -> Exception:
        """An exception of the original type, if a message is all that it needs."""
        try:
            return self.kind(_Verbatim(self.message))
        except Exception:
            return RuntimeError(self.message)


def _seed(base_seed: int, worker: int) -> None:
    random.seed(base_seed + worker)
    flow.manual_seed(base_seed + worker)
    high, low = divmod(base_seed, 2**32)
    np.random.seed(np.random.SeedSequence([worker, low, high, 0]).generate_state(4))


def _listen(connection: Connection, requests: queue.SimpleQueue[Any], stopped: threading.Event) -> None:
    """Keep the pipe drained, so that the parent never blocks on it, and end the process when it closes."""
    try:
        with contextlib.suppress(EOFError, OSError):
            while True:
                requests.put(connection.recv_bytes())
    finally:
        stopped.set()
        requests.put(Signal.STOP)
        time.sleep(GRACE_SECONDS)
        os._exit(0)  # the dataset is stuck, and the parent may be gone


def _answer(fetcher: Fetcher, key: Any) -> Any:
    try:
        return fetcher.fetch(key)
    except StopIteration:
        if not fetcher.streams:
            raise
        return Signal.EXHAUSTED


def serve(
    inbox: Connection,
    outbox: Connection,
    fetcher: Fetcher,
    worker: int,
    count: int,
    base_seed: int,
    init: Callable[[int], Any] | None,
) -> None:
    """Answer each key that arrives with a batch, a `Failure` or `Signal.EXHAUSTED`, in order."""
    global _worker_info
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to report
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    stopped = threading.Event()
    threading.Thread(target=_listen, args=(inbox, requests, stopped), daemon=True).start()
    flow.set_num_threads(1)
    _seed(base_seed, worker)
    _worker_info = WorkerInfo(worker, count, base_seed + worker, fetcher.dataset)

    rewind = True
    while (request := requests.get()) is not Signal.STOP and not stopped.is_set():
        try:
            key = pickle.loads(request)
            if key is Signal.NEW_PASS:
                rewind = True
                continue
            if init is not None:
                init(worker)
                init = None
            if rewind:
                fetcher.start_pass()
                rewind = False
            reply = Parcel.pack(_answer(fetcher, key))
        except Exception as error:
            reply = Parcel.pack(Failure.of(error, worker))
        with contextlib.suppress(ConnectionError):  # the parent has hung up, and STOP is on its way
            reply.send(outbox)
