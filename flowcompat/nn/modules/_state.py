"""The part of `Module` that writes and reads state dicts."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flowcompat as flow
from flowcompat import __future__ as switches
from flowcompat._core.tensor import Tensor
from flowcompat.nn.modules._hooks import Hook, Hooks, add_hook
from flowcompat.nn.modules._tree import Tree
from flowcompat.nn.parameter import Parameter, is_lazy
from flowcompat.utils.hooks import RemovableHandle

_EXTRA_STATE_KEY_SUFFIX = "_extra_state"

StateDict = dict[str, Any]


class _IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if self.missing_keys or self.unexpected_keys:
            return f"_IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"
        return "<All keys matched successfully>"


class _WrappedHook:
    """A hook that may be handed its module first. The module is held weakly, and copied along with the hook."""

    def __init__(self, hook: Hook, module: Stateful | None = None) -> None:
        self.__setstate__({"hook": hook, "module": module})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.module is not None:
            args = (self.module(), *args)
        return self.hook(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {"hook": self.hook, "with_module": self.with_module, "module": self.module and self.module()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.hook = state["hook"]
        self.with_module = state.get("module") is not None
        self.module = weakref.ref(state["module"]) if self.with_module else None


def _edit_in_place(hook: Hook, *args: Any) -> None:
    if hook(*args) is not None:
        raise RuntimeError("state_dict post-hook must return None")


def _overrides(module: Stateful, method: str) -> bool:
    return getattr(type(module), method) is not getattr(Stateful, method)


def _group_by_head(state: StateDict, prefix: str) -> dict[str, StateDict]:
    """Split the entries by the name that follows `prefix`, so that loading is linear in the number of keys."""
    groups: dict[str, StateDict] = defaultdict(dict)
    for key, value in state.items():
        groups[key[len(prefix) :].partition(".")[0]][key] = value
    return groups


def _persistent_tensors(module: Stateful) -> dict[str, Tensor]:
    buffers = {name: value for name, value in module._buffers.items() if name not in module._non_persistent_buffers_set}
    return {name: value for name, value in {**module._parameters, **buffers}.items() if value is not None}


def _load_tensor(module: Stateful, name: str, key: str, current: Tensor, given: Any, assign: bool) -> str | None:
    """Load one entry, or say why that cannot be done."""
    if not isinstance(given, Tensor):
        return (
            f'While copying the parameter named "{key}", expected torch.Tensor or Tensor-like object '
            f"from checkpoint but received {type(given)}"
        )
    if is_lazy(current) and is_lazy(given):
        return None
    if not is_lazy(current):
        if current.ndim == 0 and given.shape == (1,):
            given = given[0]
        if given.shape != current.shape:
            return (
                f"size mismatch for {key}: copying a param with shape {given.shape} from checkpoint, "
                f"the shape in current model is {current.shape}."
            )
    if current.is_meta and not given.is_meta and not assign:
        warnings.warn(
            f"for {key}: copying from a non-meta parameter in the checkpoint to a meta parameter in the current "
            "model, which is a no-op. Pass `assign=True` to use the checkpoint's tensors.",
            stacklevel=2,
        )
    try:
        with flow.no_grad():
            if assign:
                _adopt(module, name, current, given)
            else:
                current.copy_(given)
    except (RuntimeError, TypeError, ValueError) as error:
        return f'While copying the parameter named "{key}", an exception occurred : {error.args}.'
    return None


def _adopt(module: Stateful, name: str, current: Tensor, given: Tensor) -> None:
    swap = switches.get_swap_module_params_on_conversion()
    if swap:
        given = given.detach()
    if isinstance(current, Parameter):
        if not isinstance(given, Parameter):
            given = Parameter(given, requires_grad=False)
        given.requires_grad_(current.requires_grad)
    if swap:
        flow.utils.swap_tensors(current, given)
    else:
        setattr(module, name, given)


def _load_tree(
    module: Stateful,
    state: StateDict,
    prefix: str,
    metadata_at: Callable[[str], dict[str, Any]],
    keys: _IncompatibleKeys,
    errors: list[str],
) -> None:
    module._load_from_state_dict(state, prefix, metadata_at(prefix[:-1]), True, *keys, errors)
    groups = _group_by_head(state, prefix)
    for name, child in module._modules.items():
        if child is not None:
            child_prefix = f"{prefix}{name}."
            group = groups[name.partition(".")[0]]
            child_state = {key: value for key, value in group.items() if key.startswith(child_prefix)}
            _load_tree(child, child_state, child_prefix, metadata_at, keys, errors)
    for hook in tuple(module._load_state_dict_post_hooks.values()):
        if hook(module, keys) is not None:
            raise AssertionError("A load_state_dict post-hook must return None; edit the key lists in place.")


def _explain_mismatch(module: Stateful, given: Mapping[str, Any], keys: _IncompatibleKeys, errors: list[str]) -> str:
    from flowcompat.serialization.mismatch import explain  # Needed only on failure, so kept out of start-up.

    return "\n\t" + explain(module.state_dict(), given, *keys, errors).lstrip()


class Stateful(Tree):
    """`state_dict` and `load_state_dict`, with the hooks and per-module methods that customise them."""

    _version = 1  # Stored in the state dict's metadata, so that a layer can read checkpoints of its older layouts.
    _state_dict_pre_hooks: Hooks
    _state_dict_hooks: Hooks
    _load_state_dict_pre_hooks: Hooks
    _load_state_dict_post_hooks: Hooks

    def register_state_dict_pre_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(module, prefix, keep_vars)` before this module's state is collected."""
        return add_hook(self._state_dict_pre_hooks, hook)

    def register_state_dict_post_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(module, state_dict, prefix, local_metadata)` afterwards, to edit the dict in place."""
        return add_hook(self._state_dict_hooks, functools.partial(_edit_in_place, hook))

    def _register_state_dict_hook(self, hook: Hook) -> RemovableHandle:
        return add_hook(self._state_dict_hooks, hook)

    def register_load_state_dict_pre_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook` with the module and the arguments of `_load_from_state_dict`, before loading."""
        return self._register_load_state_dict_pre_hook(hook, with_module=True)

    def _register_load_state_dict_pre_hook(self, hook: Hook, with_module: bool = False) -> RemovableHandle:
        return add_hook(self._load_state_dict_pre_hooks, _WrappedHook(hook, self if with_module else None))

    def register_load_state_dict_post_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(module, incompatible_keys)` after loading; it may edit the two lists."""
        return add_hook(self._load_state_dict_post_hooks, hook)

    def get_extra_state(self) -> Any:
        """Override this to put one more object in the state dict."""
        raise RuntimeError(f"{self._get_name()} does not define get_extra_state()")

    def set_extra_state(self, state: Any) -> None:
        """Override this to take back what `get_extra_state` returned."""
        raise RuntimeError(f"{self._get_name()} does not define set_extra_state()")

    def _save_to_state_dict(self, destination: StateDict, prefix: str, keep_vars: bool) -> None:
        for name, tensor in _persistent_tensors(self).items():
            destination[prefix + name] = tensor if keep_vars or is_lazy(tensor) else tensor.detach()
        if _overrides(self, "get_extra_state"):
            destination[prefix + _EXTRA_STATE_KEY_SUFFIX] = self.get_extra_state()

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> StateDict:
        """Every parameter and persistent buffer by dotted path. The values share memory with the module's."""
        if destination is None:
            destination = OrderedDict()
            destination._metadata = OrderedDict()
        metadata = {"version": self._version}
        getattr(destination, "_metadata", {})[prefix[:-1]] = metadata

        for hook in tuple(self._state_dict_pre_hooks.values()):
            hook(self, prefix, keep_vars)
        self._save_to_state_dict(destination, prefix, keep_vars)
        for name, child in self._modules.items():
            if child is not None:
                child.state_dict(destination=destination, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        for hook in tuple(self._state_dict_hooks.values()):
            replacement = hook(self, destination, prefix, metadata)
            if replacement is not None:
                destination = replacement
        return destination

    def _load_from_state_dict(
        self,
        state_dict: StateDict,
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Load this module's own entries, not its children's, and note what does not fit in the three lists."""
        for hook in tuple(self._load_state_dict_pre_hooks.values()):
            hook(state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)

        tensors = _persistent_tensors(self)
        assign = local_metadata.get("assign_to_params_buffers", False)
        for name, current in tensors.items():
            key = prefix + name
            if key in state_dict and (error := _load_tensor(self, name, key, current, state_dict[key], assign)):
                error_msgs.append(error)

        own_keys = dict.fromkeys(prefix + name for name in tensors)
        if _overrides(self, "set_extra_state"):
            key = prefix + _EXTRA_STATE_KEY_SUFFIX
            own_keys[key] = None
            if key in state_dict:
                self.set_extra_state(state_dict[key])

        if strict:
            missing_keys.extend(key for key in own_keys if key not in state_dict)
            for key in state_dict:
                child, dot, _ = key[len(prefix) :].partition(".")
                if key.startswith(prefix) and key not in own_keys and not (dot and child in self._modules):
                    unexpected_keys.append(key)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> _IncompatibleKeys:
        """Copy values in, or with `assign` adopt the given tensors. With `strict`, the keys must match exactly."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"Expected state_dict to be dict-like, got {type(state_dict)}.")
        metadata = getattr(state_dict, "_metadata", None) or {}
        options = {"assign_to_params_buffers": True} if assign else {}
        keys = _IncompatibleKeys([], [])
        errors: list[str] = []
        _load_tree(self, OrderedDict(state_dict), "", lambda path: {**metadata.get(path, {}), **options}, keys, errors)

        if errors or (strict and any(keys)):
            reported = keys if strict else _IncompatibleKeys([], [])
            explanation = _explain_mismatch(self, state_dict, reported, errors)
            raise RuntimeError(f"Error(s) in loading state_dict for {type(self).__name__}:{explanation}")
        if all(keys) and set(keys.unexpected_keys).issuperset(state_dict):
            explanation = _explain_mismatch(self, state_dict, keys, errors)
            warnings.warn(f"load_state_dict loaded nothing into {type(self).__name__}:{explanation}", stacklevel=2)
        return keys
