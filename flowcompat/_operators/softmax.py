"""Softmax and its relatives."""

from __future__ import annotations

from collections.abc import Callable

from flowcompat._core import dtypes
from flowcompat._core.backend import Shape
from flowcompat._core.dispatch import composite
from flowcompat._core.formula import Formula, formula
from flowcompat._core.geometry import wrap_dim
from flowcompat._core.primitive import fused
from flowcompat._core.tensor import Tensor
from flowcompat._operators.layer_arguments import require_floating, warn


@formula
def _softmax_values(input: Tensor, *, dims: Shape) -> Tensor:
    powers = (input - input.amax(dims, keepdim=True)).exp()
    return powers / powers.sum(dims, keepdim=True)


@formula
def _softmax_gradient(grad: Tensor, result: Tensor, *, dims: Shape) -> Tensor:
    return result * (grad - (grad * result).sum(dims, keepdim=True))


@formula
def _log_softmax_values(input: Tensor, *, dims: Shape) -> Tensor:
    shifted = input - input.amax(dims, keepdim=True)
    return shifted - shifted.exp().sum(dims, keepdim=True).log()


@formula
def _log_softmax_gradient(grad: Tensor, result: Tensor, *, dims: Shape) -> Tensor:
    return grad - result.exp() * grad.sum(dims, keepdim=True)


def _along(kernel: Formula, dim: int, first: Tensor, *others: Tensor) -> Tensor:
    if not first._array.size:
        return first.clone()
    if not first._array.ndim:
        return _along(kernel, dim, first.reshape(1), *others).reshape(())
    return kernel(first if first._kind.contiguous else first.contiguous(), *others, dims=(dim,))


@fused("SoftmaxBackward0", {"input": lambda grad, result, dim: _along(_softmax_gradient, dim, grad, result)})
def _softmax(input: Tensor, dim: int) -> Tensor:
    return _along(_softmax_values, dim, input)


@fused("LogSoftmaxBackward0", {"input": lambda grad, result, dim: _along(_log_softmax_gradient, dim, grad, result)})
def _log_softmax(input: Tensor, dim: int) -> Tensor:
    return _along(_log_softmax_values, dim, input)


def _checked(op: Callable[[Tensor, int], Tensor], input: Tensor, dim: int, dtype: dtypes.dtype | None) -> Tensor:
    if dtype is not None:
        input = input.to(dtypes.as_dtype(dtype))
    require_floating("softmax", input)
    return op(input, wrap_dim(dim, input._array.ndim))


@composite("torch", "Tensor", "special")
def softmax(input: Tensor, dim: int, dtype: dtypes.dtype | None = None) -> Tensor:
    """The exponentials, scaled to sum to 1 along `dim`. The input is first converted to `dtype`."""
    return _checked(_softmax, input, dim, dtype)


@composite("torch", "Tensor", "special")
def log_softmax(input: Tensor, dim: int, dtype: dtypes.dtype | None = None) -> Tensor:
    """The logarithm of `softmax`, computed without underflow."""
    return _checked(_log_softmax, input, dim, dtype)


def _implicit_dim(name: str, input: Tensor) -> int:
    warn(f"Implicit dimension choice for {name} has been deprecated. Pass dim.")
    return 0 if input.ndim in (0, 1, 3) else 1


# Callers pass `_stacklevel` by position and by name. Our warning finds the caller's line by itself.
@composite("nn.functional", name="softmax")
def _layer_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: dtypes.dtype | None = None
) -> Tensor:
    """The exponentials, scaled to sum to 1 along `dim`."""
    return _checked(_softmax, input, _implicit_dim("softmax", input) if dim is None else dim, dtype)


@composite("nn.functional", name="log_softmax")
def _layer_log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: dtypes.dtype | None = None
) -> Tensor:
    """The logarithm of `softmax`, computed without underflow."""
    return _checked(_log_softmax, input, _implicit_dim("log_softmax", input) if dim is None else dim, dtype)


@composite("nn.functional")
def softmin(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: dtypes.dtype | None = None) -> Tensor:
    """`softmax` of the negated input."""
    return _checked(_softmax, -input, _implicit_dim("softmin", input) if dim is None else dim, dtype)


@composite("nn.functional")
def gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1) -> Tensor:
    """A relaxed one-hot sample. With `hard` it is exactly one-hot, and has the relaxed one's gradient."""
    if eps != 1e-10:
        warn("`eps` parameter is deprecated and has no effect.")
    soft = softmax((logits - logits.new_empty(logits.shape).exponential_().log()) / tau, dim)
    if not hard:
        return soft
    winners = soft.new_zeros(soft.shape).scatter_(dim, soft.argmax(dim, keepdim=True), 1.0)
    return winners + (soft - soft.detach())


@composite("torch")
def _softmax_backward_data(grad_output: Tensor, output: Tensor, dim: int, input_dtype: dtypes.dtype) -> Tensor:
    """The gradient of `softmax`, for hand-written backward functions."""
    return _along(_softmax_gradient, wrap_dim(dim, output.ndim), grad_output, output).to(input_dtype)


@composite("torch")
def _log_softmax_backward_data(grad_output: Tensor, output: Tensor, dim: int, input_dtype: dtypes.dtype) -> Tensor:
    """The gradient of `log_softmax`, for hand-written backward functions."""
    return _along(_log_softmax_gradient, wrap_dim(dim, output.ndim), grad_output, output).to(input_dtype)
