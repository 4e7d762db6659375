"""What changes the meaning of a call: per-thread modes, and the process-wide kernel policy."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any


class ThreadState(threading.local):
    """Class attributes are each thread's starting values."""

    grad = True
    inference = False
    detect_anomaly = False
    anomaly_checks_nan = True
    default_device: Any = None
    saved_tensor_hooks: tuple[Callable[..., Any], Callable[..., Any]] | None = None
    saved_tensor_hooks_refusal: str | None = None  # the error for setting those, where that is ruled out
    # Setting either of these two also takes an `interception.hold()` for as long as it is set.
    function_modes: tuple[Any, ...] = ()
    autocast: Callable[..., Any] | None = None
    # Off inside an op, so that `__torch_function__` sees only the public call.
    handlers = True
    subclass_handlers = True


state = ThreadState()


class setting:
    """Changes this thread's state for a block. A class, since a generator would cost three times as much."""

    __slots__ = ("before", "values")

    def __init__(self, **values: Any) -> None:
        self.values = values

    def __enter__(self) -> None:
        own = state.__dict__
        self.before = own.copy()
        own.update(self.values)

    def __exit__(self, *exception: object) -> None:
        own = state.__dict__
        for name in self.values:
            own[name] = self.before[name] if name in self.before else getattr(ThreadState, name)


class Interception:
    """Whether anything in the process (a mode, autocast, a live tensor subclass) may want to see public calls.

    While `holds` is empty, a call skips all those checks for the price of one truth test.
    """

    __slots__ = ("_tokens", "holds")

    def __init__(self) -> None:
        self.holds: set[object] = set()
        self._tokens: list[object] = []

    def hold(self) -> None:
        token = object()
        self.holds.add(token)
        self._tokens.append(token)

    def release(self) -> None:
        self.holds.remove(self._tokens.pop())

    def hold_while_alive(self, tensor: Any) -> None:
        # A built-in as the callback: Python code there would swallow a Ctrl-C that came at that moment.
        self.holds.add(weakref.ref(tensor, self.holds.discard))

    def release_early(self, tensor: Any) -> None:
        """For a tensor whose class was changed to a plain one."""
        self.holds.difference_update(weakref.getweakrefs(tensor))


interception = Interception()


class KernelPolicy:
    """From how many elements on generated code is used instead of the reference kernels."""

    __slots__ = ("elementwise", "fused", "layers", "name")

    def __init__(self) -> None:
        self.choose(os.environ.get("FLOWCOMPAT_KERNELS") or "auto")

    def choose(self, name: str) -> None:
        thresholds = {"auto": (1 << 15, 1 << 8, 8), "always": (1, 1, 1), "reference": (sys.maxsize,) * 3}
        if name not in thresholds:
            raise ValueError(f"FLOWCOMPAT_KERNELS must be one of {', '.join(thresholds)}, but is {name!r}")
        self.name = name
        # One numpy call is hard to beat on small input. A fused kernel replaces many, so it nearly always pays.
        self.elementwise, self.layers, self.fused = thresholds[name]


policy = KernelPolicy()
