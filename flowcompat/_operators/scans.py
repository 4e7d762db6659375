"""Running sums, products and extremes along a dimension."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from flowcompat._core import dtypes
from flowcompat._core.backend import Array, Shape
from flowcompat._core.dispatch import composite, return_type
from flowcompat._core.elementwise import Function
from flowcompat._core.geometry import wrap_dim
from flowcompat._core.mutation import overwrite, snapshot_if_recorded
from flowcompat._core.primitive import Primitive, Spec, primitive
from flowcompat._core.tensor import Tensor
from flowcompat._operators.pointwise import BOTH, check_floating, check_real
from flowcompat._operators.powers import log_add_exp
from flowcompat._operators.reductions import ACCUMULATORS, accumulated, shifted


def _same(input: Tensor, dim: int) -> Spec:
    return Spec(input._array.shape, input._kind.dtype)


def scan(xp: Any, combine: Function, input: Array, dim: int) -> Array:
    """The running result of an associative function of two arrays."""
    if not input.ndim:
        return input
    if isinstance(combine, np.ufunc):
        return combine.accumulate(input, dim)
    # CuPy accumulates only sums and products. Each of these passes doubles how far back an element has looked.
    running, reach = xp.moveaxis(input, dim, 0).copy(), 1
    while reach < len(running):
        running[reach:] = combine(running[:-reach], running[reach:])
        reach *= 2
    return xp.moveaxis(running, 0, dim)


def _sums_from_end(input: Tensor, dim: int) -> Tensor:
    return input.flip(dim).cumsum(dim).flip(dim)


@primitive(_same, "CumsumBackward0", {"input": lambda grad, dim: _sums_from_end(grad, dim)}, widen=True)
def _cumsum(xp: Any, input: Array, dim: int) -> Array:
    return input.cumsum(dim, ACCUMULATORS[input.dtype.kind]) if input.ndim else input


def _cumprod_grad(grad: Tensor, input: Tensor, result: Tensor, dim: int) -> Tensor:
    if not input.ndim or not input.numel():
        return grad
    input, result = input.conj(), result.conj()
    if not input.is_meta and input.all():
        return _sums_from_end(grad * result, dim) / input
    # Zeros rule out dividing. Solve `later[k] = grad[k] + input[k + 1] * later[k + 1]` by doubling the reach instead.
    later, factor, reach = grad, shifted(input, dim, -1, 0), 1
    while reach < input.shape[dim]:
        later, factor = later + factor * shifted(later, dim, -reach, 0), factor * shifted(factor, dim, -reach, 0)
        reach *= 2
    return shifted(result, dim, 1, 1) * later


@primitive(_same, "CumprodBackward0", {"input": _cumprod_grad}, widen=True)
def _cumprod(xp: Any, input: Array, dim: int) -> Array:
    return input.cumprod(dim, ACCUMULATORS[input.dtype.kind]) if input.ndim else input


def _export_total(op: Primitive, doc: str) -> None:
    def function(input: Tensor, dim: int, *, dtype: dtypes.dtype | None = None) -> Tensor:
        return op(input.to(dtype or accumulated(input._kind.dtype)), wrap_dim(dim, input._array.ndim))

    def change(input: Tensor, dim: int, *, dtype: dtypes.dtype | None = None) -> Tensor:
        if dtype not in (None, input.dtype):
            raise RuntimeError(f"{op.name}_: dtype {dtype} does not match that of the tensor, {input.dtype}")
        return overwrite(input, function(snapshot_if_recorded(input, ()), dim, dtype=input.dtype))

    function.__doc__ = change.__doc__ = doc
    composite(*BOTH, name=op.name)(function)
    composite("Tensor", name=f"{op.name}_")(change)


_export_total(_cumsum, "The running sum along `dim`.")
_export_total(_cumprod, "The running product along `dim`.")


def _logcumsumexp_grad(grad: Tensor, input: Tensor, result: Tensor, dim: int) -> Tensor:
    def weighted(logarithm: Tensor) -> Tensor:
        return ((logarithm - result).flip(dim).logcumsumexp(dim).flip(dim) + input).exp()

    if input.is_complex():
        return weighted(grad.conj().log()).conj()
    # The sum is taken in logarithms, so once for each sign.
    logarithm, nothing = grad.abs().masked_fill(grad == 0, 1).log(), dtypes.finfo(grad.dtype).min
    return weighted(logarithm.where(grad > 0, nothing)) - weighted(logarithm.where(grad < 0, nothing))


@primitive(_same, "LogcumsumexpBackward0", {"input": _logcumsumexp_grad}, widen=True)
def _logcumsumexp(xp: Any, input: Array, dim: int) -> Array:
    kind = input.dtype.kind
    combine = xp.logaddexp if kind == "f" else lambda first, second: log_add_exp(xp, first, second)
    return scan(xp, combine, input.astype(ACCUMULATORS[kind]), dim)


@composite(*BOTH)
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """`log(cumsum(exp(input)))` along `dim`, without overflow."""
    check_floating("logcumsumexp", input.dtype)
    return _logcumsumexp(input, wrap_dim(dim, input.ndim))


def positions(xp: Any, shape: Shape, dim: int) -> Array:
    """The indices along `dim`, shaped to broadcast against an array of `shape`."""
    return xp.arange(shape[dim], dtype="int64").reshape(shape[dim], *[1] * (len(shape) - dim - 1))


def _records_grad(grad: tuple[Tensor, Tensor], result_1: Tensor, dim: int) -> Tensor:
    return grad[0].new_zeros(grad[0].shape).scatter_add(dim, result_1, grad[0])


def _export_records(name: str, of_two: str, which: str) -> None:
    def rule(input: Tensor, dim: int) -> tuple[Spec, Spec]:
        check_real(name, input)
        return _same(input, dim), Spec(input._array.shape, dtypes.int64)

    def kernel(xp: Any, input: Array, dim: int) -> tuple[Array, Array]:
        if math.prod(input.shape) <= 1:
            return input, xp.zeros(input.shape, "int64")
        values = scan(xp, getattr(xp, of_two), input, dim)
        records = (input == values) | (input != input)
        return values, scan(xp, xp.maximum, records * positions(xp, input.shape, dim), dim)

    def function(input: Tensor, dim: int) -> Any:
        return pair(op(input, wrap_dim(dim, input.ndim)))

    kernel.__name__ = name
    op = Primitive(kernel, rule, f"{name.title()}Backward0", {"input": _records_grad}, widen=True)
    pair = return_type(name, "values", "indices")
    function.__doc__ = f"The {which} element so far along `dim`, and where it was last seen."
    composite(*BOTH, name=name)(function)


_export_records("cummax", "maximum", "largest")
_export_records("cummin", "minimum", "smallest")
