"""`ops.namespace.name`: the operators defined through `library`, and our own under the namespace `aten`."""

import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flowcompat
from flowcompat._ops import PACKETS

# Compiled extensions link against libtorch and cannot be loaded. These we supply ourselves, by package and file name.
_REPLACEMENTS = {
    ("torchvision", "_C"): "flowcompat._compat.vision.detection",
    ("torchvision", "image"): "flowcompat._compat.vision.image",
}
loaded_libraries: set[str] = set()


def load_library(path: str | os.PathLike[str]) -> None:
    """Define the operators of a compiled extension, if it is one that flowcompat has its own version of."""
    file = Path(path)
    replacement = _REPLACEMENTS.get((file.parent.name, file.name.partition(".")[0].removesuffix("_stable")))
    if replacement is None:
        raise OSError(f"Could not load this library: {path}. flowcompat cannot load extensions built for PyTorch.")
    importlib.import_module(replacement)
    loaded_libraries.add(str(path))


class _Builtin:
    """One of our own functions as an `aten` operator. It tells its overloads apart by itself."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.default = self.Tensor = self.Scalar = self.int = self.dim = self.dim_IntList = self.self = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.default(*args, **kwargs)


class _OpNamespace:
    """The operators whose names share a prefix. Any namespace exists, as in torch; its operators may not."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__"):
            packet = PACKETS.get(f"{self.name}::{name}")
            if packet is not None and packet.overloads():
                return packet
            if self.name == "aten":
                function = getattr(flowcompat, name, None) or getattr(flowcompat.Tensor, name, None)
                if callable(function):
                    return vars(self).setdefault(name, _Builtin(function))
            raise AttributeError(f"'_OpNamespace' {self.name!r} object has no attribute {name!r}: flowcompat lacks it")
        raise AttributeError(name)


def __getattr__(name: str) -> _OpNamespace:
    if name.startswith("__"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, _OpNamespace(name))
