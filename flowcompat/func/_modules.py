"""Modules as pure functions of their state."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import flowcompat
from flowcompat._core.tensor import Tensor

State = dict[str, Tensor]


def functional_call(
    module: Any,
    parameter_and_buffer_dicts: State | Sequence[State],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Call `module` with the given tensors in place of its own parameters and buffers."""
    state = parameter_and_buffer_dicts
    if not isinstance(state, dict):
        if not isinstance(state, (tuple, list)) or not all(isinstance(each, Mapping) for each in state):
            raise ValueError(f"Expected parameter_and_buffer_dicts to be a dict or a list of dicts, not {type(state)}")
        counts = collections.Counter(name for each in state for name in each)
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise ValueError(f"{repeated} appeared in multiple dictionaries; behavior of functional call is ambiguous")
        state = {name: tensor for each in state for name, tensor in each.items()}
    stateless = flowcompat.nn.utils.stateless
    return stateless.functional_call(module, state, args, kwargs, tie_weights=tie_weights, strict=strict)


def _stacked(states: Sequence[State]) -> State:
    stacks = {name: flowcompat.stack([state[name] for state in states]) for name in states[0]}
    return {name: stack.detach().requires_grad_(stack.requires_grad) for name, stack in stacks.items()}


def stack_module_state(models: Sequence[Any]) -> tuple[State, State]:
    """The parameters and the buffers of like modules, each stacked into a new leaf, ready for `vmap`."""
    if not models:
        raise RuntimeError("stack_module_state: Expected at least one model, got 0.")
    if len({(type(model), model.training) for model in models}) > 1:
        raise RuntimeError("stack_module_state: Expected all models to have the same class and training/eval mode.")
    parameters = _stacked([dict(model.named_parameters()) for model in models])
    return parameters, _stacked([dict(model.named_buffers()) for model in models])


def replace_all_batch_norm_modules_(root: Any) -> Any:
    """Make every batch norm in `root` stop keeping running statistics, which `vmap` could not update."""
    for module in root.modules():
        if isinstance(module, flowcompat.nn.modules.batchnorm._BatchNorm):
            module.running_mean = module.running_var = module.num_batches_tracked = None
            module.track_running_stats = False
    return root
