"""Powers, exponentials and logarithms, element by element."""

from __future__ import annotations

import math
from typing import Any

from flowcompat._core import dtypes
from flowcompat._core.backend import Array
from flowcompat._core.dispatch import composite, export, return_type
from flowcompat._core.elementwise import NUMBERS, Elementwise, Function, Promote, binary, result_type, unary
from flowcompat._core.formula import formula
from flowcompat._core.primitive import Spec, fused, like, primitive
from flowcompat._core.tensor import Tensor
from flowcompat._operators.pointwise import BOTH, PRIVATE, as_quick_as_ufunc, check_floating, floating, ufunc

_LN2, _LN10 = math.log(2), math.log(10)
_SPECIAL_TOO = (*BOTH, "special")


def _rsqrt_kernel(xp: Any) -> Function:
    return lambda x, out=None: xp.reciprocal(xp.sqrt(x), out=out)


def _exp_kernel(xp: Any) -> Function:
    """Rounded once, as torch's nearly always is. Timestep embeddings magnify the last bit a million times."""

    def exp(input: Array, out: Any = None) -> Array:
        wide = xp.exp(input, dtype="float64" if input.dtype == "float32" else None)
        return xp.positive(wide, out=out, dtype=input.dtype)

    return exp


def _sigmoid_kernel(xp: Any) -> Function:
    return lambda x, out=None: xp.reciprocal(xp.exp(-x) + 1, out=out)


@formula
def _sigmoid_grad(grad: Tensor, result: Tensor) -> Tensor:
    return grad * (1 - result) * result


floating("sqrt", ufunc("sqrt"), lambda grad, result: grad / (2 * result.conj()))
as_quick_as_ufunc(floating("rsqrt", _rsqrt_kernel, lambda grad, result: -0.5 * grad * result.pow(3).conj()))
as_quick_as_ufunc(floating("exp", _exp_kernel, lambda grad, result: grad * result.conj()))
floating("exp2", ufunc("exp2"), lambda grad, result: grad * result.conj() * _LN2, exports=_SPECIAL_TOO)
floating("expm1", ufunc("expm1"), lambda grad, result: grad * (result.conj() + 1), exports=_SPECIAL_TOO)
floating("log", ufunc("log"), lambda grad, input: grad / input.conj())
floating("log2", ufunc("log2"), lambda grad, input: grad / (input.conj() * _LN2))
floating("log10", ufunc("log10"), lambda grad, input: grad / (input.conj() * _LN10))
floating("log1p", ufunc("log1p"), lambda grad, input: grad / (input.conj() + 1), exports=_SPECIAL_TOO)
sigmoid = floating("sigmoid", _sigmoid_kernel, lambda grad, result: _sigmoid_grad(grad, result.conj()))
export(as_quick_as_ufunc(sigmoid), ["expit"], ["special"])


def _pow_kernel(xp: Any) -> Function:
    def power(base: Array, exponent: Array) -> Array:
        if base.dtype.kind != "i":
            return xp.power(base, exponent)
        # numpy refuses negative powers of integers. They are 0, except those of 1 and -1.
        negative = exponent < 0
        return xp.power(base, xp.where(negative, exponent & 1, exponent)) * (~negative | (xp.abs(base) == 1))

    return power


def _base_grad(grad: Tensor, input: Tensor, exponent: Tensor) -> Tensor:
    exponent = exponent.to(grad.dtype.opmath)
    return (grad * (exponent * input ** (exponent - 1)).conj()).masked_fill(exponent == 0, 0)


def _exponent_grad(grad: Tensor, input: Tensor, exponent: Tensor, result: Tensor) -> Tensor:
    level = (input == 0) & (exponent.real >= 0) & exponent.isreal()
    return grad * (result * input.to(result.dtype).log()).masked_fill(level, 0).conj()


def _power_record(node: str) -> Elementwise:
    grads: dict[str, Function] = {"input": _base_grad, "exponent": _exponent_grad}
    return Elementwise("pow", ["input", "exponent"], _pow_kernel, accepts="ifc", grads=grads, node=node)


_to_number, _to_tensor, _of_number = (_power_record(f"PowBackward{overload}") for overload in range(3))


def _fixed_power(name: str, kernel: Any, grad: Function) -> Function:
    return unary(name, kernel, grads={"input": grad}, node="PowBackward0", **PRIVATE)


@formula
def _cube_values(input: Tensor) -> Tensor:
    return input * input * input


@fused("PowBackward0", {"input": lambda grad, input: grad * (3 * input.square()).conj()})
def _cube(input: Tensor) -> Tensor:
    return _cube_values(input)


# Many times quicker than the general power.
_FIXED_POWERS: dict[float, Function] = {
    2: _fixed_power("square", ufunc("square"), lambda grad, input: grad * (2 * input).conj()),
    3: _cube,
    0.5: _fixed_power("sqrt", ufunc("sqrt"), lambda grad, input: grad * (0.5 * input.rsqrt()).conj()),
    -1: _fixed_power("reciprocal", ufunc("reciprocal"), lambda grad, input: -grad / input.square().conj()),
    -0.5: _fixed_power("rsqrt", _rsqrt_kernel, lambda grad, input: grad * (-0.5 * input.rsqrt().pow(3)).conj()),
}
as_quick_as_ufunc(_FIXED_POWERS[-0.5])


@composite(*BOTH, name="pow", inplace=True)
def pow_(input: Any, exponent: Any) -> Tensor:
    """`input` to the power `exponent`. Either may be a number."""
    if isinstance(exponent, Tensor):
        return (_to_tensor if isinstance(input, Tensor) else _of_number)(input, exponent)
    dtype = input._kind.dtype
    if dtype.is_floating_point and type(exponent) in (int, float) and exponent in _FIXED_POWERS:
        return _FIXED_POWERS[exponent](input)
    common = result_type(input, exponent)
    if common is dtypes.bool_:
        return input | (not exponent)
    if common.category == dtypes.INTEGRAL and exponent < 0:
        raise RuntimeError("Integers to negative integer powers are not allowed.")
    return _to_number(input, exponent)


def _operator(function: Function) -> Function:
    def method(self: Tensor, other: Any) -> Any:
        return function(self, other) if isinstance(other, (Tensor, *NUMBERS)) else NotImplemented

    return method


export(_operator(pow_), ["__pow__"], ["Tensor"])
export(_operator(lambda self, base: pow_(base, self)), ["__rpow__"], ["Tensor"])
export(_operator(lambda self, exponent: self.pow_(exponent)), ["__ipow__"], ["Tensor"])


@composite(*BOTH, inplace=BOTH)
def square(input: Tensor) -> Tensor:
    """Each element times itself."""
    return _FIXED_POWERS[2](input.long() if input._kind.dtype is dtypes.bool_ else input)


@composite(*BOTH)
def float_power(input: Any, exponent: Any) -> Tensor:
    """`pow` in double precision."""
    dtype = dtypes.complex128 if result_type(input, exponent).is_complex else dtypes.float64
    return pow_(*[each.to(dtype) if isinstance(each, Tensor) else each for each in (input, exponent)])


@composite("Tensor")
def float_power_(input: Tensor, exponent: Any) -> Tensor:
    """`float_power`, written into this tensor, which has to be of double precision."""
    if input.dtype not in (dtypes.float64, dtypes.complex128):
        raise RuntimeError(f"the base given to float_power_ has dtype {input.dtype.label}, but needs double precision")
    return input.pow_(exponent)


binary(
    "hypot",
    ufunc("hypot"),
    accepts="f",
    grads={
        "input": lambda grad, input, result: grad * (input / result).masked_fill(result == 0, 0),
        "other": lambda grad, other, result: grad * (other / result).masked_fill(result == 0, 0),
    },
)


def log_add_exp(xp: Any, first: Array, second: Array) -> Array:
    """`xp.logaddexp`, for complex arrays too."""
    if first.dtype.kind != "c":
        return xp.logaddexp(first, second)
    rising = first.real < second.real
    high, low = xp.where(rising, second, first), xp.where(rising, first, second)
    return xp.where(low.real == -math.inf, high, high + xp.log1p(xp.exp(low - high)))


binary(
    "logaddexp",
    lambda xp: lambda first, second: log_add_exp(xp, first, second),
    accepts="fc",
    inplace=False,
    grads={
        "input": lambda grad, input, other: grad * (input - other).sigmoid().conj(),
        "other": lambda grad, input, other: grad * (other - input).sigmoid().conj(),
    },
)
binary(
    "logaddexp2",
    ufunc("logaddexp2"),
    accepts="f",
    inplace=False,
    grads={
        "input": lambda grad, input, other: grad / (1 + (other - input).exp2()),
        "other": lambda grad, input, other: grad / (1 + (input - other).exp2()),
    },
)


def _times_logarithm(name: str, logarithm: str, shift: int, **exported: Any) -> Function:
    """Define `input * log(other + shift)`, which is 0 wherever `input` is."""

    def kernel(xp: Any) -> Function:
        return lambda x, y: xp.where((x == 0) & (y == y), 0, x * getattr(xp, logarithm)(y))

    grads = {
        "input": lambda grad, input, other: form(grad, other).masked_fill((input == 0) & (other <= -shift), 0),
        "other": lambda grad, input, other: grad * input / (other + shift),
    }
    form: Function = binary(name, kernel, promote=Promote.TO_FLOAT, accepts="f", grads=grads, **exported)
    return form


xlogy = _times_logarithm("xlogy", "log", 0, exports=_SPECIAL_TOO, inplace=BOTH)
xlog1py = _times_logarithm("xlog1py", "log1p", 1, exports=["special"], inplace=False)


def _logit_grad(grad: Tensor, input: Tensor) -> Tensor:
    return (grad / (input * (1 - input))).masked_fill((input < 0) | (input > 1), math.nan)


_logit = floating("logit", lambda xp: lambda x: xp.log(x / (1 - x)), _logit_grad, accepts="f", **PRIVATE)


@composite(*_SPECIAL_TOO, inplace=BOTH)
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """The inverse of `sigmoid`. With `eps`, the input is first kept that far from 0 and 1."""
    if eps is None or eps < 0:
        return _logit(input)
    return _logit(input.clamp(max=1.0 - eps).masked_fill(input < eps, eps))


@composite(*BOTH, inplace=BOTH)
def ldexp(input: Tensor, other: Tensor) -> Tensor:
    """`input * 2 ** other`."""
    if other.dtype.category >= dtypes.FLOATING or not input.is_floating_point():
        return input * pow_(2.0, other)
    # In two steps, since the power alone may overflow where the product does not.
    half, wide = other.long() // 2, input.dtype.opmath
    return (input.to(wide) * half.to(wide).exp2() * (other - half).to(wide).exp2()).to(input.dtype)


def _frexp_rule(input: Tensor) -> tuple[Spec, Spec]:
    check_floating("frexp", input.dtype, complex_too=False)
    mantissa = like(input)
    return mantissa, Spec(mantissa.shape, dtypes.int32, mantissa.strides)


@primitive(_frexp_rule, "FrexpBackward0", {"input": lambda grad, result_1: grad[0].ldexp(-result_1)}, widen=True)
def _frexp(xp: Any, input: Array) -> tuple[Array, Array]:
    return xp.frexp(input)


_Frexp = return_type("frexp", "mantissa", "exponent")


@composite(*BOTH)
def frexp(input: Tensor) -> Any:
    """Each element as a mantissa between 0.5 and 1, and a power of two."""
    return _Frexp(_frexp(input))
