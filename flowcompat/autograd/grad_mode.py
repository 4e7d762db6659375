"""Blocks that choose whether, and how, autograd works."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from flowcompat._core.autograd.modes import enable_grad, inference_mode, no_grad, set_grad_enabled
from flowcompat._core.tensor import Tensor

__all__ = ["enable_grad", "inference_mode", "no_grad", "set_grad_enabled", "set_multithreading_enabled"]


class set_multithreading_enabled(contextlib.nullcontext[None], contextlib.ContextDecorator):
    """Allow or forbid extra threads in backward. It always runs on the caller's thread, which both choices permit."""

    def __init__(self, mode: bool) -> None:
        super().__init__()
        self.mode = mode


@contextlib.contextmanager
def _unsafe_preserve_version_counter(tensors: Tensor | tuple[Tensor, ...]) -> Iterator[None]:
    counters = [each._shared_counter() for each in ([tensors] if isinstance(tensors, Tensor) else tensors)]
    versions = [counter[0] for counter in counters]
    try:
        yield
    finally:
        for counter, version in zip(counters, versions):
            counter[0] = version
