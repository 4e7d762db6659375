"""Ops that walk along one dimension, with each line on its own: running sums, and the places of extremes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from flowcompat._codegen.ir import F32, F64, I64, Value
from flowcompat._codegen.numerics import isnan
from flowcompat._core import dtypes
from flowcompat._core.backend import CPU, Shape
from flowcompat._core.form import Form
from flowcompat._core.primitive import Spec
from flowcompat._core.state import policy
from flowcompat._core.tensor import Tensor, forms
from flowcompat._devices.cpu.kernel import (
    Kernel,
    Launch,
    divide_up,
    dot,
    merge_dims,
    padded_loops,
    planned,
    split_index,
)

_OUTER_LOOPS = 3
_WIDTH = 16  # lines that are walked together, one in each lane


@functools.cache
def _kernel(action: str, side_by_side: tuple[bool, bool]) -> Kernel:
    """`side_by_side` says whether neighbouring lines are neighbours in the input, and in the results."""
    k = Kernel("lines")
    input, values, indices = k.array(), k.array(), k.array(I64)
    *outer, lines, length = k.size_list("sizes", _OUTER_LOOPS + 2)
    reads, writes = k.size_list("reads", _OUTER_LOOPS + 2), k.size_list("writes", _OUTER_LOOPS + 2)
    apart = [None if near else strides[-2] for near, strides in zip(side_by_side, (reads, writes))]
    groups, per_task = k.sizes("groups per_task")
    with k.loop(k.task * per_task, ((k.task + 1) * per_task).at_most(groups)) as group:
        *at, first = split_index(group, [*outer[1:], lines.divided_up(_WIDTH)])
        source, place = input + dot([*at, first * _WIDTH], reads[:-1]), dot([*at, first * _WIDTH], writes[:-1])
        for _, mask in k.vector_loop(0, (lines - first * _WIDTH).at_most(_WIDTH), _WIDTH):

            def read(step: Value | int, mask: Value | None = mask) -> Value:
                return (source + reads[-1] * step).load(_WIDTH, mask, apart[0])

            if action == "cumsum":
                total = k.variable(0.0, F64, _WIDTH)
                with k.loop(length) as step:
                    total.add(read(step).to(F64))
                    (values + (place + writes[-1] * step)).store(total.get().to(F32), mask, apart[1])
                continue
            best, where = k.variable(read(0)), k.variable(0, I64, _WIDTH)
            with k.loop(1, length) as step:
                value = read(step)
                beats = value > best.get() if action == "max" else value < best.get()
                wins = beats | (isnan(value) & ~isnan(best.get()))
                best.set(wins.select(value, best.get()))
                where.set(wins.select(step, where.get()))
            (values + place).store(best.get(), mask, apart[1])
            (indices + place).store(where.get(), mask, apart[1])
    return k


@planned
def _plan(action: str, input: Form, dim: int, out_strides: Shape) -> Launch | None:
    shape, strides = input.shape, [input.strides, out_strides]
    others = sorted((each for each in range(len(shape)) if each != dim), key=lambda each: -input.strides[each])
    loops = merge_dims(shape, strides, others)
    if input.dtype is not dtypes.float32 or not 0 < len(loops) <= _OUTER_LOOPS + 1 or loops[-1][0] < 4:
        return None
    sizes, reads, writes = zip(
        *padded_loops(loops, _OUTER_LOOPS + 1, 2), (shape[dim], *(each[dim] for each in strides))
    )
    groups, per_task = math.prod(sizes[:-2]) * divide_up(sizes[-2], _WIDTH), divide_up(1 << 11, shape[dim])
    return _kernel(action, (reads[-2] == 1, writes[-2] == 1)).launch(
        divide_up(groups, per_task), sizes=sizes, reads=reads, writes=writes, groups=groups, per_task=per_task
    )


def cumsum(spec: Spec, input: Tensor, dim: int) -> Tensor | None:
    if input._array.size < max(policy.elementwise, 2):
        return None
    result = spec.allocate(CPU)
    launch = _plan("cumsum", *forms([input]), dim, result.stride())
    if launch is None:
        return None
    launch(input._array, result._array, None)
    return result


def extreme(action: str, with_values: bool) -> Callable[..., Any]:
    def tuned(specs: Any, input: Tensor, dim: int | None, keepdim: bool) -> Any:
        # Along contiguous memory, numpy's own search is vectorised.
        if dim is None or input._array.size < max(policy.elementwise, 2) or input.stride(dim) == 1:
            return None
        shape = (specs[0] if with_values else specs).shape
        values, indices = Spec(shape, input.dtype).allocate(CPU), Spec(shape, dtypes.int64).allocate(CPU)
        strides = values.stride() if keepdim else (*values.stride()[:dim], 0, *values.stride()[dim:])
        launch = _plan(action, *forms([input]), dim, strides)
        if launch is None:
            return None
        launch(input._array, values._array, indices._array)
        return (values, indices) if with_values else indices

    return tuned
