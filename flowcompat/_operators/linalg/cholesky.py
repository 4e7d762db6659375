"""Factorisations of symmetric and Hermitian matrices: Cholesky's, and LDL for those that are not definite."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from flowcompat._core import dtypes
from flowcompat._core.backend import Array
from flowcompat._core.dispatch import composite, return_type
from flowcompat._core.primitive import Spec, fused, primitive
from flowcompat._core.tensor import Tensor
from flowcompat._operators.linalg.support import (
    by_columns,
    check_info,
    check_matrices,
    check_system,
    diagonal_of,
    each_matrix,
    identity,
    if_regular,
    info_for,
    lapack,
    solution_for,
    without_gradient,
)
from flowcompat._operators.linalg.triangular import solve_triangular

_CholeskyEx = return_type("linalg_cholesky_ex", "L", "info")
_LdlFactor = return_type("linalg_ldl_factor", "LD", "pivots")
_LdlFactorEx = return_type("linalg_ldl_factor_ex", "LD", "pivots", "info")


def _cholesky_gradient(grad: Sequence[Tensor], result: Sequence[Tensor]) -> Tensor:
    L = result[0]
    inner = (L.mH @ grad[0]).tril()
    inner = solve_triangular(L.mH, (inner + inner.tril(-1).mH) / 2, upper=True)
    return solve_triangular(L, inner, upper=False, left=False)


@primitive(
    lambda A: (by_columns(A.shape, A.dtype), info_for(A)), "LinalgCholeskyExBackward0", {"A": _cholesky_gradient}
)
def _cholesky(xp: Any, A: Array) -> Any:
    L, info = if_regular(xp, xp.linalg.cholesky, A), xp.zeros(A.shape[:-2], np.int32)
    if L is None:
        potrf = lapack("potrf", A)
        L, info = each_matrix(xp, lambda a: potrf(a, lower=True), [A], [(A.shape[-2:], A.dtype), ((), np.int32)])
    lost = xp.isnan(L.diagonal(0, -2, -1))  # OpenBLAS does not count NaN as a failure
    return L, xp.where(lost.any(-1), lost.argmax(-1) + 1, info) if lost.any() else info


@composite("linalg")
def cholesky_ex(A: Tensor, *, upper: bool = False, check_errors: bool = False) -> Any:
    """`cholesky`, with the order of each matrix's first minor that is not positive-definite instead of an error."""
    check_matrices("linalg.cholesky", A, square=True)
    L, info = _cholesky(A.mH if upper else A)
    if check_errors:
        problem = "The factorization could not be completed because the input is not positive-definite"
        check_info("linalg.cholesky", info, f"{problem} (the leading minor of order {{}} is not positive-definite).")
    return _CholeskyEx((L.conj().contiguous().mT if upper else L, info))


@composite("linalg")
def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    """The lower triangle `L` for which `A = L Lᴴ`, or `Lᴴ` if `upper`."""
    return cholesky_ex(A, upper=upper, check_errors=True).L


@composite("torch", "Tensor", name="cholesky")
def _cholesky_by_position(input: Tensor, upper: bool = False) -> Tensor:
    """`linalg.cholesky`."""
    return cholesky(input, upper=upper)


def _solve_gradients(grad: Tensor, L: Tensor, result: Tensor) -> tuple[Tensor, Tensor]:
    """As in torch, `L` gets the gradient of a full matrix in `A = L Lᴴ`, not only of the triangle that is read."""
    of_B = _solve_by_factor(grad, L)
    of_A = -(of_B @ result.mH)
    return of_B, (of_A + of_A.mH) @ L


@fused("CholeskySolveBackward0", _solve_gradients)
def _solve_by_factor(B: Tensor, L: Tensor) -> Tensor:
    return solve_triangular(L.mH, solve_triangular(L, B, upper=False), upper=True)


@composite("torch", "Tensor")
def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    """Solve `A X = input`, given the Cholesky factor `input2` of `A`."""
    check_system("cholesky_solve", input2, input)
    return _solve_by_factor(input, input2.mH if upper else input2)


@composite("torch", "Tensor")
def cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    """The inverse of a matrix, given its Cholesky factor."""
    check_matrices("cholesky_inverse", input, square=True)
    zeros = diagonal_of(input) == 0
    if zeros.numel():
        first_zero = (zeros.int().argmax(-1) + 1) * zeros.any(-1)
        check_info("cholesky_inverse", first_zero, "The diagonal element {} is zero, so the matrix is singular.")
    return cholesky_solve(identity(input, input.shape[-1]), input, upper)


def _ldl_routine(name: str, like: Array, hermitian: bool) -> Any:
    return lapack(f"he{name}" if hermitian and like.dtype.kind == "c" else f"sy{name}", like)


@primitive(
    lambda A, hermitian: (by_columns(A.shape, A.dtype), Spec(A.shape[:-1], dtypes.int32), info_for(A)),
    "NotImplemented",
    without_gradient("linalg.ldl_factor"),
)
def _ldl_factor(xp: Any, A: Array, hermitian: bool) -> Any:
    factor = _ldl_routine("trf", A, hermitian)
    results = [(A.shape[-2:], A.dtype), (A.shape[-1:], np.int32), ((), np.int32)]
    return each_matrix(xp, lambda a: factor(np.tril(a), lower=True), [A], results)


@composite("linalg")
def ldl_factor_ex(A: Tensor, *, hermitian: bool = False, check_errors: bool = False) -> Any:
    """`ldl_factor`, with the place of the first zero on each diagonal instead of an error."""
    check_matrices("linalg.ldl_factor", A, square=True)
    result = _LdlFactorEx(_ldl_factor(A, bool(hermitian)))
    if check_errors:
        check_info("linalg.ldl_factor", result.info, "D[{0},{0}] is zero, so the matrix is singular.")
    return result


@composite("linalg")
def ldl_factor(A: Tensor, *, hermitian: bool = False) -> Any:
    """`A = L D Lᵀ` with blocks of one or two rows in `D`, packed as LAPACK's `sytrf` does."""
    return _LdlFactor(ldl_factor_ex(A, hermitian=hermitian, check_errors=True)[:2])


@primitive(lambda LD, pivots, B, hermitian: solution_for(LD, B), "NotImplemented", without_gradient("linalg.ldl_solve"))
def _ldl_solve(xp: Any, LD: Array, pivots: Array, B: Array, hermitian: bool) -> Array:
    # LAPACK trusts the pivots. Negative ones come in pairs, so an even number of them precedes any other row.
    unpaired = xp.cumsum(pivots < 0, -1) % 2 == 1
    if ((pivots == 0) | (abs(pivots) > LD.shape[-1]) | (unpaired & (pivots > 0))).any() or unpaired[..., -1:].any():
        raise RuntimeError("linalg.ldl_solve: the pivots are not ones that linalg.ldl_factor could have returned")
    if not B.size:
        return xp.zeros((*np.broadcast_shapes(LD.shape[:-2], B.shape[:-2]), *B.shape[-2:]), B.dtype)
    solve = _ldl_routine("trs", LD, hermitian)
    matrices, results = [LD, pivots[..., None], B], [(B.shape[-2:], B.dtype)]
    return each_matrix(xp, lambda ld, rows, b: solve(ld, rows[:, 0], b, lower=True), matrices, results)[0]


@composite("linalg")
def ldl_solve(LD: Tensor, pivots: Tensor, B: Tensor, *, hermitian: bool = False) -> Tensor:
    """Solve `A X = B`, given the `ldl_factor` of `A`."""
    check_system("linalg.ldl_solve", LD, B)
    if pivots.shape != LD.shape[:-1] or pivots.dtype.category != dtypes.INTEGRAL:
        given = f"{pivots.dtype} of shape {list(pivots.shape)}"
        raise RuntimeError(f"linalg.ldl_solve: Expected integer pivots of shape {list(LD.shape[:-1])}, but got {given}")
    return _ldl_solve(LD, pivots.long(), B, bool(hermitian))
