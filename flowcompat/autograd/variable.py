"""`Variable`, the name under which programs reach the engine and make leaves."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from flowcompat._core.autograd.engine import running
from flowcompat._core.tensor import Tensor


class _Engine:
    def queue_callback(self, callback: Callable[[], Any]) -> None:
        """Call `callback` once the backward pass in progress has ended."""
        if running.current is None:
            raise RuntimeError("Final callbacks can only be installed during backward pass.")
        running.current.callbacks.append(callback)

    def is_checkpoint_valid(self) -> bool:
        """Whether the pass in progress visits the whole graph, which a nested `backward` relies on."""
        return running.current is None or running.current.targets is None


class VariableMeta(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor)


class Variable(metaclass=VariableMeta):
    """Makes a leaf on the elements of `data`. Every tensor counts as an instance."""

    _execution_engine = _Engine()

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = False, volatile: bool = False) -> Any:
        if volatile:
            warnings.warn("volatile was removed and now has no effect. Use torch.no_grad() instead.", stacklevel=2)
        if not isinstance(data, Tensor | None):
            raise TypeError(f"Variable data has to be a tensor, but got {type(data).__name__}")
        return (Tensor() if data is None else data.detach()).requires_grad_(requires_grad)
