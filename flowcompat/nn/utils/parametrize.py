"""Tensors of a module that are computed from other, stored tensors each time they are read."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.nn.modules.container import ModuleDict, ModuleList
from flowcompat.nn.modules.module import Module
from flowcompat.nn.parameter import Parameter

__all__ = [
    "ParametrizationList",
    "cached",
    "is_parametrized",
    "register_parametrization",
    "remove_parametrizations",
    "transfer_parametrizations_and_params",
    "type_before_parametrizations",
]


class _Cache(threading.local):
    values: dict[ParametrizationList, Tensor] | None = None


_cache = _Cache()


@contextlib.contextmanager
def cached() -> Iterator[None]:
    """A block in which each parametrized tensor is computed only once."""
    outer = _cache.values
    _cache.values = {} if outer is None else outer
    try:
        yield
    finally:
        _cache.values = outer


def _register(module: Module, name: str, tensor: Tensor) -> None:
    if isinstance(tensor, Parameter):
        module.register_parameter(name, tensor)
    else:
        module.register_buffer(name, tensor)


def _invert_if_possible(step: Module, value: Any) -> Any:
    if hasattr(step, "right_inverse"):
        with contextlib.suppress(NotImplementedError), flow.no_grad():
            return step.right_inverse(value)
    return value


def _check_like(value: Any, original: Tensor, source: str, fields: Sequence[str] = ("dtype", "shape")) -> None:
    if not isinstance(value, Tensor):
        raise ValueError(f"{source} must return a tensor. Got {type(value).__name__}.")
    for field in fields:
        if getattr(value, field) != getattr(original, field):
            raise ValueError(
                f"{source} may not change the {field} of the tensor, "
                f"from {getattr(original, field)} to {getattr(value, field)}."
            )


def _repoint(stored: Tensor, value: Tensor) -> None:
    """Give `stored` the data of `value`, keeping the object that optimizers know."""
    with flow.no_grad():
        stored.set_(value.detach())


class ParametrizationList(ModuleList):
    """The stored tensors, `original` or `original0` onwards, and the steps that turn them into the visible one."""

    def __init__(self, modules: Sequence[Module], original: Tensor, unsafe: bool = False) -> None:
        if not modules:
            raise ValueError("ParametrizationList requires one or more modules.")
        super().__init__(modules)
        self.unsafe = unsafe
        before = original.detach()
        stored: Any = original
        for step in reversed(modules):
            stored = _invert_if_possible(step, stored)
        self.is_tensor = isinstance(stored, Tensor)
        self.ntensors = len(stored) if isinstance(stored, Sequence) else 1
        parts = self._split(stored)

        if self.is_tensor:
            _check_like(stored, before, "`right_inverse`", ["dtype", "device"])
            _repoint(original, stored)
            _register(self, "original", original)
        else:
            for name, part in parts.items():
                part = Parameter(part, False) if isinstance(original, Parameter) else part
                _register(self, name, part.requires_grad_(original.requires_grad))
        if not unsafe:
            _check_like(self(), before, "Without unsafe=True, a parametrization")

    def _stored_names(self) -> list[str]:
        return ["original"] if self.is_tensor else [f"original{index}" for index in range(self.ntensors)]

    def _split(self, inverse: Any) -> dict[str, Tensor]:
        parts = [inverse] if self.is_tensor else inverse
        if not isinstance(parts, Sequence) or [isinstance(part, Tensor) for part in parts] != [True] * self.ntensors:
            raise ValueError(f"`right_inverse` must return {self.ntensors} tensor(s). Got {type(inverse).__name__}")
        return dict(zip(self._stored_names(), parts))

    def right_inverse(self, value: Tensor) -> None:
        """Set the stored tensors so that the visible one equals `value`."""
        for step in reversed(list(self)):
            if not hasattr(step, "right_inverse"):
                raise RuntimeError(f"parametrization {type(step).__name__} does not implement right_inverse.")
            with flow.no_grad():
                value = step.right_inverse(value)
        for name, part in self._split(value).items():
            _check_like(part, getattr(self, name), "`right_inverse`", ["dtype"])
            _repoint(getattr(self, name), part)

    def forward(self) -> Tensor:
        first, *rest = self
        value = first(*(getattr(self, name) for name in self._stored_names()))
        for step in rest:
            value = step(value)
        return value


def _computed_property(name: str) -> property:
    def read(module: Module) -> Tensor:
        steps = module.parametrizations[name]
        if _cache.values is None:
            return steps()
        if steps not in _cache.values:
            _cache.values[steps] = steps()
        return _cache.values[steps]

    return property(read, lambda module, value: module.parametrizations[name].right_inverse(value))


def _refuse_pickling(module: Module) -> None:
    raise RuntimeError("Serialization of parametrized modules is only supported through state_dict().")


def _deep_copy(module: Module, memo: dict[int, Any]) -> Module:
    twin = memo[id(module)] = object.__new__(type(module))
    twin.__dict__.update(copy.deepcopy(module.__dict__, memo))
    return twin


def _set_class(module: Module, base: type) -> None:
    """Properties live on classes, so give `module` a subclass of `base` with one for each parametrized tensor.

    Copies of a module share that class, so it is replaced and never edited.
    """
    if not module.parametrizations:
        del module.parametrizations
        module.__class__ = base
        return
    members: dict[str, Any] = {name: _computed_property(name) for name in module.parametrizations}
    members.update(__getstate__=_refuse_pickling, __deepcopy__=getattr(base, "__deepcopy__", _deep_copy))
    module.__class__ = type(f"Parametrized{base.__name__}", (base,), members)


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Whether the tensor `tensor_name`, or without a name any tensor of `module`, is parametrized."""
    lists = getattr(module, "parametrizations", None)
    return isinstance(lists, ModuleDict) and (len(lists) > 0 if tensor_name is None else tensor_name in lists)


def type_before_parametrizations(module: Module) -> type:
    """The class that `module` had before anything was parametrized."""
    return type(module).__bases__[0] if is_parametrized(module) else type(module)


def register_parametrization(module: Module, tensor_name: str, parametrization: Module, *, unsafe: bool = False) -> Any:
    """Make `module.<tensor_name>` read as `parametrization` of what it was. `unsafe` lets shape and dtype change."""
    parametrization.train(module.training)
    if is_parametrized(module, tensor_name):
        if not unsafe:
            before = getattr(module, tensor_name)
            after = parametrization(before)
            _check_like(after, before, "Without unsafe=True, a parametrization")
            _check_like(_invert_if_possible(parametrization, after), before, "`right_inverse`")
        module.parametrizations[tensor_name].append(parametrization).unsafe |= unsafe
        return module

    if tensor_name not in module._parameters and tensor_name not in module._buffers:
        raise ValueError(
            f"Module '{module}' does not have a parameter, a buffer, or a parametrized element "
            f"with name '{tensor_name}'"
        )
    steps = ParametrizationList([parametrization], getattr(module, tensor_name), unsafe)
    base = type_before_parametrizations(module)
    if not is_parametrized(module):
        module.parametrizations = ModuleDict()
    delattr(module, tensor_name)
    module.parametrizations._modules[tensor_name] = steps
    _set_class(module, base)
    return module


def remove_parametrizations(module: Module, tensor_name: str, leave_parametrized: bool = True) -> Any:
    """Make the tensor an ordinary one again, holding its present value or else the stored one."""
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"Module {module} does not have a parametrization on {tensor_name}")
    steps = module.parametrizations[tensor_name]
    if steps.is_tensor:
        tensor = steps.original
        if leave_parametrized:
            _repoint(tensor, getattr(module, tensor_name))
    elif leave_parametrized:
        tensor = getattr(module, tensor_name).detach()
        if isinstance(steps.original0, Parameter):
            tensor = Parameter(tensor, steps.original0.requires_grad)
    else:
        raise ValueError("Cannot leave unparametrized a tensor that is parametrized in terms of a sequence of tensors.")
    base = type_before_parametrizations(module)
    del module.parametrizations[tensor_name]
    _set_class(module, base)
    _register(module, tensor_name, tensor)
    return module


def transfer_parametrizations_and_params(from_module: Module, to_module: Module, tensor_name: str | None = None) -> Any:
    """Make `to_module` share the parametrizations and stored tensors of `from_module`, or those of one tensor."""
    if not is_parametrized(from_module):
        return to_module
    for name in from_module.parametrizations if tensor_name is None else [tensor_name]:
        steps = from_module.parametrizations[name]
        if not hasattr(to_module, name):
            setattr(to_module, name, Parameter(getattr(from_module, name).detach()))
        for step in steps:
            register_parametrization(to_module, name, step, unsafe=steps.unsafe)
        for stored in steps._stored_names():
            setattr(to_module.parametrizations[name], stored, getattr(steps, stored))
    return to_module
