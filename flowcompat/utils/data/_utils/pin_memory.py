"""Move a batch to page-locked memory."""

from typing import Any

from flowcompat.utils.data._utils.collate import map_leaves


def pin_memory(data: Any) -> Any:
    """Call `pin_memory()` on a batch that has it, or else on each of its members that does."""
    if hasattr(data, "pin_memory"):
        return data.pin_memory()
    return map_leaves(lambda leaf: leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf, data)
