"""Weights that a forward pre-hook derives from other parameters: weight norm, spectral norm and pruning."""

from __future__ import annotations

from typing import Any

from flowcompat._core.tensor import Tensor
from flowcompat.nn.modules.module import Module
from flowcompat.nn.parameter import is_lazy


def find_hook(module: Module, kind: type, name: str) -> tuple[int, Any] | None:
    """The key and the pre-hook of type `kind` that derives the tensor `name`, if there is one."""
    for key, hook in module._forward_pre_hooks.items():
        if isinstance(hook, kind) and getattr(hook, "_tensor_name", getattr(hook, "name", None)) == name:
            return key, hook
    return None


def remove_hook(module: Module, kind: type, name: str, label: str) -> None:
    """Let the hook that derives `name` put an ordinary parameter back, and unregister it."""
    found = find_hook(module, kind, name)
    if found is None:
        raise ValueError(f"{label} of '{name}' not found in {module}")
    key, hook = found
    hook.remove(module)
    del module._forward_pre_hooks[key]


def weight_to_derive(module: Module, kind: type, name: str, label: str) -> Tensor:
    """The parameter `name`, which must have a value and no hook of this kind yet."""
    if find_hook(module, kind, name):
        raise RuntimeError(f"Cannot register two {label} hooks on the same parameter {name}")
    weight = getattr(module, name)
    if weight is None or is_lazy(weight):
        raise ValueError(f"{label} needs an initialised parameter, but `{name}` is {weight}")
    return weight
