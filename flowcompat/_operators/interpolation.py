"""Resizing. Each mode is a table of windows and weights along one axis, in the precision that torch finds them in."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowcompat._core import dtypes
from flowcompat._core.backend import Array, Shape
from flowcompat._core.dispatch import composite
from flowcompat._core.mutation import assign
from flowcompat._core.primitive import fused, primitive
from flowcompat._core.tensor import Tensor
from flowcompat._operators.layer_arguments import require_floating, warn
from flowcompat._operators.pooling import adaptive_avg_pool
from flowcompat._operators.windows import (
    Windows,
    remembered_if_short,
    result_spec,
    sum_along,
    transposed_sums,
    window_sums,
)

_ANY_AXES = ("nearest", "nearest-exact", "area")
_AXES = {"linear": 1, "bilinear": 2, "bicubic": 2, "lanczos": 2, "trilinear": 3}


def cubic_near(distance: Any, sharpness: float = -0.75) -> Any:
    """Keys' cubic filter at distances up to 1."""
    return ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1


def cubic_far(distance: Any, sharpness: float = -0.75) -> Any:
    """Keys' cubic filter at distances from 1 to 2."""
    return ((sharpness * distance - 5 * sharpness) * distance + 8 * sharpness) * distance - 4 * sharpness


def cubic_weights(fraction: Any) -> list[Any]:
    """For the four samples around a point that lies `fraction` past the second. Arrays and tensors both work."""
    return [cubic_far(fraction + 1), cubic_near(fraction), cubic_near(1 - fraction), cubic_far(2 - fraction)]


# The reach of each antialiasing filter, and its value at a distance within that.
_FILTERS: dict[str, tuple[int, Callable[[Array], Array]]] = {
    "bilinear": (1, lambda distance: 1 - distance),
    "bicubic": (2, lambda distance: np.where(distance < 1, cubic_near(distance, -0.5), cubic_far(distance, -0.5))),
    "lanczos": (3, lambda distance: np.sinc(distance) * np.sinc(distance / 3)),
}


def _spacing(size: int, length: int, factor: float | None, align_corners: bool, real: Any) -> Any:
    """How far apart neighbouring results lie in the input."""
    if align_corners:
        return real(size - 1) / real(length - 1) if length > 1 else real(0)
    return real(1 / factor) if factor else real(size) / real(length)


def _picking(size: int, positions: Array) -> Windows:
    return Windows(size, np.minimum(positions.astype(np.int64), size - 1), np.ones(len(positions), np.int64))


def _centres(length: int, spacing: Any) -> Array:
    """Where the results lie, counted from the centre of the first sample. Rounded once, as by a fused multiply-add."""
    return ((np.arange(length) + 0.5) * spacing - 0.5).astype(spacing.dtype)


@remembered_if_short
def _nearest(size: int, length: int, factor: float | None, exact: bool, by_pixel: bool, real: Any) -> Windows:
    """torch has two kernels, which part ways at ties and when a factor was rounded to 1 or 2. We follow both."""
    if by_pixel and not exact and length in (size, 2 * size):
        factor = None
    spacing = _spacing(size, length, factor, False, np.float32 if by_pixel else real)
    if exact and not by_pixel:
        positions = _centres(length, spacing) + 0.5
    else:
        positions = (np.arange(length) + (0.5 if exact else 0)) * spacing
    return _picking(size, positions.astype(np.float32))


@remembered_if_short
def _interpolating(size: int, length: int, factor: float | None, align_corners: bool, mode: str, real: Any) -> Windows:
    spacing = _spacing(size, length, factor, align_corners, real)
    if size == length and (mode != "bicubic" or spacing == 1):
        return _picking(size, np.arange(size))
    source = np.arange(length, dtype=real) * spacing if align_corners else _centres(length, spacing)
    if mode != "bicubic":
        source = np.maximum(source, 0)
    left = np.minimum(np.floor(source), size - 1)
    fraction = np.clip(source - left, 0, 1)
    terms, first = (cubic_weights(fraction), -1) if mode == "bicubic" else ([1 - fraction, fraction], 0)
    positions = np.clip(left.astype(np.int64) + np.arange(first, first + len(terms))[:, None], 0, size - 1)
    start, weights = positions[0], np.zeros((len(terms), length))
    np.add.at(weights, (positions - start, np.arange(length)), terms)  # samples past an edge repeat it
    return Windows(size, start, positions[-1] - start + 1, weights=weights)


@remembered_if_short
def _antialiasing(size: int, length: int, factor: float | None, align_corners: bool, mode: str, real: Any) -> Windows:
    if size == length:
        return _picking(size, np.arange(size))
    spacing, (reach, profile) = _spacing(size, length, factor, align_corners, real), _FILTERS[mode]
    stretch, centres = max(spacing, real(1)), (np.arange(length, dtype=real) + 0.5) * spacing
    start = np.maximum((centres - reach * stretch + 0.5).astype(np.int64), 0)
    count = np.minimum((centres + reach * stretch + 0.5).astype(np.int64), size) - start
    taps = np.arange(count.max())[:, None]
    distance = np.abs((start + taps + 0.5 - centres) / stretch)
    weights = np.where((taps < count) & (distance < reach), profile(distance), 0)
    totals = weights.sum(0)
    return Windows(size, start, count, weights=weights / np.where(totals == 0, 1, totals))


@primitive(result_spec)
def _resize_bytes(xp: Any, input: Array, windows: tuple[Windows, Windows]) -> Array:
    """In fixed point, rounded to bytes after the rows and again after the columns, as imaging libraries do."""
    image = xp.ascontiguousarray(input)
    for axis, along in ((3, windows[1]), (2, windows[0])):
        if len(along) != along.size:
            # As many bits as let the largest weight fit in an int16.
            bits = next((n for n in range(22) if along.weights.max() * 2 ** (n + 1) + 0.5 >= 2**15), 22)
            scaled = along.weights * 2**bits
            fixed = Windows(along.size, along.start, along.count, weights=np.trunc(scaled + np.copysign(0.5, scaled)))
            totals = sum_along(xp, image.astype("int32", copy=False), axis, fixed)
            image = xp.clip((totals + (1 << bits - 1)) >> bits, 0, 255)
    return image


def _repeat(input: Tensor, windows: tuple[Windows, ...]) -> Tensor:
    """Each element a whole number of times along each axis, in one broadcast copy."""
    leading = input._array.shape[:2]
    single = [length for along in windows for length in (along.size, 1)]
    repeated = [length for along in windows for length in (along.size, along.repeats)]
    result = result_spec(input, windows).allocate(input._kind.backend)
    assign(result.view(*leading, *repeated), input.view(*leading, *single))
    return result


@functools.cache
def _repeating(name: str) -> Callable[..., Tensor]:
    return fused(f"{name}Backward0", {"input": transposed_sums})(_repeat)


def _resize_nearest(input: Tensor, lengths: Shape, factors: Sequence[float | None], exact: bool, real: Any) -> Tensor:
    channels_last = input._array.shape[1] > 3 and not input._kind.contiguous and input.movedim(1, -1).is_contiguous()
    by_pixel = (len(lengths) == 2 and sum(lengths) <= 128) or (len(lengths) > 1 and channels_last)
    windows = tuple(_nearest(*each, exact, by_pixel, real) for each in zip(input._array.shape[2:], lengths, factors))
    op = _repeating if all(along.repeats for along in windows) else window_sums
    return op(f"UpsampleNearest{'Exact' if exact else ''}{len(windows)}D")(input, windows)


def _listed(name: str, value: Any, plane: Shape) -> list[Any]:
    if not isinstance(value, (tuple, list)):
        return [value] * len(plane)
    if len(value) != len(plane):
        raise ValueError(
            "Input and output must have the same number of spatial dimensions, but got input with spatial "
            f"dimensions of {list(plane)} and {name} of {value}"
        )
    return list(value)


def _target(plane: Shape, size: Any, scale_factor: Any, recompute: bool | None) -> tuple[Shape, Sequence[float | None]]:
    """The sizes of the result, and the factors to find source positions by, where those do not follow from them."""
    if size is None and scale_factor is None:
        raise ValueError("either size or scale_factor should be defined")
    if size is not None and scale_factor is not None:
        raise ValueError("only one of size or scale_factor should be defined")
    if size is not None:
        if recompute:
            raise ValueError("recompute_scale_factor is not meaningful with an explicit size.")
        return tuple(map(operator.index, _listed("output size", size, plane))), [None] * len(plane)
    factors = [float(factor) for factor in _listed("scale_factor", scale_factor, plane)]
    lengths = tuple(math.floor(length * factor) for length, factor in zip(plane, factors))
    return lengths, [None] * len(plane) if recompute else factors


def _check_mode(mode: str, rank: int, align_corners: bool | None, antialias: bool) -> None:
    if mode in _ANY_AXES and align_corners is not None:
        raise ValueError(f"align_corners option can only be set with the interpolating modes: {' | '.join(_AXES)}")
    if antialias and (mode not in _FILTERS or rank != 4):
        raise ValueError(f"Anti-alias option is restricted to the modes {' | '.join(_FILTERS)} and to 4-D input")
    if mode == "lanczos" and (align_corners or not antialias):
        raise ValueError("Lanczos mode requires antialias=True, and does not support align_corners=True")
    if rank not in (3, 4, 5) or mode not in (*_ANY_AXES, *_AXES):
        raise NotImplementedError(
            f"Input Error: Only 3D, 4D and 5D input Tensors supported (got {rank}D) for the modes: "
            f"{' | '.join([*_ANY_AXES, *_AXES])} (got {mode})"
        )
    if mode in _AXES and rank != _AXES[mode] + 2:
        raise NotImplementedError(f"Got {rank}D input, but {mode} mode needs {_AXES[mode] + 2}D input")


@composite("nn.functional")
def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the axes after the batch and the channels, to `size` or by `scale_factor`."""
    shape, dtype = input._array.shape, input._kind.dtype
    plane = shape[2:]
    lengths, factors = _target(plane, size, scale_factor, recompute_scale_factor)
    _check_mode(mode, len(shape), align_corners, antialias)
    if mode == "area":
        return adaptive_avg_pool(len(plane), input, lengths)
    if min(*shape[1:], *lengths) <= 0:
        raise RuntimeError(
            f"Input and output sizes should be greater than 0, but got input {list(shape)} and output {list(lengths)}"
        )
    if dtype is not dtypes.uint8 or mode in ("linear", "trilinear"):
        require_floating(f"upsample_{mode}", input)
    real = np.float32 if dtype.opmath is dtypes.float32 else np.float64
    if mode in _ANY_AXES:
        return _resize_nearest(
            input, lengths, factors, mode == "nearest-exact", np.float32 if dtype is dtypes.uint8 else real
        )
    table = _antialiasing if antialias else _interpolating
    windows = tuple(table(*each, bool(align_corners), mode, real) for each in zip(plane, lengths, factors))
    if dtype is dtypes.uint8:
        return _resize_bytes(input, windows)
    return window_sums(f"Upsample{mode.title()}{len(plane)}D{'Aa' if antialias else ''}")(input, windows)


@composite("nn.functional")
def upsample(
    input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", align_corners: bool | None = None
) -> Tensor:
    """The old name of `interpolate`."""
    warn("`nn.functional.upsample` is deprecated. Use `nn.functional.interpolate` instead.")
    return interpolate(input, size, scale_factor, mode, align_corners)


@composite("nn.functional")
def upsample_nearest(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    """`interpolate` in the mode "nearest"."""
    return upsample(input, size, scale_factor)


@composite("nn.functional")
def upsample_bilinear(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    """`interpolate` in the mode "bilinear", with the corners aligned."""
    return upsample(input, size, scale_factor, "bilinear", True)
