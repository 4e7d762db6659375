"""Lengths of vectors, and distances and angles between them."""

from __future__ import annotations

from typing import Any

from flowcompat._core.dispatch import composite
from flowcompat._core.elementwise import result_type
from flowcompat._core.geometry import broadcast_shapes, wrap_dim
from flowcompat._core.mutation import write_out
from flowcompat._core.tensor import Tensor


@composite("nn.functional")
def normalize(input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: Tensor | None = None) -> Tensor:
    """Divide by the `p`-norm along `dim`, or by `eps` where that is larger."""
    result = input / input.norm(p, dim, keepdim=True).clamp_min(eps)
    return result if out is None else write_out("normalize", out, result)


def _direction(vectors: Tensor, dim: int, eps: float) -> Tensor:
    length = vectors.norm(2, dim, keepdim=True)
    # The lower bound changes the value, but the gradient still passes through the length.
    return vectors / (length.detach().clamp_min(eps) + (length - length.detach()).nan_to_num())


@composite("nn.functional", "torch")
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `dim`. No length counts as less than `eps`."""
    dtype = result_type(x1, x2)
    if not dtype.is_floating_point:
        raise RuntimeError(f"expected common dtype to be floating point, yet common dtype is {dtype.label}")
    if eps < 0:
        raise RuntimeError(f"eps must be non-negative, got: {eps}")
    shape = broadcast_shapes(x1.shape, x2.shape)
    dim = wrap_dim(dim, len(shape)) - max(len(shape), 1)
    # Only `dim` is broadcast first, so comparing all pairs of two sets normalises each vector once.
    along = tuple(size if axis - len(shape) == dim else 1 for axis, size in enumerate(shape))
    first, second = (x.to(dtype).expand(broadcast_shapes(x.shape, along)) for x in (x1, x2))
    return (_direction(first, dim, eps) * _direction(second, dim, eps)).sum(dim)


@composite("nn.functional", "torch")
def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """The `p`-norm of `x1 - x2 + eps` along the last dimension."""
    return (x1 - x2 + float(eps)).norm(p, -1, keepdim)
