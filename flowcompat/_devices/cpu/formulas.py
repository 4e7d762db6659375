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
from flowcompat._core.backend import CPU, Array, Shape
from flowcompat._core.elementwise import Elementwise, Promote
from flowcompat._core.form import Form, form_of
from flowcompat._core.primitive import Spec
from flowcompat._core.state import policy
from flowcompat._core.tensor import Tensor, allocate_as, forms, wrap
from flowcompat._devices.cpu import loops, sharing
from flowcompat._devices.cpu.kernel import (
    Launch,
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

_UNKNOWN = object()  # an argument that no kernel can take
_TASK = 1 << 14  # elements: enough to be worth handing to another core
_PARTS = 16
_TRUTHS = frozenset(["eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "isnan"])


@planned
def _traced(
    body: Callable[..., Any], kinds: tuple[Any, ...], constants: tuple[tuple[str, Any], ...]
) -> tuple[Expression, bool] | None:
    try:
        return trace(body, kinds, dict(constants))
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


def _launch(
    expression: Expression, inputs: Sequence[Form], outputs: Sequence[Form], fresh: bool, target: Target, threads: int
) -> Launch | None:
    operands = [*inputs, *outputs]
    shape = geometry.broadcast_shapes(*(each.shape for each in operands))
    strides = [geometry.broadcast_strides(each.shape, each.strides, shape) for each in operands]
    dims = _reduced_dims(expression, len(shape))
    lead = next(n for n in (len(inputs), *range(len(inputs))) if operands[n].numel == math.prod(shape))
    nest = _nest(shape, strides, dims, lead)
    if nest is None:
        return None
    levels, across_rows = nest
    sizes, *steps = zip(*levels)
    accesses = []
    for operand, own in zip(operands, steps):
        along = own[ROW_LOOPS - 1 if across_rows else -1]
        level = loops.PER_ELEMENT if own[-1] else loops.PER_MIDDLE if own[-2] else loops.PER_ROW
        accesses.append(Access(operand.dtype.name, level, {0: BROADCAST, 1: CONTIGUOUS}.get(along, STRIDED)))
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


def _is_safe_target(target: Tensor, args: Sequence[Any]) -> bool:
    """Whether writing element by element gives what writing at the end would."""
    array = target._array
    if target._storage is None:
        return True
    if not target._kind.contiguous and 0 in target._strides:
        return False
    for other in args:
        # One that has no storage yet is alone with its memory.
        if isinstance(other, Tensor) and other._storage is not None and other._array is not array:
            same = (other._form or other._find_form()) is (target._form or target._find_form())
            if np.may_share_memory(array, other._array) and not (same and other.data_ptr() == target.data_ptr()):
                return False
    return True


def _sorted_arguments(args: Sequence[Any]) -> tuple[tuple[Any, ...], list[Array], list[Any]]:
    """What a plan depends on, the arrays, and the numbers."""
    signature, arrays, numbers = [], [], []
    for arg in args:
        if type(arg) is float:
            signature.append(NUMBER)
            numbers.append(arg)
        elif isinstance(arg, Tensor):
            signature.append(arg._form or arg._find_form())
            arrays.append(arg._array)
        elif isinstance(arg, (float, int)) and type(arg) is not bool:
            signature.append(NUMBER)
            numbers.append(arg)
        else:
            signature.append(arg if arg is None or isinstance(arg, (bool, str)) else _UNKNOWN)
    return tuple(signature), arrays, numbers


def _trace_for(body: Callable[..., Any], signature: Sequence[Any], constants: Any) -> tuple[Any, list[Form]]:
    """The trace, or None, and the forms of the tensors."""
    inputs = [each for each in signature if isinstance(each, Form)]
    if _UNKNOWN in signature or any(each.kind.backend is not CPU for each in inputs):
        return None, inputs
    return _traced(body, tuple(TENSOR if isinstance(each, Form) else each for each in signature), constants), inputs


def _result_forms(expression: Expression, inputs: Sequence[Form]) -> list[Form] | None:
    first, whole = inputs[0].dtype, geometry.broadcast_shapes(*(each.shape for each in inputs))
    if not is_single_or_half(first) or not all(is_single_or_half(x.dtype) or x.dtype is dtypes.bool_ for x in inputs):
        return None
    shapes = _result_shapes(expression, [each.shape for each in inputs], whole)
    if shapes is None or 0 in whole or whole not in [*shapes, *(each.shape for each in inputs)]:
        return None
    strides = geometry.elementwise_strides(whole, *((each.shape, each.strides) for each in inputs))
    types = [
        first,
        *(dtypes.bool_ if expression.steps[n].op in _TRUTHS else dtypes.float32 for n in expression.results[1:]),
    ]
    return [form_of(CPU, dtype, shape, strides if shape == whole else None) for dtype, shape in zip(types, shapes)]


@planned
def _plan_formula(
    body: Callable[..., Any], signature: tuple[Any, ...], constants: Any, targets: Any, target: Target, threads: int
) -> tuple[Launch, list[Form], bool] | None:
    """The launch, the forms of the results, and whether they come as a tuple."""
    traced, inputs = _trace_for(body, signature, constants)
    results = traced and _result_forms(traced[0], inputs)
    if not results:
        return None
    if targets is not None:
        usable = all(each.kind.backend is CPU and is_single_or_half(each.dtype) for each in targets)
        if not usable or [each.shape for each in targets] != [each.shape for each in results]:
            return None
    launch = _launch(traced[0], inputs, targets or results, targets is None, target, threads)
    return None if launch is None else (launch, results, traced[1])


def formula(body: Callable[..., Any], targets: Sequence[Tensor] | None, args: Sequence[Any], constants: Any) -> Any:
    signature, arrays, numbers = _sorted_arguments(args)
    plan = _plan_formula(body, signature, tuple(constants.items()), targets and forms(targets), *setup())
    if plan is None or (targets and not all(_is_safe_target(each, args) for each in targets)):
        return None
    launch, results, several = plan
    if not several and not targets:
        result = allocate_as(results[0])
        launch(*arrays, result._array, *numbers)
        return result
    outputs = targets or tuple([allocate_as(each) for each in results])
    launch(*arrays, *[each._array for each in outputs], *numbers)
    return outputs


def _is_readable(dtype: dtypes.dtype) -> bool:
    return dtype.name in numerics.ELEMENTS and (dtype is not dtypes.float16 or is_single_or_half(dtype))


@planned
def _plan_elementwise(
    op: Elementwise, signature: tuple[Any, ...], common: dtypes.dtype, out: Form, target: Target, threads: int
) -> Launch | None:
    if op.name not in numerics.OPS or not is_single_or_half(common) or out.dtype not in (common, dtypes.bool_):
        return None
    if op.promote is Promote.TO_BOOL and common is not dtypes.float32:  # halves are compared in their own precision
        return None
    traced, inputs = _trace_for(_single_op(op.name), signature, ())
    usable = traced and all(_is_readable(each.dtype) for each in inputs)
    return _launch(traced[0], inputs, [out], False, target, threads) if usable else None


_single_op = functools.cache(single_op)


def elementwise(op: Elementwise, out: Tensor, operands: Sequence[Any], common: dtypes.dtype) -> Tensor | None:
    signature, arrays, numbers = _sorted_arguments(operands)
    launch = _plan_elementwise(op, signature, common, out._form or out._find_form(), *setup())
    if not _is_safe_target(out, operands):
        return None
    if launch is None:
        return sharing.elementwise(op, out, operands, common)
    launch(*arrays, out._array, *numbers)
    return out


def reduction(name: str) -> Callable[..., Tensor | None]:
    def body(input: Any, *, dims: Shape) -> Any:
        return getattr(input, name)(dims, keepdim=True)

    def tuned(spec: Spec, input: Tensor, dims: Shape, keepdim: bool) -> Tensor | None:
        if input._array.size < policy.elementwise or not dims or spec.dtype is not input._kind.dtype:
            return None
        if (
            math.prod(spec.shape) == 1
            and input._array.size % _PARTS == 0
            and input._array.size > 4 * _TASK
            and spec.dtype is dtypes.float32
        ):
            # In equal parts first, since one row would be one task.
            dense = input._array.ravel("K") if geometry.is_dense(*input._layout()) else None
            parts = dense is not None and formula(
                body, None, (wrap(dense.reshape(_PARTS, -1), input._kind.dense),), {"dims": (1,)}
            )
            input, dims = (parts, (0,)) if isinstance(parts, Tensor) else (input, dims)
        kept = formula(body, None, (input,), {"dims": tuple(dims)})
        if kept is None or spec.strides is not None or not kept._kind.contiguous:
            return None
        return wrap(kept._array.reshape(spec.shape), kept._kind)

    return tuned


def _itself(value: Any) -> Any:
    return value


@planned
def _plan_copy(source: Form, out: Form, target: Target, threads: int) -> Launch | None:
    if not (is_single_or_half(out.dtype) and _is_readable(source.dtype)):
        return None
    expression = trace(_itself, (TENSOR,), {})[0]
    return plan_transpose(source, out, target, threads) or _launch(expression, [source], [out], False, target, threads)


def copy(out: Tensor, source: Tensor) -> Tensor | None:
    launch = _plan_copy(*forms([source, out]), *setup())
    if launch is None or not _is_safe_target(out, [source]):
        return None
    launch(source._array, out._array)
    return out


@planned
def _plan_flip(input: Form, dims: Shape, out: Form, target: Target, threads: int) -> Launch | None:
    strides = tuple(-stride if dim in dims else stride for dim, stride in enumerate(input.strides))
    return _plan_copy(Form(input.kind, input.shape, strides), out, target, threads)


def flip(spec: Spec, input: Tensor, dims: Shape) -> Tensor | None:
    if input._array.size < max(policy.elementwise, 2):
        return None
    result = spec.allocate(CPU)
    source, out = forms([input, result])
    launch = _plan_flip(source, dims, out, *setup())
    if launch is None:
        return None
    launch(np.flip(input._array, dims), result._array)
    return result
