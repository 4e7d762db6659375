"""Sums, products, quotients and signs, element by element."""

from __future__ import annotations

from typing import Any

from flowcompat._core import dtypes, geometry
from flowcompat._core.autograd.graph import any_requires_grad
from flowcompat._core.backend import Array
from flowcompat._core.dispatch import composite, export, inplace_form
from flowcompat._core.elementwise import Function, Promote, binary, result_type, scalar_array, unary
from flowcompat._core.formula import Formula, formula
from flowcompat._core.mutation import check_fits
from flowcompat._core.primitive import common_backend, fused
from flowcompat._core.state import state
from flowcompat._core.tensor import Tensor, from_host
from flowcompat._operators.pointwise import BOTH, Kernel, flat, floating, ufunc


def _promoted(body: Formula, input: Any, *operands: Any, factor: Any) -> Tensor:
    """`body(input, *operands, factor)` in the common dtype, in which the factor has no say."""
    dtype = result_type(input, *operands)
    first = input.to(dtype) if isinstance(input, Tensor) else from_host(scalar_array(input, dtype))
    return body(first, *[each.to(dtype) if isinstance(each, Tensor) else each for each in operands], factor)


def _export_in_one_pass(names: list[str], function: Function, plan: Function) -> None:
    """Export the in-place form of `function`. `plan` gives its formula, and that one's arguments after the first."""
    through_copy = inplace_form(function)

    def change(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        body, *operands = plan(input, *args, **kwargs)
        tensors = [input, *[each for each in operands if isinstance(each, Tensor)]]
        dtype = input._kind.dtype
        plain = dtype.is_floating_point and all(each._kind.dtype is dtype for each in tensors)
        if not plain or complex in map(type, operands) or (state.grad and any_requires_grad(tensors)):
            return through_copy(input, *args, **kwargs)
        common_backend(names[0], tensors)
        check_fits(input, geometry.broadcast_shapes(*[each._array.shape for each in tensors]), dtype)
        body.update([input], input, *operands)
        return input

    change.__doc__ = f"`{names[0]}`, written into this tensor."
    composite("Tensor", name=f"{names[0]}_", aliases=[f"{name}_" for name in names[1:]])(change)


@formula
def _plus_scaled(input: Tensor, other: Any, alpha: Any) -> Tensor:
    return input + other * alpha


@formula
def _minus_scaled(input: Tensor, other: Any, alpha: Any) -> Tensor:
    return input - other * alpha


def _check_alpha(alpha: Any, dtype: dtypes.dtype) -> None:
    category = alpha.dtype.category if isinstance(alpha, Tensor) else dtypes.of_scalar(alpha).category
    if category == dtypes.BOOLEAN and dtype is not dtypes.bool_:
        raise RuntimeError("Boolean alpha only supported for Boolean results.")
    if category == dtypes.FLOATING and dtype.category < dtypes.FLOATING:
        raise RuntimeError("For integral input tensors, argument alpha must not be a floating point number.")
    if category == dtypes.COMPLEX and not dtype.is_complex:
        raise RuntimeError("For non-complex input tensors, argument alpha must not be a complex number.")


def _with_alpha(names: list[str], kernel: Kernel, body: Formula, other_grad: Function, accepts: str) -> Function:
    """Define `add` or `sub`."""

    def plan(input: Any, other: Any, scaled: Tensor | None = None, *, alpha: Any = 1) -> tuple[Any, ...]:
        if scaled is not None:  # torch also takes (input, alpha, other)
            other, alpha = scaled, other
        _check_alpha(alpha, result_type(input, other))
        return body, other, alpha

    def variant(input: Any, other: Any, scaled: Tensor | None = None, *, alpha: Any = 1) -> Tensor:
        _, other, alpha = plan(input, other, scaled, alpha=alpha)
        if type(alpha) is int and alpha == 1:
            return form(input, other)
        return _promoted(body, input, other, factor=alpha)

    grads = {"input": lambda grad: grad, "other": other_grad}
    form = binary(names[0], kernel, aliases=names[1:], operator=names[0], variant=variant, grads=grads, accepts=accepts)
    unscaled = getattr(Tensor, f"{names[0]}_")
    _export_in_one_pass(names, variant, plan)
    with_alpha = getattr(Tensor, f"{names[0]}_")

    def change(*args: Any, **kwargs: Any) -> Tensor:
        return with_alpha(*args, **kwargs) if kwargs or len(args) != 2 else unscaled(*args)

    change.__doc__ = with_alpha.__doc__
    export(change, [f"{name}_" for name in names], ["Tensor"])
    return form


add = _with_alpha(["add"], ufunc("add"), _plus_scaled, lambda grad: grad, "bifc")
sub = _with_alpha(["sub", "subtract"], ufunc("subtract"), _minus_scaled, lambda grad: -grad, "ifc")
sub.op.bool_error = (  # type: ignore[attr-defined]
    "Subtraction, the `-` operator, with a bool tensor is not supported. Use `~` to invert a mask, or `^` between two."
)
mul = binary(
    "mul",
    ufunc("multiply"),
    aliases=["multiply"],
    operator="mul",
    grads={"input": lambda grad, other: grad * other.conj(), "other": lambda grad, input: grad * input.conj()},
)


@composite("torch")
def rsub(input: Tensor, other: Any, alpha: Any = 1) -> Tensor:
    """`other - alpha * input`."""
    return sub(other, input, alpha=alpha)


def _dividing(kernel: Kernel) -> Kernel:
    """`kernel`, but an integer divisor of zero is an error."""

    def checked(xp: Any) -> Function:
        divide = kernel(xp)

        def run(input: Array, other: Array) -> Array:
            if other.dtype.kind != "f" and input.size and not other.all():
                raise RuntimeError("ZeroDivisionError")
            return divide(input, other)

        return run

    return checked


_STEPS = {"input": flat, "other": flat}
floor_divide = binary(
    "floor_divide",
    _dividing(ufunc("floor_divide")),
    operator="floordiv",
    accepts="if",
    grads=_STEPS,
    node="DivBackward2",
)
remainder = binary(
    "remainder",
    _dividing(ufunc("remainder")),
    operator="mod",
    accepts="if",
    grads={"input": lambda grad: grad, "other": lambda grad, input, other: -grad * (input // other)},
)
fmod = binary(
    "fmod",
    _dividing(ufunc("fmod")),
    accepts="if",
    grads={"input": lambda grad: grad, "other": lambda grad, input, other: -grad * _divide_and_truncate(input, other)},
)


@fused("DivBackward2", _STEPS)
def _divide_and_truncate(input: Any, other: Any) -> Tensor:
    if result_type(input, other).category >= dtypes.FLOATING:
        return div(input, other).trunc()
    return floor_divide(sub(input, fmod(input, other)), other)


def _div_rounded(input: Any, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    ways = {None: div, "trunc": _divide_and_truncate, "floor": floor_divide}
    if rounding_mode not in ways:
        raise RuntimeError(
            f"div expected rounding_mode to be one of None, 'trunc', or 'floor' but found {rounding_mode!r}"
        )
    return ways[rounding_mode](input, other)


div: Function = binary(
    "div",
    ufunc("true_divide"),
    aliases=["divide", "true_divide"],
    operator="truediv",
    variant=_div_rounded,
    promote=Promote.TO_FLOAT,
    grads={
        "input": lambda grad, other: grad / other.conj(),
        "other": lambda grad, input, other: -grad * (input / other / other).conj(),
    },
)
for _prefix in ("", "r", "i"):
    export(getattr(Tensor, f"__{_prefix}truediv__"), [f"__{_prefix}div__"], ["Tensor"])

floating("reciprocal", ufunc("reciprocal"), lambda grad, result: -grad * result.square().conj())
binary("gcd", ufunc("gcd"), accepts="i", inplace=BOTH)
binary("lcm", lambda xp: lambda a, b: xp.abs(a // xp.maximum(xp.gcd(a, b), 1) * b), accepts="i", inplace=BOTH)

unary(
    "neg",
    ufunc("negative"),
    aliases=["negative"],
    operator="neg",
    accepts="ifc",
    inplace=BOTH,
    grads={"input": lambda grad: -grad},
)
unary(
    "abs",
    ufunc("absolute"),
    aliases=["absolute"],
    operator="abs",
    accepts="ifc",
    inplace=BOTH,
    promote=Promote.TO_REAL,
    grads={"input": lambda grad, input: grad * input.sgn()},
)


@composite(*BOTH)
def positive(input: Tensor) -> Tensor:
    """`input` itself."""
    if input.dtype is dtypes.bool_:
        raise RuntimeError("The `+` operator, on a bool tensor is not supported.")
    return input


export(positive, ["__pos__"], ["Tensor"])


def _sign_kernel(xp: Any) -> Function:
    def sign(x: Array) -> Array:
        if x.dtype.kind == "c":
            return xp.where(x == 0, x, x / xp.abs(x))
        return (x > 0).astype("int8") - (x < 0)  # NaN gives 0

    return sign


def _sgn_grad(grad: Tensor, input: Tensor, result: Tensor) -> Tensor:
    if not input.is_complex():
        return flat(grad)
    return ((grad - result.square() * grad.conj()) / (2 * input.abs())).masked_fill(input == 0, 0)


unary("sign", _sign_kernel, accepts="bif", grads={"input": flat})
unary("sgn", _sign_kernel, grads={"input": _sgn_grad})


@formula
def _plus_product(input: Tensor, tensor1: Tensor, tensor2: Tensor, value: Any) -> Tensor:
    return input + tensor1 * value * tensor2


@formula
def _plus_quotient(input: Tensor, tensor1: Tensor, tensor2: Tensor, value: Any) -> Tensor:
    return input + tensor1 * value / tensor2


def _with_value(name: str, body: Formula, doc: str) -> None:
    """Define `addcmul` or `addcdiv`."""

    def plan(input: Tensor, tensor1: Any, tensor2: Tensor, last: Tensor | None = None, *, value: Any = 1) -> Any:
        if last is not None:  # torch also takes (input, value, tensor1, tensor2)
            value, tensor1, tensor2 = tensor1, tensor2, last
        if body is _plus_quotient and max(tensor1.dtype.category, tensor2.dtype.category) < dtypes.FLOATING:
            raise RuntimeError("Integer division with addcdiv is no longer supported")
        return body, tensor1, tensor2, value

    def function(input: Tensor, tensor1: Any, tensor2: Tensor, last: Tensor | None = None, *, value: Any = 1) -> Tensor:
        _, *tensors, value = plan(input, tensor1, tensor2, last, value=value)
        whole = result_type(input, *tensors).category < dtypes.FLOATING
        return _promoted(body, input, *tensors, factor=int(value) if whole else value)

    function.__doc__ = doc
    composite(*BOTH, name=name)(function)
    _export_in_one_pass([name], function, plan)


_with_value("addcmul", _plus_product, "`input + value * tensor1 * tensor2`.")
_with_value("addcdiv", _plus_quotient, "`input + value * tensor1 / tensor2`.")


# Interpolation starts from the nearer end, so that both ends are met exactly.
@formula
def _from_start(input: Tensor, end: Tensor, weight: Any) -> Tensor:
    return input + (end - input) * weight


@formula
def _from_end(input: Tensor, end: Tensor, weight: Any) -> Tensor:
    return end - (end - input) * (1 - weight)


@formula
def _from_nearer(input: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    gap = end - input
    return (input + gap * weight).where(weight.abs() < 0.5, end - gap * (1 - weight))


def _lerp_plan(input: Tensor, end: Tensor, weight: Any) -> tuple[Any, ...]:
    dtype = input._kind.dtype
    if dtype.category < dtypes.FLOATING:
        raise NotImplementedError(f"\"lerp\" not implemented for '{dtype.label}'")
    if end.dtype is not dtype:
        raise RuntimeError(f"expected dtype {dtype} for `end` but got dtype {end.dtype}")
    if not isinstance(weight, Tensor):
        return _from_start if abs(weight) < 0.5 else _from_end, end, weight
    if weight.ndim and weight.dtype is not dtype:
        raise RuntimeError(f"expected dtype {dtype} for `weight` but got dtype {weight.dtype}")
    return _from_nearer, end, weight


@composite(*BOTH)
def lerp(input: Tensor, end: Tensor, weight: Any) -> Tensor:
    """The point `weight` of the way from `input` to `end`."""
    body, *operands = _lerp_plan(input, end, weight)
    return body(input, *operands)


_export_in_one_pass(["lerp"], lerp, _lerp_plan)
