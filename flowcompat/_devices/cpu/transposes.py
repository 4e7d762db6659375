"""Copies between tensors that are contiguous along different dimensions, a square block at a time."""

from __future__ import annotations

import functools
import math

from flowcompat._codegen.numerics import ELEMENTS
from flowcompat._codegen.target import Target
from flowcompat._core.form import Form
from flowcompat._core.geometry import broadcast_strides
from flowcompat._devices.cpu.kernel import (
    Kernel,
    Launch,
    divide_up,
    dot,
    merge_dims,
    padded_loops,
    split_index,
)
from flowcompat._devices.cpu.tiles import copy_block

_OUTER_LOOPS = 4
_ROWS, _COLUMNS = 128, 64


@functools.cache
def _kernel(target: Target, source_dtype: str, dtype: str) -> Kernel:
    k = Kernel("transpose")
    source, out = k.array(ELEMENTS[source_dtype]), k.array(ELEMENTS[dtype])
    *outer, rows, columns = k.size_list("sizes", _OUTER_LOOPS + 2)
    reads, writes = k.size_list("reads", _OUTER_LOOPS + 2), k.size_list("writes", _OUTER_LOOPS + 2)
    blocks, per_task = k.sizes("blocks per_task")
    with k.loop(k.task * per_task, ((k.task + 1) * per_task).at_most(blocks)) as block:
        *batch, row, column = split_index(block, [*outer[1:], rows.divided_up(_ROWS), columns.divided_up(_COLUMNS)])
        at = [*batch, row * _ROWS, column * _COLUMNS]
        size = (rows - at[-2]).at_most(_ROWS), (columns - at[-1]).at_most(_COLUMNS)
        routine = copy_block(target, source_dtype, dtype)
        k.call(routine, source + dot(at, reads), *reads[-2:], *size, out + dot(at, writes), writes[-2], target.panel)
    return k


def plan_transpose(source: Form, out: Form, target: Target, threads: int) -> Launch | None:
    """None if this copy is no transposition, or one of too few rows."""
    shape = out.shape
    strides = [broadcast_strides(source.shape, source.strides, shape), out.strides]
    loops = merge_dims(shape, strides, sorted(range(len(shape)), key=lambda dim: -out.strides[dim]))
    rows = next((loop for loop in loops[:-1] if loop[1] == 1), None)
    if rows is None or rows[0] < target.lanes or len(loops) > _OUTER_LOOPS + 2 or not source.dtype.is_floating_point:
        return None
    columns = loops.pop()
    if columns[1] <= 1 or columns[2] != 1 or columns[0] < 4:
        return None
    loops.remove(rows)
    sizes, reads, writes = zip(*padded_loops(loops, _OUTER_LOOPS, 2), rows, columns)
    blocks = math.prod(sizes[:-2]) * divide_up(rows[0], _ROWS) * divide_up(columns[0], _COLUMNS)
    per_task = max(2, blocks // (16 * threads))
    kernel = _kernel(target, source.dtype.name, out.dtype.name)
    return kernel.launch(
        divide_up(blocks, per_task), sizes=sizes, reads=reads, writes=writes, blocks=blocks, per_task=per_task
    )
