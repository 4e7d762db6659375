"""The report as one HTML page, with no script and nothing to fetch."""

import math
from collections.abc import Iterable
from importlib import resources

import jinja2

from porttool.compare.recording import INPUT, OUTPUT
from porttool.compare.verdict import Row

_DECADES = range(-10, 2)


def render_page(script: str, verdict: Iterable[str], rows: list[Row]) -> str:
    """The page: the verdict, a plot of each module's worst error in the order of running, and the same as a table."""
    worst: dict[tuple[str, bool], Row] = {}
    for row in rows:
        key = row.entry.module, row.entry.kind in (INPUT, OUTPUT)
        shown = worst.setdefault(key, row)
        # After a module's first difference, its later ones are only consequences.
        if not shown.differs and (row.differs or row.relative > shown.relative):
            worst[key] = row
    passes = {
        title: [row for (_, is_forward), row in worst.items() if is_forward == forward]
        for title, forward in (("Forward", True), ("Backward", False))
    }
    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True)
    return template.render(script=script, verdict=verdict, passes=passes, decades=_DECADES, height=_height)


def _height(error: float) -> float:
    """From 0 to 1, on a logarithmic axis."""
    low, high = _DECADES[0], _DECADES[-1]
    return (min(math.log10(max(error, 10.0**low)), high) - low) / (high - low)
