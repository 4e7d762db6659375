"""Pooling over one, two or three axes. Each op is written once, and takes the number of axes first."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowcompat._core import dtypes
from flowcompat._core.autograd.derivative import Derivative
from flowcompat._core.autograd.graph import requires_grad
from flowcompat._core.backend import Array, Shape
from flowcompat._core.dispatch import composite
from flowcompat._core.primitive import Spec, primitive
from flowcompat._core.state import state
from flowcompat._core.tensor import Tensor
from flowcompat._operators.layer_arguments import per_axis, require_floating
from flowcompat._operators.windows import (
    Windows,
    remembered_if_short,
    result_spec,
    window_maxima,
    window_maxima_with_indices,
    window_sums,
)

Function = Callable[..., Any]
Sizes = int | Sequence[int]


def _for_axes(
    name: str, counts: Sequence[int] = (1, 2, 3), in_torch: Sequence[int] = ()
) -> Callable[[Function], Function]:
    """Export `function(axes, ...)` once for each number of axes, which takes the place of `{}` in `name`."""

    def export_one(function: Function, axes: int) -> None:
        @functools.wraps(function)
        def form(*args: Any, **kwargs: Any) -> Any:
            return function(axes, *args, **kwargs)

        form.__signature__ = inspect.signature(functools.partial(function, axes))  # type: ignore[attr-defined]
        namespaces = ["nn.functional", "torch"] if axes in in_torch else ["nn.functional"]
        composite(*namespaces, name=name.format(axes))(form)

    def register(function: Function) -> Function:
        for axes in counts:
            export_one(function, axes)
        return function

    return register


def _plane(name: str, axes: int, input: Tensor) -> Shape:
    """The sizes of the pooled axes, once the input is known to be fit for pooling."""
    shape, dtype = input._array.shape, input._kind.dtype
    if len(shape) - axes not in (1, 2) or 0 in shape[-axes - 1 :]:
        raise RuntimeError(
            f"{name}{axes}d: non-empty {axes + 1}D or {axes + 2}D (batch mode) tensor expected for input, "
            f"but got size {list(shape)}"
        )
    if dtype.category != dtypes.INTEGRAL:
        require_floating(f"{name}{axes}d", input)
    return shape[-axes:]


def _geometry(axes: int, kernel_size: Sizes, stride: Sizes | None, padding: Sizes) -> tuple[Shape, Shape, Shape]:
    kernel = per_axis("kernel_size", kernel_size, axes)
    strides = kernel if stride is None or stride in ((), []) else per_axis("stride", stride, axes)
    return kernel, strides, per_axis("padding", padding, axes, least=0)


@remembered_if_short
def _sliding(size: int, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool) -> Windows:
    if padding > kernel // 2:
        raise RuntimeError(f"pad should be at most half of kernel size, but got pad={padding} and kernel_size={kernel}")
    slack = size + 2 * padding - dilation * (kernel - 1) - 1
    length = (slack + (stride - 1 if ceil_mode else 0)) // stride + 1
    if (length - 1) * stride >= size + padding:  # no window starts in the padding on the right
        length -= 1
    if length < 1:
        raise RuntimeError(
            f"Given input size {size} and kernel size {kernel}, the calculated output size is {length}. "
            "Output size is too small"
        )
    origin = np.arange(length) * stride - padding
    start = np.where(origin < 0, origin % dilation, origin)
    last = np.minimum(origin + dilation * (kernel - 1), size - 1)
    return Windows(size, start, np.maximum((last - start) // dilation + 1, 0), dilation)


def _all_sliding(
    plane: Shape, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil_mode: bool
) -> tuple[Windows, ...]:
    return tuple(_sliding(*sizes, ceil_mode) for sizes in zip(plane[-len(kernel) :], kernel, stride, padding, dilation))


@remembered_if_short
def _adaptive(size: int, length: int) -> Windows:
    edges = np.arange(length + 1) * size
    start = edges[:-1] // max(length, 1)
    count = -(-edges[1:] // max(length, 1)) - start
    return Windows(size, start, count, divisor=count)


def _adaptive_sizes(axes: int, input: Tensor, output_size: Any) -> Shape:
    """None stands for the input's size."""
    if isinstance(output_size, (tuple, list, np.ndarray)):
        if len(output_size) != axes or input.ndim < axes:
            raise RuntimeError(f"output_size must be {axes} sizes of an input that has them, but got {output_size}")
        output_size = [size if wanted is None else wanted for wanted, size in zip(output_size, input.shape[-axes:])]
    return per_axis("output_size", output_size, axes, least=0)


# Maxima


def _max_pool_spec(input: Tensor, *sliding: Any) -> Spec:
    return result_spec(input, _all_sliding(input._array.shape, *sliding))


@primitive(_max_pool_spec, widen=True)
def _max_pool(
    xp: Any, input: Array, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil_mode: bool
) -> Array:
    return window_maxima(xp, input, _all_sliding(input.shape, kernel, stride, padding, dilation, ceil_mode))


def _to_winners(grad: Tensor, indices: Tensor, input_shape: Shape, axes: int) -> Tensor:
    flat = grad.new_zeros(*input_shape[:-axes], math.prod(input_shape[-axes:]))
    return flat.scatter_add_(-1, indices.flatten(-axes), grad.flatten(-axes)).view(input_shape)


@functools.cache
def _derivative(node: str) -> Derivative:
    return Derivative(node, ["input", "indices", "axes"], {"input": _to_winners})


def _maxima(node: str, input: Tensor, windows: tuple[Windows, ...]) -> tuple[Tensor, Tensor]:
    values, indices = window_maxima_with_indices(input, windows)
    # Recorded here so that only the indices are saved: an in-place activation often overwrites the values.
    if state.grad and (recorder := _derivative(node).begin((input, indices, len(windows)))):
        recorder.finish(values)
    return values, indices


@_for_axes("max_pool{}d", in_torch=(1, 2, 3))
def _max_pool_nd(
    axes: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window and, if asked, its index among the pooled axes, flattened."""
    plane = _plane("max_pool", axes, input)
    sliding = (*_geometry(axes, kernel_size, stride, padding), per_axis("dilation", dilation, axes), bool(ceil_mode))
    if return_indices or (state.grad and requires_grad(input)):
        found = _maxima(f"MaxPool{max(axes, 2)}DWithIndicesBackward0", input, _all_sliding(plane, *sliding))
        return found if return_indices else found[0]
    if input._array.ndim == axes + 2:
        return _max_pool(input, *sliding)
    return _max_pool(input.unsqueeze(0), *sliding).squeeze(0).contiguous()


@_for_axes("max_pool{}d_with_indices", in_torch=(1,))
def _max_pool_with_indices(
    axes: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> tuple[Tensor, Tensor]:
    """The maximum of each window and, whatever `return_indices` says, its index."""
    return _max_pool_nd(axes, input, kernel_size, stride, padding, dilation, ceil_mode, True)


@_for_axes("adaptive_max_pool{}d_with_indices")
def _adaptive_max_with_indices(
    axes: int, input: Tensor, output_size: Any, return_indices: bool = False
) -> tuple[Tensor, Tensor]:
    """The maxima of windows chosen to give `output_size` and, whatever `return_indices` says, their indices."""
    plane = _plane("adaptive_max_pool", axes, input)
    windows = tuple(map(_adaptive, plane, _adaptive_sizes(axes, input, output_size)))
    return _maxima(f"AdaptiveMaxPool{max(axes, 2)}DBackward0", input, windows)


@_for_axes("adaptive_max_pool{}d")
def _adaptive_max_pool(axes: int, input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    """The maxima of windows chosen to give `output_size`."""
    found = _adaptive_max_with_indices(axes, input, output_size)
    return found if return_indices else found[0]


@composite("torch")
def adaptive_max_pool1d(input: Tensor, output_size: Sizes) -> tuple[Tensor, Tensor]:
    """The maxima of windows chosen to give `output_size`, and their indices."""
    return _adaptive_max_with_indices(1, input, output_size)


def _fractional_starts(sample: Tensor, size: int, length: int, kernel: int) -> Tensor:
    """Where each channel's windows start: evenly spread, at a phase that its random `sample` sets."""
    if length < 1 or length + kernel - 1 > size:
        raise RuntimeError(f"fractional_max_pool: {length} windows of size {kernel} do not fit in {size} elements")
    spacing = sample.new_tensor(size - kernel) / max(length - 1, 1)
    steps = sample.new_tensor(np.arange(length))
    starts = ((steps + sample) * spacing).long() - (sample * spacing).long()
    starts[..., -1] = size - kernel
    return starts.clamp_max(size - kernel)  # half precision can overshoot


@_for_axes("fractional_max_pool{}d_with_indices", (2, 3))
def _fractional_with_indices(
    axes: int,
    input: Tensor,
    kernel_size: Sizes,
    output_size: Sizes | None = None,
    output_ratio: Any = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The maxima of randomly spaced windows and, whatever `return_indices` says, their indices."""
    plane, kernel = _plane("fractional_max_pool", axes, input), per_axis("kernel_size", kernel_size, axes)
    require_floating("fractional_max_pool", input)
    if output_size is None:
        if output_ratio is None or np.size(output_ratio) not in (1, axes):
            raise ValueError(f"fractional_max_pool{axes}d requires an output_size, or an output_ratio for each axis")
        output_size = [int(size * ratio) for size, ratio in zip(plane, np.broadcast_to(output_ratio, axes))]
    lengths, leading = per_axis("output_size", output_size, axes), input.shape[:-axes]
    batch, channels = (1, *leading)[-2:]
    samples = input.new_empty(batch, channels, axes).uniform_() if _random_samples is None else _random_samples.detach()
    if samples.ndim != 3 or samples.shape[0] < batch or samples.shape[1:] != (channels, axes):
        raise RuntimeError(f"Expected _random_samples of size {[batch, channels, axes]}, but got {list(samples.shape)}")
    samples = samples[:batch].flip(-1) if axes == 2 else samples[:batch]  # in two dimensions the width comes first
    corners, taps = input.new_zeros(batch, channels, 1, dtype=dtypes.int64), np.zeros(1, np.int64)
    for sample, size, length, width in zip(samples.split(1, -1), plane, lengths, kernel):
        corners = (corners.unsqueeze(-1) * size + _fractional_starts(sample, size, length, width).unsqueeze(2)).flatten(
            2
        )
        taps = np.add.outer(taps * size, np.arange(width)).ravel()
    positions, flat = corners.unsqueeze(-1) + corners.new_tensor(taps), input.reshape(batch, channels, math.prod(plane))
    winners = flat.detach().gather(2, positions.flatten(2)).view(positions.shape).argmax(-1, keepdim=True)
    indices = positions.gather(-1, winners).squeeze(-1)
    return flat.gather(2, indices).view(*leading, *lengths), indices.view(*leading, *lengths)


@_for_axes("fractional_max_pool{}d", (2, 3))
def _fractional_max_pool(
    axes: int,
    input: Tensor,
    kernel_size: Sizes,
    output_size: Sizes | None = None,
    output_ratio: Any = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
) -> Any:
    """The maxima of randomly spaced windows, `output_size` of them or `output_ratio` times the input's size."""
    found = _fractional_with_indices(axes, input, kernel_size, output_size, output_ratio, True, _random_samples)
    return found if return_indices else found[0]


@_for_axes("max_unpool{}d")
def _max_unpool(
    axes: int,
    input: Tensor,
    indices: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Put each pooled value back at its index, among zeros."""
    plane, (kernel, strides, paddings) = (
        _plane("max_unpool", axes, input),
        _geometry(axes, kernel_size, stride, padding),
    )
    if indices.dtype is not dtypes.int64 or indices.shape != input.shape:
        raise RuntimeError(
            f"Expected int64 indices of the input's shape {list(input.shape)}, "
            f"but got {indices.dtype} of shape {list(indices.shape)}"
        )
    usual = [(size - 1) * step + width - 2 * pad for size, step, width, pad in zip(plane, strides, kernel, paddings)]
    sizes = usual if output_size is None else [operator.index(size) for size in output_size]
    if len(sizes) not in (axes, axes + 2):
        raise ValueError(f"output_size should be a sequence containing {axes} or {axes + 2} elements, but is {sizes}")
    sizes = sizes[-axes:]
    if any(size < 0 or abs(size - wanted) >= step for size, wanted, step in zip(sizes, usual, strides)):
        raise ValueError(f"invalid output_size {sizes}: it must be less than a stride away from {usual}")
    flat = input.new_zeros(*input.shape[:-axes], math.prod(sizes))
    return flat.scatter(-1, indices.flatten(-axes), input.flatten(-axes)).view(*input.shape[:-axes], *sizes)


# Averages


@remembered_if_short
def _averaging(
    size: int, kernel: int, stride: int, padding: int, ceil_mode: bool, count_padding: bool, divisor: int | None
) -> Windows:
    windows = _sliding(size, kernel, stride, padding, 1, ceil_mode)
    if divisor is not None:
        counts = np.full(len(windows), divisor)
    elif count_padding:  # but not what `ceil_mode` reaches beyond it
        counts = np.minimum(kernel, size + 2 * padding - np.arange(len(windows)) * stride)
    else:
        counts = windows.count
    return Windows(size, windows.start, windows.count, divisor=counts)


@_for_axes("avg_pool{}d", in_torch=(1,))
def _avg_pool(
    axes: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window, or its sum over `divisor_override`."""
    if divisor_override == 0:
        raise RuntimeError("divisor must be not zero")
    divisors = [None] * axes if divisor_override is None else [operator.index(divisor_override), 1, 1]
    sizes = zip(_plane("avg_pool", axes, input), *_geometry(axes, kernel_size, stride, padding))
    windows = [_averaging(*each, bool(ceil_mode), bool(count_include_pad), by) for each, by in zip(sizes, divisors)]
    return window_sums(f"AvgPool{max(axes, 2)}D")(input, tuple(windows))


@_for_axes("adaptive_avg_pool{}d", in_torch=(1,))
def adaptive_avg_pool(axes: int, input: Tensor, output_size: Any) -> Tensor:
    """The means of windows chosen to give `output_size`."""
    require_floating("adaptive_avg_pool", input)
    lengths = _adaptive_sizes(axes, input, output_size)
    if lengths == (1,) * axes:
        return input.mean(tuple(range(-axes, 0)), keepdim=True)
    windows = tuple(map(_adaptive, _plane("adaptive_avg_pool", axes, input), lengths))
    return window_sums(f"AdaptiveAvgPool{max(axes, 2)}D")(input, windows)


@_for_axes("lp_pool{}d")
def _lp_pool(
    axes: int, input: Tensor, norm_type: float, kernel_size: Sizes, stride: Sizes | None = None, ceil_mode: bool = False
) -> Tensor:
    """The root of each window's sum of powers. Where that sum is zero, so is the gradient."""
    if norm_type == 0:
        raise ValueError("norm_type must be a non-zero value, but got 0")
    if math.isinf(norm_type):
        sign = math.copysign(1, norm_type)
        return _max_pool_nd(axes, input.abs() * sign, kernel_size, stride, ceil_mode=ceil_mode) * sign
    means = _avg_pool(axes, input**norm_type, kernel_size, stride, ceil_mode=ceil_mode)
    totals = means * math.prod(per_axis("kernel_size", kernel_size, axes))
    return totals.masked_fill(totals == 0, 0) ** (1 / norm_type)
