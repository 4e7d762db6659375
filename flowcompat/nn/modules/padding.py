"""Layers that pad the spatial dimensions."""

from __future__ import annotations

from flowcompat._core.tensor import Tensor
from flowcompat.nn import functional as F
from flowcompat.nn.common_types import _size_any_t
from flowcompat.nn.modules._layer import check_rank, describe
from flowcompat.nn.modules.module import Module
from flowcompat.nn.modules.utils import as_tuple

__all__ = [
    "CircularPad1d",
    "CircularPad2d",
    "CircularPad3d",
    "ConstantPad1d",
    "ConstantPad2d",
    "ConstantPad3d",
    "ReflectionPad1d",
    "ReflectionPad2d",
    "ReflectionPad3d",
    "ReplicationPad1d",
    "ReplicationPad2d",
    "ReplicationPad3d",
    "ZeroPad1d",
    "ZeroPad2d",
    "ZeroPad3d",
]


class _PadNd(Module):
    """Pads with values from the input. `padding` gives both sides of each dimension, from the last backwards."""

    _spatial_rank: int
    _padding_mode: str

    def __init__(self, padding: _size_any_t) -> None:
        super().__init__()
        self.padding = as_tuple(padding, 2 * self._spatial_rank)

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, self._padding_mode)

    extra_repr = describe(lead=["padding"])


class _ReflectionPadNd(_PadNd):
    _padding_mode = "reflect"


class _ReplicationPadNd(_PadNd):
    _padding_mode = "replicate"


class _CircularPadNd(_PadNd):
    _padding_mode = "circular"

    def forward(self, input: Tensor) -> Tensor:
        check_rank(input, self._spatial_rank + 1, self._spatial_rank + 2)
        return super().forward(input)


class _ConstantPadNd(_PadNd):
    def __init__(self, padding: _size_any_t, value: float) -> None:
        super().__init__(padding)
        self.value = value

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, "constant", self.value)

    extra_repr = describe("padding", "value")


class _ZeroPadNd(_ConstantPadNd):
    def __init__(self, padding: _size_any_t) -> None:
        super().__init__(padding, 0.0)

    extra_repr = describe(lead=["padding"])


class ReflectionPad1d(_ReflectionPadNd):
    """Pads a sequence with its mirror image."""

    _spatial_rank = 1


class ReflectionPad2d(_ReflectionPadNd):
    """Pads an image with its mirror image."""

    _spatial_rank = 2


class ReflectionPad3d(_ReflectionPadNd):
    """Pads a volume with its mirror image."""

    _spatial_rank = 3


class ReplicationPad1d(_ReplicationPadNd):
    """Pads a sequence by repeating its edges."""

    _spatial_rank = 1


class ReplicationPad2d(_ReplicationPadNd):
    """Pads an image by repeating its edges."""

    _spatial_rank = 2


class ReplicationPad3d(_ReplicationPadNd):
    """Pads a volume by repeating its edges."""

    _spatial_rank = 3


class CircularPad1d(_CircularPadNd):
    """Pads a sequence by wrapping around."""

    _spatial_rank = 1


class CircularPad2d(_CircularPadNd):
    """Pads an image by wrapping around."""

    _spatial_rank = 2


class CircularPad3d(_CircularPadNd):
    """Pads a volume by wrapping around."""

    _spatial_rank = 3


class ConstantPad1d(_ConstantPadNd):
    """Pads a sequence with `value`."""

    _spatial_rank = 1


class ConstantPad2d(_ConstantPadNd):
    """Pads an image with `value`."""

    _spatial_rank = 2


class ConstantPad3d(_ConstantPadNd):
    """Pads a volume with `value`."""

    _spatial_rank = 3


class ZeroPad1d(_ZeroPadNd, ConstantPad1d):
    """Pads a sequence with zeros."""


class ZeroPad2d(_ZeroPadNd, ConstantPad2d):
    """Pads an image with zeros."""


class ZeroPad3d(_ZeroPadNd, ConstantPad3d):
    """Pads a volume with zeros."""
