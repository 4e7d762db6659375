"""The Tensor class, where some libraries import it from."""

from flowcompat._core.tensor import Tensor

__all__ = ["Tensor"]
