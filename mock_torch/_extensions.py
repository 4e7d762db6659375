"""Compiled modules that keep the first torch they meet in a C global. Each engine needs its own copy of their code."""

import shutil
import sys
import tempfile
from collections.abc import Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from types import ModuleType

from mock_torch._finder import TORCH, loaded_under

_PACKAGES = ("safetensors",)


def leaving_with_torch() -> list[str]:
    """The modules that may remember the current torch. If there are any, their next import gets fresh code."""
    names = loaded_under(*_PACKAGES) if sys.modules.get(TORCH) is not None else []
    if names and _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    return names


class _CopyLoader(ExtensionFileLoader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        # The system loads a file once per process, but takes a copy for another library.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            return super().create_module(ModuleSpec(spec.name, self, origin=shutil.copy(self.path, folder)))


class _CopyFinder:
    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.partition(".")[0] in _PACKAGES else None
        if spec is None or not isinstance(spec.loader, ExtensionFileLoader):
            return None
        spec.loader = _CopyLoader(name, spec.loader.path)
        return spec


_FINDER = _CopyFinder()
