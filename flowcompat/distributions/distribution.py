"""The base classes of distributions."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, Self

import flowcompat as flow
from flowcompat._core.geometry import Size
from flowcompat._core.tensor import Tensor
from flowcompat.distributions import constraints
from flowcompat.distributions.utils import _sum_rightmost, broadcast_all, lazy_property

Shape = Sequence[int]


def _unwritten(name: str) -> Any:
    def refuse(self: Any, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no {name}")

    return refuse


class Distribution:
    """A batch of probability distributions. Samples have the shape `sample_shape + batch_shape + event_shape`."""

    has_rsample: Any = False
    has_enumerate_support: Any = False
    _validate_args = __debug__

    arg_constraints: Any = property(_unwritten("arg_constraints"))
    support: Any = property(_unwritten("support"))
    mean: Any = property(_unwritten("mean"))
    mode: Any = property(_unwritten("mode"))
    variance: Any = property(_unwritten("variance"))
    stddev: Any = property(lambda self: self.variance.sqrt())
    rsample: Any = _unwritten("rsample")
    log_prob: Any = _unwritten("log_prob")
    cdf: Any = _unwritten("cdf")
    icdf: Any = _unwritten("icdf")
    entropy: Any = _unwritten("entropy")
    enumerate_support: Any = _unwritten("enumerate_support")
    expand: Any = _unwritten("expand")

    def __init__(self, batch_shape: Shape = (), event_shape: Shape = (), validate_args: bool | None = None) -> None:
        self._batch_shape, self._event_shape = Size(batch_shape), Size(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args
        if self._validate_args:
            self._validate_parameters()
        super().__init__()

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Choose whether distributions check their parameters and samples unless told otherwise."""
        if value not in (True, False):
            raise ValueError(f"expected True or False, but got {value!r}")
        Distribution._validate_args = value

    @property
    def batch_shape(self) -> Size:
        """The shape of the batch of distributions."""
        return self._batch_shape

    @property
    def event_shape(self) -> Size:
        """The shape of one draw from one of them."""
        return self._event_shape

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        """Draw samples, through which no gradient flows."""
        with flow.no_grad():
            return self.rsample(sample_shape)

    def sample_n(self, n: int) -> Tensor:
        """Draw `n` samples."""
        return self.sample((n,))

    def perplexity(self) -> Tensor:
        """The exponential of the entropy."""
        return self.entropy().exp()

    def _extended_shape(self, sample_shape: Shape = ()) -> Size:
        return Size((*sample_shape, *self._batch_shape, *self._event_shape))

    def _declared(self, name: str, default: Any) -> Any:
        try:
            return getattr(self, name)
        except NotImplementedError:
            warnings.warn(f"{type(self)} does not define `{name}`: set it, or pass validate_args=False.", stacklevel=3)
            return default

    def _validate_parameters(self) -> None:
        for name, constraint in self._declared("arg_constraints", {}).items():
            not_computed = name not in vars(self) and isinstance(getattr(type(self), name, None), lazy_property)
            if not_computed or constraints.is_dependent(constraint):
                continue
            value = getattr(self, name)
            if not constraint.check(value).all():
                raise ValueError(
                    f"Expected parameter {name} ({type(value).__name__} of shape {tuple(value.shape)}) of distribution "
                    f"{self!r} to satisfy the constraint {constraint!r}, but found invalid values:\n{value}"
                )

    def _validate_sample(self, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            raise ValueError(f"The value argument to log_prob must be a Tensor, not {type(value).__name__}")
        given, event, whole = value.shape, self._event_shape, self._extended_shape()
        if given[len(given) - len(event) :] != event:
            raise ValueError(f"The right-most size of value must match event_shape: {given} vs {event}.")
        if any(1 not in sizes and sizes[0] != sizes[1] for sizes in zip(reversed(given), reversed(whole))):
            raise ValueError(f"Value is not broadcastable with batch_shape+event_shape: {given} vs {whole}.")
        support = self._declared("support", None)
        if support is not None and not support.check(value).all():
            raise ValueError(
                f"Expected value argument ({type(value).__name__} of shape {tuple(given)}) to be within the support "
                f"({support!r}) of the distribution {self!r}, but found invalid values:\n{value}"
            )

    def _checked(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        return value

    def _get_checked_instance(self, cls: type, _instance: Any = None) -> Any:
        """A blank instance for `expand` to fill, unless a subclass has state that `cls` knows nothing of."""
        if _instance is not None:
            return _instance
        if type(self).__init__ is not cls.__init__:  # type: ignore[misc]
            raise NotImplementedError(f"{type(self).__name__} has its own __init__, so it needs its own expand()")
        return self.__new__(type(self))

    def __repr__(self) -> str:
        given = {name: vars(self)[name] for name in self.arg_constraints if name in vars(self)}
        shown = (f"{name}: {value if value.numel() == 1 else value.size()}" for name, value in given.items())
        return f"{type(self).__name__}({', '.join(shown)})"


class Parametric(Distribution):
    """A distribution that is all in its attributes, so that `expand` can be derived."""

    _inner: tuple[str, ...] = ()  # attributes that are distributions whose batch shape starts with ours
    _batched: tuple[str, ...] = ()  # tensors whose shape starts with it, besides those in `arg_constraints`

    def _take(self, validate_args: bool | None, **parameters: Any) -> None:
        """Start a distribution over numbers, whose parameters broadcast to its batch shape."""
        values = broadcast_all(*parameters.values())
        vars(self).update(zip(parameters, values))
        Distribution.__init__(self, values[0].shape, validate_args=validate_args)

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        """The same distributions, broadcast to `batch_shape` without a copy."""
        ours = next(cls for cls in type(self).__mro__ if cls.__module__.startswith(f"{__package__}."))
        new = self._get_checked_instance(ours, _instance)
        rank = len(self._batch_shape)
        for name, value in vars(self).items():
            if name in self._inner:
                value = value.expand((*batch_shape, *value.batch_shape[rank:]))
            elif name in (*self.arg_constraints, *self._batched) and isinstance(value, Tensor):
                value = value.expand((*batch_shape, *value.shape[rank:]))
            vars(new).setdefault(name, value)
        new._batch_shape = Size(batch_shape)
        return new


class ExponentialFamily(Distribution):
    """Densities `exp(<t(x), theta> - F(theta) + k(x))`, whose entropy and divergences follow from `F`."""

    _natural_params: Any = property(_unwritten("_natural_params"))
    _mean_carrier_measure: Any = property(_unwritten("_mean_carrier_measure"))
    _log_normalizer: Any = _unwritten("_log_normalizer")

    def _tangent(self, towards: Sequence[Any]) -> Tensor:
        """The tangent of `F` at our natural parameters, evaluated at others."""
        with flow.enable_grad():
            here = [
                each.clone() if each.requires_grad else each.detach().requires_grad_() for each in self._natural_params
            ]
            height = self._log_normalizer(*here)
            slopes = flow.autograd.grad(height.sum(), here, create_graph=True)
        for start, end, slope in zip(here, towards, slopes):
            height = height + _sum_rightmost((end - start) * slope, start.ndim - len(self.batch_shape))
        return height

    def entropy(self) -> Tensor:
        """The entropy of each distribution in the batch."""
        return self._tangent([0] * len(self._natural_params)) - self._mean_carrier_measure
