"""What each name in a file refers to.

libcst's own scope analysis is several times slower than parsing, does not know `match` captures and cannot span the
cells of a notebook. This is one walk that skips whitespace and punctuation.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import libcst as cst
from libcst.helpers import get_full_name_for_node

_LAYOUT = re.compile(
    r"whitespace|^(?:[lr]par|[lr]bracket|[lr]brace|comma|dot|colon|equal|semicolon|operator|asynchronous)$"
    r"|^(?:leading_lines|lines_after_decorators|header|footer|(?:first|second)_colon|attr|keyword)$"
)
_GENERICS = {
    *("Annotated", "Callable", "ClassVar", "Dict", "Final", "Generator", "Iterable", "Iterator", "List", "Mapping"),
    *("Optional", "Sequence", "Set", "Tuple", "Type", "Union", "dict", "list", "set", "tuple", "type"),
}
_TYPE_ARGUMENTS = {
    "cast": slice(1),
    "ForwardRef": slice(1),
    "NewType": slice(1, None),
    "TypeVar": slice(1, None),
    "assert_type": slice(1, None),
}
_TYPE_CONTAINERS = (cst.BinaryOperation, cst.Tuple, cst.List, cst.Element, cst.SubscriptElement, cst.Index, cst.Arg)
_TARGET_CONTAINERS = (cst.Tuple, cst.List, cst.Element, cst.StarredElement)
_BINDING_FIELDS: dict[type, str] = {
    **dict.fromkeys([cst.AssignTarget, cst.AnnAssign, cst.AugAssign, cst.For, cst.CompFor, cst.Del], "target"),
    **dict.fromkeys([cst.AsName, cst.MatchAs, cst.MatchStar, cst.TypeAlias, cst.TypeVar], "name"),
    cst.MatchMapping: "rest",
}


@dataclasses.dataclass(eq=False)
class Scope:
    """A module, class, function or comprehension."""

    kind: str
    parent: Scope | None = None
    bound: set[str] = dataclasses.field(default_factory=set)
    declared: dict[str, type] = dataclasses.field(default_factory=dict)  # `global` or `nonlocal`


@dataclasses.dataclass(eq=False)
class Variable:
    """One name in one scope. `bindings` and `uses` are its `Name` nodes."""

    name: str
    scope: Scope
    bindings: list[cst.Name] = dataclasses.field(default_factory=list)
    uses: list[cst.Name] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class Imported:
    """One item of an import statement. `import a.b` has the `path` a.b, and its name has the `value` a."""

    statement: cst.Import | cst.ImportFrom
    alias: cst.ImportAlias | None  # None for a star
    name: cst.Name | None
    path: str  # relative ones start with a dot
    value: str


def last_name(node: cst.CSTNode) -> str:
    """`c` of `c` or `a.b.c`."""
    if isinstance(node, cst.Attribute):
        return node.attr.value
    return node.value if isinstance(node, cst.Name) else ""


@functools.cache
def _child_fields(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if not _LAYOUT.search(field.name)]


class Names:
    """The variables, imports, calls and strings of some trees that share their globals."""

    def __init__(self, trees: Iterable[cst.Module]) -> None:
        self.parents: dict[cst.CSTNode, cst.CSTNode] = {}
        self.imports: list[Imported] = []
        self.calls: list[cst.Call] = []
        self.strings: list[cst.SimpleString] = []
        self.quoted: dict[cst.CSTNode, cst.BaseExpression] = {}  # types written as strings, parsed
        self.variables: dict[str, list[Variable]] = defaultdict(list)
        self.variable_of: dict[cst.CSTNode, Variable] = {}
        self._globals = Scope("module")
        self._seen: list[tuple[cst.Name, Scope, bool]] = []
        for tree in trees:
            self._children(tree, self._globals)
        self._resolve()
        self.import_of = {imported.name: imported for imported in self.imports}

    def qualified(self, node: cst.CSTNode) -> list[str]:
        """The dotted names that imports can make `node` mean. A builtin is its own name."""
        if isinstance(node, cst.Attribute):
            return [f"{owner}.{node.attr.value}" for owner in self.qualified(node.value)]
        if (variable := self.variable_of.get(node)) is None:
            return []
        if not variable.bindings:
            return [variable.name]
        return list(dict.fromkeys(self.import_of[name].value for name in variable.bindings if name in self.import_of))

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        """From the parent of `node` up to its module."""
        while node in self.parents:
            node = self.parents[node]
            yield node

    def _resolve(self) -> None:
        known: dict[tuple[Scope, str], Variable] = {}
        for node, scope, binds in self._seen:
            key = self._owner(node.value, scope), node.value
            if key not in known:
                known[key] = Variable(node.value, key[0])
                self.variables[node.value].append(known[key])
            variable = self.variable_of[node] = known[key]
            (variable.bindings if binds else variable.uses).append(node)

    def _owner(self, name: str, start: Scope) -> Scope:
        scope = start
        while scope.parent is not None:
            if scope is start or scope.kind != "class":
                if scope.declared.get(name) is cst.Global:
                    break
                if name in scope.bound and name not in scope.declared:
                    return scope
            scope = scope.parent
        return self._globals

    def _walk(self, node: Any, parent: cst.CSTNode, scope: Scope, typed: bool = False) -> None:
        """`typed` says that a string here would be a type."""
        kind = type(node)
        if kind is cst.Name:
            self.parents[node] = parent
            self._seen.append((node, scope, False))
        elif kind is tuple or kind is list:
            for item in node:
                self._walk(item, parent, scope, typed)
        elif kind in _NODES:
            self.parents[node] = parent
            _SPECIAL.get(kind, Names._children)(self, node, scope, typed)

    def _children(self, node: Any, scope: Scope, typed: bool = False) -> None:
        typed = typed and isinstance(node, _TYPE_CONTAINERS)
        kind: type = type(node)
        binding = _BINDING_FIELDS.get(kind)
        for field in _child_fields(kind):
            if child := getattr(node, field):
                if field == binding:
                    self._bind(child, node, scope)
                else:
                    self._walk(child, node, scope, typed)

    def _bind(self, target: cst.CSTNode, parent: cst.CSTNode, scope: Scope) -> None:
        self.parents[target] = parent
        if isinstance(target, cst.Name):
            scope.bound.add(target.value)
            self._seen.append((target, scope, True))
        elif isinstance(target, _TARGET_CONTAINERS):
            for item in target.elements if isinstance(target, cst.Tuple | cst.List) else [target.value]:
                self._bind(item, target, scope)
        else:
            self._walk(target, parent, scope)

    def _function(self, node: cst.FunctionDef | cst.Lambda, scope: Scope, typed: bool) -> None:
        inner, params = Scope("function", scope), node.params
        if isinstance(node, cst.FunctionDef):
            self._bind(node.name, node, scope)
            self._walk([node.decorators, node.returns, node.type_parameters], node, scope)
        self.parents[params] = node
        for param in (
            *params.posonly_params,
            *params.params,
            params.star_arg,
            *params.kwonly_params,
            params.star_kwarg,
        ):
            if isinstance(param, cst.Param):
                self.parents[param] = params
                self._bind(param.name, param, inner)
                self._walk([param.annotation, param.default], param, scope)
        self._walk(node.body, node, inner)

    def _class(self, node: cst.ClassDef, scope: Scope, typed: bool) -> None:
        self._bind(node.name, node, scope)
        self._walk([node.decorators, node.bases, node.keywords, node.type_parameters], node, scope)
        self._walk(node.body, node, Scope("class", scope))

    def _comprehension(self, node: Any, scope: Scope, typed: bool) -> None:
        inner, first = Scope("comprehension", scope), node.for_in
        self.parents[first] = node
        self._walk(first.iter, first, scope)
        self._bind(first.target, first, inner)
        self._walk([first.ifs, first.inner_for_in], first, inner)
        self._walk([node.key, node.value] if isinstance(node, cst.DictComp) else node.elt, node, inner)

    def _walrus(self, node: cst.NamedExpr, scope: Scope, typed: bool) -> None:
        self._walk(node.value, node, scope)
        while scope.kind == "comprehension" and scope.parent:
            scope = scope.parent
        self._bind(node.target, node, scope)

    def _declaration(self, node: cst.Global | cst.Nonlocal, scope: Scope, typed: bool) -> None:
        scope.declared.update({item.name.value: type(node) for item in node.names})
        self._children(node, scope)

    def _import(self, node: cst.Import | cst.ImportFrom, scope: Scope, typed: bool) -> None:
        prefix = ""
        if isinstance(node, cst.ImportFrom):
            prefix = "." * len(node.relative) + (f"{get_full_name_for_node(node.module)}." if node.module else "")
        if isinstance(node.names, cst.ImportStar):
            self.imports.append(Imported(node, None, None, f"{prefix}*", f"{prefix}*"))
            return
        for alias in node.names:
            path = prefix + alias.evaluated_name
            name: Any = alias.asname.name if alias.asname else alias.name
            while isinstance(name, cst.Attribute):
                name = name.value
            self.parents[alias] = node
            self._bind(name, alias, scope)
            self.imports.append(Imported(node, alias, name, path, path if alias.asname or prefix else name.value))

    def _call(self, node: cst.Call, scope: Scope, typed: bool) -> None:
        self.calls.append(node)
        if isinstance(node.func, cst.Attribute):
            self.parents[node.func.attr] = node.func  # so that a message can point at a method
        self._walk(node.func, node, scope)
        is_typing = isinstance(node.func, cst.Name) or last_name(getattr(node.func, "value", node)) in _TYPING
        types = node.args[_TYPE_ARGUMENTS.get(last_name(node.func), slice(0))] if is_typing else ()
        for argument in node.args:
            self._walk(argument, node, scope, argument in types)

    def _subscript(self, node: cst.Subscript, scope: Scope, typed: bool) -> None:
        generic = last_name(node.value)
        typed = (typed or generic in _GENERICS) and generic != "Literal"
        self._walk(node.value, node, scope)
        for index, element in enumerate(node.slice):
            self._walk(element, node, scope, typed and (index == 0 or generic != "Annotated"))

    def _annotation(self, node: cst.Annotation, scope: Scope, typed: bool) -> None:
        self._walk(node.annotation, node, scope, True)

    def _annotated_assignment(self, node: cst.AnnAssign, scope: Scope, typed: bool) -> None:
        self._bind(node.target, node, scope)
        self._walk(node.annotation, node, scope)
        self._walk(node.value, node, scope, last_name(node.annotation.annotation) == "TypeAlias")

    def _match_keyword(self, node: cst.MatchKeywordElement, scope: Scope, typed: bool) -> None:
        self._walk(node.pattern, node, scope)

    def _string(self, node: cst.SimpleString, scope: Scope, typed: bool) -> None:
        if typed and "b" not in node.prefix:
            try:
                self.quoted[node] = cst.parse_expression(node.raw_value.strip())
            except cst.ParserSyntaxError:
                pass  # an annotation may be any text
            else:
                self._walk(self.quoted[node], node, scope, True)
                return
        self.strings.append(node)


_TYPING = {"typing", "typing_extensions", "t", "tp"}
_NODES = {kind for kind in vars(cst).values() if isinstance(kind, type) and issubclass(kind, cst.CSTNode)}
_SPECIAL: dict[type, Any] = {
    **dict.fromkeys([cst.FunctionDef, cst.Lambda], Names._function),
    **dict.fromkeys([cst.ListComp, cst.SetComp, cst.DictComp, cst.GeneratorExp], Names._comprehension),
    **dict.fromkeys([cst.Global, cst.Nonlocal], Names._declaration),
    **dict.fromkeys([cst.Import, cst.ImportFrom], Names._import),
    cst.ClassDef: Names._class,
    cst.NamedExpr: Names._walrus,
    cst.Call: Names._call,
    cst.Subscript: Names._subscript,
    cst.Annotation: Names._annotation,
    cst.AnnAssign: Names._annotated_assignment,
    cst.MatchKeywordElement: Names._match_keyword,
    cst.SimpleString: Names._string,
}
