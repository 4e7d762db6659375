"""What a public module does about a name that it does not define: load it, stand in for it, or say that we lack it."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from flowcompat._compat.declared import DECLARED

_ROOT = "flowcompat"
_INTERNAL = {"_codegen", "_compat", "_core", "_devices", "_operators"}
_MARK = "_flowcompat_stand_in"


def module_getattr(module_name: str) -> Callable[[str], Any]:
    """Make the `__getattr__` of a public module."""

    def __getattr__(name: str) -> Any:
        namespace = vars(sys.modules[module_name])
        path = f"{module_name}.{name}"
        if name.isidentifier() and not name.startswith("__"):
            if name in _declared_names(module_name):
                return namespace.setdefault(name, _stand_in(module_name, name))
            if "__path__" in namespace and (path in sys.modules or importlib.util.find_spec(path)):
                return importlib.import_module(path)
        raise AttributeError(f"module {module_name!r} has no attribute {name!r}: flowcompat lacks {_torch_name(path)}")

    return __getattr__


def explain_missing_names(module: ModuleType) -> None:
    """Give a public module our `__getattr__`, unless it has its own."""
    if _INTERNAL.isdisjoint(module.__name__.split(".")):
        vars(module).setdefault("__getattr__", module_getattr(module.__name__))


def is_stand_in(value: object) -> bool:
    """Whether `value` is a name that we declare but do not support."""
    return _MARK in getattr(value, "__dict__", ())


def _torch_name(path: str) -> str:
    return "torch" + path.removeprefix(_ROOT)


def _declared_names(module_name: str) -> list[str]:
    key = module_name.removeprefix(_ROOT).removeprefix(".")
    return [name for modules in DECLARED.values() for name in modules.get(key, "").split()]


def _stand_in(module_name: str, name: str) -> Any:
    """A class or function that can be imported, subclassed, tested against and named in annotations, but not used."""
    key = module_name.removeprefix(_ROOT).removeprefix(".")
    feature = next(feature for feature, modules in DECLARED.items() if name in modules.get(key, "").split())
    message = f"{_torch_name(module_name)}.{name} cannot be used: flowcompat does not support {feature}."

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(message)

    if name.lstrip("_")[0].isupper():
        return type(name, (), {"__new__": refuse, "__module__": module_name, "__doc__": message, _MARK: True})
    refuse.__name__ = refuse.__qualname__ = name
    refuse.__module__, refuse.__doc__ = module_name, message
    setattr(refuse, _MARK, True)
    return refuse


class _DeclaredModules:
    """Finds and loads the modules of the table that have no file. It comes last, so that a file wins."""

    def __init__(self) -> None:
        paths = [key.split(".") for modules in DECLARED.values() for key in modules if key]
        self._names = {".".join([_ROOT, *path[: end + 1]]) for path in paths for end in range(len(path))}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in self._names else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        explain_missing_names(module)


sys.meta_path.append(_DeclaredModules())
