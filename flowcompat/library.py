"""Defining operators in Python. They are called as `ops.namespace.name`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import flowcompat
from flowcompat import _ops
from flowcompat._compat.modules import module_getattr
from flowcompat._compat.schema import parse_schema
from flowcompat._ops import Kernel, OpOverload, OpOverloadPacket

DeviceTypes = str | Sequence[str] | None


class CustomOpDef:
    """What `custom_op` returns: call it, or register more of its behaviour."""

    def __init__(self, op: OpOverload, fn: Kernel) -> None:
        self._opoverload = op
        self._qualname = op.name()
        self._init_fn = fn
        functools.update_wrapper(self, fn, updated=())

    def __repr__(self) -> str:
        return f"<CustomOpDef({self._qualname})>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._opoverload(*args, **kwargs)

    def register_kernel(self, device_types: DeviceTypes, fn: Kernel | None = None, /) -> Any:
        """See `library.register_kernel`."""
        return register_kernel(self, device_types, fn)

    def register_fake(self, fn: Kernel, /) -> Kernel:
        """See `library.register_fake`."""
        return register_fake(self, fn)

    def register_autograd(self, backward: Kernel, /, *, setup_context: Kernel | None = None) -> None:
        """See `library.register_autograd`."""
        register_autograd(self, backward, setup_context=setup_context)

    def register_autocast(self, device_type: str, cast_inputs: flowcompat.dtype) -> None:
        """See `library.register_autocast`."""
        register_autocast(self, device_type, cast_inputs)


Operator = str | OpOverload | OpOverloadPacket | CustomOpDef


class Library:
    """A handle for defining operators and kernels in one namespace."""

    def __init__(self, ns: str, kind: str, dispatch_key: str = "") -> None:
        if kind not in ("DEF", "IMPL", "FRAGMENT"):
            raise ValueError(f"Unsupported kind: {kind}; use DEF, IMPL or FRAGMENT")
        self.ns, self.kind, self.dispatch_key = ns, kind, dispatch_key
        self._defined: list[str] = []

    def __repr__(self) -> str:
        return f"Library(kind={self.kind}, ns={self.ns}, dispatch_key={self.dispatch_key})"

    def define(self, schema: str, alias_analysis: str = "", *, tags: object = ()) -> str:
        """Declare an operator by its schema, and return its name."""
        name, signature = parse_schema(schema)
        qualname = self._qualified(name)
        if _ops.find(qualname) is not None:
            raise RuntimeError(f"Tried to register an operator ({qualname}) with the same name more than once.")
        _ops.define(qualname, signature)
        self._defined.append(qualname)
        return qualname.partition("::")[2]

    def impl(self, op_name: Operator, fn: Kernel, dispatch_key: str = "", *, allow_override: bool = True) -> None:
        """Give an operator its kernel for one dispatch key, such as "CPU", "Meta" or "Autograd"."""
        if not callable(fn):
            raise TypeError(f"a kernel must be callable, got {type(fn).__name__}")
        op = _resolve(self._qualified(op_name) if isinstance(op_name, str) else op_name)
        key = dispatch_key or self.dispatch_key or _ops.COMPOSITE
        if key in op.kernels and not allow_override:
            raise RuntimeError(f"{op.name()} already has a kernel for {key}")
        op.kernels[key] = fn

    def _register_fake(self, op_name: str, fn: Kernel, _stacklevel: int = 1) -> None:
        register_fake(self._qualified(op_name), fn)

    def _destroy(self) -> None:
        while self._defined:
            _ops.undefine(self._defined.pop())

    def _qualified(self, name: str) -> str:
        return name if "::" in name else f"{self.ns}::{name}"


def custom_op(
    name: str,
    fn: Kernel | None = None,
    /,
    *,
    mutates_args: str | Iterable[str],
    device_types: DeviceTypes = None,
    schema: str | None = None,
    tags: object = None,
) -> Any:
    """Make a function an operator, which autograd does not look inside. Also a decorator."""
    if fn is None:
        return functools.partial(custom_op, name, mutates_args=mutates_args, device_types=device_types, schema=schema)
    signature = inspect.signature(fn) if schema is None else parse_schema(schema)[1]
    if mutates_args != "unknown" and (strangers := set(mutates_args) - signature.parameters.keys()):
        raise ValueError(f"custom_op {name}: mutates_args names {sorted(strangers)}, which are not its arguments")
    op = _ops.define(name, signature)

    def no_gradient(*args: object) -> None:
        raise RuntimeError(f"Trying to backward through {op} but no autograd formula was registered.")

    def no_fake(*args: object, **kwargs: object) -> None:
        if signature.return_annotation not in (None, "None"):  # one that returns nothing has no shape to tell
            raise RuntimeError(f"There was no fake impl registered for {name}, so it cannot run on meta tensors.")

    op.backward, op.kernels["Meta"] = no_gradient, no_fake
    register_kernel(op, device_types, fn)
    return CustomOpDef(op, fn)


def define(qualname: str | Library, schema: str, *, lib: Library | None = None, tags: object = ()) -> Any:
    """Declare the operator `namespace::name` with a schema such as `(Tensor x) -> Tensor`."""
    if isinstance(qualname, Library):  # the older form: a decorator for the kernel
        return impl(qualname, qualname.define(schema), "")
    (lib or Library(qualname.partition("::")[0], "FRAGMENT")).define(qualname + schema)
    return None


def impl(qualname: str | Library, types: DeviceTypes, func: Any = None, *, lib: Library | None = None) -> Any:
    """Give an operator a kernel for some device types or dispatch keys. Also a decorator."""
    if isinstance(qualname, Library):  # the older form: (library, name, dispatch key)
        key = func or qualname.dispatch_key or _ops.COMPOSITE
        return register_kernel(qualname._qualified(str(types)), key)
    return register_kernel(qualname, types, func)


def register_kernel(
    op: Operator, device_types: DeviceTypes, func: Kernel | None = None, /, *, lib: Library | None = None
) -> Any:
    """Give an operator a kernel for some device types, or with None for all. Also a decorator."""
    if func is None:
        return functools.partial(register_kernel, op, device_types)
    keys = {**_ops.DISPATCH_KEYS, "default": _ops.ANY_DEVICE}
    for name in [device_types] if isinstance(device_types, str) else device_types or ["default"]:
        _resolve(op).kernels[keys.get(name, name)] = func
    return func


def register_fake(
    op: Operator,
    func: Kernel | None = None,
    /,
    *,
    lib: Library | None = None,
    _stacklevel: int = 1,
    allow_override: bool = True,
) -> Any:
    """Give an operator the kernel that it runs on meta tensors. Also a decorator."""
    if isinstance(op, str) and _ops.find(op) is None:
        # torch raises. But libraries describe their extension's operators even when it has failed to load.
        return func or (lambda fake: fake)
    return register_kernel(op, "meta", func)


impl_abstract = register_fake


def register_autograd(
    op: Operator, backward: Kernel, /, *, setup_context: Kernel | None = None, lib: Library | None = None
) -> None:
    """Give an operator its gradient, as the two halves of an `autograd.Function`."""
    overload = _resolve(op)
    overload.backward, overload.setup_context = backward, setup_context


def register_autocast(
    op: Operator, device_type: str, cast_inputs: flowcompat.dtype, /, *, lib: Library | None = None
) -> None:
    """Under autocast, cast an operator's floating inputs to `cast_inputs` and run it with autocast off."""
    if device_type not in ("cpu", "cuda"):
        raise ValueError(f"Unknown device type: {device_type}")
    overload = _resolve(op)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _ops.cast_floats((args, kwargs), device_type, cast_inputs)
        with flowcompat.autocast(device_type, enabled=False):
            return overload(*args, **kwargs)

    overload.kernels[f"Autocast{_ops.DISPATCH_KEYS[device_type]}"] = kernel


def _resolve(op: Operator) -> OpOverload:
    if isinstance(op, CustomOpDef):
        return op._opoverload
    if isinstance(op, OpOverloadPacket):
        return op.default
    if isinstance(op, OpOverload):
        return op
    if not isinstance(op, str) or op.startswith("aten::"):
        raise NotImplementedError(f"flowcompat takes kernels only for operators defined through `library`, not {op!r}")
    found = _ops.find(op)
    if found is None:
        raise RuntimeError(f"operator {op} does not exist")
    return found


__getattr__ = module_getattr(__name__)
