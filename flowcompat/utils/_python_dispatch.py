"""Tensor subclasses and modes below autograd, which flowcompat does not have."""

from flowcompat._compat import inert
from flowcompat._compat.modules import module_getattr

is_in_torch_dispatch_mode = inert.never
_get_current_dispatch_mode = inert.nothing


def is_traceable_wrapper_subclass(t: object) -> bool:
    """Whether `t` can take itself apart into plain tensors and put itself together again."""
    return hasattr(t, "__tensor_flatten__") and hasattr(t, "__tensor_unflatten__")


__getattr__ = module_getattr(__name__)
