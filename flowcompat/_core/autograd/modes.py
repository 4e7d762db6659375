"""The switches that turn recording on and off, as blocks and as decorators."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, Self

from flowcompat._core.state import state


def is_grad_enabled() -> bool:
    """Whether ops on this thread are recorded for autograd."""
    return state.grad


def is_inference_mode_enabled() -> bool:
    """Whether this thread is inside `inference_mode`."""
    return state.inference


def is_anomaly_enabled() -> bool:
    """Whether anomaly detection is on for this thread."""
    return state.detect_anomaly


def is_anomaly_check_nan_enabled() -> bool:
    """Whether anomaly detection, when on, raises on a NaN gradient."""
    return state.anomaly_checks_nan


def set_anomaly_enabled(enabled: bool, check_nan: bool = True) -> None:
    """Turn anomaly detection on or off for this thread."""
    state.detect_anomaly, state.anomaly_checks_nan = bool(enabled), bool(check_nan)


class GradMode:
    """A block that sets the grad mode. As a decorator it also follows a generator, in and out."""

    mode = True

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and callable(args[0]):  # used as a decorator with no parentheses
            return cls()(args[0])
        return super().__new__(cls)

    def __enter__(self) -> None:
        self.prev = state.grad
        state.grad = self.mode

    def __exit__(self, *exception: object) -> None:
        state.grad = self.prev

    def clone(self) -> Self:
        twin = object.__new__(type(self))
        twin.mode = self.mode
        return twin

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with self.clone():
                return function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            generator = function(*args, **kwargs)
            resume, value = generator.send, None
            while True:
                try:
                    with self.clone():
                        item = resume(value)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, value = generator.send, (yield item)
                except BaseException as error:  # GeneratorExit too: the generator's clean-up runs in this mode
                    resume, value = generator.throw, error

        return functools.wraps(function)(generate if inspect.isgeneratorfunction(function) else call)


class no_grad(GradMode):
    """Record nothing for autograd."""

    mode = False


class enable_grad(GradMode):
    """Record for autograd, also inside `no_grad`."""


class set_grad_enabled(GradMode):
    """Set the grad mode at once; as a block or decorator, only for that long."""

    def __init__(self, mode: bool) -> None:
        self.mode, self.outer = bool(mode), state.grad
        state.grad = self.mode

    def __enter__(self) -> None:
        self.prev = vars(self).pop("outer", state.grad)
        state.grad = self.mode

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        state.grad = vars(self).pop("outer", state.grad)
        return super().__call__(function)


class inference_mode(GradMode):
    """`no_grad` under another name: tensors made inside it are ordinary ones, with no limits on their later use."""

    def __init__(self, mode: bool = True) -> None:
        self.mode = bool(mode)

    def __enter__(self) -> None:
        self.before = state.grad, state.inference
        state.grad, state.inference = not self.mode, self.mode

    def __exit__(self, *exception: object) -> None:
        state.grad, state.inference = self.before
