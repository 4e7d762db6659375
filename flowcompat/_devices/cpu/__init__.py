"""The tuned CPU kernels, and the table by which ops find them."""

from __future__ import annotations

import operator

from flowcompat._codegen.trace import REDUCTIONS
from flowcompat._core.backend import CPU
from flowcompat._core.dispatch import export
from flowcompat._devices.cpu import addressed, attention, convolution, formulas, lines, products, sharing, windows
from flowcompat._devices.cpu.memory import buffers
from flowcompat._devices.cpu.pool import pool

CPU.empty = buffers.empty  # type: ignore[method-assign]
CPU.tuned.update(
    {name: formulas.reduction(name) for name in REDUCTIONS},
    copy=formulas.copy,
    elementwise=formulas.elementwise,
    formula=formulas.formula,
    product=products.product,
    convolve=convolution.convolve,
    convolve_transposed=convolution.convolve_transposed,
    correlate=convolution.correlate,
    max_pool=convolution.max_pool,
    attention=attention.attention,
    cumsum=lines.cumsum,
    max=lines.extreme("max", with_values=True),
    min=lines.extreme("min", with_values=True),
    argmax=lines.extreme("max", with_values=False),
    argmin=lines.extreme("min", with_values=False),
    flip=formulas.flip,
    along=sharing.along,
    read=addressed.read,
    write=addressed.writer("write"),
    add_at=addressed.writer("add"),
    window_sums=windows.window_sums,
    window_maxima_with_indices=windows.window_maxima_with_indices,
)

_interop = {"threads": 1}


def _positive(name: str, count: int) -> int:
    if operator.index(count) <= 0:
        raise RuntimeError(f"{name} expects a positive integer, but got {count}")
    return operator.index(count)


def get_num_threads() -> int:
    """How many threads share the work of one op."""
    return pool.threads


def set_num_threads(count: int, /) -> None:
    """Choose how many threads share the work of one op."""
    pool.threads = min(_positive("set_num_threads", count), 1024)


def get_num_interop_threads() -> int:
    """The most threads that may run separate ops at once. Ops run on their caller's thread, so any limit holds."""
    return _interop["threads"]


def set_num_interop_threads(count: int, /) -> None:
    """Set the limit that `get_num_interop_threads` gives."""
    _interop["threads"] = _positive("set_num_interop_threads", count)


for _function in (get_num_threads, set_num_threads, get_num_interop_threads, set_num_interop_threads):
    export(_function, [_function.__name__], ["torch"])
