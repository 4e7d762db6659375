"""Turning the hook on and off, and what each turn does to `sys.modules`."""

import sys
import threading
from collections.abc import Mapping
from types import ModuleType

from mock_torch import _children, _extensions, _libraries
from mock_torch._finder import ENGINE, TORCH, AliasFinder, loaded_under


class _Hook:
    """The one state of the process. There are two sets of modules, and one of them is always set aside."""

    def __init__(self) -> None:
        self.finder = AliasFinder()
        self.lock = threading.RLock()
        self.open_disable_blocks = 0
        self._displaced: dict[str, dict[str, ModuleType]] = {}  # by aliased name: the real package's modules
        self._set_aside: dict[str, ModuleType] = {}  # libraries bound to the engine that is not in use
        self._loaded_before: set[str] = set()

    def switch(self, aliases: dict[str, str]) -> None:
        """Make `aliases` the ones in force; none means off."""
        before = self.finder.aliases
        if aliases and not before:
            self._turn_on()
        elif before and not aliases:
            self._turn_off()
        for name in before:
            if before[name] != aliases.get(name):
                _take_out(name)
                sys.modules.update(self._displaced.pop(name))
        for name in aliases:
            if before.get(name) != aliases[name]:
                self._displaced[name] = _take_out(name)
        self.finder.aliases = aliases
        # First in line, also when another tool has since put its own finder there.
        others = [finder for finder in sys.meta_path if finder is not self.finder]
        sys.meta_path[:] = [self.finder, *others] if aliases else others

    def must_outlive_block(self) -> bool:
        """Whether a library would lose the torch that it imports lazily, with no real one to give way to."""
        real_torch_is_loaded = self._displaced.get(TORCH, {}).get(TORCH) is not None
        return not real_torch_is_loaded and not self.open_disable_blocks and bool(self._bound_to_engine())

    def _bound_to_engine(self) -> set[str]:
        imported = set(sys.modules) - self._loaded_before - set(loaded_under(*self.finder.aliases))
        return _libraries.bound_to(ENGINE, imported, known=self.finder.askers)

    def _turn_on(self) -> None:
        if sys.modules.get(TORCH) is None:
            leaving = _libraries.convinced_of_no_torch()
        else:
            others = set(sys.modules) - set(loaded_under(TORCH))
            leaving = _libraries.bound_to(TORCH, others, known=_extensions.leaving_with_torch())
        returning, self._set_aside = self._set_aside, _libraries.set_aside(leaving, self._set_aside)
        self._loaded_before = set(sys.modules)
        _libraries.bring_back(returning)
        _children.pass_on(self.finder)

    def _turn_off(self) -> None:
        leaving = self._bound_to_engine().union(_extensions.leaving_with_torch())
        returning, self._set_aside = self._set_aside, _libraries.set_aside(leaving, self._set_aside)
        _libraries.bring_back(returning)


def _take_out(package: str) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in loaded_under(package)}


_hook = _Hook()


class Block:
    """What `enable` and `disable` return. They have acted already; leaving a `with` block undoes it."""

    def __init__(self, aliases: dict[str, str]) -> None:
        self._aliases = aliases
        self._outer = [_hook.finder.aliases]
        self._fresh = True
        _hook.switch(aliases)

    def __enter__(self) -> None:
        with _hook.lock:
            if not self._fresh:
                self._outer.append(_hook.finder.aliases)
            self._fresh = False
            _hook.switch(self._aliases)
            _hook.open_disable_blocks += not self._aliases

    def __exit__(self, *exception: object) -> None:
        with _hook.lock:
            _hook.open_disable_blocks -= not self._aliases
            outer = self._outer.pop()
            if outer or not (self._aliases and is_enabled() and _hook.must_outlive_block()):
                _hook.switch(outer)


def enable(*, extra_dict: Mapping[str, str] | None = None) -> Block:
    """Make `import torch` give flowcompat, and each key of `extra_dict` the package that is its value."""
    with _hook.lock:
        aliases = {**_hook.finder.aliases, TORCH: ENGINE}
        if extra_dict is not None:
            aliases = _with_extras(aliases, extra_dict)
        return Block(aliases)


def disable() -> Block:
    """Give `import torch` its ordinary meaning again."""
    with _hook.lock:
        return Block({})


def is_enabled() -> bool:
    """Whether `import torch` gives flowcompat now."""
    return bool(_hook.finder.aliases)


def _with_extras(aliases: dict[str, str], extras: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(extras, Mapping) or not all(isinstance(name, str) for pair in extras.items() for name in pair):
        raise TypeError(f"extra_dict must map package names to package names, got {extras!r}")
    merged = {**aliases, **extras}
    for old, new in merged.items():
        if not old.isidentifier() or not all(part.isidentifier() for part in new.split(".")):
            raise ValueError(f"extra_dict needs a top-level package name and a module name, got {old!r}: {new!r}")
        if old in _libraries.OWN_PACKAGES or (old == TORCH and new != ENGINE):
            raise ValueError(f"extra_dict cannot redirect {old!r}: the hook itself depends on it")
        if new.partition(".")[0] in merged:
            raise ValueError(f"extra_dict maps {old!r} to {new!r}, which is itself an alias: name the real package")
    return merged
