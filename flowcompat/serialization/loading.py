"""`load`: read a checkpoint into tensors."""

from __future__ import annotations

import io
import os
import pickle
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import flowcompat as flow
from flowcompat.serialization import names
from flowcompat.serialization.allowlist import permit_for
from flowcompat.serialization.errors import CheckpointError, Malformed, UnsafeCheckpointError, cannot_load
from flowcompat.serialization.formats import Format, identify
from flowcompat.serialization.reader import Reader
from flowcompat.serialization.source import Blob, FileLike, Source, open_source
from flowcompat.serialization.stored import Geometry, StoredStorage
from flowcompat.serialization.torch_files import (
    StorageReference,
    TorchFile,
    blaming_pickle,
    is_class_record,
    open_legacy,
    open_zip,
)
from flowcompat.serialization.unpickler import PersistentLoad, Refused, RestrictedUnpickler, survey, unpickle_trusted
from flowcompat.storage import TypedStorage

MapLocation = Callable[[Any, str], Any] | flow.device | str | Mapping[str, str] | None


def load(
    f: FileLike,
    map_location: MapLocation = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    **pickle_load_args: Any,
) -> Any:
    """Read a torch or safetensors file, a sharded index or a model folder. By default no code in it is run."""
    if _switched_on("TORCH_FORCE_WEIGHTS_ONLY_LOAD"):
        weights_only = True
    elif weights_only is None:
        weights_only = pickle_module is None and not _switched_on("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
    if weights_only and pickle_module is not None:
        raise RuntimeError("Can not safely load weights when explicit pickle_module is specified")
    if mmap and not isinstance(f, (str, bytes, os.PathLike)):
        raise ValueError("f must be a file path in order to use the mmap argument")
    if isinstance(map_location, str):
        map_location = flow.device(map_location)
    if not (map_location is None or isinstance(map_location, (flow.device, Mapping)) or callable(map_location)):
        raise TypeError(f"map_location must be a device, a string, a dict or a function, but got {map_location!r}")
    options = {"encoding": "utf-8", **pickle_load_args}
    if weights_only:
        pickle.Unpickler(io.BytesIO(), **options)  # a misspelt option is the caller's error, not the file's
    with ExitStack() as files:
        trusted_module = None if weights_only else pickle_module or pickle
        return _Loader(files, map_location, bool(mmap), trusted_module, options).read(f)


def _switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "y", "yes", "true")


def default_restore_location(storage: flow.UntypedStorage, location: str | flow.device) -> flow.UntypedStorage:
    """Move a storage that has just been read to the device named `location`."""
    kind = str(location).partition(":")[0]
    if kind == "cpu":
        return storage
    if kind == "meta":
        return flow.UntypedStorage(storage.nbytes(), device="meta")
    if kind != "cuda" or not flow.cuda.is_available():
        raise RuntimeError(
            f"Attempting to deserialize object on a {kind.upper()} device but torch.{kind}.is_available() is False. "
            "Pass map_location='cpu' to load it here."
        )
    return storage.to(device=location)


class _CallerError(BaseException):
    """Carries an error of `map_location` past the handlers that would blame the file for it."""


class _Loader(Reader):
    """Reads every storage into memory, or maps it, and places it on its device."""

    def __init__(
        self, files: ExitStack, map_location: MapLocation, mmap: bool, pickle_module: Any, options: dict[str, Any]
    ) -> None:
        super().__init__(files)
        self.map_location, self.mmap = map_location, mmap
        self.pickle_module, self.options = pickle_module, options
        self._placed: dict[Blob, flow.UntypedStorage] = {}
        self._mappings: dict[Source, flow.UntypedStorage] = {}

    def read(self, target: FileLike) -> Any:
        try:
            return super().read(target)
        except _CallerError as carrier:
            error = carrier.args[0]
        raise error

    def tensor(self, stored: StoredStorage, geometry: Geometry) -> flow.Tensor:
        return geometry.view(self._place_once(stored, "cpu"))

    def storage(self, stored: StoredStorage, reference: StorageReference) -> Any:
        storage = self._place_once(stored, reference.location)
        if reference.window:
            start, nbytes = (count * stored.dtype.itemsize for count in reference.window)
            storage = storage[start : start + nbytes]
        if reference.kind is names.UNTYPED:
            return storage
        return TypedStorage(wrap_storage=storage, dtype=stored.dtype)

    def _place_once(self, stored: StoredStorage, location: str) -> flow.UntypedStorage:
        if stored.blob not in self._placed:
            self._placed[stored.blob] = self._place(stored, location)
        return self._placed[stored.blob]

    def _place(self, stored: StoredStorage, location: str) -> flow.UntypedStorage:
        target: str | flow.device = location
        if isinstance(self.map_location, flow.device):
            target = self.map_location
        elif isinstance(self.map_location, Mapping):
            target = self.map_location.get(location, location)
        if str(target) == "meta":
            return flow.UntypedStorage(stored.nbytes, device="meta")
        storage = self._fetch(stored)
        if callable(self.map_location):
            try:
                moved = self.map_location(storage, location)
            except Exception as error:
                raise _CallerError(error) from None
            if moved is not None:
                return moved.untyped()
        try:
            return default_restore_location(storage, target)
        except RuntimeError as error:
            raise stored.blob.source.error(str(error)) from error

    def _fetch(self, stored: StoredStorage) -> flow.UntypedStorage:
        blob, source = stored.blob, stored.blob.source
        # A pickle does not say how wide an untyped storage's elements are, so take the widest that could fit.
        alignment = stored.dtype.itemsize if stored.dtype.itemsize > 1 else min(8, stored.nbytes & -stored.nbytes)
        if not (self.mmap and blob.mappable and stored.nbytes) or stored.byteswapped or blob.offset % alignment:
            return stored.read()
        blob.verify()
        if source not in self._mappings:
            self._mappings[source] = flow.UntypedStorage.from_file(source.name, False, source.end)
        return self._mappings[source][blob.offset : blob.offset + blob.nbytes]

    def unpickle(self, file: TorchFile, pickled: io.BytesIO, persistent_load: PersistentLoad) -> Any:
        if self.pickle_module is not None:
            return self._unpickle_trusted(file.source, pickled, persistent_load)
        with blaming_pickle(file.source):
            try:
                return RestrictedUnpickler(pickled, permit_for, persistent_load, **self.options).load()
            except Refused as error:
                raise _refusal(file, str(error)) from error

    def _unpickle_trusted(self, source: Source, pickled: io.BytesIO, persistent_load: PersistentLoad) -> Any:
        try:
            return unpickle_trusted(pickled, self.pickle_module, persistent_load, **self.options)
        except ModuleNotFoundError as error:
            problem = f"{error}, which defines a class that it holds. Install that module or put it on sys.path."
            raise ModuleNotFoundError(cannot_load(source.name, problem), name=error.name) from error
        except (Malformed, pickle.UnpicklingError, EOFError, UnicodeDecodeError):
            with blaming_pickle(source):
                raise
        except Exception as error:  # from the file's own classes, whose types callers may catch
            error.add_note(f"Raised while loading {source.name}.")
            raise


def _unsafe_names(file: TorchFile) -> list[str]:
    named = survey(io.BytesIO(file.pickled), lambda pid: pid[1] if is_class_record(pid) else None)
    return [f"{module}.{name}" for module, name in named if permit_for(module, name) is None]


def _refusal(file: TorchFile, first: str) -> CheckpointError:
    """Name everything that would have to be allowed, so that the user need not find out one run at a time."""
    refused = [first]
    with suppress(Exception):  # whatever else is wrong with the pickle, the refusal comes first
        refused = list(dict.fromkeys(refused + _unsafe_names(file)))
    listing = ", ".join(refused[:20]) + (", ..." if len(refused) > 20 else "")
    return file.source.error(
        f"Weights only load failed. It asks for {listing}, which is not allowed by default, because unpickling "
        "can run any code. If you trust the file, import and allow what it needs with "
        f"torch.serialization.add_safe_globals([{listing}]), or pass weights_only=False. "
        "`porttool inspect` and `porttool convert` reach its tensors without running anything.",
        UnsafeCheckpointError,
    )


def get_unsafe_globals_in_checkpoint(f: FileLike) -> list[str]:
    """Return the classes and functions in a file that `load` would refuse, without running any."""
    with open_source(f) as source:
        kind = identify(source)
        if kind not in (Format.ZIP, Format.LEGACY):
            return []
        file = open_zip(source) if kind is Format.ZIP else open_legacy(source)
        with blaming_pickle(source):
            return _unsafe_names(file)
