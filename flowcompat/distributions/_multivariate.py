"""Correlated normals, and distributions over their covariances."""

from __future__ import annotations

import math
from typing import Any

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.distributions import constraints
from flowcompat.distributions._gamma import Beta, Chi2
from flowcompat.distributions._location import LOG_TAU
from flowcompat.distributions.distribution import ExponentialFamily, Parametric, Shape
from flowcompat.distributions.utils import (
    broadcast_all,
    lazy_property,
    same_as,
    vec_to_tril_matrix,
)
from flowcompat.nn import functional as F


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix @ vector.unsqueeze(-1)).squeeze(-1)


def _identity(like: Tensor) -> Tensor:
    return flow.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def _solve(factor: Tensor, right: Tensor) -> Tensor:
    return flow.linalg.solve_triangular(factor, right, upper=False)


def _half_log_det(factor: Tensor) -> Tensor:
    """Of the matrix that has this Cholesky factor."""
    return factor.diagonal(0, -2, -1).log().sum(-1)


def _whitened_norms(factor: Tensor, vectors: Tensor) -> Tensor:
    """The squared lengths of `factor^-1 @ vector`. Vectors that share a factor are solved for at once."""
    shape = (*flow.broadcast_shapes(factor.shape[:-2], vectors.shape[:-1]), vectors.shape[-1])
    own = len(shape) - factor.ndim + 1
    columns = vectors.expand(shape).reshape((math.prod(shape[:own]), *shape[own:])).movedim(0, -1)
    return _solve(factor, columns).square().sum(-2).movedim(-1, 0).reshape(shape[:-1])


class _Covariant(Parametric):
    """Has a positive definite matrix, given in one of three forms, from which the other two follow."""

    _matrix_constraints = {
        "covariance_matrix": constraints.positive_definite,
        "precision_matrix": constraints.positive_definite,
        "scale_tril": constraints.lower_cholesky,
    }
    has_rsample = True

    def _take_matrix(self, other_batch: Shape, *forms: Tensor | None) -> tuple[Shape, Tensor]:
        """Keep the one form that was given, broadcast; return the batch shape, and that form as it came."""
        given = [(name, form) for name, form in zip(self._matrix_constraints, forms) if form is not None]
        if len(given) != 1:
            raise ValueError("Exactly one of covariance_matrix or precision_matrix or scale_tril may be specified.")
        ((name, matrix),) = given
        if matrix.ndim < 2:
            raise ValueError(f"{name} must be at least two-dimensional, with optional leading batch dimensions")
        batch_shape = flow.broadcast_shapes(other_batch, matrix.shape[:-2])
        self._given = given[0]
        setattr(self, name, matrix.expand((*batch_shape, -1, -1)))
        return batch_shape, matrix

    @lazy_property
    def _unbroadcasted_scale_tril(self) -> Tensor:
        name, matrix = self._given
        if name == "precision_matrix":  # reversing the order makes the factor of the inverse lower triangular too
            return _solve(flow.linalg.cholesky(matrix.flip(-2, -1)).flip(-2, -1).mT, _identity(matrix))
        return matrix if name == "scale_tril" else flow.linalg.cholesky(matrix)

    def _over_batch(self, matrix: Tensor) -> Tensor:
        return matrix.expand((*self.batch_shape, -1, -1))

    @lazy_property
    def scale_tril(self) -> Tensor:
        return self._over_batch(self._unbroadcasted_scale_tril)

    @lazy_property
    def covariance_matrix(self) -> Tensor:
        return self._over_batch(self._unbroadcasted_scale_tril @ self._unbroadcasted_scale_tril.mT)

    @lazy_property
    def precision_matrix(self) -> Tensor:
        inverse = _solve(self._unbroadcasted_scale_tril, _identity(self._unbroadcasted_scale_tril))
        return self._over_batch(inverse.mT @ inverse)


class _Gaussian(_Covariant):
    """Subclasses give `_half_log_det` and `_mahalanobis`, in the way that is cheapest for their covariance."""

    support = constraints.real_vector
    mean = mode = same_as("loc")
    loc: Tensor
    _half_log_det: Any
    _mahalanobis: Any

    def _noise(self, sample_shape: Shape, size: int) -> Tensor:
        return self.loc.new_empty((*sample_shape, *self.batch_shape, size)).normal_()

    def log_prob(self, value: Tensor) -> Tensor:
        distance = self._mahalanobis(self._checked(value) - self.loc)
        return -0.5 * (self.event_shape[0] * LOG_TAU + distance) - self._half_log_det

    def entropy(self) -> Tensor:
        return (0.5 * self.event_shape[0] * (1 + LOG_TAU) + self._half_log_det).expand(self.batch_shape)


class MultivariateNormal(_Gaussian):
    """A normal over vectors, given its covariance, its precision or the covariance's Cholesky factor."""

    arg_constraints = {"loc": constraints.real_vector, **_Covariant._matrix_constraints}
    variance = property(lambda self: self._unbroadcasted_scale_tril.square().sum(-1).expand(self._extended_shape()))
    _half_log_det = property(lambda self: _half_log_det(self._unbroadcasted_scale_tril))

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if loc.ndim < 1:
            raise ValueError("loc must be at least one-dimensional.")
        batch_shape, _ = self._take_matrix(loc.shape[:-1], covariance_matrix, precision_matrix, scale_tril)
        self.loc = loc.expand((*batch_shape, -1))
        super().__init__(batch_shape, loc.shape[-1:], validate_args)

    def _mahalanobis(self, offset: Tensor) -> Tensor:
        return _whitened_norms(self._unbroadcasted_scale_tril, offset)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.loc + _times(self._unbroadcasted_scale_tril, self._noise(sample_shape, self.event_shape[0]))


class LowRankMultivariateNormal(_Gaussian):
    """A normal whose covariance is `cov_factor @ cov_factor.T` plus a diagonal; it costs no more than that rank."""

    arg_constraints = {
        "loc": constraints.real_vector,
        "cov_factor": constraints.independent(constraints.real, 2),
        "cov_diag": constraints.independent(constraints.positive, 1),
    }
    _batched = tuple(_Covariant._matrix_constraints)
    variance = property(lambda self: self.cov_factor.square().sum(-1) + self.cov_diag)
    _half_log_det = property(lambda self: _half_log_det(self._capacitance_tril) + 0.5 * self._diagonal.log().sum(-1))

    def __init__(self, loc: Tensor, cov_factor: Tensor, cov_diag: Tensor, validate_args: bool | None = None) -> None:
        event = loc.shape[-1:]
        if not event or cov_factor.shape[-2:-1] != event or cov_diag.shape[-1:] != event:
            shapes = f"{loc.shape}, {cov_factor.shape} and {cov_diag.shape}"
            raise ValueError(f"loc, cov_factor and cov_diag must end in (n), (n, rank) and (n), but are {shapes}")
        try:
            batch = flow.broadcast_shapes(loc.shape[:-1], cov_factor.shape[:-2], cov_diag.shape[:-1])
        except RuntimeError as error:
            raise ValueError(f"Incompatible batch shapes of loc, cov_factor and cov_diag: {error}") from None
        self.loc, self.cov_diag = loc.expand((*batch, -1)), cov_diag.expand((*batch, -1))
        self.cov_factor = cov_factor.expand((*batch, -1, -1))
        self._factor, self._diagonal = cov_factor, cov_diag
        super().__init__(batch, event, validate_args)
        # Woodbury's identity leaves only this small matrix to factor.
        self._projection = cov_factor.mT / cov_diag.unsqueeze(-2)
        self._capacitance_tril = flow.linalg.cholesky(self._projection @ cov_factor + _identity(cov_factor))

    @lazy_property
    def _unbroadcasted_scale_tril(self) -> Tensor:
        return flow.linalg.cholesky(self._factor @ self._factor.mT + self._diagonal.diag_embed())

    def _mahalanobis(self, offset: Tensor) -> Tensor:
        explained = _whitened_norms(self._capacitance_tril, _times(self._projection, offset))
        return (offset.square() / self._diagonal).sum(-1) - explained

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        shared = _times(self._factor, self._noise(sample_shape, self._factor.shape[-1]))
        return self.loc + shared + self._diagonal.sqrt() * self._noise(sample_shape, self.event_shape[0])


def gaussian_divergence(p: Any, q: Any) -> Tensor:
    """The KL divergence between two multivariate normals, each full or of low rank."""
    if p.event_shape != q.event_shape:
        raise ValueError(f"KL-divergence between normals of event shapes {p.event_shape} and {q.event_shape}")
    low_rank = isinstance(p, LowRankMultivariateNormal)
    root = p._factor if low_rank else p._unbroadcasted_scale_tril
    batch = flow.broadcast_shapes(p.batch_shape, q.batch_shape)
    trace = q._mahalanobis(root.expand((*batch, -1, -1)).movedim(-1, 0)).sum(0)
    if low_rank and isinstance(q, LowRankMultivariateNormal):
        precisions = 1 / q._diagonal - _solve(q._capacitance_tril, q._projection).square().sum(-2)
        trace = trace + (precisions * p._diagonal).sum(-1)
    elif low_rank:
        trace = trace + (q.precision_matrix.diagonal(0, -2, -1) * p._diagonal).sum(-1)
    return q._half_log_det - p._half_log_det + 0.5 * (trace + q._mahalanobis(q.loc - p.loc) - p.event_shape[0])


class Wishart(_Covariant, ExponentialFamily):
    """The scatter matrix of `df` samples from a normal around zero with the given covariance."""

    support = constraints.positive_definite
    mean = property(lambda self: self.df[..., None, None] * self.covariance_matrix)
    _size = property(lambda self: self.event_shape[0])
    _halves = property(lambda self: (self.df[..., None] - flow.arange(self._size, device=self.df.device)) / 2)

    def __init__(
        self,
        df: Any,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        batch_shape, matrix = self._take_matrix(
            getattr(df, "shape", ()), covariance_matrix, precision_matrix, scale_tril
        )
        self.df = (df if isinstance(df, Tensor) else matrix.new_tensor(df)).expand(batch_shape)
        if (self.df <= matrix.shape[-1] - 1).any():
            raise ValueError(f"Value of df={df} expected to be greater than ndim - 1 = {matrix.shape[-1] - 1}.")
        super().__init__(batch_shape, matrix.shape[-2:], validate_args)

    @property
    def arg_constraints(self) -> dict[str, Any]:
        return {**self._matrix_constraints, "df": constraints.greater_than(self._size - 1)}

    @property
    def mode(self) -> Tensor:
        excess = self.df - self._size - 1
        return excess.where(excess > 0, math.nan)[..., None, None] * self.covariance_matrix

    @property
    def variance(self) -> Tensor:
        diagonal = self.covariance_matrix.diagonal(0, -2, -1)
        return self.df[..., None, None] * (
            self.covariance_matrix.square() + diagonal[..., None] * diagonal[..., None, :]
        )

    @property
    def _log_volume(self) -> Tensor:
        spread = self.df * (self._size * math.log(2) / 2 + _half_log_det(self._unbroadcasted_scale_tril))
        return spread + (self.df / 2).mvlgamma(self._size)

    _natural_params = property(lambda self: (-self.precision_matrix / 2, (self.df - self._size - 1) / 2))

    def _log_normalizer(self, x: Tensor, y: Tensor) -> Tensor:
        half_df = y + (self._size + 1) / 2
        return half_df.mvlgamma(self._size) - half_df * flow.linalg.slogdet(-x)[1]

    def _bartlett(self, sample_shape: Shape) -> Tensor:
        diagonal = Chi2(2 * self._halves, validate_args=False).rsample(sample_shape).sqrt()
        below = diagonal.new_empty((*diagonal.shape[:-1], math.comb(self._size, 2))).normal_()
        noise = diagonal.clamp(min=flow.finfo(diagonal.dtype).eps).diag_embed() + vec_to_tril_matrix(below, -1)
        factor = self._unbroadcasted_scale_tril @ noise
        return factor @ factor.mT

    def rsample(self, sample_shape: Shape = (), max_try_correction: int | None = None) -> Tensor:
        """Draw samples; one that rounding made singular is drawn again, up to `max_try_correction` times."""
        sample = self._bartlett(sample_shape)
        for _ in range(10 if max_try_correction is None else max_try_correction):
            valid = self.support.check(sample)
            if valid.all():
                break
            sample = sample.where(valid[..., None, None], self._bartlett(sample_shape))
        return sample

    def log_prob(self, value: Tensor) -> Tensor:
        log_det = flow.linalg.slogdet(self._checked(value))[1]
        trace = (self.precision_matrix * value.mT).sum((-2, -1))
        return (self.df - self._size - 1) / 2 * log_det - trace / 2 - self._log_volume

    def entropy(self) -> Tensor:
        scale = self._size * math.log(2) + 2 * _half_log_det(self._unbroadcasted_scale_tril)
        mean_log_det = self._halves.digamma().sum(-1) + scale
        return self._log_volume - (self.df - self._size - 1) / 2 * mean_log_det + self.df * self._size / 2


class LKJCholesky(Parametric):
    """Cholesky factors of correlation matrices, whose density goes as the determinant to `concentration - 1`."""

    arg_constraints = {"concentration": constraints.positive}
    support = constraints.corr_cholesky
    _rows = property(lambda self: flow.arange(self.dim, device=self.concentration.device).to(self.concentration.dtype))

    def __init__(self, dim: int, concentration: Any = 1.0, validate_args: bool | None = None) -> None:
        if dim < 2:
            raise ValueError(f"Expected dim to be an integer greater than or equal to 2. Found dim={dim}.")
        self.dim, (self.concentration,) = dim, broadcast_all(concentration)
        super().__init__(self.concentration.shape, (dim, dim), validate_args)

    @flow.no_grad()
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        # The onion method: each row's part below the diagonal has a beta squared length, and any direction.
        inner = (self._rows - 1).clamp(min=0)
        lengths = Beta((inner + 1) / 2, self.concentration[..., None] + (self.dim - 2 - inner) / 2).sample(sample_shape)
        directions = F.normalize(lengths.new_empty(self._extended_shape(sample_shape)).normal_().tril(-1), dim=-1)
        below = lengths.sqrt()[..., None] * directions
        return below + (1 - below.square().sum(-1)).clamp(min=flow.finfo(below.dtype).tiny).sqrt().diag_embed()

    def log_prob(self, value: Tensor) -> Tensor:
        rows, concentration = self._rows[1:], self.concentration[..., None]
        powers = 2 * concentration - 3 + self.dim - rows
        half = concentration + (self.dim - 1) / 2
        volume = rows / 2 * math.log(math.pi) + (half - rows / 2).lgamma() - half.lgamma()
        return (powers * self._checked(value).diagonal(0, -2, -1)[..., 1:].log() - volume).sum(-1)
