"""Passing the hook on to new interpreters, which must have it before they import anything of the program's."""

import functools
import multiprocessing.spawn
import os
import sys
from pathlib import Path
from typing import Any

from mock_torch._finder import AliasFinder

_ENABLE_IN_CHILD = "import sys; sys.path[:] = path; import mock_torch; mock_torch.enable(extra_dict=aliases)"


class _EnableWhenUnpickled:
    def __init__(self, aliases: dict[str, str], path: list[str]) -> None:
        self._names = {"aliases": aliases, "path": path}

    def __reduce__(self) -> tuple[Any, ...]:
        # Not a function of ours: the child has yet to receive the `sys.path` that may be needed to find one.
        return exec, (_ENABLE_IN_CHILD, self._names)


@functools.cache
def pass_on(finder: AliasFinder) -> None:
    """Have `multiprocessing` send each child the aliases that are in force when it starts."""
    ordinary = multiprocessing.spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        data = ordinary(name)
        if finder.aliases:
            data["mock_torch"] = _EnableWhenUnpickled(finder.aliases, data["sys_path"])
        return data

    multiprocessing.spawn.get_preparation_data = get_preparation_data


def hooked_environment() -> dict[str, str]:
    """Environment variables under which this Python, and every copy of it that it starts, begins with the hook on."""
    folders = [str(Path(__file__).with_name("_startup")), os.environ.get("PYTHONPATH")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders)), "FLOWCOMPAT_HOOK_PREFIX": sys.prefix}
