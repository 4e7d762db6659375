"""Sums and maxima over tables of windows on the last two axes: average pooling, interpolation, pooling with indices.

For each row of the result, the input's rows are combined first, a vector at a time. Only then are columns gathered.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from flowcompat._codegen.ir import F32, I32, I64, Value
from flowcompat._codegen.numerics import isnan
from flowcompat._codegen.target import Target
from flowcompat._core import dtypes
from flowcompat._core.backend import Array
from flowcompat._core.primitive import Spec
from flowcompat._core.state import policy
from flowcompat._core.tensor import Tensor, allocate
from flowcompat._devices.cpu.kernel import Kernel, Launch, divide_up, is_single_or_half, planned, round_up, setup
from flowcompat._devices.cpu.products import as_specified, float32_array

_MOST_TAPS = 64  # longer sums would need the reference's care about rounding
_WIDEST = 16


class _Table(NamedTuple):
    """By tap and window. A tap that a window lacks has the position `size`, where the kernel keeps a neutral value."""

    positions: Array
    weights: Array


_ONE_ROW = _Table(np.zeros((1, _WIDEST), np.int32), np.ones((1, _WIDEST), np.float32))
_tables: weakref.WeakKeyDictionary[Any, _Table] = weakref.WeakKeyDictionary()


def _table(windows: Any) -> _Table:
    """`windows` is the op's own description of one axis."""
    if windows not in _tables:
        taps, padding = np.arange(windows.count.max(initial=1))[:, None], ((0, 0), (0, -len(windows) % _WIDEST))
        positions = np.where(taps < windows.count, windows.start + taps * windows.step, windows.size)
        weights = np.ones(positions.shape) if windows.weights is None else windows.weights[: len(taps)]
        weights = np.where(taps < windows.count, weights if windows.divisor is None else weights / windows.divisor, 0)
        positions = np.pad(np.clip(positions, 0, windows.size), padding, constant_values=windows.size)
        _tables[windows] = _Table(
            np.ascontiguousarray(positions, np.int32), np.ascontiguousarray(np.pad(weights, padding), np.float32)
        )
    return _tables[windows]


def _better(value: Value, index: Value, best: Value, best_index: Value) -> Value:
    """Of equal maxima the first wins, and of NaNs the last."""
    later = index > best_index
    return isnan(value).select(~isnan(best) | later, (value > best) | (value.equals(best) & ~later))


@functools.cache
def _kernel(target: Target, maxima: bool) -> Kernel:
    k, lanes, neutral, nowhere = Kernel("windows"), target.lanes, -math.inf if maxima else 0.0, 2**31 - 1
    input, out, indices = k.array(), k.array(), k.array(I64)
    positions, weights = zip(*[(k.array(I32), k.array()) for _ in range(2)])
    size, length, taps, pitch = (k.size_list(name, 2) for name in ("size", "length", "taps", "pitch"))
    rows, per_task = k.sizes("rows per_task")
    line, line_indices = k.scratch, (k.scratch + k.size("indices_at")).of(I32)
    with k.loop(k.task * per_task, ((k.task + 1) * per_task).at_most(rows)) as row:
        plane, y = input + row // length[0] * (size[0] * size[1]), row % length[0]

        def combined(axis: int, window: Value, fetch: Any) -> tuple[Value, Value]:
            total, where = k.variable(neutral, F32, lanes), k.variable(nowhere, I32, lanes)
            with k.loop(taps[axis]) as tap:
                value, other = fetch(tap * pitch[axis] + window)
                if maxima:
                    wins = _better(value, other, total.get(), where.get())
                    total.set(wins.select(value, total.get()))
                    where.set(wins.select(other, where.get()))
                else:
                    total.set(value.times_plus(other, total.get()))
            return total.get(), where.get()

        for x, mask in k.vector_loop(0, size[1], lanes):

            def down(entry: Value, x: Value = x, mask: Value | None = mask) -> tuple[Value, Value]:
                source = positions[0][entry].to(I64)
                exists, start = source < size[0], source.at_most(size[0] - 1) * size[1] + x
                value = exists.select((plane + start).load(lanes, mask), neutral)
                index = exists.select(k.vector(range(lanes), I32) + start.to(I32), nowhere)
                return value, index if maxima else weights[0][entry]

            total, where = combined(0, y, down)
            (line + x).store(total)
            if maxima:
                (line_indices + x).store(where)
        line[size[1]], line_indices[size[1]] = neutral, nowhere

        def across(entry: Value) -> tuple[Value, Value]:
            sources = (positions[1] + entry).load(lanes)
            return line.gather(sources), line_indices.gather(sources) if maxima else (weights[1] + entry).load(lanes)

        for x, mask in k.vector_loop(0, length[1], lanes):
            total, where = combined(1, x, across)
            (out + (row * length[1] + x)).store(total, mask)
            if maxima:
                (indices + (row * length[1] + x)).store(where.to(I64).at_most(size[0] * size[1] - 1), mask)
    return k


@planned
def _plan(planes: int, axes: tuple[tuple[int, ...], ...], maxima: bool, target: Target, threads: int) -> Launch:
    size, length, taps, pitch = zip(*axes)
    rows, room = planes * length[0], round_up(size[1] + 1, _WIDEST)
    per_task = max(divide_up(1 << 12, length[1]), rows // (16 * threads))
    sizes = {"size": size, "length": length, "taps": taps, "pitch": pitch}
    return _kernel(target, maxima).launch(
        divide_up(rows, per_task), 2 * room, rows=rows, per_task=per_task, indices_at=room, **sizes
    )


def _run(spec: Spec, input: Tensor, windows: Sequence[Any], indices: Tensor | None) -> Tensor | None:
    area, size = math.prod(along.size for along in windows), input._array.size
    if (
        len(windows) > 2
        or not is_single_or_half(spec.dtype)
        or size < policy.layers
        or area >= 2**31
        or 0 in spec.shape
    ):
        return None
    if any(along.count.max() > _MOST_TAPS for along in windows):
        return None
    tables = [_ONE_ROW, *map(_table, windows)][-2:]
    sizes = [(1, 1), *((along.size, len(along)) for along in windows)][-2:]
    axes = tuple((*pair, *table.positions.shape) for pair, table in zip(sizes, tables))
    result, launch = allocate(spec.shape, dtypes.float32), _plan(size // area, axes, indices is not None, *setup())
    launch(float32_array(input), result._array, None if indices is None else indices._array, *tables[0], *tables[1])
    return as_specified(result, spec)


def window_sums(spec: Spec, input: Tensor, windows: Sequence[Any]) -> Tensor | None:
    return _run(spec, input, windows, None)


def window_maxima_with_indices(specs: Sequence[Spec], input: Tensor, windows: Sequence[Any]) -> Any:
    indices = allocate(specs[1].shape, dtypes.int64)
    values = _run(specs[0], input, windows, indices)
    return None if values is None else (values, as_specified(indices, specs[1]))
