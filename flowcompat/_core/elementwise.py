"""The record of an op that works element by element, and the public forms derived from it."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowcompat._core import dtypes, geometry
from flowcompat._core.autograd.derivative import Derivative, Rules
from flowcompat._core.autograd.graph import any_requires_grad
from flowcompat._core.backend import CPU, META, QUIET, Backend, Kind, Shape
from flowcompat._core.dispatch import export, inplace_form, overriders, public
from flowcompat._core.mutation import cast, check_fits, check_writable, note_write, rebase
from flowcompat._core.primitive import array_for, common_backend
from flowcompat._core.state import interception, policy, state
from flowcompat._core.tensor import Tensor, allocate, wrap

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


class Plan:
    """All that follows from the dtypes, devices and layouts of a call's operands, worked out once."""

    __slots__ = ("backend", "common", "direct", "dtype", "kind", "shape", "size", "strides")
    backend: Backend
    shape: Shape
    strides: Shape | None
    common: dtypes.dtype  # to compute in
    dtype: dtypes.dtype  # of the result
    size: int
    direct: Function | None  # a ufunc that gives the result from the operands as they are
    kind: Kind | None  # of the result, if numpy can also be left to allocate it


# The Python numbers that numpy, like torch, converts to the dtype of an array beside them.
_WEAK = {dtypes.float32: (int, float), dtypes.float64: (int, float), dtypes.int64: (int,), dtypes.int32: (int,)}
_MOST_PLANS = 1024  # for each op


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
        self._plans: dict[tuple[Any, ...], Plan] = {}

    def _planned(self, operands: Sequence[Any]) -> tuple[Plan, list[Any]]:
        """The plan, and the operands as arrays and numbers."""
        parts: list[Any] = [dtypes.default]
        values = []
        for operand in operands:
            if isinstance(operand, Tensor):
                kind, array = operand._kind, operand._array
                parts += kind, array.shape, kind.contiguous or operand._strides
                values.append(array)
            else:
                parts.append(type(operand))
                values.append(operand)
        key = tuple(parts)
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._make_plan(operands)
        return plan, values

    def _make_plan(self, operands: Sequence[Any]) -> Plan:
        plan, promoted = Plan(), operands[self.masks :]
        common = result_type(*promoted)
        if self.promote is Promote.TO_FLOAT and common.category < dtypes.FLOATING:
            common = dtypes.default
        if common.bits_only or "bifc"[common.category] not in self.accepts:
            raise NotImplementedError(f"\"{self.name}\" not implemented for '{common.label}'")
        if self.bool_error and any(result_type(operand) is dtypes.bool_ for operand in promoted):
            raise NotImplementedError(self.bool_error)
        dtype = {Promote.TO_BOOL: dtypes.bool_, Promote.TO_REAL: common.to_real()}.get(self.promote, common)
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        plan.shape = geometry.broadcast_shapes(*[tensor._array.shape for tensor in tensors])
        plan.backend, plan.common, plan.dtype = common_backend(self.name, operands), common, dtype
        plan.size, plan.strides = math.prod(plan.shape), result_strides(plan.shape, operands)
        plan.direct = plan.kind = None
        as_they_are = all(
            x.dtype is common if isinstance(x, Tensor) else type(x) in _WEAK.get(common, ()) for x in promoted
        )
        if as_they_are and tensors and plan.backend is CPU and common.opmath is common and not self.masks:
            kernel, loop = self.kernel(np), (*[common.numpy] * len(operands), dtype.numpy)
            if self.takes_out or (isinstance(kernel, np.ufunc) and kernel.resolve_dtypes((*loop[:-1], None)) == loop):
                plan.direct, plan.kind = kernel, CPU.kinds[dtype] if plan.strides is None else None
        return plan

    def _begin(self, operands: Sequence[Any], common: dtypes.dtype, overwritten: Tensor | None = None) -> Any:
        """Gradient rules get tensors only, so they need no case for numbers."""
        assert self.derivative is not None
        kind = CPU.kinds[common.opmath]
        tensors = [x if isinstance(x, Tensor) else wrap(scalar_array(x, kind.dtype), kind) for x in operands]
        return self.derivative.begin(tensors, overwritten)

    def __call__(self, *operands: Any) -> Tensor:
        plan, values = self._planned(operands)
        result = None
        if plan.kind is not None and plan.size < policy.elementwise:
            try:  # noqa: SIM105
                result = wrap(QUIET.copy().run(plan.direct, *values, out=...), plan.kind)  # type: ignore[arg-type]
            except OverflowError:
                pass  # a number that does not fit, which the reference wraps
        if result is None:
            result = allocate(plan.shape, plan.dtype, plan.backend, plan.strides)
            self._fill(result, plan, operands, values)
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
        plan, values = self._planned(operands)
        backend = plan.backend
        if plan.dtype is not target._kind.dtype or plan.shape != target._array.shape:
            check_fits(target, plan.shape, plan.dtype)
        if backend is not target._kind.backend and backend is not META:
            raise RuntimeError(f"{self.name}_: cannot write values on {backend.device} into a {target.device} tensor")
        recorded = state.grad and any_requires_grad(operands)
        check_writable(target, recorded)
        if recorded and self.derivative is None:  # such as `gt_`: the result is a constant
            return target.copy_(self(*operands))
        node = self._begin(operands, plan.common, target) if recorded else None
        if backend is not META:
            self._fill(target, plan, operands, values)
        note_write(target)
        if node is not None:
            node.finish(target, attach=False)
            rebase(target, node)
        return target

    def _fill(self, out: Tensor, plan: Plan, operands: Sequence[Any], values: Sequence[Any]) -> None:
        backend = plan.backend
        if plan.size >= policy.elementwise:
            tuned = backend.tuned.get("elementwise")
            if tuned is not None and tuned(self, out, operands, plan.common) is not None:
                return
        if plan.direct is not None and out._kind.dtype is plan.dtype:
            try:
                return QUIET.copy().run(plan.direct, *values, out=out._array)
            except OverflowError:
                pass
        backend.run(self._reference, backend, out, operands, plan.common)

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
    call = op.__call__

    def general(input: Tensor) -> Tensor:
        if not isinstance(input, Tensor):
            raise TypeError(f"{name}(): argument 'input' must be Tensor, not {type(input).__name__}")
        return op(input)

    def form(input: Tensor, **options: Any) -> Tensor:
        return call(input) if isinstance(input, Tensor) and not (options or _holds) else slow(input, **options)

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
    call = op.__call__

    def plain(input: Any, other: Any) -> Tensor:
        return op(input, other)

    def plain_inplace(input: Tensor, other: Any) -> Tensor:
        return op.inplace(input, other)

    def choosing(usual: Function, unusual: Function | None) -> Function:
        if unusual is None:
            return usual
        return functools.wraps(unusual)(lambda *a, **k: unusual(*a, **k) if k or len(a) != 2 else usual(*a))

    def form(*args: Any, **options: Any) -> Tensor:
        if (
            len(args) == 2
            and not (options or _holds)
            and isinstance(args[0], Tensor)
            and isinstance(args[1], _OPERANDS)
        ):
            return call(*args)
        return slow(*args, **options)

    slow = public(choosing(plain, variant), name, form)
    form.__doc__ = f"Apply `{name}` to each pair of elements."
    export(form, [name, *aliases], exports)
    changing = _export_inplace(choosing(plain_inplace, variant and inplace_form(variant)), [name, *aliases], inplace)
    form.op = op  # type: ignore[attr-defined]
    if operator:
        _export_operators(operator, call, slow, changing)
    return form


def _is_operand(value: Any) -> bool:
    return isinstance(value, _OPERANDS) or bool(overriders([value]) and not isinstance(value, (list, tuple)))


def _export_operators(operator: str, call: Function, slow: Function, changing: Function) -> None:
    def forward(self: Tensor, other: Any) -> Any:
        if isinstance(other, _OPERANDS) and not _holds:
            return call(self, other)
        return slow(self, other) if _is_operand(other) else NotImplemented

    def reflected(self: Tensor, other: Any) -> Any:
        if isinstance(other, _OPERANDS) and not _holds:
            return call(other, self)
        return slow(other, self) if _is_operand(other) else NotImplemented

    def augmented(self: Tensor, other: Any) -> Any:
        return changing(self, other) if _is_operand(other) else NotImplemented

    forms = {"": forward} if operator in _COMPARISONS else {"": forward, "r": reflected, "i": augmented}
    for prefix, form in forms.items():
        export(form, [f"__{prefix}{operator}__"], ["Tensor"])
