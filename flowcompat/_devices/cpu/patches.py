"""Packs a block of a convolution's input as the matrix of its patches, which is never built whole."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from flowcompat._codegen.ir import F32, I32, I64, Code, Routine
from flowcompat._codegen.target import Target
from flowcompat._core.backend import Shape
from flowcompat._core.sliding import Sliding

DESCRIPTION_WORDS = 21


class Patches(NamedTuple):
    """A row for each channel and tap, and a column for each output position. The input is 3-d, with dense planes."""

    input: Shape
    output: Shape
    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    strides: Shape  # between channels, and along the first dimension

    @classmethod
    def of(cls, input: Shape, output: Shape, kernel: Shape, how: Sliding) -> Patches:
        ones, zeros = (1,) * (3 - len(input)), (0,) * (3 - len(input))
        size, spacing = ones + input, (ones + how.stride, zeros + how.padding, ones + how.dilation)
        return cls(size, ones + output, ones + kernel, *spacing, (math.prod(size), math.prod(size[1:])))

    def through_batch(self, batch: int, channels: int) -> Patches:
        """Of images with fewer than three dimensions: the batch as the first."""
        input, output = (batch, *self.input[1:]), (batch, *self.output[1:])
        return self._replace(input=input, output=output, strides=(self.strides[0], channels * self.strides[0]))

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def variant(self) -> str:
        """Steps of 1 and 2 along a row have loads of their own."""
        return f"patches{min(self.stride[2], 3)}"

    def description(self) -> Shape:
        return (*(size for sizes in self for size in sizes), self.taps)


@functools.cache
def pack_patches(target: Target, variant: str) -> Routine:
    """`(input, description, first row, rows, first column, columns, destination, row stride, panel stride)`.

    Rows come in whole channels. It writes whole vectors, so the destination needs room for that.
    """
    code, lanes, step = Code("pack_patches"), target.lanes, int(variant[-1])
    source, description = code.pointer_parameter(), code.pointer_parameter(I64)
    first_row, rows, first_column, columns = code.integer_parameters(4)
    destination, (pitch, panel_stride) = code.pointer_parameter(), code.integer_parameters(2)
    size, output, kernel, stride, padding, dilation = ([description[3 * n + dim] for dim in range(3)] for n in range(6))
    volume, plane_stride, taps = (description[place] for place in range(18, DESCRIPTION_WORDS))
    source += first_row // taps * volume
    channels, width = rows // taps, lanes * (2 if step == 2 else 1)
    lane = code.vector([place // 2 if step == 2 else place for place in range(width)], I32)
    spacing = code.vector(range(width), I32) * (1 if step < 3 else stride[2].to(I32))
    wanted = code.vector([step != 2 or place % 2 == 0 for place in range(width)], "i1")

    with code.loop(0, columns, lanes) as column:
        vector = destination + (column // target.panel * panel_stride + column % target.panel)
        filled, count = code.variable(0), (columns - column).at_most(lanes)
        # A vector may span several rows of the output. Each adds its own lanes.
        with code.repeat_while(lambda: filled.get() < count):
            begin = filled.get()
            position = first_column + column + begin
            line, x = position // output[2], position % output[2]
            end = (begin + output[2] - x).at_most(count)
            own = wanted & (lane >= begin.to(I32)) & (lane < end.to(I32))
            corner = [
                at * stride[dim] - padding[dim]
                for dim, at in enumerate((line // output[1], line % output[1], x - begin))
            ]
            with code.loop(kernel[0]) as dz, code.loop(kernel[1]) as dy:
                z, y = corner[0] + dz * dilation[0], corner[1] + dy * dilation[1]
                reach = (z.within(size[0]) & y.within(size[1])).select(size[2], 0).to(I32)
                with code.loop(kernel[2]) as dx:
                    x0 = corner[2] + dx * dilation[2]
                    mask = own & (spacing + x0.to(I32)).within(reach)
                    start = source + (z * plane_stride + y * size[2] + x0)
                    row = vector + ((dz * kernel[1] + dy) * kernel[2] + dx) * pitch
                    for merges in (False, True):
                        with code.when(begin > 0 if merges else begin.equals(0)), code.loop(channels) as channel:
                            values = (start + channel * volume).load(width, mask, stride[2] if step > 2 else None)
                            values = values.shuffle(values, range(0, width, 2)) if step == 2 else values
                            place = row + channel * taps * pitch
                            if merges:
                                values = (values.bits_as(I32) | place.of(I32).load(lanes)).bits_as(F32)
                            place.store(values)
            filled.set(end)
    return code.finish()
