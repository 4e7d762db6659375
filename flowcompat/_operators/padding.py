"""Borders around the last dimensions. A negative width cuts instead."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from flowcompat._core.backend import Array, Shape
from flowcompat._core.dispatch import composite
from flowcompat._core.geometry import integers
from flowcompat._core.mutation import assign
from flowcompat._core.primitive import Spec, fused
from flowcompat._core.tensor import Tensor, from_host
from flowcompat._operators.views import replaced

_NODES = {"reflect": "ReflectionPad", "replicate": "ReplicationPad", "circular": "CircularPad"}


def _borders(rank: int, pad: Shape) -> list[tuple[int, int, int]]:
    """(dim, before, after), from widths that start with the last dimension."""
    return [(rank - 1 - place, *widths) for place, widths in enumerate(zip(pad[::2], pad[1::2]))]


def _check_widths(input: Tensor, pad: Shape) -> None:
    if len(pad) % 2:
        raise RuntimeError(f"Padding length must be divisible by 2, but got {list(pad)}")
    if len(pad) > 2 * input.ndim:
        raise RuntimeError(
            "Padding length should be less than or equal to two times the input dimension but got padding length "
            f"{len(pad)} and input of dimension {input.ndim}"
        )


def _with_room(input: Tensor, pad: Shape) -> tuple[Tensor, list[tuple[int, Tensor, int, int]]]:
    """The padded tensor with only its middle filled in, and for each dimension the view whose borders come next."""
    shape, borders = input._array.shape, _borders(input.ndim, pad)
    for dim, before, after in borders:
        shape = replaced(shape, dim, shape[dim] + before + after)
    result = middle = Spec(shape, input.dtype).formatted_like(input).allocate(input._kind.backend)
    frames = []
    for dim, before, after in borders:
        start = min(max(before, 0), shape[dim])
        kept = max(shape[dim] - start - max(after, 0), 0)
        frames.append((dim, middle, start, start + kept))
        middle, input = middle.narrow(dim, start, kept), input.narrow(dim, max(-before, 0) if kept else 0, kept)
    assign(middle, input)
    return result, frames[::-1]


@fused("ConstantPadNdBackward0", {"input": lambda grad, pad: _constant_pad(grad, tuple(-n for n in pad), 0)})
def _constant_pad(input: Tensor, pad: Shape, value: Any) -> Tensor:
    result, frames = _with_room(input, pad)
    for dim, frame, start, end in frames:
        frame.narrow(dim, 0, start).fill_(value)
        frame.narrow(dim, end, frame.size(dim) - end).fill_(value)
    result._counter = None
    return result


@composite("torch")
def constant_pad_nd(input: Tensor, pad: Sequence[int], value: Any = 0) -> Tensor:
    """Pad with one value."""
    widths = integers(pad)
    _check_widths(input, widths)
    for dim, before, after in _borders(input.ndim, widths):
        if input.size(dim) + min(before, 0) + min(after, 0) < 0:
            raise RuntimeError(
                f"The input size {input.size(dim)}, plus negative padding {before} and {after} resulted in a negative "
                f"output size, which is invalid. Check dimension {dim} of your input."
            )
    return _constant_pad(input, widths, value)


def _sources(mode: str, size: int, before: int, after: int) -> Array:
    """For each position along a padded dimension, the position in the input that it shows."""
    places = np.arange(-before, size + after)
    if mode == "replicate":
        return places.clip(0, size - 1)
    if mode == "reflect":
        return size - 1 - abs(size - 1 - abs(places))
    first = max(-before, 0)  # a circle is closed after cutting
    return (places - first) % max(size - first + min(after, 0), 1) + first


def _extension_grad(grad: Tensor, input_shape: Shape, pad: Shape, mode: str) -> Tensor:
    for dim, before, after in _borders(len(input_shape), pad):
        size = input_shape[dim]
        sources = from_host(_sources(mode, size, before, after), grad._kind.backend)
        if min(before, after) < 0:
            grad = grad.new_zeros(replaced(grad.shape, dim, size)).index_add_(dim, sources, grad)
            continue
        head, middle, tail = grad.split([before, size, after], dim)
        grad = middle.index_add(dim, sources[:before], head).index_add_(dim, sources[before + size :], tail)
    return grad


def _extended(input: Tensor, pad: Shape, mode: str) -> Tensor:
    backend = input._kind.backend
    if min(pad) < 0:  # a border may show what was cut off
        for dim, before, after in _borders(input.ndim, pad):
            input = input.index_select(dim, from_host(_sources(mode, input.size(dim), before, after), backend))
        return input
    result, frames = _with_room(input, pad)
    for dim, frame, start, end in frames:
        sources = from_host(_sources(mode, end - start, start, frame.size(dim) - end) + start, backend)
        for border in (slice(start), slice(end, None)):
            leading = (slice(None),) * dim
            assign(frame[(*leading, border)], frame[(*leading, sources[border])])
    return result


_EXTENSIONS = {
    (mode, dims): fused(f"{node}{dims}DBackward0", {"input": _extension_grad})(_extended)
    for mode, node in _NODES.items()
    for dims in (1, 2, 3)
}


def _check_extension(input: Tensor, pad: Shape, mode: str) -> None:
    dims = len(pad) // 2
    if (mode, dims) not in _EXTENSIONS or input.ndim - dims not in (1, 2):
        raise NotImplementedError(
            f"Padding size {len(pad)} is not supported for {input.ndim}D input tensor in mode {mode!r}. The modes "
            "'reflect', 'replicate' and 'circular' pad 1 to 3 dimensions, after those of channels and perhaps a batch."
        )
    for dim, before, after in _borders(input.ndim, pad):
        size, widest = input.size(dim), max(before, after)
        if mode == "reflect" and widest >= size:
            raise RuntimeError(
                "Padding size should be less than the corresponding input dimension, "
                f"but got: padding ({before}, {after}) at dimension {dim} of input {list(input.shape)}"
            )
        if mode == "circular" and widest > size:
            raise RuntimeError("Padding value causes wrapping around more than once.")
        if size + before + after < (mode != "circular") or (widest > 0 and not size):
            raise RuntimeError(f"input {list(input.shape)} is too small for padding ({before}, {after}) at dim {dim}")


@composite("nn.functional")
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Add borders: `pad` has the widths before and after each dimension, from the last one backwards."""
    if mode == "constant":
        return constant_pad_nd(input, pad, 0 if value is None else value)
    widths = integers(pad)
    _check_widths(input, widths)
    if value:
        raise RuntimeError(f'Padding mode "{mode}" doesn\'t take in value argument')
    _check_extension(input, widths, mode)
    return _EXTENSIONS[mode, len(widths) // 2](input, widths, mode)
