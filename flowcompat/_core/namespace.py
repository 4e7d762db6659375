"""Fills a public module from the table of exported ops."""

from __future__ import annotations

from typing import Any

from flowcompat._compat.modules import module_getattr
from flowcompat._core.dispatch import EXPORTS


def publish(members: dict[str, Any]) -> Any:
    """Add the ops exported to the module whose globals are `members`, and return its `__getattr__`."""
    module = members["__name__"]
    members.update(EXPORTS[module.partition(".")[2]])
    return module_getattr(module)
