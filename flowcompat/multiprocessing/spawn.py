"""Run a function in several processes, and report the first one that fails."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

_SECONDS_BEFORE_KILL = 30.0


class ProcessException(Exception):
    """A process that `spawn` started has failed."""

    def __init__(self, msg: str, error_index: int, error_pid: int) -> None:
        super().__init__(msg)
        self.msg, self.error_index, self.error_pid = msg, error_index, error_pid
        self.pid = error_pid

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.msg, self.error_index, self.error_pid), self.__dict__


class ProcessRaisedException(ProcessException):
    """The function raised; the message holds its traceback."""


class ProcessExitedException(ProcessException):
    """The process exited with a status other than 0, or was killed."""

    def __init__(
        self, msg: str, error_index: int, error_pid: int, exit_code: int = 1, signal_name: str | None = None
    ) -> None:
        super().__init__(msg, error_index, error_pid)
        self.exit_code, self.signal_name = exit_code, signal_name


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)


def _run(function: Callable[..., Any], index: int, args: tuple[Any, ...], report: Connection) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        function(index, *args)
    except KeyboardInterrupt:
        pass  # the parent reports it
    except Exception:
        report.send(traceback.format_exc())
        sys.exit(1)


def _join_all(processes: list[Any], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))


class ProcessContext:
    """The processes that one call of `spawn` started."""

    def __init__(self, processes: list[Any], reports: list[Connection]) -> None:
        self.processes = processes
        self.sentinels = {process.sentinel: index for index, process in enumerate(processes)}
        self._reports = reports

    def pids(self) -> list[int]:
        """The process ids, by index."""
        return [process.pid for process in self.processes]

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        """Wait for a process to end and return whether all have; if one failed, stop the rest and raise."""
        if not self.sentinels:
            return True
        running: dict[Any, int] = {
            self._reports[index]: index for index in self.sentinels.values() if not self._reports[index].closed
        }
        for event in wait([*running, *self.sentinels], timeout):
            index = self.sentinels.pop(event) if isinstance(event, int) else running[event]
            failure = self._failure(index, ended=isinstance(event, int))
            if failure is not None:
                self._stop(grace_period)
                raise failure
        return not self.sentinels

    def _failure(self, index: int, ended: bool) -> ProcessException | None:
        process, report = self.processes[index], self._reports[index]
        if not report.closed and report.poll():
            with report, contextlib.suppress(EOFError):
                message = f"\n\n-- Process {index} terminated with the following error:\n{report.recv()}"
                return ProcessRaisedException(message, index, process.pid)
        if ended:
            process.join()
        code = process.exitcode
        if not code:
            return None
        name = {number.value: number.name for number in signal.Signals}.get(-code)
        how = f"signal {name or -code}" if code < 0 else f"exit code {code}"
        return ProcessExitedException(f"process {index} terminated with {how}", index, process.pid, code, name)

    def _stop(self, grace_period: float | None) -> None:
        _join_all(self.processes, grace_period or 0)
        for process in self.processes:
            process.terminate()
        _join_all(self.processes, _SECONDS_BEFORE_KILL if grace_period is None else grace_period)
        for process in self.processes:
            process.kill()
            process.join()


SpawnContext = ProcessContext


def start_processes(
    fn: Callable[..., Any],
    args: tuple[Any, ...] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> ProcessContext | None:
    """Call `fn(index, *args)` in `nprocs` processes; without `join`, return their context at once."""
    context: Any = multiprocessing.get_context(start_method)
    processes, reports = [], []
    for index in range(nprocs):
        report, their_end = context.Pipe(duplex=False)
        process = context.Process(target=_run, args=(fn, index, args, their_end), daemon=daemon)
        with their_end:
            process.start()
        processes.append(process)
        reports.append(report)
    group = ProcessContext(processes, reports)
    if not join:
        return group
    try:
        while not group.join():
            pass
    except KeyboardInterrupt:
        group._stop(grace_period=1.0)
        raise
    return None


spawn = start_processes
