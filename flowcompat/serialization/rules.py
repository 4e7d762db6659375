"""Rules that turn a checkpoint's names and layouts into a model's. Applying one twice equals applying it once."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import cached_property

Shape = tuple[int, ...]


@dataclass(frozen=True, repr=False)
class Rule:
    """One step from what a checkpoint holds to what a model wants."""

    def __post_init__(self) -> None:
        for value in dataclasses.astuple(self):
            if not isinstance(value, str) or not value.strip("."):
                raise ValueError(f"{type(self).__name__} takes names that are not empty, but got {value!r}")

    def __repr__(self) -> str:
        arguments = ", ".join(json.dumps(value, ensure_ascii=False) for value in dataclasses.astuple(self))
        return f"converters.{type(self).__name__}({arguments})"

    def rename(self, key: str, wanted: Container[str] = ()) -> str:
        """Return the new name of `key`. `wanted` holds the model's keys."""
        return key


@dataclass(frozen=True, repr=False)
class Select(Rule):
    """Take the weights from one entry of a larger checkpoint, such as "state_dict"."""

    entry: str


@dataclass(frozen=True, repr=False)
class StripPrefix(Rule):
    """Remove leading segments. A repeated prefix goes until the key is one of the model's."""

    prefix: str

    def rename(self, key: str, wanted: Container[str] = ()) -> str:
        prefix = self.prefix.strip(".") + "."
        while key not in wanted and key.startswith(prefix):
            key = key.removeprefix(prefix)
        return key


@dataclass(frozen=True, repr=False)
class AddPrefix(Rule):
    """Put segments in front of every key that lacks them."""

    prefix: str

    def rename(self, key: str, wanted: Container[str] = ()) -> str:
        prefix = self.prefix.strip(".") + "."
        if key in wanted or (key.startswith(prefix) and prefix + key not in wanted):
            return key
        return prefix + key


@dataclass(frozen=True, repr=False)
class DropSegment(Rule):
    """Remove a segment, such as "_orig_mod", wherever it stands in a key."""

    segment: str

    def rename(self, key: str, wanted: Container[str] = ()) -> str:
        padded, segment = f".{key}", f".{self.segment.strip('.')}."
        while segment in padded:
            padded = padded.replace(segment, ".")
        return padded[1:]


@dataclass(frozen=True, repr=False)
class Rename(Rule):
    """Replace whole dot-separated segments, so that "k" to "to_k" leaves "to_k" and "mask" alone."""

    old: str
    new: str

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        # Matching the new name too keeps "to_out" from being found again inside "to_out.0".
        names = sorted((self.old.strip("."), self.new.strip(".")), key=len, reverse=True)
        return re.compile(rf"(?<![^.])(?:{'|'.join(map(re.escape, names))})(?![^.])")

    def rename(self, key: str, wanted: Container[str] = ()) -> str:
        new = self.new.strip(".")
        for _ in range(len(key) + 1):
            previous, key = key, self._pattern.sub(lambda _: new, key)
            if key == previous:
                return key
        raise ValueError(f"{self!r} keeps matching its own result. Name more of the key in it.")


@dataclass(frozen=True, repr=False)
class LayoutRule(Rule):
    """A change to the tensors whose keys, after renaming, are or end in `key`."""

    key: str

    def covers(self, key: str) -> bool:
        """Whether the rule is about the model's `key`."""
        return key == self.key or key.endswith("." + self.key)


@dataclass(frozen=True, repr=False)
class Transpose(LayoutRule):
    """Swap the axes of a matrix, if the result has the model's shape."""


@dataclass(frozen=True, repr=False)
class Reshape(LayoutRule):
    """Add or remove axes of size 1, as between a 1x1 convolution and a linear layer."""


def renamed(key: str, rules: Iterable[Rule], wanted: Container[str] = ()) -> str:
    """Pass `key` through each rule in turn."""
    for rule in rules:
        key = rule.rename(key, wanted)
    return key


def same_but_for_ones(first: Shape, second: Shape) -> bool:
    """Whether two shapes agree once axes of size 1 are left out."""
    return [size for size in first if size != 1] == [size for size in second if size != 1]


def is_transposed(first: Shape, second: Shape) -> bool:
    """Whether one matrix shape is the other's reverse."""
    return len(first) == 2 and first == second[::-1]
