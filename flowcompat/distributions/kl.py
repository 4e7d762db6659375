"""Kullback-Leibler divergences, by the classes of the two distributions."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.distributions._combining import Independent, TransformedDistribution
from flowcompat.distributions._derived import Gumbel, HalfNormal, Pareto
from flowcompat.distributions._discrete import Bernoulli, Binomial, Categorical, Geometric, OneHotCategorical, Poisson
from flowcompat.distributions._gamma import Beta, Dirichlet, Gamma
from flowcompat.distributions._location import LOG_TAU, Cauchy, Exponential, Laplace, Normal, Uniform
from flowcompat.distributions._multivariate import _Gaussian, gaussian_divergence
from flowcompat.distributions._relaxed import ContinuousBernoulli
from flowcompat.distributions.distribution import Distribution, ExponentialFamily
from flowcompat.distributions.utils import _sum_rightmost, euler_constant
from flowcompat.nn import functional as F

Rule = Callable[[Any, Any], Tensor]
_KL_REGISTRY: dict[tuple[type, type], Rule] = {}


def register_kl(type_p: type, type_q: type) -> Callable[[Rule], Rule]:
    """Decorate the function that `kl_divergence` is to use for these classes and their subclasses."""
    for kind in (type_p, type_q):
        if not isinstance(kind, type) or not issubclass(kind, Distribution):
            raise TypeError(f"Expected a Distribution subclass but got {kind}")

    def register(rule: Rule) -> Rule:
        _KL_REGISTRY[type_p, type_q] = rule
        _rule_for.cache_clear()
        return rule

    return register


@functools.cache
def _rule_for(type_p: type, type_q: type) -> Rule | None:
    """The rule that is most specific for p, and among those for q."""
    matches = [(a, b) for a in type_p.__mro__ for b in type_q.__mro__ if (a, b) in _KL_REGISTRY]
    if not matches:
        return None
    rule = _KL_REGISTRY[matches[0]]
    if rule is not _KL_REGISTRY[min(matches, key=lambda pair: type_q.__mro__.index(pair[1]))]:
        warnings.warn(f"Ambiguous kl_divergence({type_p.__name__}, {type_q.__name__}).", RuntimeWarning, stacklevel=3)
    return rule


def _unknown(p: Distribution, q: Distribution) -> NotImplementedError:
    return NotImplementedError(
        f"No KL(p || q) is implemented for p type {type(p).__name__} and q type {type(q).__name__}"
    )


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The mean of `log p(x) - log q(x)` over samples of `p`, in closed form."""
    rule = _rule_for(type(p), type(q))  # type: ignore[arg-type]
    if rule is None:
        raise _unknown(p, q)
    return rule(p, q)


def _within(*families: type) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _KL_REGISTRY.update({(family, family): rule for family in families})
        return rule

    return register


@_within(ExponentialFamily)
def _bregman(p: Any, q: Any) -> Tensor:
    if type(p) is not type(q):
        raise _unknown(p, q)
    return q._log_normalizer(*q._natural_params) - p._tangent(q._natural_params)


@_within(Independent, TransformedDistribution, HalfNormal)
def _wrapped(p: Any, q: Any) -> Tensor:
    """Doing the same to both distributions leaves their divergence as it is."""
    if p.event_shape != q.event_shape or getattr(p, "transforms", None) != getattr(q, "transforms", None):
        raise _unknown(p, q)
    if getattr(p, "reinterpreted_batch_ndims", 0) != getattr(q, "reinterpreted_batch_ndims", 0):
        raise _unknown(p, q)
    return _sum_rightmost(kl_divergence(p.base_dist, q.base_dist), getattr(p, "reinterpreted_batch_ndims", 0))


def _outcome(p_prob: Tensor, q_prob: Tensor, log_ratio: Tensor) -> Tensor:
    """One outcome's share of a discrete divergence."""
    share = p_prob * log_ratio.masked_fill((p_prob == 0) | (q_prob == 0), 0)
    return share.masked_fill((q_prob == 0) & (p_prob != 0), math.inf)


@_within(Categorical, OneHotCategorical)
def _categorical(p: Any, q: Any) -> Tensor:
    return _outcome(p.probs, q.probs, p.logits - q.logits).sum(-1)


@_within(Bernoulli)
def _bernoulli(p: Any, q: Any) -> Tensor:
    won = _outcome(p.probs, q.probs, F.logsigmoid(p.logits) - F.logsigmoid(q.logits))
    return won + _outcome(1 - p.probs, 1 - q.probs, F.logsigmoid(-p.logits) - F.logsigmoid(-q.logits))


@_within(Binomial)
def _binomial(p: Any, q: Any) -> Tensor:
    if (p.total_count < q.total_count).any():
        raise NotImplementedError("KL between Binomials where q.total_count > p.total_count is not implemented")
    return (p.total_count * _bernoulli(p, q)).masked_fill(p.total_count > q.total_count, math.inf)


@_within(Normal)
def _normal(p: Any, q: Any) -> Tensor:
    ratio = (p.scale / q.scale).square()
    return 0.5 * (ratio + ((p.loc - q.loc) / q.scale).square() - 1 - ratio.log())


@_within(Cauchy)
def _cauchy(p: Any, q: Any) -> Tensor:
    return (((p.scale - q.scale).square() + (p.loc - q.loc).square()) / (4 * p.scale * q.scale)).log1p()


@_within(Dirichlet)
def _dirichlet(p: Any, q: Any) -> Tensor:
    return q._log_volume - p._log_volume + ((p.concentration - q.concentration) * p._mean_log).sum(-1)


def _infinite(p: Any, q: Any) -> Tensor:
    """For a `p` that reaches where `q` never does."""
    return p.mean.new_full(flow.broadcast_shapes(p.batch_shape, q.batch_shape), math.inf)


# Over numbers, a divergence is q's cross-entropy less p's entropy. q's log-density is linear in a few statistics, so
# each family of p needs only their means, and each family of q one formula.


def _mean_log_between(low: Tensor, high: Tensor) -> Tensor:
    return (high.xlogy(high) - low.xlogy(low)) / (high - low) - 1


_MEAN_LOG: dict[type, Callable[[Any], Tensor]] = {
    Beta: lambda p: p._dirichlet._mean_log[..., 0],
    Exponential: lambda p: -euler_constant - p.rate.log(),
    Gamma: lambda p: p.concentration.digamma() - p.rate.log(),
    Pareto: lambda p: p.scale.log() + 1 / p.alpha,
    Uniform: lambda p: _mean_log_between(p.low, p.high),
}
# The logarithm of the mean of exp(-x / s).
_LOG_MEAN_DECAY: dict[type, Callable[[Any, Tensor], Tensor]] = {
    Exponential: lambda p, s: -(1 / (s * p.rate)).log1p(),
    Gamma: lambda p, s: -p.concentration * (1 / (s * p.rate)).log1p(),
    Gumbel: lambda p, s: (1 + p.scale / s).lgamma() - p.loc / s,
    Normal: lambda p, s: (p.scale / s).square() / 2 - p.loc / s,
    Uniform: lambda p, s: (((p.low - p.high) / s).expm1() * s / (p.low - p.high)).log() - p.low / s,
}
# The mean distance from a point that lies z scales from the centre, in scales.
_MEAN_DISTANCE: dict[type, Callable[[Tensor], Tensor]] = {
    Laplace: lambda z: z.abs() + (-z.abs()).exp(),
    Normal: lambda z: math.sqrt(2 / math.pi) * (-z * z / 2).exp() + z * (z / math.sqrt(2)).erf(),
}


def _entry(table: dict[type, Any], p: Any) -> Any:
    return next(table[kind] for kind in type(p).__mro__ if kind in table)


def _under_normal(p: Any, q: Any) -> Tensor:
    return q.scale.log() + 0.5 * (LOG_TAU + (p.variance + (p.mean - q.loc).square()) / q.variance)


def _under_gamma(p: Any, q: Any) -> Tensor:
    shape = q.concentration
    return shape.lgamma() - shape * q.rate.log() - (shape - 1) * _entry(_MEAN_LOG, p)(p) + q.rate * p.mean


def _under_beta(p: Any, q: Any) -> Tensor:
    near, far = _mean_log_between(p.low, p.high), _mean_log_between(1 - p.high, 1 - p.low)
    return q._dirichlet._log_volume - (q.concentration1 - 1) * near - (q.concentration0 - 1) * far


def _under_pareto(p: Any, q: Any) -> Tensor:
    return (q.alpha + 1) * _entry(_MEAN_LOG, p)(p) - q.alpha.log() - q.alpha * q.scale.log()


def _under_gumbel(p: Any, q: Any) -> Tensor:
    tail = (_entry(_LOG_MEAN_DECAY, p)(p, q.scale) + q.loc / q.scale).exp()
    return q.scale.log() + (p.mean - q.loc) / q.scale + tail


def _under_laplace(p: Any, q: Any) -> Tensor:
    return (2 * q.scale).log() + _entry(_MEAN_DISTANCE, p)((q.loc - p.loc) / p.scale) * p.scale / q.scale


def _ends(distribution: Any) -> tuple[Any, Any]:
    support = distribution.support
    return getattr(support, "lower_bound", -math.inf), getattr(support, "upper_bound", math.inf)


def _from_cross_entropy(cross_entropy: Rule, p: Any, q: Any) -> Tensor:
    (p_low, p_high), (q_low, q_high) = _ends(p), _ends(q)
    divergence = cross_entropy(p, q) - p.entropy()
    outside = flow.as_tensor((p_low < q_low) | (p_high > q_high), device=divergence.device)
    return divergence.masked_fill(outside, math.inf)


_ON_THE_LINE, _ON_A_RAY = (Gumbel, Laplace, Normal), (Exponential, Gamma)
_ON_AN_INTERVAL = (Beta, ContinuousBernoulli, Uniform)
_CROSS_ENTROPIES: list[tuple[tuple[type, ...], type, Rule]] = [
    ((*_ON_AN_INTERVAL, *_ON_A_RAY, Pareto, Gumbel, Laplace), Normal, _under_normal),
    ((*_ON_AN_INTERVAL, *_ON_A_RAY, Pareto), Exponential, lambda p, q: q.rate * p.mean - q.rate.log()),
    (_ON_AN_INTERVAL, ContinuousBernoulli, lambda p, q: q._log_area - q.logits * p.mean),
    (_ON_AN_INTERVAL, Uniform, lambda p, q: q.entropy()),
    (tuple(_MEAN_LOG), Gamma, _under_gamma),
    (tuple(_LOG_MEAN_DECAY), Gumbel, _under_gumbel),
    (tuple(_MEAN_DISTANCE), Laplace, _under_laplace),
    ((Pareto, Uniform), Pareto, _under_pareto),
    ((Uniform,), Beta, _under_beta),
]
_TOO_WIDE: list[tuple[tuple[type, ...], tuple[type, ...]]] = [
    (_ON_THE_LINE, (*_ON_AN_INTERVAL, *_ON_A_RAY, Pareto)),
    ((*_ON_A_RAY, Pareto), _ON_AN_INTERVAL),
    ((*_ON_A_RAY, Beta, ContinuousBernoulli), (Pareto,)),
    ((Poisson,), (Bernoulli, Binomial)),
]

_KL_REGISTRY.update(
    {
        **{(p, q): functools.partial(_from_cross_entropy, rule) for ps, q, rule in _CROSS_ENTROPIES for p in ps},
        **{(p, q): _infinite for ps, qs in _TOO_WIDE for p in ps for q in qs},
        (_Gaussian, _Gaussian): gaussian_divergence,
        (Beta, Beta): lambda p, q: _dirichlet(p._dirichlet, q._dirichlet),
        (Geometric, Geometric): lambda p, q: _bernoulli(p, q) / p.probs,
        (Poisson, Poisson): lambda p, q: p.rate.xlogy(p.rate) - p.rate.xlogy(q.rate) - p.rate + q.rate,
        (Bernoulli, Poisson): lambda p, q: q.rate - p.probs.xlogy(q.rate) - p.entropy(),
    }
)
