"""The base class of transforms, and those that are made of others."""

from __future__ import annotations

import copy
import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.distributions import constraints
from flowcompat.distributions.distribution import Shape
from flowcompat.distributions.utils import (
    _sum_rightmost,
    same_as,
)


class Transform:
    """A function from `domain` to `codomain`. With a `cache_size` of 1 it remembers its latest argument and result."""

    bijective: Any = False
    domain: Any
    codomain: Any

    def __init__(self, cache_size: int = 0) -> None:
        if cache_size not in (0, 1):
            raise ValueError(f"cache_size must be 0 or 1, but is {cache_size}")
        self._cache_size = cache_size
        self._cached_x_y: tuple[Any, Any] = (None, None)
        self._inv: Any = None
        super().__init__()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_inv": None} if isinstance(self._inv, weakref.ref) else dict(vars(self))

    @property
    def event_dim(self) -> int:
        """How many rightmost dimensions are transformed together."""
        if self.domain.event_dim != self.codomain.event_dim:
            raise ValueError("Please use either .domain.event_dim or .codomain.event_dim")
        return self.domain.event_dim

    @property
    def inv(self) -> Any:
        """The inverse transform, whose `inv` is this one."""
        inverse = self._inv and self._inv()
        if inverse is None:
            inverse = _InverseTransform(self)
            self._inv = weakref.ref(inverse)
        return inverse

    @property
    def sign(self) -> Any:
        """For a monotonic function of numbers, 1 if it rises and -1 if it falls."""
        raise NotImplementedError(f"{type(self).__name__} has no sign")

    def with_cache(self, cache_size: int = 1) -> Any:
        """The same function, with another size of cache."""
        if cache_size == self._cache_size:
            return self
        twin = copy.copy(self)
        Transform.__init__(twin, cache_size)
        return twin

    def _key(self) -> Any:
        """What two equal transforms of one class have in common."""
        return id(self)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(type(self))

    def __call__(self, x: Tensor) -> Tensor:
        if not self._cache_size:
            return self._call(x)
        if x is not self._cached_x_y[0]:
            self._cached_x_y = x, self._call(x)
        return self._cached_x_y[1]

    def _inv_call(self, y: Tensor) -> Tensor:
        if not self._cache_size:
            return self._inverse(y)
        if y is not self._cached_x_y[1]:
            self._cached_x_y = self._inverse(y), y
        return self._cached_x_y[0]

    def _call(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _inverse(self, y: Tensor) -> Tensor:
        raise NotImplementedError

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        """The logarithm of how much volume grows at `x`, which is mapped to `y`."""
        raise NotImplementedError(f"{type(self).__name__} has no Jacobian determinant")

    def forward_shape(self, shape: Shape) -> Shape:
        """The result's shape, for an argument of this shape."""
        return shape

    def inverse_shape(self, shape: Shape) -> Shape:
        """The argument's shape, for a result of this shape."""
        return shape

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class _InverseTransform(Transform):
    domain, codomain = same_as("_inv.codomain"), same_as("_inv.domain")
    bijective, sign, inv = same_as("_inv.bijective"), same_as("_inv.sign"), same_as("_inv")

    def __init__(self, transform: Transform) -> None:
        super().__init__(transform._cache_size)
        self._inv = transform

    def with_cache(self, cache_size: int = 1) -> Any:
        return self._inv.with_cache(cache_size).inv

    def _key(self) -> Any:
        return self._inv

    def __call__(self, x: Tensor) -> Tensor:
        return self._inv._inv_call(x)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self._inv.log_abs_det_jacobian(y, x)

    def forward_shape(self, shape: Shape) -> Shape:
        return self._inv.inverse_shape(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self._inv.forward_shape(shape)

    def __repr__(self) -> str:
        return f"_InverseTransform({self._inv!r})"


def with_event_dim(constraint: Any, event_dim: int) -> Any:
    """`constraint`, over as many rightmost dimensions as `event_dim` if that is more than its own."""
    extra = event_dim - constraint.event_dim
    return constraints.independent(constraint, extra) if extra > 0 else constraint


def _rank_gain(transform: Transform) -> int:
    return transform.codomain.event_dim - transform.domain.event_dim


class ComposeTransform(Transform):
    """The `parts`, applied first to last."""

    def __init__(self, parts: Sequence[Transform], cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.parts = [part.with_cache(cache_size) if cache_size else part for part in parts]

    @property
    def domain(self) -> Any:
        needed = 0
        for part in reversed(self.parts):
            needed = max(needed - _rank_gain(part), part.domain.event_dim)
        return with_event_dim(self.parts[0].domain, needed) if self.parts else constraints.real

    @property
    def codomain(self) -> Any:
        event_dim = self.domain.event_dim + sum(map(_rank_gain, self.parts))
        return with_event_dim(self.parts[-1].codomain, event_dim) if self.parts else constraints.real

    bijective = property(lambda self: all(part.bijective for part in self.parts))
    sign = property(lambda self: math.prod(part.sign for part in self.parts))

    @property
    def inv(self) -> Any:
        inverse = self._inv and self._inv()
        if inverse is None:
            inverse = ComposeTransform([part.inv for part in reversed(self.parts)])
            self._inv, inverse._inv = weakref.ref(inverse), weakref.ref(self)
        return inverse

    def with_cache(self, cache_size: int = 1) -> Any:
        return self if cache_size == self._cache_size else ComposeTransform(self.parts, cache_size)

    def _key(self) -> Any:
        return self.parts

    def __call__(self, x: Tensor) -> Tensor:
        return functools.reduce(lambda value, part: part(value), self.parts, x)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        if not self.parts:
            return flow.zeros_like(x)
        total: Any = 0
        event_dim = self.domain.event_dim
        for position, part in enumerate(self.parts, 1):
            image = y if position == len(self.parts) else part(x)
            total = total + _sum_rightmost(part.log_abs_det_jacobian(x, image), event_dim - part.domain.event_dim)
            x, event_dim = image, event_dim + _rank_gain(part)
        return total

    def forward_shape(self, shape: Shape) -> Shape:
        return functools.reduce(lambda value, part: part.forward_shape(value), self.parts, shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return functools.reduce(lambda value, part: part.inverse_shape(value), reversed(self.parts), shape)

    def __repr__(self) -> str:
        return "ComposeTransform(\n    " + ",\n    ".join(map(repr, self.parts)) + "\n)"


identity_transform = ComposeTransform([])


class IndependentTransform(Transform):
    """A transform whose Jacobian is taken over `reinterpreted_batch_ndims` more dimensions."""

    bijective, sign = same_as("base_transform.bijective"), same_as("base_transform.sign")
    forward_shape, inverse_shape = same_as("base_transform.forward_shape"), same_as("base_transform.inverse_shape")

    def __init__(self, base_transform: Transform, reinterpreted_batch_ndims: int, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.base_transform = base_transform.with_cache(cache_size)
        self.reinterpreted_batch_ndims = reinterpreted_batch_ndims
        self.domain = constraints.independent(base_transform.domain, reinterpreted_batch_ndims)
        self.codomain = constraints.independent(base_transform.codomain, reinterpreted_batch_ndims)

    def _call(self, x: Tensor) -> Tensor:
        check_rank(x.shape, self.domain.event_dim)
        return self.base_transform(x)

    def _inverse(self, y: Tensor) -> Tensor:
        check_rank(y.shape, self.codomain.event_dim)
        return self.base_transform.inv(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return _sum_rightmost(self.base_transform.log_abs_det_jacobian(x, y), self.reinterpreted_batch_ndims)

    def __repr__(self) -> str:
        return f"IndependentTransform({self.base_transform!r}, {self.reinterpreted_batch_ndims})"


def check_rank(shape: Shape, event_dim: int) -> None:
    if len(shape) < event_dim:
        raise ValueError(f"Too few dimensions on input: {tuple(shape)} has no room for {event_dim} of an event")


class _Piecewise(Transform):
    """A different transform for each piece along `dim`."""

    bijective = property(lambda self: all(part.bijective for part in self.transforms))
    _join: Any

    def __init__(self, tseq: Sequence[Transform], dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.transforms = [part.with_cache(cache_size) if cache_size else part for part in tseq]
        self.dim = dim

    def _split(self, value: Tensor) -> Sequence[Tensor]:
        raise NotImplementedError

    def _call(self, x: Tensor) -> Tensor:
        return self._join([part(piece) for part, piece in zip(self.transforms, self._split(x), strict=True)], self.dim)

    def _inverse(self, y: Tensor) -> Tensor:
        pairs = zip(self.transforms, self._split(y), strict=True)
        return self._join([part.inv(piece) for part, piece in pairs], self.dim)

    def _jacobians(self, x: Tensor, y: Tensor) -> list[Tensor]:
        return [
            part.log_abs_det_jacobian(*ends) for part, *ends in zip(self.transforms, self._split(x), self._split(y))
        ]


class CatTransform(_Piecewise):
    """One transform for each stretch of `lengths` along `dim`."""

    _join = property(lambda self: flow.cat)
    event_dim = property(lambda self: max(part.event_dim for part in self.transforms))
    length = property(lambda self: sum(self.lengths))

    def __init__(
        self, tseq: Sequence[Transform], dim: int = 0, lengths: Sequence[int] | None = None, cache_size: int = 0
    ) -> None:
        super().__init__(tseq, dim, cache_size)
        self.lengths = [1] * len(self.transforms) if lengths is None else list(lengths)
        self.domain = constraints.cat([part.domain for part in self.transforms], dim, self.lengths)
        self.codomain = constraints.cat([part.codomain for part in self.transforms], dim, self.lengths)

    def _split(self, value: Tensor) -> Sequence[Tensor]:
        return value.split(self.lengths, self.dim)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        pairs = zip(self.transforms, self._jacobians(x, y))
        pieces = [_sum_rightmost(piece, self.event_dim - part.event_dim) for part, piece in pairs]
        dim = self.dim % x.ndim - x.ndim + self.event_dim
        return flow.cat(pieces, dim) if dim < 0 else sum(pieces[1:], pieces[0])


class StackTransform(_Piecewise):
    """One transform for each index along `dim`."""

    _join = property(lambda self: flow.stack)
    domain = property(lambda self: constraints.stack([part.domain for part in self.transforms], self.dim))
    codomain = property(lambda self: constraints.stack([part.codomain for part in self.transforms], self.dim))

    def _split(self, value: Tensor) -> Sequence[Tensor]:
        return value.unbind(self.dim)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return flow.stack(self._jacobians(x, y), self.dim)


class Fixed(Transform):
    """A transform without parameters, so that all of a class are equal."""

    def _key(self) -> Any:
        return None
