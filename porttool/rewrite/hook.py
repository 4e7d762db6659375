"""The call that puts a ported file's libraries on flowcompat too."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import libcst as cst

from porttool.rewrite.edits import Edits
from porttool.rewrite.project import Surroundings
from porttool.source.lookups import IMPORTERS, module_strings
from porttool.source.names import Names, last_name

_ENABLE = {"mock_torch.enable", "flowcompat.mock_torch.enable"}
_REMOVED = cst.Name("removed")  # marks a line until its module hands the comments above it to the next


def add_hook(names: Names, surroundings: Surroundings, edits: Edits) -> str | None:
    """Turn the hook on before the first import that needs it, and say whose sake that is for."""
    needs = list(_needs(names, surroundings))
    if not needs or _hook_calls(names):
        return None
    order = {node: index for index, node in enumerate(names.parents)}
    first, _ = min(needs, key=lambda need: order[need[0]])
    *_, statement, module = first, *names.ancestors(first)
    assert isinstance(module, cst.Module)
    index = module.body.index(statement)
    import_lines = {names.parents[imported.statement] for imported in names.imports}
    earlier = [place + 1 for place, line in enumerate(module.body[:index]) if line in import_lines]
    among_imports = isinstance(statement, cst.SimpleStatementLine) or not earlier
    anchor = index if among_imports else earlier[-1]
    edits.add(module.body[anchor], lambda updated: _preceded_by_hook(updated, takes_blank_lines=among_imports))
    return ", ".join(dict.fromkeys(reason for _, reason in needs))


def remove_hook(names: Names, edits: Edits) -> bool:
    """Take out the plain top-level hook calls, and say whether any other use of the hook is left."""
    calls = [call for call in _hook_calls(names) if not call.args and _is_whole_line(names.parents[call], names)]
    doomed = {names.parents[names.parents[call]] for call in calls}
    uses = [use for each in names.imports if "mock_torch" in each.path.split(".") for use in _uses(each.name, names)]
    in_use = len(calls) < len(_hook_calls(names)) or any(doomed.isdisjoint(names.ancestors(use)) for use in uses)
    for each in names.imports:
        is_alone = isinstance(each.statement, cst.Import) and len(each.statement.names) == 1
        if each.path == "mock_torch" and is_alone and not in_use and _is_whole_line(each.statement, names):
            doomed.add(names.parents[each.statement])
    for line in doomed:
        edits.set(line, body=[cst.Expr(_REMOVED)])
    for module in {names.parents[line] for line in doomed}:
        edits.add(module, _without_removed)
    return in_use


def _without_removed(module: cst.Module) -> cst.Module:
    body: list[Any] = []
    carried: list[cst.EmptyLine] = []
    for statement in module.body:
        carried += statement.leading_lines
        match statement:
            case cst.SimpleStatementLine(body=[cst.Expr(value=value)]) if value is _REMOVED:
                continue
        body.append(statement.with_changes(leading_lines=carried))
        carried = []
    return module.with_changes(body=body, footer=[*carried, *module.footer])


def _uses(name: cst.Name | None, names: Names) -> list[cst.Name]:
    return names.variable_of[name].uses if name else []


def _is_whole_line(statement: cst.CSTNode, names: Names) -> bool:
    line = names.parents[statement]
    is_alone = isinstance(line, cst.SimpleStatementLine) and len(line.body) == 1
    return is_alone and isinstance(statement, cst.Expr | cst.Import) and isinstance(names.parents[line], cst.Module)


def _hook_calls(names: Names) -> list[cst.Call]:
    calls = (call for call in names.calls if last_name(call.func) == "enable")
    return [call for call in calls if not _ENABLE.isdisjoint(names.qualified(call.func))]


def _needs(names: Names, surroundings: Surroundings) -> Iterator[tuple[cst.CSTNode, str]]:
    for imported in names.imports:
        if surroundings.needs_torch(imported.path) and not _is_for_type_checkers(imported.statement, names):
            yield imported.statement, imported.path.partition(".")[0]
    ported = dict(module_strings(names))
    for string, module in ported.items():
        if surroundings.needs_torch(module):
            yield string, module.partition(".")[0]
    if any(re.fullmatch(r"torch(\.\w+)*", each.raw_value) for each in names.strings if each not in ported):
        for call in names.calls:
            is_computed = call.args and not isinstance(call.args[0].value, cst.SimpleString)
            if is_computed and not IMPORTERS.isdisjoint(names.qualified(call.func)):
                yield call, "imports by a computed name"


def _is_for_type_checkers(node: cst.CSTNode, names: Names) -> bool:
    pairs = itertools.pairwise(names.ancestors(node))
    guards = (outer.test for inner, outer in pairs if isinstance(outer, cst.If) and inner is outer.body)
    return any(last_name(test) == "TYPE_CHECKING" for test in guards)


def _preceded_by_hook(updated: Any, takes_blank_lines: bool) -> cst.FlattenSentinel[Any]:
    first, *rest = updated if isinstance(updated, cst.FlattenSentinel) else [updated]
    blank = list(itertools.takewhile(lambda line: not line.comment, first.leading_lines)) if takes_blank_lines else []
    return cst.FlattenSentinel(
        [
            cst.parse_statement("import mock_torch").with_changes(leading_lines=blank),
            cst.parse_statement("mock_torch.enable()  # libraries that import torch get flowcompat"),
            first.with_changes(leading_lines=first.leading_lines[len(blank) :]),
            *rest,
        ]
    )
