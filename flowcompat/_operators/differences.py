"""Finite differences, and integration by the trapezoid rule."""

from __future__ import annotations

from typing import Any

from flowcompat._core import dtypes
from flowcompat._core.dispatch import composite
from flowcompat._core.geometry import wrap_dim, wrap_dims
from flowcompat._core.tensor import Tensor
from flowcompat._operators.joining import cat
from flowcompat._operators.pointwise import BOTH


def _neighbours(input: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Without the last element along `dim`, and without the first."""
    length = input.size(dim)
    pairs = max(length - 1, 0)
    return input.narrow(dim, 0, pairs), input.narrow(dim, length - pairs, pairs)


@composite(*BOTH)
def diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    """The differences of neighbours along `dim`, taken `n` times."""
    if not input.ndim:
        raise RuntimeError("diff expects input to be at least one-dimensional")
    if n < 0:
        raise RuntimeError(f"order must be non-negative but got {n}")
    if n and (prepend is not None or append is not None):
        input = cat([part for part in (prepend, input, append) if part is not None], dim)
    steps = min(n, input.size(dim))
    for _ in range(steps):
        earlier, later = _neighbours(input, dim)
        input = later ^ earlier if input.dtype is dtypes.bool_ else later - earlier
    return input if steps else input.clone()


def _slopes(values: Tensor, spacing: Any, edge_order: int) -> Tensor:
    """The derivative along the last dimension: at each point, that of the parabola through it and its neighbours."""
    length = values.shape[-1]
    if length <= edge_order:
        raise RuntimeError("torch.gradient expected each dimension size to be at least edge_order+1")
    if isinstance(spacing, Tensor) and spacing.ndim:
        if spacing.shape != (length,):
            raise RuntimeError(f"torch.gradient expected {length} coordinates, but got shape {list(spacing.shape)}")
        steps = spacing.diff()
        before, after = _neighbours(steps, -1)
    else:
        steps = before = after = spacing
    secants = values.diff() / steps
    left, right = _neighbours(secants, -1)
    bend = (right - left) / (before + after)
    first, last = secants[..., :1], secants[..., -1:]
    if edge_order == 2:
        first, last = first - (bend * before)[..., :1], last + (bend * after)[..., -1:]
    return cat([first, left + bend * before, last], -1)


@composite("torch")
def gradient(input: Tensor, *, spacing: Any = None, dim: Any = None, edge_order: int = 1) -> tuple[Tensor, ...]:
    """Estimate the derivative along each of `dim`. `spacing` is a step, or a step or coordinates for each."""
    if edge_order not in (1, 2):
        raise RuntimeError("torch.gradient only supports edge_order=1 and edge_order=2.")
    if input.dtype in (dtypes.uint8, dtypes.bool_):
        raise RuntimeError(f"torch.gradient does not support {input.dtype.name} input.")
    dims = range(input.ndim) if dim is None else wrap_dims(dim, input.ndim)
    spacings = spacing if isinstance(spacing, (tuple, list)) else [1 if spacing is None else spacing] * len(dims)
    if len(spacings) != len(dims):
        raise RuntimeError(f"torch.gradient expected a spacing for each of {len(dims)} dims, but got {len(spacings)}")
    slopes = [_slopes(input.movedim(dim, -1), step, edge_order).movedim(-1, dim) for dim, step in zip(dims, spacings)]
    return tuple(slope.contiguous() for slope in slopes)


def _doubled_areas(y: Tensor, x: Tensor | None, dx: Any, dim: int) -> tuple[Tensor, int]:
    """Twice the area of each trapezoid, and `dim` counted from the end, which broadcasting leaves in place."""
    if x is not None and dx is not None:
        raise TypeError("trapezoid() received an invalid combination of arguments: both x and dx")
    if y.dtype is dtypes.bool_ or (x is not None and x.dtype is dtypes.bool_):
        raise RuntimeError("trapezoid: received a bool input for `x` or `y`, but bool is not supported")
    dim = wrap_dim(dim, y.ndim) - y.ndim
    left, right = _neighbours(y, dim)
    if x is None:
        return (left + right) * (1 if dx is None else dx), dim
    if x.ndim == 1:
        if len(x) != y.shape[dim] and y.shape[dim]:
            raise RuntimeError("trapezoid: There must be one `x` value for each sample point")
        x = x.reshape(len(x), *[1] * (-dim - 1))
    elif x.ndim < y.ndim:
        x = x.reshape(*[1] * (y.ndim - x.ndim), *x.shape)
    return (left + right) * (x.diff(dim=dim) if y.shape[dim] else 1), dim


@composite("torch", aliases=["trapz"])
def trapezoid(y: Tensor, x: Tensor | None = None, *, dx: Any = None, dim: int = -1) -> Tensor:
    """The integral of samples `y`, taken at `x` or `dx` apart."""
    areas, dim = _doubled_areas(y, x, dx, dim)
    return areas.sum(dim) / 2


@composite("torch")
def cumulative_trapezoid(y: Tensor, x: Tensor | None = None, *, dx: Any = None, dim: int = -1) -> Tensor:
    """The integral up to each sample after the first."""
    areas, dim = _doubled_areas(y, x, dx, dim)
    return areas.cumsum(dim) / 2
