"""Gamma, Dirichlet and binomial samples. Gradients are implicit: a sample moves so as to keep its quantile."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from flowcompat._core import dtypes
from flowcompat._core.backend import CPU, Array, backend_of
from flowcompat._core.dispatch import composite
from flowcompat._core.primitive import Spec, like, primitive
from flowcompat._core.tensor import Tensor, allocate

# torch's sampler rejects one element at a time, so only a loop can follow its seeded stream. Past this many elements
# numpy samples instead, seeded from that stream.
_MOST_IN_STREAM_ORDER = 1024
_RELATIVE_STEP = 1e-5  # of the central differences, which is near the best for float64


def _bulk_generator(generator: Any) -> np.random.Generator:
    return np.random.default_rng(
        allocate((2,), dtypes.int64, _backend_of(generator)).random_(generator=generator).tolist()
    )


def _backend_of(generator: Any) -> Any:
    return CPU if generator is None else backend_of(generator.device)


def _one_gamma(shape: float, uniform: Callable[[], float], normal: Callable[[], float]) -> float:
    """Marsaglia and Tsang's method."""
    if shape in (0, math.inf):
        return shape
    if not shape > 0:
        return math.nan
    boost = 1.0
    if shape < 1:
        boost, shape = (1 - uniform()) ** (1 / shape), shape + 1
    centre = shape - 1 / 3
    while True:
        z = normal()
        cube = (1 + z / math.sqrt(9 * centre)) ** 3
        if cube > 0 and math.log(1 - uniform()) < z * z / 2 + centre * (1 - cube + math.log(cube)):
            return boost * centre * cube
        if centre > 1e15:  # rounding could make the test fail for ever, and the spread is below float32's steps
            return centre


def _gamma_values(shapes: np.ndarray, generator: Any) -> np.ndarray:
    if shapes.size > _MOST_IN_STREAM_ORDER:
        return _bulk_generator(generator).standard_gamma(np.where(shapes >= 0, np.abs(shapes), np.nan))
    cell = allocate((), dtypes.float64, _backend_of(generator))
    draws = (lambda: cell.uniform_(generator=generator).item(), lambda: cell.normal_(generator=generator).item())
    return np.reshape([_one_gamma(shape, *draws) for shape in shapes.ravel().tolist()], shapes.shape)


def _on_host(xp: Any, array: Array) -> np.ndarray:
    return np.asarray(array if xp is np else array.get(), np.float64)


def _quantile_slope(below: Any, above: Any, shape: np.ndarray, log_density: np.ndarray) -> np.ndarray:
    """How fast a sample moves with `shape`, given the mass on each side of it as functions of `shape`."""
    step = _RELATIVE_STEP * np.minimum(shape, np.sqrt(shape))
    lower = below(shape) < 0.5  # differences of the smaller side lose least

    def log_side(at: np.ndarray) -> np.ndarray:
        return np.log(np.where(lower, below(at), above(at)))

    rate = (log_side(shape + step) - log_side(shape - step)) / (2 * step)
    slope = np.where(lower, -rate, rate) * np.exp(log_side(shape) - log_density)
    return np.where(np.isfinite(slope) | np.isnan(shape), slope, 0)  # not finite where the sample underflowed


def _not_twice(grad: Tensor) -> Tensor:
    raise NotImplementedError("the second derivative of gamma and Dirichlet samples is not implemented")


@primitive(like, "StandardGammaGradBackward0", {"shape": _not_twice, "sample": _not_twice})
def _gamma_slope(xp: Any, shape: Array, sample: Array) -> Array:
    from scipy import special

    a, x = _on_host(xp, shape), _on_host(xp, sample)
    sides = (lambda at: special.gammainc(at, x), lambda at: special.gammaincc(at, x))
    slope = _quantile_slope(*sides, a, (a - 1) * np.log(x) - x - special.gammaln(a))
    return xp.asarray(np.where(a < 1e8, slope, np.sqrt(x / a)))  # the density cancels there, and is all but normal


@primitive(like, "DirichletGradBackward0", {"shape": _not_twice, "sample": _not_twice})
def _dirichlet_slope(xp: Any, shape: Array, sample: Array) -> Array:
    """Of each entry with its own concentration, through its beta marginal, for each unit that the others hold."""
    from scipy import special

    a, x = _on_host(xp, shape), _on_host(xp, sample)
    b = a.sum(-1, keepdims=True) - a
    sides = (lambda at: special.betainc(at, b, x), lambda at: special.betaincc(at, b, x))
    return xp.asarray(_quantile_slope(*sides, a, (a - 1) * np.log(x) + b * np.log1p(-x) - special.betaln(a, b)))


def _floating(input: Tensor, *rest: Any) -> Spec:
    if not input.dtype.is_floating_point:
        raise RuntimeError(f"sampling needs floating-point parameters, but got {input.dtype}")
    return Spec(input.shape, input.dtype)


@primitive(
    _floating, "StandardGammaBackward0", {"input": lambda grad, input, result: grad * _gamma_slope(input, result)}
)
def _gamma(xp: Any, input: Array, generator: Any, tiny: float) -> Array:
    return xp.asarray(np.maximum(_gamma_values(_on_host(xp, input), generator), tiny))


def _dirichlet_gradient(grad: Tensor, input: Tensor, result: Tensor) -> Tensor:
    return _dirichlet_slope(input, result) * (grad - (result * grad).sum(-1, keepdim=True))


@primitive(_floating, "DirichletBackward0", {"input": _dirichlet_gradient})
def _dirichlet(xp: Any, input: Array, generator: Any, limits: dtypes.finfo) -> Array:
    gammas = np.maximum(_gamma_values(_on_host(xp, input), generator), np.finfo(np.float64).tiny)
    return xp.asarray((gammas / gammas.sum(-1, keepdims=True)).clip(limits.tiny, 1 - limits.eps / 2))


@primitive(_floating)
def _binomial(xp: Any, count: Array, prob: Array, generator: Any) -> Array:
    trials, chance = _on_host(xp, count).clip(min=0), _on_host(xp, prob).clip(0, 1)
    known = (trials < 2.0**63) & ~np.isnan(chance)
    draws = _bulk_generator(generator).binomial(np.where(known, trials, 0).astype(np.int64), np.where(known, chance, 0))
    return xp.asarray(np.where(known, draws, np.nan))


@composite("torch")
def _standard_gamma(input: Tensor, generator: Any = None) -> Tensor:
    """A gamma sample of rate 1 for each shape in `input`."""
    return _gamma(input, generator, dtypes.finfo(input.dtype).tiny)


@composite("torch")
def _sample_dirichlet(input: Tensor, generator: Any = None) -> Tensor:
    """A probability vector for each vector of concentrations along the last dimension."""
    return _dirichlet(input, generator, dtypes.finfo(input.dtype))


@composite("torch")
def binomial(count: Tensor, prob: Tensor, generator: Any = None) -> Tensor:
    """The number of successes in `count` trials that each succeed with probability `prob`."""
    return _binomial(count.expand(np.broadcast_shapes(count.shape, prob.shape)), prob, generator)
