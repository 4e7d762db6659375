"""Pooling layers. Each family is written once, and its ranks differ in the function that they call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from flowcompat._core.tensor import Tensor
from flowcompat.nn import functional as F
from flowcompat.nn.common_types import _ratio_any_t, _size_any_opt_t, _size_any_t
from flowcompat.nn.modules._layer import describe
from flowcompat.nn.modules.module import Module
from flowcompat.nn.modules.utils import as_tuple

__all__ = [
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "FractionalMaxPool2d",
    "FractionalMaxPool3d",
    "LPPool1d",
    "LPPool2d",
    "LPPool3d",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "MaxUnpool1d",
    "MaxUnpool2d",
    "MaxUnpool3d",
]


class _Pool(Module):
    _function_name: str


class _MaxPoolNd(_Pool):
    def __init__(
        self,
        kernel_size: _size_any_t,
        stride: _size_any_t | None = None,
        padding: _size_any_t = 0,
        dilation: _size_any_t = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.stride = kernel_size if stride is None else stride
        self.padding = padding
        self.dilation = dilation
        self.return_indices = return_indices
        self.ceil_mode = ceil_mode

    def forward(self, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return getattr(F, self._function_name)(
            input, *window, ceil_mode=self.ceil_mode, return_indices=self.return_indices
        )

    extra_repr = describe("kernel_size", "stride", "padding", "dilation", "ceil_mode")


class _MaxUnpoolNd(_Pool):
    _spatial_rank: int

    def __init__(self, kernel_size: _size_any_t, stride: _size_any_t | None = None, padding: _size_any_t = 0) -> None:
        super().__init__()
        self.kernel_size = as_tuple(kernel_size, self._spatial_rank)
        self.stride = as_tuple(kernel_size if stride is None else stride, self._spatial_rank)
        self.padding = as_tuple(padding, self._spatial_rank)

    def forward(self, input: Tensor, indices: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        return getattr(F, self._function_name)(input, indices, self.kernel_size, self.stride, self.padding, output_size)

    extra_repr = describe("kernel_size", "stride", "padding")


class _AvgPoolNd(_Pool):
    def __init__(
        self,
        kernel_size: _size_any_t,
        stride: _size_any_t | None = None,
        padding: _size_any_t = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.stride = kernel_size if stride is None else stride
        self.padding = padding
        self.ceil_mode = ceil_mode
        self.count_include_pad = count_include_pad
        self.divisor_override = divisor_override

    def forward(self, input: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return getattr(F, self._function_name)(input, *window, self.count_include_pad, self.divisor_override)

    extra_repr = describe("kernel_size", "stride", "padding")


class _LPPoolNd(_Pool):
    def __init__(
        self, norm_type: float, kernel_size: _size_any_t, stride: _size_any_t | None = None, ceil_mode: bool = False
    ) -> None:
        super().__init__()
        self.norm_type = norm_type
        self.kernel_size = kernel_size
        self.stride = stride
        self.ceil_mode = ceil_mode

    def forward(self, input: Tensor) -> Tensor:
        return getattr(F, self._function_name)(
            input, float(self.norm_type), self.kernel_size, self.stride, self.ceil_mode
        )

    extra_repr = describe("norm_type", "kernel_size", "stride", "ceil_mode")


class _FractionalMaxPoolNd(_Pool):
    _spatial_rank: int

    def __init__(
        self,
        kernel_size: _size_any_t,
        output_size: _size_any_t | None = None,
        output_ratio: _ratio_any_t | None = None,
        return_indices: bool = False,
        _random_samples: Tensor | None = None,
    ) -> None:
        super().__init__()
        rank = self._spatial_rank
        self.kernel_size = as_tuple(kernel_size, rank)
        self.output_size = None if output_size is None else as_tuple(output_size, rank)
        self.output_ratio = None if output_ratio is None else as_tuple(output_ratio, rank)
        self.return_indices = return_indices
        self.register_buffer("_random_samples", _random_samples)
        if (output_size is None) == (output_ratio is None):
            raise ValueError(f"{self._get_name()} requires specifying either an output size, or a pooling ratio")
        if not all(0 < ratio < 1 for ratio in self.output_ratio or ()):
            raise ValueError(f"output_ratio must be between 0 and 1 (got {output_ratio})")

    def forward(self, input: Tensor) -> Any:
        sizes = self.kernel_size, self.output_size, self.output_ratio
        return getattr(F, self._function_name)(input, *sizes, self.return_indices, _random_samples=self._random_samples)


class _AdaptiveMaxPoolNd(_Pool):
    def __init__(self, output_size: _size_any_opt_t, return_indices: bool = False) -> None:
        super().__init__()
        self.output_size = output_size
        self.return_indices = return_indices

    def forward(self, input: Tensor) -> Any:
        return getattr(F, self._function_name)(input, self.output_size, self.return_indices)

    extra_repr = describe("output_size")


class _AdaptiveAvgPoolNd(_Pool):
    def __init__(self, output_size: _size_any_opt_t) -> None:
        super().__init__()
        self.output_size = output_size

    def forward(self, input: Tensor) -> Tensor:
        return getattr(F, self._function_name)(input, self.output_size)

    extra_repr = describe("output_size")


class MaxPool1d(_MaxPoolNd):
    """The maximum of each window of a sequence."""

    _function_name = "max_pool1d"


class MaxPool2d(_MaxPoolNd):
    """The maximum of each window of an image."""

    _function_name = "max_pool2d"


class MaxPool3d(_MaxPoolNd):
    """The maximum of each window of a volume."""

    _function_name = "max_pool3d"


class MaxUnpool1d(_MaxUnpoolNd):
    """Puts the maxima from `MaxPool1d` back in their places, among zeros."""

    _spatial_rank, _function_name = 1, "max_unpool1d"


class MaxUnpool2d(_MaxUnpoolNd):
    """Puts the maxima from `MaxPool2d` back in their places, among zeros."""

    _spatial_rank, _function_name = 2, "max_unpool2d"


class MaxUnpool3d(_MaxUnpoolNd):
    """Puts the maxima from `MaxPool3d` back in their places, among zeros."""

    _spatial_rank, _function_name = 3, "max_unpool3d"


class AvgPool1d(_AvgPoolNd):
    """The mean of each window of a sequence."""

    def __init__(
        self,
        kernel_size: _size_any_t,
        stride: _size_any_t | None = None,
        padding: _size_any_t = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        stride = None if stride is None else as_tuple(stride, 1)
        super().__init__(as_tuple(kernel_size, 1), stride, as_tuple(padding, 1), ceil_mode, count_include_pad)

    def forward(self, input: Tensor) -> Tensor:
        return F.avg_pool1d(input, self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad)


class AvgPool2d(_AvgPoolNd):
    """The mean of each window of an image."""

    _function_name = "avg_pool2d"


class AvgPool3d(_AvgPoolNd):
    """The mean of each window of a volume."""

    _function_name = "avg_pool3d"


class LPPool1d(_LPPoolNd):
    """The p-norm of each window of a sequence."""

    _function_name = "lp_pool1d"


class LPPool2d(_LPPoolNd):
    """The p-norm of each window of an image."""

    _function_name = "lp_pool2d"


class LPPool3d(_LPPoolNd):
    """The p-norm of each window of a volume."""

    _function_name = "lp_pool3d"


class FractionalMaxPool2d(_FractionalMaxPoolNd):
    """Max pooling of an image with randomly spaced windows."""

    _spatial_rank, _function_name = 2, "fractional_max_pool2d"


class FractionalMaxPool3d(_FractionalMaxPoolNd):
    """Max pooling of a volume with randomly spaced windows."""

    _spatial_rank, _function_name = 3, "fractional_max_pool3d"


class AdaptiveMaxPool1d(_AdaptiveMaxPoolNd):
    """Max pooling of a sequence down to `output_size`."""

    _function_name = "adaptive_max_pool1d"


class AdaptiveMaxPool2d(_AdaptiveMaxPoolNd):
    """Max pooling of an image down to `output_size`."""

    _function_name = "adaptive_max_pool2d"


class AdaptiveMaxPool3d(_AdaptiveMaxPoolNd):
    """Max pooling of a volume down to `output_size`."""

    _function_name = "adaptive_max_pool3d"


class AdaptiveAvgPool1d(_AdaptiveAvgPoolNd):
    """Average pooling of a sequence down to `output_size`."""

    _function_name = "adaptive_avg_pool1d"


class AdaptiveAvgPool2d(_AdaptiveAvgPoolNd):
    """Average pooling of an image down to `output_size`."""

    _function_name = "adaptive_avg_pool2d"


class AdaptiveAvgPool3d(_AdaptiveAvgPoolNd):
    """Average pooling of a volume down to `output_size`."""

    _function_name = "adaptive_avg_pool3d"
