"""The gamma distribution, and those whose samples are ratios of gamma samples."""

from __future__ import annotations

import math
from typing import Any

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.distributions import constraints
from flowcompat.distributions.distribution import ExponentialFamily, Parametric, Shape
from flowcompat.distributions.utils import (
    broadcast_all,
    same_as,
)
from flowcompat.nn import functional as F


def log_beta(a: Tensor, b: Tensor) -> Tensor:
    """The logarithm of Euler's beta function."""
    return a.lgamma() + b.lgamma() - (a + b).lgamma()


def _off_zero(value: Tensor) -> Tensor:
    """Lift a sample that underflowed, without changing its gradient."""
    return value + (value.clamp(min=flow.finfo(value.dtype).tiny) - value).nan_to_num(0.0).detach()


class Gamma(Parametric, ExponentialFamily):
    """The wait for `concentration` events that come at a steady `rate`."""

    arg_constraints = {"concentration": constraints.positive, "rate": constraints.positive}
    support = constraints.nonnegative
    has_rsample = True
    concentration: Tensor
    rate: Tensor
    mean = property(lambda self: self.concentration / self.rate)
    mode = property(lambda self: ((self.concentration - 1) / self.rate).clamp(min=0))
    variance = property(lambda self: self.concentration / self.rate.square())

    def __init__(self, concentration: Any, rate: Any, validate_args: bool | None = None) -> None:
        self._take(validate_args, concentration=concentration, rate=rate)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return _off_zero(
            flow._standard_gamma(self.concentration.expand(self._extended_shape(sample_shape))) / self.rate
        )

    def log_prob(self, value: Tensor) -> Tensor:
        shape, rate = self.concentration, self.rate
        value = self._checked(flow.as_tensor(value, dtype=rate.dtype, device=rate.device))
        return shape.xlogy(rate) + (shape - 1).xlogy(value) - rate * value - shape.lgamma()

    def cdf(self, value: Tensor) -> Tensor:
        return flow.special.gammainc(self.concentration, self.rate * self._checked(value))

    def entropy(self) -> Tensor:
        shape = self.concentration
        return shape - self.rate.log() + shape.lgamma() + (1 - shape) * shape.digamma()


class Chi2(Gamma):
    """The sum of `df` squared standard normals."""

    arg_constraints = {"df": constraints.positive}
    df = property(lambda self: 2 * self.concentration)
    _batched = ("concentration", "rate")

    def __init__(self, df: Any, validate_args: bool | None = None) -> None:
        super().__init__(0.5 * df, 0.5, validate_args)


class Dirichlet(Parametric, ExponentialFamily):
    """Probability vectors, with `concentration` as the pseudo-count of each entry."""

    arg_constraints = {"concentration": constraints.independent(constraints.positive, 1)}
    support = constraints.simplex
    has_rsample = True
    mean = property(lambda self: self.concentration / self._total)
    variance = property(lambda self: self.mean * (1 - self.mean) / (self._total + 1))
    _total = property(lambda self: self.concentration.sum(-1, keepdim=True))
    _mean_log = property(lambda self: self.concentration.digamma() - self._total.digamma())
    _log_volume = property(lambda self: self.concentration.lgamma().sum(-1) - self.concentration.sum(-1).lgamma())

    def __init__(self, concentration: Tensor, validate_args: bool | None = None) -> None:
        if concentration.ndim < 1:
            raise ValueError("`concentration` parameter must be at least one-dimensional.")
        self.concentration = concentration
        super().__init__(concentration.shape[:-1], concentration.shape[-1:], validate_args)

    @property
    def mode(self) -> Tensor:
        excess = (self.concentration - 1).clamp(min=0)
        peak = excess / excess.sum(-1, keepdim=True)
        corner = F.one_hot(peak.argmax(-1), peak.shape[-1]).to(peak.dtype)
        return corner.where((self.concentration < 1).all(-1, keepdim=True), peak)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return flow._sample_dirichlet(self.concentration.expand(self._extended_shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.concentration - 1).xlogy(self._checked(value)).sum(-1) - self._log_volume

    def entropy(self) -> Tensor:
        return self._log_volume - ((self.concentration - 1) * self._mean_log).sum(-1)


class Beta(Parametric, ExponentialFamily):
    """A probability, with pseudo-counts `concentration1` for and `concentration0` against."""

    arg_constraints = {"concentration1": constraints.positive, "concentration0": constraints.positive}
    support = constraints.unit_interval
    has_rsample = True
    _inner = ("_dirichlet",)
    concentration1 = property(lambda self: self._dirichlet.concentration[..., 0])
    concentration0 = property(lambda self: self._dirichlet.concentration[..., 1])
    mean = property(lambda self: self._dirichlet.mean[..., 0])
    mode = property(lambda self: self._dirichlet.mode[..., 0])
    variance = property(lambda self: self._dirichlet.variance[..., 0])

    def __init__(self, concentration1: Any, concentration0: Any, validate_args: bool | None = None) -> None:
        self._dirichlet = Dirichlet(flow.stack(broadcast_all(concentration1, concentration0), -1), validate_args=False)
        super().__init__(self._dirichlet.batch_shape, validate_args=validate_args)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self._dirichlet.rsample(sample_shape)[..., 0]

    def log_prob(self, value: Tensor) -> Tensor:
        return self._dirichlet.log_prob(flow.stack([self._checked(value), 1 - value], -1))

    def entropy(self) -> Tensor:
        return self._dirichlet.entropy()


class StudentT(Parametric):
    """A normal whose variance is itself estimated, with `df` degrees of freedom."""

    arg_constraints = {"df": constraints.positive, "loc": constraints.real, "scale": constraints.positive}
    support = constraints.real
    has_rsample = True
    df: Tensor
    loc: Tensor
    scale: Tensor
    mean = property(lambda self: self.loc.where(self.df > 1, math.nan))
    mode = same_as("loc")
    _log_width = property(
        lambda self: self.scale.log() + self.df.log() / 2 + log_beta(self.df / 2, self.df.new_tensor(0.5))
    )

    def __init__(self, df: Any, loc: Any = 0.0, scale: Any = 1.0, validate_args: bool | None = None) -> None:
        self._take(validate_args, df=df, loc=loc, scale=scale)

    @property
    def variance(self) -> Tensor:
        finite = self.scale.square() * self.df / (self.df - 2).where(self.df > 2, 1.0)
        return finite.where(self.df > 2, math.inf).where(self.df > 1, math.nan)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        normal = self.df.new_empty(self._extended_shape(sample_shape)).normal_()
        spread = Chi2(self.df, validate_args=False).rsample(sample_shape) / self.df
        return self.loc + self.scale * normal * spread.rsqrt()

    def log_prob(self, value: Tensor) -> Tensor:
        z = (self._checked(value) - self.loc) / self.scale
        return -(self.df + 1) / 2 * (z * z / self.df).log1p() - self._log_width

    def entropy(self) -> Tensor:
        half = self.df / 2
        return self._log_width + (half + 0.5) * ((half + 0.5).digamma() - half.digamma())


class FisherSnedecor(Parametric):
    """The F distribution: the ratio of two variance estimates."""

    arg_constraints = {"df1": constraints.positive, "df2": constraints.positive}
    support = constraints.positive
    has_rsample = True
    df1: Tensor
    df2: Tensor
    mean = property(lambda self: self.df2 / (self.df2 - 2).where(self.df2 > 2, math.nan))
    mode = property(lambda self: (self.df1 - 2).where(self.df1 > 2, math.nan) / self.df1 * self.df2 / (self.df2 + 2))

    def __init__(self, df1: Any, df2: Any, validate_args: bool | None = None) -> None:
        self._take(validate_args, df1=df1, df2=df2)

    @property
    def variance(self) -> Tensor:
        return (
            2 * self.mean.square() * (self.df1 + self.df2 - 2) / self.df1 / (self.df2 - 4).where(self.df2 > 4, math.nan)
        )

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        above, below = (Gamma(df / 2, df, validate_args=False).rsample(sample_shape) for df in (self.df1, self.df2))
        return _off_zero(above / below)

    def log_prob(self, value: Tensor) -> Tensor:
        a, b, ratio = self.df1 / 2, self.df2 / 2, self.df1 / self.df2
        return (
            a * ratio.log() + (a - 1) * self._checked(value).log() - (a + b) * (ratio * value).log1p() - log_beta(a, b)
        )
