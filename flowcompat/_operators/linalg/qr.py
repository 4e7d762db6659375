"""The QR factorisation, and products of Householder reflections."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from flowcompat._core.backend import Array
from flowcompat._core.dispatch import composite, return_type
from flowcompat._core.primitive import Spec, primitive
from flowcompat._core.tensor import Tensor
from flowcompat._operators.joining import cat
from flowcompat._operators.linalg.support import (
    by_columns,
    check_matrices,
    check_shape,
    diagonal_of,
    each_matrix,
    lapack,
    without_gradient,
)
from flowcompat._operators.linalg.triangular import solve_triangular

_Qr = return_type("linalg_qr", "Q", "R")
_Geqrf = return_type("geqrf", "a", "tau")


def _qr_rule(A: Tensor, mode: str) -> tuple[Spec, Spec]:
    *batch, rows, columns = A.shape
    inner = rows if mode == "complete" else min(rows, columns)
    return by_columns((*batch, rows, inner), A.dtype), by_columns((*batch, inner, columns), A.dtype)


def _qr_gradient(grad: Sequence[Tensor], result: Sequence[Tensor]) -> Tensor:
    (of_Q, of_R), (Q, R) = grad, result
    size = R.shape[-2]
    if size > R.shape[-1]:
        raise RuntimeError(
            "linalg.qr: The QR decomposition is not differentiable when mode='complete' and nrows > ncols."
        )
    # Columns beyond the square block are just Qᴴ times those of A.
    of_Q = of_Q + Q @ (R[..., size:] @ of_R[..., size:].mH)
    inner = (of_R[..., :size] @ R[..., :size].mH - Q.mH @ of_Q).triu()
    inner = inner + inner.mH - diagonal_of(inner).real.diag_embed()
    square = solve_triangular(R[..., :size].mH, of_Q + Q @ inner, upper=False, left=False)
    return cat([square, Q @ of_R[..., size:]], -1)


@primitive(_qr_rule, "LinalgQrBackward0", {"A": _qr_gradient})
def _qr(xp: Any, A: Array, mode: str) -> Any:
    return tuple(xp.linalg.qr(A, mode))


@composite("linalg")
def qr(A: Tensor, mode: str = "reduced") -> Any:
    """Orthonormal columns `Q` and an upper triangle `R` whose product is `A`. In mode "r", `Q` is empty."""
    check_matrices("linalg.qr", A)
    if mode not in ("reduced", "complete", "r"):
        raise RuntimeError(f"qr received unrecognized mode '{mode}' but expected one of 'reduced', 'r', or 'complete'")
    Q, R = _qr(A, "complete" if mode == "complete" else "reduced")
    return _Qr((A.new_empty(0) if mode == "r" else Q, R))


@composite("torch", "Tensor", name="qr")
def _qr_by_flag(input: Tensor, some: bool = True) -> Any:
    """`linalg.qr`, reduced if `some` and complete otherwise."""
    return qr(input, "reduced" if some else "complete")


@primitive(
    lambda A: (by_columns(A.shape, A.dtype), Spec((*A.shape[:-2], min(A.shape[-2:])), A.dtype)),
    "GeqrfBackward0",
    without_gradient("geqrf"),
)
def _geqrf(xp: Any, A: Array) -> Any:
    return each_matrix(xp, lapack("geqrf", A), [A], [(A.shape[-2:], A.dtype), ((min(A.shape[-2:]),), A.dtype)])


@composite("torch", "Tensor")
def geqrf(input: Tensor) -> Any:
    """`R`, with the reflections that make `Q` packed below it, and their scales."""
    check_matrices("geqrf", input)
    return _Geqrf(_geqrf(input))


def _reflect(name: str, packed: Tensor, tau: Tensor, B: Tensor, adjoint: bool) -> Tensor:
    """`Q B` or `Qᴴ B`. A product of reflections is `I - V T Vᴴ` for a triangular `T`, so no loop is needed."""
    if tau.dtype is not packed.dtype or tau.ndim != packed.ndim - 1 or tau.shape[:-1] != packed.shape[:-2]:
        raise RuntimeError(
            f"{name}: Expected tau to have the dtype and batch dimensions of the input ({packed.dtype}, "
            f"{list(packed.shape[:-2])}) and one more, but got {tau.dtype} of shape {list(tau.shape)}"
        )
    rows, count = packed.shape[-2], tau.shape[-1]
    if count > min(packed.shape[-2:]):
        raise RuntimeError(f"{name}: there are {count} reflections in tau, but the input is {list(packed.shape)}")
    V = packed[..., :count].tril(-1) + packed.new_ones(rows, count).tril().triu()
    scales = (tau.conj() if adjoint else tau).unsqueeze(-1)
    return B - V @ solve_triangular(scales * (V.mH @ V), scales * (V.mH @ B), upper=not adjoint, unitriangular=True)


@composite("linalg")
def householder_product(A: Tensor, tau: Tensor) -> Tensor:
    """The first columns of the `Q` that `geqrf` packed."""
    check_matrices("linalg.householder_product", A)
    if A.shape[-2] < A.shape[-1]:
        raise RuntimeError(
            "linalg.householder_product: input.shape[-2] must be greater than or equal to input.shape[-1]"
        )
    return _reflect("linalg.householder_product", A, tau, A.new_ones(A.shape[-2:]).tril().triu(), False)


@composite("torch", "Tensor")
def orgqr(input: Tensor, input2: Tensor) -> Tensor:
    """`linalg.householder_product`."""
    return householder_product(input, input2)


@composite("torch", "Tensor")
def ormqr(input: Tensor, input2: Tensor, input3: Tensor, left: bool = True, transpose: bool = False) -> Tensor:
    """Multiply `input3` by the `Q` that `geqrf` packed, or by `Qᴴ` if `transpose`."""
    check_matrices("ormqr", input)
    check_shape("ormqr", input3)
    if input3.shape[:-2] != input.shape[:-2] or input3.shape[-2 if left else -1] != input.shape[-2]:
        raise RuntimeError(f"ormqr: reflections of shape {list(input.shape)} do not fit other, {list(input3.shape)}")
    if left:
        return _reflect("ormqr", input, input2, input3, transpose)
    return _reflect("ormqr", input, input2, input3.mH, not transpose).mH
