"""Seeding, and saving and restoring the state of the random streams."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from flowcompat._core.backend import CPU, backend_of
from flowcompat._core.generator import DEFAULTS
from flowcompat._core.namespace import publish

__getattr__ = publish(globals())


@contextlib.contextmanager
def fork_rng(
    devices: Iterable[Any] | None = None,
    enabled: bool = True,
    _caller: str = "fork_rng",
    _devices_kw: str = "devices",
    device_type: str | None = None,
) -> Iterator[None]:
    """A block after which the streams of the CPU and of `devices` (by default, all GPUs) are where they were before.

    `_caller` and `_devices_kw` only word a warning of torch's about forking many GPUs, which costs nothing here.
    """
    if not enabled or device_type == "meta":
        yield
        return
    everywhere, seed = devices is None and device_type in (None, "cuda"), DEFAULTS.seed
    places = list(DEFAULTS) if everywhere else [CPU.device, *[backend_of(each).device for each in devices or ()]]
    saved = {place: DEFAULTS[place].get_state() for place in places}
    try:
        yield
    finally:
        if everywhere:  # a GPU that the block was first to use goes back to its start
            DEFAULTS.seed_all(seed)
        for place, state in saved.items():
            DEFAULTS[place].set_state(state)
