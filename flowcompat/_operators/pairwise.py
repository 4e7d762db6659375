"""Distances between all pairs of rows."""

from __future__ import annotations

import math

from flowcompat._core import dtypes
from flowcompat._core.dispatch import composite
from flowcompat._core.geometry import broadcast_shapes
from flowcompat._core.primitive import fused
from flowcompat._core.tensor import Tensor
from flowcompat._operators.joining import cat
from flowcompat._operators.vector_norms import vector_norm

_BLOCK = 1 << 22  # how many differences are held at a time
# By `compute_mode`: above how many rows Euclidean distances come from a matrix product, which is less exact.
_PRODUCT_ABOVE = {
    "use_mm_for_euclid_dist_if_necessary": 25,
    "use_mm_for_euclid_dist": -1,
    "donot_use_mm_for_euclid_dist": math.inf,
}


def _differences(x1: Tensor, x2: Tensor) -> Tensor:
    return x1.unsqueeze(-2) - x2.unsqueeze(-3)


def _block_gradients(grad: Tensor, x1: Tensor, x2: Tensor, p: float, result: Tensor) -> tuple[Tensor, Tensor]:
    differences, distances = _differences(x1, x2), result.unsqueeze(-1)
    if p == 2:
        slopes = differences / distances.masked_fill(distances == 0, math.inf)
    elif p == math.inf:
        slopes = differences.sign() * (differences.abs() == distances)
    else:
        flat = differences == 0
        shares = differences.abs().masked_fill(flat, 1) / distances.masked_fill(distances == 0, 1)
        slopes = differences.sign() * (shares ** (p - 1) if p else 0)
    slopes = slopes * grad.unsqueeze(-1)
    return slopes.sum(-2), -slopes.sum(-3)


# One node, so that the differences, which are far larger than the result, are not saved.
@fused("CdistBackward0", _block_gradients)
def _block(x1: Tensor, x2: Tensor, p: float) -> Tensor:
    differences = _differences(x1, x2)
    return vector_norm(differences, p, -1) if x1.shape[-1] else differences.sum(-1)


def _product_gradients(grad: Tensor, x1: Tensor, x2: Tensor, result: Tensor) -> tuple[Tensor, Tensor]:
    weights = grad / result.masked_fill(result == 0, math.inf)
    return x1 * weights.sum(-1, keepdim=True) - weights @ x2, x2 * weights.sum(-2).unsqueeze(-1) - weights.mT @ x1


@fused("EuclideanDistBackward0", _product_gradients)
def _by_product(x1: Tensor, x2: Tensor) -> Tensor:
    squares = (x1 * -2) @ x2.mT
    squares += x1.square().sum(-1, keepdim=True)
    squares += x2.square().sum(-1).unsqueeze(-2)
    return squares.clamp_(min=0).sqrt_()


def _check_rows(name: str, rows: Tensor, p: float) -> None:
    if rows.ndim < 2:
        raise RuntimeError(f"{name} only supports at least 2D tensors, got: {rows.ndim}D")
    if not rows.dtype.is_floating_point:
        raise RuntimeError(f"{name} only supports floating-point dtypes, got: {rows.dtype.label}")
    if not p >= 0:
        raise RuntimeError(f"{name} only supports non-negative p values, got: {p}")


@composite("torch")
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary") -> Tensor:
    """The `p`-norm distance from each row of `x1` to each row of `x2`."""
    if compute_mode not in _PRODUCT_ABOVE:
        raise ValueError(f"{compute_mode} is not a valid value for compute_mode")
    _check_rows("cdist", x1, p)
    _check_rows("cdist", x2, p)
    if x1.shape[-1] != x2.shape[-1]:
        raise RuntimeError(f"X1 and X2 must have the same number of columns. X1: {x1.shape[-1]} X2: {x2.shape[-1]}")
    if x1.dtype is not x2.dtype:
        raise RuntimeError(f"cdist: expected both inputs to have the same dtype, but got {x1.dtype} and {x2.dtype}")
    dtype = x1.dtype
    x1, x2 = x1.to(dtype.opmath), x2.to(dtype.opmath)
    if p == 2 and max(x1.shape[-2], x2.shape[-2]) > _PRODUCT_ABOVE[compute_mode]:
        return _by_product(x1, x2).to(dtype)
    per_row = math.prod((*broadcast_shapes(x1.shape[:-2], x2.shape[:-2]), *x2.shape[-2:]))
    return cat([_block(rows, x2, p) for rows in x1.split(max(_BLOCK // max(per_row, 1), 1), -2)], -2).to(dtype)


@composite("nn.functional", "torch")
def pdist(input: Tensor, p: float = 2) -> Tensor:
    """The `p`-norm distance from each row to each later row, as one vector."""
    if input.ndim != 2:
        raise RuntimeError(f"pdist only supports 2D tensors, got: {input.ndim}D")
    square = cdist(input, input, p, "donot_use_mm_for_euclid_dist")
    if input.is_meta:  # where a mask has no values
        return square.flatten()[: math.comb(len(input), 2)]
    return square[square.new_ones(square.shape, dtype=dtypes.bool_).triu(1)]
