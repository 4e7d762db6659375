"""Recording a profile, at once or on a schedule of steps."""

from __future__ import annotations

import contextlib
import enum
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

from flowcompat._core.tensor import Tensor
from flowcompat.overrides import TorchFunctionMode
from flowcompat.profiler._events import EventList, FunctionEvent

ProfilerActivity = enum.Enum("ProfilerActivity", "CPU CUDA XPU MTIA HPU PrivateUse1")
ProfilerAction = enum.Enum("ProfilerAction", "NONE WARMUP RECORD RECORD_AND_SAVE")


class _Recording(threading.local):
    def __init__(self) -> None:
        self.events: EventList | None = None
        self.open: list[FunctionEvent | None] = []


_recording = _Recording()


def _now() -> float:
    return time.perf_counter_ns() / 1e3


class record_function(contextlib.ContextDecorator):
    """Names a block or a function in the profile, if one is being recorded."""

    def __init__(self, name: str, args: str | None = None) -> None:
        self.name, self.args = name, args
        self.shapes: list[list[int]] = []

    def __enter__(self) -> Self:
        event = None
        if _recording.events is not None:
            event = FunctionEvent(self.name, self.shapes, threading.get_ident(), _now())
            _recording.events.append(event)
        _recording.open.append(event)
        return self

    def __exit__(self, *exception: object) -> None:
        if event := _recording.open.pop():
            event.cpu_time_total = _now() - event.start
            event.self_cpu_time_total += event.cpu_time_total
            if _recording.open and (outer := _recording.open[-1]):
                outer.self_cpu_time_total -= event.cpu_time_total


class _OpTimer(TorchFunctionMode):
    def __init__(self, record_shapes: bool) -> None:
        self._record_shapes = record_shapes

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        span = record_function(f"aten::{func.__name__.removeprefix('__').removesuffix('__')}")
        if self._record_shapes:
            span.shapes = [list(arg.shape) if isinstance(arg, Tensor) else [] for arg in args]
        with span:
            return func(*args, **(kwargs or {}))


class profile:
    """Records the ops and named ranges of this thread, for a block or between `start` and `stop`."""

    def __init__(
        self,
        enabled: bool = True,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[[profile], object] | None = None,
        record_shapes: bool = False,
        acc_events: bool = False,
        **measures: Any,
    ) -> None:
        lacking = [name for name, wanted in measures.items() if wanted]
        lacking += [activity.name for activity in activities or () if activity is not ProfilerActivity.CPU]
        if enabled and lacking:
            warnings.warn(
                f"flowcompat's profiler measures only time on the host, not: {', '.join(lacking)}", stacklevel=2
            )
        self.schedule = schedule or (lambda step: ProfilerAction.RECORD)
        self.enabled, self.on_trace_ready, self.acc_events = enabled, on_trace_ready, acc_events
        self.step_num = 0
        self._timer = _OpTimer(record_shapes)
        self._events = EventList()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> None:
        """Begin, at the schedule's current step."""
        if self.enabled:
            if _recording.events is not None:
                raise RuntimeError("Profiler is already enabled on this thread")
            self._timer.__enter__()
            self._begin_cycle_if_due()

    def stop(self) -> None:
        """End, and hand over what has been recorded."""
        if self.enabled:
            self._timer.__exit__()
            self._end_cycle()

    def step(self) -> None:
        """Move on to the schedule's next step."""
        is_last = self.schedule(self.step_num) is ProfilerAction.RECORD_AND_SAVE
        self.step_num += 1
        if is_last or not self._is_due():
            self._end_cycle()
        self._begin_cycle_if_due()

    def events(self) -> EventList:
        """The events of the latest cycle, or with `acc_events` of all."""
        return self._events

    def key_averages(self, group_by_input_shape: bool = False) -> EventList:
        """The events summed by name."""
        return self._events.key_averages(group_by_input_shape)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the events for a trace viewer."""
        self._events.export_chrome_trace(path)

    def _is_due(self) -> bool:
        return self.enabled and self.schedule(self.step_num) in (ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE)

    def _begin_cycle_if_due(self) -> None:
        if self._is_due() and _recording.events is None:
            self._events = _recording.events = self._events if self.acc_events else EventList()

    def _end_cycle(self) -> None:
        if _recording.events is self._events:
            _recording.events = None
            if self.on_trace_ready is not None:
                self.on_trace_ready(self)


def schedule(
    *, wait: int, warmup: int, active: int, repeat: int = 0, skip_first: int = 0, skip_first_wait: int = 0
) -> Callable[[int], ProfilerAction]:
    """Cycles of waiting, warming up and recording: `repeat` of them, or with 0 no end of them."""
    if min(wait, warmup, active - 1, repeat, skip_first) < 0:
        raise AssertionError("a schedule needs at least one active step, and no negative count")

    def action(step: int) -> ProfilerAction:
        cycle, place = divmod(step - skip_first + (wait if skip_first_wait else 0), wait + warmup + active)
        if step < skip_first or 0 < repeat <= cycle or place < wait:
            return ProfilerAction.NONE
        if place < wait + warmup:
            return ProfilerAction.WARMUP
        return ProfilerAction.RECORD_AND_SAVE if place == wait + warmup + active - 1 else ProfilerAction.RECORD

    return action


def supported_activities() -> set[ProfilerActivity]:
    """What can be measured."""
    return {ProfilerActivity.CPU}


def tensorboard_trace_handler(dir_name: str, worker_name: str | None = None) -> Callable[[profile], None]:
    """An `on_trace_ready` that writes each cycle's trace into a folder."""

    def write(finished: profile) -> None:
        Path(dir_name).mkdir(parents=True, exist_ok=True)
        finished.export_chrome_trace(Path(dir_name, f"{worker_name or os.getpid()}.{time.time_ns()}.pt.trace.json"))

    return write
