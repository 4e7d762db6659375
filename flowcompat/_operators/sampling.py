"""Tensors of random numbers. On every device they are drawn on the host."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowcompat._core import dtypes, geometry
from flowcompat._core.autograd.graph import requires_grad
from flowcompat._core.backend import CPU, META, Array
from flowcompat._core.dispatch import composite
from flowcompat._core.generator import Generator, default_generator_of
from flowcompat._core.geometry import integers
from flowcompat._core.mutation import assign, check_writable, note_write
from flowcompat._core.primitive import fused
from flowcompat._core.state import state
from flowcompat._core.tensor import Tensor, allocate, from_host
from flowcompat._operators import draws
from flowcompat._operators.binning import searchsorted
from flowcompat._operators.conversion import host_array
from flowcompat._operators.creation import computed, factory, made, made_like, number_of, options_of
from flowcompat._operators.views import sizes_of

Draw = Callable[[Generator, int], Array]  # the next so many values
_CHUNK = 1 << 15  # elements drawn at a time, so that the steps of a draw stay in the cache


def _source(input: Tensor, generator: Generator | None) -> Generator:
    place = CPU.device if input.is_meta else input.device
    if generator is None:
        return default_generator_of(place)
    if not isinstance(generator, Generator):
        raise TypeError(f"argument 'generator' must be torch.Generator, not {type(generator).__name__}")
    if generator.device.type != place.type and not input.is_meta:
        raise RuntimeError(f"Expected a '{place.type}' device type for generator but found '{generator.device.type}'")
    return generator


def _outermost_first(input: Tensor) -> list[int]:
    strides = input.stride()
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def _draw_into(flat: Array, source: Generator, draw: Draw) -> None:
    starts = range(0, max(flat.size - draws.BLOCK, 1), _CHUNK)  # the last chunk is never less than a block
    for start, end in itertools.pairwise((*starts, flat.size)):
        flat[start:end] = draw(source, end - start)


def _sample_(input: Tensor, generator: Generator | None, draw: Draw) -> Tensor:
    """Overwrite the elements, in the order in which they lie in memory."""
    source, backend = _source(input, generator), input._kind.backend
    check_writable(input, recorded=False)
    if state.grad and requires_grad(input):
        input.zero_()  # autograd need only hear that the old values no longer count
    if backend is not META and input._array.size:
        target = input if input._kind.contiguous else input.detach().permute(_outermost_first(input))
        host = target if backend is CPU and target._kind.contiguous else allocate(target._array.shape, input.dtype)
        CPU.run(_draw_into, host._array.reshape(-1), source, draw)
        if host is not target:
            assign(target, host)
    note_write(input)
    return input


def _need_float(name: str, input: Tensor) -> dtypes.dtype:
    if not input.dtype.is_floating_point:
        raise NotImplementedError(f"\"{name}\" not implemented for '{input.dtype.label}'")
    return input.dtype


def _parts(input: Tensor) -> Tensor:
    return input._view_as_real() if input.dtype.is_complex else input


@composite("Tensor")
def uniform_(input: Tensor, low: float = 0, to: float = 1, *, generator: Any = None, **keywords: float) -> Tensor:
    """Fill with numbers from `from` up to `to`, which is left out."""
    low, high, parts = float(_from_keyword("uniform_", low, keywords)), float(to), _parts(input)
    dtype = _need_float("check_uniform_bounds", parts)
    if not low <= high:
        raise RuntimeError(f"uniform_ expects to return a [from, to) range, but found from={low:g} > to={high:g}")
    if max(-low, high, high - low) > dtypes.finfo(dtype).max:
        raise RuntimeError(f"uniform_: the range from {low:g} to {high:g} is out of bounds for {dtype}")
    _sample_(parts, generator, lambda source, count: draws.uniform(source, count, dtype, low, high))
    return input


def _from_keyword(name: str, positional: Any, keywords: dict[str, Any]) -> Any:
    """The argument `from`, which Python does not allow as a parameter's name."""
    if keywords.keys() - {"from"}:
        raise TypeError(f"{name}() got an unexpected keyword argument among {sorted(keywords)}")
    return keywords.get("from", positional)


@composite("Tensor")
def normal_(input: Tensor, mean: float = 0, std: float = 1, *, generator: Any = None) -> Tensor:
    """Fill with normally distributed numbers."""
    mean, std, parts = float(mean), float(std), _parts(input)
    dtype = _need_float("normal_kernel_cpu", parts)
    if not std >= 0:
        raise RuntimeError(f"normal expects std >= 0.0, but found std {std:g}")
    scale = std if parts is input else std / math.sqrt(2)
    in_blocks = parts._kind.contiguous and parts.numel() >= draws.BLOCK

    def draw(source: Generator, count: int) -> Array:
        values = draws.normal_in_blocks(source, count, dtype) if in_blocks else draws.normal_in_pairs(source, count)
        return values if (mean, scale) == (0, 1) else values * scale + mean

    _sample_(parts, generator, draw)
    return input


def _require(condition: bool, name: str, wanted: str, value: float) -> None:
    if not condition:
        raise RuntimeError(f"{name} expects {wanted}, but found {value}")


@composite("Tensor")
def log_normal_(input: Tensor, mean: float = 1, std: float = 2, *, generator: Any = None) -> Tensor:
    """Fill with numbers whose logarithm is normally distributed."""
    _need_float("log_normal_cpu", input)
    _require(std > 0, "log_normal_", "std > 0.0", std)
    return _sample_(input, generator, lambda source, n: np.exp(draws.normal_in_pairs(source, n) * std + mean))


@composite("Tensor")
def exponential_(input: Tensor, lambd: float = 1, *, generator: Any = None) -> Tensor:
    """Fill with exponentially distributed numbers, at the rate `lambd`."""
    _need_float("exponential_cpu", input)
    _require(lambd > 0, "exponential_", "lambda > 0.0", lambd)
    return _sample_(input, generator, lambda source, n: np.log1p(-source._uniform(n)) * (-1 / float(lambd)))


@composite("Tensor")
def cauchy_(input: Tensor, median: float = 0, sigma: float = 1, *, generator: Any = None) -> Tensor:
    """Fill with numbers from a Cauchy distribution."""
    _need_float("cauchy_cpu", input)
    _require(sigma > 0, "cauchy_", "sigma > 0.0", sigma)
    return _sample_(input, generator, lambda source, n: np.tan(math.pi * (source._uniform(n) - 0.5)) * sigma + median)


@composite("Tensor")
def geometric_(input: Tensor, p: float, *, generator: Any = None) -> Tensor:
    """Fill with the numbers of trials up to a first success."""
    _require(0 < p < 1, "geometric_", "p to be in (0, 1)", p)
    return _sample_(input, generator, lambda source, n: np.ceil(np.log(source._uniform(n)) / math.log1p(-p)))


def _whole_numbers(dtype: dtypes.dtype) -> tuple[int, int]:
    """The least and the greatest of the run of integers that a dtype holds exactly."""
    if dtype is dtypes.bool_:
        return 0, 1
    if dtype.is_floating_point:
        most = int(2 / dtypes.finfo(dtype).eps)
        return -most, most
    if dtype.category != dtypes.INTEGRAL:
        raise NotImplementedError(f"\"random_\" not implemented for '{dtype.label}'")
    return dtypes.iinfo(dtype).min, dtypes.iinfo(dtype).max


@composite("Tensor")
def random_(input: Tensor, *bounds: int | None, generator: Any = None, **keywords: int | None) -> Tensor:
    """Fill with integers below `to`, or from `from` up to it. The dtype sets an upper bound that is not given."""
    given = (*bounds, keywords.pop("to")) if "to" in keywords else bounds
    low = operator.index(_from_keyword("random_", given[0] if len(given) == 2 else 0, keywords))
    if len(given) > 2:
        raise TypeError(f"random_() takes at most two bounds, but got {given}")
    dtype = input.dtype
    least, most = _whole_numbers(dtype)
    last = given[-1] if given else None
    high = most + 1 if last is None else operator.index(last)
    if low >= high:
        raise RuntimeError(f"random_ expects 'from' to be less than 'to', but got from={low} >= to={high}")
    if dtype.is_floating_point:
        most = int(min(dtypes.finfo(dtype).max, 2**63))
        least = -most
    if low < least or high - 1 > most:
        raise RuntimeError(f"{'from' if low < least else 'to - 1'} is out of bounds for {dtype.name}: [{low}, {high})")
    wide = None if given else dtype.itemsize == 8
    start = np.uint64(0 if high - low == 2**64 else low % 2**64)

    def draw(source: Generator, count: int) -> Array:
        return (draws.integers_below(source, count, high - low, wide) + start).view(np.int64)

    return _sample_(input, generator, draw)


@composite("Tensor")
def bernoulli_(input: Tensor, p: Any = 0.5, *, generator: Any = None) -> Tensor:
    """Fill with ones, each with probability `p`, and zeros."""
    if not isinstance(p, Tensor):
        _require(0 <= p <= 1, "bernoulli_", "p to be in [0, 1]", p)
        return _sample_(input, generator, lambda source, count: source._uniform(count) < p)
    precision = _need_float("bernoulli_tensor_cpu_p_", p).opmath
    chances = p.detach().expand_as(input)
    if not input.is_meta and not ((p >= 0) & (p <= 1)).all():
        raise RuntimeError("Expected p_in >= 0 && p_in <= 1 to be true: bernoulli needs probabilities")
    noise = _sample_(_empty_like(input, precision), generator, lambda source, n: source._uniform(n, precision))
    return input.copy_(noise < chances.to(input.device))


def _empty_like(input: Tensor, dtype: dtypes.dtype) -> Tensor:
    return allocate(input._array.shape, dtype, input._kind.backend, geometry.preserved_strides(*input._layout()))


@fused("BernoulliBackward0", {"input": lambda grad: grad.new_zeros(grad.shape)})
def _bernoulli(input: Tensor, p: float | None, generator: Any) -> Tensor:
    return bernoulli_(input.new_empty(input.shape), input if p is None else p, generator=generator)


@composite("torch", "Tensor")
def bernoulli(input: Tensor, p: float | None = None, *, generator: Any = None) -> Tensor:
    """Ones and zeros, with the elements of `input` as the probabilities of a one unless `p` is given."""
    return _bernoulli(input, p, generator)


@factory("torch")
def rand(*sizes: Any, size: Sequence[int] | None = None, generator: Any = None, **options: Any) -> Tensor:
    """Numbers in [0, 1)."""
    return made(sizes_of(sizes, size), options_of(**options), lambda new: uniform_(new, generator=generator))


@factory("torch")
def randn(*sizes: Any, size: Sequence[int] | None = None, generator: Any = None, **options: Any) -> Tensor:
    """Standard normal numbers."""
    return made(sizes_of(sizes, size), options_of(**options), lambda new: normal_(new, generator=generator))


def _bounds(name: str, given: Sequence[Any], low: Any, high: Any) -> tuple[Any, Any]:
    """`(high)` or `(low, high)`, each by position or by keyword."""
    bounds = [each for each in (low, *given, high) if each is not None]
    if len(bounds) not in (1, 2) or (low is not None and high is None):
        raise TypeError(f"{name}() takes an upper bound, or a lower and an upper one, but got {bounds}")
    return (0, bounds[0]) if len(bounds) == 1 else (bounds[0], bounds[1])


@factory("torch")
def randint(
    *args: Any, low: Any = None, high: Any = None, size: Any = None, generator: Any = None, **options: Any
) -> Tensor:
    """`randint([low,] high, size)`: integers from `low` up to `high`, which is left out."""
    if size is None and args:
        args, size = args[:-1], args[-1]
    if not isinstance(size, (tuple, list)):
        raise TypeError(f"randint(): argument 'size' must be tuple of ints, not {type(size).__name__}")
    bounds, chosen = _bounds("randint", args, low, high), options_of(dtypes.int64, **options)
    return made(integers(size), chosen, lambda new: random_(new, *bounds, generator=generator))


@composite("torch")
def rand_like(input: Tensor, *, generator: Any = None, **options: Any) -> Tensor:
    """`rand`, with the shape, dtype, device and dimension order of `input`."""
    return made_like(input, lambda new: uniform_(new, generator=generator), **options)


@composite("torch")
def randn_like(input: Tensor, *, generator: Any = None, **options: Any) -> Tensor:
    """`randn`, with the shape, dtype, device and dimension order of `input`."""
    return made_like(input, lambda new: normal_(new, generator=generator), **options)


@composite("torch")
def randint_like(
    input: Tensor, *args: Any, low: Any = None, high: Any = None, generator: Any = None, **options: Any
) -> Tensor:
    """`randint`, with the shape, dtype, device and dimension order of `input`."""
    bounds = [int(number_of(bound)) for bound in _bounds("randint_like", args, low, high)]
    return made_like(input, lambda new: random_(new, *bounds, generator=generator), **options)


@factory("torch")
def randperm(n: int, *, generator: Any = None, **options: Any) -> Tensor:
    """The integers below `n`, in random order."""
    count, chosen = operator.index(n), options_of(dtypes.int64, **options)
    if count < 0:
        raise RuntimeError(f"n must be non-negative, got {count}")
    if count - 1 > _whole_numbers(chosen[0])[1]:
        raise RuntimeError(f"n is too large for result tensor type: {chosen[0]} cannot hold {count - 1}")
    source = _source(allocate((), *chosen[:2]), generator)
    return computed((count,), chosen, lambda: draws.permutation(source, count))


def _no_gradients(grad: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
    return [grad.new_zeros(grad.shape) if need else None for need in needs]


@fused("NormalBackward3", _no_gradients)
def _normal(mean: Any, std: Any, generator: Any) -> Tensor:
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    result = tensors[0].new_empty(geometry.broadcast_shapes(*[each._array.shape for each in tensors]))
    if not isinstance(std, Tensor):
        return result.normal_(0, std, generator=generator).add_(mean)
    if not std.is_meta and not (std >= 0).all():
        raise RuntimeError("normal expects all elements of std >= 0.0")
    return result.normal_(generator=generator).mul_(std).add_(mean)


@factory("torch")
def normal(mean: Any, std: Any = 1.0, size: Any = None, *, generator: Any = None, **options: Any) -> Tensor:
    """Normally distributed numbers: one for each element of tensor arguments, or `size` of them."""
    if size is not None:
        return made(integers(size), options_of(**options), lambda new: normal_(new, mean, std, generator=generator))
    if not (isinstance(mean, Tensor) or isinstance(std, Tensor)):
        raise TypeError("normal() needs a size when neither mean nor std is a Tensor")
    return _normal(mean, std, generator).to(**options) if options else _normal(mean, std, generator)


@fused("PoissonBackward0", _no_gradients)
def _poisson(input: Tensor, generator: Any) -> Tensor:
    source, result = _source(input, generator), input.new_empty(input.shape)
    if input.is_meta:
        return result
    rates = host_array(input)
    if not ((rates >= 0) & (rates < 2**62)).all():
        raise RuntimeError("invalid Poisson rate, expected rate to be non-negative and finite")
    return assign(result, from_host(draws.poisson(source, rates)))


@composite("torch")
def poisson(input: Tensor, generator: Any = None) -> Tensor:
    """Counts from Poisson distributions with these rates."""
    _need_float("poisson_cpu", input)
    return _poisson(input, generator)


def _check_weights(weights: Tensor) -> None:
    if not ((weights >= 0) & (weights < math.inf)).all():
        raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0")
    if not (weights > 0).any(-1).all():
        raise RuntimeError("invalid multinomial distribution (sum of probabilities <= 0)")


def _with_replacement(weights: Tensor, count: int, generator: Any) -> Tensor:
    # Summed in the weights' own precision, since a draw near a boundary has to fall on torch's side of it.
    totals = from_host(np.cumsum(host_array(weights), -1), weights._kind.backend)
    places = weights.new_empty((*weights.shape[:-1], count), dtype=dtypes.float64).uniform_(generator=generator)
    return searchsorted((totals / totals[..., -1:]).double(), places)


@composite("torch", "Tensor")
def multinomial(input: Tensor, num_samples: int, replacement: bool = False, *, generator: Any = None) -> Tensor:
    """Positions in each row, drawn in proportion to its weights."""
    if input.ndim not in (1, 2):
        raise RuntimeError(f"prob_dist must be 1 or 2 dim, but has {input.ndim}")
    if not input.dtype.is_floating_point:
        raise RuntimeError(f"multinomial only supports floating-point dtypes for input, got: {input.dtype.label}")
    if num_samples <= 0:
        raise RuntimeError("cannot sample n_sample <= 0 samples")
    if num_samples > input.size(-1) and not replacement:
        raise RuntimeError("cannot sample n_sample > prob_dist.size(-1) samples without replacement")
    weights = input.detach()
    if weights.is_meta:
        return weights.new_empty((*weights.shape[:-1], num_samples), dtype=dtypes.int64)
    _check_weights(weights)
    if replacement and num_samples > 1:
        return _with_replacement(weights, num_samples, generator)
    # Each category runs a race with an exponential waiting time.
    speeds = weights / exponential_(_empty_like(weights, weights.dtype), generator=generator)
    return speeds.argmax(-1, keepdim=True) if num_samples == 1 else speeds.topk(num_samples).indices
