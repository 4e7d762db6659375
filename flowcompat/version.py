"""Our version: the PyTorch API level that we follow, then our own release number."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

RELEASE = "2.14.1"


def _compared_as_version(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    def method(self: str, other: Any) -> bool:
        from packaging.version import InvalidVersion, Version  # only programs that compare pay for this import

        text = ".".join(map(str, other)) if isinstance(other, tuple) else str(other)
        try:
            return compare(Version(self), Version(text))
        except InvalidVersion:
            return compare(str(self), other)

    return method


class TorchVersion(str):
    """A string that compares as a version, with strings, tuples and `packaging` versions alike."""

    __slots__ = ()
    __hash__ = str.__hash__
    __eq__, __ne__ = _compared_as_version(operator.eq), _compared_as_version(operator.ne)
    __lt__, __le__ = _compared_as_version(operator.lt), _compared_as_version(operator.le)
    __gt__, __ge__ = _compared_as_version(operator.gt), _compared_as_version(operator.ge)


__version__ = TorchVersion(RELEASE)

# The toolkits that a build of torch was compiled with. Nothing here is compiled ahead of time.
cuda = hip = rocm = xpu = git_version = None
debug = False
