"""Find the pickle and the storages in torch's two containers: the zip archive, and the older run of pickles."""

from __future__ import annotations

import functools
import reprlib
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from flowcompat.serialization.errors import CheckpointError, Malformed, Unsupported
from flowcompat.serialization.formats import LEGACY_VERSION
from flowcompat.serialization.names import UNTYPED, StorageKind
from flowcompat.serialization.source import Blob, DeflatedBlob, Source
from flowcompat.serialization.stored import StoredStorage, dtype_named, is_count
from flowcompat.serialization.unpickler import RestrictedUnpickler, survey

LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, then the lengths of the name and the extra field
_MAX_DEFLATE_RATIO = 1032
_MAX_END_RECORD_BYTES = 22 + 0xFFFF  # with the longest comment


@dataclass(frozen=True)
class StorageReference:
    """A pickle's mention of a storage. Very old files mention a `window` (first element, count) of one."""

    kind: StorageKind
    key: str
    location: str
    count: int
    window: tuple[int, int] | None = None

    @classmethod
    def parse(cls, pid: Any) -> StorageReference:
        """Validate a persistent id."""
        match pid:
            case ("storage" | b"storage", StorageKind() as kind, str() | bytes() as key, location, count, *rest):
                window = tuple(rest[0][1:]) if rest and rest[0] is not None else None
                if not all(map(is_count, (count, *(window or ())))) or (window and sum(window) > count):
                    raise Malformed(f"storage {key!r} has the impossible size {reprlib.repr(count)}")
                return cls(kind, _text(key), _text(location), count, window)
        raise Malformed(f"{reprlib.repr(pid)} does not describe a storage")


def _text(value: Any) -> str:
    return value if isinstance(value, str) else bytes.decode(value, "latin1")


def is_class_record(pid: Any) -> bool:
    """Whether a persistent id is a layer's class with its source text, which legacy files hold."""
    return isinstance(pid, tuple) and len(pid) == 4 and pid[0] in ("module", b"module")


@dataclass
class TorchFile:
    """A torch file's pickle, and the way to each storage's bytes."""

    source: Source
    pickled: bytes
    find_blob: Callable[[str], Blob]
    big_endian: bool = False
    end: int | None = None  # where a following checkpoint in the same stream would start

    def storage(self, reference: StorageReference) -> StoredStorage:
        """Return a storage, once the file is known to hold as many bytes as the pickle says."""
        dtype = dtype_named(reference.kind.dtype_name)
        blob = self.find_blob(reference.key)
        nbytes = reference.count * dtype.itemsize
        if nbytes != blob.nbytes:
            raise self.source.damaged(
                f"{blob.label} holds {blob.nbytes:,} bytes, but its {reference.count:,} {dtype.name} elements "
                f"need {nbytes:,}"
            )
        if self.big_endian and reference.kind is UNTYPED:
            raise Unsupported("it is big-endian and holds a storage that does not say how wide its elements are")
        return StoredStorage(blob, dtype, nbytes, byteswapped=self.big_endian)


@contextmanager
def blaming_pickle(source: Source) -> Iterator[None]:
    """Turn whatever goes wrong inside a restricted unpickling into an error about the file."""
    try:
        yield
    except (CheckpointError, OSError, MemoryError):
        raise
    except Unsupported as error:
        raise source.error(f"{error}.") from error
    except Malformed as error:
        raise source.damaged(str(error)) from error
    except UnicodeDecodeError as error:
        hint = "If Python 2 wrote it, pass encoding='latin1'. Otherwise it is damaged."
        raise source.error(f"its pickle holds text that is not {error.encoding}. {hint}") from error
    except Exception as error:
        raise source.damaged(f"its pickle cannot be read ({type(error).__name__}: {str(error)[:200]})") from error


def open_zip(source: Source) -> TorchFile:
    """Read a zip archive's directory and pickle."""
    try:
        archive = zipfile.ZipFile(source.file)
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, OSError, struct.error) as error:
        tail = min(source.end - source.start, _MAX_END_RECORD_BYTES)
        if b"PK\x05\x06" in source.read(source.end - tail, tail, "its end")[:-18]:
            raise source.damaged(f"its zip directory cannot be read ({error})") from error
        raise source.truncated("the central directory that ends a zip archive is missing") from error
    records = {info.filename: info for info in archive.infolist()}
    folder = _checkpoint_folder(source, list(records))
    if sum(info.compress_size for info in records.values()) > source.end - source.start:
        raise source.damaged("its records claim more bytes than the file has")
    checksummed = any(info.CRC for info in records.values())  # torch can be told to write zeros instead

    @functools.cache
    def record(name: str) -> Blob:
        if folder + name not in records:
            raise source.damaged(f"record {reprlib.repr(name)} is missing from the archive")
        return _zip_blob(source, archive, records[folder + name], f"record {name!r}", checksummed)

    order = record("byteorder").read_bytes() if folder + "byteorder" in records else b"little"
    if order not in (b"little", b"big"):
        raise source.damaged(f"its byte order is {order[:20]!r}")
    return TorchFile(source, record("data.pkl").read_bytes(), lambda key: record(f"data/{key}"), order == b"big")


def _checkpoint_folder(source: Source, members: list[str]) -> str:
    """Return the folder of the archive that holds the checkpoint, or say what the archive is instead."""
    folders = [name.removesuffix("data.pkl") for name in members if name.rpartition("/")[2] == "data.pkl"]
    if folders:
        folder = min(folders, key=len)
        if folder + "constants.pkl" in members:
            raise source.error(
                "it is a TorchScript program (from torch.jit.save), which flowcompat cannot run. "
                "Under PyTorch, save torch.jit.load(path).state_dict(), and load that into the model's Python class."
            )
        return folder
    if members and all(name.endswith(".npy") for name in members):
        raise source.error("it is a NumPy .npz archive. Read it with numpy.load.")
    if "model.weights.h5" in members:
        raise source.error("it is a Keras model. Read it with keras, or fetch the PyTorch weights.")
    if any(name.endswith("archive_format") for name in members):
        raise source.error("it is a torch.export program. Under PyTorch, save its state_dict, and load that.")
    raise source.error(
        f"it is a zip archive of {reprlib.repr(members)} with no data.pkl record, so torch.save did not write it. "
        "Unpack it, and load what is inside."
    )


def _zip_blob(source: Source, archive: zipfile.ZipFile, info: zipfile.ZipInfo, label: str, checksummed: bool) -> Blob:
    header = source.read(info.header_offset, LOCAL_HEADER.size, label)
    signature, name_length, extra_length = LOCAL_HEADER.unpack(header)
    if signature != b"PK\x03\x04":
        raise source.damaged(f"{label} is not where the zip directory says")
    if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise source.error(f"{label} is encrypted, or compressed by a method other than deflate. Zip it again plainly.")
    offset = info.header_offset + LOCAL_HEADER.size + name_length + extra_length
    source.require(offset, info.compress_size, label)
    crc = info.CRC if checksummed else None
    if info.compress_type == zipfile.ZIP_STORED and info.file_size == info.compress_size:
        return Blob(source, label, offset, info.file_size, crc)
    if info.compress_type == zipfile.ZIP_DEFLATED and info.file_size <= info.compress_size * _MAX_DEFLATE_RATIO:
        return DeflatedBlob(source, label, offset, info.file_size, crc, archive=archive, info=info)
    raise source.damaged(f"{label} claims a size of {info.file_size:,} bytes, but stores {info.compress_size:,}")


class _PickleStream:
    """Lets an unpickler read a source in order, and never more than the source holds."""

    def __init__(self, source: Source) -> None:
        self.source, self.position = source, source.start
        source.file.seek(source.start)

    def read(self, nbytes: int) -> bytes:
        self.source.require(self.position, nbytes, "its pickle")
        self.position += nbytes
        return self.source.file.read(nbytes)

    def readline(self) -> bytes:
        line = self.source.file.readline()
        self.position += len(line)
        if not line.endswith(b"\n"):
            raise self.source.truncated("its pickle is incomplete")
        return line

    def plain_value(self) -> Any:
        """Read a pickle of numbers, text and containers."""
        return RestrictedUnpickler(self, lambda module, name: None, StorageReference.parse).load()


def open_legacy(source: Source) -> TorchFile:
    """Locate the parts of a file from before torch 1.6. Only its pickle says how long each storage is."""
    stream = _PickleStream(source)
    widths: dict[str, int] = {}

    def note_storage(pid: Any) -> Any:
        if is_class_record(pid):
            return pid[1]
        reference = StorageReference.parse(pid)
        widths.setdefault(reference.key, dtype_named(reference.kind.dtype_name).itemsize)
        return None

    with blaming_pickle(source):
        _magic, version, _platform = (stream.plain_value() for _ in range(3))
        if version != LEGACY_VERSION:
            raise Malformed(f"its format version is {reprlib.repr(version)}, not {LEGACY_VERSION}")
        start = stream.position
        survey(stream, note_storage)
        stop = stream.position
        keys = stream.plain_value()
        if not isinstance(keys, list) or sorted(keys) != sorted(widths):
            raise Malformed("its list of storages does not match those that its tensors use")
    blobs, position = {}, stream.position
    for key in keys:
        label = f"storage {key!r}"
        nbytes = int.from_bytes(source.read(position, 8, label), "little") * widths[key]
        source.require(position + 8, nbytes, label)
        blobs[key] = Blob(source, label, position + 8, nbytes)
        position += 8 + nbytes
    return TorchFile(source, source.read(start, stop - start, "its pickle"), blobs.__getitem__, end=position)
