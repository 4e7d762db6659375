"""The few names from torch's compiled core that libraries reach for."""

from __future__ import annotations

import contextlib
import enum
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager

from flowcompat._compat import inert
from flowcompat._compat.modules import module_getattr
from flowcompat._core.device import device
from flowcompat._core.generator import Generator as Generator
from flowcompat._core.state import setting
from flowcompat._core.tensor import Tensor
from flowcompat._devices.cuda import device_count

TensorBase = _TensorBase = Tensor
_TensorMeta = type(Tensor)

_get_tracing_state = _log_api_usage_once = inert.nothing
_cuda_isInBadFork = inert.never
# TorchScript's tuning, with nothing to tune.
_jit_override_can_fuse_on_cpu = _jit_override_can_fuse_on_gpu = _jit_set_texpr_fuser_enabled = inert.nothing
_jit_set_nvfuser_enabled = _jit_set_profiling_executor = _jit_set_profiling_mode = inert.nothing


def _get_privateuse1_backend_name() -> str:
    return "privateuseone"


def _get_accelerator() -> device:
    return device("cuda" if device_count() else "cpu")


def DisableTorchFunction() -> AbstractContextManager[None]:
    """A block in which no `__torch_function__` is called."""
    return setting(handlers=False)


def DisableTorchFunctionSubclass() -> AbstractContextManager[None]:
    """A block in which the `__torch_function__` of modes is called, but not that of arguments."""
    return setting(subclass_handlers=False)


DispatchKey = enum.Enum(
    "DispatchKey",
    "CPU CUDA Meta Autograd AutogradCPU AutogradCUDA AutocastCPU AutocastCUDA AutocastXPU "
    "CompositeExplicitAutograd CompositeImplicitAutograd",
)


class DispatchKeySet:
    """Some dispatch keys, joined with `|`."""

    def __init__(self, *keys: DispatchKey) -> None:
        self.keys = frozenset(keys)

    def __or__(self, other: DispatchKeySet) -> DispatchKeySet:
        return DispatchKeySet(*self.keys, *other.keys)


class _Exclusions(threading.local):
    names: frozenset[str] = frozenset()


_excluded = _Exclusions()


def excluded_dispatch_keys() -> frozenset[str]:
    """The kernels, by key, that the operators of `library` skip in this thread."""
    return _excluded.names


@contextlib.contextmanager
def _ExcludeDispatchKeyGuard(keys: DispatchKeySet) -> Iterator[None]:
    before = _excluded.names
    _excluded.names = before | {key.name for key in keys.keys}
    try:
        yield
    finally:
        _excluded.names = before


def _AutoDispatchBelowAutograd() -> AbstractContextManager[None]:
    return setting(grad=False)


__getattr__ = module_getattr(__name__)
