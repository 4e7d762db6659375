"""Top-level switches and questions that compute nothing."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from flowcompat._core import elementwise
from flowcompat._core.backend import CPU, backend_of
from flowcompat._core.device import device
from flowcompat._core.dispatch import export
from flowcompat._core.state import state
from flowcompat._core.storage import UntypedStorage
from flowcompat._core.tensor import Tensor, from_host

# Our CPU kernels are always deterministic and always in full precision, which every value of these allows.
_requests: dict[str, Any] = {"deterministic": False, "warn_only": False, "matmul_precision": "highest"}


def top_level(function: Callable[..., Any]) -> Callable[..., Any]:
    export(function, [function.__name__], ["torch"])
    return function


for _question in (Tensor.numel, Tensor.is_floating_point, Tensor.is_complex, Tensor.is_signed, Tensor.get_device):
    top_level(_question)


@top_level
def is_tensor(obj: Any, /) -> bool:
    """Whether `obj` is a tensor."""
    return isinstance(obj, Tensor)


@top_level
def is_storage(obj: Any, /) -> bool:
    """Whether `obj` is a storage, typed or not."""
    return isinstance(getattr(obj, "_untyped_storage", obj), UntypedStorage)


@top_level
def result_type(tensor: Any, other: Any) -> Any:
    """The dtype of arithmetic on these two tensors or numbers."""
    return elementwise.result_type(tensor, other)


@top_level
def get_default_device() -> device:
    """Where new tensors go unless told otherwise."""
    return CPU.device if state.default_device is None else backend_of().device


@top_level
def set_default_device(device: Any) -> None:
    """Choose, for this thread, where new tensors go unless told otherwise."""
    state.default_device = None if device is None else backend_of(device).device


@top_level
def get_device_module(place: Any = None) -> Any:
    """The module, such as `cuda`, for a device; by default, for the GPU if there is one."""
    if place is None:
        place = "cuda" if importlib.import_module("flowcompat.cuda").is_available() else "cpu"
    name = device(place).type
    try:
        return importlib.import_module(f"flowcompat.{name}")
    except ModuleNotFoundError:
        raise RuntimeError(
            f"Device '{name}' does not have a corresponding module registered as 'torch.{name}'."
        ) from None


@top_level
def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Ask for results that repeat exactly."""
    _requests.update(deterministic=bool(mode), warn_only=bool(warn_only))


@top_level
def are_deterministic_algorithms_enabled() -> bool:
    """What `use_deterministic_algorithms` last asked for."""
    return _requests["deterministic"]


@top_level
def is_deterministic_algorithms_warn_only_enabled() -> bool:
    """The `warn_only` that `use_deterministic_algorithms` was last given."""
    return _requests["warn_only"]


@top_level
def set_deterministic_debug_mode(debug_mode: int | str) -> None:
    """`use_deterministic_algorithms`, as 0 or "default", 1 or "warn", and 2 or "error"."""
    level = {"default": 0, "warn": 1, "error": 2}.get(str(debug_mode), debug_mode)
    if level not in (0, 1, 2):
        raise RuntimeError(f"debug_mode must be 'default', 'warn' or 'error', but got {debug_mode}")
    use_deterministic_algorithms(level != 0, warn_only=level == 1)


@top_level
def get_deterministic_debug_mode() -> int:
    """The level that `set_deterministic_debug_mode` takes."""
    return 0 if not _requests["deterministic"] else 1 if _requests["warn_only"] else 2


@top_level
def set_float32_matmul_precision(precision: str) -> None:
    """Allow float32 products to be computed in less precision."""
    if precision not in ("highest", "high", "medium"):
        raise RuntimeError(f"precision must be 'highest', 'high' or 'medium', but got {precision!r}")
    _requests["matmul_precision"] = precision


@top_level
def get_float32_matmul_precision() -> str:
    """What `set_float32_matmul_precision` last allowed."""
    return _requests["matmul_precision"]


@top_level
def _assert(condition: Any, message: str) -> None:
    if not condition:
        raise AssertionError(message)


@top_level
def _check(cond: Any, message: Callable[[], str] | None = None) -> None:
    _check_with(RuntimeError, cond, message)


@top_level
def _check_with(error_type: type[Exception], cond: Any, message: Callable[[], str] | None = None) -> None:
    if not cond:
        raise error_type("Expected cond to be True, but got False." if message is None else message())


@top_level
def _check_is_size(size: int, message: Callable[[], str] | None = None, *, max: int | None = None) -> None:
    _check(size >= 0 and (max is None or size <= max), message)


@top_level
def _check_tensor_all(cond: Tensor, message: Callable[[], str] | None = None) -> None:
    _check(cond.all(), message)


@top_level
def _check_tensor_all_with(error_type: type[Exception], cond: Tensor, message: Callable[[], str] | None = None) -> None:
    _check_with(error_type, cond.all(), message)


@top_level
def _assert_async(input: Tensor, assert_msg: str = "Expected Tensor with single nonzero value, but got zero") -> None:
    _check(input.is_meta or input, lambda: assert_msg)


@top_level
def _shape_as_tensor(input: Tensor) -> Tensor:
    return from_host(np.array(input.shape, np.int64))


# Sizes are never symbolic here, so these are Python's own.
for _name, _builtin in {"sym_int": int, "sym_float": float, "sym_max": max, "sym_min": min}.items():
    export(_builtin, [_name], ["torch"])
