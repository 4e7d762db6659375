"""Eigenvalues and singular values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowcompat._core.backend import Array, scipy_for
from flowcompat._core.dispatch import EXPORTS, composite, return_type
from flowcompat._core.primitive import Spec, primitive
from flowcompat._core.state import state
from flowcompat._core.tensor import Tensor
from flowcompat._operators.linalg.support import (
    LinAlgError,
    by_columns,
    check_matrices,
    diagonal_of,
    each_matrix,
    identity,
)

_Svd = return_type("linalg_svd", "U", "S", "Vh")
_SvdWithV = return_type("svd", "U", "S", "V")
_Eigh = return_type("linalg_eigh", "eigenvalues", "eigenvectors")
_Eig = return_type("linalg_eig", "eigenvalues", "eigenvectors")


def _converged(name: str, routine: Callable[..., Any], *args: Any, **options: Any) -> Any:
    try:
        return routine(*args, **options)
    except np.linalg.LinAlgError:
        raise LinAlgError(f"{name}: The algorithm failed to converge because the input is ill-conditioned.") from None


def _finite(xp: Any, name: str, A: Array) -> Array:
    if not xp.isfinite(A).all():  # LAPACK may never return
        raise LinAlgError(f"{name}: The algorithm failed to converge because the input contained non-finite values.")
    return A


def _needs_vectors(A: Tensor) -> bool:
    """The gradient of the values is made of the vectors."""
    return state.grad and A.requires_grad


def _quotient(top: Tensor, bottom: Tensor) -> Tensor:
    """With 0 for 0 / 0: repeated values do no harm where the loss does not depend on their vectors."""
    return top / bottom.masked_fill((top == 0) & (bottom == 0), 1)


def _over_gaps(top: Tensor, values: Tensor) -> Tensor:
    """`top[i, j] / (values[j] - values[i])`, and zero on the diagonal."""
    diagonal = identity(values, values.shape[-1]).bool()
    return _quotient(top.masked_fill(diagonal, 0), values.unsqueeze(-2) - values.unsqueeze(-1))


def _values_rule(A: Tensor, *rest: Any) -> Spec:
    return Spec((*A.shape[:-2], min(A.shape[-2:])), A.dtype.to_real())


def _svd_rule(A: Tensor, full: bool) -> tuple[Spec, ...]:
    *batch, rows, columns = A.shape
    left, right = (rows, columns) if full else (min(rows, columns),) * 2
    return by_columns((*batch, rows, left), A.dtype), _values_rule(A), by_columns((*batch, right, columns), A.dtype)


def _svd_gradient(grad: Sequence[Tensor], result: Sequence[Tensor]) -> Tensor:
    S, size = result[1], result[1].shape[-1]
    U, of_U, Vh, of_Vh = result[0][..., :size], grad[0][..., :size], result[2][..., :size, :], grad[2][..., :size, :]
    in_row, in_column = S.unsqueeze(-2), S.unsqueeze(-1)
    left, right = U.mH @ of_U, Vh @ of_Vh.mH
    inner = _over_gaps((left - left.mH) * in_row + in_column * (right - right.mH), S * S) + grad[1].diag_embed()
    if U.is_complex():
        inner = inner + _quotient(diagonal_of(left - left.mH), 2 * S).diag_embed()
    if U.shape[-2] > size:
        return (U @ inner + _quotient(of_U - U @ left, in_row)) @ Vh
    if Vh.shape[-1] > size:
        return U @ (inner @ Vh + _quotient(of_Vh - right.mH @ Vh, in_column))
    return U @ inner @ Vh


@primitive(_svd_rule, "LinalgSvdBackward0", {"A": _svd_gradient})
def _svd(xp: Any, A: Array, full: bool) -> Any:
    _finite(xp, "linalg.svd", A)
    if xp is not np or min(A.shape[-2:]) <= 3:
        return tuple(_converged("linalg.svd", xp.linalg.svd, A, full))
    # numpy would work in double precision, which is slower and often gives the vectors other signs than torch's.
    rows, columns = A.shape[-2:]
    size = min(rows, columns)
    shapes = [(rows, rows if full else size), (size,), (columns if full else size, columns)]
    results = list(zip(shapes, [A.dtype, A.real.dtype, A.dtype]))
    routine = functools.partial(scipy_for(np, "linalg").svd, full_matrices=full, check_finite=False)
    return _converged("linalg.svd", each_matrix, xp, routine, [A], results)


@primitive(_values_rule)
def _singular_values(xp: Any, A: Array) -> Array:
    return _converged("linalg.svd", xp.linalg.svd, _finite(xp, "linalg.svd", A), compute_uv=False)


def _check_svd(A: Tensor, driver: str | None) -> None:
    check_matrices("linalg.svd", A)
    if driver is not None and not (A.is_cuda and driver in ("gesvd", "gesvdj", "gesvda")):
        raise RuntimeError(f"linalg.svd: `driver={driver!r}` is not a cuSOLVER driver for a CUDA input")


@composite("linalg")
def svd(A: Tensor, full_matrices: bool = True, *, driver: str | None = None) -> Any:
    """`A = U diag(S) Vh`, with `S` descending. Every `driver` gets the exact algorithm."""
    _check_svd(A, driver)
    return _Svd(_svd(A, bool(full_matrices)))


@composite("linalg")
def svdvals(A: Tensor, *, driver: str | None = None) -> Tensor:
    """The singular values, descending."""
    _check_svd(A, driver)
    return _svd(A, False)[1] if _needs_vectors(A) else _singular_values(A)


@composite("torch", "Tensor", name="svd")
def _svd_with_v(input: Tensor, some: bool = True, compute_uv: bool = True) -> Any:
    """`input = U diag(S) Vᴴ`. Without `compute_uv`, `U` and `V` are zeros."""
    if compute_uv:
        U, S, Vh = svd(input, not some)
        return _SvdWithV((U, S, Vh.mH))
    S, (*batch, rows, columns) = svdvals(input), input.shape
    return _SvdWithV((input.new_zeros(*batch, rows, rows), S, input.new_zeros(*batch, columns, columns)))


def _eigh_gradient(grad: Sequence[Tensor], result: Sequence[Tensor]) -> Tensor:
    values, V = result
    turn = V.mH @ grad[1]
    return V @ (_over_gaps((turn - turn.mH) / 2, values) + grad[0].diag_embed()) @ V.mH


@primitive(
    lambda A, UPLO: (_values_rule(A), by_columns(A.shape, A.dtype)), "LinalgEighBackward0", {"A": _eigh_gradient}
)
def _eigh(xp: Any, A: Array, UPLO: str) -> Any:
    return tuple(_converged("linalg.eigh", xp.linalg.eigh, A, UPLO))


@primitive(_values_rule)
def _eigvalsh(xp: Any, A: Array, UPLO: str) -> Array:
    return _converged("linalg.eigh", xp.linalg.eigvalsh, A, UPLO)


def _triangle(A: Tensor, UPLO: str) -> str:
    check_matrices("linalg.eigh", A, square=True)
    if UPLO not in ("L", "U", "l", "u"):
        raise RuntimeError(f"Expected UPLO argument to be 'L' or 'U', but got {UPLO}")
    return UPLO.upper()


@composite("linalg")
def eigh(A: Tensor, UPLO: str = "L") -> Any:
    """Ascending eigenvalues, and eigenvectors, of Hermitian matrices of which only the triangle `UPLO` is read."""
    return _Eigh(_eigh(A, _triangle(A, UPLO)))


@composite("linalg")
def eigvalsh(A: Tensor, UPLO: str = "L") -> Tensor:
    """The eigenvalues that `eigh` gives."""
    return eigh(A, UPLO)[0] if _needs_vectors(A) else _eigvalsh(A, _triangle(A, UPLO))


def _eig_gradient(grad: Sequence[Tensor], result: Sequence[Tensor]) -> Tensor:
    values, V = result
    turn = V.mH @ grad[1]
    turn = turn - V.mH @ (V * diagonal_of(turn).real.unsqueeze(-2))  # the vectors keep their unit length
    inner = _over_gaps(turn, values.conj()) + grad[0].diag_embed()
    return EXPORTS["linalg"]["solve"](V.mH, inner @ V.mH)  # by name, since that family builds on this one


def _eig_rule(A: Tensor) -> tuple[Spec, Spec]:
    return Spec(A.shape[:-1], A.dtype.to_complex()), by_columns(A.shape, A.dtype.to_complex())


@primitive(_eig_rule, "LinalgEigBackward0", {"A": _eig_gradient})
def _eig(xp: Any, A: Array) -> Any:
    results = [(A.shape[-rank:], np.result_type(A.dtype, np.complex64)) for rank in (1, 2)]
    return _converged(
        "linalg.eig", each_matrix, xp, scipy_for(np, "linalg").eig, [_finite(xp, "linalg.eig", A)], results
    )


@primitive(lambda A: _eig_rule(A)[0])
def _eigvals(xp: Any, A: Array) -> Array:
    eigvals, results = scipy_for(np, "linalg").eigvals, [(A.shape[-1:], np.result_type(A.dtype, np.complex64))]
    return _converged("linalg.eig", each_matrix, xp, lambda a: [eigvals(a)], [_finite(xp, "linalg.eig", A)], results)[0]


@composite("linalg")
def eig(A: Tensor) -> Any:
    """Complex eigenvalues, in no set order, and eigenvectors of unit length."""
    check_matrices("linalg.eig", A, square=True)
    return _Eig(_eig(A))


@composite("linalg")
def eigvals(A: Tensor) -> Tensor:
    """The eigenvalues that `eig` gives."""
    check_matrices("linalg.eigvals", A, square=True)
    return _eig(A)[0] if _needs_vectors(A) else _eigvals(A)
