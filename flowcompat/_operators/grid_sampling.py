"""Reading an image or a volume at arbitrary points, and the points of an affine map."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from flowcompat._core import dtypes
from flowcompat._core.dispatch import composite
from flowcompat._core.primitive import fused
from flowcompat._core.tensor import Tensor
from flowcompat._operators.interpolation import cubic_weights
from flowcompat._operators.joining import cat, stack
from flowcompat._operators.layer_arguments import require_dtype_of, require_floating, warn

# In the order that the functions in the top-level namespace number them.
_MODES = ("bilinear", "nearest", "bicubic")
_PADDINGS = ("zeros", "border", "reflection")


def _padded(position: Tensor, size: int, padding: str, align_corners: bool) -> Tensor:
    """Where a position outside the axis reads from. With zeros for padding it stays outside."""
    if padding == "zeros":
        return position
    if padding == "reflection" and size > 1:
        edge, span = (0, size - 1) if align_corners else (-0.5, size)
        phase = (position - edge).abs() % (2 * span)
        position = phase.where(phase < span, 2 * span - phase) + edge
    return position.where(position > 0, 0).where(~(position >= size - 1), size - 1)  # no gradient at the very edge


def _taps(
    coordinate: Tensor, size: int, mode: str, padding: str, align_corners: bool
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """The samples along one axis that each point mixes: their index, whether that is inside, and their weight."""
    position = (coordinate + 1) * ((size - 1) / 2) if align_corners else (coordinate + 1) * (size / 2) - 0.5
    if mode != "bicubic":
        position = _padded(position, size, padding, align_corners)
    position = position.to(position.dtype.opmath)  # torch finds it in the grid's own precision
    left = position.detach().round() if mode == "nearest" else position.detach().floor()
    fraction = position - left
    if mode == "bicubic":
        places = [_padded(left + shift, size, padding, align_corners) for shift in range(-1, 3)]
        weights = [weight.to(fraction.dtype) for weight in cubic_weights(fraction.to(coordinate.dtype))]
    elif mode == "bilinear":
        places, weights = [left, left + 1], [1 - fraction, fraction]
    else:
        places, weights = [left], [fraction.nan_to_num() * 0 + 1]  # the grid's gradient is zero, not missing
    return [(place.long(), (place >= 0) & (place < size), weight) for place, weight in zip(places, weights)]


def _sample(input: Tensor, grid: Tensor, mode: str, padding: str, align_corners: bool) -> Tensor:
    (batch, channels, *plane), dtype = input.shape, input.dtype.opmath
    # One row of channels for each pixel, so that a tap copies whole rows. A last row of zeros serves the outside.
    pixels = batch * math.prod(plane)
    rows = cat([input.movedim(1, -1).reshape(pixels, channels), input.new_zeros(1, channels)]).to(dtype)
    points = grid.reshape(batch, math.prod(grid.shape[1:-1]), len(plane))
    taps = [_taps(*axis, mode, padding, align_corners) for axis in zip(points.unbind(-1)[::-1], plane)]
    samples = grid.new_tensor(np.arange(batch), dtype=dtypes.int64).unsqueeze(1)

    def term(indices: Sequence[Tensor], inside: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
        row = samples
        for index, size in zip(indices, plane):
            row = row * size + index
        row = row.where(functools.reduce(operator.and_, inside), pixels)
        return rows.index_select(0, row.reshape(-1)) * functools.reduce(operator.mul, weights).reshape(-1, 1)

    total = functools.reduce(operator.add, (term(*zip(*corner)) for corner in itertools.product(*taps)))
    return total.to(input.dtype).view(*grid.shape[:-1], channels).movedim(-1, 1).contiguous()


_SAMPLERS: dict[int, Callable[..., Tensor]] = {axes: fused(f"GridSampler{axes}DBackward0")(_sample) for axes in (2, 3)}


@composite("torch", aliases=["grid_sampler_2d", "grid_sampler_3d"])
def grid_sampler(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    """`nn.functional.grid_sample`, with numbered modes."""
    axes = input.ndim - 2
    if axes not in _SAMPLERS or grid.ndim != input.ndim or (len(grid), grid.shape[-1]) != (len(input), axes):
        raise RuntimeError(
            "grid_sampler(): expected 4D or 5D input, and a grid with the same batch size, the same number of "
            f"dimensions and a coordinate for each axis, but got {list(input.shape)} and {list(grid.shape)}"
        )
    if 0 in input.shape[2:]:
        raise RuntimeError(f"grid_sampler(): expected non-empty spatial dimensions, but got {list(input.shape)}")
    if interpolation_mode not in range(3 if axes == 2 else 2) or padding_mode not in range(3):
        raise RuntimeError("grid_sampler(): modes are numbered from 0 to 2, and bicubic only supports 4D input")
    require_floating("grid_sampler", input)
    require_dtype_of(input, grid)
    return _SAMPLERS[axes](input, grid, _MODES[interpolation_mode], _PADDINGS[padding_mode], bool(align_corners))


def _aligned(align_corners: bool | None) -> bool:
    if align_corners is None:
        warn("Default grid_sample and affine_grid behavior is align_corners=False. Pass it to silence this warning.")
    return bool(align_corners)


@composite("nn.functional")
def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Interpolate the input at the points of `grid`, whose coordinates run from -1 to 1, the width's first."""
    for name, value, known in (("mode", mode, _MODES), ("padding_mode", padding_mode, _PADDINGS)):
        if value not in known:
            raise ValueError(f"grid_sample(): expected {name} to be one of {known}, but got: {value!r}")
    return grid_sampler(input, grid, _MODES.index(mode), _PADDINGS.index(padding_mode), _aligned(align_corners))


@composite("nn.functional")
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid for `grid_sample` that the affine matrices `theta` map an image or a volume of `size` to."""
    (batch, _, *plane), align_corners = map(operator.index, size), _aligned(align_corners)
    if not theta.is_floating_point():
        raise ValueError(f"Expected theta to have floating point type, but got {theta.dtype}")
    if len(plane) not in (2, 3):
        raise NotImplementedError(f"affine_grid only supports 4D and 5D sizes, but got {list(size)}")
    if theta.shape[1:] != (len(plane), len(plane) + 1) or min(size) <= 0:
        raise ValueError(
            f"Expected a positive size, and a batch of affine matrices of shape Nx{len(plane)}x{len(plane) + 1}, "
            f"but got {list(size)} and {list(theta.shape)}"
        )
    coordinates = []
    for axis, length in enumerate(plane):
        centres = np.arange(1 - length, length, 2) / (max(length - 1, 1) if align_corners else length)
        coordinates.append(theta.new_tensor(centres).view(-1, *[1] * (len(plane) - 1 - axis)).expand(plane))
    points = stack([*reversed(coordinates), theta.new_ones(plane)], -1).view(-1, len(plane) + 1)
    return (points @ theta.transpose(1, 2)).reshape(batch, *plane, len(plane))


@composite("torch")
def affine_grid_generator(theta: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    """`nn.functional.affine_grid`."""
    return affine_grid(theta, size, align_corners)
