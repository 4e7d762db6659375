"""Shorthands that the families of pointwise ops share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flowcompat._core import dtypes
from flowcompat._core.backend import scipy_for
from flowcompat._core.elementwise import Function, Promote, unary
from flowcompat._core.tensor import Tensor

BOTH = ("torch", "Tensor")
PRIVATE: dict[str, Any] = {"exports": (), "inplace": False}  # for a record that a composite fronts
Kernel = Callable[[Any], Function]


def ufunc(name: str) -> Kernel:
    """The kernel that numpy and CuPy both have under this name."""
    return lambda xp: getattr(xp, name)


def scipy_ufunc(name: str) -> Kernel:
    """The kernel that `scipy.special` has under this name."""
    return lambda xp: getattr(scipy_for(xp, "special"), name)


def floating(name: str, kernel: Kernel, grad: Function, inplace: Any = BOTH, **record: Any) -> Function:
    """A function of one tensor that gives floating-point numbers for integers too."""
    return unary(name, kernel, promote=Promote.TO_FLOAT, grads={"input": grad}, inplace=inplace, **record)


def as_quick_as_ufunc(form: Any) -> Function:
    """Open the path for small tensors to an op whose kernel takes `out` as a ufunc does."""
    form.op.takes_out = True
    return form


def flat(grad: Tensor) -> Tensor:
    """The gradient of a function that is constant between its steps."""
    return grad.new_zeros(grad.shape)


def to_floating(input: Tensor) -> Tensor:
    """`input`, in the default dtype if it holds integers or bools."""
    return input if input.dtype.category >= dtypes.FLOATING else input.to(dtypes.get_default_dtype())


def check_real(name: str, *tensors: Tensor) -> None:
    """Raise for complex numbers, which have no order."""
    for tensor in tensors:
        if tensor._kind.dtype.is_complex:
            raise RuntimeError(f"{name}(): does not support complex input, but got {tensor.dtype}")


def check_floating(name: str, dtype: dtypes.dtype, complex_too: bool = True) -> None:
    """Raise for a dtype that cannot hold fractions."""
    if not (dtype.is_floating_point or (complex_too and dtype.is_complex)):
        wanted = "floating point or complex" if complex_too else "floating point"
        raise RuntimeError(f"{name}(): input dtype must be a {wanted} dtype. Got: {dtype.label}")
