"""Reading, writing and combining the elements that index tensors name. Every indexed op comes down to these.

An address is `start, *indices`: int64 or int32 tensors that broadcast together, for consecutive dimensions from
`start`. Callers check the bounds first, since a GPU would not.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowcompat._core import dtypes, geometry
from flowcompat._core.backend import META, Array, Backend, Shape
from flowcompat._core.primitive import Primitive, Spec, Writer, like, primitive, writer
from flowcompat._core.tensor import Tensor, allocate, wrap

_FEW = 32  # up to here, Python finds the extremes of a list sooner than numpy does of an array
_ATOMIC_TYPES = ("int32", "int64", "uint32", "uint64", "float32", "float64")  # what CuPy's `at` takes


def counting(length: int, backend: Backend, shape: Shape | None = None) -> Tensor:
    """0, 1, 2 and so on, as an int64 vector or in the given shape."""
    if backend is META:
        return allocate(shape or (length,), dtypes.int64, META)
    numbers = backend.run(backend.xp.arange, 0, length, 1, np.int64)
    return wrap(numbers.reshape(shape or (length,)), backend.kinds[dtypes.int64])


def outlier(index: Tensor, low: int, end: int) -> int | None:
    """A value of `index` outside `range(low, end)`, if there is one."""
    array, backend = index._array, index._kind.backend
    if not array.size or backend is META:
        return None
    if array.size <= _FEW:
        values = backend.download(array).ravel().tolist()
        least, most = min(values), max(values)
    else:
        array = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
        if low == 0 and int(backend.run(array.view(f"u{array.itemsize}").max)) < end:
            return None  # in one pass, since negative numbers are huge when unsigned
        least, most = int(backend.run(array.min)), int(backend.run(array.max))
    return most if most >= end else least if least < low else None


def addressed_shape(shape: Shape, start: int, indices: Sequence[Tensor]) -> Shape:
    """The shape of what an address names."""
    shapes = [index._array.shape for index in indices]
    try:
        common = shapes[0] if len(shapes) == 1 else geometry.broadcast_shapes(*shapes)
    except RuntimeError:
        listed = ", ".join(str(list(each)) for each in shapes)
        raise IndexError(
            f"shape mismatch: indexing tensors could not be broadcast together with shapes {listed}"
        ) from None
    return (*shape[:start], *common, *shape[start + len(indices) :])


def _key(start: int, indices: Sequence[Array]) -> tuple[Any, ...]:
    return (*[slice(None)] * start, *indices)


def _read_rule(input: Tensor, start: int, *indices: Tensor) -> Spec:
    return Spec(addressed_shape(input._array.shape, start, indices), input._kind.dtype)


def _read(xp: Any, input: Array, start: int, *indices: Array) -> Array:
    if len(indices) == 1 and input.flags.c_contiguous and input.size and getattr(input.flags, "aligned", True):
        return input.take(indices[0], start)  # quicker, but it would copy any other input whole
    return input[_key(start, indices)]


def _read_grad(grad: Tensor, input_shape: Shape, start: int, indices: Sequence[Tensor]) -> Tensor:
    return add_at.inplace(grad.new_zeros(input_shape), grad, start, *indices)


def reader(node: str) -> Primitive:
    """The op `(input, start, *indices)`, under this name in the backward graph."""
    return primitive(_read_rule, node, {"input": _read_grad})(_read)


def _write(xp: Any, input: Array, values: Array, start: int, *indices: Array) -> None:
    input[_key(start, indices)] = values


def _write_grad(grad: Tensor, start: int, indices: Sequence[Tensor]) -> Tensor:
    return write_at(grad, grad.new_zeros(()), start, *indices)


def _values_grad(grad: Tensor, start: int, indices: Sequence[Tensor]) -> Tensor:
    return read_at(grad, start, *indices)


def overwriter(node: str) -> Writer:
    """The op `(input, values, start, *indices)`, under this name in the backward graph."""
    return writer(like, node, {"input": _write_grad, "values": _values_grad})(_write)


def _places(xp: Any, shape: Shape, strides: Shape, start: int, indices: Sequence[Array]) -> Array:
    """For each addressed element, how far it lies from the array's first."""
    end = start + len(indices)
    chosen = sum(index.astype("int64") % n * step for index, n, step in zip(indices, shape[start:], strides[start:]))
    before = [xp.arange(n) * step for n, step in zip(shape[:start], strides)]
    after = [xp.arange(n) * step for n, step in zip(shape[end:], strides[end:])]
    return _outer_sum(xp, [*before, xp.asarray(chosen), *after])


def _outer_sum(xp: Any, terms: Sequence[Array]) -> Array:
    total = terms[0]
    for term in terms[1:]:
        total = total.reshape(total.shape + (1,) * term.ndim) + term
    return total


def _combiner(ufunc: str) -> Callable[..., None]:
    def combine(xp: Any, input: Array, values: Array, start: int, *indices: Array) -> None:
        if not input.size:
            return
        # `at` is many times quicker with one flat index than with any other.
        strides = tuple(stride // input.itemsize for stride in input.strides)
        flat = xp.lib.stride_tricks.as_strided(input, (geometry.extent(input.shape, strides),), (input.itemsize,))
        places = _places(xp, input.shape, strides, start, indices)
        places, values = places.ravel(), xp.broadcast_to(values, places.shape).ravel()
        if xp is np or (ufunc != "multiply" and input.dtype.name in _ATOMIC_TYPES):
            getattr(xp, ufunc).at(flat, places, values)
        else:
            on_host = flat.get()
            getattr(np, ufunc).at(on_host, places.get(), values.get())
            flat.set(on_host)

    combine.__name__ = f"{ufunc}_at"
    return combine


def adder(node: str) -> Writer:
    """The op `(input, values, start, *indices)`, under this name in the backward graph."""
    return writer(like, node, {"input": lambda grad: grad, "values": _values_grad}, widen=True)(_combiner("add"))


def _extreme_grads(
    grad: Tensor, input: Tensor, values: Tensor, result: Tensor, start: int, indices: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Those that tie for the extreme share its gradient."""
    input_wins, value_wins = input == result, values == read_at(result, start, *indices)
    share = grad / add_at(input_wins.to(grad.dtype), value_wins.to(grad.dtype), start, *indices)
    return input_wins * share, value_wins * read_at(share, start, *indices)


def _product_grads(
    grad: Tensor, input: Tensor, values: Tensor, start: int, indices: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Each factor gets the product of the others, which a zero among them must not turn into NaN."""
    input_zero, value_zero = input == 0, values == 0
    input, values = input.masked_fill(input_zero, 1), values.masked_fill(value_zero, 1)
    zeros = add_at(input_zero.long(), value_zero.long(), start, *indices)
    scaled = grad * multiply_at(input, values, start, *indices).conj()
    for_values = read_at(scaled, start, *indices) / values.conj()
    return (
        (scaled / input.conj()).masked_fill(zeros > input_zero, 0),
        for_values.masked_fill(read_at(zeros, start, *indices) > value_zero, 0),
    )


read_at, write_at, add_at = reader("IndexBackward0"), overwriter("IndexPutBackward0"), adder("IndexPutBackward0")
multiply_at = writer(like, "ScatterReduceBackward0", _product_grads, widen=True)(_combiner("multiply"))
maximum_at = writer(like, "ScatterReduceBackward0", _extreme_grads, widen=True)(_combiner("maximum"))
minimum_at = writer(like, "ScatterReduceBackward0", _extreme_grads, widen=True)(_combiner("minimum"))
