"""Norms of vectors, and the ops built on them."""

from __future__ import annotations

import math
from typing import Any

from flowcompat._core import dtypes
from flowcompat._core.backend import Shape
from flowcompat._core.dispatch import composite
from flowcompat._core.formula import formula
from flowcompat._core.geometry import wrap_dim
from flowcompat._core.mutation import write_out
from flowcompat._core.primitive import fused
from flowcompat._core.tensor import Tensor
from flowcompat._operators.pointwise import BOTH, check_floating
from flowcompat._operators.reductions import finished, group_size, kept, reduced_dims


@formula
def _euclidean(input: Tensor, *, dims: Shape) -> Tensor:
    return (input * input).sum(dims, keepdim=True).sqrt()


def _norm_grad(grad: Tensor, input: Tensor, result: Tensor, order: float, dims: Shape) -> Tensor:
    if order == 0:
        return input.new_zeros(input.shape)
    grad, length = kept(grad, input.shape, dims), kept(result, input.shape, dims)
    if order == 2:
        return grad * (input / length).masked_fill(length == 0, 0)
    if order == 1:
        return grad * input.sgn()
    if math.isinf(order):
        tied = (input.abs() == length) | input.isnan()
        return grad / tied.sum(dims, keepdim=True) * (input.sgn() * tied)
    ratio = (input.abs() / length).masked_fill(input == 0, 1)
    return grad * input.sgn() * ratio ** (order - 1)


@fused("LinalgVectorNormBackward0", {"input": _norm_grad})
def _vector_norm(input: Tensor, order: float, dims: Shape, keepdim: bool) -> Tensor:
    if order == 2:
        return finished(_euclidean(input.abs() if input.is_complex() else input, dims=dims), dims, keepdim)
    sizes = input.abs()
    if order == 1 or not group_size(input.shape, dims):
        return sizes.sum(dims, keepdim)
    if order == 0:
        return (sizes != 0).sum(dims, keepdim).to(sizes.dtype)
    if math.isinf(order):
        return sizes.amax(dims, keepdim) if order > 0 else sizes.amin(dims, keepdim)
    return sizes.to(sizes.dtype.opmath).pow(order).sum(dims, keepdim).pow(1 / order).to(sizes.dtype)


@composite("linalg")
def vector_norm(
    input: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None
) -> Tensor:
    """The norm of order `ord` of the elements along `dim`, taken as one vector."""
    check_floating("linalg.vector_norm", input._kind.dtype)
    if isinstance(ord, str):
        raise TypeError(f"linalg.vector_norm(): argument 'ord' must be a number, not {ord!r}")
    if dtype is not None:
        dtype = dtypes.as_dtype(dtype)
        if dtype.is_complex != input.is_complex() or dtypes.promote_types(input.dtype, dtype) is not dtype:
            raise RuntimeError(f"linalg.vector_norm: {input.dtype} does not convert to {dtype} without narrowing")
        input = input.to(dtype)
    order, dims = float(ord), reduced_dims(dim, input._array.ndim)
    if (order < 0 or order == math.inf) and not group_size(input._array.shape, dims):
        raise RuntimeError(f"linalg.vector_norm cannot compute the {ord} norm of no elements: it has no identity")
    return _vector_norm(input, order, dims, keepdim)


@composite("torch")
def nuclear_norm(input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """The sum of the singular values of the matrices in the two dimensions `dim`."""
    dims = reduced_dims(dim, input.ndim)
    if len(dims) != 2:
        raise RuntimeError(f"nuclear norm: expected 2 dimensions to reduce, but got {len(dims)}")
    total = input.movedim(dims, (-2, -1)).svd()[1].sum(-1)
    return total.unsqueeze(dims[0]).unsqueeze(dims[1]) if keepdim else total


@composite("torch")
def frobenius_norm(input: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    """The Euclidean norm over `dim`."""
    return vector_norm(input, 2, dim, keepdim)


@composite("Tensor", name="norm")
def _norm(input: Tensor, p: Any = "fro", dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    """A vector norm over `dim`, or with "nuc" the nuclear norm."""
    if p == "nuc":
        return nuclear_norm(input if dtype is None else input.to(dtype), dim, keepdim)
    if isinstance(p, str) and p != "fro":
        raise RuntimeError(f"norm(): only 'fro' and 'nuc' name a norm, but got {p!r}")
    return vector_norm(input, 2 if p is None or isinstance(p, str) else p, dim, keepdim, dtype=dtype)


@composite("torch")
def norm(
    input: Tensor, p: Any = "fro", dim: Any = None, keepdim: bool = False, out: Any = None, dtype: Any = None
) -> Tensor:
    """A vector norm over `dim`, or with "nuc" the nuclear norm."""
    result = _norm(input, p, dim, keepdim, dtype)
    return result if out is None else write_out("norm", out, result)


@composite(*BOTH)
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """The `p`-norm of the difference."""
    return vector_norm(input - other, p)


@composite(*BOTH, inplace=True)
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """Scale down each slice along `dim` whose `p`-norm is above `maxnorm`."""
    if input.ndim < 2:
        raise RuntimeError(f"renorm: input needs at least 2 dimensions, got {input.ndim} dimensions")
    if p <= 0 or maxnorm < 0:
        raise RuntimeError(f"renorm: expected p > 0 and maxnorm >= 0, but got {p} and {maxnorm}")
    dim = wrap_dim(dim, input.ndim)
    length = vector_norm(input, p, [d for d in range(input.ndim) if d != dim], True, dtype=input.dtype.opmath)
    factor = (maxnorm / (length + 1e-7)).where(length > maxnorm, 1)
    return (input * factor).to(input.dtype).contiguous()
