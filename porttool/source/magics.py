"""IPython's additions to Python, hidden behind placeholders while a cell is parsed."""

import ast
import re
import warnings

_PLACEHOLDER = re.compile(r"_ipython_(\d+)_(?:;|\+)?")
_CELL_MAGIC = re.compile(r"\s*(%%(\w+).*)")
_PYTHON_CELLS = {"time", "timeit", "capture", "prun", "debug"}
_ASSIGNED = r"(?P<target>[\w.]+(?:\s*,\s*[\w.]+)*\s*=\s*)?"
_OPTIONS = r"(?:-[nrpls]\s*\w+\s+|-[oqtc]+\s+)*"
_BEFORE_PYTHON = re.compile(rf"[ \t]*{_ASSIGNED}(?P<magic>%(?:time|timeit|prun)[ \t]+{_OPTIONS})(?=[\w(\[])")
_WHOLE_LINE = re.compile(
    rf"[ \t]*{_ASSIGNED}(?P<magic>(?:[%!?]|(?:pip|conda|cd|ls|cat|run)[ \t]|[\w.*]+\?)(?:\\\r?\n|[^\r\n])*)"
)


class Magics:
    """The magics, shell escapes and help requests of one cell."""

    def __init__(self) -> None:
        self.hidden: list[str] = []

    def hide(self, source: str) -> str | None:
        """`source` as plain Python, or None if the cell is in another language."""
        if cell := _CELL_MAGIC.match(source):
            if cell[2] not in _PYTHON_CELLS:
                return None
            source = self._replace(source, cell.span(1), "")
        # Only a line that Python rejects is a magic: one in a string or in brackets may look the same.
        while (start := _first_error(source)) is not None:
            if found := _BEFORE_PYTHON.match(source, start):
                source = self._replace(source, found.span("magic"), "+" if found["target"] else ";")
            elif found := _WHOLE_LINE.match(source, start):
                source = self._replace(source, found.span("magic"), "")
            else:
                break
        return source

    def restore(self, text: str) -> str:
        """Undo `hide`."""
        return _PLACEHOLDER.sub(lambda found: self.hidden[int(found[1])], text) if self.hidden else text

    def _replace(self, source: str, span: tuple[int, int], joint: str) -> str:
        start, end = span
        self.hidden.append(source[start:end])
        return f"{source[:start]}_ipython_{len(self.hidden) - 1}_{joint}{source[end:]}"


def _first_error(source: str) -> int | None:
    """The offset of the line where Python gives up."""
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(source)
    except SyntaxError as error:
        return sum(len(line) + 1 for line in source.split("\n")[: (error.lineno or 1) - 1])
    return None
