"""The record of an op that only looks at its input's storage in another way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from flowcompat._core import dtypes, geometry
from flowcompat._core.autograd.derivative import Derivative, Rule, parameters_of
from flowcompat._core.autograd.graph import history, requires_grad
from flowcompat._core.backend import Kind, Shape
from flowcompat._core.state import state
from flowcompat._core.tensor import Tensor, over_storage, window

Geometry = tuple[Shape, Shape, int]  # shape, strides, and offset from the input's

MADE_WITHOUT_GRAD = "was created in no_grad mode, so autograd cannot account for changes to it"
ONE_OF_SEVERAL = (
    "is the output of a function that returns multiple views. Such functions do not allow the output views to be "
    "modified inplace. You should replace the inplace operation by an out-of-place one"
)


def _link(view: Tensor, input: Tensor) -> Tensor:
    base = input._base
    view._base = input if base is None else base
    view._counter = input._counter or input._shared_counter()
    return view


def _record(derivative: Derivative | None, result: Tensor | Sequence[Tensor], args: Sequence[Any]) -> None:
    """Give the views of a tensor that requires grad their history."""
    node = derivative.begin(args) if derivative is not None and state.grad else None
    inherited = args[0]._autograd.restriction if args[0]._autograd is not None else ""
    if node is not None:
        node.finish(result)
    for view in [result] if isinstance(result, Tensor) else result:
        if node is None:
            view._requires_grad, history(view).restriction = True, MADE_WITHOUT_GRAD
        elif inherited or view is not result:
            history(view).restriction = inherited or ONE_OF_SEVERAL


def view_op(node: str, grad: Rule) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make an op `(input, *arguments)` of a rule `(shape, strides, *arguments)` that returns a Geometry, or a list.

    The rule raises on bad input, and never reaches outside the input. Its answers are remembered, so its arguments
    are plain integers, or tuples of them. It may return None, and then so does the op.
    """

    def define(rule: Callable[..., Any]) -> Callable[..., Any]:
        derivative = Derivative(node, ["input", *parameters_of(rule)[2:]], {"input": grad})

        @geometry.remembered
        def plan(kind: Kind, shape: Shape, strides: Shape, args: tuple[Any, ...]) -> Any:
            found = rule(shape, strides, *args)
            if isinstance(found, list):
                return [_prepare(kind, *each) for each in found]
            return found and _prepare(kind, *found)

        def op(input: Tensor, *args: Any) -> Any:
            if input._storage is None:
                input._settle()
            planned = plan(input._kind, input._array.shape, input._strides, args)
            result: Any
            if type(planned) is tuple:
                result = _make(input, *planned)
            elif planned is None:
                return None
            else:
                result = tuple([_make(input, *each) for each in planned])
            if input._requires_grad or (input._base is not None and input._base._requires_grad):
                _record(derivative, result, (input, *args))
            return result

        op.__name__, op.rule = rule.__name__, rule  # type: ignore[attr-defined]
        return op

    return define


def _prepare(kind: Kind, shape: Shape, strides: Shape, shift: int) -> tuple[Any, ...]:
    itemsize = kind.dtype.itemsize
    kind = kind.dense if geometry.has_format(shape, strides) else kind.strided
    return kind, shape, strides, shift, tuple([stride * itemsize for stride in strides]), 0 if 0 in shape else itemsize


def _make(input: Tensor, kind: Kind, shape: Shape, strides: Shape, shift: int, steps: Shape, unit: int) -> Tensor:
    storage: Any = input._storage
    offset = input._offset + shift
    array = kind.backend.window(storage._bytes, shape, input._array.dtype, offset * unit, steps)
    return _link(window(array, kind, storage, offset, strides), input)


def free_view(
    input: Tensor, dtype: dtypes.dtype, where: Geometry, derivative: Derivative | None = None, *args: Any
) -> Tensor:
    """A view anywhere in the input's storage and of any dtype. Here the offset counts from the storage's start.

    `derivative` takes `(input, *args)`. Without one, the view is cut off from autograd.
    """
    view = over_storage(input._settle(), dtype, *where)
    if derivative is None:
        view._counter = input._shared_counter()
        return view
    _link(view, input)
    if requires_grad(input):
        _record(derivative, view, (input, *args))
    return view
