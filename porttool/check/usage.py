"""Finding one file's uses of torch, and which of them would fail."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from porttool.check.engine import KEYWORD, MISSING, Answer, accepts, look_up, returns_tensor
from porttool.source.documents import Unit, parse_document
from porttool.source.lookups import module_strings
from porttool.source.names import Names, Variable

_RELEVANT = re.compile(b"torch|flowcompat")
_TENSOR = "torch.Tensor"


@dataclass(frozen=True, order=True)
class Finding:
    """One use of something that we lack. Lines and columns count from 1."""

    cell: int | None
    line: int
    column: int
    name: str
    kind: str
    keyword: str | None = None


def examine(path: Path) -> tuple[set[str], list[Finding]]:
    """The torch names that a file uses, and its findings."""
    data = path.read_bytes()
    if not _RELEVANT.search(data):
        return set(), []
    units = parse_document(path, data, _RELEVANT).units
    usage = _Usage(Names(unit.tree for unit in units))
    problems = [*usage.names(), *usage.keywords()]
    return usage.used, sorted({found for unit in units for found in _placed(problems, unit, usage.source)})


Problem = tuple[cst.CSTNode, str, str, str | None]


def _placed(problems: list[Problem], unit: Unit, names: Names) -> Iterator[Finding]:
    mine = [problem for problem in problems if unit.tree in names.ancestors(problem[0])]
    if mine:  # positions are slow to compute
        positions = MetadataWrapper(unit.tree, unsafe_skip_copy=True).resolve(PositionProvider)
        for node, *details in mine:
            start = next(positions[each] for each in (node, *names.ancestors(node)) if each in positions).start
            yield Finding(unit.cell, *unit.position(start.line, start.column), *details)  # type: ignore[arg-type]


def _in_torch(name: str) -> str | None:
    package, dot, rest = name.partition(".")
    return f"torch{dot}{rest}" if package in ("torch", "flowcompat") else None


class _Usage:
    def __init__(self, source: Names) -> None:
        self.source = source
        self.used: set[str] = set()
        self._tensors: dict[Variable, bool] = {}

    def names(self) -> Iterator[Problem]:
        """The imports, attributes and tensor methods that are missing or only declared."""
        for each in self.source.imports:
            yield from self._judge(each.alias or each.statement, each.path.removesuffix(".*"), declared_is_enough=True)
        for string, module in module_strings(self.source):
            if isinstance(string, cst.SimpleString) and not module.endswith("."):
                yield from self._judge(string, module, declared_is_enough=True)
        for node, variable in self.source.variable_of.items():
            if node not in self.source.import_of and variable.bindings:
                yield from self._judge_chain(node)
        for call in self.source.calls:
            if method := self._method(call):
                yield from self._judge(call.func.attr, method, declared_is_enough=False)  # type: ignore[attr-defined]

    def keywords(self) -> Iterator[Problem]:
        """The keyword arguments that our functions and classes do not take."""
        for call in self.source.calls:
            if callee := self._callee(call):
                for argument in call.args:
                    if argument.keyword and not accepts(callee.value, argument.keyword.value):
                        yield argument, callee.name, KEYWORD, argument.keyword.value

    def _judge_chain(self, node: cst.CSTNode) -> Iterator[Problem]:
        imported = self.source.qualified(node)
        if not any(map(_in_torch, imported)) or any(look_up(name).problem == MISSING for name in self._meanings(node)):
            return  # a missing import has been reported where it stands
        while isinstance(parent := self.source.parents[node], cst.Attribute):
            if isinstance(self.source.parents[parent], cst.AssignTarget):
                break  # it is being made
            node = parent
        # Declared names are fine in annotations, as base classes and in `isinstance`.
        is_called = isinstance(self.source.parents[node], cst.Call | cst.Decorator)
        for name in self.source.qualified(node):
            yield from self._judge(node, name, declared_is_enough=not is_called)

    def _judge(self, node: cst.CSTNode, dotted: str, declared_is_enough: bool) -> Iterator[Problem]:
        if name := _in_torch(dotted):
            answer = look_up(name)
            self.used.add(answer.name)
            if answer.problem == MISSING or (answer.problem and not declared_is_enough):
                yield node, answer.name, answer.problem, None

    def _meanings(self, node: cst.CSTNode) -> list[str]:
        return [name for name in map(_in_torch, self.source.qualified(node)) if name]

    def _callee(self, call: cst.Call) -> Answer | None:
        name = next(iter(self._meanings(call.func)), None) or self._method(call)
        return look_up(name) if name and not look_up(name).problem else None

    def _method(self, call: cst.Call) -> str | None:
        if isinstance(call.func, cst.Attribute) and self._is_tensor(call.func.value):
            return f"{_TENSOR}.{call.func.attr.value}"
        return None

    def _is_tensor(self, node: cst.CSTNode) -> bool:
        if isinstance(node, cst.Call):
            callee = self._callee(node)
            return callee is not None and returns_tensor(callee.value)
        variable = self.source.variable_of.get(node)
        if variable is None or not variable.bindings:
            return False
        if variable not in self._tensors:
            self._tensors[variable] = True  # assumed while we look, for `x = x.relu()`
            self._tensors[variable] = all(map(self._binds_tensor, variable.bindings))
        return self._tensors[variable]

    def _binds_tensor(self, name: cst.Name) -> bool:
        match self.source.parents[name]:
            case (
                cst.Param(annotation=cst.Annotation(annotation=kind), star="")
                | cst.AnnAssign(annotation=cst.Annotation(annotation=kind))
            ):
                return self._meanings(self.source.quoted.get(kind, kind)) == [_TENSOR]
            case cst.AssignTarget() as target:
                return self._is_tensor(self.source.parents[target].value)  # type: ignore[attr-defined]
        return False
