"""Asking the engine itself what it has."""

import functools
import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import flowcompat
from flowcompat._compat.modules import is_stand_in
from flowcompat._core.dispatch import _NUMPY_KEYWORDS, public

MISSING, UNSUPPORTED, KEYWORD = "missing", "unsupported", "keyword"
_OP_CODE = public(len, "len").__code__  # what every op's public form runs


@dataclass(frozen=True)
class Answer:
    """What a dotted name is here. With a `problem`, `name` ends at the part that has it."""

    name: str
    value: Any = None
    problem: str | None = None


@functools.cache
def look_up(name: str) -> Answer:
    """Resolve `torch.a.b` in flowcompat."""
    owner_name, _, attribute = name.rpartition(".")
    if not owner_name:
        return Answer(name, flowcompat)
    owner = look_up(owner_name)
    if owner.problem:
        return owner
    try:
        value = _member(owner_name, owner.value, attribute)
    except (AttributeError, ImportError) as error:
        # An optional dependency that is not installed is no gap in the engine, and None hides nothing.
        is_optional = isinstance(error, ImportError) and not (error.name or "").startswith("flowcompat")
        return Answer(name) if is_optional or owner.value is None else Answer(name, problem=MISSING)
    except (RuntimeError, AssertionError):
        return Answer(name)  # it exists, but needs something such as a GPU
    return Answer(name, value, UNSUPPORTED if is_stand_in(value) else None)


def accepts(function: Any, keyword: str) -> bool:
    """False only if calling `function` with `keyword` is sure to fail."""
    parameters = _parameters(function)
    if parameters is None or keyword in parameters:
        return True
    return _is_op(function) and (keyword == "out" or _NUMPY_KEYWORDS.get(keyword) in parameters)


def returns_tensor(function: Any) -> bool:
    """Whether `function` is declared to return one tensor."""
    return inspect.isfunction(function) and inspect.get_annotations(function).get("return") in (
        "Tensor",
        flowcompat.Tensor,
    )


def _member(owner_name: str, owner: Any, attribute: str) -> Any:
    try:
        return getattr(owner, attribute)
    except AttributeError:
        # Also where a function hides its own module, as `nn.utils.weight_norm` does.
        module = importlib.import_module("flowcompat" + owner_name.removeprefix("torch"))
    if hasattr(module, attribute):
        return getattr(module, attribute)
    return importlib.import_module(f"{module.__name__}.{attribute}")


def _parameters(function: Callable[..., Any] | ModuleType) -> set[str] | None:
    """The keywords that `function` takes, or None if it may take any."""
    try:
        parameters = inspect.signature(function).parameters.values()  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return None
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return None
    return {each.name for each in parameters if each.kind is not each.POSITIONAL_ONLY}


def _is_op(function: Any) -> bool:
    return hasattr(function, "exported") or getattr(function, "__code__", None) is _OP_CODE
