"""What `compile` returns."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from flowcompat.nn import Module


class OptimizedModule(Module):
    """A compiled module. As in torch, the original is its child `_orig_mod`, and lends it its attributes."""

    def __init__(self, mod: Module) -> None:
        super().__init__()
        self._orig_mod = mod

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the original."""
        return self._orig_mod(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        original = self._original()
        if original is None or name.startswith("__"):
            raise AttributeError(f"'OptimizedModule' object has no attribute {name!r}")
        return original if name == "_orig_mod" else getattr(original, name)

    def __getattribute__(self, name: str) -> Any:
        if name == "training" and (original := self._original()) is not None:
            return original.training
        return super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        original = self._original()
        if original is not None and (name == "training" or not self._is_own(name)):
            setattr(original, name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._is_own(name):
            super().__delattr__(name)
        else:
            delattr(self._orig_mod, name)

    def __bool__(self) -> bool:
        return bool(self._orig_mod)

    def __len__(self) -> int:
        return len(self._orig_mod)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._orig_mod)

    def _original(self) -> Module | None:
        return vars(self).get("_modules", {}).get("_orig_mod")

    def _is_own(self, name: str) -> bool:
        return name == "_orig_mod" or name in vars(self) or hasattr(type(self), name)


def optimized(target: Callable[..., Any]) -> Callable[..., Any]:
    """A new callable that runs `target`."""
    if isinstance(target, Module):
        return OptimizedModule(target)

    @functools.wraps(target)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    compiled._torchdynamo_orig_callable = target  # type: ignore[attr-defined]
    return compiled
