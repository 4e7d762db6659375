"""Convolution in any number of dimensions. It and its two gradients are each other's gradients."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from flowcompat._core import dtypes
from flowcompat._core.backend import Array, Shape
from flowcompat._core.dispatch import composite
from flowcompat._core.geometry import integers, remembered
from flowcompat._core.primitive import Spec, primitive
from flowcompat._core.sliding import Sliding
from flowcompat._core.tensor import Tensor
from flowcompat._operators.layer_arguments import per_axis

Index = tuple[Any, ...]


def _taps(kernel: Shape, inputs: Shape, outputs: Shape, how: Sliding) -> Iterator[tuple[Index, Index, Index]]:
    """For each tap of the kernel: its index, the input that it reads, and the output that it adds to."""
    for tap in itertools.product(*map(range, kernel)):
        reads, adds = [], []
        for place, size, count, stride, padding, dilation in zip(tap, inputs, outputs, *how[:3]):
            shift = place * dilation - padding
            first, stop = max(0, -(shift // stride)), min(count, (size - 1 - shift) // stride + 1)
            reads.append(slice(first * stride + shift, (stop - 1) * stride + shift + 1, stride))
            adds.append(slice(first, stop))
        if all(part.start < part.stop for part in adds):
            yield (..., *tap), (..., *reads), (..., *adds)


def _by_group(array: Array, axis: int, groups: int) -> Array:
    """(batch, group, channel, position) of an activation with `axis` 1, or (group, out, in) of a tap with 0."""
    shape, positions = array.shape, 1
    for size in shape[axis + 1 :]:
        positions *= size
    return array.reshape(*shape[:axis], groups, shape[axis] // groups, positions)


def _biased(result: Array, bias: Array | None) -> Array:
    if bias is not None:
        result += bias.reshape(-1, *[1] * (result.ndim - 2))
    return result


def _bias_grad(grad: Tensor) -> Tensor:
    return grad.sum([0, *range(2, grad.ndim)])


@primitive(
    lambda input, weight, bias, size, how: Spec((len(input), len(weight), *size), input.dtype).formatted_like(
        input, weight
    ),
    "ConvolutionBackward0",
    {
        "input": lambda grad, weight, input_shape, how: _convolve_transposed(  # type: ignore[has-type]
            grad, weight.conj(), None, input_shape[2:], how
        ),
        "weight": lambda grad, input, weight_shape, how: _correlate(input.conj(), grad, weight_shape[2:], how),  # type: ignore[has-type]
        "bias": _bias_grad,
    },
    widen=True,
    frequent=True,
)
def _convolve(xp: Any, input: Array, weight: Array, bias: Array | None, size: Shape, how: Sliding) -> Array:
    result = xp.zeros((len(input), len(weight), *size), input.dtype)
    for tap, read, add in _taps(weight.shape[2:], input.shape[2:], size, how):
        part = result[add]
        part += (_by_group(weight[tap], 0, how.groups) @ _by_group(input[read], 1, how.groups)).reshape(part.shape)
    return _biased(result, bias)


def _transposed_rule(input: Tensor, weight: Tensor, bias: Tensor | None, size: Shape, how: Sliding) -> Spec:
    return Spec((len(input), weight.shape[1] * how.groups, *size), input.dtype).formatted_like(input, weight)


@primitive(
    _transposed_rule,
    "ConvolutionBackward0",
    {
        "input": lambda grad, weight, input_shape, how: _convolve(grad, weight.conj(), None, input_shape[2:], how),
        "weight": lambda grad, input, weight_shape, how: _correlate(grad, input.conj(), weight_shape[2:], how),  # type: ignore[has-type]
        "bias": _bias_grad,
    },
    widen=True,
    frequent=True,
)
def _convolve_transposed(xp: Any, input: Array, weight: Array, bias: Array | None, size: Shape, how: Sliding) -> Array:
    result = xp.zeros((len(input), weight.shape[1] * how.groups, *size), input.dtype)
    for tap, add, read in _taps(weight.shape[2:], size, input.shape[2:], how):
        part, factors = result[add], _by_group(weight[tap], 0, how.groups).swapaxes(1, 2)
        part += (factors @ _by_group(input[read], 1, how.groups)).reshape(part.shape)
    return _biased(result, bias)


@primitive(
    lambda input, output, size, how: Spec((output.shape[1], input.shape[1] // how.groups, *size), input.dtype),
    "ConvolutionBackwardBackward0",
    {
        "input": lambda grad, output, input_shape, how: _convolve_transposed(
            output.conj(), grad, None, input_shape[2:], how
        ),
        "output": lambda grad, input, output_shape, how: _convolve(input.conj(), grad, None, output_shape[2:], how),
    },
    widen=True,
    frequent=True,
)
def _correlate(xp: Any, input: Array, output: Array, size: Shape, how: Sliding) -> Array:
    """The gradient of the weight, given that of the `output`."""
    result = xp.zeros((output.shape[1], input.shape[1] // how.groups, *size), input.dtype)
    for tap, read, add in _taps(size, input.shape[2:], output.shape[2:], how):
        products = _by_group(output[add], 1, how.groups) @ _by_group(input[read], 1, how.groups).swapaxes(2, 3)
        result[tap] = products.sum(0).reshape(result.shape[:2])
    return result


def _check_channels(input: Shape, weight: Shape, bias: Shape | None, groups: int, transposed: bool) -> None:
    given = f"Given {'transposed=1' if transposed else f'groups={groups}'}, weight of size {list(weight)}, expected"
    if len(weight) != len(input):
        raise RuntimeError(f"Expected {len(weight)}-dimensional input for weight {list(weight)}, but got {list(input)}")
    if groups <= 0:
        raise RuntimeError(f"non-positive groups is not supported, but got {groups}")
    if weight[0] < groups or weight[0] % groups or 0 in weight[2:]:
        raise RuntimeError(f"{given} weight to be divisible by {groups} at dimension 0, and to have a kernel")
    takes, gives = (weight[0], weight[1] * groups) if transposed else (weight[1] * groups, weight[0])
    if input[1] != takes:
        raise RuntimeError(f"{given} input{list(input)} to have {takes} channels, but got {input[1]} channels instead")
    if bias not in (None, (gives,)):
        raise RuntimeError(
            f"{given} bias to be 1-dimensional with {gives} elements, but got bias of size {bias} instead"
        )


@remembered
def _geometry(
    input: Shape,
    weight: Shape,
    bias: Shape | None,
    groups: int,
    stride: Shape,
    padding: Any,
    dilation: Shape,
    extra: Any,
) -> tuple[Shape, Sliding]:
    """The spatial size of the result, and the sliding. `extra` is the output padding, or None if not transposed."""
    _check_channels(input, weight, bias, groups, extra is not None)
    spans = [spacing * (size - 1) + 1 for size, spacing in zip(weight[2:], dilation)]
    if padding == "same":
        if max(stride) > 1:
            raise RuntimeError("padding='same' is not supported for strided convolutions")
        return input[2:], Sliding(stride, tuple((span - 1) // 2 for span in spans), dilation, groups)
    if isinstance(padding, str):
        raise RuntimeError(f"Invalid padding string: '{padding}'")
    if extra is None:
        padded = [size + 2 * pad for size, pad in zip(input[2:], padding)]
        size = tuple((length - span) // step + 1 for length, span, step in zip(padded, spans, stride))
        if min(size) <= 0:
            raise RuntimeError(
                f"Calculated padded input size per channel: ({' x '.join(map(str, padded))}). Kernel size: "
                f"({' x '.join(map(str, spans))}). Kernel size can't be greater than actual input size"
            )
    else:
        if any(more >= max(step, spacing) for more, step, spacing in zip(extra, stride, dilation)):
            raise RuntimeError(f"output padding must be smaller than either stride or dilation, but got {list(extra)}")
        parts = zip(input[2:], stride, padding, spans, extra)
        size = tuple((length - 1) * step - 2 * pad + span + more for length, step, pad, span, more in parts)
        if min(size) <= 0:
            raise RuntimeError(f"Calculated output size per channel: {list(size)}. Output size is too small")
    return size, Sliding(stride, padding, dilation, groups)


def _convolution(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    extra: Any,
) -> Tensor:
    if input._array.ndim == rank + 1:
        return _convolution(rank, input.unsqueeze(0), weight, bias, stride, padding, dilation, groups, extra).squeeze(0)
    if input._array.ndim != rank + 2:
        raise RuntimeError(
            f"Expected {rank + 1}D (unbatched) or {rank + 2}D (batched) input to conv{rank}d, "
            f"but got input of size: {list(input.shape)}"
        )
    dtype = input._kind.dtype
    for name, other in (("weight", weight), ("bias", bias)):
        if other is not None and other._kind.dtype is not dtype:
            raise RuntimeError(f"Input type ({input.type()}) and {name} type ({other.type()}) should be the same")
    if dtype is dtypes.bool_ or dtype.bits_only:
        raise NotImplementedError(f"\"convolution\" not implemented for '{dtype.label}'")
    if not isinstance(padding, str) or padding == "valid":
        padding = per_axis("padding", 0 if isinstance(padding, str) else padding, rank, least=0)
    size, how = _geometry(
        input._array.shape,
        weight._array.shape,
        None if bias is None else bias._array.shape,
        *integers([groups]),
        per_axis("stride", stride, rank),
        padding,
        per_axis("dilation", dilation, rank),
        None if extra is None else per_axis("output_padding", extra, rank, least=0),
    )
    return (_convolve if extra is None else _convolve_transposed)(input, weight, bias, size, how)


@composite("torch")
def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Tensor:
    """A convolution, or its transpose, over as many dimensions as the weight has."""
    extra = output_padding if transposed else None
    return _convolution(weight.ndim - 2, input, weight, bias, stride, padding, dilation, groups, extra)


def _define(rank: int) -> None:
    @composite("torch", "nn.functional", name=f"conv{rank}d")
    def forward(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        """Slide `weight` over `input`. `padding` may also be "valid" or "same"."""
        return _convolution(rank, input, weight, bias, stride, padding, dilation, groups, None)

    @composite("torch", "nn.functional", name=f"conv_transpose{rank}d")
    def transposed(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Tensor:
        """The gradient of a convolution with respect to its input, as a layer."""
        return _convolution(rank, input, weight, bias, stride, integers([padding]), dilation, groups, output_padding)


for _rank in (1, 2, 3):
    _define(_rank)
