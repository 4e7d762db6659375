"""Chooses how to run a product of tensors: which operand to pack, or the form for few rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from flowcompat._codegen.numerics import ELEMENTS, narrow
from flowcompat._codegen.target import Target
from flowcompat._core import dtypes
from flowcompat._core.backend import CPU, Array
from flowcompat._core.form import Form
from flowcompat._core.geometry import broadcast_strides, contiguous_strides
from flowcompat._core.mutation import assign, converted
from flowcompat._core.primitive import Spec
from flowcompat._core.state import policy, setting
from flowcompat._core.tensor import Tensor, wrap
from flowcompat._devices.cpu import gemm, tiles
from flowcompat._devices.cpu.derived import derived, has_room_for, kept_for
from flowcompat._devices.cpu.gemm import BATCH_LOOPS, Matrix, Product
from flowcompat._devices.cpu.kernel import (
    Kernel,
    Launch,
    divide_up,
    dot,
    even_blocks,
    is_single_or_half,
    merge_dims,
    padded_loops,
    planned,
    round_up,
    setup,
    split_index,
)

_FEW_ROWS = 4


@functools.cache
def _few_rows_kernel(target: Target, dtype: str, right_dtype: str) -> Kernel:
    k = Kernel("few_rows")
    rows, columns, depth, block = k.sizes("rows columns depth block")
    *batch, first = split_index(k.task, [*k.size_list("batches", BATCH_LOOPS)[1:], columns.divided_up(block)])
    elements = {"left": dtype, "right": right_dtype, "out": dtype, "addend": "float32"}
    left, right, out, addend = (
        k.array(ELEMENTS[element]) + dot(batch, k.size_list(f"{name}_batch", BATCH_LOOPS))
        for name, element in elements.items()
    )
    first, sums, lines = first * block, k.scratch, k.scratch + rows * block
    width, right_pitch = (columns - first).at_most(block), k.size("right_pitch")
    k.call(tiles.copy_block(target, dtype), left, *k.size_list("left", 2), rows, depth, lines, depth, target.panel)
    k.call(
        tiles.dot_rows(target, right_dtype),
        rows,
        width,
        depth,
        lines,
        depth,
        right + first * right_pitch,
        right_pitch,
        sums,
        block,
    )
    with k.loop(rows) as row, k.loop(width) as column:
        total = k.variable(sums[row * block + column])
        with k.when(k.size("adds").differs(0)):
            total.add(addend[dot((row, first + column), k.size_list("addend", 2))])
        out[dot((row, first + column), k.size_list("out", 2))] = narrow(total.get(), dtype)
    return k


def _plan_few_rows(product: Product, target: Target, threads: int) -> Launch:
    rows, columns, depth, left, right, out, addend, batches, _ = product
    batch = math.prod(loop[0] for loop in batches)
    block = even_blocks(columns, max(divide_up(1 << 15, depth), min(2048, columns * batch // (4 * threads))), 4)
    strides = {f"{name}_batch": [loop[n] for loop in batches] for n, name in enumerate(product._fields[3:7], 1)}
    return _few_rows_kernel(target, left.dtype, right.dtype).launch(
        batch * divide_up(columns, block),
        rows * (block + depth),
        **dict(zip(product._fields[:3], product[:3]), block=block, batches=[loop[0] for loop in batches], **strides),
        left=left[:2],
        right_pitch=right.column,
        out=out[:2],
        addend=(0, 0) if addend is None else addend[:2],
        adds=addend is not None,
    )


def _swapped(product: Product) -> Product:
    """The same product, as the transpose of `right.T @ left.T`."""
    rows, columns, depth, left, right, out, addend, batches, repeats = product
    batches = [(size, second, first, *rest) for size, first, second, *rest in batches]
    return Product(
        columns,
        rows,
        depth,
        right.transposed,
        left.transposed,
        out.transposed,
        addend and addend.transposed,
        batches,
        repeats,
    )


def _cycles(product: Product, target: Target) -> float:
    """A rough cost, good only for comparing a product with its swapped form."""
    rows, columns, depth, left, right, out, addend = product[:7]
    if addend is not None and addend.column > 1:
        return math.inf

    def packing(matrix: Matrix) -> float:
        return 0.6 if matrix.column == 1 else 0.9 if matrix.row == 1 else 3

    total = round_up(rows, 2) * round_up(columns, target.lanes) * depth / (2 * target.lanes)
    total += columns * depth * packing(right)
    total += 0 if left.is_plain else rows * depth * packing(left) * divide_up(columns, 128)
    return total + (0 if out.is_plain else rows * columns * 0.5)


def _with_unit_strides(matrix: Matrix, rows: int, columns: int) -> Matrix:
    """The stride along a dimension of size 1 is free, and 1 is the one that suits every kernel."""
    return matrix._replace(row=1 if rows == 1 else matrix.row, column=1 if columns == 1 else matrix.column)


@planned
def _plan(
    spec: Spec, addend: Form | None, left: Form, right: Form, target: Target, threads: int
) -> Callable[..., None] | None:
    shape, dtype, depth = spec.shape, spec.dtype.name, left.shape[-1]
    *batch, rows, columns = shape
    if not is_single_or_half(spec.dtype):
        return None
    strides = [
        broadcast_strides(left.shape, left.strides, (*batch, rows, depth)),
        broadcast_strides(right.shape, right.strides, (*batch, depth, columns)),
        contiguous_strides(shape),
        (0,) * len(shape) if addend is None else broadcast_strides(addend.shape, addend.strides, shape),
    ]
    # Rows count as one more batch dimension, so that those batches which share the right operand become rows.
    along_rows = [each[:-1] if place != 1 else (*each[:-2], 0) for place, each in enumerate(strides)]
    loops = merge_dims(shape, along_rows, range(len(shape) - 1))
    rows, *row_strides = loops.pop() if loops and not loops[-1][2] else (1, 0, 0, 0, 0)
    if len(loops) > BATCH_LOOPS:
        return None
    product = Product(
        rows,
        columns,
        depth,
        _with_unit_strides(Matrix(row_strides[0], strides[0][-1], dtype), rows, depth),
        _with_unit_strides(Matrix(strides[1][-2], strides[1][-1], right.dtype.name), depth, columns),
        _with_unit_strides(Matrix(row_strides[2], 1, dtype), rows, columns),
        None if addend is None else Matrix(row_strides[3], strides[3][-1]),
        padded_loops(loops, BATCH_LOOPS, 4),
    )
    return plan_either_way(product, target, threads)


def plan_either_way(product: Product, target: Target, threads: int) -> Callable[..., None] | None:
    forms = [product, _swapped(product)]
    chosen = next(
        (form for form in forms if form.rows <= _FEW_ROWS and form.right.row == 1 and form.repeats == 1), None
    )
    if chosen is not None:
        launch = _plan_few_rows(chosen, target, threads)
    else:
        chosen = min(forms, key=lambda form: _cycles(form, target))
        if _cycles(chosen, target) == math.inf:
            return None
        launch = gemm.plan(chosen, target, threads)
    return launch if chosen is product else lambda left, right, *rest: launch(right, left, *rest)


def as_float32(tensor: Tensor) -> Tensor:
    """Contiguous, and with no history."""
    return tensor if tensor._kind is _FLOAT32 else converted(tensor, dtypes.float32, CPU)


def float32_array(tensor: Tensor | None) -> Array:
    return None if tensor is None else as_float32(tensor)._array


def as_specified(result: Tensor, spec: Spec) -> Tensor:
    """A result, in the dtype and the layout that the op's rule asks for."""
    laid_out = result._kind.contiguous if spec.strides is None else result._layout()[1] == spec.strides
    return result if laid_out and result._kind.dtype is spec.dtype else assign(spec.allocate(CPU), result)


_FLOAT32 = CPU.kinds[dtypes.float32]


@planned
def _is_large_weight(form: Form) -> bool:
    return form.dtype is dtypes.float32 and form.numel >= 1 << 16 and form.strides == (1, form.shape[0])


def _in_half_the_bytes(weight: Tensor) -> Tensor:
    """A bfloat16 copy of a weight that is used again and again, if that loses nothing. Otherwise the weight.

    Many models are published in bfloat16 and run in float32, and a product with few rows only waits for memory.
    """
    kept = kept_for(weight)
    if kept is None:
        return weight
    key = "halved", weight._form, weight._offset
    found = kept.get(key)
    if type(found) is Tensor:
        return found
    kept[key] = found is None  # True after the first use, False once it has been refused
    if found and has_room_for(weight.nbytes // 2):
        lines = weight._array.T.view("uint32")
        if not any((lines[start : start + 64] & 0xFFFF).any() for start in range(0, len(lines), 64)):
            with setting(grad=False, handlers=False):
                array = derived(weight, "halved", lambda: converted(weight.mT, dtypes.bfloat16, CPU)._array)
                kept[key] = wrap(array, CPU.kinds[dtypes.bfloat16]).mT
            return kept[key]
    return weight


def product(spec: Spec, addend: Tensor | None, input: Tensor, other: Tensor) -> Tensor | None:
    if math.prod(spec.shape) * input._array.shape[-1] < policy.elementwise or spec.dtype.opmath is not dtypes.float32:
        return None
    addend = None if addend is None else as_float32(addend)
    if input._array.size <= _FEW_ROWS * input._array.shape[-1] and _is_large_weight(other._form):
        other = _in_half_the_bytes(other)
    added = None if addend is None else addend._form or addend._find_form()
    launch = _plan(spec, added, input._form, other._form, *setup())
    if launch is None:
        return None
    result = spec.allocate(CPU)
    launch(input._array, other._array, result._array, None if addend is None else addend._array)
    return result
