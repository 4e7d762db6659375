"""Matrix products."""

from __future__ import annotations

from typing import Any

from flowcompat._core import dtypes
from flowcompat._core.autograd.graph import any_requires_grad
from flowcompat._core.backend import Array, Shape
from flowcompat._core.dispatch import composite, export
from flowcompat._core.geometry import broadcast_shapes
from flowcompat._core.primitive import Spec, primitive
from flowcompat._core.state import state
from flowcompat._core.tensor import Tensor


def _product_shape(left: Shape, right: Shape, addend: Shape | None) -> Shape:
    if left[-1] != right[-2]:
        raise RuntimeError(
            f"mat1 and mat2 shapes cannot be multiplied ({left[-2]}x{left[-1]} and {right[-2]}x{right[-1]})"
        )
    shape = (*broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1])
    if addend is not None and broadcast_shapes(shape, addend) != shape:
        raise RuntimeError(f"a tensor of size {list(addend)} cannot be added to a product of size {list(shape)}")
    return shape


def _rule(addend: Tensor | None, input: Tensor, other: Tensor) -> Spec:
    dtype = input._kind.dtype
    for operand in (other, addend):
        if operand is not None and operand._kind.dtype is not dtype:
            raise RuntimeError(
                f"mat1 and mat2 must have the same dtype, but got {dtype.label} and {operand.dtype.label}"
            )
    if dtype is dtypes.bool_ or dtype.bits_only:
        raise NotImplementedError(f"\"addmm\" not implemented for '{dtype.label}'")
    return Spec(
        _product_shape(input._array.shape, other._array.shape, None if addend is None else addend._array.shape), dtype
    )


def _product(xp: Any, addend: Array | None, input: Array, other: Array) -> Array:
    result = xp.matmul(input, other)
    return result if addend is None else xp.add(result, addend, out=result)


def _laid_out_as(strides: Shape, left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, transposed in memory if `strides` are, so that a weight's gradient needs no copy."""
    return _bmm(None, right.mT, left.mT).mT if strides[-2] == 1 and strides[-1] != 1 else _bmm(None, left, right)


_GRADS: dict[str, Any] = {
    "input": lambda grad, other, input_strides: _laid_out_as(input_strides, grad, other.mH),
    "other": lambda grad, input, other_strides: _laid_out_as(other_strides, input.mH, grad),
    "addend": lambda grad: grad,
}
# One op, under each of the names that torch gives its nodes. Batch dimensions broadcast.
_mm, _addmm, _bmm, _baddbmm = (
    primitive(_rule, f"{name}Backward0", _GRADS, widen=True, frequent=True)(_product)
    for name in ("Mm", "Addmm", "Bmm", "Baddbmm")
)


def _check_ranks(name: str, rank: int, left: Tensor, right: Tensor) -> None:
    if left.ndim != rank or right.ndim != rank:
        raise RuntimeError(f"{name}: both factors must be {rank}D tensors, but got {left.ndim}D and {right.ndim}D")
    if left.shape[:-2] != right.shape[:-2]:
        raise RuntimeError(f"{name}: the batch sizes {left.shape[0]} and {right.shape[0]} must be the same")


@composite("torch", "Tensor")
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of two matrices."""
    _check_ranks("mm", 2, input, mat2)
    return _mm(None, input, mat2)


@composite("torch", "Tensor")
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """The products of two batches of matrices."""
    _check_ranks("bmm", 3, input, mat2)
    return _bmm(None, input, mat2)


def _scaled_sum(op: Any, addend: Tensor, left: Tensor, right: Tensor, beta: Any, alpha: Any) -> Tensor:
    if beta == 1 and alpha == 1:
        return op(addend, left, right)
    dtype = _rule(addend, left, right).dtype
    if dtype.category < dtypes.FLOATING:
        beta, alpha = int(beta), int(alpha)
    product = op(None, left, right)
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product + addend * beta  # at beta 0, even NaN in the addend is left out


@composite("torch", "Tensor", inplace=True)
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """`beta * input + alpha * mat1 @ mat2`."""
    _check_ranks("addmm", 2, mat1, mat2)
    return _scaled_sum(_addmm, input, mat1, mat2, beta, alpha)


@composite("torch", "Tensor", inplace=True)
def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """`addmm` on batches of matrices."""
    _check_ranks("baddbmm", 3, batch1, batch2)
    return _scaled_sum(_baddbmm, input, batch1, batch2, beta, alpha)


def _times_matrix(input: Tensor, matrix: Tensor, addend: Tensor | None) -> Tensor:
    """For input with any number of leading dimensions."""
    op, rank = _mm if addend is None else _addmm, input._array.ndim
    if rank == 2 or (rank > 2 and not (state.grad and any_requires_grad((input, matrix, addend)))):
        return op(addend, input, matrix)
    # As one matrix, so that the gradient of `matrix` is one product and not a sum of many.
    leading = input.shape[:-1]
    return op(addend, input.reshape(leading.numel(), input.shape[-1]), matrix).view(*leading, matrix.shape[1])


@composite("torch", "Tensor", "linalg")
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """The matrix product, broadcast over leading dimensions. A vector counts as one row or column."""
    ranks = input._array.ndim, other._array.ndim
    if 0 in ranks:
        raise RuntimeError(f"both arguments to matmul need to be at least 1D, but they are {ranks[0]}D and {ranks[1]}D")
    if ranks[1] == 1:
        return _times_matrix(input, other.unsqueeze(1), None).squeeze(-1)
    if ranks[1] == 2:
        return _times_matrix(input, other, None)
    if ranks[0] == 1:
        return _bmm(None, input.unsqueeze(0), other).squeeze(-2)
    return _bmm(None, input, other)


@composite("nn.functional")
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`."""
    if weight._array.ndim == 2 and input._array.ndim and (bias is None or bias._array.ndim < 2):
        return _times_matrix(input, weight.t(), bias)
    product = matmul(input, weight.t())
    return product if bias is None else product + bias


def _operator(input: Tensor, other: Any) -> Any:
    return matmul(input, other) if hasattr(other, "__torch_function__") else NotImplemented


def _reflected_operator(input: Tensor, other: Any) -> Any:
    return matmul(other, input) if hasattr(other, "__torch_function__") else NotImplemented


export(_operator, ["__matmul__"], ["Tensor"])
export(_reflected_operator, ["__rmatmul__"], ["Tensor"])
