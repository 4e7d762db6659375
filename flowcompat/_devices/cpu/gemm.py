"""The blocked, threaded matrix product behind linear, matmul and convolution. Only the packing differs."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from flowcompat._codegen.ir import Pointer, Value
from flowcompat._codegen.numerics import ELEMENTS
from flowcompat._codegen.target import TILE_ROWS, Target
from flowcompat._devices.cpu import tiles
from flowcompat._devices.cpu.kernel import Kernel, Launch, divide_up, dot, even_blocks, round_up, split_index
from flowcompat._devices.cpu.patches import DESCRIPTION_WORDS, Patches, pack_patches

BATCH_LOOPS = 3
_IN_PLACE = "in place"
_CHUNK = 48  # rows that are packed, multiplied and written out together
_DEPTH = 384  # six rows of the left operand this long stay in the first-level cache
_WORTH_SHARING = 1 << 20  # multiplications


class Matrix(NamedTuple):
    """The strides of an operand. `repeat` is for a sum of several products."""

    row: int
    column: int
    dtype: str = "float32"
    repeat: int = 0
    patches: Patches | None = None

    @property
    def transposed(self) -> Matrix:
        return self._replace(row=self.column, column=self.row)

    @property
    def is_plain(self) -> bool:
        return self.column == 1 and self.dtype == "float32" and self.patches is None


class Product(NamedTuple):
    """`out = left @ right + addend`. Each batch loop is a size, then a stride in each of those four, in that order."""

    rows: int
    columns: int
    depth: int
    left: Matrix
    right: Matrix
    out: Matrix
    addend: Matrix | None  # float32, with a column stride of 0 or 1
    batches: Sequence[tuple[int, ...]]
    repeats: int = 1


class _Operand:
    """An operand inside the kernel, in one of the forms: in place, a dtype's name for a strided matrix, or patches."""

    def __init__(self, kernel: Kernel, target: Target, name: str, form: str, batch: Sequence[Value]) -> None:
        self.kernel, self.target, self.form = kernel, target, form
        start = kernel.array(ELEMENTS.get(form, ELEMENTS["float32"]))
        self.start = start + dot(batch, kernel.size_list(f"{name}_batch", BATCH_LOOPS))
        self.row, self.column, self.repeat = kernel.size_list(name, 3)

    def at(self, row: Value, column: Value) -> Pointer:
        return self.start + (row * self.row + column * self.column)

    def pack(
        self, repeat: Value, rows: tuple[Value, Value], columns: tuple[Value, Value], *to: Pointer | Value | int
    ) -> None:
        """`rows` and `columns` are each a start and a count."""
        kernel, shift = self.kernel, repeat * self.repeat
        if self.form.startswith("patches"):
            description = kernel.size_block("patches", DESCRIPTION_WORDS)
            kernel.call(pack_patches(self.target, self.form), self.start + shift, description, *rows, *columns, *to)
        else:
            corner = self.at(rows[0], columns[0]) + shift
            kernel.call(
                tiles.copy_block(self.target, self.form), corner, self.row, self.column, rows[1], columns[1], *to
            )


@functools.cache
def _kernel(target: Target, left_form: str, right_form: str, out_form: str, transposed: bool) -> Kernel:
    k, panel = Kernel("gemm"), target.panel
    rows, columns, depth, repeats = k.sizes("rows columns depth repeats")
    row_block, column_block, depth_block, chunk = k.sizes("row_block column_block depth_block chunk")
    grid = [*k.size_list("batches", BATCH_LOOPS)[1:], columns.divided_up(column_block), rows.divided_up(row_block)]
    *batch, column, first_row = split_index(k.task, grid)
    column, first_row = column * column_block, first_row * row_block
    width, last_row = (columns - column).at_most(column_block), (first_row + row_block).at_most(rows)
    forms = {"left": left_form, "right": right_form, "out": out_form, "addend": _IN_PLACE}
    left, right, out, addend = (_Operand(k, target, name, form, batch) for name, form in forms.items())
    panels, packed_left, staged = k.scratch, k.scratch + k.size("left_at"), k.scratch + k.size("staged_at")
    left_pitch, staged_pitch, adds = k.sizes("left_pitch staged_pitch adds")

    with k.loop(repeats) as repeat, k.loop(0, depth, depth_block) as level:
        deep = (depth - level).at_most(depth_block)
        factors: tuple[Pointer, Value | int, Value | int]
        if right_form == _IN_PLACE:
            factors = (right.at(level, column), right.row, panel)
        else:
            factors = (
                panels,
                panel,
                deep * panel + target.lanes * 4,
            )  # padded, so that panels use different cache sets
            right.pack(repeat, (level, deep), (column, width), *factors)
        with k.loop(first_row, last_row, chunk) as row:
            height = (last_row - row).at_most(chunk)
            lines = (left.at(row, level) + repeat * left.repeat, left.row)
            if left_form != _IN_PLACE:
                lines = (packed_left, left_pitch)
                left.pack(repeat, (row, height), (level, deep), *lines, panel)
            sums = (staged + (row - first_row) * staged_pitch, staged_pitch)
            sums = (out.at(row, column), out.row) if out_form == _IN_PLACE else sums
            first = repeat.equals(0) & level.equals(0)
            so_far = k.pointer_at(first.select(addend.at(row, column).address(), sums[0].address()))
            adding = (so_far, first.select(addend.row, sums[1]), first.select(adds, tiles.A_MATRIX))
            tiles.multiply(target, (height, width, deep), lines, factors, sums, adding)
            if out_form != _IN_PLACE:
                with k.when(repeat.equals(repeats - 1) & (level + deep).equals(depth)):
                    block = (1, sums[1], width, height) if transposed else (sums[1], 1, height, width)
                    where = (out.at(row, column), out.column if transposed else out.row, panel)
                    k.call(tiles.copy_block(target, "float32", out_form), sums[0], *block, *where)
    return k


def _form(matrix: Matrix, in_place: bool) -> str:
    return _IN_PLACE if in_place else matrix.dtype if matrix.patches is None else matrix.patches.variant


def _share_rows(product: Product, tasks: int, threads: int, most: int) -> int:
    """Into how many parts to cut the rows. Each part packs the right operand again, so as few as keep threads level."""
    parts = divide_up(product.rows, most)
    if math.prod(product[:3]) * tasks * product.repeats < _WORTH_SHARING:
        return parts
    while tasks * parts < 0.92 * round_up(tasks * parts, threads) and product.rows >= (parts + 1) * 2 * TILE_ROWS:
        parts += 1
    return parts


def plan(product: Product, target: Target, threads: int) -> Launch:
    """Call the result with the arrays left, right, out and addend. Out has a stride of 1 along rows or columns."""
    rows, columns, depth, left, right, out, addend, batches, repeats = product
    batch = math.prod(loop[0] for loop in batches)
    streams = rows <= TILE_ROWS and right.is_plain and repeats == 1  # each value is used once, so packing gains nothing
    if streams:
        depth_block = depth if depth * columns <= target.cache_floats else 16
        column_block = even_blocks(columns, min(4096, max(256, divide_up(columns * batch, threads))), target.panel)
    else:
        # A few more columns than fit are better taken whole, and less deep, than cut into two uneven tasks.
        whole = columns <= 2 * target.cache_floats // _DEPTH
        deepest = min(_DEPTH, target.cache_floats // columns) if whole else _DEPTH
        depth_block = even_blocks(depth, deepest, right.patches.taps if right.patches else 16)
        widest = columns if whole else min(512, target.cache_floats // depth_block)
        column_block = even_blocks(columns, widest, target.panel)
    unit = left.patches.taps if left.patches else TILE_ROWS * (1 if out.is_plain else 4)
    chunk = round_up(_CHUNK, math.lcm(unit, 2))
    tasks = batch * divide_up(columns, column_block)
    most = rows if out.is_plain else (1 << 18) // column_block
    row_block = round_up(divide_up(rows, _share_rows(product, tasks, threads, most)), unit)
    chunk = row_block if left.is_plain and out.is_plain else chunk

    left_pitch, staged_pitch = round_up(depth_block, target.panel) + 16, column_block + 16
    left_at = 0 if streams else (depth_block + 4) * column_block
    staged_at = left_at + (0 if left.is_plain else chunk * left_pitch)
    sizes: dict[str, int | Sequence[int]] = {}
    for place, (name, matrix) in enumerate(zip(("left", "right", "out", "addend"), product[3:7]), 1):
        sizes[name] = (0, 0, 0) if matrix is None else (matrix.row, matrix.column, matrix.repeat)
        sizes[f"{name}_batch"] = [loop[place] for loop in batches]
    if patches := left.patches or right.patches:
        sizes["patches"] = patches.description()
    kernel = _kernel(
        target, _form(left, left.is_plain), _form(right, streams), _form(out, out.is_plain), out.column != 1
    )
    return kernel.launch(
        tasks * divide_up(rows, row_block),
        staged_at + (0 if out.is_plain else row_block * staged_pitch),
        **dict(zip(product._fields[:3], product[:3]), repeats=repeats, batches=[loop[0] for loop in batches]),
        row_block=row_block,
        column_block=column_block,
        depth_block=depth_block,
        chunk=chunk,
        left_at=left_at,
        left_pitch=left_pitch,
        staged_at=staged_at,
        staged_pitch=staged_pitch,
        adds=tiles.NOTHING if addend is None else tiles.A_MATRIX if addend.column else tiles.ONE_PER_ROW,
        **sizes,
    )
