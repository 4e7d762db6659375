"""Windows of `M` points: symmetric ones for filter design or, with `sym=False`, periodic ones for spectra."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from flowcompat._core import dtypes
from flowcompat._core.namespace import publish
from flowcompat._core.tensor import Tensor
from flowcompat._operators.tapers import BLACKMAN, HANN, TRIANGLE, Profile, cosine_sum, kaiser_profile, taper


def _window(name: str, M: int, sym: bool, profile: Profile, options: dict[str, Any]) -> Tensor:
    if M < 0:
        raise ValueError(f"{name} requires non-negative window length, got M={M}")
    if options.get("dtype") not in (None, dtypes.float32, dtypes.float64):
        raise ValueError(f"{name} expects float32 or float64 dtypes, got: {options['dtype']}")
    return taper(name, M, not sym, profile, options)


def bartlett(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    """A triangle."""
    return _window("bartlett", M, sym, TRIANGLE, options)


def blackman(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    """A sum of two raised cosines, with low side lobes."""
    return _window("blackman", M, sym, BLACKMAN, options)


def cosine(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    """Half a period of a cosine."""
    return _window("cosine", M, sym, lambda distances, half: np.cos(math.pi * distances / (2 * half + 1)), options)


def exponential(M: int, *, center: float | None = None, tau: float = 1.0, sym: bool = True, **options: Any) -> Tensor:
    """Decay by a factor of e for every `tau` points away from `center`."""
    if tau <= 0:
        raise ValueError(f"Tau must be positive, got: {tau} instead.")
    if sym and center is not None:
        raise ValueError("Center must be None for symmetric windows")

    def profile(distances: Any, half: float) -> Any:
        return np.exp(-np.abs(distances if center is None else distances + half - center) / tau)

    return _window("exponential", M, sym, profile, options)


def gaussian(M: int, *, std: float = 1.0, sym: bool = True, **options: Any) -> Tensor:
    """A bell with a standard deviation of `std` points."""
    if std <= 0:
        raise ValueError(f"Standard deviation must be positive, got: {std} instead.")
    return _window("gaussian", M, sym, lambda distances, half: np.exp(np.square(distances / std) / -2), options)


def general_cosine(M: int, *, a: Iterable[float], sym: bool = True, **options: Any) -> Tensor:
    """Cosines of rising frequency, with the weights `a`."""
    weights = [float(weight) for weight in a]
    if not weights and M > 1:
        raise ValueError("Coefficients cannot be empty")
    return _window("general_cosine", M, sym, cosine_sum(weights), options)


def general_hamming(M: int, *, alpha: float = 0.54, sym: bool = True, **options: Any) -> Tensor:
    """A cosine that is raised by `alpha` and peaks at 1."""
    return _window("general_hamming", M, sym, cosine_sum([alpha, 1 - alpha]), options)


def hamming(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    """A raised cosine that ends at 0.08."""
    return _window("hamming", M, sym, cosine_sum([0.54, 0.46]), options)


def hann(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    """A raised cosine that reaches zero."""
    return _window("hann", M, sym, HANN, options)


def kaiser(M: int, *, beta: float = 12.0, sym: bool = True, **options: Any) -> Tensor:
    """A bell made of the Bessel function I0, which `beta` narrows."""
    if beta < 0:
        raise ValueError(f"beta must be non-negative, got: {beta} instead.")
    return _window("kaiser", M, sym, kaiser_profile(beta), options)


def nuttall(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    """The sum of three raised cosines that has the lowest side lobes."""
    return _window("nuttall", M, sym, cosine_sum([0.3635819, 0.4891775, 0.1365995, 0.0106411]), options)


__getattr__ = publish(globals())
