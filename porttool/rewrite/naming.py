"""Choosing what the package is called in a ported file. Keeping the old name is always safe."""

import re
from collections.abc import Collection, Sequence

import libcst as cst

from porttool.source.documents import Notebook, Script
from porttool.source.names import Imported, Names, Variable

_SEE_NAMES = {"eval", "exec", "globals"}
_FIXED_BY_CALLERS = (cst.Param, cst.FunctionDef, cst.ClassDef, cst.ImportAlias)


def is_taken(name: str, names: Names, document: Script | Notebook, apart_from: Collection[Variable] = ()) -> bool:
    """Whether the file has another use for `name`."""
    in_code = any(variable not in apart_from for variable in names.variables.get(name, ()))
    return in_code or any(re.search(rf"[${{]{name}\b|^%store.*\b{name}\b", text) for text in _magics(document))


def reason_to_keep(
    roots: Sequence[Imported], names: Names, document: Script | Notebook, shared: Collection[str]
) -> str | None:
    """Why the name that these imports bind must stay as it is, if it must."""
    own = {root.name for root in roots}
    variables = {names.variable_of[name] for name in own if name}
    name = next(iter(variables)).name
    exported = _exported(names)
    if name in shared or name in (exported or ()) or ("*" in shared and exported is None):
        return "another module may import it from here"
    if any(
        each.alias is None and not re.match(r"(torch|flowcompat|typing|math)\.", each.path) for each in names.imports
    ):
        return "a star import may bring in any name"
    if any(variable.scope.kind == "class" for variable in names.variables[name] if _reads_outer(variable, variables)):
        return "it is also the name of a class attribute"
    for variable in variables:
        if any(isinstance(names.parents[node], _FIXED_BY_CALLERS) for node in variable.bindings if node not in own):
            return "it also names something else"
        if any(_is_printed(use, names) for use in variable.uses):
            return "an f-string prints it"
    if _is_looked_up(name, variables, names) or _is_used_in_text(name, names, document):
        return "it may be looked up by name"
    return None


def _reads_outer(variable: Variable, ours: Collection[Variable]) -> bool:
    # In a class body, `torch = torch` reads the global and binds an attribute.
    return variable in ours or bool(variable.uses)


def _exported(names: Names) -> list[str] | None:
    mentions = [node for each in names.variables.get("__all__", ()) for node in (*each.bindings, *each.uses)]
    lists = {names.parents[names.parents[node]] for node in mentions}
    if not lists:
        return None
    short = (string for string in names.strings if string.raw_value.isidentifier())
    return [string.raw_value for string in short if not lists.isdisjoint(names.ancestors(string))]


def _is_printed(use: cst.Name, names: Names) -> bool:
    return any(isinstance(node, cst.FormattedStringExpression) and node.equal for node in names.ancestors(use))


def _is_looked_up(name: str, variables: Collection[Variable], names: Names) -> bool:
    is_local = any(variable.scope.parent for variable in variables)
    is_spelled = any(string.raw_value == name for string in names.strings)
    lookups = _SEE_NAMES | {"locals", "vars"} if is_local or is_spelled else _SEE_NAMES
    if any(not variable.bindings for lookup in lookups for variable in names.variables.get(lookup, ())):
        return True
    uses = (use for variable in names.variables.get("__name__", ()) for use in variable.uses)
    return any(isinstance(names.parents[use], cst.Index) for use in uses)  # sys.modules[__name__]


def _is_used_in_text(name: str, names: Names, document: Script | Notebook) -> bool:
    """Whether a doctest, a type comment or a magic counts on the name: those are text, and stay as they are."""
    in_doctest = re.compile(rf"^\s*(?:>>>|\.\.\.) .*(?<![\w.]){name}\.", re.MULTILINE)
    examples = (string.value for string in names.strings if ">>>" in string.value)
    in_magic = re.compile(rf"\{{[^}}]*\b{name}\b|\${name}\b|^(?!!|%?(?:pip|conda|uv)\b).*\b{name}[.?]")
    return (
        any(in_doctest.search(text) and f"import {name}" not in text for text in examples)
        or any(re.search(rf"#\s*type:.*\b{name}\.", unit.text) for unit in document.units)
        or any(map(in_magic.search, _magics(document)))
    )


def _magics(document: Script | Notebook) -> list[str]:
    return [*document.foreign, *(text for unit in document.units for text in unit.magics.hidden)]
