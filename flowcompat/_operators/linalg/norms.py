"""Norms and condition numbers of matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from flowcompat._core import dtypes
from flowcompat._core.dispatch import composite
from flowcompat._core.geometry import wrap_dim
from flowcompat._core.tensor import Tensor
from flowcompat._operators.linalg.lu import inv_ex
from flowcompat._operators.linalg.spectral import svdvals
from flowcompat._operators.linalg.support import check_inexact, check_matrices, check_shape
from flowcompat._operators.vector_norms import vector_norm

_ORDERS = ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)


def _check_order(name: str, ord: Any) -> None:
    if ord not in _ORDERS:
        raise RuntimeError(f"{name}: Order {ord} not supported.")


@composite("linalg")
def matrix_norm(
    A: Tensor,
    ord: Any = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    """The Frobenius or nuclear norm, or that induced by the vector norm `ord`, of the matrices that lie in `dim`."""
    check_shape("linalg.matrix_norm", A)
    check_inexact("linalg.matrix_norm", A)
    _check_order("linalg.matrix_norm", ord)
    dims = tuple(wrap_dim(each, A.ndim) for each in dim)
    if len(dims) != 2 or dims[0] == dims[1]:
        raise RuntimeError(f"linalg.matrix_norm: dim must be two different dimensions. Got {dim}")
    if ord == "fro":
        return vector_norm(A, 2, dims, keepdim, dtype=dtype)
    matrices = A.movedim(dims, (-2, -1))
    if ord in ("nuc", 2, -2):
        sizes = svdvals(matrices if dtype is None else matrices.to(dtype))
    else:
        sizes = vector_norm(matrices, 1, -2 if abs(ord) == 1 else -1, dtype=dtype)
    if ord == "nuc" or (ord > 0 and not sizes.shape[-1]):
        result = sizes.sum(-1)
    else:
        result = sizes.amax(-1) if ord > 0 else sizes.amin(-1)
    return result.unsqueeze(min(dims)).unsqueeze(max(dims)) if keepdim else result


@composite("linalg")
def norm(
    input: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None
) -> Tensor:
    """`matrix_norm` over two dimensions and `vector_norm` over one. With no `ord`, the 2-norm of the elements."""
    dims = dim if dim is None or isinstance(dim, (tuple, list)) else (dim,)
    count = input.ndim if dims is None else len(dims)
    if count not in (1, 2) and not (ord is None and dims is None):
        raise RuntimeError(f"linalg.norm: with `ord` or `dim` the norm is over 1 or 2 dimensions, but got {count}")
    if ord is not None and (count == 2 or isinstance(ord, str)):
        return matrix_norm(input, ord, dims or (0, 1), keepdim, dtype=dtype)
    return vector_norm(input, 2 if ord is None else ord, dims, keepdim, dtype=dtype)


@composite("torch")
def nuclear_norm(input: Tensor, dim: Sequence[int] = (-2, -1), keepdim: bool = False) -> Tensor:
    """The sum of the singular values."""
    return matrix_norm(input, "nuc", dim, keepdim)


@composite("torch")
def frobenius_norm(input: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    """The 2-norm of the elements along one or two dimensions."""
    return norm(input, None, dim, keepdim)


@composite("linalg")
def cond(A: Tensor, p: Any = None) -> Tensor:
    """The norm `p` of each matrix times that of its inverse."""
    p = 2 if p is None else p
    _check_order("linalg.cond", p)
    check_matrices("linalg.cond", A, square=p not in (2, -2))
    if not A.numel():
        return A.new_zeros(A.shape[:-2], dtype=A.dtype.to_real())
    if p in (2, -2):
        S = svdvals(A)
        return S[..., 0] / S[..., -1] if p == 2 else S[..., -1] / S[..., 0]
    inverse, info = inv_ex(A)
    singular = info != 0
    product = matrix_norm(A, p) * matrix_norm(inverse.masked_fill(singular[..., None, None], 0), p)
    return product.masked_fill(singular, math.inf)
