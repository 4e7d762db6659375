"""Random tensors for tests."""

import math
from typing import Any

import flowcompat as flow
from flowcompat import Tensor


def make_tensor(
    *shape: Any,
    dtype: flow.dtype,
    device: str | flow.device,
    low: float | None = None,
    high: float | None = None,
    requires_grad: bool = False,
    noncontiguous: bool = False,
    exclude_zero: bool = False,
    memory_format: flow.memory_format | None = None,
) -> Tensor:
    """A tensor of values drawn evenly from `[low, high)`, by default within nine of zero."""
    size = tuple(shape[0]) if len(shape) == 1 and not isinstance(shape[0], int) else shape
    inexact = dtype.is_floating_point or dtype.is_complex
    if noncontiguous and memory_format is not None:
        raise ValueError("make_tensor: `noncontiguous` and `memory_format` are mutually exclusive")
    if requires_grad and not inexact:
        raise ValueError(f"make_tensor: `requires_grad=True` is not supported for {dtype}")
    start, end = _bounds(dtype, low, high)

    spread = noncontiguous and math.prod(size) > 1
    result = flow.empty((*size[:-1], 2 * size[-1]) if spread else size, dtype=dtype, device=device)
    if inexact:
        (flow.view_as_real(result) if dtype.is_complex else result).uniform_(start, end)
    else:
        result.random_(math.ceil(start), math.ceil(end))
    if exclude_zero:
        result.masked_fill_(result == 0, flow.finfo(dtype).tiny if inexact else 1)
    if spread:
        result = result[..., 1::2].detach()
    elif memory_format is not None:
        result = result.clone(memory_format=memory_format)
    return result.requires_grad_(requires_grad)


def _bounds(dtype: flow.dtype, low: float | None, high: float | None) -> tuple[float, float]:
    least: float
    most: float
    if dtype is flow.bool:
        least, most, usual_end = 0, 2, 2
    elif dtype.is_floating_point or dtype.is_complex:
        least, most, usual_end = flow.finfo(dtype).min, flow.finfo(dtype).max, 9
    else:
        least, most, usual_end = flow.iinfo(dtype).min, min(flow.iinfo(dtype).max + 1, 2**63 - 1), 10
    start, end = -9 if low is None else low, usual_end if high is None else high
    if not (start < end and start <= most and end >= least):
        raise ValueError(
            f"make_tensor: `low` must be less than `high` and reach {dtype}'s range, got {start} and {end}"
        )
    return max(start, least), min(end, most)
