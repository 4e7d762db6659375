"""Leading singular vectors by random projection (Halko, Martinsson and Tropp, 2009)."""

from __future__ import annotations

from flowcompat._core.dispatch import composite
from flowcompat._core.tensor import Tensor
from flowcompat._operators.linalg.qr import qr
from flowcompat._operators.linalg.spectral import svd
from flowcompat._operators.linalg.support import check_matrices, check_shape


@composite("torch")
def svd_lowrank(A: Tensor, q: int | None = 6, niter: int | None = 2, M: Tensor | None = None) -> tuple[Tensor, ...]:
    """Estimates of the first `q` columns of `U`, `S` and `V` for `A - M`, improved by `niter` power iterations."""
    check_matrices("svd_lowrank", A)
    A = A if M is None else A - M
    if A.shape[-2] < A.shape[-1]:
        return svd_lowrank(A.mH, q, niter)[::-1]
    basis = qr(A @ A.new_empty(A.shape[-1], 6 if q is None else q).normal_()).Q
    for _ in range(2 if niter is None else niter):
        basis = qr(A @ qr(A.mH @ basis).Q).Q
    U, S, Vh = svd(basis.mH @ A, full_matrices=False)
    return basis @ U, S, Vh.mH


@composite("torch")
def pca_lowrank(A: Tensor, q: int | None = None, center: bool = True, niter: int = 2) -> tuple[Tensor, ...]:
    """`svd_lowrank` of samples in rows, less their mean if `center`. The columns of `V` are the principal axes."""
    check_shape("pca_lowrank", A)
    most = min(A.shape[-2:])
    if q is not None and not 0 <= q <= most:
        raise ValueError(f"q(={q}) must be non-negative integer and not greater than min(m, n)={most}")
    if niter < 0:
        raise ValueError(f"niter(={niter}) must be non-negative integer")
    return svd_lowrank(A, min(6, most) if q is None else q, niter, A.mean(-2, keepdim=True) if center else None)
