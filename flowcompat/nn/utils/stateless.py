"""Calling a module with other tensors in place of its own."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from flowcompat._core.tensor import Tensor
from flowcompat.nn.modules.module import Module

__all__ = ["functional_call"]


def _with_tied_names(own: dict[str, Tensor], given: dict[str, Tensor]) -> dict[str, Tensor]:
    """`given`, extended to every other name by which the module knows a replaced tensor."""
    names_of = defaultdict(list)
    for name, tensor in own.items():
        names_of[id(tensor)].append(name)
    extended = dict(given)
    for names in names_of.values():
        values = {id(given[name]): given[name] for name in names if name in given}
        if len(values) > 1:
            raise ValueError(f"functional_call got multiple values for keys {sorted(names)}, which are tied.")
        for value in values.values():
            extended.update(dict.fromkeys(names, value))
    return extended


def _slot(module: Module, path: str) -> tuple[dict[str, Any], str]:
    """The dict that holds the tensor at `path`, or would hold it, and its key there."""
    parent, _, name = path.rpartition(".")
    owner = module.get_submodule(parent)
    for registry in (owner._parameters, owner._buffers):
        if name in registry:
            return registry, name
    if not isinstance(getattr(owner, name, None), Tensor | None):
        raise TypeError(f"attribute `{path}` is not an instance of torch.Tensor")
    return owner.__dict__, name


@contextlib.contextmanager
def _reparametrize_module(
    module: Module, parameters_and_buffers: dict[str, Tensor], tie_weights: bool = False, strict: bool = False
) -> Iterator[None]:
    """A block in which the module holds the given tensors. What it reassigns meanwhile is written to the given dict."""
    own = dict(
        itertools.chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False))
    )
    given = _with_tied_names(own, parameters_and_buffers) if tie_weights else parameters_and_buffers
    if strict and given.keys() != own.keys():
        raise RuntimeError(
            f"Error(s) in reparametrizing for {module._get_name()}:\n"
            f"\tUnexpected key(s): {sorted(given.keys() - own.keys())}.\n"
            f"\tMissing key(s): {sorted(own.keys() - given.keys())}."
        )
    for path, tensor in given.items():
        if not isinstance(tensor, Tensor | None):
            raise TypeError(f"The value for `{path}` is not an instance of torch.Tensor, but {type(tensor).__name__}")

    slots = {path: _slot(module, path) for path in given}
    saved = [(holder, name, name in holder, holder.get(name)) for holder, name in slots.values()]
    for path, (holder, name) in slots.items():
        holder[name] = given[path]
    try:
        yield
    finally:
        for path, (holder, name) in slots.items():
            if path in parameters_and_buffers and holder.get(name, given[path]) is not given[path]:
                parameters_and_buffers[path] = holder[name]
        for holder, name, existed, value in saved:
            if existed:
                holder[name] = value
            else:
                holder.pop(name, None)


def functional_call(
    module: Module,
    parameters_and_buffers: dict[str, Tensor],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """`module(*args, **kwargs)` with the given tensors, by dotted path, standing in for its own."""
    if not isinstance(args, tuple):
        args = () if args is None else (args,)
    with _reparametrize_module(module, parameters_and_buffers, tie_weights, strict):
        return module(*args, **(kwargs or {}))
