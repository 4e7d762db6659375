"""Distributions over counts and categories."""

from __future__ import annotations

import math
from typing import Any

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.distributions import constraints
from flowcompat.distributions._gamma import Gamma
from flowcompat.distributions.distribution import Distribution, ExponentialFamily, Parametric, Shape
from flowcompat.distributions.utils import (
    broadcast_all,
    lazy_property,
    logits_to_probs,
    probs_to_logits,
    same_as,
)
from flowcompat.nn import functional as F


def one_of(probs: Any, logits: Any) -> dict[str, Any]:
    """Whichever of the two was given, by name."""
    if (probs is None) == (logits is None):
        raise ValueError("Either `probs` or `logits` must be specified, but not both.")
    return {"logits": logits} if probs is None else {"probs": probs}


class Binary(Parametric):
    """Built on a chance of success, which is given as `probs` or as `logits`; the other follows."""

    arg_constraints: Any = {"probs": constraints.unit_interval, "logits": constraints.real}
    param_shape = same_as("batch_shape")
    _param = property(lambda self: vars(self).get("probs", vars(self).get("logits")))

    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        self._take(validate_args, **one_of(probs, logits))

    @lazy_property
    def probs(self) -> Tensor:
        return logits_to_probs(self.logits, is_binary=True)

    @lazy_property
    def logits(self) -> Tensor:
        return probs_to_logits(self.probs, is_binary=True)

    def _log_chance(self, successes: Any, failures: Any) -> Tensor:
        """The log-probability of one sequence with these counts. A count of 0 cancels an infinite logit."""
        terms = [(successes, F.logsigmoid(self.logits)), (failures, F.logsigmoid(-self.logits))]
        won, lost = (count * log.masked_fill(log.isinf() & (count == 0), 0) for count, log in terms)
        return won + lost


def _enumerated(values: Tensor, distribution: Distribution, expand: bool) -> Tensor:
    """Put the batch dimensions between the first dimension of `values` and the rest."""
    batch = distribution.batch_shape
    values = values.reshape((len(values), *[1] * len(batch), *values.shape[1:]))
    return values.expand(distribution._extended_shape([len(values)])) if expand else values


def _count_to(end: int, like: Tensor) -> Tensor:
    return flow.arange(end, dtype=like.dtype, device=like.device)


class Bernoulli(Binary, ExponentialFamily):
    """One with probability `probs`, and otherwise zero."""

    support = constraints.boolean
    has_enumerate_support = True
    mean = same_as("probs")
    mode = property(lambda self: (self.probs > 0.5).to(self.probs.dtype).masked_fill(self.probs == 0.5, math.nan))
    variance = property(lambda self: self.probs * (1 - self.probs))

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return flow.bernoulli(self.probs.detach().expand(self._extended_shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._checked(value).to(self.logits.dtype)
        return self._log_chance(value, 1 - value)

    def entropy(self) -> Tensor:
        return -self._log_chance(self.probs, 1 - self.probs)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return _enumerated(_count_to(2, self._param), self, expand)


class Geometric(Binary):
    """The number of failures before the first success."""

    support = constraints.nonnegative_integer
    mean = property(lambda self: 1 / self.probs - 1)
    mode = property(lambda self: flow.zeros_like(self.probs))
    variance = property(lambda self: self.mean / self.probs)

    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        super().__init__(probs, logits, validate_args)
        if self._validate_args and probs is not None and not (self.probs > 0).all():
            raise ValueError(f"Expected parameter probs of {self!r} to be positive but found invalid values")

    @flow.no_grad()
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        uniform = self.probs.new_empty(self._extended_shape(sample_shape)).uniform_(
            flow.finfo(self.probs.dtype).tiny, 1
        )
        return (uniform.log() / (-self.probs).log1p()).floor()

    def log_prob(self, value: Tensor) -> Tensor:
        certain = (self.probs == 1) & (self._checked(value) == 0)
        return value * (-self.probs.where(~certain, 0.0)).log1p() + self.probs.log()

    def entropy(self) -> Tensor:
        return -self._log_chance(self.probs, 1 - self.probs) / self.probs


class _Trials(Binary):
    total_count: Tensor

    def __init__(
        self, total_count: Any, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        ((name, chance),) = one_of(probs, logits).items()
        count, chance = broadcast_all(total_count, chance if isinstance(chance, Tensor) else flow.tensor(float(chance)))
        self._take(validate_args, total_count=count.type_as(chance), **{name: chance})


class Binomial(_Trials):
    """The number of successes in `total_count` trials."""

    arg_constraints = {"total_count": constraints.nonnegative_integer, **Binary.arg_constraints}
    support = constraints.dependent_property(
        lambda self: constraints.integer_interval(0, self.total_count), is_discrete=True, event_dim=0
    )
    has_enumerate_support = True
    mean = property(lambda self: self.total_count * self.probs)
    mode = property(lambda self: ((self.total_count + 1) * self.probs).floor().minimum(self.total_count))
    variance = property(lambda self: self.mean * (1 - self.probs))

    def __init__(
        self, total_count: Any = 1, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        super().__init__(total_count, probs, logits, validate_args)

    @flow.no_grad()
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        return flow.binomial(self.total_count.expand(shape), self.probs.expand(shape))

    def log_prob(self, value: Tensor) -> Tensor:
        failures = self.total_count - self._checked(value)
        orders = (self.total_count + 1).lgamma() - (value + 1).lgamma() - (failures + 1).lgamma()
        return orders + self._log_chance(value, failures)

    def entropy(self) -> Tensor:
        log_probs = self.log_prob(self.enumerate_support(expand=False))
        return -(log_probs.exp() * log_probs).sum(0)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        most = int(self.total_count.max())
        if self.total_count.min() != most:
            raise NotImplementedError("Inhomogeneous total count not supported by `enumerate_support`.")
        return _enumerated(_count_to(most + 1, self._param), self, expand)


class NegativeBinomial(_Trials):
    """The number of successes before `total_count` failures."""

    arg_constraints = {
        "total_count": constraints.greater_than_eq(0),
        "probs": constraints.half_open_interval(0.0, 1.0),
        "logits": constraints.real,
    }
    support = constraints.nonnegative_integer
    mean = property(lambda self: self.total_count * self.logits.exp())
    mode = property(lambda self: ((self.total_count - 1) * self.logits.exp()).floor().clamp(min=0))
    variance = property(lambda self: self.mean / (-self.logits).sigmoid())

    @flow.no_grad()
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return flow.poisson(Gamma(self.total_count, (-self.logits).exp(), validate_args=False).sample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        trials = self.total_count + self._checked(value)
        orders = trials.lgamma() - (value + 1).lgamma() - self.total_count.lgamma()
        return orders.masked_fill(trials == 0, 0) + self._log_chance(value, self.total_count)


class Poisson(Parametric, ExponentialFamily):
    """The number of independent events, of which `rate` are expected."""

    arg_constraints = {"rate": constraints.nonnegative}
    support = constraints.nonnegative_integer
    rate: Tensor
    mean = variance = same_as("rate")
    mode = property(lambda self: self.rate.floor())

    def __init__(self, rate: Any, validate_args: bool | None = None) -> None:
        self._take(validate_args, rate=rate)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return flow.poisson(self.rate.detach().expand(self._extended_shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        rate, value = broadcast_all(self.rate, self._checked(value))
        return value.xlogy(rate) - rate - (value + 1).lgamma()


class Categorical(Parametric):
    """An index along the last dimension of `probs` or `logits`, which need not be normalized."""

    arg_constraints = {"probs": constraints.simplex, "logits": constraints.real_vector}
    support = constraints.dependent_property(
        lambda self: constraints.integer_interval(0, self._num_events - 1), is_discrete=True, event_dim=0
    )
    has_enumerate_support = True
    mean = variance = property(lambda self: self._param.new_full(self.batch_shape, math.nan))
    mode = property(lambda self: self.probs.argmax(-1))
    param_shape = same_as("_param.shape")
    _batched = ("_param",)

    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        ((name, weights),) = one_of(probs, logits).items()
        if weights.ndim < 1:
            raise ValueError(f"`{name}` parameter must be at least one-dimensional.")
        self._param = weights - weights.logsumexp(-1, True) if probs is None else weights / weights.sum(-1, True)
        self._num_events = weights.shape[-1]
        setattr(self, name, self._param)
        super().__init__(weights.shape[:-1], validate_args=validate_args)

    @lazy_property
    def probs(self) -> Tensor:
        return logits_to_probs(self.logits)

    @lazy_property
    def logits(self) -> Tensor:
        return probs_to_logits(self.probs)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        draws = flow.multinomial(self.probs.reshape(-1, self._num_events), math.prod(sample_shape), replacement=True)
        return draws.T.reshape(self._extended_shape(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        shape = flow.broadcast_shapes(self._checked(value).shape, self.batch_shape)
        return self.logits.expand((*shape, -1)).gather(-1, value.long().expand(shape).unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self.logits.clamp(min=flow.finfo(self.logits.dtype).min) * self.probs).sum(-1)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return _enumerated(flow.arange(self._num_events, device=self._param.device), self, expand)


class OverCategories(Parametric):
    """Vectors with an entry for each class of a `Categorical`."""

    arg_constraints = Categorical.arg_constraints
    _inner = ("_categorical",)
    probs, logits = same_as("_categorical.probs"), same_as("_categorical.logits")
    _param, param_shape = same_as("_categorical._param"), same_as("_categorical.param_shape")

    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        self._categorical = Categorical(probs, logits, validate_args)
        super().__init__(self._categorical.batch_shape, self.param_shape[-1:], validate_args)

    def _validate_parameters(self) -> None:
        """The categorical has checked them."""


class OneHotCategorical(OverCategories):
    """A `Categorical` whose samples are one-hot vectors."""

    support = constraints.one_hot
    has_enumerate_support = True
    mean = same_as("probs")
    mode = property(lambda self: F.one_hot(self._categorical.mode, self.event_shape[0]).to(self._param.dtype))
    variance = property(lambda self: self.probs * (1 - self.probs))

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return F.one_hot(self._categorical.sample(sample_shape), self.event_shape[0]).to(self._param.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._categorical.log_prob(self._checked(value).argmax(-1))

    def entropy(self) -> Tensor:
        return self._categorical.entropy()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return _enumerated(self._param.new_ones(self.event_shape).diag_embed(), self, expand)


class OneHotCategoricalStraightThrough(OneHotCategorical):
    """One-hot samples that pass their gradient on to `probs`."""

    has_rsample = True

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.sample(sample_shape) + (self.probs - self.probs.detach())


class Multinomial(OverCategories):
    """How often each class comes up in `total_count` draws."""

    support = constraints.dependent_property(
        lambda self: constraints.multinomial(self.total_count), is_discrete=True, event_dim=1
    )
    mean = property(lambda self: self.total_count * self.probs)
    variance = property(lambda self: self.mean * (1 - self.probs))

    def __init__(
        self, total_count: int = 1, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        if not isinstance(total_count, int):
            raise NotImplementedError("inhomogeneous total_count is not supported")
        self.total_count = total_count
        super().__init__(probs, logits, validate_args)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        draws = self._categorical.sample((self.total_count, *sample_shape)).movedim(0, -1)
        counts = draws.new_zeros(self._extended_shape(sample_shape)).scatter_add_(-1, draws, flow.ones_like(draws))
        return counts.to(self._param.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        logits = self.logits.where((self._checked(value) != 0) | self.logits.isfinite(), 0.0)
        return (value.sum(-1) + 1).lgamma() + (logits * value - (value + 1).lgamma()).sum(-1)

    def entropy(self) -> Tensor:
        marginals = Binomial(self.total_count, self.probs, validate_args=False)
        counts = marginals.enumerate_support(expand=False)
        mean_log_factorials = (marginals.log_prob(counts).exp() * (counts + 1).lgamma()).sum((0, -1))
        return self.total_count * self._categorical.entropy() - math.lgamma(self.total_count + 1) + mean_log_factorials
