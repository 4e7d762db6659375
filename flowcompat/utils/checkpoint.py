"""Trading time for memory: run a function again in backward instead of saving what it computed."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import flowcompat
from flowcompat._compat.modules import module_getattr
from flowcompat._core.autograd.graph import any_requires_grad
from flowcompat._core.state import setting, state
from flowcompat._core.tensor import Tensor, alias
from flowcompat.autograd import Function, Variable, backward
from flowcompat.autograd.graph import saved_tensors_hooks
from flowcompat.utils._pytree import tree_leaves

__getattr__ = module_getattr(__name__)

Contexts = tuple[contextlib.AbstractContextManager[Any], contextlib.AbstractContextManager[Any]]


class CheckpointError(RuntimeError):
    """The second run of a checkpointed function did not save what the first did."""


class _Overrides(threading.local):
    early_stop: bool | None = None


_overrides = _Overrides()


@contextlib.contextmanager
def set_checkpoint_early_stop(enable: bool) -> Iterator[None]:
    """A block that decides `early_stop` for the checkpoints made in it."""
    outer, _overrides.early_stop = _overrides.early_stop, enable
    try:
        yield
    finally:
        _overrides.early_stop = outer


def noop_context_fn() -> Contexts:
    """The default `context_fn`: nothing around either run."""
    return contextlib.nullcontext(), contextlib.nullcontext()


def detach_variable(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """`inputs`, with a new leaf for each tensor."""
    if not isinstance(inputs, tuple):
        raise RuntimeError(f"Only tuple of tensors is supported. Got Unsupported input type: {type(inputs).__name__}")
    return tuple(x.detach().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in inputs)


def check_backward_validity(inputs: Sequence[Any]) -> None:
    """Warn if no gradient can flow through a reentrant checkpoint with these inputs."""
    if not any_requires_grad(inputs):
        warnings.warn("None of the inputs have requires_grad=True. Gradients will be None", stacklevel=2)


def get_device_states(*args: Any) -> tuple[list[int], list[Tensor]]:
    """The GPUs that hold tensors among `args`, and the state of the random generator of each."""
    devices = sorted({leaf.get_device() for leaf in tree_leaves(args) if isinstance(leaf, Tensor) and leaf.is_cuda})
    return devices, [flowcompat.cuda.get_rng_state(device) for device in devices]


def set_device_states(devices: Sequence[int], states: Sequence[Tensor], *, device_type: str | None = None) -> None:
    """Put back what `get_device_states` returned."""
    for device, rng_state in zip(devices, states):
        flowcompat.get_device_module(device_type or "cuda").set_rng_state(rng_state, device)


class _Circumstances:
    """The modes and random states under which a function first ran."""

    def __init__(self, args: Sequence[Any], preserve_rng_state: bool) -> None:
        self.default_device = state.default_device
        casting = filter(flowcompat.is_autocast_enabled, ("cpu", "cuda")) if state.autocast else ()
        self.autocast_dtypes = {device_type: flowcompat.get_autocast_dtype(device_type) for device_type in casting}
        self.rng_state = flowcompat.get_rng_state() if preserve_rng_state else None
        self.devices, self.device_states = get_device_states(*args) if preserve_rng_state else ([], [])

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.rng_state is not None:
                stack.enter_context(flowcompat.random.fork_rng(self.devices))
                flowcompat.set_rng_state(self.rng_state)
                set_device_states(self.devices, self.device_states)
            for device_type, dtype in self.autocast_dtypes.items():
                stack.enter_context(flowcompat.autocast(device_type, dtype))
            with setting(grad=True, handlers=True, default_device=self.default_device):
                yield


def _with_tensors(args: Sequence[Any], places: Sequence[int], tensors: Sequence[Tensor]) -> list[Any]:
    replacements = dict(zip(places, tensors))
    return [replacements.get(place, arg) for place, arg in enumerate(args)]


def _keep_arguments(ctx: Any, args: Sequence[Any]) -> None:
    ctx.places = [place for place, arg in enumerate(args) if isinstance(arg, Tensor)]
    ctx.inputs = [None if isinstance(arg, Tensor) else arg for arg in args]
    ctx.save_for_backward(*[args[place] for place in ctx.places])


class CheckpointFunction(Function):
    """The reentrant checkpoint: one node, whose backward records the function and runs a pass of its own on that."""

    @staticmethod
    def forward(ctx: Any, run_function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        check_backward_validity(args)
        ctx.run_function, ctx.circumstances = run_function, _Circumstances(args, preserve_rng_state)
        _keep_arguments(ctx, args)
        return run_function(*args)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        if not Variable._execution_engine.is_checkpoint_valid():
            raise RuntimeError(
                "A checkpoint with use_reentrant=True is incompatible with .grad() and with the `inputs` of "
                ".backward(). Pass use_reentrant=False."
            )
        inputs = _with_tensors(ctx.inputs, ctx.places, detach_variable(ctx.saved_tensors))
        with ctx.circumstances.restored():
            result = ctx.run_function(*inputs)
        outputs = result if isinstance(result, tuple) else (result,)
        tracked = [place for place, output in enumerate(outputs) if any_requires_grad([output])]
        if not tracked:
            raise RuntimeError("none of output has requires_grad=True, this checkpoint() is not necessary")
        backward([outputs[place] for place in tracked], [grads[place] for place in tracked])
        return None, None, *[each.grad if isinstance(each, Tensor) else None for each in inputs]


class _KeepArguments(Function):
    """Saves a checkpoint's arguments as any op would, so that an enclosing checkpoint or offloading covers them."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *args: Any) -> Tensor:
        _keep_arguments(ctx, args)
        return anchor.new_empty(0)


class _EnoughRecomputed(BaseException):
    """Ends a second run early. The user's `except Exception` must not catch it."""


class _Region:
    """One call of a checkpointed function. Its nodes save tickets, which a second run exchanges for tensors."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], compares: bool, early_stop: bool) -> None:
        self.function, self.compares, self.early_stop = function, compares, early_stop
        self.arguments = _KeepArguments.apply(flowcompat.empty(0, device="cpu", requires_grad=True), *args).grad_fn
        self.signatures: list[tuple[Any, ...]] = []  # of each saved tensor; a ticket is a place in this list
        self.recomputed: dict[int, tuple[Tensor, int]] = {}  # with the version that each had when it was saved
        self.lock = threading.RLock()

    def pack(self, tensor: Tensor) -> int:
        self.signatures.append((tensor.shape, tensor.dtype, tensor.device))
        return len(self.signatures) - 1

    def unpack(self, ticket: int) -> Tensor:
        with self.lock:
            if ticket not in self.recomputed:
                self._recompute()
            tensor, version = self.recomputed.pop(ticket)
        if tensor._version != version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"[{tensor.type()} {list(tensor.shape)}] is at version {tensor._version}; expected version {version}"
            )
        return tensor

    def _recompute(self) -> None:
        found: list[tuple[Tensor, int]] = []

        def collect(tensor: Tensor) -> Tensor:
            found.append((alias(tensor), tensor._version))
            if self.early_stop and len(found) == len(self.signatures):
                raise _EnoughRecomputed
            return found[-1][0]

        ctx = self.arguments.ctx
        with contextlib.suppress(_EnoughRecomputed):
            self.function(_with_tensors(ctx.inputs, ctx.places, ctx.saved_tensors), collect)
        if len(found) != len(self.signatures):
            raise CheckpointError(
                f"A different number of tensors was saved during the original forward ({len(self.signatures)}) "
                f"and recomputation ({len(found)})."
            )
        for ticket, ((tensor, _), expected) in enumerate(zip(found, self.signatures)):
            if self.compares and (tensor.shape, tensor.dtype, tensor.device) != expected:
                raise CheckpointError(
                    f"Recomputed values have different metadata than during the forward pass: saved tensor {ticket} "
                    f"was {expected}, and is now {(tensor.shape, tensor.dtype, tensor.device)}."
                )
        self.recomputed = dict(enumerate(found))
        found.clear()  # the graph of the second run, which holds `collect`, may outlive this call


def checkpoint(
    function: Callable[..., Any] | None = None,
    *args: Any,
    use_reentrant: bool | None = None,
    context_fn: Callable[[], Contexts] = noop_context_fn,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    preserve_rng_state: bool = True,
    respect_saved_tensors_hooks: bool | None = None,
    **kwargs: Any,
) -> Any:
    """Call `function`, and keep only its arguments for backward. With no function, give a decorator that does so.

    With `debug`, an error in backward shows its forward call. `respect_saved_tensors_hooks` concerns results that
    a checkpoint keeps, and ours keep none.
    """
    if function is None:
        options = {"use_reentrant": use_reentrant, "context_fn": context_fn, "determinism_check": determinism_check}
        return _decorator(**options, debug=debug, early_stop=early_stop, preserve_rng_state=preserve_rng_state)
    if use_reentrant is None:
        warnings.warn("checkpoint: use_reentrant should be passed explicitly; it is taken as True.", stacklevel=2)
    if use_reentrant is None or use_reentrant:
        if kwargs:
            raise ValueError(f"Unexpected keyword arguments: {','.join(kwargs)}")
        if context_fn is not noop_context_fn or debug:
            raise ValueError("Passing `context_fn` or `debug` is only supported when use_reentrant=False.")
        return CheckpointFunction.apply(function, preserve_rng_state, *args)
    if determinism_check not in ("default", "none"):
        raise ValueError(f"determinism_check should be one of ['default', 'none'], but got {determinism_check}")
    first_context, second_context = context_fn()
    if not state.grad:
        with first_context:
            return function(*args, **kwargs)
    circumstances = _Circumstances([args, kwargs], preserve_rng_state)

    def run(arguments: Sequence[Any]) -> Any:
        with flowcompat.autograd.set_detect_anomaly(True, check_nan=False) if debug else contextlib.nullcontext():
            return function(*arguments, **kwargs)

    def run_again(arguments: Sequence[Any], collect: Callable[[Tensor], Tensor]) -> None:
        with circumstances.restored(), second_context, saved_tensors_hooks(collect, lambda tensor: tensor):
            run(arguments)

    early_stop = early_stop if _overrides.early_stop is None else _overrides.early_stop
    region = _Region(run_again, args, determinism_check == "default", early_stop)
    with saved_tensors_hooks(region.pack, region.unpack), first_context:
        return run(args)


def _decorator(**options: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return checkpoint(functools.partial(function, **kwargs), *args, **options)

        return call

    return decorate


def checkpoint_sequential(
    functions: Any, segments: int, input: Any, use_reentrant: bool | None = None, preserve_rng_state: bool = True
) -> Any:
    """Run `functions` in order, as `segments` equal parts, of which all but the last are checkpoints."""
    steps = list(functions)
    length = len(steps) // segments

    def run(part: Sequence[Callable[[Any], Any]], value: Any) -> Any:
        for step in part:
            value = step(value)
        return value

    last = length * (segments - 1)
    for start in range(0, last, length):
        part = steps[start : start + length]
        input = checkpoint(run, part, input, use_reentrant=use_reentrant, preserve_rng_state=preserve_rng_state)
    return run(steps[last:], input)
