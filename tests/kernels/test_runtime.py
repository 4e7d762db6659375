"""The thread pool, the kernel cache and the buffer pool. What concerns a whole process runs in one of its own."""

import os
import subprocess
import sys
import textwrap
import threading
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flowcompat as flow
from flowcompat._devices.cpu import memory
from tests.kernels.reference import noise

PRELUDE = """
import os, sys, threading, flowcompat as flow
def work():
    ones = flow.ones(200, 200)
    assert (ones @ ones).numpy().min() == 200
"""


def run(program, **environment):
    command = [sys.executable, "-W", "error", "-c", PRELUDE + textwrap.dedent(program)]
    environment = {**os.environ, "OMP_NUM_THREADS": "3", "FLOWCOMPAT_KERNELS": "auto", **environment}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    return done.returncode, done.stdout.strip(), done.stderr


def test_import_loads_nothing_heavy():
    heavy = {"cupy", "libcst", "scipy", "llvmlite", "ml_dtypes", "torch", "converters", "model_zoo"}
    assert run(f"print(sorted(set({sorted(heavy)}) & set(sys.modules)))") == (0, "[]", "")


def test_reference_policy_generates_no_code():
    program = "work(); flow.ones(999, 999).softmax(1).t().contiguous(); print('llvmlite' in sys.modules)"
    assert run(program, FLOWCOMPAT_KERNELS="reference") == (0, "False", "")


def test_an_unknown_policy_is_refused():
    assert "FLOWCOMPAT_KERNELS must be one of" in run("", FLOWCOMPAT_KERNELS="fast")[2]


def test_the_cache_is_reused_and_survives_damage(tmp_path):
    def compiles():
        program = """
            from flowcompat._codegen import compiler
            calls, original = [], compiler.compile_object
            compiler.compile_object = lambda text: calls.append(text) or original(text)
            work()
            print(len(calls))
        """
        status, count, errors = run(program, FLOWCOMPAT_CACHE_DIR=str(tmp_path))
        assert (status, errors) == (0, "")
        return int(count)

    count, files = compiles(), sorted(tmp_path.iterdir())
    assert count == len(files) > 3
    assert compiles() == 0
    files[0].write_bytes(b"")
    files[1].write_bytes(files[1].read_bytes()[:-40] + bytes(39) + b"x")
    files[2].write_bytes(files[3].read_bytes())
    assert compiles() == 3


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "file").touch()
    assert run("work()", FLOWCOMPAT_CACHE_DIR=str(tmp_path / "file" / "cache")) == (0, "", "")


def test_the_number_of_threads_follows_the_settings():
    program = """
        work(); print(flow.get_num_threads(), threading.active_count())
        flow.set_num_threads(2); work(); print(flow.get_num_threads(), threading.active_count())
    """
    assert run(program) == (0, "3 3\n2 2", "")
    with pytest.raises(RuntimeError, match="positive"):
        flow.set_num_threads(0)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_parent_and_child_both_work_after_a_fork():
    program = """
        work()
        child = os.fork()
        work()
        if not child:
            sys.exit(7)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run(program) == (0, "7", "")


def test_kernels_run_during_shutdown():
    program = """
        import atexit
        class Late:
            def __del__(self, work=work):
                work()
        late = Late()
        atexit.register(work)
        work()
        sys.exit(5)
    """
    assert run(program) == (5, "", "")


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_the_pool_survives_interrupts():
    program = """
        import signal
        work()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for attempt in range(1, 60):
            try:
                signal.setitimer(signal.ITIMER_REAL, attempt * 1e-4)
                while True:
                    work()
            except KeyboardInterrupt:
                work()
    """
    assert run(program) == (0, "", "")


def test_results_are_the_same_from_many_threads_at_once():
    left, right = noise(150, 300), noise(300, 170)
    expected, results = (left @ right).softmax(1), []

    def compute():
        results.extend((left @ right).softmax(1).equal(expected) for _ in range(30))

    threads = [threading.Thread(target=compute) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 120


def test_a_buffer_is_reused_only_once_nothing_sees_it():
    buffers = memory.Buffers()
    first = buffers.empty((1 << 18,), np.dtype("uint8"))
    address, corner = first.ctypes.data, first[5:6]
    del first
    second = buffers.empty((1 << 18,), np.dtype("uint8"))
    assert second.ctypes.data != address
    del corner
    assert buffers.empty((1 << 18,), np.dtype("uint8")).ctypes.data == address


@given(st.lists(st.tuples(st.integers(1 << 16, 1 << 21), st.integers(0, 7)), max_size=60))
def test_buffers_never_overlap_and_idle_segments_are_let_go(steps):
    with mock.patch.multiple(memory, _SEGMENT=1 << 20, _IDLE_SECONDS=0):
        buffers, live = memory.Buffers(), {}
        for size, slot in steps:
            live[slot] = buffers.empty((size,), np.dtype("uint8"))
            live[slot].fill(slot)
        assert all((array == slot).all() for slot, array in live.items())
        live.clear()
        buffers.empty((1 << 16,), np.dtype("uint8"))
        assert len(buffers._segments) == 1
