"""Work out, from names and shapes alone, which rules would make a checkpoint fit a model."""

from __future__ import annotations

import difflib
import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from flowcompat.serialization.rules import (
    AddPrefix,
    DropSegment,
    Rename,
    Reshape,
    Rule,
    Select,
    Shape,
    StripPrefix,
    Transpose,
    is_transposed,
    same_but_for_ones,
)

Shapes = dict[str, Shape | None]  # None stands for a value that is not a tensor

# Entries that conventionally hold a training checkpoint's weights, the likeliest first.
WEIGHT_ENTRIES = ("state_dict", "model_state_dict", "model", "module", "net", "network", "weights", "params")
WRAPPERS = {
    "module": "DataParallel or DistributedDataParallel",
    "_orig_mod": "torch.compile",
    "_checkpoint_wrapped_module": "activation checkpointing",
    "_fsdp_wrapped_module": "FullyShardedDataParallel",
}
OLD_ATTENTION_NAMES = (
    Rename("query", "to_q"),
    Rename("key", "to_k"),
    Rename("value", "to_v"),
    Rename("proj_attn", "to_out.0"),
)
_FORWARD_RENAMES = (
    *OLD_ATTENTION_NAMES,
    Rename("gamma", "weight"),
    Rename("beta", "bias"),
    Rename("weight_g", "parametrizations.weight.original0"),
    Rename("weight_v", "parametrizations.weight.original1"),
)
_KNOWN_RENAMES = (*_FORWARD_RENAMES, *(Rename(rule.new, rule.old) for rule in _FORWARD_RENAMES))
_MAX_NAME_RULES = 16
_SAMPLED_KEYS = 6
_MAX_ENTRY_DEPTH = 3


@dataclass(frozen=True)
class Finding:
    """A rule, the reason for it, and whether it is sure enough to apply unasked."""

    rule: Rule
    reason: str
    certain: bool = True


@dataclass
class Diagnosis:
    """The rules found, and what would still not fit after all of them."""

    findings: list[Finding] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    mismatched: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)  # checkpoint's, then model's
    matched: int = 0


def shapes_of(state: Mapping[Any, Any]) -> Shapes:
    """Return the shape of each entry."""
    return {str(key): _shape_of(value) for key, value in state.items()}


def _shape_of(value: Any) -> Shape | None:
    try:
        return tuple(value.shape)
    except (AttributeError, RuntimeError, TypeError):  # a lazy layer's parameter raises RuntimeError
        return None


def diagnose(expected: Mapping[str, Any], given: Mapping[Any, Any]) -> Diagnosis:
    """Compare a model's state with a checkpoint."""
    wanted = shapes_of(expected)
    findings, given = _find_entry(wanted, given)
    have = shapes_of(given)
    sure = (list(findings), have)
    for _ in range(_MAX_NAME_RULES):
        finding = next(_name_findings(wanted, have), None)
        if finding is None:
            break
        findings.append(finding)
        have = {finding.rule.rename(key, wanted): shape for key, shape in have.items()}
        if all(finding.certain for finding in findings):
            sure = (list(findings), have)
    if 2 * len(wanted.keys() & have.keys()) < min(len(wanted), len(have)):
        findings, have = sure  # guesses that explain so little are coincidences between unrelated models
    result = Diagnosis(findings, matched=len(wanted.keys() & have.keys()))
    result.missing = [key for key in wanted if key not in have]
    result.unexpected = [key for key in have if key not in wanted]
    _compare_shapes(wanted, have, result)
    return result


def _nested_states(state: Mapping[Any, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in state.items():
        if isinstance(key, str) and key.strip(".") and isinstance(value, Mapping):
            yield (*path, key), value
            if len(path) + 1 < _MAX_ENTRY_DEPTH:
                yield from _nested_states(value, (*path, key))


def _find_entry(wanted: Shapes, given: Mapping[Any, Any]) -> tuple[list[Finding], Mapping[Any, Any]]:
    """Find the nested dict that looks most like the model, whatever its keys' prefixes."""
    if any(key in wanted for key in given):
        return [], given
    model_shapes = Counter(shape for shape in wanted.values() if shape is not None)

    def likeness(state: Mapping[Any, Any]) -> tuple[int, int]:
        shapes = Counter(shape for shape in shapes_of(state).values() if shape is not None)
        return (shapes & model_shapes).total() + sum(key in wanted for key in state), min(shapes.total(), 1)

    scored = [(likeness(state), path, state) for path, state in _nested_states(given)]
    best = max((score for score, _, _ in scored), default=(0, 0))
    if best <= likeness(given):
        return [], given
    rivals = [(path, state) for score, path, state in scored if score == best]
    conventional = [(path, state) for path, state in rivals if path[-1] in WEIGHT_ENTRIES]
    path, state = (conventional or rivals)[0]
    findings = [Finding(Select(entry), f'The weights are nested under "{entry}".') for entry in path]
    if len(rivals) > 1:
        others = ", ".join(f'"{other[-1]}"' for other, _ in rivals[:5] if other != path)
        reason = f"{findings[-1].reason} These fit as well: {others}."
        findings[-1] = Finding(findings[-1].rule, reason, certain=len(conventional) == 1)
    return findings, state


def _gain(rule: Rule, wanted: Shapes, have: Shapes) -> int:
    """Count the keys that a rule brings to match. One that merges keys or spoils a match gains nothing."""
    moved = {key: rule.rename(key, wanted) for key in have}
    if len(set(moved.values())) < len(moved):
        return 0
    if any(old in wanted and new != old for old, new in moved.items()):
        return 0
    return sum(old != new and new in wanted for old, new in moved.items())


def _name_findings(wanted: Shapes, have: Shapes) -> Iterator[Finding]:
    """Yield rules that would help, the surest first."""
    missing = [key for key in wanted if key not in have]
    unexpected = [key for key in have if key not in wanted]
    if not missing or not unexpected:
        return
    yield from _wrapper_findings(wanted, have, unexpected)
    yield from _prefix_findings(wanted, have, missing, unexpected)
    for rule in _KNOWN_RENAMES:
        if any(rule.old in key for key in unexpected) and _gain(rule, wanted, have):
            yield Finding(rule, f'Renamed between library versions: "{rule.old}" -> "{rule.new}".')
    yield from _guessed_findings(wanted, have, missing, unexpected)


def _wrapper_findings(wanted: Shapes, have: Shapes, unexpected: list[str]) -> Iterator[Finding]:
    for segment, origin in WRAPPERS.items():
        marked = [key for key in unexpected if f".{segment}." in f".{key}"]
        if not marked or any(f".{segment}." in f".{key}" for key in wanted):
            continue
        if len({DropSegment(segment).rename(key) for key in have}) < len(have):
            continue
        if any(f".{segment}." in key for key in marked):
            yield Finding(DropSegment(segment), f'Keys hold the extra segment "{segment}.", which {origin} adds.')
        else:
            yield Finding(StripPrefix(f"{segment}."), f'Keys start with the prefix "{segment}.", which {origin} adds.')


def _prefixes(longer: list[str], shorter: set[str]) -> Iterator[str]:
    """Yield each prefix whose removal turns a key of `longer` into one of `shorter`."""
    for key in longer:
        for position, character in enumerate(key):
            if character == "." and key[position + 1 :] in shorter and key[:position].strip("."):
                yield key[: position + 1]


def _prefix_findings(wanted: Shapes, have: Shapes, missing: list[str], unexpected: list[str]) -> Iterator[Finding]:
    votes: Counter[StripPrefix | AddPrefix] = Counter(map(StripPrefix, _prefixes(unexpected, set(missing))))
    votes.update(map(AddPrefix, _prefixes(missing, set(unexpected))))
    ranked = votes.most_common(2)
    if not ranked or not _gain(ranked[0][0], wanted, have):
        return
    rule, count = ranked[0]
    if isinstance(rule, StripPrefix):
        reason = f"The checkpoint's keys start with the prefix \"{rule.prefix}\", and the model's do not."
    else:
        reason = f"The model's keys start with the prefix \"{rule.prefix}\", and the checkpoint's do not."
    tied = len(ranked) > 1 and ranked[1][1] == count
    if tied:
        reason += f' The prefix "{ranked[1][0].prefix}" fits as well.'
    yield Finding(rule, reason, certain=not tied)


def _shared_length(first: list[str], second: list[str]) -> int:
    differences = (index for index, (ours, theirs) in enumerate(zip(first, second)) if ours != theirs)
    return next(differences, min(len(first), len(second)))


def _edit_between(old_key: str, new_key: str) -> tuple[str, str]:
    """Return the run of segments in which two keys differ, as each spells it."""
    old, new = old_key.split("."), new_key.split(".")
    head = _shared_length(old, new)
    tail = _shared_length(old[head:][::-1], new[head:][::-1])
    inserted = head + tail == len(old)
    numbered = all(segment.isdigit() for segment in old[head : len(old) - tail])
    # An insertion needs a neighbour to be found by, and a bare index would be found everywhere.
    if head and numbered:
        head -= 1
    elif inserted:
        tail -= 1
    return ".".join(old[head : len(old) - tail]), ".".join(new[head : len(new) - tail])


def _guessed_findings(wanted: Shapes, have: Shapes, missing: list[str], unexpected: list[str]) -> Iterator[Finding]:
    by_shape = defaultdict(list)
    for key in missing:
        by_shape[wanted[key]].append(key)
    leaves = {key.rpartition(".")[2] for key in wanted}
    candidates: dict[DropSegment | Rename, float] = {}
    for key in [key for key in unexpected if have[key] is not None and have[key] in by_shape][:_SAMPLED_KEYS]:
        leaf = key.rpartition(".")[2]
        alike = [other for other in by_shape[have[key]] if leaf not in leaves or other.rpartition(".")[2] == leaf]
        edits = [_edit_between(key, other) for other in alike]
        for old, new in heapq.nsmallest(4, edits, key=lambda edit: sum(f"{name}.".count(".") for name in edit if name)):
            if old.strip("."):
                rule = Rename(old, new) if new.strip(".") else DropSegment(old)
                candidates[rule] = difflib.SequenceMatcher(None, old, new).ratio()
    gains = {rule: _gain(rule, wanted, have) for rule in candidates}
    for rule in sorted(candidates, key=lambda rule: (gains[rule], candidates[rule]), reverse=True):
        if not gains[rule]:
            return
        if isinstance(rule, Rename):
            yield Finding(rule, f'Probably renamed, as the shapes agree: "{rule.old}" -> "{rule.new}".', certain=False)
        else:
            yield Finding(rule, f'Keys seem to hold the extra segment "{rule.segment}.".', certain=False)


def _compare_shapes(wanted: Shapes, have: Shapes, result: Diagnosis) -> None:
    # Shapes cannot show whether a square matrix was stored transposed along with the others.
    has_square = any(shape and is_transposed(shape, shape) and shape[0] > 1 for shape in wanted.values())
    for key, target in wanted.items():
        found = have.get(key)
        if found is None or target is None or found == target:
            continue
        shapes = f'"{key}" is {list(found)} in the checkpoint and {list(target)} in the model'
        if same_but_for_ones(found, target):
            pointwise = min(len(found), len(target)) == 2 and found[:2] == target[:2]
            cause = "a 1x1 convolution against a linear layer" if pointwise else "they differ only in axes of size 1"
            result.findings.append(Finding(Reshape(key), f"{shapes}: {cause}."))
        elif is_transposed(found, target):
            caution = " Square weights may be too, which shapes cannot show." if has_square else ""
            result.findings.append(Finding(Transpose(key), f"{shapes}: it is transposed.{caution}", not has_square))
        else:
            result.mismatched[key] = (found, target)
