"""TorchScript's entry points. A scripted or traced callable computes what its Python does, so the Python is kept."""

import builtins
import types
import typing
from collections.abc import Callable
from typing import Any, Final

from flowcompat._compat import inert
from flowcompat._compat.modules import module_getattr
from flowcompat.futures import Future
from flowcompat.jit._script import ScriptModule
from flowcompat.nn import Module

__all__ = ["Final", "Future", "ScriptModule", "annotate", "fork", "freeze", "isinstance", "script", "trace", "wait"]

is_scripting = is_tracing = onednn_fusion_enabled = inert.never
export = interface = optimize_for_inference = script_method = script_if_tracing = unused = inert.unchanged
Attribute = _overload = _overload_method = _script_if_tracing = inert.unchanged
ignore = inert.decorator
enable_onednn_fusion = set_fusion_strategy = inert.nothing
fuser = optimized_execution = strict_fusion = inert.Scope


class Error(Exception):
    """An error inside scripted code, where torch has compiled it."""


class TracerWarning(Warning):
    """A doubt about a trace. Programs filter it; we never have one."""


def script(
    obj: Any, optimize: object = None, _frames_up: int = 0, _rcb: object = None, example_inputs: Any = None
) -> Any:
    """Return `obj`, to be run as Python."""
    return obj


def trace(func: Any, example_inputs: Any = None, *args: object, **kwargs: object) -> Any:
    """Return `func`, to be run as Python: unlike a trace, it still follows its branches."""
    if not callable(func):
        raise TypeError(f"jit.trace needs a function or a module, got {type(func).__name__}")
    return func


def trace_module(mod: Module, inputs: dict[str, Any], *args: object, **kwargs: object) -> Module:
    """Return `mod`, to be run as Python."""
    return trace(mod)


def freeze(mod: Module, preserved_attrs: list[str] | None = None, optimize_numerics: bool = True) -> Module:
    """Return `mod`, which must be in evaluation mode."""
    if mod.training:
        raise RuntimeError("jit.freeze needs a module in eval mode: call .eval() first")
    return mod


def annotate(the_type: object, the_value: Any) -> Any:
    """Return `the_value`."""
    return the_value


def fork(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Future:
    """Call `func` now, and return its result as a finished future."""
    future: Future = Future()
    future.set_result(func(*args, **kwargs))
    return future


def wait(future: Future) -> Any:
    """The result of a `fork`."""
    return future.wait()


def isinstance(obj: Any, target_type: Any) -> bool:
    """`isinstance` that also looks inside `List[T]`, `Dict[K, V]`, `Tuple[...]` and `Optional[T]`."""
    container, parts = typing.get_origin(target_type), typing.get_args(target_type)
    if type(target_type) is tuple or container in (typing.Union, types.UnionType):
        return any(isinstance(obj, option) for option in parts or target_type)
    if not builtins.isinstance(obj, container or target_type):
        return False
    if not parts:
        return True
    if container is dict:
        return all(isinstance(key, parts[0]) and isinstance(value, parts[1]) for key, value in obj.items())
    if container is tuple and parts[-1] is not Ellipsis:
        return len(obj) == len(parts) and all(map(isinstance, obj, parts))
    return all(isinstance(item, parts[0]) for item in obj)


__getattr__ = module_getattr(__name__)
