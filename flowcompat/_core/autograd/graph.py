"""The nodes of the backward graph, and how a tensor finds its place among them."""

from __future__ import annotations

import collections
import functools
import itertools
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from flowcompat._core import geometry
from flowcompat._core.backend import Kind, Shape
from flowcompat._core.state import setting, state
from flowcompat._core.tensor import Tensor, alias, allocate

Edge = tuple["Node", int]  # a node, and which of its forward outputs
Gradients = Sequence[Tensor | None]

_sequence = itertools.count()


class History:
    """What autograd knows about one tensor. Class attributes are the starting values."""

    node: Node | None = None
    output_nr = 0
    grad: Tensor | None = None
    accumulator: weakref.ref[AccumulateGrad] | None = None
    hooks: dict[int, Callable[..., Any]] | None = None
    accumulated_hooks: dict[int, Callable[..., Any]] | None = None
    retains_grad = False
    # For views only:
    version = 0  # of the shared counter when `node` was made
    restriction = ""  # how the view came about, if that rules out changing it in place


def history(tensor: Tensor) -> History:
    found = tensor._autograd
    if found is None:
        found = tensor._autograd = History()
    return found


class Node:
    """One step of the backward pass. Subclasses supply `apply`."""

    edges: Sequence[Edge | None] = ()  # where each input's gradient goes
    outputs: Sequence[tuple[Shape, Kind] | None] = ()  # of the forward op; None where not differentiable
    tensor_hooks: dict[int, dict[int, Callable[..., Any]]] | None = None  # by output
    retained: dict[int, weakref.ref[Tensor]] | None = None  # by output
    pre_hooks: dict[int, Callable[..., Any]] | None = None
    post_hooks: dict[int, Callable[..., Any]] | None = None
    forward_stack = ""
    runs_without_gradients = False  # whether `apply` is called even if no gradient arrived

    def __init__(self, edges: Sequence[Edge | None]) -> None:
        self.edges, self.order = edges, next(_sequence)
        if state.detect_anomaly:
            self.forward_stack = "".join(traceback.format_stack())

    def apply(self, grads: Gradients, needed: Sequence[bool]) -> Gradients:
        """From a gradient for each output (None for zeros), one for each edge that is `needed`."""
        raise NotImplementedError

    def release(self) -> None:
        """Drop what was saved."""

    def name(self) -> str:
        return type(self).__name__

    def __repr__(self) -> str:
        return f"<{type(self).__name__} object at {id(self):#x}>"

    def __call__(self, *grads: Tensor | None) -> Any:
        results = tuple(self.apply(grads, [edge is not None for edge in self.edges]))
        return results[0] if len(results) == 1 else results

    def _sequence_nr(self) -> int:
        return self.order

    @property
    def next_functions(self) -> tuple[tuple[Node | None, int], ...]:
        return tuple(edge or (None, 0) for edge in self.edges)

    @functools.cached_property
    def metadata(self) -> dict[Any, Any]:
        return {}

    def register_prehook(self, hook: Callable[..., Any]) -> HookHandle:
        self.pre_hooks = self.pre_hooks or {}
        return HookHandle(self.pre_hooks, hook)

    def register_hook(self, hook: Callable[..., Any]) -> HookHandle:
        self.post_hooks = self.post_hooks or {}
        return HookHandle(self.post_hooks, hook)

    def zeros(self, output_nr: int) -> Tensor | None:
        """The gradient of an output that nothing used."""
        output = self.outputs[output_nr]
        return None if output is None else allocate(output[0], output[1].dtype, output[1].backend).zero_()


class HookHandle:
    """Registers a hook, and takes it away again on `remove` or at the end of a `with` block."""

    def __init__(self, hooks: dict[int, Callable[..., Any]], hook: Callable[..., Any]) -> None:
        self.hooks, self.id = hooks, next(_sequence)
        hooks[self.id] = hook

    def remove(self) -> None:
        self.hooks.pop(self.id, None)

    def __enter__(self) -> HookHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


@functools.cache
def node_class(name: str, parent: type[Node]) -> Any:
    """Tools tell nodes apart by `type(node).__name__`, so each name is a class."""
    return type(name, (parent,), {})


class AccumulateGrad(Node):
    """Adds a gradient to a leaf's `.grad`."""

    def __init__(self, variable: Tensor) -> None:
        super().__init__(())
        self.variable = variable
        self.order += 1 << 62  # runs as soon as it can, which frees the gradient
        self.outputs = [(variable._array.shape, variable._kind)]

    def name(self) -> str:
        return "torch::autograd::AccumulateGrad"

    def apply(self, grads: Gradients, needed: Sequence[bool], exclusive: bool = False) -> Gradients:
        """`exclusive` says that nobody else can see the gradient, so it may be kept instead of copied."""
        variable, (grad,) = self.variable, grads
        if grad is None or not variable._requires_grad:
            return ()
        record = history(variable)
        if record.grad is None:
            shape, strides = variable._layout()
            strides = strides if geometry.is_dense(shape, strides) else geometry.contiguous_strides(shape)
            if exclusive and not state.grad and grad._layout()[1] == strides:
                record.grad = alias(grad)
            else:
                record.grad = allocate(shape, grad.dtype, grad._kind.backend, strides).copy_(grad)
        elif state.grad:
            record.grad = record.grad + grad
        else:
            record.grad.add_(grad)
        if record.accumulated_hooks:
            with setting(handlers=True):
                for hook in list(record.accumulated_hooks.values()):
                    hook(variable)
        return ()


def requires_grad(tensor: Tensor) -> bool:
    base = tensor._base
    return tensor._requires_grad or (base is not None and base._requires_grad)


def any_requires_grad(values: Sequence[Any]) -> bool:
    """Whether an op on these arguments is recorded, given that grad mode is on."""
    for value in values:
        if isinstance(value, Tensor):
            base = value._base
            if value._requires_grad or (base is not None and base._requires_grad):
                return True
    return False


def grad_fn(tensor: Tensor) -> Node | None:
    """The node that made `tensor`. A view whose base was written to since gets a new one."""
    base, record = tensor._base, tensor._autograd
    if base is not None and base._requires_grad:
        node = None if record is None else record.node
        if node is None:  # taken before its base had a history, unless it was cut off on purpose
            stale = grad_fn(base) is not None and not tensor._requires_grad
        else:
            stale = record.version != tensor._version
        if stale:
            _rederive(tensor, base)
            record = tensor._autograd
    return None if record is None else record.node


def _rederive(view: Tensor, base: Tensor) -> None:
    record = history(view)
    if record.restriction:
        raise RuntimeError(
            f"Output {record.output_nr} of {record.node and record.node.name()} is a view and its base or another "
            f"view of its base has been modified inplace. This view {record.restriction}."
        )
    with setting(grad=True, handlers=False):
        fresh = history(view_like(base, view._kind, *view._layout(), view.storage_offset()))
    set_history(view, fresh.node, fresh.output_nr)


def view_like(base: Tensor, kind: Kind, shape: Shape, strides: Shape, offset: int) -> Tensor:
    """Any view of `base`, from its geometry alone, by differentiable ops."""
    if base.dtype.is_complex and not kind.dtype.is_complex:
        return base._view_as_real().as_strided(shape, strides, offset)
    if kind.dtype.is_complex and not base.dtype.is_complex:
        return base.as_strided((*shape, 2), (*[2 * stride for stride in strides], 1), 2 * offset)._view_as_complex()
    return base.as_strided(shape, strides, offset)


def edge_of(tensor: Tensor) -> Edge | None:
    """Where the gradient for `tensor` goes, or None if it needs none."""
    node = grad_fn(tensor)
    if node is not None:
        return node, tensor._autograd.output_nr
    if not tensor._requires_grad:
        return None
    record = history(tensor)
    if record.restriction:
        return None
    accumulator = None if record.accumulator is None else record.accumulator()
    if accumulator is None or accumulator.outputs[0] != (tensor._array.shape, tensor._kind):
        accumulator = AccumulateGrad(tensor)
        record.accumulator = weakref.ref(accumulator)
    return accumulator, 0


def set_history(tensor: Tensor, node: Node | None, output_nr: int) -> None:
    """Make `tensor` an output of `node`."""
    record = tensor._autograd
    if record is None:
        record = tensor._autograd = History()
    elif record.node is not None:
        record.hooks = None  # they belong to the value that the tensor had
        if record.retains_grad and node is not None:
            (record.node.retained or {}).pop(record.output_nr, None)
            node.retained = {**(node.retained or {}), output_nr: weakref.ref(tensor)}
    record.node, record.output_nr = node, output_nr
    tensor._requires_grad = node is not None
    if tensor._base is not None:
        record.version = tensor._version


def hooks_of(tensor: Tensor) -> dict[int, Callable[..., Any]]:
    """The table of hooks on the gradient of the value that `tensor` has now."""
    node, record = grad_fn(tensor), history(tensor)
    if record.hooks is None:
        record.hooks = collections.OrderedDict()
    if node is not None:
        node.tensor_hooks = {**(node.tensor_hooks or {}), record.output_nr: record.hooks}
    return record.hooks


def conform(grad: Tensor, edge: Edge, source: Node) -> Tensor:
    """Undo broadcasting and promotion, so that gradient rules need not."""
    output = edge[0].outputs[edge[1]]
    assert output is not None
    shape, kind = output
    if grad._array.shape != shape:
        given = grad._array.shape
        if len(given) < len(shape) or any(own not in (1, got) for own, got in zip(shape[::-1], given[::-1])):
            raise RuntimeError(
                f"Function {source.name()} returned an invalid gradient - got {list(given)} "
                f"but expected shape compatible with {list(shape)}"
            )
        grad = grad.sum_to_size(shape)
    if grad._kind.dense is not kind.dense:
        if grad.dtype.is_complex and not kind.dtype.is_complex:
            grad = grad.real
        grad = grad.to(kind.device, kind.dtype)
    return grad


class CopyBackwards(Node):
    """The history of a tensor whose values were replaced by another's."""

    def __init__(self, target: Tensor, source: Tensor) -> None:
        super().__init__([edge_of(target), edge_of(source)])
        self.outputs = [(target._array.shape, target._kind)]

    def name(self) -> str:
        return "torch::autograd::CopyBackwards"

    def apply(self, grads: Gradients, needed: Sequence[bool]) -> Gradients:
        return [self.zeros(0) if needed[0] else None, grads[0]]


class CopySlices(Node):
    """The history of a base after an in-place op on one of its views."""

    def __init__(self, base: Tensor, view: Tensor, change: Node) -> None:
        super().__init__([edge_of(base), *change.edges[1:]])
        self.outputs = [(base._array.shape, base._kind)]
        self.change = change  # its first edge is the view's old value
        self.base_strides = base._layout()[1]
        start = base.storage_offset() * base.itemsize // view.itemsize
        self.window = (view._kind, *view._layout(), view.storage_offset() - start)

    def name(self) -> str:
        return "torch::autograd::CopySlices"

    def apply(self, grads: Gradients, needed: Sequence[bool]) -> Gradients:
        (grad,) = grads
        assert grad is not None
        whole = allocate(grad._array.shape, grad.dtype, grad._kind.backend, self.base_strides).copy_(grad)
        part = view_like(whole, *self.window)
        old, *others = self.change.apply([part.clone()], needed)
        if not needed[0]:
            return [None, *others]
        if old is None:
            part.zero_()
        else:
            part.copy_(conform(old, (self.change, 0), self.change))
        return [whole, *others]

    def release(self) -> None:
        self.change.release()


class SavedTensor:
    """A tensor kept for the backward pass, which has to find it unchanged."""

    __slots__ = ("counter", "edge", "output_nr", "packed", "unpack_hook", "version")

    def __init__(self, tensor: Tensor, output_nr: int | None = None) -> None:
        """Give `output_nr` for an output of the saving node: holding that itself would make a reference cycle."""
        self.counter = tensor._shared_counter()
        self.version, self.output_nr = self.counter[0], output_nr
        self.edge = self.unpack_hook = None
        self.packed: Any = tensor if output_nr is None else alias(tensor)
        if state.saved_tensor_hooks is not None:
            pack, self.unpack_hook = state.saved_tensor_hooks
            self.edge = edge_of(tensor) if output_nr is None else None
            with setting(grad=False, saved_tensor_hooks=None, handlers=True):
                self.packed = pack(self.packed)

    def unpack(self, node: Node) -> Tensor:
        tensor = self.packed
        if self.unpack_hook is not None:
            with setting(handlers=True):
                tensor = alias(self.unpack_hook(tensor))
        elif self.counter[0] != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"[{tensor.type()} {list(tensor.shape)}], which {node.name()} saved, is at version "
                f"{self.counter[0]}; expected version {self.version} instead. Hint: clone it before changing it."
            )
        edge = self.edge
        if self.output_nr is not None and node.outputs[self.output_nr] is not None:
            edge = (node, self.output_nr)
        if edge is not None and state.grad:
            tensor = alias(tensor)
            set_history(tensor, *edge)
        return tensor
