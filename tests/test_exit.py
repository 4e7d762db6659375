"""However a program ends, it ends promptly, with its own status and output, and leaves nothing behind."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

PRELUDE = """
import atexit, os, signal, sys, threading, time
import flowcompat as flow
from flowcompat.utils.data import DataLoader, TensorDataset

def work():
    return (flow.ones(300, 300) @ flow.ones(300, 300)).exp().sum()

def loader(method="fork", **options):
    rows = TensorDataset(flow.ones(999, 8))
    return DataLoader(rows, 2, num_workers=2, multiprocessing_context=method, **options)

"""
ALIVE_AT_EXIT = {
    "forked workers": "batches = iter(loader()); batch = next(batches)",
    "spawned workers": "batches = iter(loader('spawn')); batch = next(batches)",
    "persistent workers": "kept = loader(persistent_workers=True); next(iter(kept))",
    "stuck workers": "batches = iter(loader(collate_fn=lambda _: time.sleep(600)))",
    "workers that inherit a handler": "signal.signal(signal.SIGTERM, lambda *_: None); batches = iter(loader())",
    "kernel threads, then a fork": "flow.set_num_threads(2); work(); next(iter(loader(collate_fn=lambda _: work())))",
    "a busy daemon thread": """
        flow.set_num_threads(2); work()
        threading.Thread(target=lambda: [work() for _ in range(10**6)], daemon=True).start()
    """,
    "numpy views": "view, shared = flow.ones(3).numpy(), flow.ones(3).share_memory_().numpy()",
    "ops and a loader in atexit": "atexit.register(lambda: (work(), next(iter(loader()))))",
    "ops in __del__": """
        class Late:
            def __del__(self):
                (self.tensor @ self.tensor).sum().item()
        late = Late(); late.tensor = flow.ones(300, 300).share_memory_(); work()
    """,
    "a failed cupy import": "sys.modules['cupy'] = None; assert not flow.cuda.is_available()",
}


def run(program, interrupt=False):
    """Status, output and errors. The pipes reach their end only once every child that inherited them is gone."""
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent.parent)}
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, start_new_session=True, **pipes) as process:
        try:
            if interrupt:
                process.stdout.readline()
                os.killpg(process.pid, signal.SIGINT)  # as a terminal does
            output, errors = process.communicate(timeout=120)
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    return process.returncode, output, errors


@pytest.mark.parametrize("name", ALIVE_AT_EXIT)
def test_exit_is_silent(name):
    assert run(textwrap.dedent(ALIVE_AT_EXIT[name]) + "\nprint('done'); sys.exit(7)") == (7, "done\n", "")


def test_an_exception_gives_one_traceback():
    status, _, errors = run("for batch in loader(): raise LookupError('mine')")
    assert (status, errors.count("Traceback"), errors.splitlines()[-1]) == (1, 1, "LookupError: mine")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_ctrl_c_gives_one_traceback(method):
    program = f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        batches = iter(loader({method!r}))
        print('started', flush=True)
        for batch in batches:
            time.sleep(1)
    """
    status, _, errors = run(program, interrupt=True)
    assert (status, errors.count("Traceback"), errors.splitlines()[-1]) == (-signal.SIGINT, 1, "KeyboardInterrupt")


def test_workers_do_not_outlive_a_killed_parent():
    program = "batches = iter(loader(collate_fn=lambda _: time.sleep(600))); os.kill(os.getpid(), signal.SIGKILL)"
    assert run(program) == (-signal.SIGKILL, "", "")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_shared_memory_has_no_name_and_goes_with_its_tensors():
    program = """
        def mappings():
            with open('/proc/self/maps') as lines:
                return [line for line in lines if 'memfd:flowcompat' in line and line.endswith('(deleted)\\n')]
        kept = [flow.ones(3).share_memory_(), next(iter(loader()))]
        print(len(mappings())); del kept; print(len(mappings()))
    """
    assert run(program) == (0, "2\n0\n", "")
