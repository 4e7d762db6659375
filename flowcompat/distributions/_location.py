"""Distributions over numbers that a location and a scale stretch from one standard shape."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.distributions import constraints
from flowcompat.distributions.distribution import ExponentialFamily, Parametric, Shape
from flowcompat.distributions.utils import (
    same_as,
)

LOG_TAU = math.log(math.tau)


def undefined_like(tensor: Tensor, value: float = math.nan) -> Tensor:
    """A moment that does not exist."""
    return tensor.new_full(tensor.shape, value)


class _LocationScale(Parametric):
    """Subclasses describe the standard shape; here it is shifted and stretched."""

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}
    support: Any = constraints.real
    has_rsample = True
    mean = mode = same_as("loc")
    loc: Tensor
    scale: Tensor
    _draw: Any  # fills an empty tensor
    _standard_log_prob: Any
    _standard_cdf: Any
    _standard_icdf: Any
    _standard_entropy: Any

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        self._take(validate_args, loc=loc, scale=scale)

    def _standardized(self, value: Tensor) -> Tensor:
        return (self._checked(value) - self.loc) / self.scale

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.loc + self._draw(self.loc.new_empty(self._extended_shape(sample_shape))) * self.scale

    def log_prob(self, value: Tensor) -> Tensor:
        return self._standard_log_prob(self._standardized(value)) - self.scale.log()

    def cdf(self, value: Tensor) -> Tensor:
        return self._standard_cdf(self._standardized(value))

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * self._standard_icdf(value)

    def entropy(self) -> Tensor:
        return self._standard_entropy + self.scale.log()


class Normal(_LocationScale, ExponentialFamily):
    """The Gaussian, with mean `loc` and standard deviation `scale`."""

    stddev = same_as("scale")
    variance = property(lambda self: self.scale.square())
    _draw = staticmethod(lambda empty: empty.normal_())
    _standard_log_prob = staticmethod(lambda z: -0.5 * (z * z + LOG_TAU))
    _standard_cdf = staticmethod(lambda z: 0.5 * (1 + (z / math.sqrt(2)).erf()))
    _standard_icdf = staticmethod(lambda p: (2 * p - 1).erfinv() * math.sqrt(2))
    _standard_entropy = 0.5 * (1 + LOG_TAU)


class Cauchy(_LocationScale):
    """The ratio of two normals, with median `loc` and half-width `scale`."""

    mean = property(lambda self: undefined_like(self.loc))
    variance = property(lambda self: undefined_like(self.loc, math.inf))
    _draw = staticmethod(lambda empty: empty.cauchy_())
    _standard_log_prob = staticmethod(lambda z: -math.log(math.pi) - (z * z).log1p())
    _standard_cdf = staticmethod(lambda z: z.atan() / math.pi + 0.5)
    _standard_icdf = staticmethod(lambda p: (math.pi * (p - 0.5)).tan())
    _standard_entropy = math.log(4 * math.pi)


def _laplace_quantile(signed: Tensor) -> Tensor:
    return -signed.sign() * (-signed.abs()).log1p()


class Laplace(_LocationScale):
    """Two exponential tails, back to back at `loc`."""

    variance = property(lambda self: 2 * self.scale.square())
    _draw = staticmethod(lambda empty: _laplace_quantile(empty.uniform_(flow.finfo(empty.dtype).eps - 1, 1)))
    _standard_log_prob = staticmethod(lambda z: -math.log(2) - z.abs())
    _standard_cdf = staticmethod(lambda z: 0.5 - 0.5 * z.sign() * (-z.abs()).expm1())
    _standard_icdf = staticmethod(lambda p: _laplace_quantile(2 * p - 1))
    _standard_entropy = 1 + math.log(2)


class GeneralizedPareto(_LocationScale):
    """The limit of excesses over a threshold `loc`, with a tail as heavy as `concentration`."""

    arg_constraints = {**_LocationScale.arg_constraints, "concentration": constraints.real}
    concentration: Tensor
    _standard_entropy = property(lambda self: self.concentration + 1)

    def __init__(self, loc: Any, scale: Any, concentration: Any, validate_args: bool | None = None) -> None:
        self._take(validate_args, loc=loc, scale=scale, concentration=concentration)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> Any:
        end = (self.loc - self.scale / self.concentration).where(self.concentration < 0, math.inf)
        return constraints.interval(self.loc, end)

    @property
    def mean(self) -> Tensor:
        valid = self.concentration < 1
        return (self.loc + self.scale / (1 - self.concentration.where(valid, 0.0))).where(valid, math.nan)

    @property
    def variance(self) -> Tensor:
        valid = self.concentration < 0.5
        tail = self.concentration.where(valid, 0.0)
        return ((self.scale / (1 - tail)).square() / (1 - 2 * tail)).where(valid, math.nan)

    def _warped(self, function: Callable[[Tensor], Tensor], value: Tensor) -> Tensor:
        """`function(concentration * value) / concentration`, which is `value` in the limit of 0."""
        flat = self.concentration.abs() <= 1e-8
        tail = self.concentration.masked_fill(flat, 1)
        return value.where(flat, function(tail * value) / tail)

    def _draw(self, empty: Tensor) -> Tensor:
        return self._standard_icdf(empty.uniform_())

    def _standard_log_prob(self, z: Tensor) -> Tensor:
        return -(1 + self.concentration) * self._warped(flow.log1p, z)

    def _standard_cdf(self, z: Tensor) -> Tensor:
        return -(-self._warped(flow.log1p, z)).expm1()

    def _standard_icdf(self, p: Tensor) -> Tensor:
        return self._warped(flow.expm1, -(-p).log1p())

    def log_survival_function(self, value: Tensor) -> Tensor:
        """The logarithm of `1 - cdf(value)`."""
        return -self._warped(flow.log1p, self._standardized(value))

    def log_cdf(self, value: Tensor) -> Tensor:
        """The logarithm of `cdf(value)`."""
        return self.cdf(value).log()


class Uniform(Parametric):
    """Even density from `low` up to `high`."""

    has_rsample = True
    low: Tensor
    high: Tensor
    mean = property(lambda self: (self.low + self.high) / 2)
    mode = property(lambda self: undefined_like(self.low))
    variance = property(lambda self: (self.high - self.low).square() / 12)
    support = constraints.dependent_property(
        lambda self: constraints.interval(self.low, self.high), is_discrete=False, event_dim=0
    )

    def __init__(self, low: Any, high: Any, validate_args: bool | None = None) -> None:
        self._take(validate_args, low=low, high=high)

    @property
    def arg_constraints(self) -> dict[str, Any]:
        return {"low": constraints.less_than(self.high), "high": constraints.greater_than(self.low)}

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.icdf(self.low.new_empty(self._extended_shape(sample_shape)).uniform_())

    def log_prob(self, value: Tensor) -> Tensor:
        inside = (self.low <= self._checked(value)) & (value < self.high)
        return inside.to(self.low.dtype).log() - self.entropy()

    def cdf(self, value: Tensor) -> Tensor:
        return ((self._checked(value) - self.low) / (self.high - self.low)).clamp(0, 1)

    def icdf(self, value: Tensor) -> Tensor:
        return self.low + value * (self.high - self.low)

    def entropy(self) -> Tensor:
        return (self.high - self.low).log()


class Exponential(Parametric, ExponentialFamily):
    """The wait for an event that comes at a steady `rate`."""

    arg_constraints = {"rate": constraints.positive}
    support = constraints.nonnegative
    has_rsample = True
    rate: Tensor
    mean = stddev = property(lambda self: 1 / self.rate)
    mode = property(lambda self: flow.zeros_like(self.rate))
    variance = property(lambda self: self.rate**-2)

    def __init__(self, rate: Any, validate_args: bool | None = None) -> None:
        self._take(validate_args, rate=rate)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.rate.new_empty(self._extended_shape(sample_shape)).exponential_() / self.rate

    def log_prob(self, value: Tensor) -> Tensor:
        return self.rate.log() - self.rate * self._checked(value)

    def cdf(self, value: Tensor) -> Tensor:
        return -(-self.rate * self._checked(value)).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return -(-value).log1p() / self.rate

    def entropy(self) -> Tensor:
        return 1 - self.rate.log()


class VonMises(Parametric):
    """Angles gathered around `loc`."""

    arg_constraints = {"loc": constraints.real, "concentration": constraints.positive}
    support = constraints.real
    loc: Tensor
    concentration: Tensor
    mean = mode = same_as("loc")

    def __init__(self, loc: Any, concentration: Any, validate_args: bool | None = None) -> None:
        self._take(validate_args, loc=loc, concentration=concentration)

    @property
    def variance(self) -> Tensor:
        """The circular variance."""
        return 1 - flow.special.i1e(self.concentration) / flow.special.i0e(self.concentration)

    def log_prob(self, value: Tensor) -> Tensor:
        closeness = (self._checked(value) - self.loc).cos() - 1
        return self.concentration * closeness - LOG_TAU - flow.special.i0e(self.concentration).log()

    @flow.no_grad()
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        # Best and Fisher's rejection from a wrapped Cauchy, in float64, with the series of r for small kappa.
        kappa, shape = self.concentration.double(), self._extended_shape(sample_shape)
        tau = 1 + (1 + 4 * kappa.square()).sqrt()
        rho = (tau - (2 * tau).sqrt()) / (2 * kappa)
        r = ((1 + rho.square()) / (2 * rho)).where(kappa >= 1e-5, 1 / kappa + kappa)
        angle, waiting = kappa.new_full(shape, math.nan), r.isfinite().expand(shape)
        while waiting.any():
            turn, height, side = kappa.new_empty((3, *shape)).uniform_()
            z = (math.pi * turn).cos()
            cosine = (1 + r * z) / (r + z)
            c = kappa * (r - cosine)
            accepted = (c * (2 - c) > height) | ((c / height).log() + 1 >= c)
            angle, waiting = ((side - 0.5).sign() * cosine.acos()).where(accepted, angle), waiting & ~accepted
        return ((angle + math.pi + self.loc) % math.tau - math.pi).to(self.loc.dtype)
