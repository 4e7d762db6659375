"""Runs formulas, elementwise ops, reductions and copies as generated loops: decides the loop order, and the tasks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowcompat._codegen import numerics
from flowcompat._codegen.target import Target
from flowcompat._codegen.trace import NUMBER, REDUCTIONS, TENSOR, Expression, Untraceable, single_op, trace
from flowcompat._core import dtypes, geometry
from flowcompat._core.backend import CPU, Shape
from flowcompat._core.elementwise import Elementwise, Promote
from flowcompat._core.primitive import Spec
from flowcompat._core.state import policy
from flowcompat._core.tensor import Tensor, allocate, wrap
from flowcompat._devices.cpu import loops
from flowcompat._devices.cpu.kernel import (
    Launch,
    Operand,
    describe,
    divide_up,
    even_blocks,
    is_single_or_half,
    merge_dims,
    padded_loops,
    planned,
    setup,
)
from flowcompat._devices.cpu.loops import BROADCAST, CONTIGUOUS, ROW_LOOPS, STRIDED, Access
from flowcompat._devices.cpu.transposes import plan_transpose

_TASK = 1 << 14  # elements: enough to be worth handing to another core
_TRUTHS = frozenset(["eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "isnan"])


class _Traced:
    """An expression, hashed by identity, since plans are looked up by it on every call."""

    def __init__(self, expression: Expression, several: bool) -> None:
        self.expression, self.several = expression, several


@planned
def _traced(body: Callable[..., Any], kinds: tuple[Any, ...], constants: tuple[tuple[str, Any], ...]) -> _Traced | None:
    try:
        return _Traced(*trace(body, kinds, dict(constants)))
    except (Untraceable, TypeError):
        return None


def _reduced_dims(expression: Expression, rank: int) -> list[int]:
    return sorted({dim % rank for dim in expression.dims}) if rank else []


def _result_shapes(expression: Expression, shapes: Sequence[Shape], whole: Shape) -> list[Shape] | None:
    """None unless each reduction is of the whole shape, and each result is whole or reduced."""
    dims = _reduced_dims(expression, len(whole))
    reduced = tuple(1 if dim in dims else size for dim, size in enumerate(whole))
    found: list[Shape] = []
    for op, inputs, detail in expression.steps:
        shape = shapes[detail] if op == "tensor" else geometry.broadcast_shapes(*(found[each] for each in inputs))
        if op in REDUCTIONS and (shape != whole or not dims):
            return None
        found.append(reduced if op in REDUCTIONS else shape)
    results = [found[place] for place in expression.results]
    return results if all(shape in (whole, reduced) for shape in results) else None


def _nest(shape: Shape, strides: Sequence[Shape], dims: Sequence[int], lead: int) -> tuple[list[Any], bool] | None:
    """The loops, in the memory order of the operand `lead`, and whether vectors run across rows."""
    order = sorted(range(len(shape)), key=lambda dim: -strides[lead][dim])
    rows = merge_dims(shape, strides, [dim for dim in order if dim not in dims])
    within = merge_dims(shape, strides, [dim for dim in order if dim in dims])
    across_rows = bool(dims and rows and rows[-1][1 + lead] == 1 and rows[-1][0] >= 4)
    if not dims and rows:
        short = len(rows) > 1 and rows[-1][0] < 4 <= rows[-2][0]  # then the loop around it makes better vectors
        within = [rows.pop(-2 if short else -1)]
    if len(rows) > ROW_LOOPS or len(within) > 2:
        return None
    return padded_loops(rows, ROW_LOOPS, len(strides)) + padded_loops(within, 2, len(strides)), across_rows


@planned
def _plan(
    traced: _Traced,
    inputs: tuple[Operand, ...],
    outputs: tuple[Operand, ...],
    fresh: bool,
    target: Target,
    threads: int,
) -> Launch | None:
    expression, operands = traced.expression, inputs + outputs
    shape = geometry.broadcast_shapes(*(own for _, own, _ in operands))
    strides = [geometry.broadcast_strides(own, steps, shape) for _, own, steps in operands]
    dims = _reduced_dims(expression, len(shape))
    lead = next(n for n in (len(inputs), *range(len(inputs))) if math.prod(operands[n][1]) == math.prod(shape))
    nest = _nest(shape, strides, dims, lead)
    if nest is None:
        return None
    levels, across_rows = nest
    sizes, *steps = zip(*levels)
    accesses = []
    for (dtype, _, _), own in zip(operands, steps):
        along = own[ROW_LOOPS - 1 if across_rows else -1]
        level = loops.PER_ELEMENT if own[-1] else loops.PER_MIDDLE if own[-2] else loops.PER_ROW
        accesses.append(Access(dtype.name, level, {0: BROADCAST, 1: CONTIGUOUS}.get(along, STRIDED)))
    # A size of 1 hides how often a value changes, and then an output could be stored before it is known.
    if sizes[-1] == 1:
        return None
    width = loops.vector_width(target, bool(dims), across_rows) if across_rows else 1
    units = math.prod(sizes[: ROW_LOOPS - 1]) * divide_up(sizes[ROW_LOOPS - 1], width)
    costly = any(step.op in numerics.COSTLY for step in expression.steps)
    grain = max(_TASK >> (2 * costly), math.prod(shape) // (16 * threads))
    part = sizes[-1] if dims else even_blocks(sizes[-1], grain, 64)
    per_task = divide_up(grain, sizes[-2] * part * width)
    return loops.kernel_for(target, expression, tuple(accesses), across_rows, fresh).launch(
        divide_up(units, per_task) * divide_up(sizes[-1], part),
        sizes=sizes,
        units=units,
        per_task=per_task,
        part=part,
        **{f"strides{place}": own for place, own in enumerate(steps)},
    )


def _is_safe_target(target: Tensor, tensors: Sequence[Tensor]) -> bool:
    """Whether writing element by element gives what writing at the end would."""
    array = target._array
    if not target._kind.contiguous and 0 in target._strides:
        return False
    return all(
        other._array is array
        or not np.may_share_memory(array, other._array)
        or (other.data_ptr() == target.data_ptr() and describe([other]) == describe([target]))
        for other in tensors
    )


def _run(traced: _Traced, tensors: list[Tensor], numbers: list[Any], outputs: Sequence[Tensor], fresh: bool) -> bool:
    launch = _plan(traced, describe(tensors), describe(outputs), fresh, *setup())
    if launch is not None:
        launch(*[tensor._array for tensor in tensors], *[output._array for output in outputs], *numbers)
    return launch is not None


def _sorted_arguments(args: Sequence[Any]) -> tuple[tuple[Any, ...], list[Tensor], list[Any]] | None:
    """What the trace depends on, the tensors, and the numbers."""
    kinds, tensors, numbers = [], [], []
    for arg in args:
        if isinstance(arg, Tensor):
            if arg._kind.backend is not CPU:
                return None
            kinds.append(TENSOR)
            tensors.append(arg)
        elif arg is None or isinstance(arg, (bool, str)):
            kinds.append(arg)
        elif isinstance(arg, (float, int)):
            kinds.append(NUMBER)
            numbers.append(arg)
        else:
            return None
    return tuple(kinds), tensors, numbers


@planned
def _specs(traced: _Traced, inputs: tuple[Operand, ...]) -> list[Spec] | None:
    first = inputs[0][0]
    if not is_single_or_half(first) or not all(
        is_single_or_half(each) or each is dtypes.bool_ for each, _, _ in inputs
    ):
        return None
    whole = geometry.broadcast_shapes(*(shape for _, shape, _ in inputs))
    shapes = _result_shapes(traced.expression, [shape for _, shape, _ in inputs], whole)
    if shapes is None or 0 in whole or all(shape != whole for shape in [*shapes, *(own for _, own, _ in inputs)]):
        return None
    strides = geometry.elementwise_strides(whole, *(operand[1:] for operand in inputs))
    specs: list[Spec] = []
    for place, shape in zip(traced.expression.results, shapes):
        dtype = first if not specs else dtypes.bool_ if traced.expression.steps[place].op in _TRUTHS else dtypes.float32
        specs.append(Spec(shape, dtype, strides if shape == whole else None))
    return specs


def formula(body: Callable[..., Any], targets: Sequence[Tensor] | None, args: Sequence[Any], constants: Any) -> Any:
    arguments = _sorted_arguments(args)
    traced = arguments and _traced(body, arguments[0], tuple(constants.items()))
    if not arguments or not traced:
        return None
    _, tensors, numbers = arguments
    specs = _specs(traced, describe(tensors))
    if specs is None:
        return None
    if targets is not None:
        fits = [spec.shape for spec in specs] == [target._array.shape for target in targets] and all(
            target._kind.backend is CPU and is_single_or_half(target._kind.dtype) and _is_safe_target(target, tensors)
            for target in targets
        )
        return targets if fits and _run(traced, tensors, numbers, targets, False) else None
    outputs = [allocate(spec.shape, spec.dtype, CPU, spec.strides) for spec in specs]
    if not _run(traced, tensors, numbers, outputs, True):
        return None
    return tuple(outputs) if traced.several else outputs[0]


_single_op = functools.cache(single_op)


def _is_readable(tensor: Tensor) -> bool:
    dtype = tensor._kind.dtype
    return dtype.name in numerics.ELEMENTS and (dtype is not dtypes.float16 or is_single_or_half(dtype))


def elementwise(op: Elementwise, out: Tensor, operands: Sequence[Any], common: dtypes.dtype) -> Tensor | None:
    # Halves are compared in their own precision, which a float32 kernel would not do.
    if op.name not in numerics.OPS or not is_single_or_half(common):
        return None
    if (op.promote is Promote.TO_BOOL and common is not dtypes.float32) or out.dtype not in (common, dtypes.bool_):
        return None
    arguments = _sorted_arguments(operands)
    traced = arguments and _traced(_single_op(op.name), arguments[0], ())
    if not arguments or not traced:
        return None
    _, tensors, numbers = arguments
    usable = all(map(_is_readable, tensors)) and _is_safe_target(out, tensors)
    return out if usable and _run(traced, tensors, numbers, [out], False) else None


def reduction(name: str) -> Callable[..., Tensor | None]:
    def body(input: Any, *, dims: Shape) -> Any:
        return getattr(input, name)(dims, keepdim=True)

    def tuned(spec: Spec, input: Tensor, dims: Shape, keepdim: bool) -> Tensor | None:
        if input._array.size < policy.elementwise or not dims or spec.dtype is not input._kind.dtype:
            return None
        kept = formula(body, None, (input,), {"dims": tuple(dims)})
        if kept is None or spec.strides is not None or not kept._kind.contiguous:
            return None
        return wrap(kept._array.reshape(spec.shape), kept._kind)

    return tuned


def _itself(value: Any) -> Any:
    return value


def copy(out: Tensor, source: Tensor) -> Tensor | None:
    if not (is_single_or_half(out._kind.dtype) and _is_readable(source) and _is_safe_target(out, [source])):
        return None
    launch = plan_transpose(*describe([source, out]), *setup())
    if launch is not None and not np.may_share_memory(out._array, source._array):
        launch(source._array, out._array)
        return out
    traced = _traced(_itself, (TENSOR,), ())
    return out if traced and _run(traced, [source], [], [out], False) else None
