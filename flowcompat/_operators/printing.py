"""A tensor as text, laid out as torch does it."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from flowcompat._core import dtypes
from flowcompat._core.backend import QUIET, Array
from flowcompat._core.dispatch import composite
from flowcompat._core.state import setting
from flowcompat._core.tensor import PLAIN, Tensor
from flowcompat._operators.conversion import host_array


@dataclasses.dataclass
class PrintOptions:
    precision: int = 4
    threshold: float = 1000
    edgeitems: int = 3
    linewidth: int = 80
    sci_mode: bool | None = None


OPTIONS = PrintOptions()
_PROFILES = {"default": PrintOptions(), "short": PrintOptions(2, 1000, 2), "full": PrintOptions(threshold=math.inf)}


@composite("torch")
def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """Choose how tensors are printed. A profile ("default", "short" or "full") sets all that is not given."""
    if profile is not None:
        if profile not in _PROFILES:
            raise ValueError(f"profile must be one of {', '.join(_PROFILES)}, but got {profile!r}")
        vars(OPTIONS).update(vars(_PROFILES[profile]))
    given = {"precision": precision, "threshold": threshold, "edgeitems": edgeitems, "linewidth": linewidth}
    vars(OPTIONS).update({name: value for name, value in given.items() if value is not None}, sci_mode=sci_mode)


class _Style:
    """One notation and one width, for all the real numbers that are shown."""

    def __init__(self, values: Array) -> None:
        self.pattern = self.finite_suffix = ""
        if values.dtype.kind == "f":
            values = values[np.isfinite(values) & (values != 0)].astype(np.float64)
            self._choose_notation(values)
        self.width = max((len(self.text(value)) for value in values.ravel().tolist()), default=1)

    def _choose_notation(self, values: Array) -> None:
        whole, scientific = bool((values == np.ceil(values)).all()), OPTIONS.sci_mode
        if scientific is None and values.size:
            least, most = abs(values).min(), abs(values).max()
            scientific = most / least > 1000 or most > 1e8 or least < 1e-4
        if whole and not (scientific and values.size):
            self.pattern, self.finite_suffix = ".0f", "."
        else:
            self.pattern = f".{OPTIONS.precision}{'e' if scientific else 'f'}"

    def text(self, value: Any) -> str:
        return format(value, self.pattern) + (self.finite_suffix if math.isfinite(value) else "")


class _Layout:
    """Nested brackets around the values. Along the dimensions in `cut`, dots stand for those between the edges."""

    def __init__(self, values: Array, cut: set[int]) -> None:
        self.cut, self.rank = cut, values.ndim
        self.real = _Style(values.real)
        self.imag = _Style(values.imag) if values.dtype.kind == "c" else None
        self.cell_width = self.real.width + 2 + (self.imag.width + 1 if self.imag else 0)

    def cell(self, value: Any) -> str:
        if self.imag is None:
            return self.real.text(value).rjust(self.real.width)
        imaginary = self.imag.text(value.imag)
        return f"{self.real.text(value.real).rjust(self.real.width)}{'' if imaginary[0] == '-' else '+'}{imaginary}j"

    def text(self, values: Any, dim: int, indent: int) -> str:
        if dim == self.rank:
            return self.cell(values)
        parts, innermost = [self.text(each, dim + 1, indent + 1) for each in values], dim == self.rank - 1
        if dim in self.cut:
            parts.insert(OPTIONS.edgeitems, " ..." if innermost and parts else "...")
        if innermost:
            count = max((OPTIONS.linewidth - indent) // self.cell_width, 1)
            parts = [", ".join(parts[start : start + count]) for start in range(0, len(parts), count)]
        separator = "," + "\n" * max(self.rank - 1 - dim, 1) + " " * (indent + 1)
        return f"[{separator.join(parts)}]"


def _contents(input: Tensor, indent: int) -> str:
    if input.is_meta or not input.numel():
        return "..." if input.is_meta else "[]"
    edge = OPTIONS.edgeitems
    cut = {dim for dim, size in enumerate(input.shape) if size > 2 * edge and input.numel() > OPTIONS.threshold}
    for dim in cut:
        input = input[(*[slice(None)] * dim, [*range(edge), *range(-edge, 0)])]
    values = host_array(input)
    return QUIET.copy().run(_Layout, values, cut).text(values.tolist(), 0, indent)


def _notes(input: Tensor) -> list[str]:
    """What is said after the values, because it cannot be told from them."""
    notes, default = [], dtypes.get_default_dtype()
    if not input.is_cpu:
        notes.append(f"device='{input.device}'")
    if input.is_meta or (not input.numel() and input.ndim != 1):
        notes.append(f"size={tuple(input.shape)}")
    evident = [default]
    if input.numel() and not input.is_meta:
        evident += [dtypes.int64, dtypes.bool_, dtypes.complex128 if default is dtypes.float64 else dtypes.complex64]
    if input.dtype not in evident:
        notes.append(f"dtype={input.dtype}")
    try:
        node = input.grad_fn and type(input.grad_fn).__name__
    except RuntimeError:  # a view whose history can no longer be told
        node = "Invalid"
    if input.requires_grad:
        notes.append(f"grad_fn=<{node}>" if node else "requires_grad=True")
    return notes


@composite("Tensor")
def __repr__(input: Tensor, *, tensor_contents: str | None = None) -> str:
    is_plain = type(input) in PLAIN
    opening = "tensor(" if is_plain else f"{type(input).__name__}("
    with setting(handlers=False, autocast=None):
        text = opening + (_contents(input.detach(), len(opening)) if tensor_contents is None else tensor_contents)
        notes = _notes(input)
    slack = 2  # torch counts the last line of values as this much longer than it is
    for note in notes:
        if len(text.rpartition("\n")[2]) + slack + len(note) + 2 > OPTIONS.linewidth:
            text, slack = f"{text},\n{' ' * len(opening)}{note}", 0
        else:
            text = f"{text}, {note}"
    return f"{text})"
