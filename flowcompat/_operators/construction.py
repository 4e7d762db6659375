"""Tensors from Python's data, numpy's arrays, buffers and storages."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowcompat._core import dtypes
from flowcompat._core.backend import CPU, Backend, Shape, backend_of
from flowcompat._core.dispatch import composite, export
from flowcompat._core.geometry import Size, integers
from flowcompat._core.mutation import converted
from flowcompat._core.state import state
from flowcompat._core.storage import UntypedStorage
from flowcompat._core.tensor import Tensor, allocate, become, from_host, over_storage, wrap
from flowcompat._core.typed_storage import TypedStorage
from flowcompat._operators.conversion import convert, strides_for
from flowcompat._operators.creation import checked_scalar, options_of
from flowcompat._operators.exchange import from_dlpack, from_numpy, frombuffer, over_array

_MOST_DIMS = 64
_PYTHON_NUMBERS = {bool, int, float, complex}
_WIDEST = {dtypes.BOOLEAN: np.bool_, dtypes.INTEGRAL: np.int64, dtypes.FLOATING: np.float64}


def _is_sequence(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return True
    if isinstance(value, (str, bytes)):
        raise TypeError(f"new(): invalid data type '{type(value).__name__}'")
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return (
        not isinstance(value, (Tensor, dict, np.generic))
        and hasattr(value, "__len__")
        and hasattr(value, "__getitem__")
    )


def _flattened(data: Any) -> tuple[Shape, list[Any]]:
    """The shape of nested sequences, and their items. Where the items are all arrays, those are kept whole."""
    shape: list[int] = []
    first = data
    while _is_sequence(first):
        shape.append(len(first))
        if len(shape) > _MOST_DIMS:
            raise ValueError(f"too many dimensions '{type(first).__name__}'")
        first = next(iter(first), None)
    items = [data]
    for dim, size in enumerate(shape):
        try:
            lengths = set(map(len, items))
        except TypeError:
            raise TypeError(f"not a sequence at dim {dim}") from None
        if lengths - {size}:
            raise ValueError(f"expected sequence of length {size} at dim {dim} (got {(lengths - {size}).pop()})")
        if all(isinstance(item, np.ndarray) and item.shape == tuple(shape[dim:]) for item in items):
            break
        items = list(itertools.chain.from_iterable(items))
    return tuple(shape), items


def _dtype_of(item: Any) -> dtypes.dtype:
    if isinstance(item, Tensor):
        return item.dtype
    if isinstance(item, (np.generic, np.ndarray)):
        return dtypes.of_numpy(item.dtype)
    if isinstance(item, (int, float, complex)):
        return dtypes.of_scalar(item)
    if _is_sequence(item):
        raise TypeError(f"must be real number, not {type(item).__name__}")
    raise RuntimeError(f"Could not infer dtype of {type(item).__name__}")


def _as_number(item: Any) -> Any:
    if isinstance(item, Tensor):
        if item.numel() != 1:
            raise ValueError("only one element tensors can be converted to Python scalars")
        return item.item()
    if item is None or _is_sequence(item):
        raise TypeError(f"must be real number, not {type(item).__name__}")
    return item.item() if isinstance(item, (np.generic, np.ndarray)) else item


def _array_of_numbers(numbers: list[Any], dtype: dtypes.dtype) -> np.ndarray[Any, Any]:
    if dtype.category == dtypes.INTEGRAL and numbers and dtype is not dtypes.int64:
        checked_scalar(min(numbers), dtype)
        checked_scalar(max(numbers), dtype)
    try:
        return np.array(numbers, np.uint64 if dtype is dtypes.uint64 else _WIDEST.get(dtype.category, np.complex128))
    except (OverflowError, ValueError) as error:
        raise RuntimeError(f"value cannot be converted to type {dtype.name} without overflow: {error}") from None


def _from_items(data: Any, dtype: dtypes.dtype | None) -> tuple[np.ndarray[Any, Any], dtypes.dtype]:
    shape, items = ((), [data]) if type(data) in _PYTHON_NUMBERS else _flattened(data)
    types = set(map(type, items))
    plain = types <= _PYTHON_NUMBERS
    if dtype is None:
        found = {dtypes.of_scalar(each()) for each in types} if plain else set(map(_dtype_of, items))
        dtype = functools.reduce(dtypes.promote_types, found) if found else dtypes.get_default_dtype()
    if types and all(issubclass(each, np.ndarray) for each in types):
        return np.array(items).reshape(shape), dtype
    return _array_of_numbers(items if plain else list(map(_as_number, items)), dtype).reshape(shape), dtype


def _borrowed(array: np.ndarray[Any, Any]) -> Tensor:
    """A tensor to copy an array's elements from."""
    dtypes.of_numpy(array.dtype)
    if any(stride < 0 or stride % array.itemsize for stride in array.strides):
        return from_host(np.array(array, order="C"))
    return over_array(np.asarray(array), CPU)


def tensor_from(data: Any, dtype: dtypes.dtype | None, backend: Backend) -> Tensor:
    """A new tensor with a copy of `data`. With no dtype, the data decide."""
    if isinstance(data, (Tensor, np.ndarray)):
        source = data if isinstance(data, Tensor) else _borrowed(data)
        return converted(source, dtype or source.dtype, backend, strides_for(source, None))
    array, dtype = _from_items(data, dtype)
    source = wrap(array, CPU.kinds[dtypes.of_numpy(array.dtype)])
    return source if source.dtype is dtype and backend is CPU else converted(source, dtype, backend)


def _home(data: Any, device: Any) -> Any:
    """The device that a tensor made from `data` goes to."""
    stays = device is None and state.default_device is None and isinstance(data, Tensor)
    return data.device if stays else device


@composite("torch")
def tensor(data: Any, *, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
    """A new tensor with a copy of `data`, and none of its history."""
    wanted, backend, needs_grad = options_of(dtype=dtype, device=_home(data, device), **options)
    result = tensor_from(data, None if dtype is None else wanted, backend)
    return result.requires_grad_() if needs_grad else result


@composite("Tensor")
def new_tensor(input: Tensor, data: Any, **options: Any) -> Tensor:
    """`tensor`, with this tensor's dtype and device."""
    dtype, backend, needs_grad = options_of(None, input, **options)
    return tensor_from(data, dtype, backend).requires_grad_(needs_grad)


@composite("torch")
def as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """`data` as a tensor, sharing its memory and history where that can be."""
    backend = backend_of(_home(data, device))
    wanted = None if dtype is None else dtypes.as_dtype(dtype)
    if isinstance(data, np.ndarray):
        data = from_numpy(data)
    if isinstance(data, Tensor):
        return convert(data, wanted or data.dtype, backend)
    return tensor_from(data, wanted, backend)


def _on_whole(storage: UntypedStorage, dtype: dtypes.dtype) -> Tensor:
    return over_storage(storage, dtype, (storage.nbytes() // dtype.itemsize,), (1,), 0)


def _shared(obj: Any, dtype: dtypes.dtype | None) -> Tensor | None:
    """A tensor on the memory of `obj`, if it has any."""
    if isinstance(obj, Tensor):
        return obj
    if isinstance(obj, UntypedStorage):
        return _on_whole(obj, dtypes.uint8)
    if isinstance(obj, TypedStorage):
        return _on_whole(obj.untyped(), obj.dtype)
    if isinstance(obj, np.ndarray):
        return from_numpy(obj)
    if hasattr(obj, "__dlpack__") or type(obj).__name__ == "PyCapsule":
        return from_dlpack(obj)
    try:
        memoryview(obj)
    except TypeError:
        return None
    return None if isinstance(obj, np.generic) else frombuffer(obj, dtype=dtype or dtypes.get_default_dtype())


@composite("torch")
def asarray(
    obj: Any, *, dtype: Any = None, device: Any = None, copy: bool | None = None, requires_grad: bool | None = None
) -> Tensor:
    """`obj` as a tensor. `copy` demands or forbids a copy; by default there is one only where needed."""
    wanted = None if dtype is None else dtypes.as_dtype(dtype)
    shared = _shared(obj, wanted)
    if shared is None:
        if copy is False:
            raise ValueError("can't alias arbitrary sequence into a tensor.")
        result = tensor_from(obj, wanted, backend_of(device))
    else:
        result = convert(shared, wanted or shared.dtype, backend_of(_home(shared, device)), copy=bool(copy))
        if copy is False and result is not shared:
            raise ValueError(
                f"can't alias tensor with dtype '{shared.dtype}' on '{shared.device}' "
                f"into dtype '{result.dtype}' on '{result.device}'."
            )
    if requires_grad is None or requires_grad == result.requires_grad:
        return result
    return result.requires_grad_() if requires_grad else result.detach()


def _legacy(dtype: dtypes.dtype, backend: Backend, args: Sequence[Any], options: dict[str, Any]) -> Tensor:
    """The older constructors, for which bare integers are sizes and any other sequence is data."""
    device = options.pop("device", None)
    if device is not None and backend_of(device).device.type != backend.device.type:
        raise RuntimeError(
            f"legacy constructor expects device type: {backend.device.type} but device type: {device} was passed"
        )
    backend = backend if device is None else backend_of(device)
    if not args and options.keys() == {"size"}:
        args = [Size(options.pop("size"))]
    elif not args and len(options) == 1 and options.keys() <= {"data", "other", "storage"}:
        args = [options.popitem()[1]]
    if options:
        raise TypeError(f"new() received an invalid combination of arguments: {sorted(options)}")
    if len(args) != 1 or isinstance(args[0], (Size, int, np.integer)):
        return allocate(integers(args) if args else (0,), dtype, backend)
    (source,) = args
    if isinstance(source, (UntypedStorage, TypedStorage)):
        return _on_whole(source.untyped(), dtype)
    if isinstance(source, Tensor):
        if source.dtype is not dtype or source.device.type != backend.device.type:
            raise TypeError(f"new(): expected a {dtype} tensor on {backend.device}, but got {source.type()}")
        return source[...]
    if not _is_sequence(source):
        raise TypeError(f"new(): data must be a sequence (got {type(source).__name__})")
    if isinstance(source, np.ndarray) and source.flags.writeable:
        return convert(_borrowed(source), dtype, backend)
    return tensor_from(source, dtype, backend)


@composite("Tensor")
def new(input: Tensor, *args: Any, **options: Any) -> Tensor:
    """A tensor with this one's dtype and device, from sizes, data or a storage."""
    return _legacy(input.dtype, input._kind.backend, args, options)


def _construct(cls: type[Tensor], *args: Any, **options: Any) -> Tensor:
    if len(args) == 1 and isinstance(args[0], Tensor) and not options:
        result = args[0][...]
    else:
        result = _legacy(dtypes.get_default_dtype(), CPU, args, options)
    return result if cls is Tensor else become(result, cls)


export(staticmethod(_construct), ["__new__"], ["Tensor"])
