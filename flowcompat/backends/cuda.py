"""Switches for CUDA's matrix products and attention kernels."""

import functools
import importlib.util
from contextlib import AbstractContextManager
from types import SimpleNamespace

from flowcompat._compat import inert
from flowcompat._compat.settings import overridden

matmul = SimpleNamespace(
    allow_tf32=False,
    allow_fp16_accumulation=False,
    allow_fp16_reduced_precision_reduction=True,
    allow_bf16_reduced_precision_reduction=True,
    fp32_precision="none",
)
_flash = _math = _mem_efficient = _cudnn = True
_math_reduction = False

is_flash_attention_available = can_use_flash_attention = inert.never
can_use_efficient_attention = can_use_cudnn_attention = inert.never


def is_built() -> bool:
    """Whether CuPy is installed, with or without a GPU to run on."""
    return importlib.util.find_spec("cupy") is not None


def sdp_kernel(
    enable_flash: bool = True, enable_math: bool = True, enable_mem_efficient: bool = True, enable_cudnn: bool = True
) -> AbstractContextManager[None]:
    """Set the four attention switches for a block."""
    return overridden(
        __name__, _flash=enable_flash, _math=enable_math, _mem_efficient=enable_mem_efficient, _cudnn=enable_cudnn
    )


def _set(switch: str, enabled: bool) -> None:
    globals()[switch] = enabled


def _get(switch: str) -> bool:
    return globals()[switch]


enable_flash_sdp = functools.partial(_set, "_flash")
enable_math_sdp = functools.partial(_set, "_math")
enable_mem_efficient_sdp = functools.partial(_set, "_mem_efficient")
enable_cudnn_sdp = functools.partial(_set, "_cudnn")
allow_fp16_bf16_reduction_math_sdp = functools.partial(_set, "_math_reduction")
flash_sdp_enabled = functools.partial(_get, "_flash")
math_sdp_enabled = functools.partial(_get, "_math")
mem_efficient_sdp_enabled = functools.partial(_get, "_mem_efficient")
cudnn_sdp_enabled = functools.partial(_get, "_cudnn")
fp16_bf16_reduction_math_sdp_allowed = functools.partial(_get, "_math_reduction")
