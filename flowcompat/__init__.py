"""PyTorch's API on numpy, CuPy and generated kernels."""

from __future__ import annotations

import importlib
from math import e, inf, nan, pi
from typing import Any

from flowcompat import _devices, _operators
from flowcompat._compat.modules import module_getattr as _module_getattr
from flowcompat._core import device as _device
from flowcompat._core import dtypes as _dtypes
from flowcompat._core import namespace as _namespace
from flowcompat._core.autograd.modes import (
    enable_grad,
    inference_mode,
    is_anomaly_check_nan_enabled,
    is_anomaly_enabled,
    is_grad_enabled,
    is_inference_mode_enabled,
    no_grad,
    set_anomaly_enabled,
    set_grad_enabled,
)
from flowcompat._core.device import device, layout, memory_format, qscheme
from flowcompat._core.dtypes import can_cast, dtype, finfo, get_default_dtype, iinfo, promote_types, set_default_dtype
from flowcompat._core.geometry import Size
from flowcompat._core.storage import UntypedStorage
from flowcompat._core.tensor import Tensor
from flowcompat.version import __version__

newaxis = None
torch = importlib.import_module(__name__)  # programs write `torch.torch.Tensor` by mistake, and it works there

# Names that cost an import, by the module that has them.
_LAZY = {
    "serialization": "load save",
    "compiler": "compile",
    "amp": """autocast GradScaler is_autocast_enabled set_autocast_enabled get_autocast_dtype set_autocast_dtype
        is_autocast_cpu_enabled get_autocast_cpu_dtype get_autocast_gpu_dtype is_autocast_cache_enabled
        set_autocast_cache_enabled clear_autocast_cache autocast_increment_nesting autocast_decrement_nesting
        set_autocast_cpu_enabled set_autocast_cpu_dtype set_autocast_gpu_dtype""",
    "func": "vmap",
    "nn._recurrence": "lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell",
    "nn.utils.weight_norm": "_weight_norm norm_except_dim",
    "cuda": "Stream Event OutOfMemoryError",
    "futures": "Future",
}
_HOME = {name: module for module, names in _LAZY.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name == "mock_torch":
        value = importlib.import_module("mock_torch")
    elif name in _HOME:
        value = getattr(importlib.import_module(f"flowcompat.{_HOME[name]}"), name)
    else:
        value = _module_getattr(__name__)(name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOME})


# From here on `bool`, `float`, `max`, `sum` and more mean ours in this module, so the code above uses none of them.
_namespace.publish(globals())
globals().update(_dtypes.BY_NAME, **_device.CONSTANTS)
