"""How a convolution's kernel slides over its input."""

from __future__ import annotations

from typing import NamedTuple

from flowcompat._core.backend import Shape


class Sliding(NamedTuple):
    """Along each dimension, tap `t` of output `o` reads the input at `o * stride + t * dilation - padding`.

    Anything outside the input counts as zero, so `padding` is only what comes before it.
    """

    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int
