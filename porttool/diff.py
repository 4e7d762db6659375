"""`porttool diff`: compare two checkpoints, whatever their formats."""

from __future__ import annotations

import json
import math
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import click
import numpy as np

from flowcompat.serialization.diagnosis import diagnose
from flowcompat.serialization.mismatch import group_keys
from flowcompat.serialization.outline import flatten, open_outline
from flowcompat.serialization.rules import LayoutRule
from flowcompat.serialization.stored import LazyTensor
from porttool.checkpoints import describe, json_option, pieces, plain_errors, printable, progress_bar

Change = dict[str, Any]


@click.command()
@click.argument("a", type=click.Path())
@click.argument("b", type=click.Path())
@click.option("--atol", type=click.FloatRange(0), default=0.0, help="Values this close count as equal.")
@click.option("--rtol", type=click.FloatRange(0), default=0.0, help="The same, as a fraction of the value in B.")
@json_option
def diff(a: str, b: str, atol: float, rtol: float, as_json: bool) -> None:
    """Compare the names, shapes, dtypes and values in two checkpoints.

    The status is 0 if they agree, 1 if they differ and 2 if one cannot be read. NaN equals NaN.
    """
    with plain_errors(), open_outline(a) as first, open_outline(b) as second:
        result = _compare(flatten(first.contents), flatten(second.contents), atol, rtol)
    click.echo(json.dumps(result, indent=2) if as_json else "\n".join(map(printable, _render(result, a, b))))
    click.get_current_context().exit(0 if result["equal"] else 1)


def _compare(first: Mapping[str, Any], second: Mapping[str, Any], atol: float, rtol: float) -> dict[str, Any]:
    common = [name for name in first if name in second]
    sizes = {name: first[name].nbytes if isinstance(first[name], LazyTensor) else 0 for name in common}
    changed = {}
    with progress_bar("Comparing", sum(sizes.values())) as bar:
        for name in common:
            if change := _change(first[name], second[name], atol, rtol):
                changed[name] = change
            bar.update(sizes[name])
    only_first = [name for name in first if name not in second]
    only_second = [name for name in second if name not in first]
    findings = diagnose(second, first).findings if only_first and only_second else []
    return {
        "equal": not (changed or only_first or only_second),
        "same": len(common) - len(changed),
        "only_in_a": only_first,
        "only_in_b": only_second,
        "changed": changed,
        "rules_from_a_to_b": [repr(finding.rule) for finding in findings if not isinstance(finding.rule, LayoutRule)],
    }


def _change(first: Any, second: Any, atol: float, rtol: float) -> Change | None:
    change: Change = {"a": describe(first), "b": describe(second)}
    if not (isinstance(first, LazyTensor) and isinstance(second, LazyTensor)):
        return None if _same_value(first, second) else change
    if first.shape != second.shape:
        return change
    change |= _compare_values(first, second, atol, rtol)
    return change if change["differing"] or first.dtype != second.dtype else None


def _same_value(first: Any, second: Any) -> bool:
    if type(first) is not type(second) or describe(first) != describe(second):
        return isinstance(first, (set, frozenset)) and first == second
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second, equal_nan=first.dtype.kind in "fc" and second.dtype.kind in "fc")
    # Equal pickles cover what == cannot: NaN, and the stand-ins for classes that were not imported.
    return (first == second) is True or pickle.dumps(first) == pickle.dumps(second)


def _compare_values(first: LazyTensor, second: LazyTensor, atol: float, rtol: float) -> Change:
    differing, non_finite, largest = 0, 0, 0.0
    for ours, theirs in zip(pieces(first), pieces(second)):
        unequal = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
        wide = np.result_type(ours, theirs, np.float64)
        ours, theirs = ours[unequal].astype(wide), theirs[unequal].astype(wide)
        finite = np.isfinite(ours) & np.isfinite(theirs)
        with np.errstate(over="ignore"):
            gaps = np.abs(ours[finite] - theirs[finite])
        # With no tolerance every unequal value counts, even integers too large for a float to tell apart.
        differing += int((gaps > atol + rtol * np.abs(theirs[finite])).sum()) if atol or rtol else gaps.size
        non_finite += int((~finite).sum())
        largest = max(largest, float(np.nan_to_num(gaps.max(initial=0))))
    return {
        "elements": math.prod(first.shape),
        "differing": differing + non_finite,
        "non_finite": non_finite,
        "max_abs_diff": largest,
    }


def _render(result: dict[str, Any], a: str, b: str) -> Iterator[str]:
    for path, names in ((a, result["only_in_a"]), (b, result["only_in_b"])):
        if names:
            yield f"Only in {path}: {group_keys(names)}"
    if result["rules_from_a_to_b"]:
        yield f"More names would match after: {', '.join(result['rules_from_a_to_b'])}"
    for name, change in result["changed"].items():
        details = [f"{change['a']} -> {change['b']}"] if change["a"] != change["b"] else []
        if change.get("differing"):
            count = f"{change['differing']:,} of {change['elements']:,}"
            details.append(f"{count} values differ, by up to {change['max_abs_diff']:.3g}")
        if change.get("non_finite"):
            details.append(f"{change['non_finite']:,} of them involve NaN or inf")
        yield f"{name}: {'; '.join(details) or 'the contents differ'}"
    if result["equal"]:
        yield f"No differences in {result['same']:,} entries."
    else:
        unpaired = len(result["only_in_a"]) + len(result["only_in_b"])
        yield f"{result['same']:,} same, {len(result['changed']):,} changed, {unpaired:,} in one file only."
