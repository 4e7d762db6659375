"""A Python file or notebook as syntax trees, and the way back to bytes with everything else intact."""

import ast
import difflib
import io
import json
import re
import tokenize
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import libcst as cst

from porttool.source.magics import Magics

_SOURCE_KEY = re.compile(r'"source"\s*:\s*')
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_EDITABLE = re.compile("torch|flow|fc")
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")


class SourceError(Exception):
    """A file that cannot be understood. The message continues its path."""


@dataclass
class Unit:
    """A whole Python file, or one cell of a notebook."""

    text: str
    tree: cst.Module
    cell: int | None = None
    magics: Magics = field(default_factory=Magics)

    def position(self, line: int, offset: int) -> tuple[int, int]:
        """A place in the tree as the line and column, counted from 1, that the user sees."""
        lines = _LINE.findall(self.text)
        before = self.magics.restore("".join(lines[: line - 1]) + lines[line - 1][:offset])
        seen = _LINE.findall(before + "^")
        return len(seen), len(seen[-1])

    def render(self, tree: cst.Module) -> str:
        """The text of an edited copy of our tree."""
        text = tree.code
        replaced = set(_LINE.findall(self.text)).difference(_LINE.findall(text))
        if not all(map(_EDITABLE.search, replaced)) or self.text.endswith("\r"):
            text = self._with_original_lines(self.tree.code, text)
        return self.magics.restore(text)

    def _with_original_lines(self, before: str, after: str) -> str:
        # libcst drops a few rare kinds of whitespace, such as form feeds and a final carriage return.
        original, old, new = (_LINE.findall(text) for text in (self.text, before, after))
        if len(original) != len(old):
            raise SourceError(f"{_place(self.cell, 1)}: its layout would not survive a rewrite")
        changes = difflib.SequenceMatcher(None, old, new).get_opcodes()
        text = "".join("".join(original[a:b] if tag == "equal" else new[c:d]) for tag, a, b, c, d in changes)
        return text + "\r" if self.text.endswith("\r") and not text.endswith("\r") else text


class Script:
    """A .py or .pyi file."""

    def __init__(self, data: bytes) -> None:
        self._encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        text = data.decode(self._encoding)
        self.units = [Unit(text, _parse(text, None))]
        self.foreign: list[str] = []

    def render(self, trees: Sequence[cst.Module]) -> bytes:
        """The file with these trees in place of its own."""
        return self.units[0].render(trees[0]).encode(self._encoding)


class Notebook:
    """An .ipynb file. Cells that are not Python are in `foreign`; a broken one matters only if `relevant` finds it."""

    def __init__(self, data: bytes, relevant: re.Pattern[bytes]) -> None:
        self._encoding = json.detect_encoding(data)
        self._text = data.decode(self._encoding)
        self.units: list[Unit] = []
        self.foreign: list[str] = []
        notebook = json.loads(self._text)
        try:
            self._sources = [cell.get("source", "") for cell in notebook["cells"]]
            code = {n: "".join(self._sources[n]) for n, c in enumerate(notebook["cells"]) if c["cell_type"] == "code"}
            language = notebook.get("metadata", {}).get("kernelspec", {}).get("language", "python").lower()
        except (KeyError, TypeError, AttributeError):
            raise SourceError(": cannot parse: it is not a notebook of format 4") from None
        if language.startswith("python"):
            for index, source in code.items():
                self._add(index + 1, source, relevant)

    def _add(self, cell: int, source: str, relevant: re.Pattern[bytes]) -> None:
        magics = Magics()
        text = magics.hide(source)
        if text is None:
            self.foreign.append(source)
            return
        try:
            self.units.append(Unit(text, _parse(text, cell), cell, magics))
        except SourceError:
            if relevant.search(source.encode()):
                raise
            self.foreign.append(source)

    def render(self, trees: Sequence[cst.Module]) -> bytes:
        """The file with these trees in place of its own. Only the JSON strings that change are written anew."""
        edited = {unit.cell: unit.render(tree) for unit, tree in zip(self.units, trees) if tree is not unit.tree}
        pieces, done = [], 0
        for cell, (start, end) in enumerate(self._source_spans(), 1):
            if cell in edited:
                pieces += [self._text[done:start], _dumped_like(self._text[start:end], edited[cell])]
                done = end
        return "".join([*pieces, self._text[done:]]).encode(self._encoding)

    def _source_spans(self) -> Iterator[tuple[int, int]]:
        keys = _SOURCE_KEY.finditer(self._text)
        for source in self._sources:
            if not source:
                yield 0, 0
                continue
            for key in keys:
                value, end = json.JSONDecoder().raw_decode(self._text, key.end())
                if value == source:
                    yield key.end(), end
                    break


def parse_document(path: Path, data: bytes, relevant: re.Pattern[bytes]) -> Script | Notebook:
    """Parse the contents of `path`, or raise SourceError."""
    try:
        return Notebook(data, relevant) if path.suffix.lower() == ".ipynb" else Script(data)
    except json.JSONDecodeError as error:
        raise SourceError(f":{error.lineno}: cannot parse: {error.msg}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SourceError(f":{line}: cannot parse: it is not {error.encoding}, and declares nothing else") from None
    except SyntaxError as error:
        raise SourceError(f":1: cannot parse: {error.msg} (is the file UTF-8?)") from None


def describe_failure(error: Exception) -> str:
    """What follows the path in the message about a file that could not be handled."""
    if isinstance(error, OSError):
        return f": {error.strerror}"
    return ": cannot parse: it is nested too deeply" if isinstance(error, RecursionError) else str(error)


def _dumped_like(old: str, source: str) -> str:
    strings = list(_JSON_STRING.finditer(old))
    spellings: dict[Any, str] = {json.loads(string[0]): string[0] for string in strings}
    is_list = old.startswith("[")
    lines = _LINE.findall(source) if is_list else [source]
    opening, closing = old[: strings[0].start()], old[strings[-1].end() :]
    separator = old[strings[0].end() : strings[1].start()] if len(strings) > 1 else "," + opening[1:]
    dumped = [spellings.get(line) or json.dumps(line, ensure_ascii=old.isascii()) for line in lines]
    return opening + separator.join(dumped) + closing


def _place(cell: int | None, line: int) -> str:
    return f":{line}" if cell is None else f":cell {cell}:{line}"


def _parse(text: str, cell: int | None) -> cst.Module:
    try:
        return cst.parse_module(text)
    except (cst.ParserSyntaxError, cst.CSTValidationError) as error:
        line, reason = getattr(error, "raw_line", 1), "invalid syntax"
    # Python's own parser knows less new syntax, but places and words an error better.
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(text)
    except SyntaxError as error:
        line, reason = error.lineno or line, error.msg
    except ValueError as error:
        reason = str(error)
    raise SourceError(f"{_place(cell, line)}: cannot parse: {reason}")
