"""The sliding patches of an image as columns, and back. Each op is the other's gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from flowcompat._core.backend import Array, Shape
from flowcompat._core.dispatch import composite
from flowcompat._core.primitive import Spec, primitive
from flowcompat._core.tensor import Tensor
from flowcompat._operators.layer_arguments import per_axis

Sizes = int | Sequence[int]


class _Axis(NamedTuple):
    """How patches lie along the height or the width."""

    size: int
    kernel: int
    dilation: int
    padding: int
    stride: int

    @property
    def patches(self) -> int:
        return (self.size + 2 * self.padding - self.dilation * (self.kernel - 1) - 1) // self.stride + 1


def _axes(plane: Shape, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> tuple[_Axis, ...]:
    kernel, dilations = per_axis("kernel_size", kernel_size, 2), per_axis("dilation", dilation, 2)
    axes = tuple(
        map(_Axis, plane, kernel, dilations, per_axis("padding", padding, 2, 0), per_axis("stride", stride, 2))
    )
    if any(axis.patches < 1 for axis in axes):
        raise RuntimeError(
            f"Given spatial size {tuple(plane)}, kernel_size={kernel_size}, dilation={dilation} and padding={padding}, "
            f"the shape of the array of sliding blocks is {tuple(axis.patches for axis in axes)}, which is too small"
        )
    return axes


def _columns_spec(input: Tensor, height: _Axis, width: _Axis) -> Spec:
    rows = input.shape[-3] * height.kernel * width.kernel
    return Spec((*input.shape[:-3], rows, height.patches * width.patches), input.dtype)


def _columns_gradient(grad: Tensor, height: _Axis, width: _Axis) -> Tensor:
    return _to_image(grad, height, width)


@primitive(_columns_spec, "Im2ColBackward0", {"input": _columns_gradient})
def _to_columns(xp: Any, input: Array, height: _Axis, width: _Axis) -> Array:
    padded = xp.pad(input, [(0, 0)] * (input.ndim - 2) + [(axis.padding, axis.padding) for axis in (height, width)])
    *outer, down, across = padded.strides
    shape = (*input.shape[:-2], height.kernel, width.kernel, height.patches, width.patches)
    strides = (*outer, down * height.dilation, across * width.dilation, down * height.stride, across * width.stride)
    patches = xp.lib.stride_tricks.as_strided(padded, shape, strides).copy()
    return patches.reshape(*shape[:-5], math.prod(shape[-5:-2]), math.prod(shape[-2:]))


def _overlap_add(xp: Any, patches: Array, axis: _Axis) -> Array:
    """Merge the last two dimensions, tap and patch, into one of positions. The loop is over the shorter."""
    total = xp.zeros((*patches.shape[:-2], axis.size + 2 * axis.padding), patches.dtype)
    shift, step = axis.dilation, axis.stride
    if axis.kernel > axis.patches:
        patches, shift, step = patches.swapaxes(-1, -2), step, shift
    for row in range(patches.shape[-2]):
        total[..., row * shift :: step][..., : patches.shape[-1]] += patches[..., row, :]
    return total[..., axis.padding : axis.padding + axis.size]


def _image_spec(input: Tensor, height: _Axis, width: _Axis) -> Spec:
    channels, left = divmod(input.shape[-2], height.kernel * width.kernel)
    if left or input.shape[-1] != height.patches * width.patches:
        raise RuntimeError(
            f"fold: expected a multiple of {height.kernel} * {width.kernel} rows, and one column for each of the "
            f"{height.patches} * {width.patches} sliding blocks, but got input of size {list(input.shape)}"
        )
    return Spec((*input.shape[:-2], channels, height.size, width.size), input.dtype)


@primitive(_image_spec, "Col2ImBackward0", {"input": lambda grad, height, width: _to_columns(grad, height, width)})
def _to_image(xp: Any, input: Array, height: _Axis, width: _Axis) -> Array:
    channels = input.shape[-2] // (height.kernel * width.kernel)
    patches = input.reshape(*input.shape[:-2], channels, height.kernel, width.kernel, height.patches, width.patches)
    rows = _overlap_add(xp, patches.swapaxes(-2, -3), width)
    return _overlap_add(xp, xp.moveaxis(rows, -1, -3), height).swapaxes(-1, -2)


def _check_rank(name: str, input: Tensor, rank: int) -> None:
    if input.ndim - rank not in (0, 1) or 0 in input.shape[-rank:]:
        raise RuntimeError(
            f"{name}: Expected {rank}D or {rank + 1}D (batch mode) tensor with possibly 0 batch size and other "
            f"non-zero dimensions for input, but got: {list(input.shape)}"
        )


@composite("nn.functional")
def unfold(input: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1) -> Tensor:
    """One column for each patch of an image, with all its channels."""
    _check_rank("unfold", input, 3)
    return _to_columns(input, *_axes(input.shape[-2:], kernel_size, dilation, padding, stride))


@composite("nn.functional")
def fold(
    input: Tensor, output_size: Sizes, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """Put columns back as the patches of an image, adding up where they overlap."""
    _check_rank("fold", input, 2)
    return _to_image(input, *_axes(per_axis("output_size", output_size, 2), kernel_size, dilation, padding, stride))
