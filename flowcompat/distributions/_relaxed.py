"""Continuous stand-ins for discrete distributions, through whose samples gradients can flow."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.distributions import constraints
from flowcompat.distributions._combining import TransformedDistribution
from flowcompat.distributions._discrete import Binary, OverCategories
from flowcompat.distributions.distribution import ExponentialFamily, Shape
from flowcompat.distributions.transforms import ExpTransform, SigmoidTransform
from flowcompat.distributions.utils import (
    clamp_probs,
    lazy_property,
    logits_to_probs,
    probs_to_logits,
    same_as,
)
from flowcompat.nn import functional as F


def _open_uniform(distribution: Any, sample_shape: Shape) -> Tensor:
    return clamp_probs(distribution._param.new_empty(distribution._extended_shape(sample_shape)).uniform_())


class LogitRelaxedBernoulli(Binary):
    """The logit of a `RelaxedBernoulli`."""

    support, has_rsample = constraints.real, True

    def __init__(
        self, temperature: Any, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        self.temperature = temperature
        super().__init__(probs, logits, validate_args)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        noise = probs_to_logits(_open_uniform(self, sample_shape), is_binary=True)
        return (noise + probs_to_logits(self.probs, is_binary=True)) / self.temperature

    def log_prob(self, value: Tensor) -> Tensor:
        gap = self.logits - self._checked(value) * self.temperature
        return flow.as_tensor(self.temperature).log() + gap - 2 * F.softplus(gap)


class ExpRelaxedCategorical(OverCategories):
    """The logarithm of a `RelaxedOneHotCategorical`."""

    support, has_rsample = constraints.real_vector, True

    def __init__(
        self, temperature: Any, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        self.temperature = temperature
        super().__init__(probs, logits, validate_args)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        noise = -(-_open_uniform(self, sample_shape).log()).log()
        return ((self.logits + noise) / self.temperature).log_softmax(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        (classes,) = self.event_shape
        scores = (self.logits - self._checked(value) * self.temperature).log_softmax(-1)
        return scores.sum(-1) + math.lgamma(classes) + (classes - 1) * flow.as_tensor(self.temperature).log()


class _Relaxed(TransformedDistribution):
    has_rsample = True
    temperature = same_as("base_dist.temperature")
    probs, logits = same_as("base_dist.probs"), same_as("base_dist.logits")

    def _validate_parameters(self) -> None:
        """The base distribution has checked them."""


class RelaxedBernoulli(_Relaxed):
    """Numbers between 0 and 1 that become Bernoulli samples as `temperature` falls to zero."""

    arg_constraints, support = Binary.arg_constraints, constraints.unit_interval

    def __init__(
        self, temperature: Any, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        base = LogitRelaxedBernoulli(temperature, probs, logits, validate_args)
        super().__init__(base, SigmoidTransform(), validate_args)


class RelaxedOneHotCategorical(_Relaxed):
    """Probability vectors that become one-hot as `temperature` falls to zero: the Gumbel softmax."""

    arg_constraints, support = OverCategories.arg_constraints, constraints.simplex

    def __init__(
        self, temperature: Any, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        super().__init__(
            ExpRelaxedCategorical(temperature, probs, logits, validate_args), ExpTransform(), validate_args
        )


class ContinuousBernoulli(Binary, ExponentialFamily):
    """A density on the unit interval in proportion to `exp(logits * x)`. Within `lims` of one half, series are used."""

    support, has_rsample = constraints.unit_interval, True

    def __init__(
        self,
        probs: Any = None,
        logits: Any = None,
        lims: tuple[float, float] = (0.499, 0.501),
        validate_args: bool | None = None,
    ) -> None:
        self._lims = lims
        super().__init__(probs, logits, validate_args)
        if probs is not None:
            vars(self)["probs"] = clamp_probs(self.probs)

    @lazy_property
    def probs(self) -> Tensor:
        return clamp_probs(logits_to_probs(self.logits, is_binary=True))

    def _either(self, exact: Callable[[Tensor], Tensor], series: Callable[[Tensor], Tensor]) -> Tensor:
        """A function of the logits, whose closed form divides zero by zero where the density is flat."""
        flat = (self.probs > self._lims[0]) & (self.probs <= self._lims[1])
        return series(self.logits).where(flat, exact(self.logits.masked_fill(flat, 1)))

    @property
    def mean(self) -> Tensor:
        return self._either(lambda t: 0.5 + 0.5 / (t / 2).tanh() - 1 / t, lambda t: 0.5 + t / 12 - t**3 / 720)

    @property
    def variance(self) -> Tensor:
        return self._either(lambda t: t**-2 - (2 * (t / 2).sinh()) ** -2, lambda t: 1 / 12 - t * t / 240)

    @property
    def _log_area(self) -> Tensor:
        return self._either(
            lambda t: t.relu() + (-(-t.abs()).expm1() / t.abs()).log(), lambda t: t / 2 + t * t / 24 - t**4 / 2880
        )

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.icdf(self.probs.new_empty(self._extended_shape(sample_shape)).uniform_())

    def log_prob(self, value: Tensor) -> Tensor:
        return self.logits * self._checked(value) - self._log_area

    def cdf(self, value: Tensor) -> Tensor:
        value = self._checked(value).clamp(0, 1)
        return self._either(lambda t: (t * value).expm1() / t.expm1(), lambda t: value + t * value * (value - 1) / 2)

    def icdf(self, value: Tensor) -> Tensor:
        return self._either(lambda t: (value * t.expm1()).log1p() / t, lambda t: value - t * value * (value - 1) / 2)

    def entropy(self) -> Tensor:
        return self._log_area - self.logits * self.mean
