"""The record of an op that works element by element, and the public forms derived from it."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flowcompat._core import dtypes, geometry
from flowcompat._core.autograd.derivative import Derivative, Rules
from flowcompat._core.autograd.graph import any_requires_grad, requires_grad
from flowcompat._core.backend import CPU, META, QUIET, Backend, Shape
from flowcompat._core.dispatch import export, inplace_form, overriders, public
from flowcompat._core.form import Form, Memo, form_of
from flowcompat._core.mutation import cast, check_fits, check_writable, note_write, rebase
from flowcompat._core.primitive import array_for, common_backend
from flowcompat._core.state import interception, policy, state
from flowcompat._core.tensor import Tensor, allocate_as, wrap

Function = Callable[..., Any]
NUMBERS = (bool, int, float, complex, np.number, np.bool_)
_OPERANDS = (Tensor, float, *NUMBERS)
_holds = interception.holds


class Promote(enum.Enum):
    """How the dtype of a result follows from the operands' common dtype."""

    COMMON = enum.auto()
    TO_FLOAT = enum.auto()  # integers are computed, and returned, in the default dtype
    TO_BOOL = enum.auto()
    TO_REAL = enum.auto()


def result_type(*operands: Any) -> dtypes.dtype:
    """The common dtype. Tensors with dimensions count most, then 0-d tensors, then numbers."""
    ranks: list[dtypes.dtype | None] = [None, None, None]
    for operand in operands:
        if isinstance(operand, Tensor):
            rank, dtype = 0 if operand._array.ndim else 1, operand._kind.dtype
        else:
            rank, dtype = 2, dtypes.of_scalar(operand)
        earlier = ranks[rank]
        ranks[rank] = dtype if earlier is None else dtypes.promote_types(earlier, dtype)
    common = dtypes.outrank(ranks[0], dtypes.outrank(ranks[1], ranks[2]))
    assert common is not None
    return common


def scalar_array(value: Any, dtype: dtypes.dtype) -> np.ndarray[Any, Any]:
    """A number as a 0-d host array. Integers wrap, and floats overflow to inf."""
    if type(value) is float and -1e38 < value < 1e38 and dtype in (dtypes.float32, dtypes.float64):
        return np.array(value, dtype.numpy)
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise OverflowError(f"{value} is too large for a 64-bit integer")
    array = np.asarray(value)
    return QUIET.copy().run(lambda: np.asarray(cast(array, dtypes.of_numpy(array.dtype), dtype), dtype.numpy))


def result_strides(shape: Shape, operands: Sequence[Any]) -> Shape | None:
    """None for contiguous."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    for tensor in tensors:
        if not tensor._kind.contiguous:
            return geometry.elementwise_strides(shape, *[tensor._layout() for tensor in tensors])
    return None


class Plan(NamedTuple):
    """All that follows from the forms of a call's operands."""

    result: Form
    common: dtypes.dtype  # to compute in
    direct: Function | None  # a ufunc that gives the result from the operands as they are


# The Python numbers that numpy, like torch, converts to the dtype of an array beside them.
_WEAK = {dtypes.float32: (int, float), dtypes.float64: (int, float), dtypes.int64: (int,), dtypes.int32: (int,)}


class Elementwise:
    """An op whose operands, tensors or numbers, are broadcast and promoted.

    `kernel(xp)` gives a ufunc, or any function of arrays that returns a new array. It gets the operands in the common
    dtype, widened if that is half precision. `accepts` has a letter for each category that it may be: bool, integer,
    floating, complex. The first `masks` operands are boolean and take no part in promotion.
    """

    def __init__(
        self,
        name: str,
        operands: Sequence[str],
        kernel: Callable[[Any], Function],
        *,
        promote: Promote = Promote.COMMON,
        accepts: str = "bifc",
        masks: int = 0,
        grads: Rules | None = None,
        node: str = "",
    ) -> None:
        self.name, self.promote, self.accepts, self.masks = name, promote, accepts, masks
        self.kernel = functools.cache(kernel)
        node = node or f"{name.title().replace('_', '')}Backward0"
        self.derivative = None if grads is None else Derivative(node, operands, grads)
        self.bool_error = ""  # if set, no operand may be boolean even where promotion would widen it
        self.takes_out = False  # whether a kernel that is no ufunc can be called like one
        self._plans = Memo()
        self.quick = Memo()  # those that numpy can run in one call, allocation included

    def _plan(self, operands: Sequence[Any]) -> Plan:
        forms = tuple([(x._form or x._find_form()) if isinstance(x, Tensor) else type(x) for x in operands])
        key = forms, dtypes.default
        plan = self._plans.get(key)
        if plan is None:
            plan = self._plans.keep(key, self._make_plan(operands))
            if plan.direct is not None and plan.result.is_plain:
                self.quick.keep(forms, plan)
        return plan

    def _make_plan(self, operands: Sequence[Any]) -> Plan:
        promoted = operands[self.masks :]
        common = result_type(*promoted)
        if self.promote is Promote.TO_FLOAT and common.category < dtypes.FLOATING:
            common = dtypes.default
        if common.bits_only or "bifc"[common.category] not in self.accepts:
            raise NotImplementedError(f"\"{self.name}\" not implemented for '{common.label}'")
        if self.bool_error and any(result_type(operand) is dtypes.bool_ for operand in promoted):
            raise NotImplementedError(self.bool_error)
        dtype = {Promote.TO_BOOL: dtypes.bool_, Promote.TO_REAL: common.to_real()}.get(self.promote, common)
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        shape = geometry.broadcast_shapes(*[tensor._array.shape for tensor in tensors])
        backend = common_backend(self.name, operands)
        result = form_of(backend, dtype, shape, result_strides(shape, operands))
        weak = _WEAK.get(common, ())
        as_they_are = all(x.dtype is common if isinstance(x, Tensor) else type(x) in weak for x in promoted)
        if as_they_are and tensors and backend is CPU and common.opmath is common and not self.masks:
            kernel, loop = self.kernel(np), (*[common.numpy] * len(operands), dtype.numpy)
            if self.takes_out or (isinstance(kernel, np.ufunc) and kernel.resolve_dtypes((*loop[:-1], None)) == loop):
                return Plan(result, common, kernel)
        return Plan(result, common, None)

    def _begin(self, operands: Sequence[Any], common: dtypes.dtype, overwritten: Tensor | None = None) -> Any:
        """Gradient rules get tensors only, so they need no case for numbers."""
        assert self.derivative is not None
        kind = CPU.kinds[common.opmath]
        tensors = [x if isinstance(x, Tensor) else wrap(scalar_array(x, kind.dtype), kind) for x in operands]
        return self.derivative.begin(tensors, overwritten)

    def __call__(self, *operands: Any) -> Tensor:
        plan = self._plan(operands)
        result = allocate_as(plan.result)
        self._fill(result, plan, operands)
        if state.grad and self.derivative is not None and any_requires_grad(operands):
            node = self._begin(operands, plan.common)
            if node is not None:
                node.finish(result)
        return result

    def inplace(self, *operands: Any) -> Tensor:
        """Write the result into the first operand."""
        target = operands[0]
        if not isinstance(target, Tensor):
            raise TypeError(f"{self.name}_(): argument 'input' must be Tensor, not {type(target).__name__}")
        plan = self._plan(operands)
        backend = plan.result.kind.backend
        if plan.result is not target._form:
            check_fits(target, plan.result.shape, plan.result.dtype)
        if backend is not target._kind.backend and backend is not META:
            raise RuntimeError(f"{self.name}_: cannot write values on {backend.device} into a {target.device} tensor")
        recorded = state.grad and any_requires_grad(operands)
        check_writable(target, recorded)
        if recorded and self.derivative is None:  # such as `gt_`: the result is a constant
            return target.copy_(self(*operands))
        node = self._begin(operands, plan.common, target) if recorded else None
        if backend is not META:
            self._fill(target, plan, operands)
        note_write(target)
        if node is not None:
            node.finish(target, attach=False)
            rebase(target, node)
        return target

    def _fill(self, out: Tensor, plan: Plan, operands: Sequence[Any]) -> None:
        form, common, direct = plan
        backend = form.kind.backend
        if form.numel >= policy.elementwise:
            tuned = backend.tuned.get("elementwise")
            if tuned is not None and tuned(self, out, operands, common) is not None:
                return
        if direct is not None and out._kind.dtype is form.kind.dtype:
            try:
                QUIET.copy().run(direct, *[x._array if isinstance(x, Tensor) else x for x in operands], out=out._array)
                return
            except OverflowError:
                pass  # a number that does not fit, which the reference wraps
        backend.run(self._reference, backend, out, operands, common)

    def _reference(self, backend: Backend, out: Tensor, operands: Sequence[Any], common: dtypes.dtype) -> None:
        # A comparison is made in the common dtype itself: `half == 0.1` rounds 0.1 to half first.
        rounded = common if self.promote is Promote.TO_BOOL else common.opmath
        arrays = [array_for(mask, backend, mask._kind.dtype) for mask in operands[: self.masks]]
        for operand in operands[self.masks :]:
            if isinstance(operand, Tensor):
                array = array_for(operand, backend, rounded)
            else:
                array = backend.upload(scalar_array(operand, rounded))
            arrays.append(array if rounded is common.opmath else array.astype(common.opmath.numpy))
        kernel = self.kernel(backend.xp)
        if isinstance(kernel, np.ufunc) and common.opmath is common:
            kernel(*arrays, out=out._array, casting="unsafe")
        else:
            result = backend.xp.asarray(kernel(*arrays))
            backend.xp.copyto(out._array, cast(result, dtypes.of_numpy(result.dtype), out.dtype), casting="unsafe")


def _export_inplace(function: Function, names: Sequence[str], inplace: bool | Sequence[str]) -> Function:
    form = public(function, f"{names[0]}_")
    if inplace:
        export(form, [f"{name}_" for name in names], ["Tensor"] if inplace is True else inplace)
    return form


def unary(
    name: str,
    kernel: Callable[[Any], Function],
    *,
    exports: Sequence[str] = ("torch", "Tensor"),
    aliases: Sequence[str] = (),
    inplace: bool | Sequence[str] = True,
    operator: str = "",
    **record: Any,
) -> Function:
    """Define an elementwise op of `input`, with its function, method, in-place, `out=` and operator forms."""
    op = Elementwise(name, ["input"], kernel, **record)
    quick = op.quick

    def general(input: Tensor) -> Tensor:
        if not isinstance(input, Tensor):
            raise TypeError(f"{name}(): argument 'input' must be Tensor, not {type(input).__name__}")
        return op(input)

    def form(input: Tensor, **options: Any) -> Tensor:
        if options or _holds or not isinstance(input, Tensor):
            return slow(input, **options)
        plan = quick.get((input._form,))
        if plan is None or plan[0].numel >= policy.elementwise or (state.grad and requires_grad(input)):
            return op(input)
        return wrap(QUIET.copy().run(plan[2], input._array, out=...), plan[0].kind, plan[0])

    slow = public(general, name, form)
    form.__doc__ = f"Apply `{name}` to each element."
    export(form, [name, *aliases], exports)
    _export_inplace(lambda input: op.inplace(input), [name, *aliases], inplace)
    if operator:
        export(form, [f"__{operator}__"], ["Tensor"])
    form.op = op  # type: ignore[attr-defined]
    return form


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")  # Python reflects these by itself


def binary(
    name: str,
    kernel: Callable[[Any], Function],
    *,
    exports: Sequence[str] = ("torch", "Tensor"),
    aliases: Sequence[str] = (),
    inplace: bool | Sequence[str] = True,
    operator: str = "",
    variant: Function | None = None,
    **record: Any,
) -> Function:
    """Define an elementwise op of `input` and `other`, with all its forms. `operator` is "add" for `__add__`.

    A call with any more arguments (`alpha=`, `rounding_mode=`) or other keywords goes to the composite `variant`.
    """
    op = Elementwise(name, ["input", "other"], kernel, **record)
    quick = op.quick

    def plain(input: Any, other: Any) -> Tensor:
        return op(input, other)

    def plain_inplace(input: Tensor, other: Any) -> Tensor:
        return op.inplace(input, other)

    def choosing(usual: Function, unusual: Function | None) -> Function:
        if unusual is None:
            return usual
        return functools.wraps(unusual)(lambda *a, **k: unusual(*a, **k) if k or len(a) != 2 else usual(*a))

    def apply(input: Tensor, other: Any) -> Any:
        """The operator. Small operands that were seen before go straight to numpy."""
        if isinstance(other, Tensor):
            plan, right, second = quick.get((input._form, other._form)), other._array, other
        else:
            plan, right, second = quick.get((input._form, type(other))), other, input
        if plan is not None and not _holds:
            result, _, direct = plan
            plain = not (input._requires_grad or second._requires_grad) and input._base is second._base is None
            if result.numel < policy.elementwise and (plain or not (state.grad and any_requires_grad((input, other)))):
                try:
                    return wrap(QUIET.copy().run(direct, input._array, right, out=...), result.kind, result)
                except OverflowError:
                    pass
        if isinstance(other, _OPERANDS) and not _holds:
            return op(input, other)
        return slow(input, other) if _is_operand(other) else NotImplemented

    def form(*args: Any, **options: Any) -> Tensor:
        if len(args) == 2 and not options and isinstance(args[0], Tensor) and isinstance(args[1], _OPERANDS):
            return apply(args[0], args[1])
        return slow(*args, **options)

    slow = public(choosing(plain, variant), name, form)
    form.__doc__ = f"Apply `{name}` to each pair of elements."
    export(form, [name, *aliases], exports)
    changing = _export_inplace(choosing(plain_inplace, variant and inplace_form(variant)), [name, *aliases], inplace)
    form.op = op  # type: ignore[attr-defined]
    if operator:
        _export_operators(operator, op, apply, slow, changing)
    return form


def _is_operand(value: Any) -> bool:
    return isinstance(value, _OPERANDS) or bool(overriders([value]) and not isinstance(value, (list, tuple)))


def _export_operators(operator: str, op: Elementwise, forward: Function, slow: Function, changing: Function) -> None:
    def reflected(self: Tensor, other: Any) -> Any:
        if isinstance(other, _OPERANDS) and not _holds:
            return op(other, self)
        return slow(other, self) if _is_operand(other) else NotImplemented

    def augmented(self: Tensor, other: Any) -> Any:
        return changing(self, other) if _is_operand(other) else NotImplemented

    forms = {"": forward} if operator in _COMPARISONS else {"": forward, "r": reflected, "i": augmented}
    for prefix, form in forms.items():
        export(form, [f"__{prefix}{operator}__"], ["Tensor"])
