"""Functions of a whole matrix: powers, roots, the exponential and the pseudoinverse, with rank and least squares."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowcompat._core import dtypes
from flowcompat._core.backend import Array, scipy_for
from flowcompat._core.dispatch import composite, return_type
from flowcompat._core.primitive import Spec, fused, primitive
from flowcompat._core.tensor import Tensor
from flowcompat._operators.joining import cat
from flowcompat._operators.linalg.lu import inv, is_vector_for, solve
from flowcompat._operators.linalg.spectral import eigh, eigvalsh, svd, svdvals
from flowcompat._operators.linalg.support import check_inexact, check_matrices, check_shape, identity, to_host

_Polar = return_type("linalg_polar", "U", "H")
_Lstsq = return_type("linalg_lstsq", "solution", "residuals", "rank", "singular_values")


@composite("linalg", "torch", "Tensor")
def matrix_power(input: Tensor, n: int) -> Tensor:
    """Each matrix multiplied by itself `n` times; its inverse, for a negative `n`."""
    check_shape("linalg.matrix_power", input, square=True)
    n = operator.index(n)
    if n < 0:
        return matrix_power(inv(input), -n)
    if n == 0:
        return input.contiguous().clone().copy_(identity(input, input.shape[-1]))
    result, square = None, input
    for place in range(n.bit_length()):
        square = square @ square if place else square
        if n >> place & 1:
            result = square if result is None else result @ square
    assert result is not None
    return result.contiguous().clone() if result is input else result


def _exp_gradient(grad: Tensor, A: Tensor) -> Tensor:
    """The exponential of `[[X, E], [0, X]]` has the derivative at `X` along `E` in its corner."""
    size = A.shape[-1]
    block = cat([cat([A.mH, grad], -1), cat([A.new_zeros(A.shape), A.mH], -1)], -2)
    return _matrix_exp(block)[..., :size, size:]


@primitive(lambda A: Spec(A.shape, A.dtype), "LinalgMatrixExpBackward0", {"A": _exp_gradient})
def _matrix_exp(xp: Any, A: Array) -> Array:
    wide = to_host(A).astype(np.complex128 if A.dtype.kind == "c" else np.float64)
    finite = np.isfinite(wide).all((-2, -1), keepdims=True)
    return np.where(finite, scipy_for(np, "linalg").expm(np.where(finite, wide, 0)), np.nan) if A.size else wide


@composite("linalg", "torch", "Tensor")
def matrix_exp(input: Tensor) -> Tensor:
    """The exponential of each square matrix."""
    check_shape("linalg.matrix_exp", input, square=True)
    check_inexact("linalg.matrix_exp", input)
    return _matrix_exp(input)


def _sylvester_gradients(grad: Tensor, H: Tensor, result: Tensor) -> Any:
    of_B = _sylvester(H, grad)
    return -(of_B @ result.mH + result.mH @ of_B), of_B


@fused("SylvesterBackward0", _sylvester_gradients)
def _sylvester(H: Tensor, B: Tensor) -> Tensor:
    """The `X` for which `H X + X H = B`. Its own gradient avoids those of eigenvectors, which ties make infinite."""
    values, V = eigh(H)
    return V @ (V.mH @ B @ V / (values.unsqueeze(-1) + values.unsqueeze(-2))) @ V.mH


def _hermitian_part(A: Tensor) -> Tensor:
    return (A + A.mH) / 2


@fused("LinalgMatrixSqrthBackward0", {"A": lambda grad, result: _sylvester(result, _hermitian_part(grad))})
def _square_root(A: Tensor) -> Tensor:
    values, V = eigh(A)
    if not A.is_meta and (values < -_default_rtol(A) * _largest(values.abs())).any():
        raise RuntimeError("linalg.matrix_sqrth: the input is not positive-definite: it has a negative eigenvalue")
    return _hermitian_part((V * values.clamp(min=0).sqrt().unsqueeze(-2)) @ V.mH)


@composite("linalg")
def matrix_sqrth(A: Tensor) -> Tensor:
    """The positive-definite square root of each positive-definite matrix."""
    check_matrices("linalg.matrix_sqrth", A, square=True)
    return _square_root(A)


def _polar_gradient(grad: Sequence[Tensor], A: Tensor, result: Sequence[Tensor]) -> Tensor:
    """From `U = A H⁻¹` and `H H = Aᴴ A`."""
    U, H = result
    direct = solve(H, grad[0], left=False)
    return direct + 2 * A @ _sylvester(H, _hermitian_part(grad[1] - U.mH @ direct))


@fused("LinalgPolarBackward0", {"A": _polar_gradient})
def _polar(A: Tensor) -> tuple[Tensor, Tensor]:
    U, S, Vh = svd(A, full_matrices=False)
    return U @ Vh, _hermitian_part(Vh.mH @ (S.unsqueeze(-1) * Vh))


@composite("linalg")
def polar(A: Tensor) -> Any:
    """Orthonormal columns `U` and a positive-semidefinite `H` whose product is `A`."""
    check_matrices("linalg.polar", A)
    if A.shape[-2] < A.shape[-1]:
        raise RuntimeError(f"linalg.polar: A must have at least as many rows as columns, but is {list(A.shape)}")
    return _Polar(_polar(A))


def _default_rtol(A: Tensor) -> float:
    return dtypes.finfo(A.dtype).eps * max(A.shape[-2:])


def _largest(values: Tensor) -> Tensor:
    return values.amax(-1, keepdim=True) if values.shape[-1] else values.sum(-1, keepdim=True)


def _significant(A: Tensor, magnitudes: Tensor, atol: Any, rtol: Any) -> Tensor:
    """Which singular values count as not zero. The tolerances are numbers, tensors over the batch, or None."""

    def for_each(tolerance: Any) -> Tensor:
        if not isinstance(tolerance, Tensor):
            return magnitudes.new_full((1,), tolerance)
        if tolerance.is_complex():
            raise RuntimeError(f"A tolerance of complex type is not supported. Got {tolerance.dtype}")
        return tolerance.detach().to(magnitudes.dtype).unsqueeze(-1)

    absolute = for_each(0 if atol is None else atol)
    relative = (absolute <= 0).to(magnitudes.dtype) * _default_rtol(A) if rtol is None else for_each(rtol)
    return magnitudes > absolute.maximum(relative * _largest(magnitudes))


def _pinv_gradient(grad: Tensor, A: Tensor, result: Tensor) -> Tensor:
    """For a rank that does not change. Grouped so that no product is square in the longer dimension."""
    if A.shape[-2] > A.shape[-1]:
        return _pinv_gradient(grad.mH, A.mH, result.mH).mH
    gram = result.mH @ grad
    across, along = gram.mH @ result.mH, (result.mH @ result) @ grad.mH
    return across - (A @ result) @ across + along - (along @ result) @ A - gram @ result.mH


@fused("LinalgPinvBackward0", {"A": _pinv_gradient})
def _pinv(A: Tensor, atol: Any, rtol: Any, hermitian: bool) -> Tensor:
    if hermitian:
        values, U = eigh(A)
        Vh = U.mH
    else:
        U, values, Vh = svd(A, full_matrices=False)
    inverted = values.reciprocal().masked_fill(~_significant(A, values.abs(), atol, rtol), 0)
    return (Vh.mH * inverted.unsqueeze(-2)) @ U.mH


@composite("linalg")
def pinv(A: Tensor, rcond: Any = None, hermitian: bool = False, *, atol: Any = None, rtol: Any = None) -> Tensor:
    """The pseudoinverse. Singular values up to `atol`, or up to `rtol` (or `rcond`) of the largest, count as zero."""
    check_matrices("linalg.pinv", A)
    return _pinv(A, atol, rtol if rcond is None else rcond, hermitian)


@composite("torch", "Tensor")
def pinverse(input: Tensor, rcond: float = 1e-15) -> Tensor:
    """`linalg.pinv`, with a smaller default tolerance."""
    return pinv(input, rcond)


@composite("linalg")
def matrix_rank(A: Tensor, tol: Any = None, hermitian: bool = False, *, atol: Any = None, rtol: Any = None) -> Tensor:
    """How many singular values exceed both `atol` (or `tol`) and `rtol` of the largest."""
    check_matrices("linalg.matrix_rank", A)
    magnitudes = eigvalsh(A.detach()).abs() if hermitian else svdvals(A.detach())
    return _significant(A, magnitudes, *((atol, rtol) if tol is None else (tol, 0))).sum(-1)


@composite("linalg")
def lstsq(A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None) -> Any:
    """The `X` of least norm that minimises `|A X - B|`. Results that LAPACK's `driver` would not give are empty."""
    check_matrices("linalg.lstsq", A)
    driver = ("gels" if A.is_cuda else "gelsy") if driver is None else driver.lower()
    if driver not in ("gels", "gelsy", "gelsd", "gelss"):
        raise RuntimeError(f"linalg.lstsq: `driver` should be one of (gels, gelsy, gelsd, gelss), but got {driver}")
    is_vector = is_vector_for(A, B)
    B = B.unsqueeze(-1) if is_vector else B
    if B.dtype is not A.dtype or B.ndim != A.ndim or B.shape[-2] != A.shape[-2]:
        raise RuntimeError(
            f"linalg.lstsq: A ({A.dtype}, {list(A.shape)}) and B ({B.dtype}, {list(B.shape)}) must have the same "
            "dtype, and as many dimensions and rows"
        )
    rtol = 0 if driver == "gels" else dtypes.finfo(A.dtype).eps if rcond is not None and rcond < 0 else rcond
    X = pinv(A, rtol=rtol) @ B
    S = svdvals(A.detach()).expand(*X.shape[:-2], -1).contiguous()
    rank = _significant(A, S, None, rtol).sum(-1)
    has_residuals = driver != "gelsy" and A.shape[-2] > A.shape[-1] and bool((rank == A.shape[-1]).all())
    residuals = (A @ X - B).abs().square().sum(-2) if has_residuals else S.new_empty(0)
    rank, S = rank.new_empty(0) if driver == "gels" else rank, S if driver in ("gelsd", "gelss") else S.new_empty(0)
    return _Lstsq((X.squeeze(-1) if is_vector else X, residuals, rank, S))
