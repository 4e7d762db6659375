"""Module names that are written as strings, where the code is about to import or look up that module."""

from collections.abc import Iterator

import libcst as cst

from porttool.source.names import Names

IMPORTERS = {"importlib.import_module", "importlib.__import__", "__import__", "pytest.importorskip"}
_TAKE_A_MODULE = {
    *IMPORTERS,
    *("importlib.util.find_spec", "pkgutil.resolve_name", "pydoc.locate", "sys.modules.get"),
    *("importlib.metadata.version", "importlib_metadata.version", "unittest.mock.patch", "mock.patch"),
}
ModuleString = cst.SimpleString | cst.FormattedStringText


def module_strings(names: Names) -> Iterator[tuple[ModuleString, str]]:
    """Each such string, or the fixed beginning of a computed one, with its text."""
    for expression in _module_expressions(names):
        head: cst.CSTNode = expression
        while isinstance(head, cst.BinaryOperation | cst.ConcatenatedString):
            head = head.left
        if isinstance(head, cst.SimpleString):
            yield head, head.raw_value
        elif isinstance(head, cst.FormattedString) and head.parts:
            first = head.parts[0]
            if isinstance(first, cst.FormattedStringText) and ("." in first.value or len(head.parts) == 1):
                yield first, first.value


def _module_expressions(names: Names) -> Iterator[cst.BaseExpression]:
    for call in names.calls:
        meanings = names.qualified(call.func)
        if not _TAKE_A_MODULE.isdisjoint(meanings):
            positional = 2 if {"importlib.import_module", "importlib.util.find_spec"} & {*meanings} else 1
            yield from (argument.value for argument in call.args[:positional] if not argument.keyword)
            yield from (each.value for each in call.args if each.keyword and each.keyword.value in ("name", "package"))
    for string in names.strings:
        match names.parents[string]:
            case cst.Comparison(comparisons=[cst.ComparisonTarget(operator=cst.In() | cst.NotIn()) as test]):
                table = test.comparator
            case cst.Index() as index:
                table = names.parents[names.parents[index]].value  # type: ignore[attr-defined]
            case _:
                continue
        if "sys.modules" in names.qualified(table):
            yield string
