"""Timing ops and named ranges on the host."""

from flowcompat._compat import inert
from flowcompat._compat.modules import module_getattr
from flowcompat.profiler._events import EventList, FunctionEvent, FunctionEventAvg
from flowcompat.profiler._session import (
    ProfilerAction,
    ProfilerActivity,
    profile,
    record_function,
    schedule,
    supported_activities,
    tensorboard_trace_handler,
)

__all__ = [
    "EventList",
    "FunctionEvent",
    "FunctionEventAvg",
    "ProfilerAction",
    "ProfilerActivity",
    "profile",
    "record_function",
    "schedule",
    "supported_activities",
    "tensorboard_trace_handler",
]

kineto_available = inert.never

__getattr__ = module_getattr(__name__)
