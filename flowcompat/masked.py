"""Reductions over only the elements where a mask is true."""

import math
from collections.abc import Callable
from typing import Any

import flowcompat as flow
from flowcompat import Tensor
from flowcompat._compat.modules import module_getattr

Dims = int | tuple[int, ...] | list[int] | None


def _lowest(dtype: flow.dtype) -> float:
    return -math.inf if dtype.is_floating_point else flow.iinfo(dtype).min


def _highest(dtype: flow.dtype) -> float:
    return math.inf if dtype.is_floating_point else flow.iinfo(dtype).max


def _filled(input: Tensor, mask: Tensor | None, value: float, dtype: flow.dtype | None = None) -> Tensor:
    filled = input if mask is None else input.masked_fill(~mask.bool().expand(input.shape), value)
    return filled.to(dtype or input.dtype)


def _reduction(name: str, neutral: Callable[[flow.dtype], float]) -> Callable[..., Tensor]:
    def reduce(
        input: Tensor, dim: Dims = None, *, keepdim: bool = False, dtype: Any = None, mask: Tensor | None = None
    ) -> Tensor:
        dims = tuple(range(input.ndim)) if dim is None and not name.startswith("arg") else dim
        result = getattr(_filled(input, mask, neutral(input.dtype), dtype), name)(dims, keepdim=keepdim)
        # As in torch, even indices come in the input's dtype. Only a sum of integers widens.
        return result.to(dtype or (result.dtype if name == "sum" else input.dtype))

    reduce.__name__ = reduce.__qualname__ = name
    reduce.__doc__ = f"`{name}` of the elements where `mask` is true."
    return reduce


def _along_one_dim(name: str, neutral: float) -> Callable[..., Tensor]:
    def apply(input: Tensor, dim: int, *, dtype: Any = None, mask: Tensor | None = None) -> Tensor:
        return getattr(_filled(input, mask, neutral), name)(dim, dtype=dtype)

    apply.__name__ = apply.__qualname__ = name
    apply.__doc__ = f"`{name}` of the elements where `mask` is true."
    return apply


sum = _reduction("sum", lambda dtype: 0)
amax, argmax = _reduction("amax", _lowest), _reduction("argmax", _lowest)
amin, argmin = _reduction("amin", _highest), _reduction("argmin", _highest)
logsumexp = _reduction("logsumexp", _lowest)
softmax, log_softmax = _along_one_dim("softmax", -math.inf), _along_one_dim("log_softmax", -math.inf)
cumsum, cumprod = _along_one_dim("cumsum", 0), _along_one_dim("cumprod", 1)


def _count(input: Tensor, dim: Dims, keepdim: bool, mask: Tensor | None) -> Tensor:
    return sum(flow.ones_like(input, dtype=flow.int64), dim, keepdim=keepdim, mask=mask)


def mean(
    input: Tensor, dim: Dims = None, *, keepdim: bool = False, dtype: Any = None, mask: Tensor | None = None
) -> Tensor:
    """The mean of the elements where `mask` is true; NaN where there are none."""
    return sum(input, dim, keepdim=keepdim, dtype=dtype, mask=mask) / _count(input, dim, keepdim, mask)


def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
    dtype: Any = None,
    mask: Tensor | None = None,
) -> Tensor:
    """The variance of the elements where `mask` is true."""
    if correction is None:
        correction = unbiased is None or unbiased
    elif unbiased is not None:
        raise AssertionError("Only one of unbiased and correction may be given")
    deviations = _filled(input - mean(input, dim, keepdim=True, dtype=dtype, mask=mask), mask, 0, dtype)
    total = sum(deviations.abs().square(), dim, keepdim=keepdim)
    return total / (_count(input, dim, keepdim, mask) - float(correction)).clamp(min=0).to(total.dtype)


def std(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The square root of `var`."""
    return var(input, *args, **kwargs).sqrt()


__getattr__ = module_getattr(__name__)
