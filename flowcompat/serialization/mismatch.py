"""The words for a checkpoint that does not fit a model."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from flowcompat.serialization.diagnosis import Diagnosis, diagnose
from flowcompat.serialization.rules import LayoutRule, Rule, Select, Shape

MAX_LISTED = 12
_INDEX = re.compile(r"(?<![^.])\d{1,9}(?![^.])")


def explain(
    expected: Mapping[str, Any], given: Mapping[str, Any], missing: list[str], unexpected: list[str], errors: list[str]
) -> str:
    """Return the lines that follow "Error(s) in loading state_dict for X:", each indented by a tab."""
    # Keys that a layer's own loading hook has supplied or consumed are not part of the problem.
    absent, extra = set(missing), set(unexpected)
    wanted = {key: value for key, value in expected.items() if key in given or key in absent}
    offered = dict(given)
    if missing:
        wanted |= {key: value for key, value in expected.items() if key.endswith("num_batches_tracked")}
    else:
        offered = {key: value for key, value in offered.items() if key in wanted or key in extra}
    diagnosis = diagnose(wanted, offered)
    diagnosis.missing = [key for key in diagnosis.missing if key in absent]
    return "\n\t".join([*describe_faults(missing, unexpected, errors), *advise(diagnosis, "state_dict")])


def describe_faults(missing: Sequence[str], unexpected: Sequence[str], errors: Sequence[str]) -> list[str]:
    """State what does not fit, in the words that callers match on."""
    lines = []
    if missing:
        lines.append(f"Missing key(s) in state_dict: {group_keys(missing)}. ")
    if unexpected:
        lines.append(f"Unexpected key(s) in state_dict: {group_keys(unexpected)}. ")
    return lines + _abridged(errors)


def advise(diagnosis: Diagnosis, source: str, applied: Sequence[Rule] = ()) -> list[str]:
    """Give the causes, then the call that would load `source` (an expression) after the rules already `applied`."""
    reasons = _abridged([finding.reason for finding in diagnosis.findings])
    reasons += _abridged([_which_axis(key, *shapes) for key, shapes in diagnosis.mismatched.items()])
    if not diagnosis.matched:
        reasons.append("No key of the checkpoint matches the model, so it seems to be another model's.")
        return [*_bulleted(reasons), "To see what a file holds, run: porttool inspect FILE"]
    qualifier = "Even so, the" if diagnosis.findings else "The"
    if diagnosis.missing:
        keys = group_keys(diagnosis.missing) if diagnosis.findings else "the missing keys"
        reasons.append(f"{qualifier} checkpoint has nothing for {keys}, which would keep their present values.")
    if diagnosis.unexpected:
        keys = group_keys(diagnosis.unexpected) if diagnosis.findings else "the unexpected keys"
        reasons.append(f"{qualifier} model has no place for {keys}, which would be left out.")
    if not reasons:
        return []
    partial = diagnosis.missing or diagnosis.unexpected or diagnosis.mismatched
    return [*_bulleted(reasons), f"To load {'the rest' if partial else 'it'}: {_call(diagnosis, source, applied)}"]


def _bulleted(reasons: list[str]) -> list[str]:
    return ["Diagnosis:", *(f"- {reason}" for reason in reasons)]


def _abridged(lines: Sequence[str]) -> list[str]:
    if len(lines) <= MAX_LISTED:
        return list(lines)
    return [*lines[: MAX_LISTED // 2], f"... and {len(lines) - MAX_LISTED // 2} more like these."]


def _which_axis(key: str, found: Shape, target: Shape) -> str:
    if len(found) != len(target):
        return f'"{key}" has {len(found)} axes in the checkpoint and {len(target)} in the model.'
    axes = [
        f"axis {axis} is {theirs} in the checkpoint and {ours} in the model"
        for axis, (theirs, ours) in enumerate(zip(found, target))
        if theirs != ours
    ]
    hint = " (another number of classes, tokens or output channels)" if found[1:] == target[1:] else ""
    return f'"{key}": {"; ".join(axes)}{hint}.'


def _call(diagnosis: Diagnosis, source: str, applied: Sequence[Rule]) -> str:
    rules = [*applied, *_merge_layers([finding.rule for finding in diagnosis.findings])]
    options = ", strict=False" if diagnosis.missing or diagnosis.unexpected else ""
    entries = [json.dumps(rule.entry, ensure_ascii=False) for rule in rules if isinstance(rule, Select)]
    if source == "state_dict" and len(entries) == len(rules) and not diagnosis.mismatched:
        return f"model.load_state_dict({source}{''.join(f'[{entry}]' for entry in entries)}{options})"
    if diagnosis.mismatched:
        options += ", skip_mismatched=True"
    return f"converters.load_into(model, {source}{f', rules={rules}' if rules else ''}{options})"


def _merge_layers(rules: list[Rule]) -> list[Rule]:
    """Name a long run of per-tensor rules by what follows the layer's index."""
    if len(rules) <= MAX_LISTED:
        return rules
    merged = [
        type(rule)(_INDEX.split(rule.key)[-1].lstrip(".") or rule.key)
        if isinstance(rule, LayoutRule) and "." in _INDEX.split(rule.key)[-1].lstrip(".")
        else rule
        for rule in rules
    ]
    return list(dict.fromkeys(merged))


def group_keys(keys: Iterable[object]) -> str:
    """Quote a few keys in full. Fold many by layer index or, if that is not enough, by their first segments."""
    names = [str(key) for key in keys]
    if len(names) <= MAX_LISTED:
        return ", ".join(f'"{name}"' for name in names)
    deepest = max(name.count(".") for name in names)
    for depth in range(min(deepest, 16) + 1, 0, -1):
        groups = defaultdict(list)
        for name in names:
            segments = name.split(".")
            head = ".".join(segments[:depth]) + (".*" if len(segments) > depth else "")
            groups[tuple(_INDEX.split(head))].append(name)
        if len(groups) <= MAX_LISTED:
            break
    listed = [_describe_group(pieces, members) for pieces, members in list(groups.items())[:MAX_LISTED]]
    if len(groups) > MAX_LISTED:
        listed.append("...")
    return f"{', '.join(listed)} ({len(names)} keys in all)"


def _describe_group(pieces: tuple[str, ...], members: list[str]) -> str:
    if len(members) == 1:
        return f'"{members[0]}"'
    columns = zip(*(_INDEX.findall(member) for member in members))
    pattern = pieces[0] + "".join(_ranges(column) + piece for piece, column in zip(pieces[1:], columns))
    return f'"{pattern}" ({len(members)})'


def _ranges(indices: Iterable[str]) -> str:
    numbers = sorted({int(index) for index in indices})
    if len(numbers) == 1:
        return str(numbers[0])
    if numbers[-1] - numbers[0] + 1 == len(numbers):
        return f"{{{numbers[0]}..{numbers[-1]}}}"
    shown = numbers if len(numbers) <= 5 else [*numbers[:3], "...", numbers[-1]]
    return "{" + ",".join(map(str, shown)) + "}"
