"""Handles that take a registered hook away again."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import MutableMapping
from typing import Any, Self

__all__ = ["RemovableHandle"]

HookTable = MutableMapping[int, Any]


class RemovableHandle:
    """A fresh key into a table of hooks; `remove()`, or leaving a `with` block, deletes its entry."""

    next_id = 0

    def __init__(self, hooks_dict: HookTable, *, extra_dict: HookTable | list[HookTable] | None = None) -> None:
        if extra_dict is None:
            extra_dict = []
        self._bind(hooks_dict, RemovableHandle.next_id, extra_dict if isinstance(extra_dict, list) else [extra_dict])

    def _bind(self, table: HookTable, key: int, extra_tables: list[HookTable]) -> None:
        self.id = key
        self.hooks_dict_ref = weakref.ref(table)
        self.extra_dict_ref = tuple(map(weakref.ref, extra_tables))
        RemovableHandle.next_id = max(RemovableHandle.next_id, key + 1)

    def remove(self) -> None:
        """Unregister the hook. Doing so twice is harmless."""
        for reference in (self.hooks_dict_ref, *self.extra_dict_ref):
            if table := reference():
                table.pop(self.id, None)

    def __getstate__(self) -> tuple[Any, ...]:
        return self.hooks_dict_ref(), self.id, tuple(reference() for reference in self.extra_dict_ref)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        table, key, *rest = state
        extra_tables = [extra for extra in (rest[0] if rest else ()) if extra is not None]
        self._bind(OrderedDict() if table is None else table, key, extra_tables)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
