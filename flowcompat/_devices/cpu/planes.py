"""Windows that slide over one channel at a time: depthwise convolution and max pooling."""

from __future__ import annotations

import functools
import math

from flowcompat._codegen import numerics
from flowcompat._codegen.ir import F32
from flowcompat._codegen.target import Target
from flowcompat._core.backend import Shape
from flowcompat._core.sliding import Sliding
from flowcompat._devices.cpu.kernel import Kernel, Launch, divide_up, planned, round_up, split_index

_ROWS = 4  # of output at a time, so that their sums do not wait on each other


@functools.cache
def _kernel(target: Target, pools: bool, step: int) -> Kernel:
    """Each plane is padded in scratch memory, so the inner loop has no borders. A `step` of 3 means any stride."""
    k, lanes, fill = Kernel("planes"), target.lanes, -math.inf if pools else 0.0
    input, weight, bias, out = (k.array() for _ in range(4))
    size, output, kernel, stride, padding, dilation, padded = (
        k.size_list(name, 2) for name in ("size", "output", "kernel", "stride", "padding", "dilation", "padded")
    )
    planes, per_task, channels, multiplier = k.sizes("planes per_task channels multiplier")
    results = k.scratch + padded[0] * padded[1]
    with k.loop(k.task * per_task, ((k.task + 1) * per_task).at_most(planes)) as plane:
        source, channel = input + plane // multiplier * (size[0] * size[1]), split_index(plane, [channels])[1]
        with k.loop(padded[0]) as y:
            reach = (y - padding[0]).within(size[0]).select(size[1], 0).to("i32")
            with k.loop(0, padded[1], lanes) as x:
                inside = (k.vector(range(lanes), "i32") + (x - padding[1]).to("i32")).within(reach)
                values = (source + ((y - padding[0]) * size[1] + x - padding[1])).load(lanes, inside)
                (k.scratch + (y * padded[1] + x)).store(inside.select(values, fill))
        start = k.variable(fill, F32)
        with k.when(bias.address().differs(0)):
            start.set(bias[channel])
        vectors = output[1].divided_up(lanes)
        # Right to left: a vector that overhangs its row spills into the next, which is written later.
        with k.loop(0, output[0], _ROWS) as y, k.loop(vectors) as countdown:
            x = (vectors - 1 - countdown) * lanes
            totals = [k.variable(start.get(), F32, lanes) for _ in range(_ROWS)]
            corner = k.scratch + (y * stride[0] * padded[1] + x * stride[1])
            with k.loop(kernel[0]) as dy, k.loop(kernel[1]) as dx:
                for row, total in enumerate(totals):
                    place = corner + ((dy * dilation[0] + row * stride[0]) * padded[1] + dx * dilation[1])
                    values = place.load(lanes * step) if step < 3 else place.load(lanes, None, stride[1])
                    values = values.shuffle(values, range(0, 2 * lanes, 2)) if step == 2 else values
                    if pools:
                        total.set(numerics.maximum(total.get(), values))
                    else:
                        total.set(values.times_plus(weight[(channel * kernel[0] + dy) * kernel[1] + dx], total.get()))
            for row, total in enumerate(totals):
                (results + ((y + row) * output[1] + x)).store(total.get())
        area = output[0] * output[1]
        for place, mask in k.vector_loop(0, area, lanes):
            (out + (plane * area + place)).store((results + place).load(lanes), mask)
    return k


@planned
def plan(input: Shape, output: Shape, kernel: Shape, how: Sliding, pools: bool, target: Target, threads: int) -> Launch:
    """For contiguous float32 in one or two dimensions. Call the result with input, weight, bias and out."""
    ones = (1,) * (2 - len(kernel))
    size, result, kernel, stride, dilation = (
        ones + each for each in (input[2:], output[2:], kernel, how.stride, how.dilation)
    )
    covered = round_up(result[0], _ROWS), round_up(result[1], target.lanes)
    padded = [
        count * step + (taps - 1) * spacing for count, step, taps, spacing in zip(covered, stride, kernel, dilation)
    ]
    padded[1] = round_up(padded[1], target.lanes)
    planes = output[0] * output[1]
    per_task = max(divide_up(1 << 12, math.prod(result)), planes // (16 * threads))
    return _kernel(target, pools, min(stride[1], 3)).launch(
        divide_up(planes, per_task),
        math.prod(padded) + math.prod(covered) + target.lanes,
        size=size,
        output=result,
        kernel=kernel,
        stride=stride,
        padding=(0,) * len(ones) + how.padding,
        dilation=dilation,
        padded=padded,
        planes=planes,
        per_task=per_task,
        channels=output[1],
        multiplier=output[1] // input[1],
    )
