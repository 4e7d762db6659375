"""The part of `Module` that files parameters, buffers and submodules under their names and finds them again."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from flowcompat._core.tensor import Tensor
from flowcompat.nn.parameter import Buffer, Parameter

if TYPE_CHECKING:
    from flowcompat.nn.modules.module import Module

REGISTRIES = ("_parameters", "_buffers", "_modules")

RegistrationHooks = OrderedDict[int, Callable[..., Any]]
_global_parameter_registration_hooks: RegistrationHooks = OrderedDict()
_global_buffer_registration_hooks: RegistrationHooks = OrderedDict()
_global_module_registration_hooks: RegistrationHooks = OrderedDict()


def type_name(value: object) -> str:
    """What error messages call the type of `value`."""
    return value.type() if isinstance(value, Tensor) else type(value).__name__


class Shortcut:
    """Stands on a class for a name that its instances have registered, so that reading it skips `__getattr__`.

    Python reaches `__getattr__` only after a failed lookup, which on 3.11 builds and discards an exception.
    A shortcut caches no value, so direct writes to the registries are seen at once. An instance attribute of the same
    name wins over it, and for the class itself, its subclasses and instances without the name it acts as if absent.
    """

    __slots__ = ("name", "owner")

    def __init__(self, owner: type, name: str) -> None:
        self.owner = owner
        self.name = name

    def __get__(self, module: Any, cls: type) -> Any:
        name = self.name
        if cls is self.owner and module is not None:
            state = module.__dict__
            try:
                if name in state["_parameters"]:
                    return state["_parameters"][name]
                if name in state["_buffers"]:
                    return state["_buffers"][name]
                return state["_modules"][name]
            except KeyError:
                pass
        try:
            return getattr(super(self.owner, cls if module is None else module), name)
        except AttributeError:
            raise AttributeError(f"type object '{cls.__name__}' has no attribute '{name}'") from None


def _class_defines(cls: type, name: str) -> bool:
    return any(name in vars(base) and not isinstance(vars(base)[name], Shortcut) for base in cls.__mro__)


def _require_registry(module: Registry, kind: str) -> dict[str, Any]:
    if f"_{kind}s" not in module.__dict__:
        raise AttributeError(f"cannot assign {kind} before Module.__init__() call")
    return module.__dict__[f"_{kind}s"]


def _check_new_name(module: Registry, kind: str, name: str) -> None:
    registry = _require_registry(module, kind)
    if not isinstance(name, str):
        raise TypeError(f"{kind} name should be a string. Got {type_name(name)}")
    if "." in name:
        raise KeyError(f'{kind} name can\'t contain ".", got: {name}')
    if not name:
        raise KeyError(f'{kind} name can\'t be empty string ""')
    if name not in registry and hasattr(module, name):
        raise KeyError(f"attribute '{name}' already exists")


def _offer(module: Registry, hooks: RegistrationHooks, name: str, value: Any) -> Any:
    """Let each registration hook replace `value`."""
    for hook in tuple(hooks.values()):
        replacement = hook(module, name, value)
        if replacement is not None:
            value = replacement
    return value


def _free_name_for(module: Registry, kind: str, name: str) -> None:
    kept = _require_registry(module, kind)
    module.__dict__.pop(name, None)
    module._non_persistent_buffers_set.discard(name)
    for registry in (module._parameters, module._buffers, module._modules):
        if registry is not kept and name in registry:
            del registry[name]


class Registry:
    """Attribute access that sorts values into `_parameters`, `_buffers` and `_modules`."""

    _parameters: dict[str, Any]
    _buffers: dict[str, Any]
    _modules: dict[str, Any]
    _non_persistent_buffers_set: set[str]

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add a parameter. None reserves the name, and stays out of the state dict."""
        _check_new_name(self, "parameter", name)
        if param is not None:
            if not isinstance(param, Parameter):
                raise TypeError(
                    f"cannot assign '{type_name(param)}' object to parameter '{name}' "
                    "(torch.nn.Parameter or None required)"
                )
            if param.grad_fn is not None:
                raise ValueError(
                    f"Cannot assign non-leaf Tensor to parameter '{name}'. Compute such a value in forward() instead."
                )
            param = _offer(self, _global_parameter_registration_hooks, name, param)
        self._parameters[name] = param

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add a tensor that moves with the module but is not trained; only persistent ones are in the state dict."""
        _check_new_name(self, "buffer", name)
        if tensor is not None and not isinstance(tensor, Tensor):
            raise TypeError(
                f"cannot assign '{type_name(tensor)}' object to buffer '{name}' (torch Tensor or None required)"
            )
        self._buffers[name] = _offer(self, _global_buffer_registration_hooks, name, tensor)
        if persistent:
            self._non_persistent_buffers_set.discard(name)
        else:
            self._non_persistent_buffers_set.add(name)

    def add_module(self, name: str, module: Module | None) -> None:
        """Add a child module."""
        if module is not None and not isinstance(module, Registry):
            raise TypeError(f"{type_name(module)} is not a Module subclass")
        _check_new_name(self, "module", name)
        self._modules[name] = _offer(self, _global_module_registration_hooks, name, module)

    def register_module(self, name: str, module: Module | None) -> None:
        """Add a child module, as `add_module` does."""
        self.add_module(name, module)

    def __getattr__(self, name: str) -> Any:
        state, cls = self.__dict__, type(self)
        for registry in REGISTRIES:
            if name in state.get(registry, ()):
                # A class with a `__getattr__` of its own expects to see every such read.
                if cls.__getattr__ is _PLAIN_GETATTR and name.isidentifier() and not _class_defines(cls, name):
                    type.__setattr__(cls, name, Shortcut(cls, name))
                return state[registry][name]
        raise AttributeError(f"'{cls.__name__}' object has no attribute '{name}'")

    def __dir__(self) -> list[str]:
        cls = type(self)
        names = {name for name in dir(cls) if _class_defines(cls, name)}
        names.update(self.__dict__, self._parameters, self._buffers, self._modules)
        return sorted(name for name in names if not name[0].isdigit())


_PLAIN_GETATTR = Registry.__getattr__


def _require_none(value: object, slot: str, expected: str) -> None:
    if value is not None:
        raise TypeError(f"cannot assign '{type_name(value)}' as {slot} ({expected} or None expected)")


def assign_member(module: Registry, name: str, value: Any) -> bool:
    """Put `value` in the registry where it belongs. False means that it is a plain attribute."""
    state = module.__dict__
    if isinstance(value, Parameter):
        _free_name_for(module, "parameter", name)
        module.register_parameter(name, value)
    elif name in state.get("_parameters", ()):
        _require_none(value, f"parameter '{name}'", "torch.nn.Parameter")
        module.register_parameter(name, None)
    elif isinstance(value, Registry):
        _free_name_for(module, "module", name)
        module._modules[name] = _offer(module, _global_module_registration_hooks, name, value)
    elif name in state.get("_modules", ()):
        _require_none(value, f"child module '{name}'", "torch.nn.Module")
        module._modules[name] = _offer(module, _global_module_registration_hooks, name, None)
    elif isinstance(value, Buffer):
        module.register_buffer(name, value, value.persistent)
    elif name in state.get("_buffers", ()):
        module.register_buffer(name, value, name not in module._non_persistent_buffers_set)
    else:
        return False
    return True


def delete_member(module: Registry, name: str) -> bool:
    """Take `name` out of the registry that has it. False means that it is a plain attribute."""
    for registry in (module._parameters, module._buffers, module._modules):
        if name in registry:
            del registry[name]
            module._non_persistent_buffers_set.discard(name)
            return True
    return False
