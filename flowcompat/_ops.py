"""Operators that programs define for themselves, and how a call finds its kernel."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from inspect import Signature
from typing import Any

import flowcompat
from flowcompat import Tensor
from flowcompat._C import excluded_dispatch_keys
from flowcompat.autograd import Function
from flowcompat.overrides import handle_torch_function, has_torch_function
from flowcompat.utils._pytree import tree_flatten, tree_leaves, tree_map

Kernel = Callable[..., Any]

DISPATCH_KEYS = {"cpu": "CPU", "cuda": "CUDA", "meta": "Meta"}
ANY_DEVICE = "CompositeExplicitAutograd"
COMPOSITE = "CompositeImplicitAutograd"  # made of other ops, through which gradients flow

# By "namespace::name". A packet stays once made, so that references to it see later definitions.
PACKETS: dict[str, OpOverloadPacket] = {}


class OpOverload:
    """One signature of an operator, with its kernels by dispatch key and its gradient."""

    def __init__(self, qualname: str, overload: str, signature: Signature) -> None:
        self.namespace, self._opname = qualname.split("::")
        self._overloadname = overload
        self.__name__ = f"{self._opname}.{overload}"
        self.signature = signature
        self.kernels: dict[str, Kernel] = {}
        self.backward: Kernel | None = None
        self.setup_context: Kernel | None = None

    def name(self) -> str:
        """The qualified name, with the overload unless that is the default."""
        return f"{self.namespace}::{self.__name__.removesuffix('.default')}"

    def __str__(self) -> str:
        return f"{self.namespace}.{self.__name__}"

    def __repr__(self) -> str:
        return f"<OpOverload(op='{self.namespace}.{self._opname}', overload='{self._overloadname}')>"

    def __deepcopy__(self, memo: object) -> OpOverload:
        return self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise RuntimeError(f"{self.name()}{self.signature}: {error}") from None
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
        tensors = tuple(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        if has_torch_function(tensors):
            return handle_torch_function(self, tensors, *args, **kwargs)

        device = next((tensor.device.type for tensor in tensors if tensor.device.type != "cpu"), "cpu")
        key = DISPATCH_KEYS[device]
        autocast = f"Autocast{key}"
        if autocast in self.kernels.keys() - excluded_dispatch_keys() and flowcompat.is_autocast_enabled(device):
            return self.kernels[autocast](*args, **kwargs)
        if flowcompat.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            if self.backward is not None:
                return self._call_recorded(self._kernel(key), args, kwargs)
            own = self.kernels.get(f"Autograd{key}") or self.kernels.get("Autograd")
            if own is not None:
                return own(*args, **kwargs)
        return self._kernel(key)(*args, **kwargs)

    def _kernel(self, key: str) -> Kernel:
        for candidate in (key, ANY_DEVICE, COMPOSITE):
            if candidate in self.kernels:
                return self.kernels[candidate]
        raise NotImplementedError(
            f"Could not run '{self.name()}' with arguments from the '{key}' backend: "
            f"it has kernels for {sorted(self.kernels)}."
        )

    def _call_recorded(self, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = _Call(self, kernel, args, kwargs)
        outputs = self._function.apply(*call.inputs, call)
        return call.output_spec.unflatten(outputs)

    @functools.cached_property
    def _function(self) -> Any:
        return type(f"GeneratedBackwardFor_{self}".replace(".", "_"), (_Recorded,), {})


class _Call:
    """One differentiated call. Autograd sees flat tuples of tensors; the operator's functions may use lists."""

    def __init__(self, op: OpOverload, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op, self.kernel, self.kwargs = op, kernel, kwargs
        self.inputs, self.input_spec = tree_flatten(args, is_leaf=_holds_no_tensor)
        self.output_spec: Any = None


def _holds_no_tensor(value: Any) -> bool:
    return not isinstance(value, list | tuple) or not any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))


class _Recorded(Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Any, ...]:
        *inputs, call = arguments
        call.inputs = None  # the graph must keep only what `setup_context` saves
        args = call.input_spec.unflatten(inputs)
        output = call.kernel(*args, **call.kwargs)
        ctx._call = call
        ctx.needs_input_grad = call.input_spec.unflatten(ctx.needs_input_grad[:-1])
        if call.op.setup_context is not None:
            keywords = {"keyword_only_inputs": call.kwargs} if call.kwargs else {}
            call.op.setup_context(ctx=ctx, inputs=args, output=output, **keywords)
        outputs, call.output_spec = tree_flatten(output)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        call = ctx._call
        nested = call.output_spec.unflatten(grads)
        result = call.op.backward(ctx, *(nested if isinstance(nested, tuple) else [nested]))
        results = result if isinstance(result, tuple) else (result,)
        specs = call.input_spec.children()
        if len(results) != len(specs):
            raise RuntimeError(f"the backward of {call.op} returned {len(results)} gradients for {len(specs)} inputs")
        flat: list[Any] = []
        for spec, grad in zip(specs, results):
            flat += [None] * spec.num_leaves if grad is None else tree_leaves(grad)
        return *flat, None


class OpOverloadPacket:
    """An operator's name, with each overload as an attribute."""

    def __init__(self, qualname: str) -> None:
        self._qualified_op_name = qualname
        self.__name__ = qualname.partition("::")[2]
        self._overloads: dict[str, OpOverload] = {}

    def overloads(self) -> list[str]:
        """The names of the overloads."""
        return list(self._overloads)

    def __str__(self) -> str:
        return self._qualified_op_name.replace("::", ".")

    def __repr__(self) -> str:
        return f"<OpOverloadPacket(op='{self}')>"

    def __deepcopy__(self, memo: object) -> OpOverloadPacket:
        return self

    def __getattr__(self, name: str) -> OpOverload:
        if name.startswith("_") or name not in self._overloads:
            raise AttributeError(f"the operator has no overload name {name!r}")
        return self._overloads[name]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        candidates = list(self._overloads.values())
        if len(candidates) > 1:
            candidates = [op for op in candidates if _accepts(op.signature, args, kwargs)]
        if len(candidates) != 1:
            raise RuntimeError(f"{self}: {len(candidates)} of the overloads {self.overloads()} fit these arguments")
        return candidates[0](*args, **kwargs)


def _accepts(signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError:
        return False
    for name, value in bound.arguments.items():
        wants_tensor = str(signature.parameters[name].annotation).startswith("Tensor")
        if value is not None and wants_tensor != any(isinstance(leaf, Tensor) for leaf in tree_leaves(value)):
            return False
    return True


def _split(name: str) -> tuple[str, str]:
    qualname, _, overload = name.partition(".")
    if qualname.count("::") != 1 or not all(part.isidentifier() for part in qualname.split("::")):
        raise ValueError(f"expected an operator name like 'namespace::name', got {name!r}")
    return qualname, overload or "default"


def define(name: str, signature: Signature) -> OpOverload:
    """Make the operator `namespace::name[.overload]`, in place of any of that name."""
    qualname, overload = _split(name)
    op = OpOverload(qualname, overload, signature)
    PACKETS.setdefault(qualname, OpOverloadPacket(qualname))._overloads[overload] = op
    return op


def operator_in(namespace: str) -> Callable[[Kernel], Kernel]:
    """A decorator that defines an operator with a function's name and signature, and the function as its kernel."""

    def register(function: Kernel) -> Kernel:
        define(f"{namespace}::{function.__name__}", inspect.signature(function)).kernels[ANY_DEVICE] = function
        return function

    return register


def undefine(name: str) -> None:
    """Forget an operator."""
    qualname, overload = _split(name)
    del PACKETS[qualname]._overloads[overload]


def find(name: str) -> OpOverload | None:
    """The operator of this name, if it is defined."""
    qualname, overload = _split(name)
    return PACKETS[qualname]._overloads.get(overload) if qualname in PACKETS else None


def cast_floats(tree: Any, device_type: str, dtype: flowcompat.dtype) -> Any:
    """Cast as autocast does: the floating tensors on one device, except float64."""

    def cast(leaf: Any) -> Any:
        eligible = isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.dtype is not flowcompat.float64
        return leaf.to(dtype) if eligible and leaf.device.type == device_type else leaf

    return tree_map(cast, tree)
