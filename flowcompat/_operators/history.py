"""A tensor's autograd attributes and methods."""

from __future__ import annotations

import collections
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from flowcompat._core.autograd import entry, graph
from flowcompat._core.autograd.graph import HookHandle, grad_fn, history, hooks_of, requires_grad
from flowcompat._core.dispatch import composite, export, public
from flowcompat._core.tensor import Tensor, alias


def _set_requires_grad(input: Tensor, wanted: bool) -> None:
    if not isinstance(wanted, bool):
        raise RuntimeError(f"requires_grad must be a bool, not {type(wanted).__name__}")
    if grad_fn(input) is not None:
        if wanted:
            return
        raise RuntimeError(
            "you can only change requires_grad flags of leaf variables. If you want to use a computed variable in a "
            "subgraph that doesn't require differentiation use var_no_grad = var.detach()."
        )
    if wanted and not (input.dtype.is_floating_point or input.dtype.is_complex):
        raise RuntimeError(f"only Tensors of floating point and complex dtype can require gradients, not {input.dtype}")
    input._requires_grad = wanted
    if input._autograd is not None:
        input._autograd.restriction = ""


def _get_grad(input: Tensor) -> Tensor | None:
    record = input._autograd
    if record is None:
        return None
    if record.grad is None and record.node is not None and not record.retains_grad:
        message = "The .grad attribute of a Tensor that is not a leaf Tensor is being accessed; backward won't fill it."
        warnings.warn(f"{message} Call .retain_grad() on the tensor if you need it.", stacklevel=2)
    return record.grad


def _set_grad(input: Tensor, grad: Tensor | None = None) -> None:
    if grad is not None:
        if not isinstance(grad, Tensor):
            raise TypeError(f"assigned grad expected to be a Tensor or None but got grad of type {type(grad).__name__}")
        if grad is input:
            raise RuntimeError("can't assign Variable as its own grad")
        for fact in ("dtype", "device", "shape"):
            if getattr(grad, fact) != getattr(input, fact):
                raise RuntimeError(
                    f"attempting to assign a gradient with {fact} '{getattr(grad, fact)}' "
                    f"to a tensor with {fact} '{getattr(input, fact)}'"
                )
    history(input).grad = grad


def _get_data(input: Tensor) -> Tensor:
    data = alias(input)
    data._counter = None
    return data


def _set_data(input: Tensor, data: Tensor) -> None:
    if not isinstance(data, Tensor):
        raise TypeError(f"Variable data has to be a tensor, but got {type(data).__name__}")
    if input._requires_grad and not (data.dtype.is_floating_point or data.dtype.is_complex):
        raise RuntimeError("data set to a tensor that requires gradients must be floating point or complex dtype")
    if data.is_meta != input.is_meta:
        raise RuntimeError(
            "Attempted to call `variable.set_data(tensor)`, but `variable` and `tensor` have incompatible tensor type."
        )
    input._take_data(data)
    if input._base is not None and input._base._storage is not input._storage:
        input._base = None


def _recorded(field: str) -> property:
    def get(input: Tensor) -> Any:
        return getattr(input._autograd or graph.History, field)

    return property(get, lambda input, value: setattr(history(input), field, value))


_PROPERTIES = {
    "requires_grad": property(requires_grad, _set_requires_grad),
    "grad": property(_get_grad, _set_grad, _set_grad),
    "_grad": property(_recorded("grad").fget, _set_grad),
    "grad_fn": property(grad_fn),
    "is_leaf": property(lambda input: grad_fn(input) is None),
    "data": property(public(_get_data, "data"), _set_data),
    "output_nr": _recorded("output_nr"),
    "retains_grad": _recorded("retains_grad"),
    "_backward_hooks": _recorded("hooks"),
    "_post_accumulate_grad_hooks": _recorded("accumulated_hooks"),
}
for _name, _property in _PROPERTIES.items():
    export(_property, [_name], ["Tensor"])


@composite("Tensor")
def requires_grad_(input: Tensor, requires_grad: bool = True) -> Tensor:
    """Choose whether autograd records ops on this tensor."""
    _set_requires_grad(input, requires_grad)
    return input


@composite("torch", "Tensor")
def detach(input: Tensor) -> Tensor:
    """The same elements, with no history."""
    return alias(input)


@composite("torch", "Tensor")
def detach_(input: Tensor) -> Tensor:
    """Forget how this tensor was made."""
    if input._base is not None:
        raise RuntimeError("Can't detach views in-place. Use detach() instead.")
    graph.set_history(input, None, 0)
    return input


@composite("Tensor")
def backward(
    input: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    """Add this tensor's gradient to the `.grad` of every leaf, or of `inputs` alone."""
    entry.backward(input, None if gradient is None else [gradient], retain_graph, create_graph, inputs)


def _need_grad(input: Tensor, action: str) -> None:
    if not requires_grad(input):
        raise RuntimeError(f"cannot {action} on a tensor that doesn't require gradient")


@composite("Tensor")
def retain_grad(input: Tensor) -> None:
    """Have backward fill `.grad` of this tensor although it is no leaf."""
    _need_grad(input, "retain_grad")
    node = grad_fn(input)
    if node is not None:
        record = history(input)
        record.retains_grad = True
        node.retained = {**(node.retained or {}), record.output_nr: weakref.ref(input)}


@composite("Tensor")
def register_hook(input: Tensor, hook: Callable[[Tensor], Tensor | None]) -> HookHandle:
    """Call `hook` on this tensor's gradient; what it returns replaces that."""
    _need_grad(input, "register a hook")
    return HookHandle(hooks_of(input), hook)


@composite("Tensor")
def register_post_accumulate_grad_hook(input: Tensor, hook: Callable[[Tensor], None]) -> HookHandle:
    """Call `hook` on this leaf once backward has updated its `.grad`."""
    _need_grad(input, "register a hook")
    if grad_fn(input) is not None:
        raise RuntimeError("post accumulate grad hooks cannot be registered on non-leaf tensors")
    record = history(input)
    if record.accumulated_hooks is None:
        record.accumulated_hooks = collections.OrderedDict()
    return HookHandle(record.accumulated_hooks, hook)


@composite("torch", "Tensor")
def is_inference(input: Tensor) -> bool:
    """False: `inference_mode` makes ordinary tensors here."""
    return False


@composite("Tensor")
def _is_view(input: Tensor) -> bool:
    return input._base is not None
