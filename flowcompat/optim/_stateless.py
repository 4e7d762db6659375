"""Run an optimizer on tensors other than its own."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

from flowcompat.optim.optimizer import Optimizer, StateDict


@contextlib.contextmanager
def swap_in_optimizer_params_and_state(
    optimizer: Optimizer, swapin_parameters: Any, swapin_optim_state: StateDict
) -> Iterator[None]:
    """For a block, have `optimizer` work in place on these parameters and on the tensors of this state dict."""
    params = list(swapin_parameters.values() if isinstance(swapin_parameters, dict) else swapin_parameters)
    groups = swapin_optim_state["param_groups"]
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if sizes != [len(group["params"]) for group in groups] or sum(sizes) != len(params):
        raise RuntimeError(f"the parameters and state to swap in must fit the optimizer's groups, of sizes {sizes}")
    by_number = dict(zip((number for group in groups for number in group["params"]), params))
    state = {by_number[number]: dict(entry) for number, entry in swapin_optim_state["state"].items()}
    own = optimizer.state, optimizer.param_groups
    optimizer.state = collections.defaultdict(dict, state)
    optimizer.param_groups = [{**group, "params": [by_number[each] for each in group["params"]]} for group in groups]
    try:
        yield
    finally:
        optimizer.state, optimizer.param_groups = own
