"""Regions in which ops choose their own precision, and custom functions that take part."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self

import flowcompat as flow
from flowcompat._core import dtypes
from flowcompat.amp import _settings

Function = Callable[..., Any]


def is_autocast_available(device_type: str) -> bool:
    """Whether `autocast` takes this kind of device."""
    return device_type in _settings.DEVICE_TYPES


class autocast:
    """A block or decorator in which matrix products and convolutions run in `dtype`, and delicate ops in float32."""

    def __init__(
        self,
        device_type: str,
        dtype: dtypes.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        if not isinstance(device_type, str):
            raise ValueError(f"Expected `device_type` of type `str`, got: `{type(device_type)}`")
        self.device = device_type.partition(":")[0]
        default_dtype = _settings.get_autocast_dtype(self.device)
        self.fast_dtype = default_dtype if dtype is None else dtype
        self._cache_enabled = _settings.is_autocast_cache_enabled() if cache_enabled is None else cache_enabled
        obstacle = self._obstacle() if enabled else None
        if obstacle:
            warnings.warn(f"{obstacle} Disabling autocast.", stacklevel=2)
        self._enabled = enabled and not obstacle
        self._outer: list[tuple[bool, dtypes.dtype, bool]] = []

    def _obstacle(self) -> str | None:
        if self.device == "cuda":
            return None if flow.cuda.is_available() else "CUDA is not available."
        if self.fast_dtype not in (dtypes.bfloat16, dtypes.float16):
            return f"In {self.device.upper()} autocast, but the target dtype is not supported: {self.fast_dtype}."
        return None

    def _exchange(self, enabled: bool, dtype: dtypes.dtype, caching: bool) -> tuple[bool, dtypes.dtype, bool]:
        device = self.device
        before = (
            _settings.is_autocast_enabled(device),
            _settings.get_autocast_dtype(device),
            _settings.is_autocast_cache_enabled(),
        )
        _settings.set_autocast_enabled(device, enabled)
        _settings.set_autocast_dtype(device, dtype)
        _settings.set_autocast_cache_enabled(caching)
        return before

    def __enter__(self) -> Self:
        self._outer.append(self._exchange(self._enabled, self.fast_dtype, self._cache_enabled))
        _settings.autocast_increment_nesting()
        return self

    def __exit__(self, *exception: object) -> None:
        self._exchange(*self._outer.pop())
        if not _settings.autocast_decrement_nesting():
            _settings.clear_autocast_cache()

    def __call__(self, func: Function) -> Function:
        if not callable(func):
            raise TypeError(f"autocast can only decorate a callable, but got {type(func).__name__}")

        @functools.wraps(func)
        def decorated(*args: Any, **kwargs: Any) -> Any:
            # A region for each call, since several threads may be in the function at once.
            with autocast(self.device, self.fast_dtype, self._enabled, self._cache_enabled):
                return func(*args, **kwargs)

        return decorated


def _cast(value: Any, device_type: str, dtype: dtypes.dtype) -> Any:
    """Cast the floating-point tensors on that kind of device, however deep they lie in `value`."""
    if isinstance(value, Mapping):
        return {key: _cast(member, device_type, dtype) for key, member in value.items()}
    if isinstance(value, list | tuple):
        members = [_cast(member, device_type, dtype) for member in value]
        return getattr(value, "_make", type(value))(members)
    return value.to(dtype) if _settings.is_eligible(value, device_type) else value


def custom_fwd(fwd: Function | None = None, *, device_type: str, cast_inputs: dtypes.dtype | None = None) -> Function:
    """Decorate a custom function's forward. With `cast_inputs` it gets that dtype, and runs without autocast."""
    if fwd is None:
        return functools.partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)

    @functools.wraps(fwd)
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        enabled = _settings.is_autocast_enabled(device_type)
        ctx._dtype = _settings.get_autocast_dtype(device_type)
        ctx._fwd_used_autocast = enabled and cast_inputs is None
        if not enabled or cast_inputs is None:
            return fwd(ctx, *args, **kwargs)
        with autocast(device_type, enabled=False):
            return fwd(ctx, *_cast(args, device_type, cast_inputs), **_cast(kwargs, device_type, cast_inputs))

    return forward


def custom_bwd(bwd: Function | None = None, *, device_type: str) -> Function:
    """Decorate a custom function's backward, so that it runs under the autocast settings that its forward had."""
    if bwd is None:
        return functools.partial(custom_bwd, device_type=device_type)

    @functools.wraps(bwd)
    def backward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        with autocast(device_type, ctx._dtype, ctx._fwd_used_autocast):
            return bwd(ctx, *args, **kwargs)

    return backward
