"""Normalisation layers that keep no running statistics."""

from __future__ import annotations

from collections.abc import Sequence

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.nn import functional as F
from flowcompat.nn.common_types import Device, DType
from flowcompat.nn.modules._layer import add_parameter, check_rank, describe, reset_to_identity
from flowcompat.nn.modules.module import Module
from flowcompat.nn.modules.utils import as_tuple

__all__ = ["CrossMapLRN2d", "GroupNorm", "LayerNorm", "LocalResponseNorm", "RMSNorm"]

_shape_t = int | Sequence[int]


class LayerNorm(Module):
    """Normalises the trailing dimensions to zero mean and unit variance, then scales and shifts them."""

    def __init__(
        self,
        normalized_shape: _shape_t,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__()
        self.normalized_shape = as_tuple(normalized_shape, 1)
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        add_parameter(self, "weight", self.normalized_shape, device, dtype, elementwise_affine)
        add_parameter(self, "bias", self.normalized_shape, device, dtype, elementwise_affine and bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_to_identity(self)

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    extra_repr = describe("eps", "elementwise_affine", "bias", lead=["normalized_shape"])


class RMSNorm(Module):
    """Divides the trailing dimensions by their root mean square, then scales them."""

    def __init__(
        self,
        normalized_shape: _shape_t,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__()
        self.normalized_shape = as_tuple(normalized_shape, 1)
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        add_parameter(self, "weight", self.normalized_shape, device, dtype, elementwise_affine)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_to_identity(self)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)

    extra_repr = describe("eps", "elementwise_affine", lead=["normalized_shape"])


class GroupNorm(Module):
    """Normalises each group of channels of each sample, then scales and shifts each channel."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Device = None,
        dtype: DType = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if num_channels % num_groups:
            raise ValueError(f"num_channels ({num_channels}) must be divisible by num_groups ({num_groups})")
        self.num_groups = num_groups
        self.num_channels = num_channels
        self.eps = eps
        self.affine = affine
        add_parameter(self, "weight", (num_channels,), device, dtype, affine)
        add_parameter(self, "bias", (num_channels,), device, dtype, affine and bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_to_identity(self)

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    extra_repr = describe("eps", "affine", "bias", lead=["num_groups", "num_channels"])


class _ResponseNorm(Module):
    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        super().__init__()
        self.size = size
        self.alpha = alpha
        self.beta = beta
        self.k = k

    extra_repr = describe("alpha", "beta", "k", lead=["size"])


class LocalResponseNorm(_ResponseNorm):
    """Divides each value by a power of the energy in the `size` channels around it."""

    def forward(self, input: Tensor) -> Tensor:
        return F.local_response_norm(input, self.size, self.alpha, self.beta, self.k)


class CrossMapLRN2d(_ResponseNorm):
    """Local response normalisation for a batch of images."""

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1) -> None:
        super().__init__(size, alpha, beta, k)

    def forward(self, input: Tensor) -> Tensor:
        check_rank(input, 4)
        reach = (self.size - 1) // 2
        squares = input.square()
        energy = F.pad(squares, (0, 0, 0, 0, reach, reach)).unfold(1, 2 * reach + 1, 1).sum(-1)
        # In torch the first channel never leaves the sliding window, and trained weights expect that.
        has_left = flow.arange(input.shape[1], device=input.device).view(-1, 1, 1) > reach
        energy = energy + squares[:, :1] * has_left
        return input * (self.k + self.alpha / self.size * energy) ** -self.beta
