"""Making complex numbers, and their conjugates and angles. Conjugation is never lazy here."""

from __future__ import annotations

from typing import Any

from flowcompat._core import dtypes, geometry
from flowcompat._core.backend import Array
from flowcompat._core.dispatch import composite
from flowcompat._core.elementwise import Function, Promote, result_strides, unary
from flowcompat._core.primitive import Spec, primitive
from flowcompat._core.tensor import Tensor
from flowcompat._operators.pointwise import BOTH, PRIVATE, flat, to_floating, ufunc

_conjugate = unary("conj_physical", ufunc("conjugate"), grads={"input": lambda grad: grad.conj()}, **PRIVATE)


@composite(*BOTH)
def conj(input: Tensor) -> Tensor:
    """The complex conjugate, in memory of its own. A real tensor is returned as it is."""
    return _conjugate(input) if input._kind.dtype.is_complex else input


composite(*BOTH, name="conj_physical", inplace=BOTH)(conj.__wrapped__)  # type: ignore[attr-defined]


def _resolved(input: Tensor) -> Tensor:
    """`input` itself, since no conjugation or negation is ever pending."""
    return input


def _is_pending(input: Tensor) -> bool:
    """False, since no conjugation or negation is ever pending."""
    return False


for _operation in ("conj", "neg"):
    composite(*BOTH, name=f"resolve_{_operation}")(_resolved)
    composite(*BOTH, name=f"is_{_operation}")(_is_pending)


def _angle_kernel(xp: Any) -> Function:
    return lambda x: xp.angle(x if x.dtype.kind == "c" else x + 0.0)  # adding zero makes -0.0 positive


def _angle_grad(grad: Tensor, input: Tensor) -> Tensor:
    if not input.is_complex():
        return flat(grad)
    return (grad * 1j * input / input.abs().square()).masked_fill(input == 0, 0)


_angle = unary("angle", _angle_kernel, promote=Promote.TO_REAL, grads={"input": _angle_grad}, **PRIVATE)


@composite(*BOTH)
def angle(input: Tensor) -> Tensor:
    """The argument of each element, in radians."""
    return _angle(to_floating(input))


def _complex_rule(real: Tensor, imag: Tensor) -> Spec:
    if real.dtype is not imag.dtype or not real.is_floating_point():
        raise RuntimeError(
            f"Expected both inputs to be floating-point tensors of one type, but got {real.dtype} and {imag.dtype}"
        )
    shape = geometry.broadcast_shapes(real._array.shape, imag._array.shape)
    return Spec(shape, real.dtype.to_complex(), result_strides(shape, (real, imag)))


@primitive(
    _complex_rule, "ComplexBackward0", {"real": lambda grad: grad.real, "imag": lambda grad: grad.imag}, widen=True
)
def _complex(xp: Any, real: Array, imag: Array) -> Array:
    result = xp.empty(geometry.broadcast_shapes(real.shape, imag.shape), dtypes.of_numpy(real.dtype).to_complex().numpy)
    result.real, result.imag = real, imag
    return result


@composite("torch", name="complex")
def complex_(real: Tensor, imag: Tensor) -> Tensor:
    """Complex numbers from their two parts."""
    return _complex(real, imag)


@composite("torch")
def polar(abs: Tensor, angle: Tensor) -> Tensor:
    """Complex numbers from their magnitudes and angles."""
    _complex_rule(abs, angle)
    return _complex(abs * angle.cos(), abs * angle.sin())
