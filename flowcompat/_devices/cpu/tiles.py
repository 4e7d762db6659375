"""The routines that every product is made of: copying a block into place, and multiplying blocks in registers."""

from __future__ import annotations

import functools

from flowcompat._codegen.ir import F32, Code, Pointer, Routine, Value, Variable
from flowcompat._codegen.numerics import ELEMENTS, narrow, read
from flowcompat._codegen.target import TILE_ROWS, Target

# What `multiply` adds to its product.
NOTHING, ONE_PER_ROW, A_MATRIX = range(3)
_LINE = 16  # floats in a cache line


@functools.cache
def copy_block(target: Target, source_dtype: str = "float32", dtype: str = "float32") -> Routine:
    """`(source, row stride, column stride, rows, columns, destination, row stride, panel stride)`.

    The destination is cut into panels of `target.panel` columns. With that as the panel stride, it is a plain matrix.
    """
    code, lanes = Code("copy_block"), target.lanes
    source = code.pointer_parameter(ELEMENTS[source_dtype])
    row_stride, column_stride, rows, columns = code.integer_parameters(4)
    destination = code.pointer_parameter(ELEMENTS[dtype])
    pitch, panel_stride = code.integer_parameters(2)

    def put(row: Value, column: Value, values: Value, mask: Value | None = None) -> None:
        place = row * pitch + column // target.panel * panel_stride + column % target.panel
        (destination + place).store(narrow(values, dtype), mask)

    with code.when(column_stride.equals(1)), code.loop(rows) as row:
        for column, mask in code.vector_loop(0, columns, lanes):
            (source + ((row + 4) * row_stride + column)).prefetch()
            put(row, column, read(source + (row * row_stride + column), source_dtype, lanes, mask), mask)
    transposes = column_stride.differs(1) & row_stride.equals(1) & (rows >= lanes)
    with code.when(transposes):
        for column, mask in code.vector_loop(0, columns, lanes):
            lines = [source + (column + lane).at_most(columns - 1) * column_stride for lane in range(lanes)]
            with code.loop(0, rows, lanes) as start:
                row = start.at_most(rows - lanes)  # the last block overlaps the one before
                block = code.transpose([read(line + row, source_dtype, lanes) for line in lines])
                for lane, values in enumerate(block):
                    put(row + lane, column, values, mask)
    with code.when(column_stride.differs(1) & ~transposes), code.loop(rows) as row, code.loop(columns) as column:
        put(row, column, read(source + (row * row_stride + column * column_stride), source_dtype))
    return code.finish()


class _Multiply:
    def __init__(self, target: Target) -> None:
        self.target, self.code = target, (code := Code("multiply"))
        self.rows, self.columns, self.depth = code.integer_parameters(3)
        self.left, (self.left_pitch,) = code.pointer_parameter(), code.integer_parameters(1)
        self.right, (self.right_pitch, self.panel_stride) = code.pointer_parameter(), code.integer_parameters(2)
        self.out, (self.out_pitch,) = code.pointer_parameter(), code.integer_parameters(1)
        self.addend, (self.addend_pitch, self.adds) = code.pointer_parameter(), code.integer_parameters(2)
        self.ahead = code.variable(code.pointer_parameter().address())
        (self.ahead_step,) = code.integer_parameters(1)

    def build(self) -> Routine:
        code, lanes, panel = self.code, self.target.lanes, self.target.panel
        whole = self.columns - self.columns % panel
        with code.loop(0, self.rows, TILE_ROWS) as row:
            pairs = (self.rows - row).at_most(TILE_ROWS).divided_up(2)
            for height in range(2, TILE_ROWS + 1, 2):
                with code.when(pairs.equals(height // 2)), code.loop(0, whole, panel) as column:
                    self.tile(row, column, height, [None] * self.target.tile_vectors)
            for vectors in range(1, self.target.tile_vectors + 1):
                with code.when((self.columns - whole).divided_up(lanes).equals(vectors)):
                    last = code.first_lanes(self.columns - whole - (vectors - 1) * lanes, lanes)
                    self.tile(row, whole, TILE_ROWS, [*[None] * (vectors - 1), last])
        return code.finish()

    def tile(self, row: Value, column: Value, height: int, masks: list[Value | None]) -> None:
        code, lanes = self.code, self.target.lanes
        lines = [self.left + (row + line).at_most(self.rows - 1) * self.left_pitch for line in range(height)]
        panel = self.right + column // self.target.panel * self.panel_stride
        sums = [[code.variable(0.0, F32, lanes) for _ in masks] for _ in lines]
        for line in range(height):
            for part in range(0, len(masks) * lanes, _LINE):
                (self.out + ((row + line) * self.out_pitch + column + part)).prefetch()

        def step(k: Value) -> None:
            vectors = [(panel + (k * self.right_pitch + part * lanes)).load(lanes, m) for part, m in enumerate(masks)]
            for line, totals in zip(lines, sums):
                factor = line[k]
                for vector, total in zip(vectors, totals):
                    total.set(vector.times_plus(factor, total.get()))

        # Unless told otherwise, each tile fetches two of the rows that the next strip of tiles will need. All six at
        # once would push the present ones out of the cache, when rows lie a power of two apart.
        told, unrolled = self.ahead_step > 0, self.depth - self.depth % 4
        next_row = self.left + (row + TILE_ROWS + column // self.target.panel % (TILE_ROWS // 2)) * self.left_pitch
        ahead = code.variable(told.select(self.ahead.get(), next_row.address()))
        stride, apart = told.select(self.ahead_step, 16), told.select(64, self.left_pitch * (4 * TILE_ROWS // 2))
        with code.loop(0, unrolled, 4) as k:
            code.pointer_at(ahead.get()).prefetch(2)
            code.pointer_at(ahead.get() + apart).prefetch(2)
            ahead.add(stride)
            for offset in range(4):
                step(k + offset)
        self.ahead.add(self.ahead_step * (unrolled >> 2))
        with code.loop(unrolled, self.depth) as k:
            step(k)
        self.finish_tile(row, column, sums, masks)

    def finish_tile(self, row: Value, column: Value, sums: list[list[Variable]], masks: list[Value | None]) -> None:
        code, lanes = self.code, self.target.lanes
        rows = [(row + line).at_most(self.rows - 1) for line in range(len(sums))]
        with code.when(self.adds.equals(ONE_PER_ROW)):
            for line, totals in zip(rows, sums):
                for total in totals:
                    total.add(self.addend[line * self.addend_pitch])
        with code.when(self.adds.equals(A_MATRIX)):
            for line, totals in zip(rows, sums):
                for part, (total, mask) in enumerate(zip(totals, masks)):
                    total.add((self.addend + (line * self.addend_pitch + column + part * lanes)).load(lanes, mask))
        # Rows past the end repeat the last one, so storing them again is harmless once all loads are done.
        for line, totals in zip(rows, sums):
            for part, (total, mask) in enumerate(zip(totals, masks)):
                (self.out + (line * self.out_pitch + column + part * lanes)).store(total.get(), mask)


@functools.cache
def _multiply(target: Target) -> Routine:
    return _Multiply(target).build()


def multiply(
    target: Target,
    sizes: tuple[Value | int, ...],
    left: tuple[Pointer, Value],
    right: tuple[Pointer, Value | int, Value | int],
    out: tuple[Pointer, Value],
    addend: tuple[Pointer | None, Value | int, Value | int] = (None, 0, NOTHING),
    ahead: tuple[Pointer, Value] | None = None,
) -> None:
    """Emit `out = left @ right + addend`, for `sizes` of rows, columns and depth.

    `left` is read where it lies, one value at a time, so weights need no copy. `right` is in panels, as `copy_block`
    leaves it. Each comes with its row stride. `ahead` is memory to fetch meanwhile, so many bytes for each four steps.
    """
    left[0].code.call(_multiply(target), *sizes, *left, *right, *out, *addend, *(ahead or (right[0], 0)))


@functools.cache
def dot_rows(target: Target, dtype: str) -> Routine:
    """`(rows, columns, depth, left, row stride, right, row stride, out, row stride)`: `left @ right.T`, for few rows.

    It reads `right`, of any float dtype, once and in order, so it runs at the speed of memory.
    """
    code, lanes, together = Code("dot_rows"), target.lanes, 4
    rows, columns, depth = code.integer_parameters(3)
    left, (left_pitch,) = code.pointer_parameter(), code.integer_parameters(1)
    right, (right_pitch,) = code.pointer_parameter(ELEMENTS[dtype]), code.integer_parameters(1)
    out, (out_pitch,) = code.pointer_parameter(), code.integer_parameters(1)
    with code.loop(0, columns, together) as first, code.loop(rows) as row:
        places = [(first + each).at_most(columns - 1) for each in range(together)]
        sums = [code.variable(0.0, F32, 2 * lanes) for _ in places]
        for k, mask in code.vector_loop(0, depth, 2 * lanes):
            factors = (left + (row * left_pitch + k)).load(2 * lanes, mask)
            for place, total in zip(places, sums):
                line = right + (place * right_pitch + k)
                (line + together * right_pitch).prefetch()
                total.set(factors.times_plus(read(line, dtype, 2 * lanes, mask), total.get()))
        for place, total in zip(places, sums):
            out[row * out_pitch + place] = total.get().fold(lambda one, two: one + two)
    return code.finish()
