"""Argument parsing that libraries borrow from torch's compiled core."""

from typing import Any

from flowcompat._compat.modules import module_getattr
from flowcompat._operators.conversion import parse_to


def _parse_to(*args: Any, **kwargs: Any) -> tuple[Any, Any, bool, Any]:
    """The device, dtype, `non_blocking` and memory format in a call of `to`."""
    device, dtype, _, memory_format = parse_to(*args, **kwargs)
    non_blocking = kwargs.get("non_blocking", any(arg is True for arg in args))
    return device, dtype, non_blocking, memory_format


__getattr__ = module_getattr(__name__)
