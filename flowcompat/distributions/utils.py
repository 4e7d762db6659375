"""Helpers for writing distributions."""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

import flowcompat as flow
from flowcompat._core.tensor import Tensor

euler_constant = np.euler_gamma


def broadcast_all(*values: Any) -> tuple[Tensor, ...]:
    """Tensors of one shape; numbers take the dtype and device of the first tensor among the values."""
    if not all(isinstance(value, Tensor | numbers.Number) for value in values):
        raise ValueError("Input arguments must all be instances of Number or torch.Tensor.")
    model = next((value for value in values if isinstance(value, Tensor)), None)
    model = flow.empty(()) if model is None else model
    return flow.broadcast_tensors(
        *[value if isinstance(value, Tensor) else model.new_tensor(value) for value in values]
    )


def _standard_normal(shape: Any, dtype: Any, device: Any) -> Tensor:
    return flow.randn(shape, dtype=dtype, device=device)


def _sum_rightmost(value: Any, dim: int) -> Any:
    return value.flatten(-dim).sum(-1) if dim else value


def clamp_probs(probs: Tensor) -> Tensor:
    """Keep probabilities one rounding step away from 0 and 1."""
    eps = flow.finfo(probs.dtype).eps
    return probs.clamp(eps, 1 - eps)


def logits_to_probs(logits: Tensor, is_binary: bool = False) -> Tensor:
    """Probabilities from log-odds if `is_binary`, and otherwise from log-weights along the last dimension."""
    return logits.sigmoid() if is_binary else logits.softmax(-1)


def probs_to_logits(probs: Tensor, is_binary: bool = False) -> Tensor:
    """The inverse of `logits_to_probs`, kept finite."""
    probs = clamp_probs(probs)
    return probs.log() - (-probs).log1p() if is_binary else probs.log()


class lazy_property:
    """An attribute that is computed on first use, with gradients even if that is under `no_grad`."""

    def __init__(self, wrapped: Callable[[Any], Any]) -> None:
        self.wrapped = wrapped
        functools.update_wrapper(self, wrapped)  # type: ignore[arg-type]

    def __get__(self, instance: Any, obj_type: Any = None) -> Any:
        if instance is None:
            return self
        with flow.enable_grad():
            return vars(instance).setdefault(self.wrapped.__name__, self.wrapped(instance))


def same_as(path: str) -> Any:
    """A read-only attribute that is another one, such as "base_dist.loc"."""
    return property(operator.attrgetter(path))


def _lower_mask(size: int, diag: int, like: Tensor) -> Tensor:
    return like.new_ones((size, size), dtype=flow.bool).tril(diag)


def tril_matrix_to_vec(mat: Tensor, diag: int = 0) -> Tensor:
    """The entries on and below diagonal `diag`, row by row."""
    size = mat.shape[-1]
    if not -size <= diag < size:
        raise ValueError(f"diag ({diag}) provided is outside [{-size}, {size - 1}].")
    return mat[..., _lower_mask(size, diag, mat)]


def triangle_size(entries: int, diag: int) -> int:
    """The size of the square matrix that has this many entries on and below diagonal `diag`."""
    size = (math.isqrt(8 * (entries + diag * (abs(diag) + 1) * (diag > 0)) + 1) - 1) // 2 - diag
    if size < 0 or np.tri(size, k=diag, dtype=bool).sum() != entries:
        raise ValueError(f"The size of last dimension is {entries}, which is not that of a lower triangle.")
    return size


def vec_to_tril_matrix(vec: Tensor, diag: int = 0) -> Tensor:
    """The inverse of `tril_matrix_to_vec`, with zeros above."""
    size = triangle_size(vec.shape[-1], diag)
    matrix = vec.new_zeros((*vec.shape[:-1], size, size))
    matrix[..., _lower_mask(size, diag, vec)] = vec
    return matrix
