"""Convolution layers: plain and transposed, each in three ranks and with a lazy form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from flowcompat._core.tensor import Tensor
from flowcompat.nn import functional as F
from flowcompat.nn.common_types import Device, DType, _size_any_t
from flowcompat.nn.modules._layer import add_parameter, describe, reset_by_fan_in
from flowcompat.nn.modules.lazy import LazyModuleMixin
from flowcompat.nn.modules.module import Module
from flowcompat.nn.modules.utils import _pair, _reverse_repeat_tuple, _single, _triple, as_tuple  # noqa: F401
from flowcompat.nn.parameter import is_lazy

__all__ = [
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "LazyConv1d",
    "LazyConv2d",
    "LazyConv3d",
    "LazyConvTranspose1d",
    "LazyConvTranspose2d",
    "LazyConvTranspose3d",
]

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class _ConvNd(Module):
    """The settings and parameters of any convolution. Sizes are given per spatial dimension."""

    _spatial_rank: int
    _function_name: str

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: tuple[int, ...],
        stride: tuple[int, ...],
        padding: str | tuple[int, ...],
        dilation: tuple[int, ...],
        transposed: bool,
        output_padding: tuple[int, ...],
        groups: int,
        bias: bool,
        padding_mode: str,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = kernel_size
        self.stride = stride
        self.padding = padding
        self.dilation = dilation
        self.transposed = transposed
        self.output_padding = output_padding
        self.groups = groups
        self.padding_mode = padding_mode
        self._check_settings()
        self._reversed_padding_repeated_twice = self._padding_per_side()
        add_parameter(self, "weight", self._shape_of_weight(), device, dtype)
        add_parameter(self, "bias", (out_channels,), device, dtype, bias)
        self.reset_parameters()

    def _check_settings(self) -> None:
        if self.groups <= 0:
            raise ValueError("groups must be a positive integer")
        for name in ("in_channels", "out_channels"):
            if getattr(self, name) % self.groups:
                raise ValueError(f"{name} must be divisible by groups")
        if isinstance(self.padding, str) and self.padding not in ("same", "valid"):
            raise ValueError(f"Invalid padding string {self.padding!r}, should be one of 'same' and 'valid'")
        if self.padding == "same" and set(self.stride) != {1}:
            raise ValueError("padding='same' is not supported for strided convolutions")
        if self.padding_mode not in _PADDING_MODES:
            raise ValueError(
                f"padding_mode must be one of {_PADDING_MODES}, but got padding_mode='{self.padding_mode}'"
            )

    def _padding_per_side(self) -> Sequence[int]:
        """The padding as `F.pad` takes it: before and after, from the last dimension backwards."""
        if not isinstance(self.padding, str):
            return _reverse_repeat_tuple(self.padding, 2)
        sides = []
        for size, dilation in zip(self.kernel_size[::-1], self.dilation[::-1]):
            total = dilation * (size - 1) if self.padding == "same" else 0
            sides += [total // 2, total - total // 2]
        return sides

    def _shape_of_weight(self) -> tuple[int, ...]:
        if self.transposed:
            return self.in_channels, self.out_channels // self.groups, *self.kernel_size
        return self.out_channels, self.in_channels // self.groups, *self.kernel_size

    def reset_parameters(self) -> None:
        reset_by_fan_in(self)

    def extra_repr(self) -> str:
        neutral = {"padding": 0, "dilation": 1, "output_padding": 0}
        defaults: dict[str, Any] = {name: (value,) * len(getattr(self, name)) for name, value in neutral.items()}
        defaults.update(groups=1, bias=True, padding_mode="zeros")
        return describe("kernel_size", "stride", lead=["in_channels", "out_channels"], **defaults)(self)


class _Conv(_ConvNd):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _size_any_t,
        stride: _size_any_t = 1,
        padding: str | _size_any_t = 0,
        dilation: _size_any_t = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        rank = self._spatial_rank
        super().__init__(
            in_channels,
            out_channels,
            as_tuple(kernel_size, rank),
            as_tuple(stride, rank),
            padding if isinstance(padding, str) else as_tuple(padding, rank),
            as_tuple(dilation, rank),
            False,
            (0,) * rank,
            groups,
            bias,
            padding_mode,
            device,
            dtype,
        )

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input = F.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
            padding = (0,) * self._spatial_rank
        return getattr(F, self._function_name)(input, weight, bias, self.stride, padding, self.dilation, self.groups)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)


class Conv1d(_Conv):
    """Convolution over (batch, channels, length)."""

    _spatial_rank, _function_name = 1, "conv1d"


class Conv2d(_Conv):
    """Convolution over (batch, channels, height, width)."""

    _spatial_rank, _function_name = 2, "conv2d"


class Conv3d(_Conv):
    """Convolution over (batch, channels, depth, height, width)."""

    _spatial_rank, _function_name = 3, "conv3d"


class _ConvTransposeNd(_ConvNd):
    def _check_settings(self) -> None:
        if self.padding_mode != "zeros":
            raise ValueError(f'Only "zeros" padding mode is supported for {type(self).__name__}')
        super()._check_settings()

    def _output_padding(
        self,
        input: Tensor,
        output_size: Sequence[int] | None,
        stride: Sequence[int],
        padding: Any,
        kernel_size: Sequence[int],
        num_spatial_dims: int,
        dilation: Sequence[int] | None = None,
    ) -> tuple[int, ...]:
        """How much to add to the smallest possible output to reach `output_size`."""
        if output_size is None:
            return tuple(self.output_padding)
        if len(output_size) not in (num_spatial_dims, input.ndim):
            raise ValueError(
                f"ConvTranspose{num_spatial_dims}D: for {input.ndim}D input, output_size must have "
                f"{num_spatial_dims} or {input.ndim} elements (got {len(output_size)})"
            )
        given, wanted = input.shape[-num_spatial_dims:], output_size[-num_spatial_dims:]
        geometry = zip(given, stride, padding, kernel_size, dilation or (1,) * num_spatial_dims)
        least = [(size - 1) * step - 2 * pad + gap * (window - 1) + 1 for size, step, pad, window, gap in geometry]
        most = [size + step - 1 for size, step in zip(least, stride)]
        if not all(low <= size <= high for low, size, high in zip(least, wanted, most)):
            raise ValueError(
                f"requested an output size of {wanted}, but valid sizes range from {least} to {most} "
                f"(for an input of {given})"
            )
        return tuple(size - low for size, low in zip(wanted, least))


class _ConvTranspose(_ConvTransposeNd):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _size_any_t,
        stride: _size_any_t = 1,
        padding: _size_any_t = 0,
        output_padding: _size_any_t = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: _size_any_t = 1,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        rank = self._spatial_rank
        super().__init__(
            in_channels,
            out_channels,
            as_tuple(kernel_size, rank),
            as_tuple(stride, rank),
            as_tuple(padding, rank),
            as_tuple(dilation, rank),
            True,
            as_tuple(output_padding, rank),
            groups,
            bias,
            padding_mode,
            device,
            dtype,
        )

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        if self.padding_mode != "zeros":
            raise ValueError(f"Only `zeros` padding mode is supported for {type(self).__name__}")
        stride, padding, dilation = self.stride, self.padding, self.dilation
        extra = self._output_padding(
            input, output_size, stride, padding, self.kernel_size, self._spatial_rank, dilation
        )
        convolve = getattr(F, self._function_name)
        return convolve(input, self.weight, self.bias, stride, padding, extra, self.groups, dilation)


class ConvTranspose1d(_ConvTranspose):
    """The transpose of `Conv1d`, which scales length up by the stride."""

    _spatial_rank, _function_name = 1, "conv_transpose1d"


class ConvTranspose2d(_ConvTranspose):
    """The transpose of `Conv2d`, which scales an image up by the stride."""

    _spatial_rank, _function_name = 2, "conv_transpose2d"


class ConvTranspose3d(_ConvTranspose):
    """The transpose of `Conv3d`, which scales a volume up by the stride."""

    _spatial_rank, _function_name = 3, "conv_transpose3d"


class _LazyConvXdMixin(LazyModuleMixin, _ConvNd):
    def reset_parameters(self) -> None:
        if self.in_channels and not self.has_uninitialized_params():
            super().reset_parameters()

    def initialize_parameters(self, input: Tensor, *args: Any, **kwargs: Any) -> None:
        rank = self._spatial_rank
        if not is_lazy(self.weight):
            self.in_channels = self.weight.shape[0] if self.transposed else self.weight.shape[1] * self.groups
        elif input.ndim in (rank + 1, rank + 2):
            self.in_channels = input.shape[-rank - 1]
        else:
            raise RuntimeError(
                f"Expected {rank + 1}D (unbatched) or {rank + 2}D (batched) input to {type(self).__name__}, "
                f"but got input of size: {input.shape}"
            )
        self._check_settings()
        self._materialize(weight=self._shape_of_weight(), bias=(self.out_channels,))


class _LazyConv(_LazyConvXdMixin):
    def __init__(
        self,
        out_channels: int,
        kernel_size: _size_any_t,
        stride: _size_any_t = 1,
        padding: str | _size_any_t = 0,
        dilation: _size_any_t = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation
        super().__init__(0, out_channels, *geometry, groups, bias, padding_mode, device, dtype)
        self._defer("weight", "bias")


class _LazyConvTranspose(_LazyConvXdMixin):
    def __init__(
        self,
        out_channels: int,
        kernel_size: _size_any_t,
        stride: _size_any_t = 1,
        padding: _size_any_t = 0,
        output_padding: _size_any_t = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: _size_any_t = 1,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        geometry = kernel_size, stride, padding, output_padding
        super().__init__(0, out_channels, *geometry, groups, bias, dilation, padding_mode, device, dtype)
        self._defer("weight", "bias")


class LazyConv1d(_LazyConv, Conv1d):
    """A `Conv1d` that takes `in_channels` from its first input."""

    cls_to_become = Conv1d


class LazyConv2d(_LazyConv, Conv2d):
    """A `Conv2d` that takes `in_channels` from its first input."""

    cls_to_become = Conv2d


class LazyConv3d(_LazyConv, Conv3d):
    """A `Conv3d` that takes `in_channels` from its first input."""

    cls_to_become = Conv3d


class LazyConvTranspose1d(_LazyConvTranspose, ConvTranspose1d):
    """A `ConvTranspose1d` that takes `in_channels` from its first input."""

    cls_to_become = ConvTranspose1d


class LazyConvTranspose2d(_LazyConvTranspose, ConvTranspose2d):
    """A `ConvTranspose2d` that takes `in_channels` from its first input."""

    cls_to_become = ConvTranspose2d


class LazyConvTranspose3d(_LazyConvTranspose, ConvTranspose3d):
    """A `ConvTranspose3d` that takes `in_channels` from its first input."""

    cls_to_become = ConvTranspose3d
