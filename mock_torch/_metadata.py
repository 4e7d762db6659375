"""Package metadata for aliased names: libraries ask `importlib.metadata` whether torch is installed."""

import os
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from mock_torch._finder import ENGINE


class AliasDistribution(metadata.Distribution):
    """A distribution that has a name and a version, but no files."""

    def __init__(self, name: str, target: str) -> None:
        self._alias, self._target = name, target

    def read_text(self, filename: str) -> str | None:
        """The contents of one of the files that an installed distribution would have."""
        if filename == "METADATA":
            fields = {"Metadata-Version": "2.1", "Name": self._alias, "Version": _version_of(self._target)}
            return "".join(f"{key}: {value}\n" for key, value in fields.items())
        return f"{self._alias}\n" if filename == "top_level.txt" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        """Where `path` would be, beside our own packages."""
        return Path(__file__).parent.parent / path


def alias_distributions(
    aliases: dict[str, str], context: metadata.DistributionFinder.Context | None
) -> Iterator[metadata.Distribution]:
    """The aliases that `context` asks for, where the package behind them has a version."""
    if context is not None and context.path != sys.path:
        return  # a question about what lies in certain folders
    wanted = context.name if context is not None else None
    for name, target in aliases.items():
        if (wanted is None or wanted.lower().replace("-", "_") == name.lower()) and _version_of(target):
            yield AliasDistribution(name, target)


def _version_of(module: str) -> str | None:
    package = module.partition(".")[0]
    if package == ENGINE:
        from flowcompat.version import RELEASE  # right in a checkout too, which has no metadata

        return RELEASE
    return next((found.version for found in metadata.distributions(name=package)), None)
