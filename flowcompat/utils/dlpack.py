"""Exchanging tensors with other libraries, with no copy."""

from __future__ import annotations

from typing import Any

from flowcompat._core.tensor import Tensor
from flowcompat._operators.exchange import from_dlpack

__all__ = ["from_dlpack", "to_dlpack"]


def to_dlpack(tensor: Tensor) -> Any:
    """A DLPack capsule on the tensor's memory, which can be consumed once."""
    return tensor.detach().__dlpack__()
