"""Sums, products and counts over dimensions, and what every reduction needs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from flowcompat._core import dtypes, geometry
from flowcompat._core.backend import Array, Shape
from flowcompat._core.dispatch import composite
from flowcompat._core.elementwise import Function
from flowcompat._core.formula import formula
from flowcompat._core.primitive import Spec, fused, primitive
from flowcompat._core.tensor import Tensor
from flowcompat._operators.pointwise import BOTH, check_floating, to_floating


def reduced_dims(dim: Any, rank: int) -> Shape:
    """A `dim` argument as a sorted tuple. None and an empty list mean every dimension."""
    if type(dim) is int and -rank <= dim < rank:
        return (dim % rank,)
    dims = () if dim is None else geometry.wrap_dims(dim, rank)
    return tuple(sorted(dims) if dims and rank else range(rank))


@geometry.remembered
def reduced_shape(shape: Shape, dims: Shape, keepdim: bool) -> Shape:
    return tuple(1 if dim in dims else size for dim, size in enumerate(shape) if keepdim or dim not in dims)


def group_size(shape: Shape, dims: Shape) -> int:
    """How many elements go into each element of the result."""
    return math.prod([shape[dim] for dim in dims])


def kept(reduced: Tensor, shape: Shape, dims: Shape) -> Tensor:
    """A reduction's result or gradient as `keepdim=True` gives it, so that it broadcasts against the input."""
    if reduced._array.ndim in (0, len(shape)):
        return reduced
    return reduced.reshape(reduced_shape(shape, dims, True))


def finished(reduced: Tensor, dims: Shape, keepdim: bool) -> Tensor:
    """The result of a fused reduction, from its form with `keepdim=True`."""
    reduced = reduced.contiguous()
    return reduced if keepdim else reduced.view(reduced_shape(reduced._array.shape, dims, False)).detach()


def shifted(input: Tensor, dim: int, steps: int, fill: float) -> Tensor:
    """`input` moved along `dim` towards higher indices, with `fill` in the places that it leaves."""
    result, remaining = input.new_full(input.shape, fill), input.shape[dim] - abs(steps)
    result.narrow(dim, max(steps, 0), remaining).copy_(input.narrow(dim, max(-steps, 0), remaining))
    return result


def accumulated(dtype: dtypes.dtype) -> dtypes.dtype:
    """The dtype of a sum or product of elements of `dtype`."""
    return dtype if dtype.category >= dtypes.FLOATING else dtypes.int64


def _total_rule(input: Tensor, dims: Shape, keepdim: bool) -> Spec:
    return Spec(reduced_shape(input._array.shape, dims, keepdim), accumulated(input._kind.dtype))


_SHORT = 128  # terms that float32 adds up well enough in any order
ACCUMULATORS = {"b": "int64", "i": "int64", "u": "int64", "f": "float64", "c": "complex128"}


def sum_array(input: Array, dims: Shape, keepdim: bool) -> Array:
    """A sum whose error does not grow with its length. It may come back in a wider dtype."""
    kind = input.dtype.kind
    if kind in "fc":
        short = input.size <= _SHORT or group_size(input.shape, dims) <= _SHORT
        # numpy sums pairwise only along contiguous memory, and otherwise one element after another.
        if short or (dims[0] + len(dims) == input.ndim and input.flags.c_contiguous):
            return input.sum(dims, None, None, keepdim)
    return input.sum(dims, ACCUMULATORS[kind], None, keepdim)


def _sum(xp: Any, input: Array, dims: Shape, keepdim: bool) -> Array:
    if xp is np and input.size <= _SHORT and input.dtype.kind == "f":
        return xp.add.reduce(input, dims, None, None, keepdim)  # past the Python inside `ndarray.sum`
    return sum_array(input, dims, keepdim)


def _mean(xp: Any, input: Array, dims: Shape, keepdim: bool) -> Array:
    return _sum(xp, input, dims, keepdim) / group_size(input.shape, dims)


def _prod(xp: Any, input: Array, dims: Shape, keepdim: bool) -> Array:
    return input.prod(dims, None if input.dtype.kind in "fc" else "int64", None, keepdim)


def _sum_grad(grad: Tensor, input_shape: Shape, dims: Shape) -> Tensor:
    return kept(grad, input_shape, dims).expand(input_shape)


def _mean_grad(grad: Tensor, input_shape: Shape, dims: Shape) -> Tensor:
    return _sum_grad(grad / group_size(input_shape, dims), input_shape, dims)


def _prod_grad(grad: Tensor, input: Tensor, result: Tensor, dims: Shape) -> Tensor:
    shape = input._array.shape
    grad = kept(grad, shape, dims)
    if not dims or not input.numel():
        return grad.expand(shape)
    if not input.is_meta and input.all():
        return grad * (kept(result, shape, dims) / input).conj()
    # With zeros about, each element's factor is the product of those before it and of those after it.
    line, dim = (input, dims[0]) if len(dims) == 1 else (input.flatten(), 0)
    others = shifted(line, dim, 1, 1).cumprod(dim) * shifted(line, dim, -1, 1).flip(dim).cumprod(dim).flip(dim)
    return grad * others.reshape(shape).conj()


def _overloads(kernel: Function, node: str, grad: Function) -> list[Any]:
    """The records for a whole tensor and for chosen dimensions, which torch's graph tells apart."""
    return [
        primitive(_total_rule, f"{node}Backward{n}", {"input": grad}, widen=True, frequent=True)(kernel)
        for n in range(2)
    ]


_SUMS = _overloads(_sum, "Sum", _sum_grad)
_MEANS = _overloads(_mean, "Mean", _mean_grad)
_PRODUCTS = _overloads(_prod, "Prod", _prod_grad)


def _reduce(overloads: list[Any], input: Tensor, dim: Any, keepdim: bool, dtype: dtypes.dtype | None) -> Tensor:
    op, dims = overloads[dim is not None], reduced_dims(dim, input._array.ndim)
    return op(input, dims, bool(keepdim)) if dtype is None else op(input.to(dtype), dims, bool(keepdim)).to(dtype)


@composite(*BOTH, name="sum")
def sum_(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """The sum over `dim`. Integers and bools are summed as int64."""
    return _reduce(_SUMS, input, dim, keepdim, dtype)


@composite(*BOTH)
def mean(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """The arithmetic mean over `dim`."""
    check_floating("mean", input._kind.dtype if dtype is None else dtypes.as_dtype(dtype))
    return _reduce(_MEANS, input, dim, keepdim, dtype)


@composite(*BOTH)
def prod(input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """The product over `dim`. Integers and bools are multiplied as int64."""
    if dim is not None:
        dim = geometry.wrap_dim(dim, input.ndim)
    return _reduce(_PRODUCTS, input, dim, keepdim, dtype)


@geometry.remembered
def _broadcast_dims(shape: Shape, size: Shape) -> Shape:
    extra = len(shape) - len(size)
    if extra < 0 or any(small not in (1, large) for small, large in zip(size, shape[extra:])):
        raise RuntimeError(f"size {list(size)} is not expandable to size {list(shape)}.")
    return tuple(dim for dim in range(len(shape)) if dim < extra or shape[dim] != size[dim - extra])


@composite("Tensor")
def sum_to_size(input: Tensor, *sizes: Any, size: Any = None) -> Tensor:
    """Undo broadcasting from a size, by summing."""
    size, shape = geometry.integers(sizes if size is None else (size,)), input._array.shape
    dims = _broadcast_dims(shape, size)
    if size and not dims:
        return input
    total = _SUMS[1](input, dims, len(size) == len(shape))
    return total if total._array.shape == size else total.view(size)


@composite(*BOTH)
def nansum(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """`sum`, with NaN counted as zero."""
    return input.masked_fill(input.isnan(), 0).sum(dim, keepdim, dtype=dtype)


@composite(*BOTH)
def nanmean(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """The mean of the elements that are not NaN."""
    check_floating("nanmean", input.dtype)
    dtype = dtypes.as_dtype(dtype or input.dtype)
    check_floating("nanmean", dtype)
    return (nansum(input, dim, keepdim, dtype=dtype.opmath) / (input == input).sum(dim, keepdim)).to(dtype)


@composite(*BOTH)
def count_nonzero(input: Tensor, dim: Any = None) -> Tensor:
    """How many elements along `dim` are not zero."""
    return input.bool().sum(dim)


@composite(*BOTH)
def trace(input: Tensor) -> Tensor:
    """The sum of a matrix's diagonal."""
    if input.ndim != 2:
        raise RuntimeError(f"trace: expected a matrix, but got tensor with dim {input.ndim}")
    return input.diagonal().sum()


def _truth_rule(input: Tensor, dims: Shape, keepdim: bool) -> Spec:
    dtype = dtypes.uint8 if input._kind.dtype is dtypes.uint8 else dtypes.bool_
    return Spec(reduced_shape(input._array.shape, dims, keepdim), dtype)


@primitive(_truth_rule, widen=True)
def _any(xp: Any, input: Array, dims: Shape, keepdim: bool) -> Array:
    return input.any(dims, keepdims=keepdim)


@primitive(_truth_rule, widen=True)
def _all(xp: Any, input: Array, dims: Shape, keepdim: bool) -> Array:
    return input.all(dims, keepdims=keepdim)


def _truth_dims(dim: Any, rank: int) -> Shape:
    return () if isinstance(dim, (tuple, list)) and not dim else reduced_dims(dim, rank)


@composite(*BOTH, name="any")
def any_(input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """Whether some element along `dim` is not zero."""
    return _any(input, _truth_dims(dim, input._array.ndim), keepdim)


@composite(*BOTH, name="all")
def all_(input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """Whether no element along `dim` is zero."""
    return _all(input, _truth_dims(dim, input._array.ndim), keepdim)


@formula
def _logsumexp_values(input: Tensor, *, dims: Shape) -> Tensor:
    peak = input.amax(dims, keepdim=True)
    peak = peak.masked_fill(peak.abs() == math.inf, 0.0)
    return (input - peak).exp().sum(dims, keepdim=True).log() + peak


def _logsumexp_grad(grad: Tensor, input: Tensor, result: Tensor, dims: Shape) -> Tensor:
    return kept(grad, input.shape, dims) * (input - kept(result, input.shape, dims)).exp().conj()


@fused("LogsumexpBackward0", {"input": _logsumexp_grad})
def _logsumexp(input: Tensor, dims: Shape, keepdim: bool) -> Tensor:
    if not input.numel():
        return input.sum(dims, keepdim).log()
    if input.is_complex():
        peak = input.real.amax(dims, keepdim=True).nan_to_num(math.nan, 0, 0)
        total = (input - peak).exp().sum(dims, keepdim=True).log() + peak
    else:
        total = _logsumexp_values(input, dims=dims)
    return finished(total, dims, keepdim)


@composite(*BOTH, "special")
def logsumexp(input: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(input)))` over `dim`, without overflow."""
    return _logsumexp(to_floating(input), reduced_dims(dim, input.ndim), keepdim)
