"""Pickle an object under torch's names, with its storages set aside."""

from __future__ import annotations

import io
import pickle
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import flowcompat as flow
from flowcompat.serialization import names, rebuild
from flowcompat.serialization.stored import Geometry, LazyTensor, dense_strides
from flowcompat.storage import TypedStorage
from flowcompat.version import TorchVersion


@dataclass(frozen=True, eq=False)
class Payload:
    """A storage to be written. Its bytes are fetched only when their turn comes."""

    identity: Hashable
    kind: names.StorageKind
    count: int
    location: str
    fetch: Callable[[], memoryview]


def location_tag(storage: Any) -> str:
    """Return the device of a storage as a file records it."""
    return str(storage.device)


def _kind(dtype: flow.dtype) -> tuple[names.StorageKind, int]:
    """Return the storage class for a dtype, and the width by which it counts."""
    kind = names.STORAGE_KINDS.get(dtype.name)
    return (kind, dtype.itemsize) if kind else (names.UNTYPED, 1)


def _payload(storage: flow.UntypedStorage, kind: names.StorageKind, width: int) -> Payload:
    count = storage.nbytes() // width

    def fetch() -> memoryview:
        return storage.host_bytes()[: count * width].data

    if storage.device.type == "meta":
        raise RuntimeError("Cannot save a storage on the meta device: it has no data")
    # torch reads a storage under one dtype only, so one that is viewed as two is written once for each.
    return Payload((id(storage), kind), kind, count, location_tag(storage), fetch)


def _reduce_view(payload: Payload, geometry: Geometry, requires_grad: bool) -> tuple[Any, ...]:
    arguments: tuple[Any, ...] = (
        payload,
        geometry.offset,
        geometry.shape,
        geometry.stride,
        requires_grad,
        OrderedDict(),
    )
    if payload.kind is names.UNTYPED:
        return rebuild.tensor_v3, (*arguments, geometry.dtype)
    return rebuild.tensor_v2, arguments


def _reduce_tensor(tensor: flow.Tensor) -> tuple[Any, ...]:
    state = vars(tensor) or None
    if type(tensor).__getstate__ is not flow.Tensor.__getstate__:
        state = tensor.__getstate__()  # type: ignore[assignment]
    if isinstance(tensor, flow.nn.Parameter) and issubclass(type(tensor), flow.nn.Parameter):
        arguments: tuple[Any, ...] = (tensor.data, tensor.requires_grad, OrderedDict())
        return (rebuild.parameter_with_state, (*arguments, state)) if state else (rebuild.parameter, arguments)
    geometry = Geometry(tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tuple(tensor.stride()))
    reduced: tuple[Any, ...]
    if tensor.is_meta:
        reduced = rebuild.meta_tensor, (tensor.dtype, geometry.shape, geometry.stride, tensor.requires_grad)
    else:
        payload = _payload(tensor.untyped_storage(), *_kind(tensor.dtype))
        reduced = _reduce_view(payload, geometry, tensor.requires_grad)
    if state is None and type(tensor) is flow.Tensor:
        return reduced
    return rebuild.tensor_of_type, (reduced[0], type(tensor), reduced[1], state)


def _reduce(value: Any) -> Any:
    """Describe one of our objects as torch describes its own."""
    if isinstance(value, flow.Tensor):
        stock = (flow.Tensor.__reduce_ex__, flow.nn.Parameter.__reduce_ex__)
        return _reduce_tensor(value) if type(value).__reduce_ex__ in stock else NotImplemented
    if isinstance(value, LazyTensor):
        kind, width = _kind(value.dtype)
        payload = Payload(value.identity, kind, value.nbytes // width, "cpu", value.read_bytes)
        return _reduce_view(payload, Geometry(value.dtype, 0, value.shape, dense_strides(value.shape)), False)
    if isinstance(value, flow.Size):
        return flow.Size, (tuple(value),)
    if isinstance(value, flow.device):
        return flow.device, (value.type,) if value.index is None else (value.type, value.index)
    if isinstance(value, flow.layout):
        return rebuild.layout, (str(value),)
    return NotImplemented


def dump(value: Any, pickle_module: Any, protocol: int, *, legacy: bool = False) -> tuple[bytes, list[Payload]]:
    """Return the pickle of `value`, and the storages that it refers to by their place in the list."""
    payloads: list[Payload] = []
    keys: dict[Hashable, str] = {}
    # The C pickler writes a class only under a name that it can import, and torch may be absent.
    base: Any = pickle._Pickler if pickle_module is pickle else pickle_module.Pickler

    class Pickler(base):
        def persistent_id(self, item: Any) -> Any:
            if isinstance(item, TypedStorage):
                item = _payload(item.untyped(), *_kind(item.dtype))
            elif isinstance(item, flow.UntypedStorage):
                item = _payload(item, names.UNTYPED, 1)
            elif not isinstance(item, Payload):
                return None
            if item.identity not in keys:
                keys[item.identity] = str(len(payloads))
                payloads.append(item)
            reference = ("storage", item.kind, keys[item.identity], item.location, item.count)
            return (*reference, None) if legacy else reference

        def reducer_override(self, item: Any) -> Any:
            reduced = _reduce(item)
            if reduced is NotImplemented and hasattr(base, "reducer_override"):
                return super().reducer_override(item)
            return reduced

        def save(self, item: Any, save_persistent_id: bool = True) -> None:
            if isinstance(item, TorchVersion):  # torch refuses its own version class by default
                item = str(item)
            nameable = isinstance(item, (type, types.FunctionType, names.StorageKind, flow.dtype))
            name = names.torch_name(item) if nameable and id(item) not in self.memo else None
            if name is None:
                super().save(item, save_persistent_id)
            else:
                self.write(pickle.GLOBAL + "\n".join((*name, "")).encode())
                self.memoize(item)

    buffer = io.BytesIO()
    Pickler(buffer, protocol=protocol).dump(value)
    return buffer.getvalue(), payloads
