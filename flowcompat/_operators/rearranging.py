"""Copies with the elements repeated, reversed, rotated or shuffled."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from flowcompat._core.backend import Array, Shape
from flowcompat._core.device import contiguous_format
from flowcompat._core.dispatch import composite
from flowcompat._core.geometry import integers, wrap_dim, wrap_dims
from flowcompat._core.mutation import assign
from flowcompat._core.primitive import Spec, fused, like, primitive
from flowcompat._core.tensor import Tensor
from flowcompat._operators.addressing import counting, outlier
from flowcompat._operators.gathering import INDEX_TYPES
from flowcompat._operators.joining import cat, stack, tensors_of
from flowcompat._operators.views import replaced, sizes_of


def _tiling(shape: Shape, repeats: Shape) -> tuple[Shape, Shape]:
    """The shapes of one tile and of all of them, when the repeats have dimensions of their own."""
    shape = (1,) * (len(repeats) - len(shape)) + shape
    pairs = [(1, size) for size in shape], zip(repeats, shape)
    return tuple(itertools.chain(*pairs[0])), tuple(itertools.chain(*pairs[1]))


def _repeat_grad(grad: Tensor, input_shape: Shape, repeats: Shape) -> Tensor:
    one, every = _tiling(input_shape, repeats)
    return grad.reshape(every).sum_to_size(one).reshape(input_shape)


@fused("RepeatBackward0", {"input": _repeat_grad})
def _repeat(input: Tensor, repeats: Shape) -> Tensor:
    one, every = _tiling(input._array.shape, repeats)
    result = input.new_empty(tuple(map(operator.mul, every[::2], every[1::2])))
    assign(result.view(every), input.view(one))
    return result


@composite("Tensor")
def repeat(input: Tensor, *counts: Any, repeats: Sequence[int] | None = None) -> Tensor:
    """So many copies of the tensor, side by side along each dimension."""
    counts = sizes_of(counts, repeats)
    if len(counts) < input.ndim:
        raise RuntimeError("Number of dimensions of repeat dims can not be smaller than number of dimensions of tensor")
    return _repeat(input, counts)


@composite("torch", "Tensor")
def tile(input: Tensor, *counts: Any, dims: Sequence[int] | None = None) -> Tensor:
    """`repeat`, where leading counts may be left out."""
    counts = sizes_of(counts, dims)
    return _repeat(input, (1,) * (input.ndim - len(counts)) + counts)


@primitive(lambda repeats, total: Spec(None if total is None else (total,), repeats.dtype))
def _repeated_positions(xp: Any, repeats: Array, total: int | None) -> Array:
    ends = xp.cumsum(repeats)
    length = int(ends[-1]) if ends.size else 0
    if total not in (None, length):
        raise RuntimeError(f"repeat_interleave: Invalid output_size, expected {length} but got {total}")
    return xp.cumsum(xp.bincount(ends, minlength=length + 1)[:length]) if length else ends[:0]


def _positions(repeats: Tensor, total: int | None) -> Tensor:
    if repeats.ndim != 1:
        raise RuntimeError(f"repeats must be 0-dim or 1-dim tensor, but has size {list(repeats.shape)}")
    if repeats.dtype not in INDEX_TYPES:
        raise NotImplementedError(f"\"repeat_interleave\" not implemented for '{repeats.dtype.label}'")
    if outlier(repeats, 0, 2**63) is not None:
        raise RuntimeError("repeats can not be negative")
    return _repeated_positions(repeats, total)


@composite("torch", "Tensor")
def repeat_interleave(
    input: Tensor, repeats: Any = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """Each position along `dim` several times in a row. Given only counts, each one's own position that often."""
    if repeats is None:
        return _positions(input, output_size)
    input, dim = (input.reshape(-1), 0) if dim is None else (input, dim)
    length, dim = input.size(dim), wrap_dim(dim, input.ndim)
    if isinstance(repeats, Tensor):
        if repeats.ndim < 2 and repeats.numel() not in (1, length):
            raise RuntimeError(
                "repeats must have the same size as input along dim, "
                f"but got repeats.size(0) = {len(repeats)} and input.size({dim}) = {length}"
            )
        return input.index_select(dim, _positions(repeats if repeats.ndim > 1 else repeats.expand(length), output_size))
    count = operator.index(repeats)
    if count < 0:
        raise RuntimeError(f"Repeats must be non-negative, but got {count}")
    if output_size not in (None, length * count):
        raise RuntimeError(f"repeat_interleave: Invalid output_size, expected {length * count} but got {output_size}")
    spread = input.unsqueeze(dim + 1).expand(replaced(input._array.shape, dim, length, count))
    return spread.clone(memory_format=contiguous_format).flatten(dim, dim + 1)


@primitive(like, "FlipBackward0", {"input": lambda grad, dims: grad.flip(dims)})
def _flip(xp: Any, input: Array, dims: Shape) -> Array:
    return input[tuple(slice(None, None, -1 if dim in dims else 1) for dim in range(input.ndim))]


@composite("torch", "Tensor")
def flip(input: Tensor, *which: Any, dims: Sequence[int] | None = None) -> Tensor:
    """A copy with the order along these dimensions reversed."""
    return _flip(input, wrap_dims(sizes_of(which, dims), input.ndim))


@composite("torch", "Tensor")
def fliplr(input: Tensor) -> Tensor:
    """A copy with the columns reversed."""
    if input.ndim < 2:
        raise RuntimeError("Input must be >= 2-d.")
    return _flip(input, (1,))


@composite("torch", "Tensor")
def flipud(input: Tensor) -> Tensor:
    """A copy with the rows reversed."""
    if input.ndim < 1:
        raise RuntimeError("Input must be >= 1-d.")
    return _flip(input, (0,))


@composite("Tensor")
def __reversed__(input: Tensor) -> Tensor:
    return _flip(input, (0,)) if input.ndim else input


@fused("RollBackward0", {"input": lambda grad, shifts, dims: _roll(grad, tuple(-shift for shift in shifts), dims)})
def _roll(input: Tensor, shifts: Shape, dims: Shape) -> Tensor:
    for shift, dim in zip(shifts, dims):
        length = input.size(dim)
        moved = shift % length if length else 0
        input = cat(input.split([length - moved, moved], dim)[::-1], dim)
    return input


@composite("torch", "Tensor")
def roll(input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] | None = ()) -> Tensor:
    """Shift along dimensions, with what leaves one end entering the other; by default, through the flattened tensor."""
    steps, along = integers((shifts,)), () if dims is None else integers((dims,))
    if not steps:
        raise RuntimeError("`shifts` required")
    if not along and len(steps) == 1:
        return _roll(input.reshape(-1), steps, (0,)).view(input.shape)
    if len(steps) != len(along):
        raise RuntimeError(f"shifts and dimensions must align. shifts: {len(steps)}, dims:{len(along)}")
    return _roll(input, steps, along) if input.numel() else input.clone()


@composite("torch", "Tensor")
def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    """Turn `k` quarters, from the first of `dims` towards the second."""
    rank = input.ndim
    if len(dims) != 2 or rank < 2 or not all(-rank <= dim < rank for dim in dims) or (dims[0] - dims[1]) % rank == 0:
        raise RuntimeError(f"rot90 expects two different rotation dims of a {rank}-d tensor, but got {list(dims)}")
    turns = operator.index(k) % 4
    if not turns:
        return input.clone(memory_format=contiguous_format)
    return input.flip(dims) if turns == 2 else input.flip(dims[turns == 1]).transpose(*dims)


@composite("torch")
def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    """Each vector, expanded along the dimensions of the others. "xy" swaps the first two dimensions."""
    vectors = tensors_of("meshgrid", tensors[0] if tensors and not isinstance(tensors[0], Tensor) else tensors)
    if indexing not in (None, "ij", "xy"):
        raise RuntimeError(f'torch.meshgrid: indexing must be one of "xy" or "ij", but received: {indexing}')
    if any(each.ndim > 1 for each in vectors):
        raise RuntimeError("torch.meshgrid: Expected 0D or 1D tensor in the tensor list")
    if len({each._kind.dense for each in vectors}) > 1:
        raise RuntimeError("meshgrid expects all tensors to have the same dtype and device")
    dims = list(range(len(vectors)))
    if indexing == "xy":
        dims[:2] = dims[1::-1]
    shape, ones = [vectors[dim].numel() for dim in dims], (1,) * len(dims)
    return tuple(each.view(replaced(ones, dim, each.numel())).expand(shape) for dim, each in zip(dims, vectors))


@composite("torch")
def cartesian_prod(*tensors: Tensor) -> Tensor:
    """A row for each way to take one element from each vector."""
    for each in tensors_of("cartesian_prod", tensors):
        if each.ndim != 1:
            raise RuntimeError(f"Expect a 1D vector, but got shape {list(each.shape)}")
    return tensors[0] if len(tensors) == 1 else stack(meshgrid(tensors), -1).flatten(0, -2)


@composite("torch")
def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    """A row for each way to choose `r` elements of a vector."""
    if input.ndim != 1:
        raise RuntimeError(f"Expect a 1D vector, but got shape {list(input.shape)}")
    if r < 0:
        raise RuntimeError(f"Expect a non-negative number, but got {r}")
    if not r:
        return input.new_empty(0)
    if input.is_meta:
        return input.new_empty(math.comb(len(input) + (r - 1) * with_replacement, r), r)
    # Choose from a rising sequence with repeats; spreading the choices apart then gives those without.
    spread = counting(r, input._kind.backend) * (not with_replacement)
    choices = max(len(input) - (r - 1) * (not with_replacement), 0)
    rows = counting(choices, input._kind.backend).unsqueeze(1)
    for _ in range(1, r):
        counts = choices - rows[:, -1]
        parents = _positions(counts, None)
        following = counting(len(parents), input._kind.backend) + (choices - counts.cumsum(0))[parents]
        rows = cat([rows[parents], following.unsqueeze(1)], 1)
    return input[rows + spread]


def _shuffled(input: Tensor, parts: Shape, order: Shape, shape: Shape) -> Tensor:
    """Divide the dimensions into `parts`, reorder those and merge them into `shape`, keeping the memory format."""
    result = Spec(shape, input.dtype).formatted_like(input).allocate(input._kind.backend)
    source = input.reshape(parts).permute(order)
    assign(result.view(source.shape), source)
    return result


def _pixel_geometry(name: str, input: Tensor, factor: int) -> tuple[Shape, int, int, int]:
    if input.ndim < 3:
        raise RuntimeError(f"{name} expects input to have at least 3 dimensions, but got input with {input.ndim}")
    if factor <= 0:
        raise RuntimeError(f"{name} expects a positive factor, but got {factor}")
    return input._array.shape[:-3], *input._array.shape[-3:]


def _after(batch: Shape, *order: int) -> Shape:
    return (*range(len(batch)), *[len(batch) + dim for dim in order])


@fused("PixelShuffleBackward0", {"input": lambda grad, factor: _pixel_unshuffle(grad, factor)})
def _pixel_shuffle(input: Tensor, factor: int) -> Tensor:
    batch, channels, height, width = _pixel_geometry("pixel_shuffle", input, factor)
    fewer, rest = divmod(channels, factor**2)
    if rest:
        raise RuntimeError(
            "pixel_shuffle expects its input's 'channel' dimension to be divisible by the square of upscale_factor, "
            f"but input.size(-3)={channels} is not divisible by {factor**2}"
        )
    parts, shape = (*batch, fewer, factor, factor, height, width), (*batch, fewer, height * factor, width * factor)
    return _shuffled(input, parts, _after(batch, 0, 3, 1, 4, 2), shape)


@fused("PixelUnshuffleBackward0", {"input": lambda grad, factor: _pixel_shuffle(grad, factor)})
def _pixel_unshuffle(input: Tensor, factor: int) -> Tensor:
    batch, channels, height, width = _pixel_geometry("pixel_unshuffle", input, factor)
    if height % factor or width % factor:
        raise RuntimeError(
            f"pixel_unshuffle expects height and width to be divisible by downscale_factor, "
            f"but got {height} and {width} for {factor}"
        )
    height, width = height // factor, width // factor
    parts, shape = (*batch, channels, height, factor, width, factor), (*batch, channels * factor**2, height, width)
    return _shuffled(input, parts, _after(batch, 0, 2, 4, 1, 3), shape)


@composite("torch", "nn.functional")
def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """Trade channels for a larger image."""
    return _pixel_shuffle(input, operator.index(upscale_factor))


@composite("torch", "nn.functional")
def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """Trade image size for more channels."""
    return _pixel_unshuffle(input, operator.index(downscale_factor))


@fused("ChannelShuffleBackward0", {"input": lambda grad, groups: _channel_shuffle(grad, grad.size(1) // groups or 1)})
def _channel_shuffle(input: Tensor, groups: int) -> Tensor:
    batch, channels, *rest = shape = input._array.shape
    order = (0, 2, 1, *range(3, len(shape) + 1))
    return _shuffled(input, (batch, groups, channels // groups, *rest), order, shape)


@composite("torch", "nn.functional", aliases=["native_channel_shuffle"])
def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """Interleave the channels of `groups` equal groups."""
    if input.ndim <= 2:
        raise RuntimeError(f"channel_shuffle expects input to have at least 3 dimensions, but got {input.ndim}")
    if groups <= 0 or input.size(1) % groups:
        raise RuntimeError(f"Number of channels must be divisible by groups. Got {input.size(1)} and {groups} groups.")
    return _channel_shuffle(input, operator.index(groups))
