"""Variance, standard deviation, covariance and correlation."""

from __future__ import annotations

import math
import warnings
from typing import Any

from flowcompat._core import dtypes
from flowcompat._core.backend import Shape
from flowcompat._core.dispatch import composite
from flowcompat._core.elementwise import Function
from flowcompat._core.formula import formula
from flowcompat._core.primitive import fused
from flowcompat._core.tensor import Tensor
from flowcompat._operators.pointwise import BOTH, check_floating
from flowcompat._operators.reductions import finished, group_size, kept, reduced_dims


@formula
def _spread(input: Tensor, freedom: float, root: bool, *, dims: Shape) -> Tensor:
    rough = input - input.mean(dims, keepdim=True)
    deviation = rough - rough.mean(dims, keepdim=True)  # takes out the mean's rounding, so that constants give 0
    variance = (deviation * deviation).sum(dims, keepdim=True) / freedom
    return variance.sqrt() if root else variance


def _variance_grad(grad: Tensor, input: Tensor, dims: Shape, freedom: float) -> Tensor:
    scale = 2 / freedom if freedom else math.inf
    return kept(grad, input.shape, dims) * scale * (input - input.mean(dims, keepdim=True))


def _deviation_grad(grad: Tensor, input: Tensor, result: Tensor, dims: Shape, freedom: float) -> Tensor:
    return _variance_grad((grad / (2 * result)).masked_fill(result == 0, 0), input, dims, freedom)


@fused("VarBackward0", {"input": _variance_grad})
def _variance(input: Tensor, dims: Shape, keepdim: bool, freedom: float) -> Tensor:
    if input.is_complex():
        return _variance(input.real, dims, keepdim, freedom) + _variance(input.imag, dims, keepdim, freedom)
    return finished(_spread(input, freedom, False, dims=dims), dims, keepdim)


@fused("StdBackward0", {"input": _deviation_grad})
def _deviation(input: Tensor, dims: Shape, keepdim: bool, freedom: float) -> Tensor:
    if input.is_complex():
        return _variance(input, dims, keepdim, freedom).sqrt()
    return finished(_spread(input, freedom, True, dims=dims), dims, keepdim)


def _freedom(name: str, count: float, correction: float) -> float:
    if count <= correction:
        warnings.warn(
            f"{name}(): degrees of freedom is <= 0: {count} elements, corrected by {correction}", stacklevel=4
        )
    return float(max(count - correction, 0))


def _define(name: str, op: Function, with_mean: bool, doc: str) -> None:
    def function(
        input: Tensor,
        dim: Any = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Any:
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        if correction is not None and unbiased is not None:
            raise TypeError(f"{name}() received an invalid combination of arguments: both unbiased and correction")
        if correction is None:
            correction = 1 if unbiased is None else int(unbiased)
        check_floating(name, input._kind.dtype)
        dims = reduced_dims(dim, input._array.ndim)
        spread = op(input, dims, keepdim, _freedom(name, group_size(input._array.shape, dims), correction))
        return (spread, input.mean(dims, keepdim)) if with_mean else spread

    function.__doc__ = f"{doc} over `dim`, dividing by the count less `correction` (1 by default)."
    composite(*(["torch"] if with_mean else BOTH), name=name)(function)


_define("var", _variance, False, "The variance")
_define("std", _deviation, False, "The standard deviation")
_define("var_mean", _variance, True, "The variance and the mean")
_define("std_mean", _deviation, True, "The standard deviation and the mean")


def _check_weights(name: str, weights: Tensor | None, category: int, count: int) -> None:
    if weights is None:
        return
    if weights.ndim > 1 or weights.numel() != count or weights.dtype.category != category:
        wanted = "floating-point numbers" if category == dtypes.FLOATING else "integers"
        given = f"{weights.dtype} of shape {list(weights.shape)}"
        raise RuntimeError(f"cov(): expected {name} to be {count} {wanted}, one per observation, but got {given}")
    if (weights < 0).any():
        raise RuntimeError(f"cov(): {name} cannot be negative")


@composite(*BOTH)
def cov(
    input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    """The covariance matrix of variables that are the rows of `input`."""
    if input.ndim > 2 or input.dtype is dtypes.bool_:
        given = f"{input.dtype} with {input.ndim}"
        raise RuntimeError(f"cov(): expected numbers with two or fewer dimensions, but got {given}")
    rows = input if input.ndim == 2 else input.reshape(1, -1)
    count = rows.shape[1]
    _check_weights("fweights", fweights, dtypes.INTEGRAL, count)
    _check_weights("aweights", aweights, dtypes.FLOATING, count)
    weights = fweights if aweights is None else aweights if fweights is None else fweights * aweights
    if weights is None:
        centred = rows - rows.sum(1, keepdim=True) / count
        return (centred @ centred.t().conj() / _freedom("cov", count, correction)).squeeze()
    total = weights.sum()
    if total == 0:
        raise RuntimeError("cov(): weights sum to zero, can't be normalized")
    freedom = total - (correction if aweights is None else correction * (weights * aweights).sum() / total)
    if freedom <= 0:
        freedom = _freedom("cov", freedom.item(), 0)
    centred = rows - (rows * weights).sum(1, keepdim=True) / total
    return (centred @ (centred * weights).t().conj() / freedom).squeeze()


@composite(*BOTH)
def corrcoef(input: Tensor) -> Tensor:
    """The correlation matrix of variables that are the rows of `input`."""
    covariance = cov(input)
    if not covariance.ndim:
        return covariance / covariance
    deviation = covariance.diagonal().real.sqrt()
    correlation = covariance / deviation.unsqueeze(1) / deviation
    # Rounding may leave the range.
    if correlation.is_complex():
        return correlation.real.clamp(-1, 1) + 1j * correlation.imag.clamp(-1, 1)
    return correlation.clamp(-1, 1)
