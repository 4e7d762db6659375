"""A one-way message whose tensors travel in shared memory."""

from __future__ import annotations

import contextlib
import io
import pickle
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from flowcompat._core.storage import UntypedStorage
from flowcompat._core.tensor import Tensor
from flowcompat.multiprocessing import segment, sharing
from flowcompat.multiprocessing.segment import Segment

# Descriptors in flight count against the limit on open files, so further storages go through the pipe.
_MAX_SEGMENTS = 16 if segment.SUPPORTED else 0


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.storages: list[UntypedStorage] = []

    def persistent_id(self, obj: Any) -> int | None:
        if type(obj) is not UntypedStorage or obj.device.type != "cpu":
            return None
        for position, storage in enumerate(self.storages):
            if storage is obj:
                return position
        if len(self.storages) == _MAX_SEGMENTS:
            return None
        self.storages.append(obj)
        return len(self.storages) - 1

    def reducer_override(self, obj: Any) -> Any:
        # One row of a dataset held in memory must not bring the whole dataset along.
        if type(obj) is Tensor and obj.is_leaf and obj.untyped_storage().nbytes() > obj.nbytes:
            compact = obj.detach().clone().requires_grad_(obj.requires_grad)
            compact.__dict__.update(obj.__dict__)
            return compact.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


class _Unpacker(pickle.Unpickler):
    def __init__(self, payload: bytes, storages: list[UntypedStorage]) -> None:
        super().__init__(io.BytesIO(payload))
        self.storages = storages

    def persistent_load(self, position: int) -> UntypedStorage:
        return self.storages[position]


@contextlib.contextmanager
def _socket_of(connection: Connection) -> Iterator[socket.socket]:
    with socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as channel:
        channel.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        yield channel


@dataclass
class Parcel:
    """A pickle, and the segments that hold its storages. The sender may end as soon as it is sent."""

    payload: bytes
    segments: list[Segment]

    @classmethod
    def pack(cls, message: Any) -> Parcel:
        """Copy `message` into a parcel."""
        file = io.BytesIO()
        packer = _Packer(file)
        packer.dump(message)
        return cls(file.getvalue(), [Segment.holding(storage.host_bytes()) for storage in packer.storages])

    def open(self) -> Any:
        """The message, with its tensors on the segments' memory."""
        return _Unpacker(self.payload, [sharing.take(each) for each in self.segments]).load()

    def send(self, connection: Connection) -> None:
        """Write the parcel to one end of a duplex pipe."""
        connection.send_bytes(self.payload)
        if segment.SUPPORTED:
            with _socket_of(connection) as channel:
                socket.send_fds(channel, [bytes([len(self.segments)])], [each.descriptor for each in self.segments])

    @classmethod
    def receive(cls, connection: Connection) -> Parcel:
        """Read the next parcel; raises EOFError if the sender has gone."""
        try:
            payload = connection.recv_bytes()
        except OSError as error:  # it went in the middle of the message
            raise EOFError from error
        if not segment.SUPPORTED:
            return cls(payload, [])
        with _socket_of(connection) as channel:
            count, descriptors, _, _ = socket.recv_fds(channel, 1, _MAX_SEGMENTS)
        segments = [Segment(descriptor) for descriptor in descriptors]
        if not count:
            raise EOFError
        if count[0] != len(segments):
            raise RuntimeError("Too many open files to receive a batch: raise the limit with `ulimit -n`")
        return cls(payload, segments)
