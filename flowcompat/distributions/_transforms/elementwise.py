"""Transforms of one number at a time."""

from __future__ import annotations

import math
from typing import Any

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.distributions import constraints
from flowcompat.distributions._transforms.base import Fixed, Transform, with_event_dim
from flowcompat.distributions.distribution import Distribution, Shape
from flowcompat.distributions.utils import (
    _sum_rightmost,
    broadcast_all,
    same_as,
)
from flowcompat.nn import functional as F


def open_sigmoid(x: Tensor) -> Tensor:
    """A sigmoid that never rounds to 0 or 1."""
    limits = flow.finfo(x.dtype)
    return x.sigmoid().clamp(limits.tiny, 1 - limits.eps)


class _Rising(Fixed):
    bijective, sign, domain = True, 1, constraints.real


class ExpTransform(_Rising):
    """`exp(x)`."""

    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return x.exp()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x


class SigmoidTransform(_Rising):
    """`1 / (1 + exp(-x))`."""

    codomain = constraints.unit_interval

    def _call(self, x: Tensor) -> Tensor:
        return open_sigmoid(x)

    def _inverse(self, y: Tensor) -> Tensor:
        limits = flow.finfo(y.dtype)
        y = y.clamp(limits.tiny, 1 - limits.eps)
        return y.log() - (-y).log1p()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -(F.softplus(x) + F.softplus(-x))


class SoftplusTransform(_Rising):
    """`log(1 + exp(x))`."""

    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return F.softplus(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return y + (-(-y).expm1()).log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -F.softplus(-x)


class TanhTransform(_Rising):
    """`tanh(x)`. Its inverse is infinite where it rounds to 1, which a cache avoids."""

    codomain = constraints.interval(-1.0, 1.0)

    def _call(self, x: Tensor) -> Tensor:
        return x.tanh()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.atanh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return 2 * (math.log(2) - x - F.softplus(-2 * x))


class AbsTransform(Fixed):
    """`abs(x)`, whose inverse picks the positive side."""

    domain, codomain = constraints.real, constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return x.abs()

    def _inverse(self, y: Tensor) -> Tensor:
        return y


class _Broadcasting(Transform):
    bijective = True
    _operands: Any

    def _key(self) -> Any:
        return [flow.as_tensor(each).tolist() for each in self._operands], self.event_dim

    def forward_shape(self, shape: Shape) -> Shape:
        return flow.broadcast_shapes(shape, *(getattr(each, "shape", ()) for each in self._operands))

    inverse_shape = forward_shape


class PowerTransform(_Broadcasting):
    """`x ** exponent`."""

    domain = codomain = constraints.positive
    sign = property(lambda self: self.exponent.sign())
    _operands = property(lambda self: [self.exponent])

    def __init__(self, exponent: Any, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        (self.exponent,) = broadcast_all(exponent)

    def _call(self, x: Tensor) -> Tensor:
        return x**self.exponent

    def _inverse(self, y: Tensor) -> Tensor:
        return y ** (1 / self.exponent)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (self.exponent * y / x).abs().log()


class AffineTransform(_Broadcasting):
    """`loc + scale * x`."""

    _operands = property(lambda self: [self.loc, self.scale])

    def __init__(self, loc: Any, scale: Any, event_dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.loc, self.scale = loc, scale
        self.domain = self.codomain = with_event_dim(constraints.real, event_dim)

    @property
    def sign(self) -> Any:
        return self.scale.sign() if isinstance(self.scale, Tensor) else int(self.scale > 0) - int(self.scale < 0)

    def _call(self, x: Tensor) -> Tensor:
        return self.loc + self.scale * x

    def _inverse(self, y: Tensor) -> Tensor:
        return (y - self.loc) / self.scale

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        scale = self.scale if isinstance(self.scale, Tensor) else x.new_tensor(self.scale)
        return _sum_rightmost(scale.abs().log().expand(self.forward_shape(x.shape)), self.event_dim)


class CumulativeDistributionTransform(Transform):
    """A distribution's `cdf`."""

    bijective, sign = True, 1
    domain, codomain = same_as("distribution.support"), constraints.unit_interval

    def __init__(self, distribution: Distribution, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.distribution = distribution

    def _call(self, x: Tensor) -> Tensor:
        return self.distribution.cdf(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.distribution.icdf(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self.distribution.log_prob(x)
