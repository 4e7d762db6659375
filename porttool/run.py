"""`porttool run`: Python itself, started with the hook on."""

import os
import signal
import subprocess
import sys

import click

from mock_torch import hooked_environment


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-m", "as_module", is_flag=True, help="TARGET is a module, as with `python -m`.")
@click.argument("target")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(as_module: bool, target: str, args: tuple[str, ...]) -> None:
    """Run a PyTorch program on flowcompat.

    TARGET is a script, a folder or zip file with a __main__.py, or - for standard input. ARGS go to the program.
    """
    command = [sys.executable, "-m" if as_module else "--", target, *args]
    # A fresh interpreter has python's own argv, path, tracebacks, signals and exit status, with nothing to imitate.
    if os.name == "posix":
        os.execve(sys.executable, command, hooked_environment())
    # Windows has no exec that keeps the process. Its console sends Ctrl-C to the child as well.
    child = subprocess.Popen(command, env=hooked_environment())
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.exit(child.wait())
