"""`biject_to` and `transform_to`: transforms from unconstrained numbers onto a constraint's set."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from flowcompat.distributions import constraints, transforms

Factory = Callable[[Any], transforms.Transform]


class ConstraintRegistry:
    """Maps classes of constraints to functions that make a transform for one."""

    def __init__(self) -> None:
        self._registry: dict[type, Factory] = {}

    def register(self, constraint: Any, factory: Factory | None = None) -> Any:
        """Use `factory` for constraints of this class, or of this one's; without it, be a decorator."""
        if factory is None:
            return functools.partial(self.register, constraint)
        kind = constraint if isinstance(constraint, type) else type(constraint)
        if not issubclass(kind, constraints.Constraint):
            raise TypeError(f"Expected constraint to be either a Constraint subclass or instance, but got {constraint}")
        self._registry[kind] = factory
        return factory

    def __call__(self, constraint: constraints.Constraint) -> transforms.Transform:
        if type(constraint) not in self._registry:
            raise NotImplementedError(f"Cannot transform {type(constraint).__name__} constraints")
        return self._registry[type(constraint)](constraint)


def _beyond(bound: Any, side: int) -> transforms.Transform:
    return transforms.ComposeTransform([transforms.ExpTransform(), transforms.AffineTransform(bound, side)])


def _between(constraint: Any) -> transforms.Transform:
    low, high = constraint.lower_bound, constraint.upper_bound
    if isinstance(low, int | float) and isinstance(high, int | float) and (low, high) == (0, 1):
        return transforms.SigmoidTransform()
    return transforms.ComposeTransform([transforms.SigmoidTransform(), transforms.AffineTransform(low, high - low)])


def _registry(own: dict[Any, Factory]) -> ConstraintRegistry:
    onto = ConstraintRegistry()
    shared: dict[Any, Factory] = {
        constraints.real: lambda _: transforms.identity_transform,
        constraints.greater_than: lambda it: _beyond(it.lower_bound, 1),
        constraints.greater_than_eq: lambda it: _beyond(it.lower_bound, 1),
        constraints.less_than: lambda it: _beyond(it.upper_bound, -1),
        constraints.interval: _between,
        constraints.half_open_interval: _between,
        constraints.corr_cholesky: lambda _: transforms.CorrCholeskyTransform(),
        constraints.cat: lambda it: transforms.CatTransform([*map(onto, it.cseq)], it.dim, it.lengths),
        constraints.stack: lambda it: transforms.StackTransform([*map(onto, it.cseq)], it.dim),
        constraints.independent: lambda it: transforms.IndependentTransform(
            onto(it.base_constraint), it.reinterpreted_batch_ndims
        ),
    }
    for constraint, factory in (shared | own).items():
        onto.register(constraint, factory)
    return onto


biject_to = _registry({constraints.simplex: lambda _: transforms.StickBreakingTransform()})
transform_to = _registry(
    {
        constraints.simplex: lambda _: transforms.SoftmaxTransform(),
        constraints.lower_cholesky: lambda _: transforms.LowerCholeskyTransform(),
        constraints.positive_definite: lambda _: transforms.PositiveDefiniteTransform(),
        constraints.positive_semidefinite: lambda _: transforms.PositiveDefiniteTransform(),
    }
)
