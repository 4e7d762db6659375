"""Pairing two recordings, and saying where they part."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from porttool.compare.recording import INPUT, OUTPUT, OUTPUT_GRADIENT, PARAMETER_GRADIENT, Entry, Recording

# Above what another order of additions does to a deep model. Other dtypes have to be equal.
_RTOL = {"float64": 1e-8, "complex128": 1e-8, "float32": 2e-4, "complex64": 2e-4, "float16": 1e-2, "bfloat16": 5e-2}


@dataclass
class Row:
    """One entry beside its twin. `relative` is the error as a fraction of PyTorch's largest value."""

    entry: Entry
    differs: bool
    absolute: float = math.inf
    relative: float = math.inf
    mismatch: str = ""  # why the values cannot be compared

    @property
    def what(self) -> str:
        """Which of its module's tensors this is."""
        entry = self.entry
        part = f" of {entry.part}" if entry.kind == PARAMETER_GRADIENT else f" [{entry.part}]" if entry.part else ""
        return f"{entry.kind}{part}, call {entry.call}"

    @property
    def size(self) -> str:
        """The error, in words."""
        return self.mismatch or f"error {self.absolute:.3g}, or {self.relative:.3g} of the largest value"


def pair(reference: Recording, ours: Recording, rtol: float | None, atol: float | None) -> list[Row]:
    """A row for each tensor that can be compared, in the order in which PyTorch made them."""
    twins = {entry.key: (entry, values) for entry, values in zip(ours.entries, ours.sketches)}
    # A bias before a normalisation has a gradient of pure rounding noise, so a module's gradients share one scale.
    scales: dict[object, float] = defaultdict(float)
    for entry, values in zip(reference.entries, reference.sketches):
        scales[_group(entry)] = max(scales[_group(entry)], float(np.abs(values).max(initial=0)))
    rows, largest_gradient = [], 0.0
    for entry, values in zip(reference.entries, reference.sketches):
        scale, usual = scales[_group(entry)], _RTOL.get(entry.dtype, 0.0)
        # Where gradients cancel, what is left is the rounding of the larger ones earlier in the same backward pass.
        largest_gradient = 0.0 if entry.kind in (INPUT, OUTPUT) else max(largest_gradient, scale)
        noise = usual * max(1e-5, 1e-2 * largest_gradient)
        allowed = (noise if atol is None else atol) + (usual if rtol is None else rtol) * scale
        if entry.key in twins:
            rows.append(_compare(entry, values, *twins.pop(entry.key), scale, allowed))
        elif _must_have_twin(entry, ours):
            rows.append(Row(entry, True, mismatch="only PyTorch produced it"))
    extra = (entry for entry, _ in twins.values() if _must_have_twin(entry, reference))
    return rows + [Row(entry, True, mismatch="only flowcompat produced it") for entry in extra]


def describe(rows: list[Row], reference: Recording, ours: Recording) -> Iterator[str]:
    """The verdict, as lines."""
    differing = [row for row in rows if row.differs]
    modules = len({row.entry.module for row in rows})
    yield f"Compared {len(rows):,} tensors of {modules:,} modules on {reference.engine} and {ours.engine}."
    if reference.truncated:
        yield f"Only the first {reference.limit:,} tensors were recorded; --limit raises that."
    if differing:
        first = differing[0]
        yield f"First difference: {first.entry.module} ({first.entry.layer}), {first.what}: {first.size}."
        if first.entry.kind in (INPUT, OUTPUT_GRADIENT) and not first.mismatch.startswith("only"):
            side = "before" if first.entry.kind == INPUT else "after"
            yield f"The module was handed that, so look at the code that runs just {side} it."
        yield f"{len(differing) - 1:,} later tensors differ too."
    elif rows:
        yield f"No differences. The largest error is {max(row.absolute for row in rows):.3g}."
    if ours.failure:
        yield f"The program failed on flowcompat: {ours.failure}"


def _group(entry: Entry) -> object:
    return (entry.module, entry.call) if entry.kind == PARAMETER_GRADIENT else entry.key


def _must_have_twin(entry: Entry, other: Recording) -> bool:
    # Whether the hook on a view outlives a write to it is the engine's own affair.
    return entry.kind in (OUTPUT, PARAMETER_GRADIENT) and not other.truncated and not other.failure


def _compare(entry: Entry, values: np.ndarray, twin: Entry, ours: np.ndarray, scale: float, allowed: float) -> Row:
    if (entry.dtype, entry.shape) != (twin.dtype, twin.shape):
        return Row(entry, True, mismatch=f"{entry.dtype}{entry.shape} on PyTorch, {twin.dtype}{twin.shape} here")
    if entry.non_finite != twin.non_finite:
        return Row(entry, True, mismatch="NaN or inf stand in different places")
    error = float(np.abs(values.astype(np.float64) - ours).max(initial=0))
    return Row(entry, error > allowed, error, error / scale if scale else math.inf if error else 0.0)
