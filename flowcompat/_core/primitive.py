"""The record of an op that has a kernel of its own, and of one that is a single node in the backward graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowcompat._core import dtypes, geometry
from flowcompat._core.autograd.derivative import Derivative, Rules, parameters_of
from flowcompat._core.autograd.engine import BackwardPass
from flowcompat._core.autograd.graph import any_requires_grad, edge_of
from flowcompat._core.backend import CPU, META, QUIET, Array, Backend, Shape
from flowcompat._core.device import contiguous_format
from flowcompat._core.form import Form, Memo, form_of
from flowcompat._core.mutation import assign, cast, check_writable, converted, note_write, rebase
from flowcompat._core.state import policy, setting, state
from flowcompat._core.tensor import Tensor, alias, allocate, allocate_as, wrap

Function = Callable[..., Any]


class Spec:
    """What a result will be. `shape` is None if that depends on the data; `strides` is None for contiguous."""

    __slots__ = ("dtype", "form", "shape", "strides")

    def __init__(self, shape: Any, dtype: dtypes.dtype, strides: Shape | None = None) -> None:
        self.shape: Any = None if shape is None else tuple(shape)
        self.dtype, self.strides = dtype, strides
        self.form: Form | None = None  # set on a spec that is kept

    def formatted_like(self, *tensors: Tensor) -> Spec:
        """Channels-last, if any of `tensors` is."""
        for tensor in tensors:
            if tensor._storage is not None and tensor._array.ndim == len(self.shape):
                format = geometry.suggest_format(*tensor._layout())
                if format is not contiguous_format:
                    self.strides = geometry.format_strides(self.shape, format)
        return self

    def allocate(self, backend: Backend) -> Tensor:
        return allocate_as(self.form) if self.form else allocate(self.shape, self.dtype, backend, self.strides)


def like(input: Tensor, *rest: Any) -> Spec:
    """The rule of an op whose result has the shape, dtype and dimension order of its first argument."""
    strides = None if input._storage is None else geometry.preserved_strides(*input._layout())
    return Spec(input._array.shape, input._kind.dtype, strides)


def different_devices(name: str, one: Backend, other: Backend) -> RuntimeError:
    found = f"found at least two devices, {one.device} and {other.device}"
    return RuntimeError(f"{name}: Expected all tensors to be on the same device, but {found}!")


def common_backend(name: str, args: Sequence[Any]) -> Backend:
    """The device of a call. A 0-d CPU tensor goes along with any device."""
    found = None
    for arg in args:
        if isinstance(arg, Tensor):
            backend = arg._kind.backend
            if backend is not found and (backend is not CPU or arg._array.ndim):
                if found is not None:
                    raise different_devices(name, found, backend)
                found = backend
    return found or CPU


def array_for(tensor: Tensor, backend: Backend, dtype: dtypes.dtype) -> Array:
    """The elements as a kernel on `backend` wants them, converted to `dtype`. Call it inside `Backend.run`."""
    array, kind = tensor._array, tensor._kind
    if kind.dtype is not dtype:
        array = cast(array, kind.dtype, dtype).astype(dtype.numpy, copy=False)
    return array if kind.backend is backend else backend.upload(array)


class Primitive:
    """An op with a kernel, a rule for its result, and gradients. Arguments are positional and already normalised."""

    def __init__(self, kernel: Function, rule: Function, node: str, grads: Rules | None, widen: bool) -> None:
        self.name = kernel.__name__.strip("_")
        self.kernel, self.rule, self.widen = kernel, rule, widen
        # From the arguments after the first, the only dimensions that it works along. The others can be shared out.
        self.along: Function | None = None
        self.derivative = None if grads is None else Derivative(node, parameters_of(kernel)[1:], grads)

    def __call__(self, *args: Any) -> Any:
        backend, spec = common_backend(self.name, args), self.rule(*args)
        node = self.derivative.begin(args) if self.derivative and state.grad and any_requires_grad(args) else None
        result = self.compute(backend, spec, args)
        if node is not None:
            node.finish(result)
        return result

    def compute(self, backend: Backend, spec: Any, args: Sequence[Any]) -> Any:
        if backend is META:
            specs = [spec] if type(spec) is Spec else spec
            if any(each.shape is None for each in specs):
                raise NotImplementedError(f"{self.name}: the result's shape depends on data, which meta tensors lack")
            return spec.allocate(META) if type(spec) is Spec else tuple(each.allocate(META) for each in specs)
        result = self._tuned(backend, spec, args)
        if result is None and self.along is not None and "along" in backend.tuned:
            result = backend.tuned["along"](self, spec, args)
        return backend.run(self._reference, backend, spec, args) if result is None else result

    def _tuned(self, backend: Backend, spec: Any, args: Sequence[Any]) -> Any:
        tuned = backend.tuned.get(self.name)
        return None if tuned is None or policy.name == "reference" else tuned(spec, *args)

    def _arrays(self, backend: Backend, args: Sequence[Any]) -> list[Any]:
        return [
            array_for(arg, backend, arg._kind.dtype.opmath if self.widen else arg._kind.dtype)
            if isinstance(arg, Tensor)
            else arg
            for arg in args
        ]

    def _reference(self, backend: Backend, spec: Any, args: Sequence[Any]) -> Any:
        arrays = self._arrays(backend, args)
        result = self.kernel(backend.xp, *arrays)
        if type(spec) is Spec:
            return self._adopt(result, spec, backend, arrays)
        return tuple(
            self._adopt(array, each, backend, [*arrays, *result[:n]])
            for n, (array, each) in enumerate(zip(result, spec))
        )

    def _adopt(self, array: Array, spec: Spec, backend: Backend, inputs: Sequence[Any]) -> Tensor:
        """Make what a kernel returned into what the rule promised, in memory of its own."""
        xp = backend.xp
        array = xp.asarray(array)
        assert spec.shape in (None, array.shape), f"{self.name} gave shape {array.shape}, not {spec.shape}"
        exact = array.dtype == spec.dtype.numpy
        kind = backend.kinds[spec.dtype if exact else dtypes.of_numpy(array.dtype)]
        if exact and spec.strides is None and array.flags.c_contiguous:
            base = array.base
            if base is None:
                if not any(array is other for other in inputs):
                    return wrap(array, kind)
            elif getattr(base, "nbytes", 0) == array.nbytes and getattr(array.flags, "writeable", True):
                arrays = [other for other in inputs if isinstance(other, xp.ndarray)]
                if not any(xp.may_share_memory(array, other) for other in arrays):
                    return wrap(array, kind)
        result = allocate(array.shape, spec.dtype, backend, spec.strides)
        xp.copyto(result._array, cast(array, kind.dtype, spec.dtype), casting="unsafe")
        return result


class Frequent(Primitive):
    """A primitive whose rule runs once for each set of forms. Its other arguments are hashable.

    The rule gives one Spec, from forms and arguments alone, and the kernel never returns an input or a view of one.
    """

    def __init__(self, *record: Any) -> None:
        super().__init__(*record)
        self._plans = Memo()

    def _plan(self, args: Sequence[Any]) -> tuple[Backend, Spec, int | None]:
        """The last counts the operands' elements, if numpy can take their arrays and give the result as they are."""
        backend, spec = common_backend(self.name, args), self.rule(*args)
        spec.form = form_of(backend, spec.dtype, spec.shape, spec.strides)
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        direct = backend is CPU and spec.form.is_plain and all(each.dtype.opmath is each.dtype for each in tensors)
        return backend, spec, sum(each.numel() for each in tensors) if direct else None

    def __call__(self, *args: Any) -> Any:
        forms, arrays, tracked = [*args], [*args], False
        for place, arg in enumerate(args):
            if isinstance(arg, Tensor):
                forms[place], arrays[place] = arg._form or arg._find_form(), arg._array
                tracked = tracked or arg._requires_grad or (arg._base is not None and arg._base._requires_grad)
        key = tuple(forms)
        backend, spec, elements = self._plans.get(key) or self._plans.keep(key, self._plan(args))
        node = self.derivative.begin(args) if tracked and state.grad and self.derivative else None
        if elements is None:
            result = self.compute(backend, spec, args)
        elif elements < policy.layers or (result := self._tuned(backend, spec, args)) is None:
            array, form = QUIET.copy().run(self.kernel, np, *arrays), spec.form
            exact = type(array) is np.ndarray and array.dtype is spec.dtype.numpy and array.flags.c_contiguous
            result = wrap(array, form.kind, form) if exact else CPU.run(self._adopt, np.asarray(array), spec, CPU, ())
        if node is not None:
            node.finish(result)
        return result


class Writer(Primitive):
    """A primitive whose kernel changes its first array. Calling it changes a copy; `inplace` does not."""

    def compute(self, backend: Backend, spec: Any, args: Sequence[Any]) -> Any:
        result = assign(spec.allocate(backend), args[0])
        backend.run(self._change, backend, (result, *args[1:]))
        return result

    def _change(self, backend: Backend, args: Sequence[Any]) -> None:
        tuned = backend.tuned.get(self.name)
        if tuned is not None and policy.name != "reference" and tuned(*args) is not None:
            return
        arrays = self._arrays(backend, args)
        self.kernel(backend.xp, *arrays)
        if arrays[0] is not args[0]._array:
            backend.xp.copyto(args[0]._array, arrays[0], casting="unsafe")

    def inplace(self, *args: Any) -> Tensor:
        target, backend = args[0], common_backend(self.name, args)
        if backend is not target._kind.backend:
            raise RuntimeError(f"{self.name}: cannot write values on {backend.device} into a {target.device} tensor")
        self.rule(*args)
        recorded = state.grad and any_requires_grad(args)
        check_writable(target, recorded)
        node = self.derivative.begin(args, target) if recorded and self.derivative else None
        try:
            backend.run(self._change, backend, args)
        finally:
            note_write(target)
        if node is not None:
            node.finish(target, attach=False)
            rebase(target, node)
        return target


def primitive(
    rule: Function, node: str = "", grads: Rules | None = None, *, widen: bool = False, frequent: bool = False
) -> Callable[[Function], Primitive]:
    """Make an op of a kernel `(xp, *arguments)`, which gets arrays where the op gets tensors.

    `rule(*arguments)` raises on bad input, and returns a Spec or a tuple of them. With `widen`, half-precision
    arrays reach the kernel as float32. The result is converted and laid out as the rule says.
    See `Frequent` for `frequent`.
    """
    return lambda kernel: (Frequent if frequent else Primitive)(kernel, rule, node, grads, widen)


def writer(
    rule: Function, node: str = "", grads: Rules | None = None, *, widen: bool = False
) -> Callable[[Function], Writer]:
    """`primitive`, for a kernel that writes into its first array and returns nothing."""
    return lambda kernel: Writer(kernel, rule, node, grads, widen)


def fused(node: str, grads: Rules | None = None) -> Callable[[Function], Function]:
    """Make a function of other ops one node of the backward graph. Arguments are positional.

    With no `grads`, the backward pass runs the function again and differentiates that, so only inputs are saved.
    """

    def define(function: Function) -> Function:
        parameters = ["*arguments"] if grads is None else parameters_of(getattr(function, "__wrapped__", function))
        rules = grads or (lambda grad, needs, arguments: _by_recomputing(function, grad, needs, arguments))
        derivative = Derivative(node, parameters, rules)

        name = function.__name__.strip("_")

        def run(*args: Any) -> Any:
            usable = policy.name != "reference" and isinstance(args[0], Tensor)
            tuned = args[0]._kind.backend.tuned.get(name) if usable else None
            result = tuned and tuned(*args)
            return function(*args) if result is None else result

        @functools.wraps(function)
        def op(*args: Any) -> Any:
            recorder = derivative.begin(args) if state.grad and any_requires_grad(args) else None
            if recorder is None:
                return run(*args)
            state.grad = False
            try:
                result = run(*args)
            finally:
                state.grad = True
            result = (
                _unshared(result, args) if isinstance(result, Tensor) else tuple(_unshared(r, args) for r in result)
            )
            recorder.finish(result)
            return result

        return op

    return define


def _unshared(result: Tensor, args: Sequence[Any]) -> Tensor:
    """`result` as a tensor that is no view and no argument, so that it can take a history of its own."""
    storage = result._storage
    if any(arg is result or (storage is not None and getattr(arg, "_storage", None) is storage) for arg in args):
        return converted(result, result.dtype, result._kind.backend, like(result).strides)
    return result if result._base is None else alias(result)


def _by_recomputing(function: Function, grad: Any, needs: Sequence[bool], arguments: Sequence[Any]) -> list[Any]:
    create_graph = state.grad
    with setting(grad=True):
        # A view of each, so that one tensor given twice gets two gradients, and the walk stops here.
        inputs = [arg.view_as(arg) if need else arg for arg, need in zip(arguments, needs)]
        result = function(*inputs)
    pairs = [(result, grad)] if isinstance(result, Tensor) else list(zip(result, grad))
    seeds = [(edge, seed) for output, seed in pairs if (edge := edge_of(output)) is not None]
    targets: list[Any] = [edge_of(each) for each, need in zip(inputs, needs) if need]
    walk = BackwardPass([edge for edge, _ in seeds], targets, capture=True, retain_graph=create_graph)
    found = iter(walk.run([seed for _, seed in seeds], create_graph))
    return [next(found) if need else None for need in needs]
