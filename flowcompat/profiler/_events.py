"""What a profile records, and its summaries. Times are in microseconds."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class FunctionEvent:
    """One call of an op, or one pass through a named range."""

    key: str
    input_shapes: list[list[int]]
    thread: int
    start: float
    cpu_time_total: float = 0.0
    self_cpu_time_total: float = 0.0  # less the events inside it
    count = 1

    @property
    def name(self) -> str:
        return self.key


@dataclass
class FunctionEventAvg:
    """The sum of the events that share a key."""

    key: str
    input_shapes: list[list[int]]
    count: int = 0
    cpu_time_total: float = 0.0
    self_cpu_time_total: float = 0.0

    @property
    def cpu_time(self) -> float:
        return self.cpu_time_total / self.count


class EventList(list[Any]):
    """Events, or their sums."""

    @property
    def self_cpu_time_total(self) -> float:
        return sum(event.self_cpu_time_total for event in self)

    def key_averages(self, group_by_input_shape: bool = False) -> "EventList":
        """The sums by name and, if asked, by the shapes of the inputs."""
        sums: dict[tuple[str, str], FunctionEventAvg] = {}
        for event in self:
            shapes = event.input_shapes if group_by_input_shape else []
            total = sums.setdefault((event.key, str(shapes)), FunctionEventAvg(event.key, shapes))
            total.count += event.count
            total.cpu_time_total += event.cpu_time_total
            total.self_cpu_time_total += event.self_cpu_time_total
        return EventList(sums.values())

    def table(self, sort_by: str | None = None, row_limit: int = 100) -> str:
        """The events as text, largest `sort_by` first. A negative `row_limit` is no limit."""
        if sort_by not in (None, "count", "cpu_time", "cpu_time_total", "self_cpu_time_total"):
            raise NotImplementedError(f"flowcompat's profiler measures only time on the host, so not {sort_by!r}")
        events = sorted(self, key=lambda event: -getattr(event, sort_by)) if sort_by else self
        events = events[:row_limit] if row_limit >= 0 else events
        width = max(len(name) for name in ["Name", *(event.key for event in events)])
        lines = [f"{'Name':{width}}  {'Self CPU':>12}  {'CPU total':>12}  {'# of Calls':>10}"]
        for event in events:
            times = f"{event.self_cpu_time_total / 1e3:10.3f}ms  {event.cpu_time_total / 1e3:10.3f}ms"
            lines.append(f"{event.key:{width}}  {times}  {event.count:10}  {event.input_shapes or ''}".rstrip())
        return "\n".join([*lines, f"Self CPU time total: {self.self_cpu_time_total / 1e3:.3f}ms", ""])

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the events as a file that Perfetto and chrome://tracing open."""
        common = {"ph": "X", "pid": os.getpid()}
        spans = [
            {**common, "name": event.key, "tid": event.thread, "ts": event.start, "dur": event.cpu_time_total}
            for event in self
        ]
        Path(path).write_text(json.dumps({"traceEvents": spans}))
