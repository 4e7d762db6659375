"""Window functions, which taper a signal towards its ends."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from flowcompat._core.backend import QUIET, Array
from flowcompat._core.dispatch import composite
from flowcompat._core.tensor import Tensor
from flowcompat._operators.creation import computed, options_of

Profile = Callable[[Array, float], Array]  # the heights, from the distances to the middle and half the width


def taper(name: str, length: int, periodic: bool, profile: Profile, options: dict[str, Any]) -> Tensor:
    """A window. A periodic one is the symmetric one that is a point longer, without that point."""
    length, chosen = operator.index(length), options_of(**options)
    if length < 0:
        raise RuntimeError(f"{name} requires non-negative window_length, got window_length={length}")
    if not chosen[0].is_floating_point:
        raise RuntimeError(f"{name} expects floating point dtypes, got: {chosen[0]}")
    half = (length - 1 + (periodic and length > 1)) / 2
    return computed((length,), chosen, lambda: QUIET.copy().run(profile, np.arange(length) - half, half))


def _shaped(heights: Callable[[Array], Array]) -> Profile:
    """The profile of a shape that is given from -1 to 1. A window of one point is 1."""
    return lambda distances, half: heights(distances / half) if half else np.ones_like(distances)


def cosine_sum(weights: Iterable[float]) -> Profile:
    """Cosines of rising frequency that all peak in the middle."""
    return _shaped(lambda x: sum((weight * np.cos(math.pi * k * x) for k, weight in enumerate(weights)), 0 * x))


def kaiser_profile(beta: float) -> Profile:
    return _shaped(lambda x: np.i0(beta * np.sqrt(1 - x * x)) / np.i0(beta))


TRIANGLE = _shaped(lambda x: 1 - np.abs(x))
HANN, BLACKMAN = cosine_sum([0.5, 0.5]), cosine_sum([0.42, 0.5, 0.08])


@composite("torch")
def hann_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    """A raised cosine that reaches zero."""
    return taper("hann_window", window_length, periodic, HANN, options)


@composite("torch")
def hamming_window(
    window_length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **options: Any
) -> Tensor:
    """A cosine of amplitude `beta`, raised by `alpha`."""
    return taper("hamming_window", window_length, periodic, cosine_sum([alpha, beta]), options)


@composite("torch")
def blackman_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    """A sum of two raised cosines, with low side lobes."""
    return taper("blackman_window", window_length, periodic, BLACKMAN, options)


@composite("torch")
def bartlett_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    """A triangle."""
    return taper("bartlett_window", window_length, periodic, TRIANGLE, options)


@composite("torch")
def kaiser_window(window_length: int, periodic: bool = True, beta: float = 12.0, **options: Any) -> Tensor:
    """A bell made of the Bessel function I0, which `beta` narrows."""
    return taper("kaiser_window", window_length, periodic, kaiser_profile(beta), options)
