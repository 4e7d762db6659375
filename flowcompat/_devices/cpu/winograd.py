"""3x3 convolution at stride 1 with a quarter of the multiplications, by Winograd's minimal filtering.

The image is cut into square tiles. Tiles and weights are transformed, multiplied point by point (which, over the
channels, is one matrix product for each point), and transformed back. Vectors run along the channels throughout,
so small images waste no lanes.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from flowcompat._codegen.ir import F32, I64, Value
from flowcompat._codegen.target import TILE_ROWS, Target
from flowcompat._core import dtypes
from flowcompat._core.backend import CPU, Array, Shape
from flowcompat._core.form import Form
from flowcompat._core.tensor import Tensor, forms
from flowcompat._devices.cpu import gemm, tiles
from flowcompat._devices.cpu.gemm import Matrix, Product
from flowcompat._devices.cpu.kernel import (
    Kernel,
    Launch,
    divide_up,
    dot,
    even_blocks,
    padded_loops,
    planned,
    round_up,
    setup,
    split_index,
)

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
    """From (outputs, channels, 3, 3) to (point, panel, channel, output within the panel).

    For a transposed convolution, from (channels, outputs, 3, 3) with the taps reversed.
    """
    k, panel, matrix = Kernel("winograd_weights"), target.panel, _transforms(size).weight
    weight, out, copy = k.array(), k.array(), tiles.copy_block(target)
    outputs, channels, block, point_stride, transposed = k.sizes("outputs channels block point_stride transposed")
    first_output, first = split_index(k.task, [channels.divided_up(block)])
    first_output, first = first_output * panel, first * block
    count, present = (channels - first).at_most(block), (outputs - first_output).at_most(panel).at_least(0)
    with k.when(transposed.equals(0)):
        source = weight + (first_output * channels + first) * 9
        k.call(copy, source, 1, channels * 9, count * 9, present, k.scratch, panel, panel)
    with k.when(transposed.differs(0)), k.loop(count) as channel:
        source = weight + ((first + channel) * outputs + first_output) * 9
        (source + 2 * 9 * outputs).prefetch()
        k.call(copy, source, 1, 9, 9, present, k.scratch + (channel * 9 + 8) * panel, -panel, panel)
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
        self.strides = k.size_list("strides", 3)  # between images, channels and pixels
        self.strip_pitch = (self.across * size + 2) * _GROUP + _GROUP


@functools.cache
def _input_kernel(target: Target, size: int, of_gradient: bool) -> Kernel:
    """From (image, channel, y, x) to (point, tile, channel). The tiles of an output's gradient do not overlap."""
    k, transforms = Kernel("winograd_input"), _transforms(size)
    matrix = list(zip(*transforms.output)) if of_gradient else transforms.input
    reach = len(matrix[0])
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
        low, high = y0.at_least(0), (y0 + reach).at_most(height)
        source = input + dot((number, channel, low * width), image.strides)
        block = ((high - low).at_least(0) * width, (channels - channel).at_most(_GROUP))
        k.call(tiles.copy_block(target), source, image.strides[2], image.strides[1], *block, band, _GROUP, target.panel)
        rows = [band + (y0 + y - low) * width * _GROUP for y in range(reach)]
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
            for n, value in enumerate(_apply(matrix, [(strip + x * _GROUP).load(_GROUP) for x in range(reach)])):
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
        place = out + dot((number, channel, y0 * size * width), image.strides)
        pixels, copy = (height - y0 * size).at_most(size) * width, tiles.copy_block(target)
        with k.when(image.strides[2].equals(1)):
            k.call(copy, band, 1, _GROUP, count, pixels, place, image.strides[1], panel)
        with k.when(image.strides[2].differs(1)):
            k.call(copy, band, _GROUP, 1, pixels, count, place, image.strides[2], panel)
    with k.when(poison.get().fold(operator.add).differs(0.0)):
        alarm[0] = 1
    return k


def _floats(shape: Shape) -> Array:
    return CPU.empty(shape, dtypes.float32.numpy)


def _padded_outputs(outputs: int, target: Target) -> int:
    return round_up(outputs, max(target.panel, _GROUP))


def _weight_stride(outputs: int, channels: int, target: Target) -> int:
    return _padded_outputs(outputs, target) * channels + 5 * _GROUP  # padded, so that points use different cache sets


@planned
def _plan_weights(outputs: int, channels: int, transposed: bool, size: int, target: Target) -> Launch:
    block = even_blocks(channels, 64)
    return _weight_kernel(target, size).launch(
        _padded_outputs(outputs, target) // target.panel * divide_up(channels, block),
        block * 9 * target.panel,
        outputs=outputs,
        channels=channels,
        block=block,
        transposed=transposed,
        point_stride=_weight_stride(outputs, channels, target),
    )


def transform_weights(weight: Array, transposed: bool, size: int, target: Target) -> Array:
    outputs, channels = weight.shape[1::-1] if transposed else weight.shape[:2]
    result = _floats(((size + 2) ** 2, _weight_stride(outputs, channels, target)))
    _plan_weights(outputs, channels, transposed, size, target)(weight, result)
    return result


class _Tiling(NamedTuple):
    size: int
    down: int
    across: int
    slab: int  # lines that are transformed at a time

    @classmethod
    def of(cls, input: Shape, output: Shape, size: int) -> _Tiling:
        down, across = divide_up(output[2], size), divide_up(output[3], size)
        # Each slab reads all the weights again, so the more of those, the larger it is.
        count = max(_SLAB_FLOATS // ((size + 2) ** 2 * _pitch(input[1])), min(output[1] // 4, 128))
        return cls(size, down, across, even_blocks(input[0] * down, count // across))

    @property
    def strips(self) -> int:
        return (self.size + 2) * (self.across * self.size + 3) * _GROUP

    def point_stride(self, channels: int) -> int:
        return self.slab * self.across * _pitch(channels) + 5 * _GROUP

    def slabs(self, batch: int) -> list[range]:
        return [
            range(first, min(first + self.slab, batch * self.down)) for first in range(0, batch * self.down, self.slab)
        ]

    def sizes(self, image: Form, channels: int, lines: range) -> dict[str, Any]:
        """What an `_Image` needs. `channels` are those of the transformed tiles."""
        pixel = 1 if image.kind.contiguous else image.shape[1]
        strides = math.prod(image.shape[1:]), math.prod(image.shape[2:]) if pixel == 1 else 1, pixel
        tiles = {"pitch": _pitch(channels), "point_stride": self.point_stride(channels), "channels": channels}
        return {**self._asdict(), **tiles, "first_line": lines.start, "lines": len(lines), "strides": strides}

    def transforming(self, image: Form, lines: range, padding: Shape | None, target: Target, threads: int) -> Launch:
        """With no padding, `image` is the gradient of the output."""
        _, channels, height, width = image.shape
        per_task = even_blocks(len(lines), max(1, min(32 // self.across, len(lines) // threads)))
        return _input_kernel(target, self.size, padding is None).launch(
            divide_up(channels, _GROUP) * divide_up(len(lines), per_task),
            self.strips + (self.size + 3) * width * _GROUP,
            **self.sizes(image, channels, lines),
            **dict(zip(("top", "left"), padding or (0, 0)), per_task=per_task, height=height, width=width),
        )


def _pitch(channels: int) -> int:
    return round_up(channels, _GROUP) + _GROUP


@planned
def _plan(
    input: Form, output: Form, padding: Shape, size: int, target: Target, threads: int
) -> tuple[Shape, list[Any]]:
    """The shape of the transformed input, and two launches for each slab."""
    tiling, channels, points = _Tiling.of(input.shape, output.shape, size), input.shape[1], (size + 2) ** 2
    outputs, launches = _padded_outputs(output.shape[1], target), []
    for lines in tiling.slabs(input.shape[0]):
        per_task = even_blocks(len(lines), max(1, 64 // tiling.across))
        groups, count = divide_up(len(lines), per_task), per_task * tiling.across
        block = even_blocks(outputs, min(64, outputs * groups // threads), max(target.panel, _GROUP))
        steps = divide_up(count, TILE_ROWS) * block // target.panel * divide_up(channels, 4)
        sums_stride = count * block + 5 * _GROUP
        back = _output_kernel(target, size).launch(
            divide_up(outputs, block) * groups,
            points * sums_stride + tiling.strips + size * output.shape[3] * _GROUP,
            **tiling.sizes(output, channels, lines),
            per_task=per_task,
            block=block,
            outputs=output.shape[1],
            padded_outputs=outputs,
            out_height=output.shape[2],
            out_width=output.shape[3],
            weight_stride=_weight_stride(output.shape[1], channels, target),
            ahead_step=min(128, divide_up(4 * block * channels, steps)),
            sums_stride=sums_stride,
        )
        launches.append((tiling.transforming(input, lines, padding, target, threads), back))
    return (points, tiling.point_stride(channels)), launches


def convolve(input: Tensor, weights: Array, bias: Array, out: Tensor, padding: Shape, size: int) -> bool:
    """False if an inf or NaN came up. The transforms smear one over its whole tile, so the result is then unusable.

    The images are float32, and contiguous or channels-last.
    """
    shape, launches = _plan(*forms([input, out]), padding, size, *setup())
    transformed, alarm = _floats(shape), np.zeros(1, np.int64)
    for forward, back in launches:
        forward(input._array, transformed)
        back(transformed, weights, bias, out._array, alarm)
    return not alarm[0]


@functools.cache
def _weight_gradient_kernel(target: Target, size: int) -> Kernel:
    """From (point, output, channel) back to (output, channel, 3, 3). A task is one output."""
    k, lanes, matrix = Kernel("winograd_weight_gradient"), target.lanes, list(zip(*_transforms(size).weight))
    sums, out, alarm = k.array(), k.array(), k.array(I64)
    (channels, point_stride), span, poison = k.sizes("channels point_stride"), size + 2, k.variable(0.0, F32, lanes)
    for channel, mask in k.vector_loop(0, channels, lanes):
        source = sums + (k.task * channels + channel)
        rows = [
            _apply(matrix, [(source + (y * span + x) * point_stride).load(lanes, mask) for x in range(span)])
            for y in range(span)
        ]
        for x, column in enumerate(zip(*rows)):
            for y, value in enumerate(_apply(matrix, column)):
                (k.scratch + ((y * 3 + x) * (channels + _GROUP) + channel)).store(value)
                poison.set(value.times_plus(0.0, poison.get()))
    k.call(
        tiles.copy_block(target),
        k.scratch,
        1,
        (channels + _GROUP),
        channels,
        9,
        out + k.task * channels * 9,
        9,
        target.panel,
    )
    with k.when(poison.get().fold(operator.add).differs(0.0)):
        alarm[0] = 1
    return k


@planned
def _plan_correlation(input: Form, output: Form, padding: Shape, size: int, target: Target, threads: int) -> Any:
    tiling, points = _Tiling.of(input.shape, output.shape, size), (size + 2) ** 2
    channels, outputs, launches = input.shape[1], output.shape[1], []
    strides = tiling.point_stride(outputs), tiling.point_stride(channels), outputs * channels + 5 * _GROUP
    batches = padded_loops([(points, *strides, strides[2])], gemm.BATCH_LOOPS, 4)
    sums = Matrix(channels, 1)
    for lines in tiling.slabs(input.shape[0]):
        operands = Matrix(1, _pitch(outputs)), Matrix(_pitch(channels), 1), sums, sums if lines.start else None
        product = gemm.plan(Product(outputs, channels, len(lines) * tiling.across, *operands, batches), target, threads)
        of_output = tiling.transforming(output, lines, None, target, threads)
        launches.append((of_output, tiling.transforming(input, lines, padding, target, threads), product))
    finish = _weight_gradient_kernel(target, size).launch(
        outputs, 9 * (channels + _GROUP), channels=channels, point_stride=strides[2]
    )
    return [(points, stride) for stride in strides], launches, finish


def correlate(input: Tensor, output: Tensor, out: Array, padding: Shape, size: int) -> bool:
    """The weights' gradient: for each point, a sum over the tiles. False if an inf or NaN came up."""
    shapes, launches, finish = _plan_correlation(*forms([input, output]), padding, size, *setup())
    (left, right, sums), alarm = map(_floats, shapes), np.zeros(1, np.int64)
    for of_output, of_input, product in launches:
        of_output(output._array, left)
        of_input(input._array, right)
        product(left, right, sums, sums)
    finish(sums, out, alarm)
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
