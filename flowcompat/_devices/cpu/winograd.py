"""3x3 convolution at stride 1 with a quarter of the multiplications, by Winograd's minimal filtering.

The image is cut into square tiles. Tiles and weights are transformed, multiplied point by point (which, over the
channels, is one matrix product for each point), and transformed back. Vectors run along the channels throughout,
so small images waste no lanes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from flowcompat._codegen.ir import F32, I64, Value
from flowcompat._codegen.target import TILE_ROWS, Target
from flowcompat._core.backend import CPU, Array, Shape
from flowcompat._devices.cpu import tiles
from flowcompat._devices.cpu.kernel import Kernel, Launch, divide_up, even_blocks, planned, round_up, split_index

# By tile size. These points give less than half the rounding error of the usual 1 and 2, and are exact in binary.
_POINTS = {2: (0.0, 1.0, -1.0), 4: (0.0, 0.625, -0.625, 1.5, -1.5)}
_GROUP = 16  # channels that are transformed together: one cache line
_SLAB_FLOATS = 3 << 19  # of transformed input at a time, which is to stay in the last-level cache


class _Transforms(NamedTuple):
    input: list[list[float]]
    weight: list[list[float]]
    output: list[list[float]]


@functools.cache
def _transforms(size: int) -> _Transforms:
    """The Toom-Cook matrices for these points and the point at infinity."""
    points = _POINTS[size]
    others = [[other for other in points if other != point] for point in points]
    inputs = [[*np.poly(rest)[::-1].tolist(), 0.0] for rest in others] + [np.poly(points)[::-1].tolist()]
    scales = [math.prod(point - other for other in rest) for point, rest in zip(points, others)]
    weights = [[point**power / scale for power in range(3)] for point, scale in zip(points, scales)] + [[0.0, 0.0, 1.0]]
    outputs = [[*(point**power for point in points), float(power == size - 1)] for power in range(size)]
    return _Transforms(inputs, weights, outputs)


def _apply(matrix: Sequence[Sequence[float]], values: Sequence[Value]) -> list[Value]:
    results = []
    for row in matrix:
        terms = sorted(((factor, value) for factor, value in zip(row, values) if factor), key=lambda term: term[0] != 1)
        total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
        for factor, value in terms[1:]:
            total = total + value if factor == 1 else total - value if factor == -1 else value.times_plus(factor, total)
        results.append(total)
    return results


@functools.cache
def _weight_kernel(target: Target, size: int) -> Kernel:
    """From (outputs, channels, 3, 3) to (point, panel, channel, output within the panel)."""
    k, panel, matrix = Kernel("winograd_weights"), target.panel, _transforms(size).weight
    weight, out = k.array(), k.array()
    outputs, channels, block, point_stride = k.sizes("outputs channels block point_stride")
    first_output, first = split_index(k.task, [channels.divided_up(block)])
    first_output, first = first_output * panel, first * block
    count, present = (channels - first).at_most(block), (outputs - first_output).at_most(panel).at_least(0)
    source = weight + (first_output * channels + first) * 9
    k.call(tiles.copy_block(target), source, 1, channels * 9, count * 9, present, k.scratch, panel, panel)
    with k.loop(count) as channel, k.loop(0, panel, target.lanes) as lane:
        mask = k.first_lanes(present - lane, target.lanes)
        taps = [(k.scratch + ((channel * 9 + tap) * panel + lane)).load(target.lanes, mask) for tap in range(9)]
        place = out + (first_output * channels + (first + channel) * panel + lane)
        for y, row in enumerate(zip(*(_apply(matrix, taps[x::3]) for x in range(3)))):
            for x, value in enumerate(_apply(matrix, row)):
                (place + (y * (size + 2) + x) * point_stride).store(value)
    return k


class _Image:
    """The sizes that both of the other kernels need. A "line" is a row of tiles, counted through the whole batch."""

    def __init__(self, k: Kernel, size: int) -> None:
        self.span = size + 2
        self.across, self.down, self.pitch, self.point_stride = k.sizes("across down pitch point_stride")
        self.first_line, self.lines, self.per_task = k.sizes("first_line lines per_task")
        self.strip_pitch = (self.across * size + 2) * _GROUP + _GROUP


@functools.cache
def _input_kernel(target: Target, size: int) -> Kernel:
    """From (image, channel, y, x) to (point, tile, channel)."""
    k, matrix = Kernel("winograd_input"), _transforms(size).input
    input, out, image = k.array(), k.array(), _Image(k, size)
    channels, height, width, top, left = k.sizes("channels height width top left")
    first, group = split_index(k.task, [channels.divided_up(_GROUP)])
    channel, zero = group * _GROUP, k.value(0.0, F32, _GROUP)
    strips = [k.scratch + image.strip_pitch * y for y in range(image.span)]
    zeros = k.scratch + image.strip_pitch * image.span
    band = zeros + width * _GROUP
    with k.loop(0, image.strip_pitch * image.span + width * _GROUP, _GROUP) as offset:
        (k.scratch + offset).store(zero)
    with k.loop(first * image.per_task, ((first + 1) * image.per_task).at_most(image.lines)) as line:
        number, y0 = split_index(image.first_line + line, [image.down])
        y0 = y0 * size - top
        low, high = y0.at_least(0), (y0 + image.span).at_most(height)
        source = input + (((number * channels + channel) * height + low) * width)
        block = ((high - low).at_least(0) * width, (channels - channel).at_most(_GROUP))
        k.call(tiles.copy_block(target), source, 1, height * width, *block, band, _GROUP, target.panel)
        rows = [band + (y0 + y - low) * width * _GROUP for y in range(image.span)]
        rows = [
            k.pointer_at((y0 + y).within(height).select(row.address(), zeros.address())) for y, row in enumerate(rows)
        ]
        # Down the columns first, once for all the tiles that share a column.
        with k.loop((-left).at_least(0), width.at_most(image.across * size + 2 - left)) as x:
            for strip, value in zip(strips, _apply(matrix, [(row + x * _GROUP).load(_GROUP) for row in rows])):
                (strip + (x + left) * _GROUP).store(value)
        with k.loop(image.span) as y, k.loop(image.across) as tile:
            strip = k.scratch + (image.strip_pitch * y + tile * (size * _GROUP))
            place = out + (y * image.span * image.point_stride + (line * image.across + tile) * image.pitch + channel)
            for n, value in enumerate(_apply(matrix, [(strip + x * _GROUP).load(_GROUP) for x in range(image.span)])):
                (place + n * image.point_stride).store(value)
    return k


@functools.cache
def _output_kernel(target: Target, size: int) -> Kernel:
    """Multiplies some tiles by some of the weights, and transforms the result. Sets `alarm` if any is not finite."""
    k, matrix, panel = Kernel("winograd_output"), _transforms(size).output, target.panel
    transformed, weights, bias, out, alarm = k.array(), k.array(), k.array(), k.array(), k.array(I64)
    image = _Image(k, size)
    channels, outputs, height, width = k.sizes("channels outputs out_height out_width")
    block, weight_stride, ahead_step, sums_stride = k.sizes("block weight_stride ahead_step sums_stride")
    first_output, first = split_index(k.task, [image.lines.divided_up(image.per_task)])
    first_output, first = first_output * block, first * image.per_task
    lines, columns = (
        (image.lines - first).at_most(image.per_task),
        (k.size("padded_outputs") - first_output).at_most(block),
    )
    sums, strips = k.scratch, k.scratch + sums_stride * image.span**2
    band = strips + image.strip_pitch * image.span
    with k.loop(image.span**2) as point:
        lefts = (transformed + (point * image.point_stride + first * image.across * image.pitch), image.pitch)
        rights = weights + (point * weight_stride + first_output * channels)
        sizes, products = (lines * image.across, columns, channels), (sums + point * sums_stride, block)
        tiles.multiply(
            target,
            sizes,
            lefts,
            (rights, panel, channels * panel),
            products,
            ahead=(rights + weight_stride, ahead_step),
        )

    poison = k.variable(0.0, F32, _GROUP)
    with k.loop(0, columns.at_most(outputs - first_output), _GROUP) as column, k.loop(lines) as line:
        channel = first_output + column
        count = (outputs - channel).at_most(_GROUP)
        shift = (bias + channel).load(_GROUP, k.first_lanes(bias.address().equals(0).select(0, count), _GROUP))
        with k.loop(image.span) as y, k.loop(image.across) as tile:
            source = sums + (y * image.span * sums_stride + (line * image.across + tile) * block + column)
            for x, value in enumerate(
                _apply(matrix, [(source + x * sums_stride).load(_GROUP) for x in range(image.span)])
            ):
                (strips + (y * image.strip_pitch + (tile * size + x) * _GROUP)).store(value)
        with k.loop(width) as pixel:
            values = _apply(
                matrix, [(strips + (y * image.strip_pitch + pixel * _GROUP)).load(_GROUP) for y in range(image.span)]
            )
            poison.set(sum(values[1:], values[0]).times_plus(0.0, poison.get()))
            for n, value in enumerate(values):
                (band + (n * width + pixel) * _GROUP).store(value + shift)
        number, y0 = split_index(image.first_line + first + line, [image.down])
        place = out + ((number * outputs + channel) * height + y0 * size) * width
        pixels = (height - y0 * size).at_most(size) * width
        k.call(tiles.copy_block(target), band, 1, _GROUP, count, pixels, place, height * width, panel)
    with k.when(poison.get().fold(lambda one, two: one + two).differs(0.0)):
        alarm[0] = 1
    return k


def _padded_outputs(outputs: int, target: Target) -> int:
    return round_up(outputs, max(target.panel, _GROUP))


def _weight_stride(outputs: int, channels: int, target: Target) -> int:
    return _padded_outputs(outputs, target) * channels + 5 * _GROUP  # padded, so that points use different cache sets


@planned
def _plan_weights(outputs: int, channels: int, size: int, target: Target) -> Launch:
    block = even_blocks(channels, 64)
    return _weight_kernel(target, size).launch(
        _padded_outputs(outputs, target) // target.panel * divide_up(channels, block),
        block * 9 * target.panel,
        outputs=outputs,
        channels=channels,
        block=block,
        point_stride=_weight_stride(outputs, channels, target),
    )


def transform_weights(weight: Array, size: int, target: Target) -> Array:
    outputs, channels = weight.shape[:2]
    result = CPU.empty(((size + 2) ** 2, _weight_stride(outputs, channels, target)), np.float32)
    _plan_weights(outputs, channels, size, target)(weight, result)
    return result


@planned
def _plan(
    input: Shape, output: Shape, padding: Shape, size: int, target: Target, threads: int
) -> tuple[int, list[Any]]:
    """The floats of transformed input, and two launches for each slab of lines."""
    batch, channels, height, width = input
    outputs, span, unit = _padded_outputs(output[1], target), size + 2, max(target.panel, _GROUP)
    down, across, pitch = divide_up(output[2], size), divide_up(output[3], size), round_up(channels, _GROUP) + _GROUP
    # Each slab reads all the weights again, so the more of those, the larger it is.
    slab = even_blocks(batch * down, max(_SLAB_FLOATS // (span**2 * pitch), min(outputs // 4, 128)) // across)
    point_stride, strips = slab * across * pitch + 5 * _GROUP, span * (across * size + 3) * _GROUP
    shared = {"across": across, "down": down, "pitch": pitch, "point_stride": point_stride, "channels": channels}
    launches = []
    for first in range(0, batch * down, slab):
        lines = min(slab, batch * down - first)
        groups, per_task = divide_up(channels, _GROUP), even_blocks(lines, max(1, min(32 // across, lines // threads)))
        forward = _input_kernel(target, size).launch(
            groups * divide_up(lines, per_task),
            strips + (span + 1) * width * _GROUP,
            **shared | {"first_line": first, "lines": lines, "per_task": per_task, "height": height, "width": width},
            top=padding[0],
            left=padding[1],
        )
        per_task = even_blocks(lines, max(1, 64 // across))
        block = even_blocks(outputs, min(64, outputs * divide_up(lines, per_task) // threads), unit)
        steps = divide_up(per_task * across, TILE_ROWS) * block // target.panel * divide_up(channels, 4)
        sums_stride = per_task * across * block + 5 * _GROUP
        back = _output_kernel(target, size).launch(
            divide_up(outputs, block) * divide_up(lines, per_task),
            span**2 * sums_stride + strips + size * output[3] * _GROUP,
            **shared | {"first_line": first, "lines": lines, "per_task": per_task, "block": block},
            outputs=output[1],
            padded_outputs=outputs,
            out_height=output[2],
            out_width=output[3],
            weight_stride=_weight_stride(output[1], channels, target),
            ahead_step=min(64, divide_up(4 * block * channels, steps)),
            sums_stride=sums_stride,
        )
        launches.append((forward, back))
    return span**2 * point_stride, launches


def convolve(
    input: Array, weights: Array, bias: Array, out: Array, padding: Shape, size: int, target: Target, threads: int
) -> bool:
    """False if an inf or NaN came up. The transforms smear one over its whole tile, so the result is then unusable."""
    floats, launches = _plan(input.shape, out.shape, padding, size, target, threads)
    transformed, alarm = CPU.empty((floats,), np.float32), np.zeros(1, np.int64)
    for forward, back in launches:
        forward(input, transformed)
        back(transformed, weights, bias, out, alarm)
    return not alarm[0]


@planned
def best_tile(input: Shape, output: Shape, weights_kept: bool, target: Target) -> int | None:
    """The tile size with the fewest estimated cycles, or None if the direct form has fewer."""
    batch, channels, outputs, rate = input[0], input[1], output[1], 2 * target.lanes
    pixels = batch * round_up(output[2] * output[3], target.lanes)
    costs: dict[int | None, float] = {None: 9 * channels * pixels * (outputs / rate + 0.5)}
    for size in _POINTS:
        count = round_up(batch * divide_up(output[2], size) * divide_up(output[3], size), 2)
        weights = (size + 2) ** 2 * channels * _padded_outputs(outputs, target)
        transforms = (size + 2) ** 2 * count * (round_up(channels, _GROUP) + round_up(outputs, _GROUP)) * 0.6
        costs[size] = weights * (max(count / rate, 1.2) + (0 if weights_kept else 1.5)) + transforms
    return min(costs, key=costs.__getitem__)
