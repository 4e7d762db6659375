"""Porting the contents of one file."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from porttool.rewrite.edits import Edits
from porttool.rewrite.hook import add_hook, remove_hook
from porttool.rewrite.imports import port_imports
from porttool.rewrite.naming import is_taken, reason_to_keep
from porttool.rewrite.project import ALIASES, ENGINE, TORCH, Surroundings
from porttool.source.documents import parse_document
from porttool.source.lookups import module_strings
from porttool.source.names import Imported, Names

_ONLY_OURS = re.compile(r"flowcompat\.(?:graph|nn\.Graph)\b")


@dataclass
class Ported:
    """A file's new contents, and what its owner should be told."""

    data: bytes
    notes: list[str] = field(default_factory=list)


def port(path: Path, data: bytes, surroundings: Surroundings, *, keep_name: bool, reverse: bool) -> Ported:
    """Port `data`, which was read from `path`. Raises SourceError if it has to be parsed and cannot be."""
    libraries = "|".join(map(re.escape, sorted(surroundings.libraries - surroundings.own_packages)))
    relevant = re.compile(b"flowcompat|mock_torch" if reverse else f"torch|{libraries}".strip("|").encode())
    if not relevant.search(data):
        return Ported(data)
    return _Port(path, data, relevant, surroundings, keep_name, reverse).result()


class _Port:
    def __init__(
        self,
        path: Path,
        data: bytes,
        relevant: re.Pattern[bytes],
        surroundings: Surroundings,
        keep_name: bool,
        reverse: bool,
    ) -> None:
        self._path, self._data, self._surroundings = path, data, surroundings
        self._keep_name, self._reverse = keep_name, reverse
        self._old, self._new = (ENGINE, TORCH) if reverse else (TORCH, ENGINE)
        self._document = parse_document(path, data, relevant)
        self._names = Names(unit.tree for unit in self._document.units)
        self._edits = Edits(self._names)
        self._notes: list[str] = []

    def result(self) -> Ported:
        self._port_names()
        self._port_strings()
        if self._reverse:
            self._unhook()
        elif self._path.suffix.lower() != ".pyi" and (sake := add_hook(self._names, self._surroundings, self._edits)):
            self._notes.append(f"added the hook call mock_torch.enable(), for {sake}")
        if any(re.search(rf"^(?:import|from) {self._old}\b", text, re.MULTILINE) for text in self._document.foreign):
            self._notes.append(f"a cell with a %% magic imports {self._old}, and is left as it is")
        trees = [self._edits.apply(unit.tree) for unit in self._document.units]
        changed = any(tree is not unit.tree for tree, unit in zip(trees, self._document.units))
        return Ported(self._document.render(trees) if changed else self._data, self._notes)

    def _port_names(self) -> None:
        imports = [each for each in self._names.imports if each.path.partition(".")[0] == self._old]
        roots = defaultdict(list)
        for each in imports:
            if each.name and each.value == self._old:
                roots[each.name.value].append(each)
        # Variables that are the package already, under its new name, are no obstacle to that name.
        same = [self._names.variable_of[each.name] for each in roots.get(self._new, ()) if each.name]
        new_is_taken = is_taken(self._new, self._names, self._document, same)
        final: dict[Imported, str] = {}
        for name, group in roots.items():
            renamed = self._final_name(name, group, new_is_taken)
            final |= dict.fromkeys(group, renamed)
            if renamed != name:
                self._rename(group, renamed)
        port_imports(imports, self._new, final, new_is_taken, self._names, self._edits)

    def _final_name(self, name: str, roots: list[Imported], new_is_taken: bool) -> str:
        if self._keep_name or name not in (ALIASES if self._reverse else [TORCH]):
            return name
        is_used = any(self._names.variable_of[root.name].uses for root in roots if root.name)
        if self._reverse and name == ENGINE and not is_used and not new_is_taken:
            return TORCH  # only the by-product of importing a submodule
        if not self._reverse and (not is_used or any(root.alias and root.alias.asname for root in roots)):
            return name  # an import that is there for other modules' sake
        if self._reverse:
            free = [] if new_is_taken else [TORCH]
        else:
            free = [alias for alias in ALIASES if not is_taken(alias, self._names, self._document)]
        reason = reason_to_keep(roots, self._names, self._document, self._surroundings.shared)
        if reason or not free:
            self._notes.append(f"kept the name {name}: {reason or 'the other names are taken'}")
            return name
        return free[0]

    def _rename(self, roots: list[Imported], name: str) -> None:
        own = {root.name for root in roots}
        for variable in {self._names.variable_of[node] for node in own if node}:
            for node in (*variable.bindings, *variable.uses):
                if node not in own:
                    self._edits.set(node, value=name)

    def _port_strings(self) -> None:
        for string, module in module_strings(self._names):
            if module.partition(".")[0] == self._old:
                self._edits.set(string, value=string.value.replace(self._old, self._new, 1))

    def _unhook(self) -> None:
        if remove_hook(self._names, self._edits):
            self._notes.append("still uses mock_torch, which PyTorch lacks")
        used = {each.path for each in self._names.imports}
        for node in self._names.variable_of:
            parent = self._names.parents[node]
            used.update(self._names.qualified(parent), self._names.qualified(self._names.parents.get(parent, parent)))
        ours = {found[0] for found in map(_ONLY_OURS.match, used) if found}
        self._notes += [f"uses {name}, which PyTorch lacks" for name in sorted(ours)]
