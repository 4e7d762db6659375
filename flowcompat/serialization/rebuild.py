"""The functions that a torch pickle calls to make its tensors. Their arguments come from the file."""

from __future__ import annotations

import reprlib
from collections.abc import Callable
from typing import Any

import flowcompat as flow
from flowcompat.serialization.errors import Malformed, Unsupported
from flowcompat.serialization.stored import Geometry, LazyTensor, StoredStorage
from flowcompat.storage import TypedStorage


def set_attributes(target: Any, state: Any) -> None:
    """Restore an object's saved attributes, none of which may stand in for a method."""
    if not isinstance(state, dict):
        raise Malformed(f"a {type(target).__name__} has a {type(state).__name__} for its attributes")
    for name in dict.keys(state):
        if not isinstance(name, str) or name.startswith("__") or callable(getattr(type(target), name, None)):
            raise Malformed(f"it tries to replace {reprlib.repr(name)} on a {type(target).__name__}")
    restore = getattr(type(target), "__setstate__", None)
    if restore is None or isinstance(target, flow.Tensor):
        vars(target).update(state)
    else:
        restore(target, state)


def tensor_v1(storage: Any, offset: Any, shape: Any, stride: Any) -> Any:
    """Make a tensor as files before torch 0.4 describe it."""
    return tensor_v2(storage, offset, shape, stride, False, None)


def tensor_v2(
    storage: Any, offset: Any, shape: Any, stride: Any, requires_grad: Any, hooks: Any, flags: Any = None
) -> Any:
    """Make a tensor of its storage's dtype."""
    dtype = getattr(storage, "dtype", flow.uint8)
    return tensor_v3(storage, offset, shape, stride, requires_grad, hooks, dtype, flags)


def tensor_v3(
    storage: Any, offset: Any, shape: Any, stride: Any, requires_grad: Any, hooks: Any, dtype: Any, flags: Any = None
) -> Any:
    """Make a tensor of any dtype. Writers always leave `hooks` empty."""
    geometry = Geometry.checked(dtype, offset, shape, stride)
    if isinstance(storage, StoredStorage):
        lazy = storage.tensor(geometry)
        return lazy.derive(tuple(flags), lambda tensor: _apply_flags(tensor, flags)) if flags else lazy
    if not isinstance(storage, (TypedStorage, flow.UntypedStorage)):
        raise Malformed(f"a tensor has a {type(storage).__name__} for its storage")
    tensor = geometry.view(storage.untyped())
    if flags:
        tensor = _apply_flags(tensor, flags)
    return tensor.requires_grad_() if requires_grad else tensor


def _apply_flags(tensor: flow.Tensor, flags: dict[str, bool]) -> flow.Tensor:
    """Carry out the conjugation or negation that torch had left pending."""
    if flags.get("conj"):
        tensor = tensor.conj().resolve_conj()
    return -tensor if flags.get("neg") else tensor


def meta_tensor(dtype: Any, shape: Any, stride: Any, requires_grad: Any) -> flow.Tensor:
    """Make a tensor that was saved without data."""
    geometry = Geometry.checked(dtype, 0, shape, stride)
    return geometry.view(flow.UntypedStorage(geometry.span, device="meta")).requires_grad_(bool(requires_grad))


def parameter(data: Any, requires_grad: Any = True, hooks: Any = None) -> Any:
    """Make a parameter."""
    if isinstance(data, LazyTensor):
        return data
    if not isinstance(data, flow.Tensor):
        raise Malformed(f"a parameter has a {type(data).__name__} for its data")
    return flow.nn.Parameter(data, bool(requires_grad))


def parameter_with_state(data: Any, requires_grad: Any, hooks: Any, state: Any) -> Any:
    """Make a parameter that carries attributes."""
    return _with_state(parameter(data, requires_grad), state)


def tensor_of_type(make: Any, kind: Any, arguments: Any, state: Any) -> Any:
    """Make a tensor that carries attributes, or is of a subclass."""
    if not any(make is known for known in (tensor_v2, tensor_v3, meta_tensor)):
        raise Unsupported("it holds a tensor subclass of a kind that flowcompat cannot rebuild")
    tensor = make(*arguments)
    if isinstance(tensor, LazyTensor):
        return tensor
    if not (isinstance(kind, type) and issubclass(kind, flow.Tensor)):
        raise Malformed(f"a tensor has {reprlib.repr(kind)} for its class")
    if kind is not flow.Tensor:
        tensor = tensor.detach().as_subclass(kind).requires_grad_(tensor.requires_grad)
    return _with_state(tensor, state)


def _with_state(tensor: Any, state: Any) -> Any:
    if isinstance(tensor, LazyTensor) or state is None:
        return tensor
    restore = getattr(type(tensor), "__setstate__", None)
    if restore is not getattr(flow.Tensor, "__setstate__", None):
        tensor.__setstate__(state)
    else:
        set_attributes(tensor, state)
    return tensor


def layout(name: Any) -> flow.layout:
    """Return the layout that prints as `name`."""
    found = getattr(flow, name.removeprefix("torch."), None)
    if not isinstance(found, flow.layout):
        raise Unsupported(f"it holds tensors of layout {name}, which flowcompat lacks")
    return found


def lacking(kind: str, remedy: str) -> Callable[..., Any]:
    """Return a stand-in that refuses a kind of tensor that flowcompat does not have."""

    def refuse(*arguments: Any) -> Any:
        raise Unsupported(f"it holds {kind} tensors, which flowcompat lacks. Under PyTorch, save {remedy} instead")

    return refuse
