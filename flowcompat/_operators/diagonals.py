"""Matrices made from, or cut along, a diagonal."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from flowcompat._core import dtypes
from flowcompat._core.backend import Array
from flowcompat._core.device import contiguous_format
from flowcompat._core.dispatch import composite
from flowcompat._core.geometry import wrap_dim
from flowcompat._core.primitive import Spec, primitive
from flowcompat._core.tensor import Tensor
from flowcompat._operators.addressing import counting
from flowcompat._operators.creation import computed, options_of


def _triangle_rule(input: Tensor, diagonal: int) -> Spec:
    if input.ndim < 2:
        raise RuntimeError(f"tril and triu: input tensor must have at least 2 dimensions, but has {input.ndim}")
    return Spec(input.shape, input.dtype)


def _lower(xp: Any, input: Array, diagonal: int) -> Array:
    rows, columns = input.shape[-2:]
    return xp.tri(rows, columns, max(-rows, min(diagonal, columns)), dtype=bool)


@primitive(_triangle_rule, "TrilBackward0", {"input": lambda grad, diagonal: grad.tril(diagonal)})
def _tril(xp: Any, input: Array, diagonal: int) -> Array:
    return xp.where(_lower(xp, input, diagonal), input, xp.zeros((), input.dtype))


@primitive(_triangle_rule, "TriuBackward0", {"input": lambda grad, diagonal: grad.triu(diagonal)})
def _triu(xp: Any, input: Array, diagonal: int) -> Array:
    return xp.where(_lower(xp, input, diagonal - 1), xp.zeros((), input.dtype), input)


@composite("torch", "Tensor", inplace=True)
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """Each matrix with zeros above a diagonal."""
    return _tril(input, operator.index(diagonal))


@composite("torch", "Tensor", inplace=True)
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Each matrix with zeros below a diagonal."""
    return _triu(input, operator.index(diagonal))


def _row_spans(row: int, col: int, offset: int, lower: bool, options: dict[str, Any]) -> Tensor:
    """The positions in a triangle, worked out from where it starts and ends in each row."""
    if min(row, col) < 0:
        raise RuntimeError(f"row and col must be non-negative, got {row} and {col}")
    edges = np.clip(np.arange(row) + offset + lower, 0, col)
    lengths, ends = (edges, edges) if lower else (col - edges, np.full(row, col))
    count = int(lengths.sum())

    def positions() -> Array:
        rows = np.repeat(np.arange(row), lengths)
        return np.stack([rows, np.arange(count) + (ends - np.cumsum(lengths))[rows]])

    return computed((2, count), options_of(dtypes.int64, **options), positions)


@composite("torch")
def tril_indices(row: int, col: int, offset: int = 0, **options: Any) -> Tensor:
    """The rows and the columns of the elements that `tril` keeps."""
    return _row_spans(row, col, offset, True, options)


@composite("torch")
def triu_indices(row: int, col: int, offset: int = 0, **options: Any) -> Tensor:
    """The rows and the columns of the elements that `triu` keeps."""
    return _row_spans(row, col, offset, False, options)


@composite("torch", "Tensor")
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Matrices in two new dimensions, with the last dimension of `input` on a diagonal."""
    side, sizes = input.size(-1) + abs(offset), list(input.shape[:-1])
    for dim in sorted(wrap_dim(each, input.ndim + 1) for each in (dim1, dim2)):
        sizes.insert(dim, side)
    result = input.new_zeros(sizes)
    result.diagonal(offset, dim1, dim2).copy_(input)
    return result


@composite("torch", "Tensor")
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """The matrix with a vector on a diagonal, or a copy of a matrix's diagonal."""
    if input.ndim not in (1, 2):
        raise RuntimeError(f"diag(): Supports 1D or 2D tensors. Got {input.ndim}D")
    if input.ndim == 1:
        return diag_embed(input, diagonal)
    return input.diagonal(diagonal).clone(memory_format=contiguous_format)


@composite("torch", "Tensor")
def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    """The matrix with all the elements of `input` on a diagonal."""
    return diag_embed(input.reshape(-1), offset)


@composite("Tensor")
def fill_diagonal_(input: Tensor, fill_value: Any, wrap: bool = False) -> Tensor:
    """Set the main diagonal. With `wrap`, it starts again after a gap of one row in a tall matrix."""
    if input.ndim < 2:
        raise RuntimeError("dimensions must larger than 1")
    if input.ndim > 2 and len(set(input.shape)) > 1:
        raise RuntimeError("all dimensions of input must be of equal length")
    if wrap and input.ndim == 2:
        rows = counting(len(input), input._kind.backend)
        on_diagonal = (rows % (input.size(1) + 1)).unsqueeze(1) == counting(input.size(1), input._kind.backend)
        return input.masked_fill_(on_diagonal, fill_value)
    line = input
    while line.ndim > 1:
        line = line.diagonal()
    line.fill_(fill_value)
    return input
