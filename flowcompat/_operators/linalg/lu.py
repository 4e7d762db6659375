"""The LU factorisation, and general systems, inverses and determinants."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowcompat._core import dtypes
from flowcompat._core.backend import Array
from flowcompat._core.dispatch import composite, return_type
from flowcompat._core.geometry import broadcast_shapes
from flowcompat._core.primitive import Spec, primitive
from flowcompat._core.tensor import Tensor
from flowcompat._operators.joining import cat
from flowcompat._operators.linalg.spectral import svd
from flowcompat._operators.linalg.support import (
    by_columns,
    check_info,
    check_matrices,
    check_shape,
    check_system,
    each_matrix,
    identity,
    if_regular,
    info_for,
    lapack,
    solution_for,
    solve_together,
)
from flowcompat._operators.linalg.triangular import solve_triangular

_LuFactor = return_type("linalg_lu_factor", "LU", "pivots")
_LuFactorEx = return_type("linalg_lu_factor_ex", "LU", "pivots", "info")
_Lu = return_type("linalg_lu", "P", "L", "U")
_LuUnpack = return_type("lu_unpack", "P", "L", "U")
_SolveEx = return_type("linalg_solve_ex", "result", "info")
_InvEx = return_type("linalg_inv_ex", "inverse", "info")
_Slogdet = return_type("linalg_slogdet", "sign", "logabsdet")


def _factor_rule(A: Tensor) -> tuple[Spec, ...]:
    return by_columns(A.shape, A.dtype), Spec((*A.shape[:-2], min(A.shape[-2:])), dtypes.int32), info_for(A)


def _factor_gradient(grad: Sequence[Tensor], result: Sequence[Tensor]) -> Tensor:
    """Of the leading square block, corrected for the rows or columns beyond it."""
    LU, pivots, _ = result
    size = pivots.shape[-1]
    L, U = _triangles(LU[..., :size, :size])

    def through_L(B: Tensor) -> Tensor:
        return solve_triangular(L.mH, B, upper=True, unitriangular=True)

    def through_U(B: Tensor) -> Tensor:
        return solve_triangular(U.mH, B, upper=False, left=False)

    square, beside, below = grad[0][..., :size, :size], grad[0][..., :size, size:], grad[0][..., size:, :size]
    beside, below = through_L(beside), through_U(below)
    of_L, of_U = square - beside @ LU[..., :size, size:].mH, square - LU[..., size:, :size].mH @ below
    square = through_L(through_U((L.mH @ of_L).tril(-1) + (of_U @ U.mH).triu()))
    whole = cat([square, below], -2) if LU.shape[-2] > size else cat([square, beside], -1)
    return _take_rows(whole, _row_order(pivots, LU.shape[-2]).argsort(-1))


@primitive(_factor_rule, "LinalgLuFactorExBackward0", {"A": _factor_gradient})
def _factor(xp: Any, A: Array) -> Any:
    getrf = lapack("getrf", A)
    results = [(A.shape[-2:], A.dtype), ((min(A.shape[-2:]),), np.int32), ((), np.int32)]
    LU, pivots, info = each_matrix(xp, getrf, [A], results)
    return LU, pivots + 1, info


@primitive(lambda pivots, rows: Spec((*pivots.shape[:-1], rows), dtypes.int64))
def _row_order(xp: Any, pivots: Array, rows: int) -> Array:
    """For each row of `L U`, the row of `A` that it equals."""
    if pivots.size and (pivots.min() < 1 or pivots.max() > rows):
        raise RuntimeError(f"Pivots must all be between 1 and the number of rows, {rows}")
    count = math.prod(pivots.shape[:-1])
    swaps, matrix = pivots.reshape(count, pivots.shape[-1]) - 1, xp.arange(count)
    order = xp.tile(xp.arange(rows), (count, 1))
    for row in range(swaps.shape[1]):
        other = swaps[:, row]
        order[:, row], order[matrix, other] = order[matrix, other], order[:, row].copy()
    return order.reshape(*pivots.shape[:-1], rows)


def _take_rows(B: Tensor, order: Tensor) -> Tensor:
    shape = (*broadcast_shapes(B.shape[:-2], order.shape[:-1]), *B.shape[-2:])
    return B.expand(shape).gather(-2, order.unsqueeze(-1).expand(shape))


def _triangles(LU: Tensor) -> tuple[Tensor, Tensor]:
    rows, size = LU.shape[-2], min(LU.shape[-2:])
    return LU[..., :size].tril(-1) + LU.new_ones(rows, size).tril().triu(), LU[..., :size, :].triu()


def _check_pivots(name: str, LU: Tensor, pivots: Tensor) -> None:
    if pivots.dtype is not dtypes.int32:
        raise RuntimeError(f"{name}: pivots should be a Tensor of scalar type torch.int32, but is {pivots.dtype}")
    expected = (*LU.shape[:-2], min(LU.shape[-2:]))
    if pivots.shape != expected:
        raise RuntimeError(f"{name}: Expected pivots of shape {list(expected)}, but got {list(pivots.shape)}")


@composite("linalg")
def lu_factor_ex(A: Tensor, *, pivot: bool = True, check_errors: bool = False) -> Any:
    """`lu_factor`, with the place of the first zero pivot of each matrix instead of an error."""
    check_matrices("linalg.lu_factor", A)
    if not pivot:
        raise RuntimeError("linalg.lu_factor: LU without pivoting is not implemented")
    result = _LuFactorEx(_factor(A))
    if check_errors:
        check_info("linalg.lu_factor", result.info, "U[{0},{0}] is zero, so lu_solve would divide by zero.")
    return result


@composite("linalg")
def lu_factor(A: Tensor, *, pivot: bool = True) -> Any:
    """Both triangles of `A = P L U` in one matrix, and the row swaps that make `P`."""
    return _LuFactor(lu_factor_ex(A, pivot=pivot, check_errors=True)[:2])


@composite("torch", "Tensor", name="lu")
def _packed_lu(A: Tensor, pivot: bool = True, get_infos: bool = False) -> Any:
    """`linalg.lu_factor`, or `lu_factor_ex` with `get_infos`."""
    return tuple(lu_factor_ex(A, pivot=pivot)[: 3 if get_infos else 2])


@composite("torch")
def lu_unpack(LU_data: Tensor, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True) -> Any:
    """`P`, `L` and `U` from what `lu_factor` gave. Those not asked for are empty."""
    check_shape("lu_unpack", LU_data)
    P, rows = LU_data.new_empty(0), LU_data.shape[-2]
    if unpack_pivots:
        _check_pivots("lu_unpack", LU_data, LU_pivots)
        P = identity(LU_data, rows)[_row_order(LU_pivots, rows).argsort(-1)]
    return _LuUnpack((P, *(_triangles(LU_data) if unpack_data else (LU_data.new_empty(0), LU_data.new_empty(0)))))


@composite("linalg")
def lu(A: Tensor, *, pivot: bool = True) -> Any:
    """A permutation, a unit lower triangle and an upper triangle whose product is `A`."""
    return _Lu(lu_unpack(*lu_factor_ex(A, pivot=pivot)[:2]))


@composite("linalg")
def lu_solve(LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    """`solve`, given the `lu_factor` of the matrix, or of its conjugate transpose if `adjoint`."""
    check_system("linalg.lu_solve", LU, B, left)
    _check_pivots("linalg.lu_solve", LU, pivots)
    if not left:
        return lu_solve(LU, pivots, B.mH, adjoint=not adjoint).mH.contiguous()
    order = _row_order(pivots, LU.shape[-1])
    if adjoint:
        X = solve_triangular(LU.mH, solve_triangular(LU.mH, B, upper=False), upper=True, unitriangular=True)
        return _take_rows(X, order.argsort(-1))
    return solve_triangular(LU, solve_triangular(LU, _take_rows(B, order), upper=False, unitriangular=True), upper=True)


@composite("torch", "Tensor", name="lu_solve")
def _lu_solve_by_columns(input: Tensor, LU_data: Tensor, LU_pivots: Tensor) -> Tensor:
    """`linalg.lu_solve` with the right-hand side first."""
    return lu_solve(LU_data, LU_pivots, input)


def _solve_gradients(grad: Sequence[Tensor], needs: Sequence[bool], A: Tensor, result: Sequence[Tensor]) -> Any:
    of_B = _solve(A.mH, grad[0])[0]
    return -(of_B @ result[0].mH) if needs[0] else None, of_B


@primitive(lambda A, B: (solution_for(A, B), info_for(A)), "LinalgSolveExBackward0", _solve_gradients)
def _solve(xp: Any, A: Array, B: Array) -> Any:
    batch = np.broadcast_shapes(A.shape[:-2], B.shape[:-2])
    stacked = [xp.broadcast_to(each, (*batch, *each.shape[-2:])) for each in (A, B)]
    X = if_regular(xp, xp.linalg.solve, *stacked)
    if X is not None:
        return X, xp.zeros(A.shape[:-2], np.int32)
    getrf, getrs = lapack("getrf", A), lapack("getrs", A)
    (X,) = each_matrix(xp, lambda a, b: getrs(*getrf(a)[:2], b), [A, B], [(B.shape[-2:], B.dtype)])
    return X, _factor.kernel(xp, A)[2]


def is_vector_for(A: Tensor, B: Tensor) -> bool:
    """Whether `B` is one right-hand side for each matrix, not a matrix of them."""
    return B.ndim == 1 or B.shape == A.shape[:-1]


@composite("linalg")
def solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    """`solve`, with a code that is not zero for each singular matrix instead of an error."""
    is_vector = is_vector_for(A, B)
    if is_vector and not left:
        raise RuntimeError("linalg.solve: Vector broadcasting of the left hand side is not supported for left=False")
    B = B.unsqueeze(-1) if is_vector else B
    check_system("linalg.solve", A, B, left)
    infos = []

    def solver(columns: Tensor) -> Tensor:
        X, info = _solve(A if left else A.mT, columns)
        infos.append(info)
        return X

    X = solve_together(solver, A, B) if left else solve_together(solver, A, B.mT).mT
    if check_errors:
        check_info("linalg.solve", infos[0], "The solver failed because the input matrix is singular.")
    return _SolveEx((X.squeeze(-1) if is_vector else X, infos[0]))


@composite("linalg")
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """The `X` for which `A X = B`, or `X A = B` if not `left`."""
    return solve_ex(A, B, left=left, check_errors=True).result


@primitive(
    lambda A: (by_columns(A.shape, A.dtype), info_for(A)),
    "LinalgInvExBackward0",
    {"A": lambda grad, result: -(result[0].mH @ grad[0] @ result[0].mH)},
)
def _invert(xp: Any, A: Array) -> Any:
    return _solve.kernel(xp, A, xp.eye(A.shape[-1], dtype=A.dtype))


@composite("linalg")
def inv_ex(A: Tensor, *, check_errors: bool = False) -> Any:
    """`inv`, with a code that is not zero for each singular matrix instead of an error."""
    check_matrices("linalg.inv", A, square=True)
    result = _InvEx(_invert(A))
    if check_errors:
        problem = "The diagonal element {} is zero, the inversion could not be completed because the input matrix"
        check_info("linalg.inv", result.info, f"{problem} is singular.")
    return result


@composite("linalg")
def inv(A: Tensor) -> Tensor:
    """The inverse of each matrix."""
    return inv_ex(A, check_errors=True).inverse


@composite("torch", "Tensor")
def inverse(input: Tensor) -> Tensor:
    """The inverse of each matrix."""
    return inv(input)


def _cofactors(A: Tensor, determinant: Tensor) -> Tensor:
    """Conjugated. The inverse gives them only for regular matrices."""
    if A.is_meta or not (determinant == 0).any():
        return determinant.conj()[..., None, None] * _invert(A)[0].mH
    U, S, Vh = svd(A)
    others = S.unsqueeze(-2).expand(A.shape).masked_fill(identity(S, S.shape[-1]).bool(), 1).prod(-1)
    return (U * ((_det(U) * _det(Vh)).conj().unsqueeze(-1) * others).unsqueeze(-2)) @ Vh


@primitive(
    lambda A: Spec(A.shape[:-2], A.dtype),
    "LinalgDetBackward0",
    {"A": lambda grad, A, result: grad[..., None, None] * _cofactors(A, result)},
)
def _det(xp: Any, A: Array) -> Array:
    if A.ndim > 2 or xp is not np:
        return xp.linalg.det(A)
    # A product of pivots is exact for small integers, which numpy's way through logarithms is not.
    LU, pivots, _ = _factor.kernel(xp, A)
    return LU.diagonal().prod() * (-1) ** int((pivots != np.arange(1, len(A) + 1)).sum()) + 0


@composite("linalg")
def det(A: Tensor) -> Tensor:
    """The determinant of each matrix."""
    check_matrices("linalg.det", A, square=True)
    return _det(A)


def _slogdet_gradient(grad: Sequence[Tensor], A: Tensor, result: Sequence[Tensor]) -> Tensor:
    scale = grad[1] + 1j * (grad[0] * result[0].conj()).imag if A.is_complex() else grad[1]
    return scale[..., None, None] * _invert(A)[0].mH


@primitive(
    lambda A: (Spec(A.shape[:-2], A.dtype), Spec(A.shape[:-2], A.dtype.to_real())),
    "LinalgSlogdetBackward0",
    {"A": _slogdet_gradient},
)
def _slogdet(xp: Any, A: Array) -> Any:
    return tuple(xp.linalg.slogdet(A))


@composite("linalg")
def slogdet(A: Tensor) -> Any:
    """The sign of each determinant, and the logarithm of its magnitude."""
    check_matrices("linalg.slogdet", A, square=True)
    return _Slogdet(_slogdet(A))


composite("torch", "Tensor", name="det")(lambda input: det(input))
composite("torch", "Tensor", name="slogdet")(lambda input: slogdet(input))


@composite("torch", "Tensor")
def logdet(input: Tensor) -> Tensor:
    """The logarithm of each determinant: NaN for a negative one."""
    sign, magnitude = slogdet(input)
    return sign.log() + magnitude if input.is_complex() else magnitude.masked_fill(sign < 0, math.nan)


@composite("linalg")
def tensorinv(A: Tensor, ind: int = 2) -> Tensor:
    """The inverse under `tensordot` over the first `ind` dimensions."""
    if ind <= 0:
        raise RuntimeError(f"linalg.tensorinv: Expected a strictly positive integer for 'ind', but got {ind}")
    front, back = A.shape[:ind], A.shape[ind:]
    if front.numel() != back.numel():
        raise RuntimeError(f"linalg.tensorinv: Expected sizes {list(front)} and {list(back)} to have equal products")
    return inv(A.reshape(front.numel(), back.numel())).reshape(back + front)


@composite("linalg")
def tensorsolve(A: Tensor, B: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    """The `X` for which `tensordot(A, X, X.ndim) = B`, after `dims` of `A` are moved to its end."""
    if dims:
        A = A.movedim(tuple(dims), tuple(range(A.ndim - len(dims), A.ndim)))
    front, back = A.shape[: B.ndim], A.shape[B.ndim :]
    if front.numel() != back.numel():
        raise RuntimeError(f"linalg.tensorsolve: Expected sizes {list(front)} and {list(back)} to have equal products")
    return solve(A.reshape(front.numel(), back.numel()), B.reshape(-1)).reshape(back)
