"""The record of an op that only looks at its input's storage in another way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from flowcompat._core import dtypes
from flowcompat._core.autograd.derivative import Derivative, Rule, parameters_of
from flowcompat._core.autograd.graph import History, history, requires_grad
from flowcompat._core.backend import Shape
from flowcompat._core.form import Form, Memo, form_of
from flowcompat._core.state import state
from flowcompat._core.tensor import Tensor, over_storage, window

Geometry = tuple[Shape, Shape, int]  # shape, strides, and offset from the input's

MADE_WITHOUT_GRAD = "was created in no_grad mode, so autograd cannot account for changes to it"
ONE_OF_SEVERAL = (
    "is the output of a function that returns multiple views. Such functions do not allow the output views to be "
    "modified inplace. You should replace the inplace operation by an out-of-place one"
)


def _record(derivative: Derivative, result: Tensor | tuple[Tensor, ...], input: Tensor, args: Sequence[Any]) -> None:
    """Give the views of a tensor that requires grad their history."""
    node = derivative.begin((input, *args)) if state.grad else None
    if node is not None:
        node.finish(result)
    inherited = input._autograd.restriction if input._autograd is not None else ""
    for view in result if isinstance(result, tuple) else (result,):
        if node is None:
            view._requires_grad, view._autograd = True, _CutOff()
        elif inherited or view is not result:
            history(view).restriction = inherited or ONE_OF_SEVERAL


class _CutOff(History):
    restriction = MADE_WITHOUT_GRAD


def view_op(node: str, grad: Rule) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make an op `(input, *arguments)` of a rule `(shape, strides, *arguments)` that returns a Geometry, or a list.

    The rule raises on bad input, and never reaches outside the input. Its answers are remembered, so its arguments
    are plain integers, or tuples of them. It may return None, and then so does the op.
    """

    def define(rule: Callable[..., Any]) -> Callable[..., Any]:
        derivative = Derivative(node, ["input", *parameters_of(rule)[2:]], {"input": grad})

        plans = Memo()

        def plan(source: Form, args: tuple[Any, ...]) -> Any:
            def prepared(shape: Shape, strides: Shape, shift: int) -> tuple[Form, int, int]:
                form = form_of(source.kind.backend, source.dtype, tuple(shape), tuple(strides))
                return form, shift, source.dtype.itemsize if form.numel else 0

            found = rule(source.shape, source.strides, *args)
            return [prepared(*each) for each in found] if isinstance(found, list) else found and prepared(*found)

        def op(input: Tensor, *args: Any) -> Any:
            key = input._form or input._find_form(), args
            planned = plans.get(key) or plans.keep(key, plan(*key))
            result: Any
            if type(planned) is tuple:
                result = _make(input, planned)
            elif planned is None:
                return None
            else:
                result = tuple([_make(input, each) for each in planned])
            if input._requires_grad or (input._base is not None and input._base._requires_grad):
                _record(derivative, result, input, args)
            return result

        op.__name__, op.rule = rule.__name__, rule  # type: ignore[attr-defined]
        return op

    return define


def _make(input: Tensor, planned: tuple[Form, int, int]) -> Tensor:
    form, shift, unit = planned
    storage, base = input._storage, input._base
    if storage is None:
        storage = input._settle()
    offset = input._offset + shift
    array = form.kind.backend.window(form.shape, input._array.dtype, storage._memory, offset * unit, form.steps)
    view = window(array, form, storage, offset)
    view._base = input if base is None else base
    view._counter = input._counter or input._shared_counter()
    return view


def free_view(
    input: Tensor, dtype: dtypes.dtype, where: Geometry, derivative: Derivative | None = None, *args: Any
) -> Tensor:
    """A view anywhere in the input's storage and of any dtype. Here the offset counts from the storage's start.

    `derivative` takes `(input, *args)`. Without one, the view is cut off from autograd.
    """
    view = over_storage(input._settle(), dtype, *where)
    view._counter = input._shared_counter()
    if derivative is not None:
        view._base = input if input._base is None else input._base
        if requires_grad(input):
            _record(derivative, view, input, args)
    return view
