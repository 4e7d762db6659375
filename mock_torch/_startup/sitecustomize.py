"""Run by Python at start-up under `porttool run`, which puts this folder on PYTHONPATH: turns the hook on."""

import importlib
import importlib.util
import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _enable_hook() -> None:
    if importlib.util.find_spec("mock_torch") is None:  # a checkout that is not installed
        sys.path.append(os.path.dirname(os.path.dirname(_FOLDER)))
    importlib.import_module("mock_torch").enable()


def _run_shadowed_sitecustomize() -> None:
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__) is not None:
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    # The program may start the Python of another environment, which has its own packages.
    if os.environ.get("FLOWCOMPAT_HOOK_PREFIX") == sys.prefix:
        _enable_hook()
    _run_shadowed_sitecustomize()
