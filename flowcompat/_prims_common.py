"""A check that libraries borrow from torch's reference operators."""

import warnings

import flowcompat as flow
from flowcompat._compat.modules import module_getattr


def alert_not_deterministic(caller: str) -> None:
    """Raise or warn, as `use_deterministic_algorithms` asked, that `caller` may not repeat exactly."""
    if flow.are_deterministic_algorithms_enabled():
        message = f"{caller} does not have a deterministic implementation, but deterministic algorithms were asked for"
        if not flow.is_deterministic_algorithms_warn_only_enabled():
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=2)


def is_contiguous_or_false(a: flow.Tensor) -> bool:
    """`is_contiguous`, which is always known, since our sizes are never symbolic."""
    return a.is_contiguous()


__getattr__ = module_getattr(__name__)
