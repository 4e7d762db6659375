"""Puts a module's backward hooks into the autograd graph of one call."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import flowcompat as flow
from flowcompat._core.tensor import Tensor

Grads = tuple[Tensor | None, ...]


@functools.cache
def _tap_function() -> Any:
    """An identity whose backward pass hands the gradients to a callback. Built on first use, to keep imports light."""

    class BackwardHookFunction(flow.autograd.Function):
        @staticmethod
        def forward(ctx: Any, callback: Callable[[Grads], Grads], *tensors: Tensor) -> tuple[Tensor, ...]:
            ctx.callback = callback
            ctx.set_materialize_grads(False)
            return tensors

        @staticmethod
        def backward(ctx: Any, *grads: Tensor | None) -> Grads:
            return None, *ctx.callback(grads)

    return BackwardHookFunction


def _tap(values: tuple[Any, ...], callback: Callable[[Grads], Grads]) -> tuple[Any, ...]:
    """Route the gradients of `values` through `callback`, which sees None for values that have none."""
    places = [place for place, value in enumerate(values) if isinstance(value, Tensor) and value.requires_grad]
    if not places or not flow.is_grad_enabled():
        return values
    blanks = (None,) * len(values)

    def spread(items: Sequence[Any], others: Sequence[Any]) -> tuple[Any, ...]:
        by_place = dict(zip(places, items))
        return tuple(by_place.get(place, other) for place, other in enumerate(others))

    def on_backward(grads: Grads) -> Grads:
        result = callback(spread(grads, blanks))
        return tuple(result[place] for place in places)

    tapped = spread(_tap_function().apply(on_backward, *(values[place] for place in places)), values)
    return tapped if type(values) is tuple else type(values)(*tapped)


def _zero_maker(value: Any) -> Callable[[], Tensor | None]:
    """Makes what a hook sees for an input that got no gradient, without keeping the input alive."""
    if not isinstance(value, Tensor):
        return lambda: None
    return functools.partial(flow.zeros, value.shape, dtype=value.dtype, device=value.device)


class BackwardTaps:
    """Runs pre-hooks when gradients reach a call's outputs, and hooks when they reach its inputs."""

    def __init__(self, module: object, pre_hooks: list[Callable[..., Any]], hooks: list[Callable[..., Any]]) -> None:
        self.module = module
        self.pre_hooks = pre_hooks
        self.hooks = hooks
        self.zero_makers: list[Callable[[], Tensor | None]] = []
        self.inputs_tapped = False
        self.grad_output: Grads | None = None

    def tap_inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The positional arguments to pass to `forward`."""
        tapped = _tap(args, self._at_inputs)
        self.zero_makers = list(map(_zero_maker, args))
        self.inputs_tapped = tapped is not args
        return tapped

    def tap_outputs(self, output: Any) -> Any:
        """The value to return from the call."""
        if isinstance(output, tuple):
            return _tap(output, self._at_outputs)
        if not isinstance(output, Tensor):
            message = f"Backward hooks need an output that is a Tensor or a tuple of Tensors, not {type(output)}"
            warnings.warn(message, stacklevel=2)
        return _tap((output,), self._at_outputs)[0]

    def _chain(self, hooks: list[Callable[..., Any]], grads: Grads, *extra: Grads) -> Grads:
        for hook in hooks:
            result = hook(self.module, grads, *extra)
            if result is None:
                continue
            if len(result) != len(grads):
                raise RuntimeError(
                    f"Backward hook returned an invalid number of gradients, got {len(result)}, "
                    f"but expected {len(grads)}"
                )
            grads = tuple(result)
        return grads

    def _at_outputs(self, grads: Grads) -> Grads:
        grads = self._chain(self.pre_hooks, grads)
        if self.inputs_tapped:
            self.grad_output = grads
        elif any(grad is not None for grad in self._chain(self.hooks, (None,) * len(self.zero_makers), grads)):
            raise RuntimeError("A backward hook returned a gradient, but no input of the module requires one.")
        return grads

    def _at_inputs(self, grads: Grads) -> Grads:
        # A second-order pass reaches the inputs without coming through the outputs.
        grad_output, self.grad_output = self.grad_output, None
        if grad_output is None:
            return grads
        grads = tuple(make_zeros() if grad is None else grad for grad, make_zeros in zip(grads, self.zero_makers))
        return self._chain(self.hooks, grads, grad_output)


def hook_last_node(output: Any, hook: Callable[..., Any]) -> None:
    """Register `hook` on the autograd node that made the first tensor in `output`."""
    while not isinstance(output, Tensor):
        is_mapping = isinstance(output, dict)
        output = next(value for value in output.values() if isinstance(value, Tensor)) if is_mapping else output[0]
    if output.grad_fn is not None:
        output.grad_fn.register_hook(hook)
