"""Finding the loaded libraries that are bound to one engine, and moving them out of `sys.modules` and back."""

import sys
from collections import defaultdict
from collections.abc import Collection, Iterable
from importlib.machinery import ExtensionFileLoader
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType
from typing import Any

from mock_torch._finder import loaded_under

OWN_PACKAGES = {"flowcompat", "mock_torch"}


def bound_to(engine: str, among: Iterable[str], known: Collection[str] = ()) -> set[str]:
    """The modules in `among` that hold something of `engine`'s, directly or through each other.

    A pure-Python package goes as a whole. One with compiled parts may not survive a second import, so only its
    bound modules go. `known` are bound whatever they hold.
    """
    namespaces = _movable(among)
    packages = defaultdict(set)
    holders = defaultdict(set)
    for name, namespace in namespaces.items():
        packages[_package_of(name)].add(name)
        for owner in {_owner(value) for value in list(namespace.values())}:
            if owner.rpartition(".")[0] != name:  # every package holds its own children
                holders[engine if _package_of(owner) == engine else owner].add(name)
    compiled = {_package_of(name) for name, namespace in namespaces.items() if _is_compiled(namespace)}

    bound: set[str] = set()
    pending = holders[engine] | (namespaces.keys() & known)
    while pending:
        name = pending.pop()
        bound.add(name)
        package = _package_of(name)
        if package in compiled:
            companions = {other for other in packages[package] if other.startswith(f"{name}.")}
        else:
            companions = packages.pop(package, set())
        pending |= (holders[name] | companions) - bound
    return bound


def convinced_of_no_torch() -> set[str]:
    """The modules of libraries that looked for torch too early. By convention `is_torch_available` has the answer."""
    packages = set()
    for name, namespace in _movable(list(sys.modules)).items():
        probe = namespace.get("is_torch_available")
        function = getattr(probe, "__wrapped__", probe)
        defined_here = isinstance(function, FunctionType) and function.__module__ == name
        if probe and defined_here and not function.__code__.co_argcount and not probe():  # type: ignore[union-attr]
            packages.add(_package_of(name))
    return set(loaded_under(*packages))


def set_aside(names: Collection[str], replacements: Collection[str]) -> dict[str, ModuleType]:
    """Take modules out of `sys.modules`, with any that `replacements` are about to take the place of."""
    overlapping = loaded_under(*replacements) if replacements else []
    modules = {name: sys.modules.pop(name) for name in {*names, *overlapping}}
    for name, module in modules.items():
        parent, _, child = name.rpartition(".")
        siblings = _namespace(sys.modules.get(parent))
        if child in siblings and siblings[child] is module:
            del siblings[child]
    return modules


def bring_back(modules: dict[str, ModuleType]) -> None:
    """Undo `set_aside`."""
    sys.modules.update(modules)
    for name, module in modules.items():
        parent, _, child = name.rpartition(".")
        if parent not in modules:
            _namespace(sys.modules.get(parent)).setdefault(child, module)


def _movable(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Each module's namespace, leaving out Python's, ours, and the program that is calling us."""
    fixed = {"__main__", "__mp_main__", *OWN_PACKAGES, *sys.stdlib_module_names}
    frame: FrameType | None = sys._getframe()
    while frame:
        fixed.add(_package_of(str(frame.f_globals.get("__name__"))))
        frame = frame.f_back
    namespaces = {name: _namespace(sys.modules.get(name)) for name in names if _package_of(name) not in fixed}
    return {name: namespace for name, namespace in namespaces.items() if namespace}


def _namespace(module: object) -> dict[str, Any]:
    # Ordinary attribute access would wake lazy modules.
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def _owner(value: Any) -> str:
    """The name of the module that `value` is, or comes from."""
    kind = type(value)
    if issubclass(kind, ModuleType):
        name = _namespace(value).get("__name__")
    elif kind in (FunctionType, BuiltinFunctionType) or issubclass(kind, type):
        name = getattr(value, "__module__", None)
    else:
        name = getattr(kind, "__module__", None)
    return name if isinstance(name, str) else ""


def _is_compiled(namespace: dict[str, Any]) -> bool:
    return isinstance(namespace.get("__loader__"), ExtensionFileLoader)


def _package_of(name: str) -> str:
    return name.partition(".")[0]
