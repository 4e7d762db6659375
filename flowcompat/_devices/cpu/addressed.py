"""Reads, writes and additions at the places that index tensors name: embedding, gather, scatter and their kin."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from flowcompat._codegen.ir import F32, I8, I16, I32, I64, Pointer, Value
from flowcompat._codegen.target import Target
from flowcompat._core import dtypes, geometry
from flowcompat._core.backend import CPU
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
    setup,
    split_index,
)

_OUTER_LOOPS = 4
_BY_SIZE = {1: I8, 2: I16, 4: I32, 8: I64}


@functools.cache
def _kernel(target: Target, action: str, element: str, indices: tuple[tuple[str, bool], ...], in_runs: bool) -> Kernel:
    """`indices` gives each one's type, and whether it changes in the inner loop. `in_runs` makes that loop a copy."""
    k = Kernel("addressed")
    starts = [k.array(element), k.array(element), *(k.array(kind) for kind, _ in indices)]
    strides = [k.size_list(f"strides{place}", _OUTER_LOOPS + 1) for place in range(len(starts))]
    *sizes, inner = k.size_list("sizes", _OUTER_LOOPS + 1)
    limits, steps = k.size_list("limits", len(indices)), k.size_list("steps", len(indices))
    rows, per_task = k.sizes("rows per_task")

    def shift(pointers: Sequence[Pointer], changing: bool, position: Value | int) -> Value | int:
        total: Value | int = 0
        for pointer, own, (_, changes), limit, step in zip(pointers, strides[2:], indices, limits, steps):
            if changes == changing:
                index = pointer[position * own[-1]].to(I64)
                index = (index < 0).select(index + limit, index)
                # The op has checked the bounds. This keeps memory safe even if the indices change meanwhile.
                total = index.within(limit).select(index, 0) * step + total
        return total

    def move(chosen: Pointer, listed: Pointer, lanes: int = 0, mask: Value | None = None) -> None:
        source, destination = (chosen, listed) if action == "read" else (listed, chosen)
        values = source.load(lanes, mask)
        destination.store(values + destination.load(lanes, mask) if action == "add" else values, mask)

    with k.loop(k.task * per_task, ((k.task + 1) * per_task).at_most(rows)) as row:
        at = split_index(row, sizes[1:])
        table, listed, *pointers = (start + dot(at, own[:-1]) for start, own in zip(starts, strides))
        table += shift(pointers, False, 0)
        if in_runs:
            for place, mask in k.vector_loop(0, inner, target.lanes):
                move(table + place, listed + place, target.lanes, mask)
        else:
            with k.loop(inner) as place:
                move(table + (place * strides[0][-1] + shift(pointers, True, place)), listed + place * strides[1][-1])
    return k


@planned
def _plan(action: str, start: int, operands: tuple[Form, ...], target: Target, threads: int) -> Launch | None:
    """`operands` are the indexed tensor, the values that are read from it or written to it, and the indices."""
    (dtype, table_shape, table_strides), (_, value_shape, value_strides), *indices = [
        (each.dtype, each.shape, each.strides) for each in operands
    ]
    end, common = start + len(indices), geometry.broadcast_shapes(*(shape for _, shape, _ in indices))
    shape, before, after = (
        (*table_shape[:start], *common, *table_shape[end:]),
        (0,) * start,
        (0,) * len(table_shape[end:]),
    )
    if geometry.broadcast_shapes(shape, value_shape) != shape or math.prod(shape) < policy.elementwise:
        return None
    strides = [
        (*table_strides[:start], *[0] * len(common), *table_strides[end:]),
        geometry.broadcast_strides(value_shape, value_strides, shape),
    ]
    strides += [before + geometry.broadcast_strides(own, steps, common) + after for _, own, steps in indices]
    loops = merge_dims(shape, strides, range(len(shape)))
    if len(loops) > _OUTER_LOOPS + 1 or 0 in table_shape:
        return None
    sizes, *steps = zip(*padded_loops(loops, _OUTER_LOOPS + 1, len(strides)))
    kinds = tuple((_BY_SIZE[index[0].itemsize], own[-1] != 0) for index, own in zip(indices, steps[2:]))
    in_runs, rows = steps[0][-1] == steps[1][-1] == 1 and dtype.itemsize >= 4, math.prod(sizes[:-1])
    # Two writes may name one place, so writing is one task, in order.
    per_task = max(divide_up(1 << 14, sizes[-1]), rows // (16 * threads)) if action == "read" else rows
    return _kernel(target, action, F32 if action == "add" else _BY_SIZE[dtype.itemsize], kinds, in_runs).launch(
        divide_up(rows, per_task),
        sizes=sizes,
        limits=table_shape[start:end],
        steps=table_strides[start:end],
        rows=rows,
        per_task=per_task,
        **{f"strides{place}": own for place, own in enumerate(steps)},
    )


def _is_usable(table: Tensor, indices: Sequence[Tensor]) -> bool:
    return (
        table.itemsize in _BY_SIZE
        and bool(indices)
        and all(each.dtype in (dtypes.int64, dtypes.int32) for each in indices)
    )


def read(spec: Spec, input: Tensor, start: int, *indices: Tensor) -> Tensor | None:
    if math.prod(spec.shape) < policy.elementwise or not _is_usable(input, indices):
        return None
    result = spec.allocate(CPU)
    launch = _plan("read", start, forms([input, result, *indices]), *setup())
    if launch is None:
        return None
    launch(input._array, result._array, *[index._array for index in indices])
    return result


def writer(action: str) -> Callable[..., Tensor | None]:
    def tuned(target: Tensor, values: Tensor, start: int, *indices: Tensor) -> Tensor | None:
        if not _is_usable(target, indices) or values.dtype is not target.dtype:
            return None
        if action == "add" and target.dtype is not dtypes.float32:
            return None
        launch = _plan(action, start, forms([target, values, *indices]), *setup())
        if launch is None or any(np.may_share_memory(target._array, other._array) for other in (values, *indices)):
            return None
        launch(target._array, values._array, *[index._array for index in indices])
        return target

    return tuned
