"""The entry on `sys.meta_path` that answers for aliased names, to imports and to `importlib.metadata`."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from importlib.metadata import Distribution, DistributionFinder

TORCH, ENGINE = "torch", "flowcompat"
_MACHINERY = {"importlib", "importlib_metadata", "_frozen_importlib", "_frozen_importlib_external", "mock_torch"}


def loaded_under(*packages: str) -> list[str]:
    """The names in `sys.modules` of these packages and of everything inside them."""
    prefixes = tuple(f"{package}." for package in packages)
    return [name for name in list(sys.modules) if name in packages or name.startswith(prefixes)]


class AliasFinder:
    """Resolves `old.x.y` to the very module `new.x.y`, for each `old: new` in `aliases`."""

    def __init__(self) -> None:
        self.aliases: dict[str, str] = {}
        self.askers: set[str] = set()  # modules that were told that torch is there, and may remember it

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        """Describe an aliased module, or watch an engine module load so that its alias appears with it."""
        package, dot, rest = name.partition(".")
        if package == ENGINE and rest:
            return _watched_spec(name, path)
        if package not in self.aliases:
            return None
        self._note_asker()
        real_name = self.aliases[package] + dot + rest
        real = importlib.util.find_spec(real_name)
        if real is None:
            # `find_spec("torch.x")` must give None, but an import deserves the reason. The caller tells them apart.
            if not rest or sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
                reason = f"{self.aliases[package]} lacks it" if rest else f"it is an alias of missing {real_name!r}"
                raise ModuleNotFoundError(f"No module named {name!r}: {reason}", name=name)
            return None
        spec = ModuleSpec(name, _AliasLoader(package, self.aliases[package], real), origin=real.origin)  # type: ignore[arg-type]
        spec.submodule_search_locations = real.submodule_search_locations
        return spec

    def find_distributions(self, context: DistributionFinder.Context | None = None) -> Iterator[Distribution]:
        """Report each alias as an installed distribution."""
        from mock_torch._metadata import alias_distributions  # importlib.metadata is slow to load

        if context is not None and context.name == TORCH:
            self._note_asker()
        return alias_distributions(self.aliases, context)

    def invalidate_caches(self) -> None:
        """Nothing is cached."""

    def _note_asker(self) -> None:
        frame: FrameType | None = sys._getframe(1)
        while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _MACHINERY:
            frame = frame.f_back
        if frame:
            self.askers.add(str(frame.f_globals.get("__name__")))


class _AliasLoader:
    """Swaps the blank module that import has made for the real one, whose own name and spec stay untouched."""

    def __init__(self, old: str, new: str, real: ModuleSpec) -> None:
        self._old, self._new, self._real = old, new, real

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        real_name = self._new + module.__name__.removeprefix(self._old)
        importlib.import_module(real_name)
        # Loaded children too: importing one later would rebind it on its parent, over a patch or a same-named function.
        for name in loaded_under(real_name):
            _publish(self._old + name.removeprefix(self._new), sys.modules[name])

    def get_code(self, name: str) -> Any:
        """Let `python -m` run an aliased module."""
        loader: Any = self._real.loader
        return loader.get_code(self._real.name)


class _WatchedLoader(SourceFileLoader):
    """Loads an engine module as usual. Libraries look some up in `sys.modules` by torch's name, with no import."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if sys.modules.get(TORCH) is sys.modules.get(ENGINE):
            _publish(TORCH + self.name.removeprefix(ENGINE), sys.modules.get(self.name, module))


def _watched_spec(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    spec = PathFinder.find_spec(name, path)
    if spec is not None and type(spec.loader) is SourceFileLoader:
        spec.loader = _WatchedLoader(name, spec.loader.path)
    return spec


def _publish(alias: str, module: ModuleType) -> None:
    sys.modules[alias] = module
    if alias.startswith(f"{TORCH}."):
        from flowcompat._compat.modules import explain_missing_names  # turning the hook on loads no engine

        explain_missing_names(module)
