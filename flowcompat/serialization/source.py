"""Bounded, checksummed reading of byte ranges from a path or a file object."""

from __future__ import annotations

import io
import os
import threading
import zipfile
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

from zlib_ng import zlib_ng

import flowcompat as flow
from flowcompat.serialization.errors import FETCH_AGAIN, CheckpointError, TruncatedError, cannot_load

FileLike = str | bytes | os.PathLike[str] | IO[bytes]

_CHUNK = 1 << 19  # small enough to be checksummed while it is still in the cache
_BYTES_PER_THREAD = 1 << 21


class Source:
    """An open checkpoint file, from `start` to `end`."""

    def __init__(self, file: IO[bytes], name: str, path: str | None = None) -> None:
        if hasattr(file, "seekable") and not file.seekable():
            file, path = io.BytesIO(file.read()), None
        self.file, self.name, self.path = file, name, path
        self.start = file.tell()
        file.seek(0, os.SEEK_END)
        self.end = file.tell()
        self._lock = threading.Lock()
        self.parallel = path is not None and hasattr(os, "preadv")

    def error(self, problem: str, kind: type[CheckpointError] = CheckpointError) -> CheckpointError:
        """Return an error about this file."""
        return kind(cannot_load(self.name, problem))

    def damaged(self, detail: str) -> CheckpointError:
        """Return the error for contents that contradict themselves."""
        return self.error(f"it is damaged: {detail}. {FETCH_AGAIN}")

    def truncated(self, detail: str) -> CheckpointError:
        """Return the error for a file that ends early."""
        size = self.end - self.start
        return self.error(f"it is cut short at {size:,} bytes: {detail}. {FETCH_AGAIN}", TruncatedError)

    def require(self, offset: int, nbytes: int, what: str) -> None:
        """Refuse a range that the file does not hold."""
        if offset < self.start or nbytes < 0:
            raise self.damaged(f"{what} has a negative position or size")
        if offset + nbytes > self.end:
            raise self.truncated(f"{what} would end at byte {offset + nbytes - self.start:,}")

    def read(self, offset: int, nbytes: int, what: str) -> bytes:
        """Return a range that must lie in the file."""
        self.require(offset, nbytes, what)
        buffer = bytearray(nbytes)
        self.fill(memoryview(buffer), offset)
        return bytes(buffer)

    def fill(self, target: memoryview, offset: int) -> None:
        """Fill `target` with the bytes at `offset`."""
        while target:
            if self.parallel:
                count = os.preadv(self.file.fileno(), [target], offset)
            else:
                with self._lock:
                    self.file.seek(offset)
                    data = self.file.read(len(target))
                count = len(data)
                target[:count] = data
            if not count:
                raise self.truncated("it shrank while it was being read")
            target, offset = target[count:], offset + count


@contextmanager
def open_source(target: Any) -> Iterator[Source]:
    """Open a path, or borrow a binary file object from its present position."""
    if isinstance(target, (str, bytes, os.PathLike)):
        path = os.fsdecode(target)
        with open(path, "rb") as file:
            yield Source(file, path, path)
    elif isinstance(target, io.TextIOBase):
        raise TypeError("load needs a file opened in binary mode ('rb'), but this one is in text mode")
    elif hasattr(target, "read"):
        name = getattr(target, "name", None)
        yield Source(target, name if isinstance(name, str) else f"the {type(target).__name__} object")
    else:
        raise AttributeError(f"load needs a path or a binary file object, but got {type(target).__name__}")


@dataclass(eq=False)
class Blob:
    """A run of bytes that is known to lie inside a file."""

    source: Source
    label: str
    offset: int
    nbytes: int
    crc: int | None = None  # None once verified, or if the writer recorded none

    @property
    def mappable(self) -> bool:
        """Whether the bytes stand in a file on disk just as they will in memory."""
        return self.source.path is not None

    def read_bytes(self) -> bytes:
        """Return the whole blob."""
        buffer = bytearray(self.nbytes)
        self.read_into(memoryview(buffer))
        return bytes(buffer)

    def read_into(self, target: memoryview, start: int = 0) -> None:
        """Fill `target` from byte `start` on. Reading any part verifies the whole, once."""
        if len(target) == self.nbytes:
            self._check(self._scan(target, 0, self.nbytes))
        else:
            self.verify()
            self._scan(target, start, len(target))

    def verify(self) -> None:
        """Check the checksum without keeping the bytes."""
        if self.crc is not None:
            self._check(self._scan(None, 0, self.nbytes))

    def _check(self, crc: int) -> None:
        if self.crc not in (None, crc):
            raise self.source.damaged(f"{self.label} fails its CRC-32 checksum")
        self.crc = None

    def _scan(self, target: memoryview | None, start: int, nbytes: int) -> int:
        """Read a range, on several threads if it is large, and return its checksum."""
        shares = nbytes // _BYTES_PER_THREAD
        if shares < 2 or not self.source.parallel or (threads := min(flow.get_num_threads(), shares)) < 2:
            return self._scan_part(target, start, nbytes)
        share = -(-nbytes // threads)
        with ThreadPoolExecutor(threads - 1) as pool:
            others = []
            for at in range(share, nbytes, share):
                size = min(share, nbytes - at)
                others.append((pool.submit(self._scan_part, target and target[at:], start + at, size), size))
            crc = self._scan_part(target, start, share)
            for future, size in others:
                crc = zlib_ng.crc32_combine(crc, future.result(), size)
        return crc

    def _scan_part(self, target: memoryview | None, start: int, nbytes: int) -> int:
        crc = 0
        scratch = memoryview(bytearray(min(_CHUNK, nbytes) if target is None else 0))
        for at in range(0, nbytes, _CHUNK):
            size = min(_CHUNK, nbytes - at)
            chunk = scratch[:size] if target is None else target[at : at + size]
            self.source.fill(chunk, self.offset + start + at)
            if self.crc is not None:
                crc = zlib_ng.crc32(chunk, crc)
        return crc


@dataclass(eq=False, kw_only=True)
class DeflatedBlob(Blob):
    """A compressed zip record, as left by re-zipping a checkpoint."""

    archive: zipfile.ZipFile
    info: zipfile.ZipInfo

    @property
    def mappable(self) -> bool:
        return False

    def _scan(self, target: memoryview | None, start: int, nbytes: int) -> int:
        crc = 0
        try:
            with self.archive.open(self.info) as stream:
                stream.seek(start)
                for at in range(0, nbytes, _CHUNK):
                    size = min(_CHUNK, nbytes - at)
                    chunk = stream.read(size)
                    if len(chunk) < size:
                        raise EOFError("it holds fewer bytes than it declares")
                    crc = zlib_ng.crc32(chunk, crc)
                    if target is not None:
                        target[at : at + size] = chunk
        except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeError) as error:
            raise self.source.damaged(f"{self.label} does not decompress ({error})") from error
        return crc
