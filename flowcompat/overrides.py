"""Intercepting calls with `__torch_function__`: by a class of arguments, or by a mode for a whole block."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Self

from flowcompat._core.dispatch import call_handlers, overriders
from flowcompat._core.state import interception, state
from flowcompat._core.tensor import Tensor


class TorchFunctionMode:
    """Subclass it with a `__torch_function__`, which then gets every public call inside its `with` block."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define __torch_function__")

    def __enter__(self) -> Self:
        state.function_modes = (*state.function_modes, self)
        interception.hold()
        return self

    def __exit__(self, *exception: object) -> None:
        state.function_modes = state.function_modes[:-1]
        interception.release()


class BaseTorchFunctionMode(TorchFunctionMode):
    """A mode that passes every call on."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def has_torch_function(relevant_args: Iterable[Any]) -> bool:
    """Whether a mode, or one of these arguments, would intercept a call."""
    return state.handlers and bool(state.function_modes or overriders(relevant_args))


def has_torch_function_variadic(*args: Any) -> bool:
    """`has_torch_function`, of separate arguments."""
    return has_torch_function(args)


has_torch_function_unary = has_torch_function_variadic


def handle_torch_function(
    public_api: Callable[..., Any], relevant_args: Iterable[Any], *args: Any, **kwargs: Any
) -> Any:
    """Offer a call of your own function to whatever `has_torch_function` found."""
    return call_handlers(public_api, overriders(relevant_args), args, kwargs)


def is_tensor_like(inp: Any) -> bool:
    """Whether `inp` is a tensor, or takes part in this protocol."""
    return isinstance(inp, Tensor) or hasattr(type(inp), "__torch_function__")


def resolve_name(f: Callable[..., Any]) -> str | None:
    """The dotted name under which torch has one of our functions."""
    if not hasattr(f, "exported"):
        return None
    return f"{f.__module__.replace('flowcompat', 'torch', 1)}.{f.__qualname__}"
