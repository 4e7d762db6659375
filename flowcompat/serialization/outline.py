"""Open a checkpoint without reading its tensors or importing its classes, for tools that stream."""

from __future__ import annotations

import argparse
import copy
import io
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from flowcompat.serialization import names
from flowcompat.serialization.allowlist import Permit, data_permit, permit_for
from flowcompat.serialization.errors import CheckpointError, UnsafeCheckpointError, cannot_load
from flowcompat.serialization.reader import Reader
from flowcompat.serialization.source import FileLike
from flowcompat.serialization.stored import Geometry, LazyTensor, StoredStorage
from flowcompat.serialization.torch_files import StorageReference, TorchFile, blaming_pickle
from flowcompat.serialization.unpickler import MAX_NESTING, Opaque, PersistentLoad, RestrictedUnpickler

MAX_ENTRIES = 5_000_000


@dataclass
class Outline:
    """A checkpoint in which tensors are `LazyTensor`s and a model is its state dict."""

    contents: Any
    format: str
    metadata: dict[str, str]
    unknown: list[str]  # the names that `load` refuses by default
    opaque: bool  # whether any object was left unbuilt, as layers are too


@contextmanager
def open_outline(target: FileLike, variant: str | None = None) -> Iterator[Outline]:
    """Open a file, index or folder. Its tensors can be read until the block ends."""
    with ExitStack() as files:
        reader = _OutlineReader(files, variant)
        contents = reader.read(target)
        formats = ", ".join(dict.fromkeys(reader.formats))
        yield Outline(contents, formats, reader.metadata, list(reader.unknown), reader.opaque)


def flatten(contents: Any, prefix: str = "") -> dict[str, Any]:
    """Return the leaves of an outline's contents under dotted names."""
    children = _children(contents)
    if children is None or (prefix and not children):
        return {prefix or "value": contents}
    leaves: dict[str, Any] = {}
    for key, value in children.items():
        for name, leaf in flatten(value, f"{prefix}.{key}" if prefix else str(key) or '""').items():
            if name in leaves:
                raise ValueError(f"Two entries of the checkpoint have the dotted name {name!r}.")
            leaves[name] = leaf
    return leaves


def map_tensors(value: Any, change: Callable[[LazyTensor], Any]) -> Any:
    """Return a copy of a part of an outline, with each tensor passed through `change`."""
    if isinstance(value, LazyTensor):
        return change(value)
    if isinstance(value, Opaque):
        raise UnsafeCheckpointError(f"This entry needs {value.name}. Read the file with load, and pass the result.")
    children = _children(value)
    if not children:
        return value
    return _refilled(value, {key: map_tensors(child, change) for key, child in children.items()})


def materialize(value: Any, done: dict[Hashable, Any]) -> Any:
    """Return a part of an outline with its tensors read. Tied tensors are read once, by way of `done`."""

    def read(tensor: LazyTensor) -> Any:
        if tensor.identity not in done:
            done[tensor.identity] = tensor.read()
        return done[tensor.identity]

    return map_tensors(value, read)


class _OutlineReader(Reader):
    def __init__(self, files: ExitStack, variant: str | None) -> None:
        super().__init__(files, variant)
        self.unknown: dict[str, None] = {}
        self.opaque = False

    def tensor(self, stored: StoredStorage, geometry: Geometry) -> LazyTensor:
        return stored.tensor(geometry)

    def storage(self, stored: StoredStorage, reference: StorageReference) -> StoredStorage:
        if reference.window is None:
            return stored
        return stored.part(*(count * stored.dtype.itemsize for count in reference.window))

    def _resolve(self, module: str, name: str) -> Permit:
        if permit_for(module, name) is None:
            self.unknown[f"{module}.{name}"] = None
        permit = None if (module, name) in names.LACKING else data_permit(module, name)
        self.opaque |= permit is None
        return permit or Permit(Opaque(f"{module}.{name}"))

    def unpickle(self, file: TorchFile, pickled: io.BytesIO, persistent_load: PersistentLoad) -> Any:
        with blaming_pickle(file.source):
            contents = RestrictedUnpickler(pickled, self._resolve, persistent_load, encoding="latin1").load()
            return _Simplifier(file.source.name).simplify(contents)


class _Simplifier:
    """Turns an unpickled graph, which may have cycles and shared parts, into a tree of bounded size."""

    def __init__(self, name: str) -> None:
        self.name, self.entries = name, 0
        self.ancestors: list[int] = []

    def simplify(self, value: Any) -> Any:
        if isinstance(value, StoredStorage):
            count = value.nbytes // value.dtype.itemsize
            return value.tensor(Geometry(value.dtype, 0, (count,), (1,)))
        children = _children(value)
        if children is None:
            return value
        if id(value) in self.ancestors:
            return Opaque("cycle")
        self.entries += len(children) + 1
        if len(self.ancestors) >= MAX_NESTING or self.entries > MAX_ENTRIES:
            problem = f"it nests over {MAX_NESTING} deep or has over {MAX_ENTRIES:,} entries, too many to list."
            raise CheckpointError(cannot_load(self.name, problem))
        self.ancestors.append(id(value))
        simple = {key: self.simplify(child) for key, child in children.items()}
        self.ancestors.pop()
        if _is_layer(value):
            state = flatten({key: child for key, child in simple.items() if child is not None})
            return {key: leaf for key, leaf in state.items() if not isinstance(leaf, dict)}
        return _refilled(value, simple)


def _refilled(value: Any, children: dict[Any, Any]) -> Any:
    """Return a container like `value` that holds `children`."""
    if isinstance(value, Opaque):
        return children if value.entries else Opaque(value.name, state=children)  # the former is a kind of dict
    if isinstance(value, deque):
        return deque(children.values(), value.maxlen)
    if isinstance(value, (list, tuple)):
        return type(value)(children.values())
    filled = copy.copy(value)
    entries = filled if isinstance(filled, dict) else vars(filled)
    for key, child in children.items():
        entries[key] = child  # not update, which a Counter takes for addition
    return filled


def is_lacking_tensor(value: Any) -> bool:
    """Whether a value stands for a sparse, quantized or other tensor whose parts mean nothing on their own."""
    if not isinstance(value, Opaque):
        return False
    if value.name.startswith(("torch._utils._rebuild_parameter", "torch._tensor._rebuild_from_type")):
        return True  # these are left unbuilt only when they wrap such a tensor
    return value.name.rpartition(".")[::2] in names.LACKING


def _is_layer(value: Any) -> bool:
    return isinstance(value, Opaque) and isinstance(value.state, dict) and "_modules" in value.state


def _children(value: Any) -> Mapping[Any, Any] | None:
    """Return what a value holds, or None if it is best shown whole."""
    if isinstance(value, dict):
        return value
    if isinstance(value, (argparse.Namespace, types.SimpleNamespace)):
        return vars(value)
    if isinstance(value, (list, tuple, deque)):
        plain = all(item is None or isinstance(item, (int, float, str)) for item in value)
        return None if plain else dict(enumerate(value))
    if _is_layer(value):
        transient = value.state.get("_non_persistent_buffers_set", ())
        buffers = {name: buffer for name, buffer in value.state.get("_buffers", {}).items() if name not in transient}
        return {**value.state.get("_parameters", {}), **buffers, **value.state["_modules"]}
    if isinstance(value, Opaque) and not is_lacking_tensor(value):
        state = {} if value.state is None else value.state
        state = state if isinstance(state, dict) else {"state": state}
        return {**dict(enumerate([*value.arguments, *value.items])), **state, **value.entries} or None
    return None
