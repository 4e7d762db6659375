"""Ops whose gradient the user writes."""

from __future__ import annotations

import contextvars
import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from flowcompat._core.autograd.graph import (
    Gradients,
    Node,
    SavedTensor,
    any_requires_grad,
    edge_of,
    history,
    node_class,
    requires_grad,
    set_history,
)
from flowcompat._core.mutation import check_writable, note_write, rebase
from flowcompat._core.state import interception, setting, state
from flowcompat._core.tensor import Tensor, alias

_MADE_BY_FUNCTION = (
    "was created inside a custom Function (or because an input was returned as-is), whose backward an in-place "
    "change would bypass. Clone the output of the Function first"
)

# Set during a backward pass that is recorded only to be differentiated by its seeds, which gives a Jacobian's product.
transposing = contextvars.ContextVar("transposing", default=False)


class FunctionCtx:
    """What `forward` leaves for `backward`. It is apart from the node, so that any attribute name is the user's."""

    needs_input_grad: tuple[bool, ...] = ()
    to_save: Sequence[Tensor | None] = ()
    saved_for_forward: Sequence[Tensor | None] = ()
    dirty_tensors: Sequence[Tensor] = ()
    non_differentiable: Sequence[Tensor] = ()
    materialize_grads = True
    _node_reference: Callable[[], BackwardCFunction | None] = staticmethod(lambda: None)

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for `backward`, which finds them in `saved_tensors`."""
        self.to_save = tensors

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for `jvp`."""
        self.saved_for_forward = tensors

    def mark_dirty(self, *args: Tensor) -> None:
        """Declare the inputs that were changed in place."""
        self.dirty_tensors = args

    def mark_non_differentiable(self, *args: Tensor) -> None:
        """Declare the outputs that have no gradient."""
        self.non_differentiable = args

    def set_materialize_grads(self, value: bool) -> None:
        """Choose whether `backward` gets zeros, or None, for an output that nothing used."""
        self.materialize_grads = value

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        node = self._node_reference()
        return tuple(self.saved_for_forward) or (() if node is None else node.unpacked(node.saved))

    saved_variables = saved_tensors

    @property
    def next_functions(self) -> tuple[tuple[Node | None, int], ...]:
        node = self._node_reference()
        return () if node is None else node.next_functions


class BackwardCFunction(Node):
    """The node of one call of a Function. The attributes of its `ctx` can be read from it."""

    runs_without_gradients = True
    _forward_cls: type[Function]

    def __init__(self, ctx: FunctionCtx, args: Sequence[Any]) -> None:
        self.places = [place for place, arg in enumerate(args) if isinstance(arg, Tensor)]
        super().__init__([edge_of(args[place]) for place in self.places])
        self.ctx, self.arity = ctx, len(args)
        self.saved: list[SavedTensor | None] | None = []
        self.saved_for_jvp: list[SavedTensor | None] = []
        self.blanks: dict[int, tuple[Any, ...]] = {}  # how to make zeros for the outputs that have no gradient
        ctx._node_reference = weakref.ref(self)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "ctx"), name)

    def unpacked(self, saved: list[SavedTensor | None] | None) -> tuple[Any, ...]:
        if saved is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time (or directly access saved tensors after they "
                "have already been freed). Specify retain_graph=True on the first call if you need to."
            )
        with setting(grad=True):  # they keep their history, for a backward that differentiates by itself
            return tuple([each and each.unpack(self) for each in saved])

    def release(self) -> None:
        self.saved, self.saved_for_jvp = None if self.saved else self.saved, []

    def zeros(self, output_nr: int) -> Tensor | None:
        if output_nr in self.blanks:
            template, shape = self.blanks[output_nr]
            return template.new_zeros(shape)
        return super().zeros(output_nr)

    def apply(self, grads: Gradients, needed: Sequence[bool]) -> Gradients:
        if not transposing.get():
            return self.call_backward(grads)
        if hasattr(self._forward_cls, "jvp"):
            return _BackwardWithJvp.apply(self, *grads)
        results = self.call_backward(grads)
        if any_requires_grad(grads) and any(each is not None and not each.requires_grad for each in results):
            raise NotImplementedError(
                f"Autograd cannot follow the backward of {self._forward_cls.__name__}. You must implement the jvp "
                "function for this custom autograd.Function to use it with forward mode AD."
            )
        return results

    def call_jvp(self, tangents: Sequence[Tensor | None]) -> tuple[Any, ...]:
        ctx, by_place = copy.copy(self.ctx), dict(zip(self.places, tangents))
        ctx.saved_for_forward = self.unpacked(self.saved_for_jvp)
        return _as_tuple(self._forward_cls.jvp(ctx, *map(by_place.get, range(self.arity))))  # type: ignore[attr-defined]

    def call_backward(self, grads: Gradients) -> Gradients:
        function = self._forward_cls
        if self.ctx.materialize_grads:
            grads = [self.zeros(place) if grad is None else grad for place, grad in enumerate(grads)]
        with setting(handlers=True):
            results = (function.backward if function.vjp is Function.vjp else function.vjp)(self.ctx, *grads)
        results = results if isinstance(results, tuple) else (results,)
        if len(results) < self.arity or any(extra is not None for extra in results[self.arity :]):
            raise RuntimeError(
                f"function {self.name()} returned an incorrect number of gradients "
                f"(expected {self.arity}, got {len(results)})"
            )
        for place, result in enumerate(results):
            if result is not None and place not in self.places:
                raise RuntimeError(
                    f"function {self.name()} returned a gradient different than None at position {place + 1}, "
                    "but the corresponding forward input was not a Variable"
                )
            if not isinstance(result, Tensor | None):
                raise RuntimeError(f"expected Variable or None (got {type(result).__name__})")
        return [results[place] for place in self.places]


def _among(value: Any, values: Sequence[Any]) -> bool:
    return any(value is each for each in values)


def _own_identity(output: Tensor, args: Sequence[Any]) -> Tensor:
    """`output`, or another tensor on its elements, that can take a history without changing any other tensor's."""
    if _among(output, args):
        with setting(grad=False, handlers=False):
            output = output.as_subclass(type(output) if output.grad_fn or not output.requires_grad else Tensor)
    base = output._base
    if base is not None and base._requires_grad and output.grad_fn is None:
        history(output).restriction = _MADE_BY_FUNCTION
        return output
    return alias(output, type(output)) if base is not None or output._requires_grad else output


def _adopt_outputs(node: BackwardCFunction, args: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    ctx, adopted = node.ctx, list(outputs)
    signatures: list[Any] = [None] * len(outputs)
    node.outputs = signatures
    for output_nr, output in enumerate(outputs):
        if not isinstance(output, Tensor):
            continue
        dtype, is_dirty = output.dtype, _among(output, ctx.dirty_tensors)
        if not (dtype.is_floating_point or dtype.is_complex) or _among(output, ctx.non_differentiable):
            node.blanks[output_nr] = output.new_empty(0), output.shape
            if requires_grad(output):
                adopted[output_nr] = output.detach_() if is_dirty else output.detach()
            continue
        signatures[output_nr] = output._array.shape, output._kind
        if not is_dirty:
            adopted[output_nr] = _own_identity(output, args)
            set_history(adopted[output_nr], node, output_nr)
            continue
        check_writable(output, recorded=True)
        if output._base is None:
            set_history(output, node, output_nr)
        elif len(outputs) == 1 and output is args[node.places[0]]:
            rebase(output, node)
        else:
            raise RuntimeError(
                f"{node.name()}: a view that is modified inplace must be the first input and only output"
            )
    return adopted


def _save(node: BackwardCFunction, outputs: Sequence[Any]) -> None:
    places = {id(output): place for place, output in enumerate(outputs) if node.outputs[place] is not None}
    for place, tensor in enumerate(node.ctx.to_save):
        if not isinstance(tensor, Tensor | None):
            kind = type(tensor).__name__
            raise TypeError(f"save_for_backward can only save variables, but argument {place} is of type {kind}")
    node.saved, node.saved_for_jvp = (
        [None if each is None else SavedTensor(each, places.get(id(each))) for each in tensors]
        for tensors in (node.ctx.to_save, node.ctx.saved_for_forward)
    )


class FunctionMeta(type):
    """Gives each Function a node class, named after it."""

    def __init__(cls, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> None:
        super().__init__(name, bases, members)
        node_members = {"_forward_cls": cls, "__module__": BackwardCFunction.__module__}
        cls._backward_cls = type(f"{name}Backward", (BackwardCFunction,), node_members)


class Function(metaclass=FunctionMeta):
    """Subclass it with static `forward` and `backward`, and call `apply`.

    `forward` takes a `ctx` first, unless `setup_context(ctx, inputs, output)` is defined too. `func.jvp` uses
    `jvp(ctx, *tangents)` if there is one, and otherwise differentiates `backward`.
    """

    generate_vmap_rule = False

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("You must implement the forward function for custom autograd.Function.")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> Any:
        raise NotImplementedError("setup_context is not implemented.")

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        raise NotImplementedError("You must implement either the backward or vjp method of this autograd.Function.")

    vjp = backward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(f"An autograd Function is not called as an instance: use {type(self).__name__}.apply(...)")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Run `forward`, and record `backward` as its gradient."""
        takes_ctx = cls.setup_context is Function.setup_context
        if kwargs or not takes_ctx:
            bound = inspect.signature(cls.forward).bind(*[None] * takes_ctx, *args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args[takes_ctx:], bound.kwargs
        if interception.holds:
            for arg in args:
                if hasattr(type(arg), "_map_function"):  # a batch inside `vmap`
                    return arg._map_function(cls, args, kwargs)
        ctx = FunctionCtx()
        ctx.needs_input_grad = tuple([isinstance(arg, Tensor) and requires_grad(arg) for arg in args])
        node = cls._backward_cls(ctx, args) if state.grad and any_requires_grad(args) else None
        with setting(grad=False):
            result = cls.forward(ctx, *args, **kwargs) if takes_ctx else cls.forward(*args, **kwargs)
            if not takes_ctx:
                cls.setup_context(ctx, args, result)
        outputs = result if isinstance(result, tuple) else (result,)
        for tensor in ctx.dirty_tensors:
            if not _among(tensor, outputs):
                raise RuntimeError(
                    "Some elements marked as dirty during the forward method were not returned as output."
                )
            note_write(tensor)
        if node is None:
            adopted = [_without_history(output, args) for output in outputs]
        else:
            adopted = _adopt_outputs(node, args, outputs)
            _save(node, outputs)
        ctx.to_save = ctx.saved_for_forward = ctx.dirty_tensors = ctx.non_differentiable = ()
        if not isinstance(result, tuple):
            return adopted[0]
        return type(result)(*adopted) if hasattr(result, "_fields") else tuple(adopted)


def _without_history(output: Any, args: Sequence[Any]) -> Any:
    is_tracked = isinstance(output, Tensor) and requires_grad(output)
    return output.detach() if is_tracked and not _among(output, args) else output


class _BackwardWithJvp(Function):
    """Another Function's backward, which is linear in its gradients, with that Function's `jvp` as its transpose."""

    @staticmethod
    def forward(ctx: Any, node: BackwardCFunction, *grads: Tensor | None) -> Any:
        ctx.node, ctx.given = node, [grad is not None for grad in grads]
        return tuple(node.call_backward(grads))

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> Any:
        return None, *[tangent if given else None for tangent, given in zip(ctx.node.call_jvp(tangents), ctx.given)]


class InplaceFunction(Function):
    """A Function whose instances carry an `inplace` flag."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace


class _Refusal(Node):
    def apply(self, grads: Gradients, needed: Sequence[bool]) -> Gradients:
        raise RuntimeError("trying to differentiate twice a function that was marked with @once_differentiable")


def once_differentiable(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a `backward` that autograd cannot follow, so that differentiating it raises instead of being wrong."""

    @functools.wraps(fn)
    def backward(ctx: Any, *grads: Any) -> Any:
        with setting(grad=False):
            results = fn(ctx, *grads)
        if not state.grad:
            return results
        # The results depend on the incoming gradients and on the forward inputs, so every way to those is barred.
        node = ctx._node_reference()
        edges = [edge_of(grad) for grad in grads if isinstance(grad, Tensor)]
        refusal = node_class("Error", _Refusal)([*edges, *(node.edges if node else ())])
        barred = [alias(each) if isinstance(each, Tensor) else each for each in _as_tuple(results)]
        refusal.outputs = [(each._array.shape, each._kind) if isinstance(each, Tensor) else None for each in barred]
        for output_nr, each in enumerate(barred):
            if isinstance(each, Tensor):
                set_history(each, refusal, output_nr)
        return tuple(barred)

    return backward


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)
