"""Each thread's autocast settings, and the casts that they cause at public calls."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

from flowcompat._core import dtypes
from flowcompat._core.dispatch import _flattened
from flowcompat._core.state import interception, state
from flowcompat._core.tensor import Tensor
from flowcompat.amp._policies import POLICIES, Policy

# Programs name devices that we lack, most often to switch autocast off for them.
DEVICE_TYPES = ("cpu", "cuda", "hpu", "ipu", "maia", "mps", "mtia", "xla", "xpu")


class _Settings(threading.local):
    def __init__(self) -> None:
        self.enabled: set[str] = set()
        self.dtypes = {name: dtypes.bfloat16 if name == "cpu" else dtypes.float16 for name in DEVICE_TYPES}
        self.depth = 0
        self.caching = True
        self.cache: dict[int, tuple[Tensor, Any, Tensor]] = {}  # by a weight's id: it, its state then, and its cast


_settings = _Settings()


def _known(device_type: str) -> str:
    if device_type not in DEVICE_TYPES:
        raise RuntimeError(f"unsupported autocast device_type '{device_type}': expected one of {DEVICE_TYPES}")
    return device_type


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """Whether this thread casts the arguments of ops on that kind of device."""
    return _known(device_type) in _settings.enabled


def set_autocast_enabled(device_type: Any, enabled: bool | None = None) -> None:
    """Switch autocast on or off; a lone flag is for CUDA."""
    if enabled is None:
        device_type, enabled = "cuda", device_type
    was_active = bool(_settings.enabled)
    (_settings.enabled.add if enabled else _settings.enabled.discard)(_known(device_type))
    state.autocast = _call if _settings.enabled else None
    if was_active != bool(_settings.enabled):
        (interception.release if was_active else interception.hold)()


def get_autocast_dtype(device_type: str) -> dtypes.dtype:
    """The low-precision dtype that this thread uses on that kind of device."""
    return _settings.dtypes[_known(device_type)]


def set_autocast_dtype(device_type: str, dtype: dtypes.dtype) -> None:
    """Choose the low-precision dtype."""
    _settings.dtypes[_known(device_type)] = dtype


def is_autocast_cache_enabled() -> bool:
    """Whether the casts of weights are kept until the outermost region ends."""
    return _settings.caching


def set_autocast_cache_enabled(enabled: bool) -> None:
    """Choose whether the casts of weights are kept."""
    _settings.caching = enabled


def clear_autocast_cache() -> None:
    """Drop the kept casts."""
    _settings.cache.clear()


def autocast_increment_nesting() -> int:
    """Note that a region begins, and return how many are open."""
    _settings.depth += 1
    return _settings.depth


def autocast_decrement_nesting() -> int:
    """Note that a region ends, and return how many are open."""
    _settings.depth -= 1
    return _settings.depth


is_autocast_cpu_enabled = functools.partial(is_autocast_enabled, "cpu")
set_autocast_cpu_enabled = functools.partial(set_autocast_enabled, "cpu")
get_autocast_cpu_dtype = functools.partial(get_autocast_dtype, "cpu")
set_autocast_cpu_dtype = functools.partial(set_autocast_dtype, "cpu")
get_autocast_gpu_dtype = functools.partial(get_autocast_dtype, "cuda")
set_autocast_gpu_dtype = functools.partial(set_autocast_dtype, "cuda")


def is_eligible(value: Any, device_type: str) -> bool:
    """Whether autocast for `device_type` may change this value's dtype. It never touches float64."""
    floating = isinstance(value, Tensor) and value.dtype.is_floating_point
    return floating and value.dtype is not dtypes.float64 and value.device.type == device_type


def _cast_weight(weight: Tensor, dtype: dtypes.dtype) -> Tensor:
    """Reuse the cast for as long as the weight stays the same."""
    storage = weight.untyped_storage()
    condition = (storage, storage.stamp(), weight.data_ptr(), weight.shape, weight.stride(), dtype)
    kept = _settings.cache.get(id(weight))
    if kept is None or kept[1] != condition or storage.stamp() is None:
        kept = _settings.cache[id(weight)] = (weight, condition, weight.to(dtype))
    return kept[2]


def _cast(value: Any, device_type: str, dtype: dtypes.dtype) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_cast(member, device_type, dtype) for member in value)
    if not is_eligible(value, device_type) or value.dtype is dtype:
        return value
    if _settings.caching and not state.grad and value.requires_grad and value.is_leaf:
        return _cast_weight(value, dtype)
    return value.to(dtype)


def _target(policy: Policy, name: str, device_type: str, tensors: list[Tensor]) -> dtypes.dtype:
    if policy is Policy.UNSAFE:
        raise RuntimeError(f"{name} is unsafe to autocast: its gradient overflows float16. Use {name}_with_logits.")
    lower = _settings.dtypes[device_type]
    if policy is Policy.WIDEST:
        found = {tensor.dtype for tensor in tensors}
        return found.pop() if len(found) == 1 else dtypes.float32
    return lower if policy is Policy.LOWER else dtypes.float32


def _call(form: Callable[..., Any], run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a public op with its arguments cast. The ops that it is made of are left alone."""
    name = form.__name__
    if name == "pad":  # each mode is an op of its own in torch
        name = f"pad:{args[2] if len(args) > 2 else kwargs.get('mode')}"
    policies = {device: POLICIES[device].get(name) for device in _settings.enabled if device in POLICIES}
    if Policy.INSIDE in policies.values():
        return run(*args, **kwargs)
    state.autocast = None
    try:
        explicit = kwargs.get("out") is not None or kwargs.get("dtype") is not None
        for device, policy in policies.items():
            if policy is None or explicit:
                continue
            tensors = [value for value in _flattened((*args, *kwargs.values())) if is_eligible(value, device)]
            if tensors:
                dtype = _target(policy, name, device, tensors)
                args = _cast(tuple(args), device, dtype)
                kwargs = {key: _cast(value, device, dtype) for key, value in kwargs.items()}
        return run(*args, **kwargs)
    finally:
        state.autocast = _call if _settings.enabled else None
