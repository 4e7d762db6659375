"""`save`: write the files that torch reads, without ever leaving half of one."""

from __future__ import annotations

import errno
import io
import os
import pickle
import secrets
import shutil
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from flowcompat.serialization.formats import LEGACY_MAGIC, LEGACY_VERSION
from flowcompat.serialization.pickler import Payload, dump
from flowcompat.serialization.source import FileLike
from flowcompat.serialization.torch_files import LOCAL_HEADER

DEFAULT_PROTOCOL = 2
_ALIGNMENT = 64  # of each record's bytes in the file, so that they can be mapped
_ZIP64_FROM = 1 << 30
_ZIP64_FIELD_BYTES = 20
_PADDING_FIELD = struct.Struct("<2sH")


def save(
    obj: object,
    f: FileLike,
    pickle_module: Any = pickle,
    pickle_protocol: int = DEFAULT_PROTOCOL,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
) -> None:
    """Write `obj` in torch's format. A file already at the path stays whole until the new one is complete."""
    is_path = isinstance(f, (str, bytes, os.PathLike))
    if not is_path and (not hasattr(f, "write") or isinstance(f, io.TextIOBase)):
        raise AttributeError(
            f"expected 'f' to be string, path, or a binary file-like object, but got {type(f).__name__}"
        )
    pickled, payloads = dump(obj, pickle_module, pickle_protocol, legacy=not _use_new_zipfile_serialization)

    def write(file: Any) -> None:
        if _use_new_zipfile_serialization:
            _write_zip(_Stream(file), pickled, payloads, byteorder=not _disable_byteorder_record)
        else:
            _write_legacy(_Stream(file), pickled, payloads, pickle_protocol)

    if isinstance(f, (str, bytes, os.PathLike)):
        with replacing(Path(os.fsdecode(f))) as file:
            write(file)
    else:
        write(f)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that takes the place of `path` when the block ends, and vanishes if it fails."""
    if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced, and a folder raises here
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    if not path.parent.is_dir():
        raise RuntimeError(f"Parent directory {path.parent} does not exist.")
    existed = path.exists()
    if existed and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    partial = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            if existed:
                shutil.copymode(path, partial)
            yield file
            if existed:  # or a power cut could leave neither the old contents nor the new
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class _Stream:
    """Counts what it writes and never seeks, so that pipes and files opened for appending work too."""

    def __init__(self, file: Any) -> None:
        self._file, self._position = file, 0

    def write(self, data: bytes | memoryview) -> int:
        rest = memoryview(data)
        while rest:
            written = self._file.write(rest)  # an unbuffered file may take only a part
            rest = rest[len(rest) if written is None else written :]
        self._position += len(data)
        return len(data)

    def tell(self) -> int:
        return self._position

    def flush(self) -> None:
        if hasattr(self._file, "flush"):
            self._file.flush()


def _write_zip(stream: Any, pickled: bytes, payloads: list[Payload], *, byteorder: bool) -> None:
    with zipfile.ZipFile(stream, "w") as archive:

        def add(name: str, data: bytes | memoryview) -> None:
            info = zipfile.ZipInfo(f"archive/{name}")
            large = len(data) >= _ZIP64_FROM
            header = LOCAL_HEADER.size + len(info.filename) + _PADDING_FIELD.size + large * _ZIP64_FIELD_BYTES
            padding = -(stream.tell() + header) % _ALIGNMENT
            info.extra = _PADDING_FIELD.pack(b"FB", padding) + bytes(padding)
            with archive.open(info, "w", force_zip64=large) as record:
                record.write(data)
            info.extra = b""  # the directory's copy of the entry needs no padding

        add("data.pkl", pickled)
        if byteorder:
            add("byteorder", b"little")
        for key, payload in enumerate(payloads):
            add(f"data/{key}", payload.fetch())
        # Last, so that an archive closed by an error is one that torch refuses.
        add("version", b"3\n")


def _write_legacy(stream: _Stream, pickled: bytes, payloads: list[Payload], protocol: int) -> None:
    sizes = {"short": 2, "int": 4, "long": 4}
    platform = {"protocol_version": LEGACY_VERSION, "little_endian": True, "type_sizes": sizes}
    for preamble in (LEGACY_MAGIC, LEGACY_VERSION, platform):
        stream.write(pickle.dumps(preamble, protocol))
    stream.write(pickled)
    stream.write(pickle.dumps([str(key) for key in range(len(payloads))], protocol))
    for payload in payloads:
        stream.write(payload.count.to_bytes(8, "little"))
        stream.write(payload.fetch())
    stream.flush()
