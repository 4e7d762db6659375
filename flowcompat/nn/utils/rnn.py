"""Batches of sequences of unequal length, in three forms: lists, padded tensors and packed rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import flowcompat as flow
from flowcompat._core.tensor import Tensor

__all__ = [
    "PackedSequence",
    "invert_permutation",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "unpack_sequence",
    "unpad_sequence",
]


class PackedSequence_(NamedTuple):
    """The fields of a `PackedSequence`."""

    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None
    unsorted_indices: Tensor | None


def _on_data(method: str) -> Callable[..., Any]:
    def convert(self: PackedSequence, *args: Any, **kwargs: Any) -> PackedSequence:
        """Apply the tensor method of this name to the data. The indices follow it to its device."""
        data = getattr(self.data, method)(*args, **kwargs)
        if data is self.data:
            return self
        orders = [None if order is None else order.to(data.device) for order in self[2:]]
        return type(self)(data, self.batch_sizes, *orders)

    return convert


class PackedSequence(PackedSequence_):
    """The steps of a batch in time order, longest sequence first, with `batch_sizes[t]` rows for step t."""

    __slots__ = ()

    def __new__(
        cls,
        data: Tensor,
        batch_sizes: Tensor | None = None,
        sorted_indices: Tensor | None = None,
        unsorted_indices: Tensor | None = None,
    ) -> Self:
        if batch_sizes is None:  # Code that rebuilds tuples passes all the fields as one.
            if not isinstance(data, list | tuple) or len(data) < 2:
                raise AssertionError("A PackedSequence needs both data and batch_sizes")
            return cls(*data)
        if not batch_sizes.is_cpu:
            raise ValueError("batch_sizes should always be on CPU.")
        if unsorted_indices is None:
            unsorted_indices = invert_permutation(sorted_indices)
        return super().__new__(cls, data, batch_sizes, sorted_indices, unsorted_indices)

    to, cpu, cuda, pin_memory = map(_on_data, ["to", "cpu", "cuda", "pin_memory"])
    double, float, half = map(_on_data, ["double", "float", "half"])
    long, int, short, char, byte = map(_on_data, ["long", "int", "short", "char", "byte"])

    @property
    def is_cuda(self) -> bool:
        """Whether the data is on a GPU."""
        return self.data.is_cuda

    def is_pinned(self) -> bool:
        """Whether the data is in pinned memory."""
        return self.data.is_pinned()


def invert_permutation(permutation: Tensor | None) -> Tensor | None:
    """The indices that undo `permutation`."""
    return None if permutation is None else permutation.argsort()


def _staircase(counts: Tensor) -> Tensor:
    """For decreasing `counts`, a boolean matrix whose row i starts with `counts[i]` trues."""
    return flow.arange(int(counts[0]), device="cpu") < counts.unsqueeze(1)


def pack_padded_sequence(
    input: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Drop the padding from (time, batch, ...). With `enforce_sorted`, the longest sequence must come first."""
    counts = lengths.long() if isinstance(lengths, Tensor) else flow.tensor(lengths, dtype=flow.int64, device="cpu")
    steps = input.transpose(0, 1) if batch_first else input
    if counts.ndim != 1 or not counts.is_cpu:
        raise RuntimeError(
            f"'lengths' argument should be a 1D CPU int64 tensor, but got {counts.ndim}D on {counts.device}"
        )
    if steps.numel() == 0:
        raise RuntimeError("Cannot pack empty tensors.")
    if len(counts) != steps.shape[1]:
        raise RuntimeError(
            f"Expected `len(lengths)` to be equal to batch_size, but got {len(counts)} (batch_size={steps.shape[1]})"
        )
    if counts.min() <= 0 or counts.max() > len(steps):
        raise RuntimeError(
            f"Length of all samples has to be greater than 0 and at most {len(steps)}, but got {counts.tolist()}"
        )

    order = None
    if not enforce_sorted:
        counts, order = counts.sort(descending=True, stable=True)
        order = order.to(input.device)
        steps = steps.index_select(1, order)
    elif (counts[1:] > counts[:-1]).any():
        raise RuntimeError("`lengths` array must be sorted in decreasing order when `enforce_sorted` is True.")
    is_live = _staircase(counts).T
    return PackedSequence(steps[: len(is_live)][is_live], is_live.sum(1), order)


def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """The padded batch in its first order, and the length of each sequence."""
    is_live = _staircase(sequence.batch_sizes)
    longest, batch = is_live.shape
    if total_length is not None and total_length < longest:
        raise ValueError(f"Expected total_length to be at least the longest length, {longest}, but got {total_length}")
    padded = sequence.data.new_full((total_length or longest, batch, *sequence.data.shape[1:]), padding_value)
    padded[is_live.nonzero(as_tuple=True)] = sequence.data
    lengths = is_live.sum(0)
    if batch_first:
        padded = padded.transpose(0, 1)
    if (order := sequence.unsorted_indices) is None:
        return padded, lengths
    return padded.index_select(0 if batch_first else 1, order), lengths[order.cpu()]


def pad_sequence(
    sequences: Tensor | Iterable[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Stack tensors of different lengths as (time, batch, ...), filling with `padding_value`."""
    if not isinstance(sequences, Iterable):
        raise RuntimeError(f"Expected iterable for input sequences, but got arg of type: {type(sequences)}")
    sequences = list(sequences)
    if not sequences:
        raise RuntimeError("received an empty list of sequences")
    if padding_side not in ("left", "right"):
        raise RuntimeError(f"Expected padding_side to be one of left or right, but got {padding_side}.")
    longest, first = max(map(len, sequences)), sequences[0]
    filler = first.new_full((longest, *first.shape[1:]), padding_value)
    order = 1 if padding_side == "right" else -1
    rows = [flow.cat([sequence.to(first), filler[len(sequence) :]][::order]) for sequence in sequences]
    return flow.stack(rows, 0 if batch_first else 1)


def unpad_sequence(padded_sequences: Tensor, lengths: Tensor, batch_first: bool = False) -> list[Tensor]:
    """The sequences of a padded batch, each cut to its length."""
    rows = padded_sequences.unbind(0 if batch_first else 1)
    return [row[: int(length)].clone() for row, length in zip(rows, lengths, strict=True)]


def pack_sequence(sequences: list[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Pack a list of tensors of different lengths."""
    return pack_padded_sequence(pad_sequence(sequences), list(map(len, sequences)), enforce_sorted=enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """The list of tensors that was packed."""
    return unpad_sequence(*pad_packed_sequence(packed_sequences))
