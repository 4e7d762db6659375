"""`porttool inspect`: show what a checkpoint holds."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import click
import numpy as np

from flowcompat.serialization.outline import Outline, flatten, open_outline
from flowcompat.serialization.safetensors_files import find_ties
from flowcompat.serialization.stored import LazyTensor
from porttool.checkpoints import (
    describe,
    json_option,
    pieces,
    plain_errors,
    printable,
    progress_bar,
    size_text,
    variant_option,
)

Entry = dict[str, Any]
_MAX_TREE_DEPTH = 50


@click.command()
@click.argument("file", type=click.Path())
@click.option("--depth", type=click.IntRange(1), help="Sum up whatever lies deeper in the tree than this.")
@click.option("--no-values", is_flag=True, help="Read only names and shapes: no search for NaN, and no checksums.")
@variant_option
@json_option
def inspect(file: str, depth: int | None, no_values: bool, variant: str | None, as_json: bool) -> None:
    """Show the names, shapes, dtypes and sizes in a checkpoint, and flag NaN and inf.

    FILE is a torch or safetensors file, a sharded index or a model folder. No code from it is run.
    """
    with plain_errors(), open_outline(file, variant) as outline:
        summary = _summarise(file, outline, scan=not no_values)
    if as_json:
        click.echo(json.dumps(summary, indent=2))
    else:
        click.echo("\n".join(map(printable, _render(summary, depth or _MAX_TREE_DEPTH))))


def _summarise(file: str, outline: Outline, *, scan: bool) -> dict[str, Any]:
    leaves = flatten(outline.contents)
    tensors = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, LazyTensor)}
    ties = find_ties(tensors)
    distinct = [tensor for name, tensor in tensors.items() if name not in ties]
    nbytes = sum(tensor.nbytes for tensor in distinct)
    entries: dict[str, Entry] = {}
    with progress_bar("Reading", nbytes) as bar:
        for name, leaf in leaves.items():
            if name in ties:
                entries[name] = entries[ties[name]] | {"tied_to": ties[name]}
            elif name in tensors:
                entries[name] = {"dtype": leaf.dtype.name, "shape": list(leaf.shape), "bytes": leaf.nbytes}
                entries[name] |= _count_non_finite(leaf) if scan else {}
                bar.update(leaf.nbytes)
            else:
                entries[name] = {"value": describe(leaf)}
    return {
        "file": file,
        "format": outline.format,
        "tensors": len(tensors),
        "elements": sum(math.prod(tensor.shape) for tensor in distinct),
        "bytes": nbytes,
        "metadata": outline.metadata,
        "unknown_classes": outline.unknown,
        "entries": entries,
    }


def _count_non_finite(tensor: LazyTensor) -> dict[str, int]:
    counts = {"nan": 0, "inf": 0}
    for piece in pieces(tensor):
        if not np.isfinite(piece).all():
            counts["nan"] += int(np.isnan(piece).sum())
            counts["inf"] += int(np.isinf(piece).sum())
    return counts


def _render(summary: dict[str, Any], depth: int) -> Iterator[str]:
    totals = f"{summary['tensors']:,} tensors, {summary['elements']:,} elements, {size_text(summary['bytes'])}"
    yield f"{summary['file']}: {summary['format']}; {totals}"
    rows = list(_tree([(name.split("."), entry) for name, entry in summary["entries"].items()], "", depth))
    width = min(max((len(label) for label, _ in rows), default=0), 60)
    for label, detail in rows:
        yield f"{label:{width}}  {detail}".rstrip()
    for key, text in summary["metadata"].items():
        yield f"Metadata: {key} = {describe(text)}"
    if summary["unknown_classes"]:
        yield f"Named but not imported, and refused by load unless allowed: {', '.join(summary['unknown_classes'])}"
    if flagged := sum(bool(entry.get("nan") or entry.get("inf")) for entry in summary["entries"].values()):
        yield f"Tensors with NaN or inf: {flagged}"


def _tree(items: list[tuple[list[str], Entry]], indent: str, depth: int) -> Iterator[tuple[str, str]]:
    """Yield a label and a description for each row. A branch with one leaf takes one row."""
    branches = defaultdict(list)
    for path, entry in items:
        branches[path[0] if path else ""].append((path[1:], entry))
    for number, (name, members) in enumerate(branches.items(), 1):
        fork, stem = ("`- ", "   ") if number == len(branches) else ("|- ", "|  ")
        if len(members) == 1:
            path, entry = members[0]
            yield indent + fork + ".".join([name, *path]), _leaf_text(entry)
            continue
        entries = [entry for _, entry in members]
        nbytes = sum(entry.get("bytes", 0) for entry in entries if "tied_to" not in entry)
        yield (
            indent + fork + name,
            f"{len(entries)} entries, {size_text(nbytes)}{_flags(entries) if depth == 1 else ''}",
        )
        if depth > 1:
            yield from _tree(members, indent + stem, depth - 1)


def _leaf_text(entry: Entry) -> str:
    if "value" in entry:
        return entry["value"]
    size = f"tied to {entry['tied_to']}" if "tied_to" in entry else size_text(entry["bytes"])
    return f"{entry['dtype']} {entry['shape']}  {size}{_flags([entry])}"


def _flags(entries: list[Entry]) -> str:
    counts = {label: sum(entry.get(label.lower(), 0) for entry in entries) for label in ("NaN", "inf")}
    return "".join(f"  !! {count:,} {label}" for label, count in counts.items() if count)
