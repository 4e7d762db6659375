"""The threads that share a kernel's tasks.

They meet on a board in native memory, and never take the GIL while there is work. Each has its own run of tasks,
so that neighbouring data stays on one core, and takes from the others' runs when it is done. The calling thread works
too, so a launch completes even if no worker turns up.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from flowcompat._codegen.ir import I8, I64, Code, Pointer, Routine, Value
from flowcompat._codegen.target import host
from flowcompat._core.backend import host_address

# Words of the board. Those that different threads write lie on different cache lines.
_KERNEL, _OPERANDS, _SIZES, _SCRATCH, _SCRATCH_BYTES, _THREADS = range(6)
_ROUND, _STOP, _UNFINISHED, _RUNS, _LINE = 16, 17, 32, 48, 16
# A launch is one block of words: board, scratch, its bytes for each thread, tasks, kernel, sizes, then the operands.
REQUEST_WORDS = 6
_SPINS = 50_000  # about a millisecond: longer than the Python between two ops, shorter than anyone would notice


def _load(word: Pointer) -> Value:
    return word.code.assign(f"load atomic i64, {word} acquire, align 8", I64)


def _store(word: Pointer, value: Value) -> None:
    word.code.emit(f"store atomic {value}, {word} release, align 8")


def _relax(code: Code) -> None:
    if host().is_x86:
        code.intrinsic("x86.sse2.pause", "void", 0)
    elif host().triple.startswith(("aarch64", "arm64")):
        code.intrinsic("aarch64.isb", "void", 0, "i32 15")


def _drain(board: Pointer, thread: Any) -> None:
    """Do tasks until none is left. A run is one word: its next task in the low half, and its end in the high."""
    code, threads = board.code, board[_THREADS]
    with code.loop(threads) as turn:
        run = board + (_RUNS + (turn + thread) % threads * _LINE)
        seen = code.variable(_load(run))
        with code.repeat_while(lambda: (seen.get() & 0xFFFFFFFF) < (seen.get() >> 32)):
            expected = seen.get()
            swap = code.assign(f"cmpxchg {run}, {expected}, {expected + 1} acq_rel acquire", "{i64, i1}")
            with code.when(code.assign(f"extractvalue {swap}, 1", "i1")):
                # Read only now: a claim is what proves that the board describes this task's launch.
                kernel, operands, sizes = (code.pointer_at(board[word]) for word in (_KERNEL, _OPERANDS, _SIZES))
                scratch = code.pointer_at(board[_SCRATCH] + board[_SCRATCH_BYTES] * thread)
                code.call(kernel, operands, sizes, expected & 0xFFFFFFFF, scratch)
                code.assign(f"atomicrmw sub {board + _UNFINISHED}, i64 1 acq_rel", I64)
            seen.set(_load(run))


def _launch() -> Routine:
    code = Code("launch")
    request = code.pointer_parameter(I64)
    board, tasks = code.pointer_at(request[0], I64), request[3]
    words = [request[4], (request + REQUEST_WORDS).address(), request[5], request[1], request[2]]
    with code.when(board.address().equals(0)):  # alone
        kernel, operands, sizes, scratch = (code.pointer_at(word, I8) for word in words[:4])
        with code.loop(tasks) as task:
            code.call(kernel, operands, sizes, task, scratch)
    with code.when(board.address().differs(0)):
        for place, word in enumerate(words):
            board[place] = word
        _store(board + _UNFINISHED, tasks)
        threads = board[_THREADS]
        with code.loop(threads) as thread:
            first, end = (thread * tasks).divided_up(threads), ((thread + 1) * tasks).divided_up(threads)
            _store(board + (_RUNS + thread * _LINE), first | (end << 32))
        _store(board + _ROUND, board[_ROUND] + 1)
        _drain(board, 0)
        with code.repeat_while(lambda: _load(board + _UNFINISHED).differs(0)):
            _relax(code)
    return code.finish()


def _serve() -> Routine:
    """Returns after spinning for a while with nothing to do."""
    code = Code("serve")
    board, (thread,) = code.pointer_parameter(I64), code.integer_parameters(1)
    seen, idle = code.variable(-1), code.variable(0)
    with code.repeat_while(lambda: (idle.get() < _SPINS) & _load(board + _STOP).equals(0)):
        now = _load(board + _ROUND)
        with code.when(now.differs(seen.get())):
            seen.set(now)
            _drain(board, thread)
            idle.set(0)
        idle.add(1)
        _relax(code)
    return code.finish()


def native_address(routine: Routine) -> int:
    from flowcompat._codegen.compiler import address_of  # loads LLVM

    return address_of(routine)


@functools.cache
def _entry_points() -> tuple[Callable[..., None], Callable[..., None]]:
    launch = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(native_address(_launch()))
    return launch, ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(native_address(_serve()))


_current_core = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else lambda: -1


class _Crew:
    """A board and the workers that watch it."""

    def __init__(self, threads: int) -> None:
        self.size = threads
        self.words = np.zeros(_RUNS + (threads + 1) * _LINE, np.int64)
        self.board = self.words[-host_address(self.words) % 128 // 8 :]
        self.address = host_address(self.board)
        self.board[_THREADS] = threads
        self.sleepers: list[threading.Lock] = []
        self.avoided = -1
        self.workers: list[threading.Thread] = []
        with contextlib.suppress(RuntimeError):  # no more threads are to be had, as when Python is shutting down
            for number in range(1, threads):
                worker = threading.Thread(target=self._work, args=(number,), name=f"flowcompat-{number}", daemon=True)
                worker.start()
                self.workers.append(worker)
        self.keep_off_this_core()

    def _work(self, number: int) -> None:
        serve, bell = _entry_points()[1], threading.Lock()
        bell.acquire()
        while not self.board[_STOP]:
            serve(self.address, number)
            self.sleepers.append(bell)
            if not self.board[_STOP]:
                bell.acquire()

    def keep_off_this_core(self) -> None:
        """Linux likes to wake a thread on its waker's core, where the two can take turns for a long time."""
        core = _current_core()
        if core != self.avoided:
            self.avoided = core
            with contextlib.suppress(OSError):
                for worker in self.workers:
                    os.sched_setaffinity(worker.native_id or 0, os.sched_getaffinity(0) - {core})

    def wake(self) -> None:
        self.keep_off_this_core()
        while self.sleepers:
            self.sleepers.pop().release()

    def dismiss(self) -> None:
        self.board[_STOP] = 1
        self.wake()
        for worker in self.workers:
            worker.join(1)


def _default_threads() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked):
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Scratch(threading.local):
    """Working memory for the launches of one calling thread: its size, its address and its array."""

    held: tuple[int, int, Any] = (0, 0, None)

    def reserve(self, size: int) -> tuple[int, int, Any]:
        memory = np.empty(max(size + 64, 1 << 23), np.uint8)  # large enough for huge pages
        self.held = memory.size - 64, -(-host_address(memory) // 64) * 64, memory
        return self.held


class Pool:
    def __init__(self) -> None:
        self.threads = _default_threads()
        self._crew: _Crew | None = None
        self._busy = threading.Lock()
        self._scratch = _Scratch()

    def run(self, pack: Callable[..., bytes], scratch_bytes: int, tasks: int, *words: Any) -> None:
        """Call `kernel(operands, sizes, task, scratch)` for each task. `words` are the rest of the request."""
        # In a local, since shutdown frees thread-local data even under a daemon thread that is in a kernel.
        threads, scratch = self.threads, self._scratch.held
        if scratch_bytes * threads > scratch[0]:
            scratch = self._scratch.reserve(scratch_bytes * threads)
        # While another thread of the program has the workers, this one does its own tasks.
        if tasks == 1 or threads == 1 or self._busy.locked():
            _entry_points()[0](pack(0, scratch[1], 0, tasks, *words))
            return
        with self._busy:
            crew = self._crew
            if crew is None or crew.size != threads:
                self._dismiss()
                crew = self._crew = _Crew(threads)
            if crew.sleepers:
                crew.wake()
            _entry_points()[0](pack(crew.address, scratch[1], scratch_bytes, tasks, *words))

    def _dismiss(self) -> None:
        crew, self._crew = self._crew, None
        if crew is not None:
            crew.dismiss()

    def before_fork(self) -> None:
        """Threads do not survive a fork, so end ours first. Parent and child each start new ones when they need to."""
        self._busy.acquire()
        self._dismiss()

    def after_fork(self) -> None:
        self._busy.release()


pool = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=pool.before_fork, after_in_parent=pool.after_fork, after_in_child=pool.after_fork)
