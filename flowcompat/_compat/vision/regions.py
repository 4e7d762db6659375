"""Pooling over regions of interest.

Each averaging operator is a sparse matrix from an image's cells to a region's bins, and its gradient is the transpose.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]


@dataclass
class Taps:
    """The entries of that matrix: which cell of which image goes into which bin, with what weight."""

    bin: Array  # counted over all regions
    cell: Array  # y * width + x
    weight: Array


def _enumerate_grids(rows: Array, columns: Array) -> tuple[Array, Array, Array]:
    """For grids of these sizes, every point in order: its grid, row and column."""
    sizes = rows * columns
    grid = np.repeat(np.arange(len(sizes)), sizes)
    within = np.arange(len(grid)) - (np.cumsum(sizes) - sizes)[grid]
    return grid, *np.divmod(within, columns[grid])


def _per_bin(along_y: Array, along_x: Array) -> tuple[Array, Array]:
    """Spread values per (region, bin row) and per (region, bin column) over all bins."""
    y, x = np.broadcast_arrays(along_y[:, :, None], along_x[:, None, :])
    return y.ravel(), x.ravel()


def _neighbours(position: Array, size: int) -> tuple[Array, Array]:
    """The two cells around each position along one axis, and their shares."""
    position = np.clip(position, 0, size - 1)
    low = position.astype(np.int64)
    share = position - low.astype(position.dtype)
    return np.stack([low, np.minimum(low + 1, size - 1)], 1), np.stack([1 - share, share], 1)


def sampled_taps(corners: Array, bins: tuple[int, int], size: tuple[int, int], ratio: int, least: float) -> Taps:
    """Average bilinear samples on a grid in each bin. `corners` are (x1, y1, x2, y2); no side is under `least`."""
    real = corners.dtype
    starts, steps, counts = [], [], []
    for start, end, number in ((corners[:, 1], corners[:, 3], bins[0]), (corners[:, 0], corners[:, 2], bins[1])):
        step = np.maximum(end - start, least)[:, None] / number
        count = np.full(step.shape, ratio) if ratio > 0 else np.ceil(step).clip(0).astype(np.int64)
        starts.append(start[:, None] + np.arange(number, dtype=real) * step)
        steps.append(step.repeat(number, 1))
        counts.append(count.repeat(number, 1))
    (top, left), (tall, wide), (rows, columns) = _per_bin(*starts), _per_bin(*steps), _per_bin(*counts)

    bin, row, column = _enumerate_grids(rows, columns)
    y = top[bin] + (row.astype(real) + 0.5) * tall[bin] / rows[bin].astype(real)
    x = left[bin] + (column.astype(real) + 0.5) * wide[bin] / columns[bin].astype(real)
    inside = (y >= -1) & (y <= size[0]) & (x >= -1) & (x <= size[1])
    bin = bin[inside]
    (ys, y_shares), (xs, x_shares) = _neighbours(y[inside], size[0]), _neighbours(x[inside], size[1])
    weight = y_shares[:, :, None] * x_shares[:, None, :] / (rows * columns)[bin, None, None].astype(real)
    return Taps(bin.repeat(4), (ys[:, :, None] * size[1] + xs[:, None, :]).ravel(), weight.ravel())


def whole_cell_taps(
    corners: Array, bins: tuple[int, int], size: tuple[int, int], inclusive: bool, margin: int = 0
) -> Taps:
    """Average the cells that each bin touches, once the corners are rounded.

    `inclusive` counts a region's far edges in, and `margin` leaves that many of the image's last rows and columns out.
    """
    real = corners.dtype
    rounded = np.trunc(corners + np.copysign(0.5, corners).astype(real)).astype(np.int64)
    firsts, counts = [], []
    for start, end, number, limit in zip(rounded.T[[1, 0]], rounded.T[[3, 2]], bins, size):
        edges = (
            np.arange(number + 1, dtype=real) * (np.maximum(end - start + inclusive, 1).astype(real) / number)[:, None]
        )
        highest = limit - margin
        first = np.clip(np.floor(edges[:, :-1]).astype(np.int64) + start[:, None], 0, highest)
        last = np.clip(np.ceil(edges[:, 1:]).astype(np.int64) + start[:, None], 0, highest)
        firsts.append(first)
        counts.append(np.maximum(last - first, 0))
    (top, left), (rows, columns) = _per_bin(*firsts), _per_bin(*counts)
    bin, row, column = _enumerate_grids(rows, columns)
    return Taps(bin, (top[bin] + row) * size[1] + left[bin] + column, 1 / (rows * columns)[bin].astype(real))


@dataclass
class Averaging:
    """The linear map from images (N, C, H, W) to regions (K, C / groups, *bins).

    `groups` is 1, or the number of bins where each bin reads channels of its own.
    """

    taps: Taps
    images: Array  # of each region
    shape: tuple[int, ...]
    bins: tuple[int, int]
    groups: int

    def forward(self, input: Array) -> Array:
        """Pool."""
        batch, channels, height, width = self.shape
        kept = channels // self.groups
        cells = input.reshape(batch, kept, self.groups * height * width).transpose(0, 2, 1)
        pooled = self._matrix() @ cells.reshape(batch * self.groups * height * width, kept)
        return pooled.reshape(len(self.images), *self.bins, kept).transpose(0, 3, 1, 2)

    def backward(self, grad: Array) -> Array:
        """Send gradients of the bins back to the cells."""
        batch, _, height, width = self.shape
        matrix, kept = self._matrix(), grad.shape[1]
        cells = matrix.T @ grad.transpose(0, 2, 3, 1).reshape(matrix.shape[0], kept)
        return cells.reshape(batch, self.groups * height * width, kept).transpose(0, 2, 1).reshape(self.shape)

    def _matrix(self) -> Any:
        from scipy.sparse import csr_array  # slow to load, and torchvision is mostly imported for other things

        batch, _, height, width = self.shape
        per_region = self.bins[0] * self.bins[1]
        plane = self.images[self.taps.bin // per_region] * self.groups + self.taps.bin % self.groups
        entries = (self.taps.weight, (self.taps.bin, plane * height * width + self.taps.cell))
        return csr_array(entries, shape=(len(self.images) * per_region, batch * self.groups * height * width))


def region_maxima(image: Array, taps: Taps, bin_count: int) -> tuple[Array, Array]:
    """For one region of one image (C, H * W): each bin's largest value and its cell, or 0 and -1 for an empty bin."""
    values = np.zeros((len(image), bin_count), image.dtype)
    cells = np.full(values.shape, -1, np.int32)
    if len(taps.bin):
        filled, starts, lengths = np.unique(taps.bin, return_index=True, return_counts=True)
        candidates = image[:, taps.cell]
        best = np.fmax(np.fmax.reduceat(candidates, starts, axis=1), np.finfo(image.dtype).min)
        places = np.where(candidates == best.repeat(lengths, axis=1), taps.cell, image.shape[1])
        first = np.minimum.reduceat(places, starts, axis=1)
        values[:, filled], cells[:, filled] = best, np.where(first < image.shape[1], first, -1)
    return values, cells
