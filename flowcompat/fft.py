"""Discrete Fourier transforms, over one, two or any number of dimensions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from flowcompat._core import dtypes
from flowcompat._core.backend import QUIET, Array, Shape
from flowcompat._core.dispatch import composite
from flowcompat._core.geometry import wrap_dim, wrap_dims
from flowcompat._core.namespace import publish
from flowcompat._core.tensor import Tensor
from flowcompat._operators import creation, fourier, pointwise

_DAMPINGS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}  # of a forward transform; its inverse has the rest


def _geometry(input: Tensor, sizes: Any, dims: Any, from_half: bool) -> tuple[Shape, list[int]]:
    """The dimensions to transform, and how many points the signal has along each."""
    if sizes is not None and not isinstance(sizes, (tuple, list)):
        sizes = [sizes]
    if dims is None:
        if sizes is not None and len(sizes) > input.ndim:
            raise RuntimeError(f"Got shape with {len(sizes)} values but input tensor only has {input.ndim} dimensions.")
        dims = tuple(range(0 if sizes is None else input.ndim - len(sizes), input.ndim))
    dims = wrap_dims(dims, input.ndim)
    points = [input.size(dim) for dim in dims]
    if from_half and dims:
        points[-1] = 2 * (points[-1] - 1)
    if sizes is not None:
        if len(sizes) != len(dims):
            raise RuntimeError("When given, dim and shape arguments must have the same length")
        points = [own if size == -1 else operator.index(size) for size, own in zip(sizes, points)]
    if min(points, default=1) < 1:
        raise RuntimeError(f"Invalid number of data points ({min(points)}) specified")
    return dims, points


def _transform(name: str, input: Tensor, sizes: Any, dims: Any, norm: str | None) -> Tensor:
    if norm not in _DAMPINGS:
        raise RuntimeError(f'Invalid normalization mode: "{norm}"')
    forward, to_half, from_half = name[0] != "i", name in ("rfft", "ihfft"), name in ("irfft", "hfft")
    input, damping = pointwise.to_floating(input), _DAMPINGS[norm] if forward else 1 - _DAMPINGS[norm]
    if input.dtype.opmath is not input.dtype and input.is_cpu:
        raise RuntimeError(f"{name}: Unsupported dtype {input.dtype.label}")
    dims, points = _geometry(input, sizes, dims, from_half)
    if (to_half or from_half) and not dims:
        raise RuntimeError(f"{name} must transform at least one axis")
    if to_half:
        if input.is_complex():
            raise TypeError(f"{name} expects a real input tensor, but got {input.dtype.label}")
        spectrum = fourier.half_spectrum(fourier.resized(input, dims, points), dims, damping)
        return spectrum if forward else spectrum.conj()
    input = input.to(input.dtype.to_complex())
    if from_half:
        half = fourier.resized(input, dims, [*points[:-1], points[-1] // 2 + 1])
        return fourier.real_signal(half.conj() if forward else half, dims, damping, points[-1])
    return fourier.complex_transform(fourier.resized(input, dims, points), dims, damping, forward)


def _define(name: str, what: str) -> None:
    def one(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
        if n is not None and n < 1:
            raise RuntimeError(f"Invalid number of data points ({n}) specified")
        return _transform(name, input, n, wrap_dim(dim, input.ndim), norm)

    def two(input: Tensor, s: Any = None, dim: Any = (-2, -1), norm: str | None = None) -> Tensor:
        return _transform(name, input, s, dim, norm)

    def many(input: Tensor, s: Any = None, dim: Any = None, norm: str | None = None) -> Tensor:
        return _transform(name, input, s, dim, norm)

    for suffix, function, over in (("", one, "one dimension"), ("2", two, "two"), ("n", many, "any number")):
        function.__doc__ = f"{what}, over {over}{' of the dimensions' if suffix else ''}."
        composite("fft", name=name + suffix)(function)


_define("fft", "The Fourier transform")
_define("ifft", "The inverse Fourier transform")
_define("rfft", "The half of a real signal's spectrum that determines the rest")
_define("irfft", "The real signal that has this half spectrum")
_define("hfft", "The real spectrum of a Hermitian signal, from half of that signal")
_define("ihfft", "Half of the Hermitian signal that has this real spectrum")


def _frequencies(n: int, count: int, steps: Callable[[], Array], d: float, options: dict[str, Any]) -> Tensor:
    chosen = creation.options_of(**options)
    if chosen[0].category < dtypes.FLOATING or n < 0:
        raise RuntimeError(f"frequencies need a floating point or complex dtype and n >= 0, not {chosen[0]} and {n}")
    scale = 1 / (n * d) if n * d else math.inf
    return creation.computed((count,), chosen, lambda: QUIET.copy().run(np.multiply, steps(), scale))


@creation.factory("fft")
def fftfreq(n: int, d: float = 1.0, **options: Any) -> Tensor:
    """The frequency of each output of `fft`, for `n` samples that are `d` apart."""
    return _frequencies(n, n, lambda: np.roll(np.arange(n) - n // 2, -(n // 2)), d, options)


@creation.factory("fft")
def rfftfreq(n: int, d: float = 1.0, **options: Any) -> Tensor:
    """The frequency of each output of `rfft`, for `n` samples that are `d` apart."""
    return _frequencies(n, n // 2 + 1, lambda: np.arange(n // 2 + 1), d, options)


def _roll_halfway(input: Tensor, dim: Any, direction: int) -> Tensor:
    dims = list(range(input.ndim)) if dim is None else list(dim) if isinstance(dim, (tuple, list)) else [dim]
    return input.roll([direction * (input.size(each) // 2) for each in dims], dims) if dims else input.clone()


@composite("fft")
def fftshift(input: Tensor, dim: Any = None) -> Tensor:
    """Move frequency zero to the middle."""
    return _roll_halfway(input, dim, 1)


@composite("fft")
def ifftshift(input: Tensor, dim: Any = None) -> Tensor:
    """Move frequency zero from the middle back to the start."""
    return _roll_halfway(input, dim, -1)


__getattr__ = publish(globals())
