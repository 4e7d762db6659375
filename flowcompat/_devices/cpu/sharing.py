"""Shares a reference kernel among the threads, where there is no generated one. numpy drops the GIL in its loops."""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any

from flowcompat._core.backend import CPU
from flowcompat._core.elementwise import Elementwise
from flowcompat._core.primitive import Primitive
from flowcompat._core.state import policy, setting
from flowcompat._core.tensor import Tensor
from flowcompat._devices.cpu.pool import REQUEST_WORDS, pool

_REQUEST = struct.Struct("Q" * REQUEST_WORDS).pack
_TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
_TIMES_THE_THRESHOLD = 8  # handing the GIL about costs more than a generated launch


def _in_parts(length: int, work: Callable[[slice], None]) -> None:
    count = min(length, 2 * pool.threads)
    parts = [slice(*ends) for ends in itertools.pairwise(length * n // count for n in range(count + 1))]
    outcomes: list[BaseException | bool] = [False] * count

    def task(operands: int, sizes: int, number: int, scratch: int) -> None:
        try:
            with setting(grad=False, handlers=False, autocast=None):
                work(parts[number])
            outcomes[number] = True
        except BaseException as error:  # ctypes would print it and go on
            outcomes[number] = error

    callback = _TASK(task)
    pool.run(_REQUEST, 0, count, ctypes.cast(callback, ctypes.c_void_p).value, 0)
    for outcome in outcomes:
        if outcome is not True:
            raise outcome or KeyboardInterrupt  # only that can stop a task before it starts


def _cut_of(tensor: Tensor, busy: Sequence[int]) -> int | None:
    """The outermost dimension in memory that can be cut, if the tensor is large enough for that to pay."""
    if pool.threads == 1 or tensor._array.size < _TIMES_THE_THRESHOLD * policy.elementwise:
        return None
    shape, strides = tensor._layout()
    free = [dim for dim, size in enumerate(shape) if size >= 2 and dim not in busy]
    return max(free, key=lambda dim: (shape[dim] >= 2 * pool.threads, strides[dim]), default=None)


def _part(tensor: Tensor, dim: int, part: slice) -> Tensor:
    return tensor.narrow(dim, part.start, part.stop - part.start)


def elementwise(op: Elementwise, out: Tensor, operands: Sequence[Any], common: Any) -> Tensor | None:
    """`out` shares no memory with the operands, unless element for element."""
    dim = _cut_of(out, ())
    if dim is None:
        return None
    with setting(grad=False, handlers=False):
        spread = [x.detach().expand(out.shape) if isinstance(x, Tensor) and x.ndim else x for x in operands]
        whole = out.detach()

    def work(part: slice) -> None:
        pieces = [_part(x, dim, part) if isinstance(x, Tensor) and x.ndim else x for x in spread]
        CPU.run(op._reference, CPU, _part(whole, dim, part), pieces, common)

    _in_parts(out.shape[dim], work)
    return out


def along(op: Primitive, specs: Any, args: Sequence[Any]) -> Any:
    """For a primitive of one tensor that keeps its rank, and works only along the dimensions that it names."""
    assert op.along is not None
    with setting(handlers=False):
        input, (_, *rest) = args[0].detach(), args
    dim = _cut_of(input, op.along(*rest))
    if dim is None:
        return None
    several = isinstance(specs, (tuple, list))
    results = [spec.allocate(CPU) for spec in (specs if several else [specs])]
    for result in results:
        result._settle()  # here, so that the threads agree on one storage

    def work(part: slice) -> None:
        arrays = op._arrays(CPU, (_part(input, dim, part), *rest))
        found = CPU.run(op.kernel, CPU.xp, *arrays)
        for result, array in zip(results, found if several else [found]):
            CPU.run(CPU.xp.copyto, _part(result, dim, part)._array, array, "unsafe")

    _in_parts(input.shape[dim], work)
    return tuple(results) if several else results[0]
