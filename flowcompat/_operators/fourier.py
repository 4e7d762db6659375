"""Discrete Fourier transforms, on which `flowcompat.fft` is built, and the short-time transform.

Each transform divides its result by the number of points to the power `damping`, which is 0, 0.5 or 1.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from flowcompat._core.backend import Array, Shape, scipy_for
from flowcompat._core.dispatch import composite
from flowcompat._core.primitive import Spec, primitive
from flowcompat._core.tensor import Tensor
from flowcompat._operators.creation import arange
from flowcompat._operators.joining import cat, stack
from flowcompat._operators.padding import pad
from flowcompat._operators.pointwise import BOTH, check_floating
from flowcompat._operators.views import replaced

_FORWARD_NORMS = {0: "backward", 0.5: "ortho", 1: "forward"}  # numpy's names, by damping


def _library(xp: Any) -> Any:
    """On the CPU scipy's, which takes several signals at once in vector registers."""
    return scipy_for(xp, "fft") if xp is np else xp.fft


def resized(input: Tensor, dims: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """`input`, cut or padded with zeros at the end of each of `dims`."""
    for dim, size in zip(dims, sizes):
        missing = size - input.shape[dim]
        if missing < 0:
            input = input.narrow(dim, 0, size)
        elif missing:
            input = cat([input, input.new_zeros(replaced(input.shape, dim, missing))], dim)
    return input


def _adjoint(grad: Tensor, dims: Shape, damping: float, forward: bool) -> Tensor:
    return complex_transform(grad, dims, damping, not forward)


@primitive(
    lambda input, dims, damping, forward: Spec(input.shape, input.dtype),
    "FftC2CBackward0",
    {"input": _adjoint},
    widen=True,
)
def complex_transform(xp: Any, input: Array, dims: Shape, damping: float, forward: bool) -> Array:
    if not dims:
        return input
    if forward:
        return _library(xp).fftn(input, axes=dims, norm=_FORWARD_NORMS[damping])
    return _library(xp).ifftn(input, axes=dims, norm=_FORWARD_NORMS[1 - damping])


def _half_spectrum_rule(input: Tensor, dims: Shape, damping: float) -> Spec:
    return Spec(replaced(input.shape, dims[-1], input.shape[dims[-1]] // 2 + 1), input.dtype.to_complex())


def _half_spectrum_grad(grad: Tensor, input_shape: Shape, dims: Shape, damping: float) -> Tensor:
    return complex_transform(resized(grad, dims[-1:], [input_shape[dims[-1]]]), dims, damping, False).real


@primitive(_half_spectrum_rule, "FftR2CBackward0", {"input": _half_spectrum_grad}, widen=True)
def half_spectrum(xp: Any, input: Array, dims: Shape, damping: float) -> Array:
    return _library(xp).rfftn(input, axes=dims, norm=_FORWARD_NORMS[damping])


def _real_signal_rule(input: Tensor, dims: Shape, damping: float, length: int) -> Spec:
    return Spec(replaced(input.shape, dims[-1], length), input.dtype.to_real())


def _real_signal_grad(grad: Tensor, dims: Shape, damping: float, length: int) -> Tensor:
    # The frequencies whose mirror images the half spectrum leaves out count twice.
    counts = grad.new_ones(length // 2 + 1)
    counts[1 : (length + 1) // 2] = 2
    return half_spectrum(grad, dims, damping) * counts.view(-1, *[1] * (grad.ndim - 1 - dims[-1]))


@primitive(_real_signal_rule, "FftC2RBackward0", {"input": _real_signal_grad}, widen=True)
def real_signal(xp: Any, input: Array, dims: Shape, damping: float, length: int) -> Array:
    sizes = [*[input.shape[dim] for dim in dims[:-1]], length]
    return _library(xp).irfftn(input, sizes, dims, _FORWARD_NORMS[1 - damping])


for _transform in (complex_transform, half_spectrum, real_signal):
    _transform.along = lambda dims, *rest: dims


def _framing(name: str, like: Tensor, n_fft: int, hop: Any, width: Any, window: Tensor | None) -> tuple[int, Tensor]:
    """The hop length, and the window centred in a frame."""
    hop, width = n_fft // 4 if hop is None else hop, n_fft if width is None else width
    if hop <= 0:
        raise RuntimeError(f"{name}: expected hop_length > 0, but got hop_length={hop}")
    if not 0 < width <= n_fft:
        raise RuntimeError(f"{name}: expected 0 < win_length <= n_fft, but got win_length={width} and n_fft={n_fft}")
    if window is None:
        window = like.new_ones(width, dtype=like.dtype.to_real())
    if window.shape != (width,):
        raise RuntimeError(f"{name}: expected a 1D window of size win_length={width}, but got {list(window.shape)}")
    return hop, resized(cat([window.new_zeros((n_fft - width) // 2), window]), [0], [n_fft])


@composite(*BOTH)
def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    """The spectra of overlapping frames of a signal, as (batch,) frequency, frame."""
    check_floating("stft", input.dtype)
    if input.ndim not in (1, 2):
        raise RuntimeError(f"stft: expected a 1D or 2D tensor, but got shape {list(input.shape)}")
    if center and align_to_window is not None:
        raise RuntimeError("stft align_to_window should only be set when center = false")
    hop_length, window = _framing("stft", input, n_fft, hop_length, win_length, window)
    is_complex = input.is_complex() or window.is_complex()
    if return_complex is None and not is_complex:
        raise RuntimeError("stft requires the return_complex parameter be given for real inputs")
    if onesided and is_complex:
        raise RuntimeError("Cannot have onesided output if window or input is complex")
    margin = n_fft // 2 if center else (n_fft - (win_length or n_fft)) // 2 if align_to_window else 0
    if margin:
        input = pad(input.unsqueeze(0), (margin, margin), pad_mode if center else "constant").squeeze(0)
    if n_fft > input.shape[-1]:
        raise RuntimeError(f"stft: expected 0 < n_fft <= {input.shape[-1]}, but got n_fft={n_fft}")
    frames = input.unfold(-1, n_fft, hop_length) * window
    dims, damping = (frames.ndim - 1,), 0.5 if normalized else 0
    if is_complex or onesided is False:
        spectra = complex_transform(frames.to(frames.dtype.to_complex()), dims, damping, True).transpose(-1, -2)
    else:
        spectra = half_spectrum(frames, dims, damping).transpose(-1, -2)
    return stack([spectra.real, spectra.imag], -1) if return_complex is False else spectra


def _overlap_add(frames: Tensor, hop: int) -> Tensor:
    count, width = frames.shape[-2:]
    places = arange(count, device=frames.device).unsqueeze(1) * hop + arange(width, device=frames.device)
    signal = frames.new_zeros(*frames.shape[:-2], width + hop * (count - 1))
    return signal.index_add(-1, places.flatten(), frames.flatten(-2))


@composite(*BOTH)
def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """The signal whose `stft` is nearest to `input`."""
    if not input.is_complex() or input.ndim not in (2, 3) or not input.numel():
        given = f"{input.dtype} of shape {list(input.shape)}"
        raise RuntimeError(f"istft requires a complex-valued input of 2 or 3 dimensions, none empty, but got {given}")
    hop_length, window = _framing("istft", input, n_fft, hop_length, win_length, window)
    onesided = input.shape[-2] != n_fft if onesided is None else onesided
    frequencies = n_fft // 2 + 1 if onesided else n_fft
    if input.shape[-2] != frequencies:
        raise RuntimeError(f"istft: expected {frequencies} frequencies for n_fft={n_fft}, but got {input.shape[-2]}")
    if (onesided and return_complex) or (window.is_complex() and not return_complex):
        raise RuntimeError("istft: return_complex=True needs a two-sided input, and a complex window needs it")
    spectra, dims, damping = input.transpose(-1, -2), (input.ndim - 1,), 0.5 if normalized else 1
    if return_complex:
        frames = complex_transform(spectra, dims, damping, False)
    else:
        frames = real_signal(spectra[..., : n_fft // 2 + 1], dims, damping, n_fft)
    signal = _overlap_add(frames * window, hop_length)
    envelope = _overlap_add(window.square().expand(frames.shape[-2:]), hop_length)
    start = n_fft // 2 if center else 0
    wanted = slice(start, len(envelope) - start if length is None else start + length)
    if not input.is_meta and (envelope[wanted].abs() < 1e-11).any():
        raise RuntimeError("istft: window overlap add min is zero, so some samples cannot be recovered")
    signal = signal[..., wanted] / envelope[wanted]
    return signal if length is None else resized(signal, [signal.ndim - 1], [length])
