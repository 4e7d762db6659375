"""Finding the forward call behind a failing or NaN gradient."""

from __future__ import annotations

import contextlib
import warnings

from flowcompat._core.autograd.modes import set_anomaly_enabled
from flowcompat._core.state import state


class set_detect_anomaly:
    """Turn anomaly detection on or off at once; as a block, only for that long."""

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        self.before = state.detect_anomaly, state.anomaly_checks_nan
        set_anomaly_enabled(mode, check_nan)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        set_anomaly_enabled(*self.before)


class detect_anomaly(contextlib.ContextDecorator):
    """A block in which nodes remember their forward call, and backward raises on the first NaN."""

    def __init__(self, check_nan: bool = True) -> None:
        self.check_nan = check_nan
        warnings.warn("Anomaly Detection has been enabled. It slows every op, so keep it for debugging.", stacklevel=2)

    def __enter__(self) -> None:
        self.switch = set_detect_anomaly(True, self.check_nan)

    def __exit__(self, *exception: object) -> None:
        self.switch.__exit__()
