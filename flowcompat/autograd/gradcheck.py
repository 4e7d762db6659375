"""Checking gradients against finite differences."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import flowcompat
from flowcompat._core import dtypes
from flowcompat._core.state import setting
from flowcompat._core.tensor import Tensor
from flowcompat.autograd import function
from flowcompat.autograd._linearization import Linearization, tracked

Function = Callable[..., Any]


class GradcheckError(RuntimeError):
    """The gradients that autograd gives are not those of the function."""


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, (tuple, list)) else (value,)


def _is_variable(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _inexact_outputs(func: Function, inputs: Sequence[Any]) -> list[Tensor]:
    """As real tensors, so that the parts of a complex number count as two outputs."""
    with setting(grad=True):
        outputs = [each for each in _as_tuple(func(*inputs)) if isinstance(each, Tensor)]
        inexact = [each for each in outputs if each.dtype.category >= dtypes.FLOATING]
        return [flowcompat.view_as_real(each) if each.is_complex() else each for each in inexact]


def _finite_differences(evaluate: Callable[[], list[Tensor]], variable: Tensor, eps: float) -> list[Tensor]:
    """The Jacobian of each output as a matrix. The variable itself is nudged, since the function may close over it."""
    elements = variable.data.as_strided((variable.untyped_storage().nbytes() // variable.itemsize,), (1,), 0)
    places = flowcompat.arange(len(elements), device="cpu").as_strided(
        variable.shape, variable.stride(), variable.storage_offset()
    )

    def slopes(place: int, direction: complex) -> list[Tensor]:
        original, sides = elements[place].clone(), []
        try:
            for step in (eps * direction, -eps * direction):
                elements[place] = original + step
                sides.append([output.detach().flatten().clone() for output in evaluate()])
        finally:
            elements[place] = original
        return [(above - below) / (2 * eps) * direction for above, below in zip(*sides)]

    columns = []
    for place in places.flatten().tolist():
        real = slopes(place, 1)
        columns.append([a + b for a, b in zip(real, slopes(place, 1j))] if variable.is_complex() else real)
    return [flowcompat.stack(column, 1) for column in zip(*columns)]


def _compare(func: Function, inputs: Sequence[Any], eps: float, atol: float, rtol: float, nondet_tol: float) -> None:
    variables, outputs = list(filter(_is_variable, inputs)), _inexact_outputs(func, inputs)
    # As in torch, outputs without a history are held to a zero gradient only when none has one.
    checked = [place for place, output in enumerate(outputs) if output.requires_grad] or range(len(outputs))
    linear = Linearization(outputs, variables, create_graph=False)
    analytical, repeated = linear.by_rows(), linear.by_rows()
    for column, variable in enumerate(variables):
        numerical = _finite_differences(lambda: _inexact_outputs(func, inputs), variable, eps)
        for row in checked if numerical else ():
            expected = numerical[row].to(variable.device, variable.dtype)
            found, again = (blocks[row][column].reshape(expected.shape) for blocks in (analytical, repeated))
            if not found.allclose(expected, rtol=rtol, atol=atol):
                raise GradcheckError(
                    f"Jacobian mismatch for output {row} with respect to input {column},\n"
                    f"numerical:{expected.mT}\nanalytical:{found.mT}\n"
                )
            if not found.allclose(again, rtol=0, atol=nondet_tol):
                raise GradcheckError(f"Backward is not reentrant: two runs differ by more than {nondet_tol=}")


def gradcheck(
    func: Function,
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_batched_forward_grad: bool = False,
    check_forward_ad: bool = False,
    check_backward_ad: bool = True,
    fast_mode: bool = False,
    masked: bool | None = None,
) -> bool:
    """Whether autograd's Jacobian of `func` by the inputs that require grad agrees with finite differences.

    The whole Jacobian is compared, even in `fast_mode`. That covers the batched and dtype checks too, since batched
    gradients are the same passes, and the engine converts each gradient. `masked` concerns only sparse tensors.
    """
    if check_forward_ad or check_batched_forward_grad or not check_backward_ad:
        raise NotImplementedError("gradcheck: flowcompat has no forward-mode gradients to check")
    inputs = _as_tuple(inputs)
    if not any(map(_is_variable, inputs)):
        raise ValueError("gradcheck expects at least one input tensor to require gradient, but none of them does.")
    for place, each in enumerate(inputs):
        if _is_variable(each) and each.dtype not in (dtypes.float64, dtypes.complex128):
            warnings.warn(f"Input #{place} is not of double precision, so this check will likely fail.", stacklevel=2)
        if _is_variable(each) and any(size > 1 and not step for size, step in zip(each.shape, each.stride())):
            raise RuntimeError(f"Input #{place} has a dimension with stride 0, so its elements cannot be varied apart.")
    try:
        _compare(func, inputs, eps, atol, rtol, nondet_tol)
        if check_undefined_grad:
            _check_missing_gradients(func, inputs)
    except GradcheckError:
        if raise_exception:
            raise
        return False
    return True


class _DropGradient(function.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor) -> Tensor:
        return input.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        return None


def _check_missing_gradients(func: Function, inputs: Sequence[Any]) -> None:
    with setting(grad=True):
        outputs = [_DropGradient.apply(output) for output in _inexact_outputs(func, inputs)]
    linear = Linearization(outputs, list(filter(_is_variable, inputs)), create_graph=False)
    try:
        found = linear.pull([flowcompat.zeros_like(output) for output in outputs])
    except (RuntimeError, TypeError, AttributeError) as error:
        raise GradcheckError("Expected backward function to handle undefined output grads.") from error
    if any(grad.any() for grad in found):
        raise GradcheckError("Expected all input grads to be undefined or zero when all output grads are undefined.")


def gradgradcheck(
    func: Function,
    inputs: Any,
    grad_outputs: Any = None,
    *,
    gen_non_contig_grad_outputs: bool = False,
    check_fwd_over_rev: bool = False,
    check_rev_over_rev: bool = True,
    **options: Any,
) -> bool:
    """`gradcheck`, with its `options`, of the gradient as a function of `inputs` and of `grad_outputs`."""
    inputs = _as_tuple(inputs)

    def random_seed(output: Tensor) -> Tensor:
        pairs = output.new_empty(*output.shape, 2).uniform_(-1, 1)
        return tracked(pairs[..., 0] if gen_non_contig_grad_outputs else pairs[..., 0].contiguous(), False)

    def outputs_at(given: Sequence[Any]) -> list[Tensor]:
        with setting(grad=True):
            return list(filter(_is_variable, _as_tuple(func(*given))))

    def gradient(*both: Any) -> tuple[Tensor, ...]:
        given, seeds = both[: len(inputs)], both[len(inputs) :]
        return tuple(Linearization(outputs_at(given), list(filter(_is_variable, given)), True).pull(seeds))

    seeds = map(random_seed, outputs_at(inputs)) if grad_outputs is None else _as_tuple(grad_outputs)
    modes = {"check_forward_ad": check_fwd_over_rev, "check_backward_ad": check_rev_over_rev}
    return gradcheck(gradient, (*inputs, *seeds), **modes, **options)
