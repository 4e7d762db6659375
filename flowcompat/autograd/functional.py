"""Derivatives of a function of tensors at a point. `vectorize` never changes a result: each row takes one pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import flowcompat
from flowcompat._core.state import setting
from flowcompat._core.tensor import Tensor
from flowcompat.autograd._linearization import Linearization, tracked

Function = Callable[..., Any]


def _tensors(value: Any, what: str) -> tuple[Tensor, ...]:
    values = value if isinstance(value, tuple) else (value,)
    for each in values:
        if not isinstance(each, Tensor):
            raise TypeError(f"The {what} must be either a Tensor or a tuple of Tensors, but got a {type(each)}.")
    return values


def _packed_like(model: Any, values: Sequence[Any]) -> Any:
    return tuple(values) if isinstance(model, tuple) else values[0]


def _record(func: Function, inputs: Any, create_graph: bool, strict: bool) -> tuple[Any, Linearization]:
    points = [tracked(each, create_graph) for each in _tensors(inputs, "inputs")]
    with setting(grad=True):
        result = func(*points)
    outputs = _tensors(result, "outputs of the function")
    shown = outputs if create_graph else [output.detach() for output in outputs]
    return _packed_like(result, shown), Linearization(outputs, points, create_graph, strict)


def _record_gradient(func: Function, inputs: Any, create_graph: bool, strict: bool) -> tuple[Tensor, Linearization]:
    result, first = _record(func, inputs, create_graph, strict)
    if not isinstance(result, Tensor) or result.numel() != 1:
        raise RuntimeError("The function must return a single Tensor with a single element to have a Hessian")
    slopes = Linearization(first.outputs, first.inputs, True, strict).pull([flowcompat.ones_like(result)])
    return result, Linearization(slopes, first.inputs, create_graph, strict)


def _vectors(v: Any, models: Sequence[Tensor]) -> Sequence[Tensor]:
    if v is None:
        if len(models) != 1 or models[0].numel() != 1:
            raise RuntimeError("The vector v can only be None if it would be a single Tensor with a single element.")
        return [flowcompat.ones_like(models[0])]
    vectors = _tensors(v, "v")
    given, expected = ([tuple(each.shape) for each in group] for group in (vectors, models))
    if given != expected:
        raise RuntimeError(f"v has invalid size: should be {expected} but got {given}.")
    return vectors


def vjp(func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> Any:
    """The function's result, and `v` times its Jacobian."""
    result, linear = _record(func, inputs, create_graph, strict)
    return result, _packed_like(inputs, linear.pull(_vectors(v, linear.outputs), retain_graph=False))


def jvp(func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> Any:
    """The function's result, and its Jacobian times `v`."""
    result, linear = _record(func, inputs, create_graph, strict)
    return result, _packed_like(result, linear.push(_vectors(v, linear.inputs)))


def vhp(func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> Any:
    """A scalar function's result, and `v` times its Hessian."""
    result, linear = _record_gradient(func, inputs, create_graph, strict)
    return result, _packed_like(inputs, linear.pull(_vectors(v, linear.inputs), retain_graph=False))


def hvp(func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> Any:
    """A scalar function's result, and its Hessian times `v`."""
    result, linear = _record_gradient(func, inputs, create_graph, strict)
    return result, _packed_like(inputs, linear.push(_vectors(v, linear.inputs)))


def _matrix(linear: Linearization, outputs: Any, inputs: Any, strategy: str) -> Any:
    if strategy not in ("reverse-mode", "forward-mode"):
        raise ValueError(f'Expected strategy to be either "forward-mode" or "reverse-mode", but got {strategy!r}')
    blocks = linear.by_rows() if strategy == "reverse-mode" else linear.by_columns()
    return _packed_like(outputs, [_packed_like(inputs, row) for row in blocks])


def jacobian(
    func: Function,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """For each output and each input, a tensor with the dimensions of the one and then of the other."""
    result, linear = _record(func, inputs, create_graph, strict)
    return _matrix(linear, result, inputs, strategy)


def hessian(
    func: Function,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    """The second derivatives of a scalar function, for each pair of inputs."""
    return _matrix(_record_gradient(func, inputs, create_graph, strict)[1], inputs, inputs, outer_jacobian_strategy)
