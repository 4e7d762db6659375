"""Changes to a few nodes of a large tree, made without visiting the rest."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import libcst as cst

from porttool.source.names import Names


class Edits(cst.CSTTransformer):
    """Collects changes by node. Each is given its node as the changes inside it and before it have left it."""

    def __init__(self, names: Names) -> None:
        super().__init__()
        self._names = names
        self._changes: dict[cst.CSTNode, list[Callable[[Any], Any]]] = defaultdict(list)
        self._above: set[cst.CSTNode] = set()

    def add(self, node: cst.CSTNode, change: Callable[[Any], Any]) -> None:
        """Replace `node` with `change(node)`."""
        self._changes[node].append(change)
        self._above.update(self._names.ancestors(node))

    def set(self, node: cst.CSTNode, **fields: Any) -> None:
        """Give `node` these fields."""
        self.add(node, lambda updated: updated.with_changes(**fields))

    def apply(self, tree: cst.Module) -> cst.Module:
        """The edited tree, or `tree` itself if nothing in it changes."""
        return tree.visit(self) if tree in self._above or tree in self._changes else tree

    def on_visit(self, node: cst.CSTNode) -> bool:
        return node in self._above

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        if original_node in self._above and original_node in self._names.quoted:
            old = original_node.raw_value.strip()
            new = cst.Module([]).code_for_node(self._names.quoted[original_node].visit(self))  # type: ignore[arg-type]
            updated_node = updated_node.with_changes(value=updated_node.value.replace(old, new, 1))
        for change in self._changes.get(original_node, ()):
            updated_node = change(updated_node)
        return updated_node
