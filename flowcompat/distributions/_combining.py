"""Distributions that are made of others."""

from __future__ import annotations

from typing import Any, Self

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.distributions import constraints
from flowcompat.distributions._discrete import Categorical
from flowcompat.distributions._transforms.base import ComposeTransform, Transform, with_event_dim
from flowcompat.distributions.distribution import Distribution, Parametric, Shape
from flowcompat.distributions.utils import (
    _sum_rightmost,
    same_as,
)


class Independent(Parametric):
    """Takes the last `reinterpreted_batch_ndims` batch dimensions of a distribution as part of its events."""

    arg_constraints: Any = {}
    _inner = ("base_dist",)
    has_rsample = same_as("base_dist.has_rsample")
    has_enumerate_support = property(
        lambda self: not self.reinterpreted_batch_ndims and self.base_dist.has_enumerate_support
    )
    support = constraints.dependent_property(lambda self: with_event_dim(self.base_dist.support, len(self.event_shape)))
    mean, mode, variance = same_as("base_dist.mean"), same_as("base_dist.mode"), same_as("base_dist.variance")

    def __init__(
        self, base_distribution: Distribution, reinterpreted_batch_ndims: int, validate_args: bool | None = None
    ) -> None:
        kept = len(base_distribution.batch_shape) - reinterpreted_batch_ndims
        if kept < 0:
            raise ValueError(
                "Expected reinterpreted_batch_ndims <= len(base_distribution.batch_shape), "
                f"actual {reinterpreted_batch_ndims} vs {len(base_distribution.batch_shape)}"
            )
        self.base_dist, self.reinterpreted_batch_ndims = base_distribution, reinterpreted_batch_ndims
        shape = base_distribution._extended_shape()
        super().__init__(shape[:kept], shape[kept:], validate_args)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return _sum_rightmost(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Tensor:
        return _sum_rightmost(self.base_dist.entropy(), self.reinterpreted_batch_ndims)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        if self.reinterpreted_batch_ndims:
            raise NotImplementedError("Enumeration over cartesian product is not implemented")
        return self.base_dist.enumerate_support(expand)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_dist}, {self.reinterpreted_batch_ndims})"


class TransformedDistribution(Parametric):
    """What a chain of transforms makes of another distribution's samples."""

    arg_constraints: Any = {}
    has_rsample: Any = same_as("base_dist.has_rsample")
    _inner = ("base_dist",)

    def __init__(self, base_distribution: Distribution, transforms: Any, validate_args: bool | None = None) -> None:
        self.transforms = [transforms] if isinstance(transforms, Transform) else transforms
        if not isinstance(self.transforms, list) or not all(isinstance(each, Transform) for each in self.transforms):
            raise ValueError(f"transforms must be a Transform or a list of Transforms, but was {transforms}")
        chain, base = ComposeTransform(self.transforms), base_distribution
        needed, base_rank, base_shape = chain.domain.event_dim, len(base.event_shape), base._extended_shape()
        if len(base_shape) < needed:
            raise ValueError(
                f"base_distribution needs to have shape with size at least {needed}, but got {base_shape}."
            )
        shape = chain.forward_shape(base_shape)
        broadcast = chain.inverse_shape(shape)
        if broadcast != base_shape:
            base = base.expand(broadcast[: len(broadcast) - base_rank])
        self.base_dist: Any = Independent(base, needed - base_rank) if needed > base_rank else base
        batch_rank = len(self.base_dist.batch_shape)
        super().__init__(shape[:batch_rank], shape[batch_rank:], validate_args)

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> Any:
        if not self.transforms:
            return self.base_dist.support
        return with_event_dim(self.transforms[-1].codomain, len(self.event_shape))

    @flow.no_grad()
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return ComposeTransform(self.transforms)(self.base_dist.sample(sample_shape))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return ComposeTransform(self.transforms)(self.base_dist.rsample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        image, event_dim = self._checked(value), len(self.event_shape)
        stretch: Any = 0.0
        for transform in reversed(self.transforms):
            source, extra = transform.inv(image), event_dim - transform.codomain.event_dim
            stretch = stretch + _sum_rightmost(transform.log_abs_det_jacobian(source, image), extra)
            image, event_dim = source, extra + transform.domain.event_dim
        return self.base_dist.log_prob(image) - stretch

    def _oriented(self, probability: Tensor) -> Tensor:
        sign = ComposeTransform(self.transforms).sign
        return probability if isinstance(sign, int) and sign == 1 else sign * (probability - 0.5) + 0.5

    def cdf(self, value: Tensor) -> Tensor:
        return self._oriented(self.base_dist.cdf(ComposeTransform(self.transforms).inv(value)))

    def icdf(self, value: Tensor) -> Tensor:
        return ComposeTransform(self.transforms)(self.base_dist.icdf(self._oriented(value)))


class MixtureSameFamily(Distribution):
    """Picks one of the components along the last batch dimension, with a `Categorical`, and samples from it."""

    arg_constraints: Any = {}
    support = constraints.dependent_property(
        lambda self: constraints.MixtureSameFamilyConstraint(self.component_distribution.support)
    )
    mean = property(lambda self: self._weighted(self.component_distribution.mean))
    _dim = property(lambda self: -1 - len(self.event_shape))  # of the components, in their samples

    def __init__(
        self, mixture_distribution: Categorical, component_distribution: Distribution, validate_args: bool | None = None
    ) -> None:
        if not isinstance(mixture_distribution, Categorical) or not isinstance(component_distribution, Distribution):
            raise ValueError("MixtureSameFamily needs a Categorical to mix with, and a Distribution of components")
        weights, components = mixture_distribution.param_shape, component_distribution.batch_shape
        fits = all(1 in sizes or sizes[0] == sizes[1] for sizes in zip(reversed(weights), reversed(components)))
        if not fits or weights[-1:] != components[-1:]:
            raise ValueError(f"Mixture weights of shape {weights} are not compatible with components of {components}")
        self.mixture_distribution, self.component_distribution = mixture_distribution, component_distribution
        super().__init__(components[:-1], component_distribution.event_shape, validate_args)

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        new = self._get_checked_instance(MixtureSameFamily, _instance)
        components = self.component_distribution.expand((*batch_shape, self.component_distribution.batch_shape[-1]))
        MixtureSameFamily.__init__(new, self.mixture_distribution.expand(batch_shape), components, self._validate_args)
        return new

    def _weighted(self, values: Tensor) -> Tensor:
        weights = self.mixture_distribution.probs
        return (weights.reshape((*weights.shape, *[1] * len(self.event_shape))) * values).sum(self._dim)

    @property
    def variance(self) -> Tensor:
        components = self.component_distribution
        return self._weighted(components.variance + (components.mean - self.mean.unsqueeze(self._dim)).square())

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        choices = self.mixture_distribution.expand(self.batch_shape).sample(sample_shape)
        index = choices.reshape((*choices.shape, 1, *[1] * len(self.event_shape)))
        candidates = self.component_distribution.sample(sample_shape)
        return candidates.gather(self._dim, index.expand((*choices.shape, 1, *self.event_shape))).squeeze(self._dim)

    def log_prob(self, value: Tensor) -> Tensor:
        each = self.component_distribution.log_prob(self._checked(value).unsqueeze(self._dim))
        return (each + self.mixture_distribution.logits.log_softmax(-1)).logsumexp(-1)

    def cdf(self, value: Tensor) -> Tensor:
        return (self.component_distribution.cdf(value.unsqueeze(self._dim)) * self.mixture_distribution.probs).sum(-1)

    def __repr__(self) -> str:
        return f"MixtureSameFamily(\n  {self.mixture_distribution},\n  {self.component_distribution})"
