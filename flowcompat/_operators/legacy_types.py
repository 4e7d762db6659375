"""`FloatTensor`, `FloatStorage` and their kin: classes that stand for a dtype."""

from __future__ import annotations

from typing import Any

from flowcompat._core import dtypes
from flowcompat._core.dispatch import EXPORTS, composite, export
from flowcompat._core.tensor import Tensor
from flowcompat._core.typed_storage import TypedStorage

_NAMES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"


class TensorType(type):
    """Makes `isinstance(x, FloatTensor)` ask about dtype and device, and calling the class make a plain tensor."""

    dtype: dtypes.dtype
    is_cuda: bool

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Tensor) and instance.dtype is cls.dtype and instance.is_cuda == cls.is_cuda

    def __call__(cls, *args: Any, **kwargs: Any) -> Tensor:
        return EXPORTS[""]["empty"](0, dtype=cls.dtype, device="cuda" if cls.is_cuda else "cpu").new(*args, **kwargs)


def _type_name(dtype: dtypes.dtype, device_type: str) -> str:
    return f"torch.{'' if device_type == 'cpu' else f'{device_type}.'}{dtype.label}Tensor"


BY_NAME: dict[str, TensorType] = {}
for _dtype in map(dtypes.named, _NAMES.split()):
    for _namespace, _device_type in (("torch", "cpu"), ("cuda", "cuda")):
        _module = "flowcompat.cuda" if _namespace == "cuda" else "flowcompat"
        _members = {"dtype": _dtype, "is_cuda": _namespace == "cuda", "is_sparse": False, "__module__": _module}
        _class = BY_NAME[_type_name(_dtype, _device_type)] = TensorType(f"{_dtype.label}Tensor", (), _members)
        export(_class, [_class.__name__], [_namespace])

export(TypedStorage, ["TypedStorage", "Storage"], ["torch"])
for _dtype in map(dtypes.named, f"{_NAMES} complex64 complex128".split()):
    _storage = type(f"{_dtype.label}Storage", (TypedStorage,), {"dtype": _dtype, "__module__": "flowcompat"})
    export(_storage, [_storage.__name__], ["torch"])


def _resolve(given: Any) -> Any:
    if isinstance(given, str) and given not in BY_NAME:
        raise ValueError(f"invalid type: '{given}'")
    return BY_NAME[given] if isinstance(given, str) else given


@composite("Tensor", name="type")
def type_(input: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """The name of this tensor's type or, given a dtype, such a name or such a class, the tensor converted to it."""
    if dtype is None:
        return _type_name(input.dtype, input.device.type)
    wanted = _resolve(dtype)
    if wanted is Tensor:
        return input.to("cpu", dtypes.get_default_dtype())
    if not isinstance(wanted, TensorType):
        return input.to(wanted)
    place = input.device if wanted.is_cuda == input.is_cuda else "cuda" if wanted.is_cuda else "cpu"
    return input.to(place, wanted.dtype)


@composite("torch")
def set_default_tensor_type(t: Any) -> None:
    """Set the default dtype and device from a class such as `DoubleTensor`."""
    wanted = _resolve(t)
    dtypes.set_default_dtype(wanted.dtype)
    EXPORTS[""]["set_default_device"]("cuda" if wanted.is_cuda else None)


@composite("torch")
def typename(obj: Any) -> str:
    """The name of a tensor's type, or the qualified name of any other object or its class."""
    if isinstance(obj, Tensor):
        return obj.type()
    named = obj if hasattr(obj, "__qualname__") else type(obj)
    return named.__qualname__ if named.__module__ == "builtins" else f"{named.__module__}.{named.__qualname__}"


@composite("Tensor")
def storage(input: Tensor) -> Any:
    """The storage, counted in elements."""
    return TypedStorage(wrap_storage=input.untyped_storage(), dtype=input.dtype)
