"""The record of an op that works element by element, and the public forms derived from it."""

from __future__ import annotations

import enum
import functools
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
from flowcompat._core.tensor import PLAIN, Tensor, allocate, wrap

Function = Callable[..., Any]
NUMBERS = (bool, int, float, complex, np.number, np.bool_)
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
        # Filled as calls come: for operands of this kind, a ufunc that needs no cast and the kind of its result.
        self.direct: dict[Kind, tuple[Function, Kind]] = {}

    def _signature(self, operands: Sequence[Any]) -> tuple[Backend, Shape, dtypes.dtype, dtypes.dtype]:
        """Device, shape, the dtype to compute in and the dtype of the result."""
        common = result_type(*operands[self.masks :])
        if self.promote is Promote.TO_FLOAT and common.category < dtypes.FLOATING:
            common = dtypes.get_default_dtype()
        if common.bits_only or "bifc"[common.category] not in self.accepts:
            raise NotImplementedError(f"\"{self.name}\" not implemented for '{common.label}'")
        result = dtypes.bool_ if self.promote is Promote.TO_BOOL else common
        shapes = [operand._array.shape for operand in operands if isinstance(operand, Tensor)]
        shape = shapes[0] if len(shapes) == 1 else geometry.broadcast_shapes(*shapes)
        backend = common_backend(self.name, operands)
        return backend, shape, common, result.to_real() if self.promote is Promote.TO_REAL else result

    def _begin(self, operands: Sequence[Any], common: dtypes.dtype, overwritten: Tensor | None = None) -> Any:
        """Gradient rules get tensors only, so they need no case for numbers."""
        assert self.derivative is not None
        kind = CPU.kinds[common.opmath]
        tensors = [x if isinstance(x, Tensor) else wrap(scalar_array(x, kind.dtype), kind) for x in operands]
        return self.derivative.begin(tensors, overwritten)

    def __call__(self, *operands: Any) -> Tensor:
        backend, shape, common, dtype = self._signature(operands)
        result = allocate(shape, dtype, backend, result_strides(shape, operands))
        self._fill(result, operands, common)
        if self.derivative is not None and state.grad and any_requires_grad(operands):
            node = self._begin(operands, common)
            if node is not None:
                node.finish(result)
        return result

    def inplace(self, *operands: Any) -> Tensor:
        """Write the result into the first operand."""
        target = operands[0]
        if not isinstance(target, Tensor):
            raise TypeError(f"{self.name}_(): argument 'input' must be Tensor, not {type(target).__name__}")
        backend, shape, common, dtype = self._signature(operands)
        check_fits(target, shape, dtype)
        if backend is not target._kind.backend and backend is not META:
            raise RuntimeError(f"{self.name}_: cannot write values on {backend.device} into a {target.device} tensor")
        recorded = state.grad and any_requires_grad(operands)
        check_writable(target, recorded)
        if recorded and self.derivative is None:  # such as `gt_`: the result is a constant
            return target.copy_(self(*operands))
        node = self._begin(operands, common, target) if recorded else None
        if backend is not META:
            self._fill(target, operands, common)
        note_write(target)
        if node is not None:
            node.finish(target, attach=False)
            rebase(target, node)
        return target

    def _fill(self, out: Tensor, operands: Sequence[Any], common: dtypes.dtype) -> None:
        backend = out._kind.backend
        if out._array.size >= policy.elementwise:
            tuned = backend.tuned.get("elementwise")
            if tuned is not None and tuned(self, out, operands, common) is not None:
                return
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
            arrays.append(array.astype(common.opmath.numpy, copy=False))
        kernel = self.kernel(backend.xp)
        if isinstance(kernel, np.ufunc) and common.opmath is common:
            kernel(*arrays, out=out._array, casting="unsafe")
            self._learn(kernel, common, out._kind.dtype, operands)
        else:
            result = backend.xp.asarray(kernel(*arrays))
            backend.xp.copyto(out._array, cast(result, dtypes.of_numpy(result.dtype), out.dtype), casting="unsafe")

    def _learn(self, kernel: np.ufunc, common: dtypes.dtype, dtype: dtypes.dtype, operands: Sequence[Any]) -> None:
        kind = CPU.kinds[common]
        if kind not in self.direct and not self.masks:
            expected = dtypes.bool_ if self.promote is Promote.TO_BOOL else common
            native = kernel.resolve_dtypes((*[common.numpy] * len(operands), None))
            if dtype is expected and native == (*[common.numpy] * len(operands), dtype.numpy):
                self.direct[kind] = kernel, CPU.kinds[dtype]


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
    direct = op.direct

    def general(input: Tensor) -> Tensor:
        if not isinstance(input, Tensor):
            raise TypeError(f"{name}(): argument 'input' must be Tensor, not {type(input).__name__}")
        return op(input)

    def form(input: Tensor, **options: Any) -> Tensor:
        if type(input) in PLAIN and not (options or _holds):
            found, array = direct.get(input._kind), input._array
            if found and array.size < policy.elementwise and not (state.grad and any_requires_grad((input,))):
                return wrap(QUIET.copy().run(found[0], array, out=...), found[1])
        return slow(input, **options)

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
    direct = op.direct

    def plain(input: Any, other: Any) -> Tensor:
        return op(input, other)

    def plain_inplace(input: Tensor, other: Any) -> Tensor:
        return op.inplace(input, other)

    def choosing(usual: Function, unusual: Function | None) -> Function:
        if unusual is None:
            return usual
        return functools.wraps(unusual)(lambda *a, **k: unusual(*a, **k) if k or len(a) != 2 else usual(*a))

    def quickly(input: Any, other: Any) -> Tensor | None:
        """The result, if numpy alone gives it: small contiguous operands of one kind, or one of them a number."""
        first, second = type(input), type(other)
        if first in PLAIN:
            kind, left = input._kind, input._array
            size = left.size
            if second in PLAIN and other._kind is kind:
                right = other._array
                size = max(size, right.size)
            elif second in _WEAK.get(kind, ()):
                right = other
            else:
                return None
        elif second in PLAIN and first in _WEAK.get(other._kind, ()):
            kind, left, right = other._kind, input, other._array
            size = right.size
        else:
            return None
        found = direct.get(kind)
        if found is None or _holds or size >= policy.elementwise or (state.grad and any_requires_grad((input, other))):
            return None
        try:
            return wrap(QUIET.copy().run(found[0], left, right, out=...), found[1])
        except (ValueError, OverflowError):
            return None  # the general path wraps the number, or raises in torch's words

    def form(*args: Any, **options: Any) -> Tensor:
        if len(args) == 2 and not options:
            result = quickly(*args)
            if result is not None:
                return result
        return slow(*args, **options)

    slow = public(choosing(plain, variant), name, form)
    form.__doc__ = f"Apply `{name}` to each pair of elements."
    export(form, [name, *aliases], exports)
    changing = _export_inplace(choosing(plain_inplace, variant and inplace_form(variant)), [name, *aliases], inplace)
    form.op = op  # type: ignore[attr-defined]
    if operator:
        _export_operators(operator, quickly, slow, changing)
    return form


def _is_operand(value: Any) -> bool:
    return isinstance(value, _OPERANDS) or bool(overriders([value]) and not isinstance(value, (list, tuple)))


def _export_operators(operator: str, quickly: Function, slow: Function, changing: Function) -> None:
    def forward(self: Tensor, other: Any) -> Any:
        result = quickly(self, other)
        if result is not None:
            return result
        return slow(self, other) if _is_operand(other) else NotImplemented

    def reflected(self: Tensor, other: Any) -> Any:
        result = quickly(other, self)
        if result is not None:
            return result
        return slow(other, self) if _is_operand(other) else NotImplemented

    def augmented(self: Tensor, other: Any) -> Any:
        return changing(self, other) if _is_operand(other) else NotImplemented

    forms = {"": forward} if operator in _COMPARISONS else {"": forward, "r": reflected, "i": augmented}
    for prefix, form in forms.items():
        export(form, [f"__{prefix}{operator}__"], ["Tensor"])


_OPERANDS = (Tensor, *NUMBERS)
# The Python numbers that numpy, like torch, converts to the dtype of an array of this kind.
_WEAK: dict[Kind, tuple[type, ...]] = {
    CPU.kinds[dtype]: (int, float) if dtype.is_floating_point else (int,)
    for dtype in (dtypes.float32, dtypes.float64, dtypes.int64, dtypes.int32)
}
