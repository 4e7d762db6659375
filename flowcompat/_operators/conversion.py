"""Copies of a tensor: as it is, or with another dtype, device or memory format."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from flowcompat._core import dtypes, geometry
from flowcompat._core.autograd.derivative import Derivative
from flowcompat._core.autograd.graph import requires_grad
from flowcompat._core.backend import CPU, META, Backend, Shape, backend_of
from flowcompat._core.device import contiguous_format, device, memory_format, preserve_format, strided
from flowcompat._core.dispatch import composite, export
from flowcompat._core.elementwise import NUMBERS, scalar_array
from flowcompat._core.mutation import converted, copy_into
from flowcompat._core.state import state
from flowcompat._core.tensor import Tensor, from_host

_CLONE = Derivative("CloneBackward0", ["input"], {"input": lambda grad: grad})
_TO_COPY = Derivative("ToCopyBackward0", ["input"], {"input": lambda grad: grad})


def strides_for(input: Tensor, format: memory_format | None) -> Shape | None:
    """The strides of a new tensor like `input` under a `memory_format=` argument. None means contiguous."""
    if format is None or format is preserve_format:
        return None if input._storage is None else geometry.preserved_strides(*input._layout())
    if not isinstance(format, memory_format):
        raise TypeError(f"argument 'memory_format' must be torch.memory_format, not {type(format).__name__}")
    return geometry.format_strides(input._array.shape, format)


def _copy(input: Tensor, dtype: dtypes.dtype, backend: Backend, format: Any, derivative: Derivative) -> Tensor:
    result = converted(input, dtype, backend, strides_for(input, format))
    if state.grad and requires_grad(input) and (node := derivative.begin((input,))):
        node.finish(result)
    return result


@composite("torch", "Tensor")
def clone(input: Tensor, *, memory_format: memory_format | None = None) -> Tensor:
    """A copy that gradients flow back through."""
    return _copy(input, input._kind.dtype, input._kind.backend, memory_format, _CLONE)


@composite("Tensor")
def contiguous(input: Tensor, *, memory_format: memory_format = contiguous_format) -> Tensor:
    """This tensor if it is laid out in `memory_format`, or else a copy that is."""
    if input.is_contiguous(memory_format):
        return input
    if memory_format is preserve_format:
        raise RuntimeError("preserve memory format is unsupported by the contiguous operator")
    return _copy(input, input._kind.dtype, input._kind.backend, memory_format, _CLONE)


def parse_to(*args: Any, **kwargs: Any) -> tuple[Any, dtypes.dtype | None, bool, memory_format | None]:
    """Device, dtype, `copy` and memory format from any of the ways to call `to`."""
    rest = list(args)
    other = rest.pop(0) if rest and isinstance(rest[0], Tensor) else kwargs.pop("other", kwargs.pop("tensor", None))
    if other is not None:
        rest[:0] = other.device, other.dtype
    names = ["device", "dtype", "non_blocking", "copy"]
    if rest and isinstance(rest[0], (dtypes.dtype, type)):
        del names[0]
    given = dict(zip(names, rest))
    if len(rest) > len(names) or given.keys() & kwargs.keys() or kwargs.keys() - {*names, *_TO_KEYWORDS}:
        raise TypeError(f"to() received an invalid combination of arguments: {args}, {kwargs}")
    given.update(kwargs)
    if given.get("layout") not in (None, strided):
        raise NotImplementedError(f"flowcompat has only strided tensors, not {given['layout']}")
    place, dtype = given.get("device"), given.get("dtype")
    return (
        None if place is None else device(place),
        None if dtype is None else dtypes.as_dtype(dtype),
        bool(given.get("copy")),
        given.get("memory_format"),
    )


_TO_KEYWORDS = ("device", "memory_format", "layout")


def convert(input: Tensor, dtype: dtypes.dtype, backend: Backend, format: Any = None, copy: bool = False) -> Tensor:
    kind = input._kind
    same_format = format is None or format is preserve_format or geometry.suggest_format(*input._layout()) is format
    if dtype is kind.dtype and backend is kind.backend and same_format and not copy:
        return input
    return _copy(input, dtype, backend, format, _TO_COPY)


@composite("Tensor")
def to(input: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """This tensor with another device, dtype or memory format; itself, if nothing changes.

    Copies are complete when the call returns, which `non_blocking=True` allows.
    """
    kind = input._kind
    if len(args) == 1 and not kwargs and type(args[0]) is dtypes.dtype:
        return input if args[0] is kind.dtype else _copy(input, args[0], kind.backend, None, _TO_COPY)
    place, dtype, copy, format = parse_to(*args, **kwargs)
    return convert(input, dtype or kind.dtype, kind.backend if place is None else backend_of(place), format, copy)


def _cast_to(dtype: dtypes.dtype) -> Callable[..., Tensor]:
    def cast(input: Tensor, *, memory_format: memory_format | None = None) -> Tensor:
        return convert(input, dtype, input._kind.backend, memory_format)

    cast.__doc__ = f"This tensor as {dtype.name}."
    return cast


_CASTS = "bool short int long half bfloat16 float double chalf cfloat cdouble"
for _method, _name in {"byte": "uint8", "char": "int8", **{name: name for name in _CASTS.split()}}.items():
    composite("Tensor", name=_method)(_cast_to(dtypes.named(_name)))


@composite("Tensor")
def type_as(input: Tensor, other: Tensor) -> Tensor:
    """This tensor with the dtype and device of `other`."""
    return convert(input, other._kind.dtype, other._kind.backend)


@composite("Tensor")
def cpu(input: Tensor, *, memory_format: memory_format | None = None) -> Tensor:
    """This tensor on the CPU."""
    return convert(input, input._kind.dtype, CPU, memory_format)


@composite("Tensor")
def cuda(
    input: Tensor, device: Any = None, non_blocking: bool = False, *, memory_format: memory_format | None = None
) -> Tensor:
    """This tensor on a GPU."""
    backend = backend_of("cuda" if device is None else device)
    if backend.device.type != "cuda":
        raise RuntimeError(f"Invalid device, must be cuda device, but got {backend.device}")
    return convert(input, input._kind.dtype, backend, memory_format)


@composite("Tensor")
def copy_(input: Tensor, other: Any, non_blocking: bool = False) -> Tensor:
    """Overwrite the elements with those of `other`, broadcast and converted."""
    if isinstance(other, NUMBERS):
        other = from_host(scalar_array(other, input._kind.dtype))
    elif not isinstance(other, Tensor):
        raise TypeError(f"copy_(): argument 'other' must be Tensor, not {type(other).__name__}")
    return copy_into(input, other)


@composite("Tensor")
def to_dense(input: Tensor, dtype: dtypes.dtype | None = None) -> Tensor:
    """This tensor, which is dense already."""
    return input if dtype is None else input.to(dtype)


@composite("Tensor")
def pin_memory(input: Tensor) -> Tensor:
    """A copy to upload from. It is in ordinary memory, since CuPy stages uploads through pinned buffers itself."""
    backend_of("cuda")
    return input.clone()


@composite("Tensor")
def is_pinned(input: Tensor) -> bool:
    """False: see `pin_memory`."""
    return False


@composite("Tensor")
def record_stream(input: Tensor, stream: Any) -> None:
    """Nothing is needed: all work on a GPU goes through one queue, so memory cannot be reused too early."""


@composite("Tensor")
def share_memory_(input: Tensor) -> Tensor:
    """Move the storage to memory that other processes can map."""
    from flowcompat.multiprocessing import sharing  # loads multiprocessing, which most programs never need

    if input._kind.backend is CPU and not input.is_shared():
        sharing.share(input.untyped_storage())
    return input


@composite("Tensor")
def is_shared(input: Tensor) -> bool:
    """Whether other processes can map the storage."""
    return input.untyped_storage().is_shared()


def host_array(input: Tensor) -> np.ndarray[Any, Any]:
    """The elements, for reading, in a dtype that numpy converts to Python numbers."""
    kind = input._kind
    array = kind.backend.download(input._array)
    return array if kind.dtype.opmath is kind.dtype else array.astype(kind.dtype.opmath.numpy)


@composite("Tensor")
def item(input: Tensor) -> Any:
    """The only element, as a Python number."""
    if input._array.size != 1:
        raise RuntimeError(f"a Tensor with {input._array.size} elements cannot be converted to Scalar")
    if input._kind.backend is META:
        raise RuntimeError("Tensor.item() cannot be called on meta tensors")
    return host_array(input).item()


@composite("Tensor")
def tolist(input: Tensor) -> Any:
    """The elements, as nested lists of Python numbers."""
    return host_array(input).tolist()


@composite("torch", "Tensor")
def is_nonzero(input: Tensor) -> bool:
    """Whether the only element is not zero."""
    size = input._array.size
    if size != 1:
        raise RuntimeError(
            f"Boolean value of Tensor with {'more than one value' if size else 'no values'} is ambiguous"
        )
    return bool(item(input))


def _as_number(convert: Callable[[Any], Any]) -> Callable[[Tensor], Any]:
    def method(input: Tensor) -> Any:
        if input._array.size != 1:
            raise ValueError("only one element tensors can be converted to Python scalars")
        return convert(item(input))

    return method


def _as_index(input: Tensor) -> int:
    if input._kind.dtype.category > dtypes.INTEGRAL or input._array.size != 1:
        raise TypeError("only integer tensors of a single element can be converted to an index")
    return int(item(input))


def _format(input: Tensor, specification: str) -> str:
    if type(input) is Tensor and not input._array.ndim and not input.is_meta:
        return format(item(input), specification)
    return object.__format__(input, specification)


export(is_nonzero, ["__bool__"], ["Tensor"])
export(_as_index, ["__index__"], ["Tensor"])
export(_format, ["__format__"], ["Tensor"])
for _number in (int, float, complex):
    export(_as_number(_number), [f"__{_number.__name__}__"], ["Tensor"])
