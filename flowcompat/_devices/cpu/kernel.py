"""A kernel is a function of a task number. Its sizes are run-time arguments, so that new shapes need no compile."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from flowcompat._codegen import target
from flowcompat._codegen.ir import F32, F64, I64, Code, Pointer, Value
from flowcompat._core import dtypes
from flowcompat._core.backend import DATA_FIELD, Array, host_address
from flowcompat._devices.cpu.pool import REQUEST_WORDS, native_address, pool

planned = functools.lru_cache(maxsize=2048)
_MOST_SCRATCH = 1 << 34


class Kernel(Code):
    """Declare operands in the order in which a launch gives them, and sizes by name."""

    def __init__(self, title: str) -> None:
        super().__init__(title)
        self._operands, self._sizes = self.pointer_parameter(I64), self.pointer_parameter(I64)
        (self.task,) = self.integer_parameters(1)
        self.scratch = self.pointer_parameter()  # this thread's own, aligned to a cache line
        self.formats = ""
        self.size_names: list[str] = []

    def array(self, element: str = F32) -> Pointer:
        """A launch passes the array object itself, since reading its data pointer costs far more in Python."""
        self.formats += "Q"
        return self.pointer_at(self.pointer_at(self._operands[len(self.formats) - 1] + DATA_FIELD, I64)[0], element)

    def number(self) -> Value:
        self.formats += "d"
        return self._operands.of(F64)[len(self.formats) - 1]

    def size(self, name: str) -> Value:
        if name not in self.size_names:
            self.size_names.append(name)
        return self._sizes[self.size_names.index(name)]

    def sizes(self, names: str) -> list[Value]:
        return [self.size(name) for name in names.split()]

    def size_list(self, name: str, count: int) -> list[Value]:
        """Sizes that a launch gives as one sequence."""
        return [self.size(f"{name}.{place}") for place in range(count)]

    def size_block(self, name: str, count: int) -> Pointer:
        """The same, left in memory for a routine to read."""
        self.size_list(name, count)
        return self._sizes + self.size_names.index(f"{name}.0")

    @functools.cached_property
    def address(self) -> int:
        return native_address(self.finish())

    def launch(self, tasks: int, scratch: int = 0, /, **sizes: Any) -> Launch:
        """Fix the sizes, each an integer or a sequence of them. `scratch` counts the floats that each thread needs."""
        values = []
        for name in self.size_names:
            key, _, place = name.partition(".")
            given = sizes[key]
            values.append(given[int(place)] if place else given)
        if tasks >= 1 << 31 or scratch >= _MOST_SCRATCH:
            raise RuntimeError(f"{self.title}: the sizes {sizes} are too large to compute with")
        return Launch(self, np.array(values, np.int64), tasks, round_up(4 * scratch, 64))


_NULL = ctypes.create_string_buffer(DATA_FIELD + 8)  # reads as an array whose data pointer is null
_NULL_ADDRESS = ctypes.addressof(_NULL)


class Launch:
    """A kernel with its sizes. Call it with the arrays, or None, and then the numbers."""

    def __init__(self, kernel: Kernel, sizes: Array, tasks: int, scratch_bytes: int) -> None:
        self.sizes, self.arrays = sizes, kernel.formats.count("Q")
        pack = struct.Struct("Q" * REQUEST_WORDS + kernel.formats).pack
        self.start = (pack, scratch_bytes, tasks, kernel.address, host_address(sizes))

    def __call__(self, *operands: Any) -> None:
        arrays = operands[: self.arrays]
        words = [id(array) if type(array) is ndarray else _stand_in(array) for array in arrays]
        pool.run(*self.start, *words, *operands[self.arrays :])


def _stand_in(array: Any) -> int:
    if array is not None:
        host_address(array)  # raises for a tensor whose storage is gone
        raise TypeError(f"a kernel cannot read a {type(array).__name__}")
    return _NULL_ADDRESS


def setup() -> tuple[target.Target, int]:
    """What every plan depends on besides its op: the vector shape and the number of threads."""
    return target.forced or target.native(), pool.threads


@functools.cache
def is_single_or_half(dtype: dtypes.dtype) -> bool:
    """Whether kernels, which compute in float32, can read and write this dtype with no loss."""
    return dtype in (dtypes.float32, dtypes.bfloat16) or (dtype is dtypes.float16 and target.host().converts_float16)


def divide_up(count: int, divisor: int) -> int:
    return -(-count // divisor)


def round_up(count: int, multiple: int) -> int:
    return divide_up(count, multiple) * multiple


def even_blocks(count: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal blocks of about `most` that cover `count`."""
    return round_up(divide_up(count, divide_up(count, round_up(max(most, 1), multiple))), multiple)


def split_index(index: Value, sizes: Sequence[Any]) -> list[Value]:
    """A flat index as one index for each of `sizes`, the last of which moves fastest, with what is left first."""
    indices = []
    for size in reversed(sizes):
        indices.append(index % size)
        index = index // size
    return [index, *reversed(indices)]


def dot(indices: Sequence[Any], strides: Sequence[Any]) -> Any:
    return sum(index * stride for index, stride in zip(indices, strides, strict=True))


def merge_dims(shape: Sequence[int], strides: Sequence[Sequence[int]], dims: Sequence[int]) -> list[tuple[int, ...]]:
    """The fewest loops that walk `dims`, outermost first. Each is its size, then its stride in each operand."""
    loops: list[tuple[int, ...]] = []
    for dim in dims:
        size, steps = shape[dim], [each[dim] for each in strides]
        if size != 1:
            joins = loops and all(outer == size * step for outer, step in zip(loops[-1][1:], steps))
            loops.append((size * loops.pop()[0] if joins else size, *steps))
    return loops


def padded_loops(loops: Sequence[tuple[int, ...]], count: int, operands: int) -> list[tuple[int, ...]]:
    """Exactly `count` loops, by adding outer ones of size 1."""
    return [(1, *[0] * operands)] * (count - len(loops)) + list(loops)
