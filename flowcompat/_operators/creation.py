"""New tensors from a shape: empty, filled with one value, or counting."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowcompat._core import dtypes, geometry
from flowcompat._core.autograd.graph import requires_grad
from flowcompat._core.backend import META, QUIET, Array, Backend, Shape, backend_of
from flowcompat._core.device import strided
from flowcompat._core.dispatch import composite
from flowcompat._core.elementwise import NUMBERS, scalar_array
from flowcompat._core.geometry import integers
from flowcompat._core.mutation import assign
from flowcompat._core.primitive import Writer, writer
from flowcompat._core.tensor import Tensor, allocate, from_host
from flowcompat._operators.conversion import strides_for
from flowcompat._operators.views import sizes_of


def options_of(
    usual: dtypes.dtype | None = None,
    like: Tensor | None = None,
    /,
    *,
    dtype: Any = None,
    layout: Any = None,
    device: Any = None,
    pin_memory: bool | None = False,
    requires_grad: bool | None = False,
) -> tuple[dtypes.dtype, Backend, bool]:
    """The dtype, device and `requires_grad` that a factory's keywords ask for. What they leave open follows `like`."""
    if layout is not None and layout is not strided:
        raise NotImplementedError(f"flowcompat has only strided tensors, not {layout}")
    if pin_memory:
        backend_of("cuda")  # as for `Tensor.pin_memory`, ordinary memory serves wherever there is a GPU
    if dtype is None:
        dtype = usual or (dtypes.get_default_dtype() if like is None else like._kind.dtype)
    backend = like._kind.backend if device is None and like is not None else backend_of(device)
    return dtypes.as_dtype(dtype), backend, bool(requires_grad)


def factory(*namespaces: str, name: str = "") -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """`composite`, for an op that makes a tensor: given `out=`, it takes its dtype and device from that."""

    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        function.follows_out = True  # type: ignore[attr-defined]
        return composite(*namespaces, name=name)(function)

    return register


def made(
    shape: Shape, options: tuple[dtypes.dtype, Backend, bool], fill: Callable[[Tensor], Any], strides: Any = None
) -> Tensor:
    """A new tensor, which `fill` has written to. That is no in-place change as far as anyone can tell."""
    dtype, backend, needs_grad = options
    result = allocate(shape, dtype, backend, strides)
    fill(result)
    result._counter = None
    return result.requires_grad_() if needs_grad else result


def made_like(input: Tensor, fill: Callable[[Tensor], Any], memory_format: Any = None, **options: Any) -> Tensor:
    """`made`, for the `*_like` factories."""
    return made(input._array.shape, options_of(None, input, **options), fill, strides_for(input, memory_format))


def _fits(value: Any, dtype: dtypes.dtype) -> bool:
    if dtype is dtypes.bool_ or dtype.bits_only:
        return True
    if value.imag and not dtype.is_complex:
        return False
    if dtype.category == dtypes.INTEGRAL:
        limits = dtypes.iinfo(dtype)
        least = -limits.max if isinstance(value, int) and not dtype.is_signed else limits.min  # these wrap
        return least <= value.real <= limits.max
    largest = dtypes.finfo(dtype).max
    return not any(largest < abs(part) < math.inf for part in (value.real, value.imag))


def number_of(value: Any) -> Any:
    """An argument that has to be one number, as Python's own."""
    if isinstance(value, np.generic) or (isinstance(value, (Tensor, np.ndarray)) and not value.ndim):
        return value.item()
    if not isinstance(value, NUMBERS):
        raise TypeError(f"expected a Number, but got {type(value).__name__}")
    return value


def checked_scalar(value: Any, dtype: dtypes.dtype) -> np.ndarray[Any, Any]:
    """A number as a 0-d host array, unless it is out of the dtype's range."""
    if type(value) in (int, float, bool) and 0 <= value <= 127 and dtype.opmath is dtype:
        return np.array(value, dtype.numpy)
    value = number_of(value)
    if not _fits(value, dtype):
        raise RuntimeError(f"value cannot be converted to type {dtype.name} without overflow: {value}")
    return scalar_array(value, dtype)


def filler(value: Any) -> Callable[[Tensor], Any]:
    """A `fill` for `made` that sets every element to one number."""

    def fill(result: Tensor) -> None:
        backend = result._kind.backend
        backend.run(_fill, backend.xp, result._array, checked_scalar(value, result._kind.dtype))

    return fill


def _leave(result: Tensor) -> None:
    """The `fill` of an empty tensor."""


def _fill(xp: Any, input: Array, value: Array) -> None:
    if xp is not np and not value and any(value.tobytes()):  # CuPy's `fill` takes -0.0 for 0.0
        xp.copyto(input, xp.asarray(value))
    else:
        input.fill(value)


def _filling(node: str) -> Writer:
    return writer(lambda input, value: None, node, {"input": lambda grad: zeros_like(grad)})(_fill)


_fill_with, _zero = _filling("FillBackward2"), _filling("ZeroBackward0")


def _each_place_once(input: Tensor) -> Tensor:
    """A view without the repeats of an expanded tensor. Filling is the one write for which they do no harm."""
    if input._storage is None or 0 not in input._strides or requires_grad(input):
        return input
    return input[tuple(slice(None) if stride else slice(1) for stride in input._strides)]


@composite("torch", "Tensor")
def fill_(input: Tensor, value: Any) -> Tensor:
    """Set every element to `value`."""
    if not isinstance(value, Tensor):
        _fill_with.inplace(_each_place_once(input), checked_scalar(value, input._kind.dtype))
    elif value.ndim:
        raise RuntimeError(f"fill_ only supports 0-dimension value tensor but got tensor with {value.ndim} dimensions.")
    else:
        _each_place_once(input).copy_(value)
    return input


@composite("torch")
def fill(input: Tensor, value: Any) -> Tensor:
    """`fill_` on a copy."""
    return input.clone().fill_(value)


@composite("torch", "Tensor")
def zero_(input: Tensor) -> Tensor:
    """Set every element to zero."""
    _zero.inplace(_each_place_once(input), np.zeros((), input._array.dtype))
    return input


@factory("torch")
def empty(*sizes: Any, size: Sequence[int] | None = None, memory_format: Any = None, **options: Any) -> Tensor:
    """A tensor whose elements are whatever the memory held."""
    shape = sizes_of(sizes, size)
    strides = None if memory_format is None else geometry.format_strides(shape, memory_format)
    return made(shape, options_of(**options), _leave, strides)


@composite("torch")
def empty_strided(size: Sequence[int], stride: Sequence[int], **options: Any) -> Tensor:
    """`empty`, with these strides."""
    return made(integers((size,)), options_of(**options), _leave, integers((stride,)))


@composite("torch")
def empty_permuted(size: Sequence[int], physical_layout: Sequence[int], **options: Any) -> Tensor:
    """`empty`, with the dimensions in memory in this order, the outermost first."""
    shape, order = integers((size,)), integers((physical_layout,))
    if sorted(order) != list(range(len(shape))):
        raise RuntimeError(f"physical_layout {list(order)} has to name each of the {len(shape)} dimensions once")
    return made(shape, options_of(**options), _leave, geometry.strides_in_order(shape, order[::-1]))


@factory("torch")
def zeros(*sizes: Any, size: Sequence[int] | None = None, **options: Any) -> Tensor:
    """A tensor of zeros."""
    return made(sizes_of(sizes, size), options_of(**options), filler(0))


@factory("torch")
def ones(*sizes: Any, size: Sequence[int] | None = None, **options: Any) -> Tensor:
    """A tensor of ones."""
    return made(sizes_of(sizes, size), options_of(**options), filler(1))


@factory("torch")
def full(size: Sequence[int], fill_value: Any, **options: Any) -> Tensor:
    """A tensor filled with one value, which also suggests the dtype."""
    value = number_of(fill_value)
    return made(integers(size), options_of(dtypes.of_scalar(value), **options), filler(value))


@composite("torch")
def scalar_tensor(s: Any, **options: Any) -> Tensor:
    """A 0-d tensor of the default dtype."""
    return made((), options_of(**options), filler(s))


@composite("torch")
def empty_like(input: Tensor, **options: Any) -> Tensor:
    """`empty`, with the shape, dtype, device and dimension order of `input`."""
    return made_like(input, _leave, **options)


@composite("torch")
def zeros_like(input: Tensor, **options: Any) -> Tensor:
    """`zeros`, with the shape, dtype, device and dimension order of `input`."""
    return made_like(input, filler(0), **options)


@composite("torch")
def ones_like(input: Tensor, **options: Any) -> Tensor:
    """`ones`, with the shape, dtype, device and dimension order of `input`."""
    return made_like(input, filler(1), **options)


@composite("torch")
def full_like(input: Tensor, fill_value: Any, **options: Any) -> Tensor:
    """`full`, with the shape, dtype, device and dimension order of `input`."""
    return made_like(input, filler(fill_value), **options)


@composite("Tensor")
def new_empty(input: Tensor, *sizes: Any, size: Sequence[int] | None = None, **options: Any) -> Tensor:
    """`empty`, with this tensor's dtype and device."""
    return made(sizes_of(sizes, size), options_of(None, input, **options), _leave)


@composite("Tensor")
def new_empty_strided(input: Tensor, size: Sequence[int], stride: Sequence[int], **options: Any) -> Tensor:
    """`empty_strided`, with this tensor's dtype and device."""
    return made(integers((size,)), options_of(None, input, **options), _leave, integers((stride,)))


@composite("Tensor")
def new_zeros(input: Tensor, *sizes: Any, size: Sequence[int] | None = None, **options: Any) -> Tensor:
    """`zeros`, with this tensor's dtype and device."""
    return made(sizes_of(sizes, size), options_of(None, input, **options), filler(0))


@composite("Tensor")
def new_ones(input: Tensor, *sizes: Any, size: Sequence[int] | None = None, **options: Any) -> Tensor:
    """`ones`, with this tensor's dtype and device."""
    return made(sizes_of(sizes, size), options_of(None, input, **options), filler(1))


@composite("Tensor")
def new_full(input: Tensor, size: Sequence[int], fill_value: Any, **options: Any) -> Tensor:
    """`full`, with this tensor's dtype and device."""
    return made(integers(size), options_of(None, input, **options), filler(fill_value))


@factory("torch")
def eye(n: int, m: int | None = None, **options: Any) -> Tensor:
    """A matrix with ones on its diagonal, and zeros elsewhere."""
    shape = integers((n, n if m is None else m))
    return made(shape, options_of(**options), lambda result: result.zero_().diagonal().fill_(1))


def computed(shape: Shape, options: tuple[dtypes.dtype, Backend, bool], values: Callable[[], Array]) -> Tensor:
    """`made`, from values that numpy works out on the host unless the tensor is on `meta`."""
    return made(shape, options, lambda result: options[1] is META or assign(result, from_host(values())))


def _progression(start: Any, step: Any, count: int, dtype: dtypes.dtype) -> Array:
    if dtype.category <= dtypes.INTEGRAL:
        start, step = int(start), int(step)
        return np.arange(start, start + count * step, step, dtype=np.int64) if step else np.full(count, start)
    return np.arange(count, dtype=np.float64) * step + start


def _check_range(name: str, start: Any, end: Any, step: Any) -> None:
    if not abs(step) > 0:
        raise RuntimeError(f"{name}: step must be nonzero")
    if not (math.isfinite(start) and math.isfinite(end)):
        raise RuntimeError(f"{name}: unsupported range: {start} -> {end}")
    if end < start if step > 0 else end > start:
        raise RuntimeError(f"{name}: upper bound and lower bound inconsistent with step sign")


@factory("torch")
def arange(start: Any = None, end: Any = None, step: Any = 1, **options: Any) -> Tensor:
    """The numbers from `start` up to `end`, which is left out. One bound alone is the end."""
    if start is None or end is None:
        start, end = 0, start if end is None else end
    start, end, step = number_of(start), number_of(end), number_of(step)
    whole = isinstance(start, int) and isinstance(end, int) and isinstance(step, int)
    chosen = options_of(dtypes.int64 if whole else None, **options)
    if chosen[0].category not in (dtypes.INTEGRAL, dtypes.FLOATING):
        raise NotImplementedError(f"\"arange\" not implemented for '{chosen[0].label}'")
    _check_range("arange", start, end, step)
    count = -((start - end) // step) if whole else math.ceil((end - start) / step)
    return computed((count,), chosen, lambda: _progression(start, step, count, chosen[0]))


@factory("torch", name="range")
def range_(start: Any, end: Any, step: Any = 1, **options: Any) -> Tensor:
    """The numbers from `start` up to and including `end`."""
    start, end, step, chosen = number_of(start), number_of(end), number_of(step), options_of(**options)
    _check_range("range", start, end, step)
    count = int((end - start) / step) + 1
    return computed((count,), chosen, lambda: _progression(start, step, count, chosen[0]))


def _spaced(start: Any, end: Any, steps: int, precision: Any) -> Array:
    """Each half counts from its own end, so that both ends are exact. The step is rounded to `precision`."""
    start, end = precision(start), precision(end)
    if steps < 2:
        return np.full(steps, start)
    step, places = (end - start) / precision(steps - 1), np.arange(steps, dtype=np.float64)
    return np.where(places < steps // 2, start + step * places, end - step * places[::-1])


def _spacing_options(name: str, start: Any, end: Any, steps: int, options: dict[str, Any]) -> Any:
    if operator.index(steps) < 0:
        raise RuntimeError(f"{name}: number of steps must be non-negative, but got {steps}")
    is_complex = isinstance(start, complex) or isinstance(end, complex)
    chosen = options_of(dtypes.of_scalar(1j if is_complex else 1.0), **options)
    if is_complex and not chosen[0].is_complex:
        raise RuntimeError(f"{name}(): inferred dtype is complex, and can't be safely cast to passed dtype {chosen[0]}")
    return chosen


@factory("torch")
def linspace(start: Any, end: Any, steps: int, **options: Any) -> Tensor:
    """`steps` evenly spaced numbers, both ends included."""
    start, end = number_of(start), number_of(end)
    chosen = _spacing_options("linspace", start, end, steps, options)
    dtype = chosen[0]
    if dtype.category <= dtypes.INTEGRAL:
        start, end, dtype = int(start), int(end), dtypes.float64
    return computed((int(steps),), chosen, lambda: _spaced(start, end, int(steps), dtype.opmath.numpy.type))


@factory("torch")
def logspace(start: Any, end: Any, steps: int, base: float = 10.0, **options: Any) -> Tensor:
    """`base` to the power of `steps` evenly spaced numbers."""
    start, end = number_of(start), number_of(end)
    chosen = _spacing_options("logspace", start, end, steps, options)
    precision = np.complex128 if chosen[0].is_complex else np.float64
    return computed(
        (int(steps),), chosen, lambda: QUIET.copy().run(np.power, base, _spaced(start, end, int(steps), precision))
    )
