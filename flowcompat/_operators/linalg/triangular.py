"""Triangular systems, on which the other solvers and most gradients rest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowcompat._core.backend import Array, scipy_for
from flowcompat._core.dispatch import composite, return_type
from flowcompat._core.primitive import primitive
from flowcompat._core.tensor import Tensor
from flowcompat._operators.linalg.support import check_system, each_matrix, solution_for, solve_together

_TriangularSolve = return_type("triangular_solve", "solution", "cloned_coefficient")


def _gradients(grad: Tensor, needs: Sequence[bool], A: Tensor, result: Tensor, upper: bool, unit: bool) -> Any:
    of_B = _substitute(A.mH, grad, not upper, unit)
    if not needs[0]:
        return None, of_B
    of_A = -(of_B @ result.mH)
    return of_A.triu(int(unit)) if upper else of_A.tril(-int(unit)), of_B


@primitive(solution_for, "LinalgSolveTriangularBackward0", _gradients)
def _substitute(xp: Any, A: Array, B: Array, upper: bool, unit: bool) -> Array:
    batch, size = np.broadcast_shapes(A.shape[:-2], B.shape[:-2]), A.shape[-1]
    if math.prod(batch) > 4 * size or not B.size:
        return _row_by_row(xp, A, xp.broadcast_to(B, (*batch, *B.shape[-2:])).copy(), upper, unit)
    if xp is not np and not batch:
        return scipy_for(xp, "linalg").solve_triangular(A, B, lower=not upper, unit_diagonal=unit)
    trsm = scipy_for(np, "linalg").get_blas_funcs("trsm", dtype=A.dtype)
    results = [(B.shape[-2:], B.dtype)]
    return each_matrix(xp, lambda a, b: [trsm(1, a, b, lower=not upper, diag=unit)], [A, B], results)[0]


def _row_by_row(xp: Any, A: Array, X: Array, upper: bool, unit: bool) -> Array:
    """For many small systems, which it solves all at once, in `X`."""
    size = A.shape[-1]
    for row in reversed(range(size)) if upper else range(size):
        here, known = slice(row, row + 1), slice(row + 1, None) if upper else slice(row)
        X[..., here, :] -= xp.matmul(A[..., here, known], X[..., known, :])
        if not unit:
            X[..., here, :] /= A[..., here, here]
    return X


@composite("linalg")
def solve_triangular(A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    """Solve `A X = B`, or `X A = B` if not `left`, reading only one triangle of `A`."""
    check_system("linalg.solve_triangular", A, B, left)
    if not left:
        return solve_triangular(A.mT, B.mT, upper=not upper, unitriangular=unitriangular).mT
    return solve_together(lambda columns: _substitute(A, columns, bool(upper), bool(unitriangular)), A, B)


@composite("torch", "Tensor")
def triangular_solve(
    input: Tensor, A: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Any:
    """`linalg.solve_triangular` with the right-hand side first, and with a copy of `A` as a second result."""
    check_system("triangular_solve", A, input)
    X = solve_triangular(A.mT if transpose else A, input, upper=upper != transpose, unitriangular=unitriangular)
    return _TriangularSolve((X, A.expand(*X.shape[:-2], -1, -1).mT.contiguous().mT.clone()))


@composite("linalg")
def diagonal(A: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """A view of the diagonal of each matrix."""
    return A.diagonal(offset, dim1, dim2)
