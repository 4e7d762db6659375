"""Transforms of whole vectors and matrices."""

from __future__ import annotations

import math

import flowcompat as flow
from flowcompat._core.geometry import Size
from flowcompat._core.tensor import Tensor
from flowcompat.distributions import constraints
from flowcompat.distributions._transforms.base import Fixed, Transform, check_rank
from flowcompat.distributions._transforms.elementwise import open_sigmoid
from flowcompat.distributions.distribution import Shape
from flowcompat.distributions.utils import (
    triangle_size,
    tril_matrix_to_vec,
    vec_to_tril_matrix,
)
from flowcompat.nn import functional as F


class ReshapeTransform(Transform):
    """Gives the rightmost dimensions, `in_shape`, the shape `out_shape`."""

    bijective = True

    def __init__(self, in_shape: Shape, out_shape: Shape, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.in_shape, self.out_shape = Size(in_shape), Size(out_shape)
        if self.in_shape.numel() != self.out_shape.numel():
            raise ValueError(f"in_shape, out_shape have different numbers of elements: {in_shape}, {out_shape}")
        self.domain = constraints.independent(constraints.real, len(in_shape))
        self.codomain = constraints.independent(constraints.real, len(out_shape))

    @staticmethod
    def _replace_end(shape: Shape, old: Shape, new: Shape) -> Shape:
        check_rank(shape, len(old))
        cut = len(shape) - len(old)
        if tuple(shape[cut:]) != old:
            raise ValueError(f"Shape mismatch: expected {old} but got {shape[cut:]}")
        return Size((*shape[:cut], *new))

    def forward_shape(self, shape: Shape) -> Shape:
        return self._replace_end(shape, self.in_shape, self.out_shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self._replace_end(shape, self.out_shape, self.in_shape)

    def _call(self, x: Tensor) -> Tensor:
        return x.reshape(self.forward_shape(x.shape))

    def _inverse(self, y: Tensor) -> Tensor:
        return y.reshape(self.inverse_shape(y.shape))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x.new_zeros(self._replace_end(x.shape, self.in_shape, ()))


class SoftmaxTransform(Fixed):
    """Onto the simplex by `softmax`, which is not one to one."""

    domain, codomain = constraints.real_vector, constraints.simplex

    def _call(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()


class StickBreakingTransform(Fixed):
    """One to one onto the simplex: each number says how much of what is left the next entry takes."""

    bijective, domain, codomain = True, constraints.real_vector, constraints.simplex

    @staticmethod
    def _bias(like: Tensor) -> Tensor:
        """What makes zeros break the stick evenly."""
        return flow.arange(like.shape[-1], 0, -1, dtype=like.dtype, device=like.device).log()

    def _call(self, x: Tensor) -> Tensor:
        shares = open_sigmoid(x - self._bias(x))
        return F.pad(shares, (0, 1), value=1) * F.pad((1 - shares).cumprod(-1), (1, 0), value=1)

    def _inverse(self, y: Tensor) -> Tensor:
        taken = y[..., :-1]
        left = (1 - taken.cumsum(-1)).clamp(min=flow.finfo(y.dtype).tiny)
        return taken.log() - left.log() + self._bias(taken)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (F.logsigmoid(self._bias(x) - x) + y[..., :-1].log()).sum(-1)

    def forward_shape(self, shape: Shape) -> Shape:
        check_rank(shape, 1)
        return Size((*shape[:-1], shape[-1] + 1))

    def inverse_shape(self, shape: Shape) -> Shape:
        check_rank(shape, 1)
        return Size((*shape[:-1], shape[-1] - 1))


class LowerCholeskyTransform(Fixed):
    """Keeps a matrix's lower triangle, and takes the exponential of its diagonal."""

    domain, codomain = constraints.independent(constraints.real, 2), constraints.lower_cholesky

    def _call(self, x: Tensor) -> Tensor:
        return x.tril(-1) + x.diagonal(0, -2, -1).exp().diag_embed()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.tril(-1) + y.diagonal(0, -2, -1).log().diag_embed()


class PositiveDefiniteTransform(Fixed):
    """The matrix whose Cholesky factor `LowerCholeskyTransform` gives."""

    domain, codomain = LowerCholeskyTransform.domain, constraints.positive_definite

    def _call(self, x: Tensor) -> Tensor:
        factor = LowerCholeskyTransform()(x)
        return factor @ factor.mT

    def _inverse(self, y: Tensor) -> Tensor:
        return LowerCholeskyTransform().inv(flow.linalg.cholesky(y))


class CorrCholeskyTransform(Fixed):
    """One to one from vectors to the Cholesky factors of correlation matrices, by breaking each row's unit length."""

    bijective, domain, codomain = True, constraints.real_vector, constraints.corr_cholesky

    @staticmethod
    def _length_left(y: Tensor) -> Tensor:
        """For each entry below the diagonal, the squared length that the entries before it leave of its row."""
        return tril_matrix_to_vec(1 - F.pad(y[..., :-1].square().cumsum(-1), (1, 0)), -1)

    def _call(self, x: Tensor) -> Tensor:
        eps = flow.finfo(x.dtype).eps
        shares = vec_to_tril_matrix(x.tanh().clamp(eps - 1, 1 - eps), -1)
        left = F.pad((1 - shares[..., :-1].square()).sqrt().cumprod(-1), (1, 0), value=1)
        return (shares + flow.eye(shares.shape[-1], dtype=x.dtype, device=x.device)) * left

    def _inverse(self, y: Tensor) -> Tensor:
        return (tril_matrix_to_vec(y, -1) / self._length_left(y).sqrt()).atanh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (0.5 * self._length_left(y).log() + 2 * (math.log(2) - x - F.softplus(-2 * x))).sum(-1)

    def forward_shape(self, shape: Shape) -> Shape:
        check_rank(shape, 1)
        size = triangle_size(shape[-1], -1)
        return Size((*shape[:-1], size, size))

    def inverse_shape(self, shape: Shape) -> Shape:
        check_rank(shape, 2)
        if shape[-2] != shape[-1]:
            raise ValueError(f"Input is not square: {tuple(shape)}")
        return Size((*shape[:-2], math.comb(shape[-1], 2)))
