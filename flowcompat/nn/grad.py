"""The gradients of a convolution with respect to its input and its weight, as plain functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.nn import functional as F
from flowcompat.nn.common_types import _size_any_t


def _pull_back(
    linear_map: Callable[[Tensor], Tensor], size: Sequence[int], grad_output: Tensor, *other: Tensor
) -> Tensor:
    """The gradient of a linear map is the same everywhere, so take it at zero."""
    differentiable = flow.is_grad_enabled() and any(tensor.requires_grad for tensor in (grad_output, *other))
    origin = grad_output.new_zeros(size).requires_grad_()
    with flow.enable_grad():
        return flow.autograd.grad(linear_map(origin), origin, grad_output, create_graph=differentiable)[0]


def _gradients_of(name: str) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    def of_input(
        input_size: Sequence[int],
        weight: Tensor,
        grad_output: Tensor,
        stride: _size_any_t = 1,
        padding: _size_any_t = 0,
        dilation: _size_any_t = 1,
        groups: int = 1,
    ) -> Tensor:
        """The gradient of the convolution with respect to an input of `input_size`."""
        settings = None, stride, padding, dilation, groups
        return _pull_back(lambda input: getattr(F, name)(input, weight, *settings), input_size, grad_output, weight)

    def of_weight(
        input: Tensor,
        weight_size: Sequence[int],
        grad_output: Tensor,
        stride: _size_any_t = 1,
        padding: _size_any_t = 0,
        dilation: _size_any_t = 1,
        groups: int = 1,
    ) -> Tensor:
        """The gradient of the convolution with respect to a weight of `weight_size`."""
        settings = None, stride, padding, dilation, groups
        return _pull_back(lambda weight: getattr(F, name)(input, weight, *settings), weight_size, grad_output, input)

    return of_input, of_weight


conv1d_input, conv1d_weight = _gradients_of("conv1d")
conv2d_input, conv2d_weight = _gradients_of("conv2d")
conv3d_input, conv3d_weight = _gradients_of("conv3d")
