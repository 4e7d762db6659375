"""`Module`, the base of every layer and model. Its jobs live in the private modules beside this one."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.nn.modules._conversion import Convertible
from flowcompat.nn.modules._hooks import (  # noqa: F401
    Hookable,
    _global_backward_hooks,
    _global_backward_pre_hooks,
    _global_forward_hooks,
    _global_forward_hooks_always_called,
    _global_forward_hooks_with_kwargs,
    _global_forward_pre_hooks,
    _has_any_global_hook,
    register_module_backward_hook,
    register_module_buffer_registration_hook,
    register_module_forward_hook,
    register_module_forward_pre_hook,
    register_module_full_backward_hook,
    register_module_full_backward_pre_hook,
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from flowcompat.nn.modules._registry import (  # noqa: F401
    _global_buffer_registration_hooks,
    _global_module_registration_hooks,
    _global_parameter_registration_hooks,
    assign_member,
    delete_member,
)
from flowcompat.nn.modules._state import (  # noqa: F401
    _EXTRA_STATE_KEY_SUFFIX,
    Stateful,
    _IncompatibleKeys,
    _WrappedHook,
)
from flowcompat.nn.parameter import Parameter  # noqa: F401

# Pickles name a class by its module, and torch has these two here.
_IncompatibleKeys.__module__ = _WrappedHook.__module__ = __name__

T = TypeVar("T", bound="Module")
_grad_t = tuple[Tensor, ...] | Tensor

_HOOK_TABLES = (
    "_backward_pre_hooks",
    "_backward_hooks",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


def _blank_state() -> dict[str, Any]:
    return {
        "training": True,
        "_parameters": {},
        "_buffers": {},
        "_modules": {},
        "_non_persistent_buffers_set": set(),
        "_is_full_backward_hook": None,
        **{table: OrderedDict() for table in _HOOK_TABLES},
    }


def _addindent(s_: str, numSpaces: int) -> str:
    return s_.replace("\n", "\n" + " " * numSpaces)


def _forward_unimplemented(self: Module, *input: Any, **kwargs: Any) -> Any:
    raise NotImplementedError(f'Module [{type(self).__name__}] is missing the required "forward" function')


def format_module(module: Module, children: Iterable[tuple[str, str]]) -> str:
    """The repr of `module`, given the name and the repr of each child."""
    settings = module.extra_repr()
    lines = settings.split("\n") if settings else []
    child_lines = [f"({name}): {_addindent(text, 2)}" for name, text in children]
    if len(lines) <= 1 and not child_lines:
        return f"{module._get_name()}({settings})"
    body = "".join(f"  {line}\n" for line in lines + child_lines)
    return f"{module._get_name()}(\n{body})"


class Module(Convertible, Stateful, Hookable):
    """A function with state. Assign parameters and other modules as attributes, and write `forward`."""

    forward: Callable[..., Any] = _forward_unimplemented
    dump_patches = False
    call_super_init = False
    _compiled_call_impl: Callable[..., Any] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.__dict__.update(_blank_state())
        if self.call_super_init:
            super().__init__(*args, **kwargs)
        elif kwargs:
            raise TypeError(
                f"{type(self).__name__}.__init__() got an unexpected keyword argument '{next(iter(kwargs))}'"
            )
        elif args:
            raise TypeError(
                f"{type(self).__name__}.__init__() takes 1 positional argument but {len(args) + 1} were given"
            )

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_call_impl" in vars(cls) and cls.__call__ is Module.__call__:
            # The usual `__call__` goes around `_call_impl` when there are no hooks.
            cls.__call__ = Module._wrapped_call_impl  # type: ignore[method-assign]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # The tables are read on every call, because libraries add and clear hooks by writing to them.
        state = self.__dict__
        try:
            is_plain = not (
                state["_forward_pre_hooks"]
                or state["_forward_hooks"]
                or state["_backward_pre_hooks"]
                or state["_backward_hooks"]
                or _global_forward_pre_hooks
                or _global_forward_hooks
                or _global_backward_pre_hooks
                or _global_backward_hooks
                or "_compiled_call_impl" in state
            )
        except KeyError:  # `__init__` never ran; the general path reports that.
            is_plain = False
        if is_plain:
            return self.forward(*args, **kwargs)
        return self._wrapped_call_impl(*args, **kwargs)

    # These two are defined here, not on a base, because `super(Module, self).__setattr__` must skip registration.
    def __setattr__(self, name: str, value: Any) -> None:
        if not assign_member(self, name, value):
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if not delete_member(self, name):
            super().__delattr__(name)

    def _wrapped_call_impl(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self._compiled_call_impl or self._call_impl)(*args, **kwargs)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Send later calls of this module through `flowcompat.compile`, with these options."""
        self._compiled_call_impl = flow.compile(self._call_impl, *args, **kwargs)

    def extra_repr(self) -> str:
        """Override this to show a layer's settings in its repr."""
        return ""

    def __repr__(self) -> str:
        return format_module(self, [(name, repr(child)) for name, child in self._modules.items()])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_compiled_call_impl"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Modules pickled by earlier releases of torch lack some of the tables.
        self.__dict__.update(_blank_state() | self.__dict__ | state)
