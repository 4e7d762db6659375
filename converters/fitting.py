"""Load a checkpoint into a model whose names or layouts differ: plan first, then write."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import flowcompat as flow
from converters import stable_diffusion
from flowcompat.serialization.diagnosis import Finding, diagnose, shapes_of
from flowcompat.serialization.mismatch import advise, describe_faults
from flowcompat.serialization.outline import materialize, open_outline
from flowcompat.serialization.rules import (
    LayoutRule,
    Reshape,
    Rule,
    Select,
    Shape,
    Transpose,
    is_transposed,
    renamed,
    same_but_for_ones,
)
from flowcompat.serialization.source import FileLike
from flowcompat.serialization.stored import LazyTensor

Checkpoint = FileLike | Mapping[str, Any]


@dataclass
class Report:
    """What `load_into` did, or would have done. Keys are the model's, except in `unexpected` and `ignored`."""

    rules: list[Rule] = field(default_factory=list)
    loaded: list[str] = field(default_factory=list)
    renamed: dict[str, str] = field(default_factory=dict)  # from the checkpoint's key
    cast: dict[str, tuple[flow.dtype, flow.dtype]] = field(default_factory=dict)  # checkpoint's, then model's
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)  # buffers that the model computes and no longer saves
    mismatched: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)  # checkpoint's, then model's
    suggestions: list[Finding] = field(default_factory=list)  # rules that might fit more, but were not applied

    @property
    def complete(self) -> bool:
        """Whether the checkpoint and the model matched in full."""
        return not (self.missing or self.unexpected or self.mismatched)


class MismatchError(RuntimeError):
    """A checkpoint does not fit, and the model is as it was. `report` has the details."""

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report


@dataclass
class Plan:
    """A checked load: the values to write into a model, all read already."""

    model: flow.nn.Module
    values: dict[str, Any]
    report: Report


def load_into(
    model: flow.nn.Module,
    source: Checkpoint,
    rules: Iterable[Rule] | None = None,
    *,
    strict: bool = True,
    skip_mismatched: bool = False,
    variant: str | None = None,
    dry_run: bool = False,
) -> Report:
    """Load a file, folder or dict through `rules`, or else through those that are certain. All or nothing."""
    with opened(source, variant) as contents:
        plan = make_plan(model, contents, rules, strict=strict, skip_mismatched=skip_mismatched)
    if not dry_run:
        carry_out([plan])
    return plan.report


def suggest_rules(model: flow.nn.Module, source: Checkpoint, *, variant: str | None = None) -> list[Finding]:
    """Return the rules that would make `source` fit, guesses included, each with its reason."""
    expected = model.state_dict()
    with opened(source, variant) as contents:
        return diagnose(expected, _in_model_layout(contents, expected)).findings


def apply_rules(state: Mapping[str, Any], rules: Iterable[Rule], model: flow.nn.Module | None = None) -> dict[str, Any]:
    """Return a new state dict. `Transpose` and `Reshape` aim at the shapes of `model`, and so need one."""
    return _apply(state, _checked(rules), {} if model is None else shapes_of(model.state_dict()))[0]


@contextmanager
def opened(source: Checkpoint, variant: str | None = None) -> Iterator[Mapping[str, Any]]:
    """Yield a checkpoint's top-level dict, whose tensors may be unread."""
    if isinstance(source, Mapping):
        if variant is not None:
            raise ValueError("variant chooses among the files of a folder, but the source is a dict")
        yield source
        return
    with open_outline(source, variant) as outline:
        if not isinstance(outline.contents, Mapping):
            raise ValueError(f"{source!s} holds a single value, not named weights. Read it with load.")
        yield outline.contents


def _checked(rules: Iterable[Rule]) -> list[Rule]:
    listed = [rules] if isinstance(rules, Rule) else list(rules)
    for rule in listed:
        if not isinstance(rule, Rule):
            raise TypeError(f'rules holds {rule!r}, which is not a rule such as converters.Rename("old", "new")')
    return list(dict.fromkeys(listed))


def _in_model_layout(contents: Mapping[str, Any], expected: Mapping[str, Any]) -> Mapping[str, Any]:
    """Split an original Stable Diffusion file into diffusers' components, unless the model has the original names."""
    state = stable_diffusion.find_state(contents)
    if state is None or stable_diffusion.has_original_names(expected):
        return contents
    return stable_diffusion.to_components(state)


def _apply(
    state: Mapping[str, Any], rules: Sequence[Rule], wanted: Mapping[str, Shape | None]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the new state, and the old name of each of its keys."""
    for rule in rules:
        while isinstance(rule, Select) and isinstance(state.get(rule.entry), Mapping):
            if state[rule.entry] is state:
                break
            state = state[rule.entry]
    result: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for old, value in state.items():
        key = renamed(str(old), rules, wanted)
        if key in result:
            raise MismatchError(f'The rules turn both "{origins[key]}" and "{old}" into "{key}".')
        result[key], origins[key] = value, old
    shapes = shapes_of(result)
    changed: set[str] = set()
    for rule in rules:
        if not isinstance(rule, LayoutRule):
            continue
        keys = [key for key in wanted if rule.covers(key)]
        if not keys:
            raise ValueError(f"{rule!r} names no key of the model.")
        for key in keys:
            found, target = shapes.get(key), wanted[key]
            if found is None or target is None or key in changed:
                continue
            if isinstance(rule, Transpose) and is_transposed(found, target):
                result[key] = result[key].t()
                changed.add(key)
            elif isinstance(rule, Reshape) and found != target and same_but_for_ones(found, target):
                result[key] = result[key].reshape(target)
                changed.add(key)
    return result, origins


def _certain_rules(findings: list[Finding]) -> list[Rule]:
    # A rule that follows a guessed name is no surer than the guess.
    usable = itertools.takewhile(lambda finding: finding.certain or isinstance(finding.rule, LayoutRule), findings)
    return [finding.rule for finding in usable if finding.certain]


def make_plan(
    model: flow.nn.Module,
    contents: Mapping[str, Any],
    rules: Iterable[Rule] | None,
    *,
    strict: bool,
    skip_mismatched: bool,
) -> Plan:
    """Match a checkpoint to a model and read what is needed, or raise. The model is not touched."""
    expected = model.state_dict(keep_vars=True)
    contents = _in_model_layout(contents, expected)
    report = Report(_certain_rules(diagnose(expected, contents).findings) if rules is None else _checked(rules))
    state, origins = _apply(contents, report.rules, shapes_of(expected))
    report.renamed = {old: key for key, old in origins.items() if old != key and key in expected}
    computed = {name for name, _ in model.named_buffers(remove_duplicate=False)} - expected.keys()
    report.ignored = [origins[key] for key in state if key in computed]
    state = {key: value for key, value in state.items() if key not in computed}
    state = _with_tied_keys(state, expected)
    report.unexpected = [origins[key] for key in state if key not in expected]
    # Batch norm's step count is absent from older files, and torch loads those without complaint.
    expected = {key: value for key, value in expected.items() if key in state or "num_batches_tracked" not in key}
    report.missing = [key for key in expected if key not in state]
    errors = _check_values(state, expected, report)
    diagnosis = diagnose(expected, state)
    report.suggestions = diagnosis.findings
    if not skip_mismatched:
        errors += [
            f"size mismatch for {key}: copying a param with shape {flow.Size(found)} from checkpoint, "
            f"the shape in current model is {flow.Size(target)}."
            for key, (found, target) in report.mismatched.items()
        ]
    values: dict[str, Any] = {}
    fits = not (strict and (report.missing or report.unexpected)) and (report.loaded or not expected)
    if fits and not errors:
        done: dict[Hashable, Any] = {}
        values = {key: materialize(state[key], done) for key in report.loaded}
        errors = _tie_conflicts(values, expected)
    if errors or not fits:
        lines = describe_faults(report.missing, report.unexpected, errors) + advise(diagnosis, "source", report.rules)
        heading = f"Error(s) in loading state_dict for {type(model).__name__}:"
        raise MismatchError("\n\t".join([heading, *lines]), report)
    return Plan(model, values, report)


def _with_tied_keys(state: dict[str, Any], expected: Mapping[str, Any]) -> dict[str, Any]:
    """Give every name of a shared parameter the value that the checkpoint has under any one of them."""
    given = {id(value): state[key] for key, value in expected.items() if key in state and flow.is_tensor(value)}
    return {key: given[id(value)] for key, value in expected.items() if id(value) in given} | state


def _check_values(state: Mapping[str, Any], expected: Mapping[str, Any], report: Report) -> list[str]:
    """Sort the keys that both sides have into loaded and mismatched, and return what no option can excuse."""
    errors = []
    shapes = shapes_of(expected)
    for key, target in expected.items():
        if key not in state:
            continue
        value, shape = state[key], shapes[key]
        if not isinstance(target, flow.Tensor) or key.endswith("_extra_state"):
            report.loaded.append(key)
        elif not isinstance(value, (flow.Tensor, LazyTensor)):
            errors.append(f'"{key}" is a {type(value).__name__} in the checkpoint, not a tensor.')
        elif getattr(value, "is_meta", False):
            errors.append(f'"{key}" is a meta tensor in the checkpoint, so it has no values.')
        elif shape is not None and tuple(value.shape) != shape:
            report.mismatched[key] = (tuple(value.shape), shape)
        elif not flow.can_cast(value.dtype, target.dtype):
            errors.append(f'"{key}" is {value.dtype} in the checkpoint, which the model\'s {target.dtype} cannot hold.')
        else:
            report.loaded.append(key)
            if value.dtype != target.dtype:
                report.cast[key] = (value.dtype, target.dtype)
    return errors


def _tie_conflicts(values: Mapping[str, Any], expected: Mapping[str, Any]) -> list[str]:
    errors = []
    first: dict[int, str] = {}
    for key, value in values.items():
        other = first.setdefault(id(expected[key]), key)
        if isinstance(expected[key], flow.Tensor) and values[other] is not value and not values[other].equal(value):
            errors.append(f'"{other}" and "{key}" are one tensor in the model, but differ in the checkpoint.')
    return errors


def carry_out(plans: Sequence[Plan]) -> None:
    """Write the plans. If a model's own loading code fails, put back what was there."""
    undoable = any(_has_loading_code(plan.model) for plan in plans)
    undo = [_snapshot(plan.model) for plan in plans] if undoable else []
    try:
        for plan in plans:
            _write(plan)
    except BaseException:
        for restore in undo:
            restore()
        raise


def _has_loading_code(model: flow.nn.Module) -> bool:
    """Whether code that the plan could not check will run, which is worth the memory of a copy."""
    for module in model.modules():
        methods = (type(module)._load_from_state_dict, type(module).set_extra_state, type(module).load_state_dict)
        if any(not method.__module__.startswith("flowcompat.") for method in methods):
            return True
        if module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks:
            return True
    return False


def _snapshot(model: flow.nn.Module) -> Callable[[], None]:
    tensors = [(tensor, tensor.detach().clone()) for tensor in (*model.parameters(), *model.buffers())]
    extras = [
        (module, copy.deepcopy(module.get_extra_state()))
        for module in model.modules()
        if type(module).get_extra_state is not flow.nn.Module.get_extra_state
    ]

    def restore() -> None:
        for tensor, saved in tensors:
            tensor.detach().copy_(saved)
        for module, extra in extras:
            module.set_extra_state(extra)

    return restore


def _write(plan: Plan) -> None:
    targets = plan.model.state_dict(keep_vars=True)
    empty = {key: targets[key] for key in plan.values if getattr(targets[key], "is_meta", False)}
    if not empty:
        plan.model.load_state_dict(plan.values, strict=False)
        return
    # A model built on the meta device has no memory to copy into, so it takes the tensors themselves.
    made: dict[int, flow.Tensor] = {}
    for key, target in targets.items():
        if key in plan.values and isinstance(target, flow.Tensor) and id(target) not in made:
            value = plan.values[key].detach()
            value = value.to(value.device if target.is_meta else target.device, target.dtype)
            is_parameter = isinstance(target, flow.nn.Parameter)
            made[id(target)] = flow.nn.Parameter(value, target.requires_grad) if is_parameter else value
    values = {key: made.get(id(targets[key]), value) for key, value in plan.values.items()}
    plan.model.load_state_dict(values, strict=False, assign=True)
