"""Attention for a block of queries at a time, so that the scores never leave the cache."""

from __future__ import annotations

import functools
import math
from typing import Any

from flowcompat._codegen import numerics
from flowcompat._codegen.ir import F32, Pointer, Value
from flowcompat._codegen.numerics import ELEMENTS
from flowcompat._codegen.target import TILE_ROWS, Target
from flowcompat._core.backend import CPU, Shape
from flowcompat._core.form import Form, form_of
from flowcompat._core.geometry import broadcast_strides, preserved_strides
from flowcompat._core.state import policy
from flowcompat._core.tensor import Tensor, allocate_as, forms
from flowcompat._devices.cpu import tiles
from flowcompat._devices.cpu.kernel import (
    Kernel,
    Launch,
    divide_up,
    dot,
    even_blocks,
    is_single_or_half,
    planned,
    round_up,
    setup,
    split_index,
)

_QUERIES = 48
_FEW_QUERIES = 4  # up to here, keys and values are read where they lie


def _exponentiate(
    k: Kernel, target: Target, scores: Pointer, seen: Value, width: Value, scale: Value, mask: Any
) -> Value:
    """Turn the first `seen` scores into unnormalised weights, and the rest of `width` into 0. Gives 1 / their sum."""
    lanes = 2 * target.lanes
    most, total = k.variable(-math.inf, F32, lanes), k.variable(0.0, F32, lanes)
    for place, partial in k.vector_loop(0, seen, lanes):
        values = (scores + place).load(lanes) * scale
        if mask is not None:
            given = numerics.read(mask[0] + place, mask[1], lanes, partial)
            values = given.select(values, -math.inf) if mask[1] == "bool" else values + given
        values = values if partial is None else partial.select(values, -math.inf)
        (scores + place).store(values)
        most.set(most.get().at_least(values))
    peak = most.get().fold(Value.at_least)
    peak = peak.equals(-math.inf).select(0.0, peak)  # a query that sees nothing gives zeros
    with k.loop(0, seen, lanes) as place:
        powers = numerics.exp((scores + place).load(lanes) - peak)
        (scores + place).store(powers)
        total.add(powers)
    with k.loop(seen.divided_up(lanes) * lanes, width, lanes) as place:
        (scores + place).store(k.value(0.0, F32, lanes))
    weight = total.get().fold(lambda one, two: one + two)
    return weight.equals(0.0).select(0.0, 1.0 / weight)


@functools.cache
def _kernel(target: Target, dtype: str, mask_dtype: str | None, few: bool) -> Kernel:
    k, panel, copy = Kernel("attention"), target.panel, tiles.copy_block(target, dtype)
    heads, queries, keys, depth, value_depth = k.sizes("heads queries keys depth value_depth")
    span, block, pitch, causal = k.sizes("span block pitch causal")
    batch, head, first = split_index(k.task, [heads, queries.divided_up(span)])
    starts, pitches = [], []
    for name in ("query", "key", "value", "out", "mask"):
        *strides, row_stride, sharing = k.size_list(name, 4)
        start = k.array(ELEMENTS[mask_dtype or dtype] if name == "mask" else ELEMENTS[dtype])
        starts.append(start + dot((batch, head // sharing), strides))
        pitches.append(row_stride)
    query, key, value, out, mask = starts
    scale, last = k.number().to(F32), ((first + 1) * span).at_most(queries)
    scores, lines, sums, factors, packed_keys, packed_values = (k.scratch + at for at in k.size_list("at", 6))

    def reach(row: Value) -> Value:
        """How many keys the queries before `row` can see."""
        return causal.equals(0).select(keys, row.at_most(keys))

    values: tuple[Any, ...] = (packed_values, panel, keys * panel)
    if few and dtype == "float32":
        values = (value, pitches[2], panel)
    else:
        k.call(copy, value, pitches[2], 1, reach(last), value_depth, *values)
    if not few:
        k.call(copy, key, 1, pitches[1], depth, reach(last), packed_keys, panel, depth * panel)
    with k.loop(first * span, last, block) as row:
        height = (last - row).at_most(block)
        width = reach(row + height)
        k.call(copy, query + row * pitches[0], pitches[0], 1, height, depth, lines, depth, panel)
        if few:
            k.call(tiles.dot_rows(target, dtype), height, width, depth, lines, depth, key, pitches[1], scores, pitch)
        else:
            with k.loop(0, width, k.size("key_block")) as column:
                sizes = (height, (width - column).at_most(k.size("key_block")), depth)
                rights = (packed_keys + column * depth, panel, depth * panel)
                tiles.multiply(target, sizes, (lines, depth), rights, (scores + column, pitch))
        with k.loop(height) as line:
            given = mask_dtype and (mask + (row + line) * pitches[4], mask_dtype)
            factors[line] = _exponentiate(k, target, scores + line * pitch, reach(row + line + 1), width, scale, given)
        with k.loop(0, width, k.size("key_block")) as level:
            sizes = (height, value_depth, (width - level).at_most(k.size("key_block")))
            so_far = (sums, value_depth, level.equals(0).select(tiles.NOTHING, tiles.A_MATRIX))
            rights = (values[0] + level * values[1], *values[1:])
            tiles.multiply(target, sizes, (scores + level, pitch), rights, (sums, value_depth), so_far)
        with k.loop(height) as line:
            for place, partial in k.vector_loop(0, value_depth, target.lanes):
                result = (sums + (line * value_depth + place)).load(target.lanes, partial) * factors[line]
                (out + ((row + line) * pitches[3] + place)).store(numerics.narrow(result, dtype), partial)
    return k


def _in_four_dims(shape: Shape, strides: Shape) -> tuple[Shape, Shape]:
    missing = 4 - len(shape)
    return (1,) * missing + shape, (0,) * missing + strides


@planned
def _plan(given: tuple[Form, ...], causal: bool, target: Target, threads: int) -> tuple[Launch, Form] | None:
    """`given` are query, key, value and, if there is one, the mask. Gives the form of the result too."""
    query, _, value, *mask = given
    rank, shape = len(query.shape), (*query.shape[:-1], value.shape[-1])
    if not is_single_or_half(query.dtype) or rank > 4 or any(len(x.shape) > rank or not x.numel for x in given):
        return None
    out = form_of(CPU, query.dtype, shape, preserved_strides(shape, query.strides) if shape == query.shape else None)
    layouts = [_in_four_dims(each.shape, each.strides) for each in (*given[:3], out, *mask)]
    dtype, mask_dtype = query.dtype.name, mask[0].dtype.name if mask else None
    (batch, heads, queries, depth), (*_, keys, value_depth) = layouts[0][0], layouts[2][0]
    if any(shape[0] > batch or shape[1] > heads or (strides[3] != 1 and shape[3] > 1) for shape, strides in layouts):
        return None
    if mask_dtype and layouts[4][0][3] != keys:
        return None
    strides: dict[str, Shape] = {"mask": (0, 0, 0, 1)}
    for name, (shape, own) in zip(("query", "key", "value", "out", "mask"), layouts):
        strides[name] = (
            *broadcast_strides(shape, own, (batch, *shape[1:2], -1, -1))[:2],
            own[2] * (shape[2] > 1),
            heads // shape[1],
        )
    few, parts = queries <= _FEW_QUERIES, 1
    # Each part packs the keys and values again, so cut only as far as keeps the threads level.
    while batch * heads * parts < 0.9 * round_up(batch * heads * parts, threads) and queries >= 24 * (parts + 1):
        parts += 1
    span = round_up(divide_up(queries, parts), TILE_ROWS)
    block, pitch = even_blocks(span, _QUERIES, TILE_ROWS), round_up(keys, 32) + 48
    packs_values = not few or dtype != "float32"
    rooms = [block * pitch, block * depth, block * value_depth, block]
    rooms += [
        round_up(keys, target.panel) * depth * (not few),
        keys * round_up(value_depth, target.panel) * packs_values,
    ]
    ends = [sum(round_up(room, 16) for room in rooms[:count]) for count in range(7)]
    launch = _kernel(target, dtype, mask_dtype, few).launch(
        batch * heads * divide_up(queries, span),
        ends[-1],
        heads=heads,
        queries=queries,
        keys=keys,
        depth=depth,
        value_depth=value_depth,
        span=span,
        block=block,
        pitch=pitch,
        causal=causal,
        key_block=even_blocks(keys, min(512, target.cache_floats // max(depth, value_depth)), target.panel),
        at=ends,
        **strides,
    )
    return launch, out


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float) -> Any:
    if query._array.size + key._array.size < policy.layers:
        return None
    tensors = [x if x._kind.contiguous or x._strides[-1] == 1 else x.contiguous() for x in (query, key, value)]
    plan = _plan(forms(tensors if mask is None else [*tensors, mask]), is_causal, *setup())
    if plan is None:
        return None
    launch, out = plan[0], allocate_as(plan[1])
    launch(*[each._array for each in tensors], out._array, None if mask is None else mask._array, scale)
    return out
