"""Windows that slide over one channel at a time: depthwise convolution and max pooling."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from flowcompat._codegen import numerics
from flowcompat._codegen.ir import F32, I32, Pointer, Value, Variable
from flowcompat._codegen.target import Target
from flowcompat._core.backend import Shape
from flowcompat._core.sliding import Sliding
from flowcompat._devices.cpu.kernel import Kernel, Launch, divide_up, planned, round_up

_ROWS = 4  # of output at a time, so that their sums do not wait on each other


class _Plane:
    """One plane, padded in scratch memory so that inner loops have no borders. A `step` of 3 means any stride."""

    def __init__(self, k: Kernel, target: Target, step: int) -> None:
        self.k, self.lanes, self.step = k, target.lanes, step
        self.size, self.output, self.kernel, self.stride, self.padding, self.dilation, self.padded = (
            k.size_list(name, 2) for name in ("size", "output", "kernel", "stride", "padding", "dilation", "padded")
        )
        self.area, self.spare = self.output[0] * self.output[1], k.scratch + self.padded[0] * self.padded[1]

    def fill(self, input: Pointer, plane: Value, border: float) -> None:
        k, size, padding = self.k, self.size, self.padding
        source = input + plane // k.size("multiplier") * (size[0] * size[1])
        with k.loop(self.padded[0]) as y:
            reach = (y - padding[0]).within(size[0]).select(size[1], 0).to(I32)
            with k.loop(0, self.padded[1], self.lanes) as x:
                inside = (k.vector(range(self.lanes), I32) + (x - padding[1]).to(I32)).within(reach)
                values = (source + ((y - padding[0]) * size[1] + x - padding[1])).load(self.lanes, inside)
                (k.scratch + (y * self.padded[1] + x)).store(inside.select(values, border))

    def under(self, y: Value, x: Value, dy: Value, dx: Value) -> Value:
        """What a tap sees for a vector of outputs."""
        row, column = (
            at * step + tap * apart for at, step, tap, apart in zip((y, x), self.stride, (dy, dx), self.dilation)
        )
        place = self.k.scratch + (row * self.padded[1] + column)
        values = place.load(self.lanes * self.step) if self.step < 3 else place.load(self.lanes, None, self.stride[1])
        return values.shuffle(values, range(0, 2 * self.lanes, 2)) if self.step == 2 else values


@functools.cache
def _sliding_kernel(target: Target, step: int, pools: bool) -> Kernel:
    k, lanes, border = Kernel("planes"), target.lanes, -math.inf if pools else 0.0
    input, weight, bias, out = (k.array() for _ in range(4))
    plane, (planes, per_task, channels) = _Plane(k, target, step), k.sizes("planes per_task channels")
    with k.loop(k.task * per_task, ((k.task + 1) * per_task).at_most(planes)) as number:
        plane.fill(input, number, border)
        channel, start, vectors = number % channels, k.variable(border, F32), plane.output[1].divided_up(lanes)
        with k.when(bias.address().differs(0)):
            start.set(bias[channel])
        # Right to left: a vector that overhangs its row spills into the next, which is written later.
        with k.loop(0, plane.output[0], _ROWS) as y, k.loop(vectors) as countdown:
            x = (vectors - 1 - countdown) * lanes
            totals = [k.variable(start.get(), F32, lanes) for _ in range(_ROWS)]
            with k.loop(plane.kernel[0]) as dy, k.loop(plane.kernel[1]) as dx:
                for row, total in enumerate(totals):
                    values, tap = (
                        plane.under(y + row, x, dy, dx),
                        (channel * plane.kernel[0] + dy) * plane.kernel[1] + dx,
                    )
                    total.set(
                        numerics.maximum(total.get(), values) if pools else values.times_plus(weight[tap], total.get())
                    )
            for row, total in enumerate(totals):
                (plane.spare + ((y + row) * plane.output[1] + x)).store(total.get())
        for place, mask in k.vector_loop(0, plane.area, lanes):
            (out + (number * plane.area + place)).store((plane.spare + place).load(lanes), mask)
    return k


@functools.cache
def _correlating_kernel(target: Target, step: int) -> Kernel:
    """The gradient of the weights. A task is one channel, through the whole batch."""
    k, lanes = Kernel("plane_weights"), target.lanes
    input, output, out = (k.array() for _ in range(3))
    plane, (planes, channels) = _Plane(k, target, step), k.sizes("planes channels")
    (height, width), taps = plane.output, plane.kernel[0] * plane.kernel[1]
    with k.loop(taps) as tap:
        out[k.task * taps + tap] = 0.0
    with k.loop(k.task, planes, channels) as number:
        plane.fill(input, number, 0.0)
        with k.loop(plane.kernel[0]) as dy, k.loop(plane.kernel[1]) as dx:
            totals = [k.variable(0.0, F32, lanes) for _ in range(_ROWS)]

            def add(y: Value, x: Value, mask: Value | None, total: Variable) -> None:
                grads = (output + (number * plane.area + y * width + x)).load(lanes, mask)
                values = plane.under(y, x, dy, dx)
                total.set(grads.times_plus(values if mask is None else mask.select(values, 0.0), total.get()))

            for x, mask in k.vector_loop(0, width, lanes):
                with k.loop(0, height - height % _ROWS, _ROWS) as y:
                    for row, total in enumerate(totals):
                        add(y + row, x, mask, total)
                with k.loop(height - height % _ROWS, height) as y:
                    add(y, x, mask, totals[0])
            tap = k.task * taps + dy * plane.kernel[1] + dx
            out[tap] += functools.reduce(operator.add, [total.get() for total in totals]).fold(operator.add)
    return k


def _sizes(input: Shape, output: Shape, kernel: Shape, how: Sliding, target: Target) -> tuple[int, dict[str, Any]]:
    """The scratch floats, and the sizes of a `_Plane`."""
    ones = (1,) * (2 - len(kernel))
    given = {"size": input[2:], "output": output[2:], "kernel": kernel, "stride": how.stride, "dilation": how.dilation}
    sizes = {name: ones + each for name, each in given.items()}
    covered = round_up(sizes["output"][0], _ROWS), round_up(sizes["output"][1], target.lanes)
    spans = zip(covered, sizes["stride"], sizes["kernel"], sizes["dilation"])
    height, width = (count * step + (taps - 1) * apart for count, step, taps, apart in spans)
    padded, padding = (height, round_up(width, target.lanes)), (0,) * len(ones) + how.padding
    counts = {"planes": output[0] * output[1], "channels": output[1], "multiplier": output[1] // input[1]}
    return math.prod(padded) + math.prod(covered) + target.lanes, {
        **sizes,
        **counts,
        "padded": padded,
        "padding": padding,
    }


@planned
def plan(input: Shape, output: Shape, kernel: Shape, how: Sliding, pools: bool, target: Target, threads: int) -> Launch:
    """For contiguous float32 in one or two dimensions. Call the result with input, weight, bias and out."""
    scratch, sizes = _sizes(input, output, kernel, how, target)
    per_task = max(divide_up(1 << 12, math.prod(output[2:])), sizes["planes"] // (16 * threads))
    sliding = _sliding_kernel(target, min(how.stride[-1], 3), pools)
    return sliding.launch(divide_up(sizes["planes"], per_task), scratch, per_task=per_task, **sizes)


@planned
def plan_correlation(input: Shape, output: Shape, kernel: Shape, how: Sliding, target: Target) -> Launch:
    """Call the result with the input, the output's gradient and the weights' gradient."""
    scratch, sizes = _sizes(input, output, kernel, how, target)
    return _correlating_kernel(target, min(how.stride[-1], 3)).launch(output[1], scratch, **sizes)
