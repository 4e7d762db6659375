"""Data loading, checkpointing and other helpers, each in a submodule that loads on first use."""

import weakref
from typing import Any

from flowcompat._compat.modules import module_getattr
from flowcompat._core.tensor import Tensor


def set_module(obj: Any, mod: str) -> None:
    """Set the module that `obj` reports as its home."""
    if not isinstance(mod, str):
        raise TypeError("The mod argument should be a string")
    obj.__module__ = mod


def swap_tensors(t1: Tensor, t2: Tensor) -> None:
    """Exchange everything about two tensors except their identities."""
    for name, tensor in (("t1", t1), ("t2", t2)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"swap_tensors takes two tensors, but {name} is a {type(tensor).__name__}")
        # A live graph refers to its leaves in this way, and would send gradients to the wrong one.
        if weakref.getweakrefs(tensor):
            raise RuntimeError(f"Cannot swap {name} because it has weakref associated with it")
    t1._settle(), t2._settle()
    t1.__class__, t2.__class__ = t2.__class__, t1.__class__
    for field in Tensor.__slots__:
        if field != "__weakref__":
            first, second = getattr(t1, field), getattr(t2, field)
            object.__setattr__(t1, field, second)
            object.__setattr__(t2, field, first)


__getattr__ = module_getattr(__name__)
