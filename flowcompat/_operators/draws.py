"""Host arrays of random values, each using up the stream just as torch's CPU sampler does."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from flowcompat._core import dtypes
from flowcompat._core.backend import Array
from flowcompat._core.generator import Generator

BLOCK = 16  # normal numbers that are made together
_WIDE_RANGE = 1 << 28  # from here on an integer takes 64 bits of the stream
_EXACT_POISSON = 1 << 16  # elements


def uniform(source: Generator, count: int, dtype: dtypes.dtype, low: float, high: float) -> Array:
    """Between the bounds, and short of `high` even after rounding to `dtype`."""
    values, rounded = source._uniform(count, dtype.opmath), dtype.numpy.type
    if (low, high) == (0, 1) and dtype.opmath is dtype:
        return values
    start, end = values.dtype.type(low), values.dtype.type(high)
    if values.itemsize == 4:  # wider, so that there is one rounding as in a fused multiply-add
        values = values.astype(np.float64)
    values *= end - start
    values += start
    values = values.astype(dtype.opmath.numpy, copy=False).astype(dtype.numpy, copy=False)
    values[values == rounded(high)] = rounded(low)
    return values


def _box_muller(for_radius: Array, for_angle: Array) -> tuple[Array, Array]:
    radius, angle = np.sqrt(-2 * np.log(1 - for_radius)), for_angle * (2 * math.pi)
    return radius * np.cos(angle), radius * np.sin(angle)


def _normal_in_place(values: Array) -> None:
    blocks = values.reshape(-1, 2, BLOCK // 2)
    blocks[:, 0], blocks[:, 1] = _box_muller(*np.ascontiguousarray(blocks.transpose(1, 0, 2)))


def normal_in_blocks(source: Generator, count: int, dtype: dtypes.dtype) -> Array:
    """Standard normal numbers for a contiguous tensor of a block or more. A ragged end is drawn afresh."""
    whole = count - count % BLOCK
    values = source._uniform(count if dtype.opmath is dtype else whole, dtype.opmath)
    _normal_in_place(values[:whole])
    if count % BLOCK:
        values = np.concatenate([values[: count - BLOCK], source._uniform(BLOCK, dtype.opmath)])
        _normal_in_place(values[-BLOCK:])
    return values


def normal_in_pairs(source: Generator, count: int) -> Array:
    """Standard normal numbers for any other tensor. Half a pair that is left over waits in the generator."""
    waiting = [] if source._spare_normal is None else [source._spare_normal]
    pairs = source._uniform((count - len(waiting) + 1) // 2 * 2)
    pairs[::2], pairs[1::2] = _box_muller(pairs[1::2], pairs[::2])
    values = np.concatenate([waiting, pairs])
    source._spare_normal = float(values[-1]) if values.size > count else None
    return values[:count]


def integers_below(source: Generator, count: int, span: int, wide: bool | None = None) -> Array:
    """Whole numbers from 0 up to `span`, which is left out, as uint64."""
    words = source._words(count, span >= _WIDE_RANGE if wide is None else wide).astype(np.uint64, copy=False)
    return words if span == 2**64 else words % np.uint64(span)


def permutation(source: Generator, count: int) -> Array:
    """What swapping each place in turn with a random later one leaves, worked out without making the swaps."""
    steps = np.arange(count)
    targets = steps.copy()
    if count > 1:
        words = source._words(count - 1, wide=count >= 2**32 // 20)
        targets[:-1] += (words % (count - steps[:-1]).astype(words.dtype)).astype(np.int64)
    # A step takes what the last step with the same target left there, which that step had found in its own place.
    order = np.argsort(targets * count + steps)
    repeats = targets[order[1:]] == targets[order[:-1]]
    found = steps.copy()  # first the last step to target each place; then, by following those, what it held in its turn
    np.minimum.at(found, targets, 0)
    np.maximum.at(found, targets, steps)
    while not np.array_equal(found, further := found[found]):
        found = further
    targets[order[1:][repeats]] = found[order[:-1][repeats]]
    return targets


def _one_by_one(source: Generator) -> Iterator[float]:
    """Uniform numbers, fetched in batches. Closing it gives back those that were not used."""
    while True:
        before, used = source._source.bit_generator.state, 0
        try:
            for value in source._uniform(256).tolist():
                used += 1
                yield value
        except GeneratorExit:
            source._source.bit_generator.state = before
            source._uniform(used)
            raise


def _poisson_count(rate: float, uniforms: Iterator[float]) -> int:
    """Knuth's product of uniforms for a low rate, and Hörmann's transformed rejection (PTRS) for a high one."""
    if rate < 10:
        count, product, limit = 0, 1.0, math.exp(-rate)
        while rate and (product := product * next(uniforms)) > limit:
            count += 1
        return count
    width = 0.931 + 2.53 * math.sqrt(rate)
    tail, hat, squeeze = 0.02483 * width - 0.059, 1.1239 + 1.1328 / (width - 3.4), 0.9277 - 3.6224 / (width - 2)
    while True:
        offset, height = next(uniforms) - 0.5, next(uniforms)
        margin = 0.5 - abs(offset)
        count = math.floor((2 * tail / margin + width) * offset + rate + 0.43)
        if margin >= 0.07 and height <= squeeze:
            return count
        if count >= 0 and (margin >= 0.013 or height <= margin):
            density = count * math.log(rate) - rate - math.lgamma(count + 1)
            if math.log(height * hat / (tail / margin**2 + width)) <= density:
                return count


def poisson(source: Generator, rates: Array) -> Array:
    """Where each draw starts in torch's stream depends on the one before, so a large tensor uses numpy's sampler."""
    if rates.size > _EXACT_POISSON:
        return source._source.poisson(rates)
    uniforms = _one_by_one(source)
    counts = [_poisson_count(rate, uniforms) for rate in rates.ravel().tolist()]
    uniforms.close()  # type: ignore[attr-defined]
    return np.array(counts, np.float64).reshape(rates.shape)
