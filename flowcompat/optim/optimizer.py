"""The base class of optimizers: parameter groups, state dicts and hooks."""

from __future__ import annotations

import collections
import copy
import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.utils.hooks import RemovableHandle

ParamsT: TypeAlias = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]
StateDict: TypeAlias = dict[str, Any]
Hook: TypeAlias = Callable[..., Any]
Hooks: TypeAlias = "collections.OrderedDict[int, Hook]"

_global_optimizer_pre_hooks: Hooks = collections.OrderedDict()
_global_optimizer_post_hooks: Hooks = collections.OrderedDict()


class _RequiredParameter:
    """The default of an option that every parameter group must give."""

    def __repr__(self) -> str:
        return "<required parameter>"


required = _RequiredParameter()


def _register(hooks: Hooks, hook: Hook, prepend: bool = False) -> RemovableHandle:
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    hooks.move_to_end(handle.id, last=not prepend)
    return handle


def register_optimizer_step_pre_hook(hook: Hook) -> RemovableHandle:
    """Call `hook(optimizer, args, kwargs)` before the step of any optimizer."""
    return _register(_global_optimizer_pre_hooks, hook)


def register_optimizer_step_post_hook(hook: Hook) -> RemovableHandle:
    """Call `hook(optimizer, args, kwargs)` after the step of any optimizer."""
    return _register(_global_optimizer_post_hooks, hook)


def _use_grad_for_differentiable(func: Hook) -> Hook:
    """Run a step with autograd on only if the optimizer is `differentiable`."""

    @functools.wraps(func)
    def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        with flow.set_grad_enabled(self.defaults.get("differentiable", False)):
            return func(self, *args, **kwargs)

    return step


def _default_to_fused_or_foreach(params: Any, differentiable: bool, use_fused: bool = False) -> tuple[bool, bool]:
    """For third-party optimizers: neither form, since a `_foreach_` op here is no quicker than their own loop."""
    return False, False


def _get_capturable_supported_devices(supports_xla: bool = True) -> list[str]:
    return ["cuda"]


def _get_value(x: Any) -> Any:
    return x.item() if isinstance(x, Tensor) else x


def _get_scalar_dtype(is_fused: bool | None = None) -> Any:
    """The dtype of step counters."""
    return flow.float64 if flow.get_default_dtype() is flow.float64 and not is_fused else flow.float32


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _state_for(param: Tensor, value: Any, key: Any = None) -> Any:
    """Loaded state, with its tensors on the parameter's device and in its dtype."""
    if isinstance(value, Tensor):
        if key == "step":
            return value
        return value.to(param.device, param.dtype if param.is_floating_point() else value.dtype)
    if isinstance(value, dict):
        return {name: _state_for(param, member, name) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_state_for(param, member) for member in value)
    return value


class Optimizer:
    """Holds groups of parameters with their options, and state for each parameter. Subclasses write `step`."""

    _optimizer_step_pre_hooks: Hooks
    _optimizer_step_post_hooks: Hooks
    _optimizer_state_dict_pre_hooks: Hooks
    _optimizer_state_dict_post_hooks: Hooks
    _optimizer_load_state_dict_pre_hooks: Hooks
    _optimizer_load_state_dict_post_hooks: Hooks

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise TypeError(
                "params argument given to the optimizer should be an iterable of Tensors or dicts, but got a tensor"
            )
        self.defaults = defaults
        self.state: dict[Any, Any] = collections.defaultdict(dict)
        self.param_groups: list[dict[str, Any]] = []
        self._opt_called = False
        self._prepare_hooks()
        given: list[Any] = list(params)
        if not given:
            raise ValueError("optimizer got an empty parameter list")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def _prepare_hooks(self) -> None:
        for name in Optimizer.__annotations__:
            vars(self).setdefault(name, collections.OrderedDict())
        cls: Any = type(self)
        if not getattr(cls.step, "hooked", False):
            cls.step = self.profile_hook_step(cls.step)
            cls.step.hooked = True

    @staticmethod
    def profile_hook_step(func: Hook) -> Hook:
        """Surround a `step` method with the calls of the step hooks."""

        @functools.wraps(func)
        def step(*args: Any, **kwargs: Any) -> Any:
            self = args[0]
            self._opt_called = True
            for hook in (*_global_optimizer_pre_hooks.values(), *self._optimizer_step_pre_hooks.values()):
                replaced = hook(self, args, kwargs)
                if isinstance(replaced, tuple) and len(replaced) == 2:
                    args, kwargs = replaced
                elif replaced is not None:
                    raise RuntimeError(f"{hook} must return None or a tuple of (new_args, new_kwargs), not {replaced}")
            loss = func(*args, **kwargs)
            for hook in (*self._optimizer_step_post_hooks.values(), *_global_optimizer_post_hooks.values()):
                hook(self, args, kwargs)
            return loss

        return step

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("defaults", "state", "param_groups")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._prepare_hooks()
        self.defaults.setdefault("differentiable", False)

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for index, group in enumerate(self.param_groups):
            options = [f"    {key}: {group[key]}" for key in sorted(group) if key != "params"]
            lines += [*([""] if index else []), f"Parameter Group {index}", *options]
        return "\n".join([*lines, ")"])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters once; `closure` evaluates the loss and its gradients afresh."""
        raise NotImplementedError(f"{type(self).__name__} should implement step")

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the parameters' gradients, or fill them with zeros."""
        for param in _parameters_of(self):
            grad = param.grad
            if grad is None:
                continue
            if set_to_none:
                param.grad = None
            else:
                (grad.requires_grad_(False) if grad.grad_fn is None else grad.detach_()).zero_()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Start optimizing more parameters, with the defaults for any option that the group leaves out."""
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        given = param_group["params"]
        if isinstance(given, set):
            raise TypeError("optimizer parameters need to be organized in ordered collections: use a list, not a set")
        entries = [given] if isinstance(given, Tensor) else list(given)
        names = [entry[0] for entry in entries if isinstance(entry, tuple)]
        params = param_group["params"] = [entry[1] if isinstance(entry, tuple) else entry for entry in entries]
        if names:
            param_group["param_names"] = names
        named_before = {"param_names" in group for group in self.param_groups}
        if (names and len(names) != len(params)) or named_before - {"param_names" in param_group}:
            raise ValueError("all optimizer params and param groups should be with/without names, but some of each are")
        self._check_new_parameters(params)
        for name, default in self.defaults.items():
            if param_group.setdefault(name, default) is required:
                raise ValueError(f"parameter group didn't specify a value of required optimization parameter {name}")
        self.param_groups.append(param_group)

    def _check_new_parameters(self, params: list[Any]) -> None:
        for param in params:
            if not isinstance(param, Tensor):
                raise TypeError(f"optimizer can only optimize Tensors, but one of the params is {type(param).__name__}")
            if not (param.is_leaf or param.retains_grad or self.defaults.get("differentiable")):
                raise ValueError("can't optimize a non-leaf Tensor")
        distinct = set(map(id, params))
        if len(distinct) < len(params):
            warnings.warn("optimizer contains a parameter group with duplicate parameters", stacklevel=4)
        if not distinct.isdisjoint(map(id, _parameters_of(self))):
            raise ValueError("some parameters appear in more than one parameter group")

    def _through(self, hooks: Hooks, state_dict: StateDict) -> StateDict:
        for hook in hooks.values():
            replaced = hook(self, state_dict)
            state_dict = state_dict if replaced is None else replaced
        return state_dict

    def state_dict(self) -> StateDict:
        """The options and state, with each parameter replaced by its position. Tensors are not copied."""
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        positions: dict[int, int] = {}
        groups = []
        for group in self.param_groups:
            start = len(positions)
            numbers = [positions.setdefault(id(param), start + offset) for offset, param in enumerate(group["params"])]
            groups.append({**{key: group[key] for key in group if key != "params"}, "params": numbers})
        state = {positions[id(key)] if isinstance(key, Tensor) else key: value for key, value in self.state.items()}
        return self._through(self._optimizer_state_dict_post_hooks, {"state": state, "param_groups": groups})

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Take the options and state from a `state_dict`, matching parameters by position."""
        state_dict = self._through(self._optimizer_load_state_dict_pre_hooks, state_dict.copy())
        groups = copy.deepcopy(state_dict["param_groups"])
        if len(groups) != len(self.param_groups):
            raise ValueError("loaded state dict has a different number of parameter groups")
        params: dict[Any, Tensor] = {}
        for loaded, live in zip(groups, self.param_groups):
            if len(loaded["params"]) != len(live["params"]):
                raise ValueError(
                    "loaded state dict contains a parameter group that doesn't match the size of optimizer's group"
                )
            params.update(zip(loaded["params"], live["params"]))
            loaded["params"] = live["params"]
            if "param_names" in live:
                loaded.setdefault("param_names", live["param_names"])
        state: dict[Any, Any] = collections.defaultdict(dict)
        for key, value in state_dict["state"].items():
            state[params.get(key, key)] = _state_for(params[key], value) if key in params else value
        self.__setstate__({"state": state, "param_groups": groups})
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)

    def register_step_pre_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` before each step; it may return new `(args, kwargs)`."""
        return _register(self._optimizer_step_pre_hooks, hook)

    def register_step_post_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` after each step."""
        return _register(self._optimizer_step_post_hooks, hook)

    def register_state_dict_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer)` before `state_dict`."""
        return _register(self._optimizer_state_dict_pre_hooks, hook, prepend)

    def register_state_dict_post_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` on what `state_dict` made; it may return a replacement."""
        return _register(self._optimizer_state_dict_post_hooks, hook, prepend)

    def register_load_state_dict_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` before loading; it may return a replacement."""
        return _register(self._optimizer_load_state_dict_pre_hooks, hook, prepend)

    def register_load_state_dict_post_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer)` after loading."""
        return _register(self._optimizer_load_state_dict_post_hooks, hook, prepend)

    @staticmethod
    def _group_tensors_by_device_and_dtype(tensorlistlist: list[list[Any]], with_indices: bool = False) -> Any:
        """Split parallel lists by the device and dtype of the first list's tensors."""
        places = collections.defaultdict(list)
        for index, tensor in enumerate(tensorlistlist[0]):
            places[tensor.device, tensor.dtype].append(index)
        return {
            key: ([[each[i] for i in indices] if each else [] for each in tensorlistlist], indices * with_indices)
            for key, indices in places.items()
        }
