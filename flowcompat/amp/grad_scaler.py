"""Loss scaling, which keeps small float16 gradients from rounding to zero."""

from __future__ import annotations

import collections
import enum
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

import flowcompat as flow
from flowcompat._core.tensor import Tensor

_LARGEST_SCALE = float(np.finfo(np.float32).max)
_SAVED_SETTINGS = ("growth_factor", "backoff_factor", "growth_interval")


class OptState(enum.Enum):
    """How far an optimizer has come since the last `update`."""

    READY = 0
    UNSCALED = 1
    STEPPED = 2


def _refresh_per_optimizer_state() -> dict[str, Any]:
    return {"stage": OptState.READY, "found_inf_per_device": {}}


def _overflowed(record: dict[str, Any]) -> bool:
    return any(flag.item() for flag in record["found_inf_per_device"].values())


class GradScaler:
    """Scales the loss up, skips the steps whose gradients overflow, and adapts the scale to how often they do."""

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if enabled and device == "cuda" and not flow.cuda.is_available():
            warnings.warn("torch.cuda.amp.GradScaler is enabled, but CUDA is not available.  Disabling.", stacklevel=2)
            enabled = False
        if enabled and not growth_factor > 1 > backoff_factor:
            raise AssertionError(
                f"The growth factor must be > 1.0 and the backoff factor < 1.0: got {growth_factor}, {backoff_factor}"
            )
        self._device, self._enabled = device, enabled
        self._growth_factor, self._backoff_factor, self._growth_interval = (
            growth_factor,
            backoff_factor,
            growth_interval,
        )
        # On the CPU, where it goes with tensors of any device. Deciding whether to step needs the host anyway.
        self._scale = flow.tensor(float(init_scale), dtype=flow.float32, device="cpu")
        self._growth_tracker = 0
        self._has_scaled = False
        self._per_optimizer_states: dict[int, dict[str, Any]] = collections.defaultdict(_refresh_per_optimizer_state)

    def scale(self, outputs: Any) -> Any:
        """Multiply a tensor, or each one in nested iterables, by the scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            self._has_scaled = True
            return outputs * self._scale
        if not isinstance(outputs, Iterable) or isinstance(outputs, str):
            raise ValueError("outputs must be a Tensor or an iterable of Tensors")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    def _check_scaled(self, action: str) -> None:
        if not self._has_scaled:
            raise AssertionError(f"Attempted {action} before any call of scaler.scale(loss or outputs).")

    def _unscale_grads_(self, optimizer: Any, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool) -> Any:
        grads = [param.grad for group in optimizer.param_groups for param in group["params"] if param.grad is not None]
        if not allow_fp16 and any(grad.dtype is flow.float16 for grad in grads):
            raise ValueError("Attempting to unscale FP16 gradients.")
        flags = {grad.device: found_inf for grad in grads}
        flags = {device: flag.to(device, copy=True) for device, flag in flags.items()}
        for grad in grads:
            flow._amp_foreach_non_finite_check_and_unscale_([grad], flags[grad.device], inv_scale)
        return flags

    def unscale_(self, optimizer: Any) -> None:
        """Divide the optimizer's gradients by the scale, so that they can be read or clipped before `step`."""
        if not self._enabled:
            return
        self._check_scaled("unscale_")
        record = self._per_optimizer_states[id(optimizer)]
        if record["stage"] is OptState.UNSCALED:
            raise RuntimeError("unscale_() has already been called on this optimizer since the last update().")
        if record["stage"] is OptState.STEPPED:
            raise RuntimeError("unscale_() is being called after step().")
        flags = self._unscale_grads_(optimizer, self._scale.reciprocal(), flow.zeros_like(self._scale), False)
        record.update(stage=OptState.UNSCALED, found_inf_per_device=flags)

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Unscale the gradients if need be, and step the optimizer unless one of them is infinite or NaN."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs:
            raise RuntimeError("Closure use is not currently supported if GradScaler is enabled.")
        record = self._per_optimizer_states[id(optimizer)]
        if record["stage"] is OptState.STEPPED:
            raise RuntimeError("step() has already been called since the last update().")
        if record["stage"] is OptState.READY:
            self.unscale_(optimizer)
        if not record["found_inf_per_device"]:
            raise AssertionError(
                "No inf checks were recorded for this optimizer: none of its parameters has a gradient."
            )
        record["stage"] = OptState.STEPPED
        return None if _overflowed(record) else optimizer.step(*args, **kwargs)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """End the iteration: set the scale, or shrink it after an overflow and grow it after a long run without."""
        if not self._enabled:
            return
        self._check_scaled("update")
        records, scale = self._per_optimizer_states.values(), self.get_scale()
        if new_scale is not None:
            scale = float(new_scale)
        elif not any(record["found_inf_per_device"] for record in records):
            raise AssertionError("No inf checks were recorded prior to update.")
        elif any(map(_overflowed, records)):
            scale, self._growth_tracker = scale * self._backoff_factor, 0
        else:
            self._growth_tracker += 1
            if self._growth_tracker == self._growth_interval:
                grown, self._growth_tracker = scale * self._growth_factor, 0
                scale = grown if grown <= _LARGEST_SCALE else scale
        self._scale = self._scale.new_tensor(scale)
        self._per_optimizer_states.clear()

    def get_scale(self) -> float:
        """The present scale, or 1 if scaling is off."""
        return self._scale.item() if self._enabled else 1.0

    def _found_inf_per_device(self, optimizer: Any) -> dict[Any, Tensor]:
        return self._per_optimizer_states[id(optimizer)]["found_inf_per_device"]

    def get_growth_factor(self) -> float:
        """What the scale is multiplied by after `growth_interval` good steps in a row."""
        return self._growth_factor

    def set_growth_factor(self, new_factor: float) -> None:
        """See `get_growth_factor`."""
        self._growth_factor = new_factor

    def get_backoff_factor(self) -> float:
        """What the scale is multiplied by after an overflow."""
        return self._backoff_factor

    def set_backoff_factor(self, new_factor: float) -> None:
        """See `get_backoff_factor`."""
        self._backoff_factor = new_factor

    def get_growth_interval(self) -> int:
        """How many good steps in a row it takes for the scale to grow."""
        return self._growth_interval

    def set_growth_interval(self, new_interval: int) -> None:
        """See `get_growth_interval`."""
        self._growth_interval = new_interval

    def is_enabled(self) -> bool:
        """Whether anything is scaled."""
        return self._enabled

    def state_dict(self) -> dict[str, Any]:
        """The scale and how it adapts; empty if scaling is off."""
        if not self._enabled:
            return {}
        settings = {name: getattr(self, f"_{name}") for name in _SAVED_SETTINGS}
        return {"scale": self.get_scale(), **settings, "_growth_tracker": self._growth_tracker}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from a `state_dict`, unless scaling is off."""
        if not self._enabled:
            return
        if not state_dict:
            raise RuntimeError("The source state dict is empty: it may have been saved from a disabled GradScaler.")
        self._scale, self._growth_tracker = self._scale.new_tensor(state_dict["scale"]), state_dict["_growth_tracker"]
        for name in _SAVED_SETTINGS:
            setattr(self, f"_{name}", state_dict[name])
