"""The walk from a path to its contents, shared by `load` and by the tools that stream."""

from __future__ import annotations

import abc
import errno
import io
import os
import reprlib
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path, PurePath
from typing import Any

from flowcompat.serialization import folders
from flowcompat.serialization.errors import CheckpointError, cannot_load
from flowcompat.serialization.formats import Format, identify
from flowcompat.serialization.safetensors_files import open_safetensors, read_json
from flowcompat.serialization.source import FileLike, Source, open_source
from flowcompat.serialization.stored import Geometry, StoredStorage
from flowcompat.serialization.torch_files import StorageReference, TorchFile, is_class_record, open_legacy, open_zip
from flowcompat.serialization.unpickler import PersistentLoad


class Reader(abc.ABC):
    """Reads any supported file or folder. A subclass decides what storages and pickles become."""

    def __init__(self, files: ExitStack, variant: str | None = None) -> None:
        self.files, self.variant = files, variant
        self.formats: list[Format] = []
        self.metadata: dict[str, str] = {}

    @abc.abstractmethod
    def storage(self, stored: StoredStorage, reference: StorageReference) -> Any:
        """Return what a pickle's mention of a storage stands for."""

    @abc.abstractmethod
    def tensor(self, stored: StoredStorage, geometry: Geometry) -> Any:
        """Return what an entry of a safetensors file stands for."""

    @abc.abstractmethod
    def unpickle(self, file: TorchFile, pickled: io.BytesIO, persistent_load: PersistentLoad) -> Any:
        """Return the object that a torch file describes."""

    def read(self, target: FileLike) -> Any:
        """Return the contents of a file, a sharded index or a folder."""
        if isinstance(target, (str, bytes, os.PathLike)):
            path = Path(os.fsdecode(target))
            if not os.path.exists(target):
                problem = "No such file or directory"
                if path.is_symlink():
                    problem += f" (it is a link to {os.readlink(path)}, which is missing)"
                raise FileNotFoundError(errno.ENOENT, problem, os.fsdecode(target))
            if path.is_dir():
                return self._read_folder(path, self.variant)
        return self._read_file(target)

    def _read_file(self, target: FileLike, *, is_shard: bool = False) -> Any:
        source = self.files.enter_context(open_source(target))
        kind = identify(source)
        self.formats.append(kind)
        if kind is Format.INDEX:
            if is_shard:
                raise source.error("it is JSON text, not a shard of weights. Download it again.")
            return self._read_index(source)
        if kind is Format.SAFETENSORS:
            contents = open_safetensors(source)
            self.metadata |= contents.metadata
            return {name: self.tensor(*entry) for name, entry in contents.tensors.items()}
        file = open_zip(source) if kind is Format.ZIP else open_legacy(source)

        def persistent_load(pid: Any) -> Any:
            if is_class_record(pid):
                return pid[1]
            reference = StorageReference.parse(pid)
            return self.storage(file.storage(reference), reference)

        result = self.unpickle(file, io.BytesIO(file.pickled), persistent_load)
        source.file.seek(file.end or source.end)
        return result

    def _read_folder(self, folder: Path, variant: str | None) -> Any:
        if (folder / folders.PIPELINE_INDEX).exists():
            return self._read_pipeline(folder)
        paths = folders.weight_files(folder, variant)
        return self._read_file(paths[0]) if len(paths) == 1 and paths[0].exists() else self._read_shards(paths, {})

    def _read_pipeline(self, folder: Path) -> dict[str, Any]:
        """Return each component's weights. One that lacks the variant asked for gives its plain weights."""
        parts = {path: folders.variants_in(path) for path in sorted(folder.iterdir()) if path.is_dir()}
        parts = {path: variants for path, variants in parts.items() if variants}
        if not any(self.variant in (None, *variants) for variants in parts.values()):
            wanted = f"{self.variant!r} weights" if self.variant else "weights"
            raise FileNotFoundError(cannot_load(folder, f"no component of the pipeline has {wanted}. Download them."))
        return {
            path.name: self._read_folder(path, self.variant if self.variant in variants else None)
            for path, variants in parts.items()
        }

    def _read_index(self, source: Source) -> dict[str, Any]:
        index = read_json(source, source.start, source.end - source.start, "its text")
        places = index.get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
            raise source.error(
                f'it is JSON with no "weight_map", so it is not an index of shards: {reprlib.repr(index)}. '
                "Name the weights file or the model's folder instead."
            )
        if not os.path.isfile(source.name):
            raise source.error("it is an index of shards, which are found beside it. Pass its path instead.")
        for name in places.values():
            if PurePath(name).anchor or ".." in PurePath(name).parts:
                raise source.error(f"it names the shard {name!r}, which is outside its folder. Do not trust it.")
        paths = {name: Path(source.name).parent / name for name in sorted(set(places.values()))}
        return self._read_shards(list(paths.values()), {key: paths[name] for key, name in places.items()})

    def _read_shards(self, paths: list[Path], places: Mapping[str, Path]) -> dict[str, Any]:
        absent = [path for path in paths if not os.path.isfile(path)]
        if absent:
            count = f"{len(absent)} of {len(paths)} shards"
            problem = f"this shard is missing ({count} absent in all). Download the rest into the same folder."
            raise FileNotFoundError(cannot_load(absent[0], problem))
        promised: dict[Path, list[str]] = {path: [] for path in paths}
        for key, path in places.items():
            promised[path].append(key)
        merged: dict[str, Any] = {}
        for path in paths:
            shard = self._read_file(path, is_shard=True)
            if not isinstance(shard, Mapping):
                raise CheckpointError(cannot_load(path, f"this shard holds a {type(shard).__name__}, not a dict."))
            if lacking := [key for key in promised[path] if key not in shard]:
                problem = (
                    f"this shard does not contain {reprlib.repr(lacking)}, which the index places in it. "
                    "They come from different saves: download both again."
                )
                raise CheckpointError(cannot_load(path, problem))
            merged |= {key: value for key, value in shard.items() if places.get(key, path) == path}
        return merged
