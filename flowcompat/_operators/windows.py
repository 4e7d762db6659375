"""Sums and maxima over windows of the last axes. Pooling and interpolation differ only in their windows.

The axes are taken one at a time, so the work for a 7 x 7 window is 14 steps, not 49.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from flowcompat._core import dtypes
from flowcompat._core.backend import Array
from flowcompat._core.primitive import Primitive, Spec, primitive
from flowcompat._core.tensor import Tensor

_BLOCK = 1 << 16  # elements to gather at once: enough to hide Python, few enough to stay in cache


@dataclasses.dataclass(eq=False)
class Windows:
    """Along an axis of length `size`, window `i` has `count[i]` taps, `step` apart, from `start[i]`.

    A sum multiplies each tap by `weights[tap, i]` and is divided by `divisor[i]`. The tables are host arrays.
    """

    size: int
    start: Array
    count: Array
    step: int = 1
    weights: Array = None
    divisor: Array = None

    def __len__(self) -> int:
        return len(self.start)

    @functools.cached_property
    def transposed(self) -> Windows:
        """The sums that carry a gradient back. Windows never move left, so those over one element are a run too."""
        positions = np.arange(self.size)
        first = np.searchsorted(self.start + self.count, positions, "right")
        count = np.maximum(np.searchsorted(self.start, positions, "right") - first, 0)
        if not len(self) or (self.weights is None and self.divisor is None):
            return Windows(len(self), first, count)
        window = np.minimum(first + np.arange(count.max(initial=1))[:, None], len(self) - 1)
        if self.weights is None:
            return Windows(len(self), first, count, weights=1 / self.divisor[window])
        tap = np.clip(positions - self.start[window], 0, len(self.weights) - 1)
        return Windows(len(self), first, count, weights=self.weights[tap, window])

    @functools.cached_property
    def repeats(self) -> int:
        """How many windows in a row start at each element, if that is the same for all of them. Otherwise 0."""
        times = len(self) // self.size
        return times if np.array_equal(self.start, np.arange(self.size).repeat(times)) else 0

    def blocks(self, array: Array) -> Iterator[Array]:
        """The numbers of the taps, as columns: one at a time for a large array, and many for a small one."""
        taps = np.arange(self.count.max(initial=1))[:, None]
        length = max(_BLOCK * self.size // max(array.size * len(self), 1), 1)
        return (taps[first : first + length] for first in range(0, len(taps), length))

    def gather(self, xp: Any, array: Array, axis: int, taps: Array, fill: Any) -> Array:
        """`array` with two axes, tap and window, in place of `axis`. Taps that a window lacks read `fill`."""
        positions = np.clip(self.start + taps * self.step, 0, self.size - 1)
        block = xp.take(array, xp.asarray(positions), axis)
        block[(*[slice(None)] * axis, *map(xp.asarray, np.nonzero(taps >= self.count)))] = fill
        return block


def remembered_if_short(build: Callable[..., Windows]) -> Callable[..., Windows]:
    """Cache a function whose first two arguments bound the size of its tables. Those of long signals would pile up."""
    cached = functools.lru_cache(256)(build)
    return lambda *args: cached(*args) if max(args[:2]) <= 4096 else build(*args)


def _combine(blocks: Iterator[Array], axis: int, pairwise: Callable[..., Array], reduce: Callable[..., Array]) -> Array:
    parts = (block.squeeze(axis) if block.shape[axis] == 1 else reduce(block, axis) for block in blocks)
    total = next(parts)
    for part in parts:
        pairwise(total, part, out=total)
    return total


def _in_best_order(array: Array, windows: Sequence[Windows]) -> list[tuple[int, Windows]]:
    """Each axis with its windows. Gathering along the last is the slow step, so it gets the smallest array."""
    pairs = list(enumerate(windows, array.ndim - len(windows)))
    return pairs if len(windows[-1]) < windows[-1].size else pairs[::-1]


def _broadcasting(xp: Any, table: Array, array: Array, axis: int) -> Array:
    """A host table whose last axis runs over the windows along `axis`."""
    return xp.asarray(table.reshape(*table.shape, *[1] * (array.ndim - 1 - axis)), array.dtype)


def sum_along(xp: Any, array: Array, axis: int, windows: Windows) -> Array:
    def terms() -> Iterator[Array]:
        for taps in windows.blocks(array):
            block = windows.gather(xp, array, axis, taps, 0)
            if windows.weights is not None:
                block *= _broadcasting(xp, windows.weights[taps[:, 0]], array, axis)
            yield block

    return _combine(terms(), axis, xp.add, xp.sum)


def result_spec(input: Tensor, windows: Sequence[Windows]) -> Spec:
    spec = Spec((*input._array.shape[: -len(windows)], *map(len, windows)), input._kind.dtype)
    return spec.formatted_like(input) if input._array.ndim == len(windows) + 2 else spec


def _window_sums(xp: Any, input: Array, windows: tuple[Windows, ...]) -> Array:
    if not input.size:
        return xp.zeros((*input.shape[: -len(windows)], *map(len, windows)), input.dtype)
    total, divisor = xp.ascontiguousarray(input), None
    for axis, along in _in_best_order(input, windows):
        total = sum_along(xp, total, axis, along)
        if along.divisor is not None:
            factor = _broadcasting(xp, along.divisor, total, axis)
            divisor = factor if divisor is None else divisor * factor
    if divisor is None:
        return total
    if total.dtype.kind in "iu":
        return (total - xp.fmod(total, divisor)) // divisor  # towards zero
    return xp.divide(total, divisor, out=total)


@functools.cache
def window_sums(name: str) -> Primitive:
    """The op `(input, windows)`, with one `Windows` for each of the last axes, whose graph node has this name."""
    return primitive(result_spec, f"{name}Backward0", {"input": transposed_sums}, widen=True)(_window_sums)


def transposed_sums(grad: Tensor, windows: tuple[Windows, ...]) -> Tensor:
    return window_sums("WindowSums")(grad, tuple(along.transposed for along in windows))


def _lowest(array: Array) -> Any:
    return np.iinfo(array.dtype).min if array.dtype.kind in "iu" else -math.inf


def _max_along(xp: Any, array: Array, axis: int, windows: Windows) -> Array:
    blocks = (windows.gather(xp, array, axis, taps, _lowest(array)) for taps in windows.blocks(array))
    return _combine(blocks, axis, xp.maximum, xp.max)


def window_maxima(xp: Any, input: Array, windows: Sequence[Windows]) -> Array:
    best = xp.ascontiguousarray(input)
    for axis, along in _in_best_order(input, windows):
        best = _max_along(xp, best, axis, along)
    return best


def _best_rank(xp: Any, array: Array, ranks: Array, best: Array, axis: int, windows: Windows, nans: bool) -> Array:
    """The highest rank among the taps that hold their window's maximum."""

    def candidates() -> Iterator[Array]:
        for taps in windows.blocks(array):
            block = windows.gather(xp, array, axis, taps, _lowest(array))
            wins = block == xp.expand_dims(best, axis)
            yield windows.gather(xp, ranks, axis, taps, 0) * (wins | xp.isnan(block) if nans else wins)

    return _combine(candidates(), axis, xp.maximum, xp.max)


def _indexed_specs(input: Tensor, windows: Sequence[Windows]) -> tuple[Spec, Spec]:
    spec = result_spec(input, windows)
    return spec, Spec(spec.shape, dtypes.int64, spec.strides)


@primitive(_indexed_specs, widen=True)
def window_maxima_with_indices(xp: Any, input: Array, windows: tuple[Windows, ...]) -> tuple[Array, Array]:
    """Indices count over the pooled axes, flattened. Of equal maxima the first wins, and of NaNs the last."""
    plane = input.shape[-len(windows) :]
    size, best = math.prod(plane), xp.ascontiguousarray(input)
    # Ranks fall from `size` to 1, and those of NaNs rise from `size + 1`. A maximum then needs no branch to choose.
    index = xp.arange(size, dtype=np.min_scalar_type(2 * size + 1)).reshape(*[1] * (input.ndim - len(plane)), *plane)
    ranks, nans = size - index, bool(xp.isnan(best).any())
    if nans:
        ranks = xp.where(xp.isnan(best), size + 1 + index, ranks)
    for axis, along in _in_best_order(input, windows):
        array, best = best, _max_along(xp, best, axis, along)
        ranks = _best_rank(xp, array, ranks, best, axis, along, nans)
    ranks = xp.maximum(ranks, 1)  # a dilated window can lie wholly in the padding
    return best, xp.where(ranks > size, ranks - (size + 1), size - ranks) if nans else size - ranks
