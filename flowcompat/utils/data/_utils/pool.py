"""The parent's side of a loader's worker processes."""

from __future__ import annotations

import collections
import contextlib
import math
import pickle
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing import resource_tracker, util
from multiprocessing.connection import Connection, wait
from typing import Any

from flowcompat.multiprocessing.parcel import Parcel
from flowcompat.utils.data._utils.fetch import Fetcher
from flowcompat.utils.data._utils.worker import GRACE_SECONDS, Signal, serve

_POLL_SECONDS = 1.0  # a dead worker's pipe stays open while a process that it forked lives


@dataclass(eq=False)
class Worker:
    """One process, and the replies that are due from it."""

    process: Any
    outbox: Connection
    inbox: Connection
    replies: collections.deque[Parcel] = field(default_factory=collections.deque)
    owed: int = 0  # requests whose replies have yet to arrive
    stale: int = 0  # how many of those belong to an abandoned pass

    def death(self) -> RuntimeError:
        """The error that reports this worker's end."""
        self.process.join(GRACE_SECONDS)
        code = self.process.exitcode
        how = f"is killed by signal: {signal.strsignal(-code)}" if code and code < 0 else f"has exit code {code}"
        return RuntimeError(f"DataLoader worker (pid(s) {self.process.pid}) exited unexpectedly: it {how}.")


def _stop(workers: list[Worker]) -> None:
    for worker in workers:
        worker.outbox.close()
        worker.inbox.close()
        worker.replies.clear()
    deadline = time.monotonic() + GRACE_SECONDS
    for worker in workers:
        worker.process.join(max(0, deadline - time.monotonic()))
        worker.process.kill()
        worker.process.join()
    workers.clear()


@contextlib.contextmanager
def _interrupts_held(start_method: str) -> Iterator[None]:
    """Children inherit the mask, so that Ctrl-C cannot reach one before it has chosen to ignore it."""
    if not hasattr(signal, "pthread_sigmask") or start_method == "forkserver":
        yield
        return
    if start_method == "spawn":
        resource_tracker.ensure_running()  # starting it clears the mask
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


class Pool:
    """Worker processes, which end when the pool is closed or dropped, or when this process ends."""

    def __init__(
        self, context: Any, fetcher: Fetcher, count: int, base_seed: int, init: Callable[[int], Any] | None
    ) -> None:
        self.workers: list[Worker] = []
        self.close = util.Finalize(self, _stop, (self.workers,), exitpriority=10)
        with self._closing_on_error(), _interrupts_held(context.get_start_method()):
            for index in range(count):
                their_inbox, outbox = context.Pipe(duplex=False)
                inbox, their_outbox = context.Pipe()  # a socket, which can carry file descriptors
                for end in (outbox, inbox):
                    util.register_after_fork(end, type(end).close)  # or a sibling would keep it open
                arguments = (their_inbox, their_outbox, fetcher, index, count, base_seed, init)
                process = context.Process(target=serve, args=arguments, daemon=True)
                with their_inbox, their_outbox:
                    process.start()
                self.workers.append(Worker(process, outbox, inbox))

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """After half a message, or without one of the workers, the pool cannot go on."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _send(self, worker: Worker, message: Any) -> None:
        payload = pickle.dumps(message)
        with self._closing_on_error(), contextlib.suppress(ConnectionError):  # `collect` reports a dead worker
            worker.outbox.send_bytes(payload)

    def start_pass(self) -> None:
        """Rewind the workers, and forget whatever an unfinished pass asked of them."""
        for worker in self.workers:
            worker.replies.clear()
            worker.stale = worker.owed
            self._send(worker, Signal.NEW_PASS)

    def request(self, worker: Worker, key: Any) -> None:
        """Ask `worker` for a batch."""
        self._send(worker, key)
        worker.owed += 1

    def collect(self, candidates: list[Worker], timeout: float) -> Worker:
        """Wait until one of `candidates` holds a reply, and return it; a `timeout` of 0 is no limit."""
        deadline = time.monotonic() + (timeout or math.inf)
        while not (answered := [worker for worker in candidates if worker.replies]):
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                raise RuntimeError(f"DataLoader timed out after {timeout} seconds")
            with self._closing_on_error():
                self._receive(min(remaining, _POLL_SECONDS))
        return answered[0]

    def _receive(self, seconds: float) -> None:
        ready = wait([worker.inbox for worker in self.workers], seconds)
        for worker in self.workers:
            if worker.inbox not in ready:
                if not worker.process.is_alive():
                    raise worker.death()
                continue
            try:
                reply = Parcel.receive(worker.inbox)
            except EOFError:
                raise worker.death() from None
            worker.owed -= 1
            if worker.stale:
                worker.stale -= 1
            else:
                worker.replies.append(reply)
