"""Import statements, moved from one package to the other."""

import functools
from collections.abc import Mapping
from typing import Any

import libcst as cst

from porttool.rewrite.edits import Edits
from porttool.source.names import Imported, Names


def port_imports(
    imports: list[Imported], new: str, final: Mapping[Imported, str], new_is_taken: bool, names: Names, edits: Edits
) -> None:
    """Point `imports` at the package `new`. Those in `final` bind the package itself, under the name given there."""
    bound: set[tuple[cst.CSTNode, str]] = set()
    for statement in {each.statement for each in imports if isinstance(each.statement, cst.ImportFrom)}:
        edits.set(statement, module=_rerooted(statement.module, new))
    for imported in imports:
        alias, name = imported.alias, final.get(imported)
        if alias is None or isinstance(imported.statement, cst.ImportFrom):
            continue
        edits.set(alias, name=_rerooted(alias.name, new))
        line = names.parents[imported.statement]
        block = names.parents[line] if isinstance(line, cst.SimpleStatementLine) else line
        if name is None:
            continue
        if name == new or "." not in imported.path:
            edits.set(alias, asname=None if name == new else _as(name, alias.asname))
        elif new_is_taken or (block, name) not in bound:
            # `import a.b` binds a, but `import a.b as c` binds a.b, so the root needs an import of its own.
            edits.set(alias, asname=_as(name) if new_is_taken else None)
            root = cst.ImportAlias(cst.Name(new), _as(name))
            if isinstance(line, cst.SimpleStatementLine) and len(line.body) == len(imported.statement.names) == 1:
                edits.add(line, functools.partial(_with_line, root))
            else:
                edits.add(imported.statement, functools.partial(_with_alias, root))
        bound.add((block, name))


def _rerooted(dotted: Any, root: str) -> Any:
    if isinstance(dotted, cst.Attribute):
        return dotted.with_changes(value=_rerooted(dotted.value, root))
    return dotted.with_changes(value=root)


def _as(name: str, old: cst.AsName | None = None) -> cst.AsName:
    return old.with_changes(name=cst.Name(name)) if old else cst.AsName(cst.Name(name))


def _with_line(root: cst.ImportAlias, line: cst.SimpleStatementLine) -> cst.FlattenSentinel[cst.SimpleStatementLine]:
    return cst.FlattenSentinel([line, cst.SimpleStatementLine([cst.Import([root])])])


def _with_alias(root: cst.ImportAlias, statement: cst.Import) -> cst.Import:
    return statement.with_changes(names=[*statement.names, root])
