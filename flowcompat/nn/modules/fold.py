"""Conversion between images and their sliding windows."""

from __future__ import annotations

from flowcompat._core.tensor import Tensor
from flowcompat.nn import functional as F
from flowcompat.nn.common_types import _size_any_t
from flowcompat.nn.modules._layer import describe
from flowcompat.nn.modules.module import Module

__all__ = ["Fold", "Unfold"]


class Unfold(Module):
    """Lays each window of an image out as a column."""

    def __init__(
        self, kernel_size: _size_any_t, dilation: _size_any_t = 1, padding: _size_any_t = 0, stride: _size_any_t = 1
    ) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.dilation = dilation
        self.padding = padding
        self.stride = stride

    def forward(self, input: Tensor) -> Tensor:
        return F.unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)

    extra_repr = describe("kernel_size", "dilation", "padding", "stride")


class Fold(Module):
    """Sums columns back into the windows of an image."""

    def __init__(
        self,
        output_size: _size_any_t,
        kernel_size: _size_any_t,
        dilation: _size_any_t = 1,
        padding: _size_any_t = 0,
        stride: _size_any_t = 1,
    ) -> None:
        super().__init__()
        self.output_size = output_size
        self.kernel_size = kernel_size
        self.dilation = dilation
        self.padding = padding
        self.stride = stride

    def forward(self, input: Tensor) -> Tensor:
        return F.fold(input, self.output_size, self.kernel_size, self.dilation, self.padding, self.stride)

    extra_repr = describe("output_size", "kernel_size", "dilation", "padding", "stride")
