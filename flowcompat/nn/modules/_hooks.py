"""The part of `Module` that runs hooks around its forward and backward passes."""

from __future__ import annotations

import functools
import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from flowcompat.nn.modules import _registry
from flowcompat.nn.modules._backward import BackwardTaps, hook_last_node
from flowcompat.utils.hooks import RemovableHandle

Hook = Callable[..., Any]
Hooks = OrderedDict[int, Any]

_global_forward_pre_hooks: Hooks = OrderedDict()
_global_forward_hooks: Hooks = OrderedDict()
_global_forward_hooks_with_kwargs: Hooks = OrderedDict()
_global_forward_hooks_always_called: Hooks = OrderedDict()
_global_backward_pre_hooks: Hooks = OrderedDict()
_global_backward_hooks: Hooks = OrderedDict()
_global_backward_hooks_on_last_node: Hooks = OrderedDict()


def add_hook(table: Hooks, hook: Hook, *flags: tuple[Hooks, bool], prepend: bool = False) -> RemovableHandle:
    """Enter `hook` in `table`, and its key in each flag's table where that flag is set."""
    handle = RemovableHandle(table, extra_dict=[flag_table for flag_table, _ in flags])
    table[handle.id] = hook
    if prepend:
        table.move_to_end(handle.id, last=False)
    for flag_table, is_set in flags:
        if is_set:
            flag_table[handle.id] = True
    return handle


def register_module_parameter_registration_hook(hook: Hook) -> RemovableHandle:
    """Call `hook(module, name, parameter)` whenever any module gains a parameter; it may return a replacement."""
    return add_hook(_registry._global_parameter_registration_hooks, hook)


def register_module_buffer_registration_hook(hook: Hook) -> RemovableHandle:
    """Call `hook(module, name, buffer)` whenever any module gains a buffer; it may return a replacement."""
    return add_hook(_registry._global_buffer_registration_hooks, hook)


def register_module_module_registration_hook(hook: Hook) -> RemovableHandle:
    """Call `hook(module, name, child)` whenever any module gains a child; it may return a replacement."""
    return add_hook(_registry._global_module_registration_hooks, hook)


def register_module_forward_pre_hook(hook: Hook) -> RemovableHandle:
    """`Module.register_forward_pre_hook`, for every module."""
    return add_hook(_global_forward_pre_hooks, hook)


def register_module_forward_hook(
    hook: Hook, *, with_kwargs: bool = False, always_call: bool = False
) -> RemovableHandle:
    """`Module.register_forward_hook`, for every module."""
    flags = (_global_forward_hooks_with_kwargs, with_kwargs), (_global_forward_hooks_always_called, always_call)
    return add_hook(_global_forward_hooks, hook, *flags)


def register_module_full_backward_pre_hook(hook: Hook) -> RemovableHandle:
    """`Module.register_full_backward_pre_hook`, for every module."""
    return add_hook(_global_backward_pre_hooks, hook)


def register_module_full_backward_hook(hook: Hook) -> RemovableHandle:
    """`Module.register_full_backward_hook`, for every module."""
    return add_hook(_global_backward_hooks, hook)


def register_module_backward_hook(hook: Hook) -> RemovableHandle:
    """`Module.register_backward_hook`, for every module."""
    return add_hook(_global_backward_hooks, hook, (_global_backward_hooks_on_last_node, True))


def _has_any_global_hook() -> bool:
    return any((_global_forward_pre_hooks, _global_forward_hooks, _global_backward_pre_hooks, _global_backward_hooks))


def _add_backward_hook(module: Hookable, hook: Hook, is_full: bool, prepend: bool) -> RemovableHandle:
    if module._is_full_backward_hook not in (None, is_full):
        raise RuntimeError("Cannot use both regular backward hooks and full backward hooks on a single Module.")
    module._is_full_backward_hook = is_full
    return add_hook(module._backward_hooks, hook, prepend=prepend)


class Hookable:
    """Registration of forward and backward hooks on one module."""

    forward: Callable[..., Any]
    _forward_pre_hooks: Hooks
    _forward_pre_hooks_with_kwargs: Hooks
    _forward_hooks: Hooks
    _forward_hooks_with_kwargs: Hooks
    _forward_hooks_always_called: Hooks
    _backward_pre_hooks: Hooks
    _backward_hooks: Hooks
    _is_full_backward_hook: bool | None

    def register_forward_pre_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args[, kwargs])` before each forward pass; it may return new arguments."""
        flag = (self._forward_pre_hooks_with_kwargs, with_kwargs)
        return add_hook(self._forward_pre_hooks, hook, flag, prepend=prepend)

    def register_forward_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False, always_call: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args[, kwargs], output)` after each forward pass; it may return a new output."""
        flags = (self._forward_hooks_with_kwargs, with_kwargs), (self._forward_hooks_always_called, always_call)
        return add_hook(self._forward_hooks, hook, *flags, prepend=prepend)

    def register_full_backward_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(module, grad_output)` when gradients reach the outputs; it may return new ones."""
        return add_hook(self._backward_pre_hooks, hook, prepend=prepend)

    def register_full_backward_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(module, grad_input, grad_output)` when gradients reach the inputs; it may return new ones."""
        return _add_backward_hook(self, hook, True, prepend)

    def register_backward_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(module, grad_input, grad_output)` with the gradients of the module's last operation only."""
        return _add_backward_hook(self, hook, False, False)

    def _get_backward_hooks(self) -> tuple[list[Hook], list[Hook]]:
        """The hooks for the whole module, and those for its last operation."""
        whole: list[Hook] = []
        last: list[Hook] = []
        for key, hook in _global_backward_hooks.items():
            (last if key in _global_backward_hooks_on_last_node else whole).append(hook)
        (whole if self._is_full_backward_hook else last).extend(self._backward_hooks.values())
        return whole, last

    def _get_backward_pre_hooks(self) -> list[Hook]:
        return [*_global_backward_pre_hooks.values(), *self._backward_pre_hooks.values()]

    def _call_impl(self, /, *args: Any, **kwargs: Any) -> Any:
        call = _HookedCall(self, args, kwargs)
        try:
            return call.run()
        except Exception:
            call.run_owed_hooks()
            raise


class _HookedCall:
    """One forward pass through a module's hooks, any of which may replace the arguments or the output."""

    def __init__(self, module: Hookable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.module = module
        self.args = args
        self.kwargs = kwargs
        self.output: Any = None
        self.called: set[int] = set()

    def run(self) -> Any:
        module = self.module
        for key, hook in [*_global_forward_pre_hooks.items(), *module._forward_pre_hooks.items()]:
            self._run_pre_hook(key, hook)

        whole_hooks, last_node_hooks = module._get_backward_hooks()
        pre_hooks = module._get_backward_pre_hooks()
        taps = BackwardTaps(module, pre_hooks, whole_hooks) if pre_hooks or whole_hooks else None
        if taps:
            self.args = taps.tap_inputs(self.args)

        self.output = module.forward(*self.args, **self.kwargs)
        for key, hook in self._forward_hooks():
            self._run_forward_hook(key, hook)

        if taps:
            self.output = taps.tap_outputs(self.output)
        for hook in last_node_hooks:
            hook_last_node(self.output, functools.partial(hook, module))
        return self.output

    def run_owed_hooks(self) -> None:
        """After a failure, run the `always_call` hooks that were not reached."""
        for key, hook in self._forward_hooks():
            always = key in self.module._forward_hooks_always_called or key in _global_forward_hooks_always_called
            if always and key not in self.called:
                try:
                    self._run_forward_hook(key, hook)
                except Exception as error:
                    warnings.warn(f"An always_call forward hook also failed: {error!r}", stacklevel=2)

    def _forward_hooks(self) -> list[tuple[int, Hook]]:
        return [*_global_forward_hooks.items(), *self.module._forward_hooks.items()]

    def _run_pre_hook(self, key: int, hook: Hook) -> None:
        if key not in self.module._forward_pre_hooks_with_kwargs:
            args = hook(self.module, self.args)
            if args is not None:
                self.args = args if isinstance(args, tuple) else (args,)
        elif (pair := hook(self.module, self.args, self.kwargs)) is not None:
            if not isinstance(pair, tuple) or len(pair) != 2:
                raise RuntimeError(
                    f"forward pre-hook must return None or a tuple of (new_args, new_kwargs), but got {pair}."
                )
            self.args, self.kwargs = pair

    def _run_forward_hook(self, key: int, hook: Hook) -> None:
        self.called.add(key)
        if key in self.module._forward_hooks_with_kwargs or key in _global_forward_hooks_with_kwargs:
            output = hook(self.module, self.args, self.kwargs, self.output)
        else:
            output = hook(self.module, self.args, self.output)
        if output is not None:
            self.output = output
