"""Writes the kernel of a traced expression: a nest of loops that makes one pass for each round of reductions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from flowcompat._codegen import numerics
from flowcompat._codegen.ir import BOOL, F32, F64, Pointer, Value
from flowcompat._codegen.target import Target
from flowcompat._codegen.trace import REDUCTIONS, Expression
from flowcompat._devices.cpu.kernel import Kernel, dot, split_index

# The nest, outermost first: loops over rows, the last of which is the "row" loop, then "middle" and "inner".
# Reductions run over those last two.
ROW_LOOPS = 4
PER_ROW, PER_MIDDLE, PER_ELEMENT = range(3)
BROADCAST, CONTIGUOUS, STRIDED = range(3)
_SUM_BLOCK = 64  # vectors that are added up in float32 before the total, in float64, takes them


class Access(NamedTuple):
    """What the generated code has to know about an operand. Its strides are run-time arguments."""

    dtype: str
    level: int  # how often it changes: PER_ROW, PER_MIDDLE or PER_ELEMENT
    lanes: int  # how it lies along the vector loop: BROADCAST, CONTIGUOUS or STRIDED


class _Scope(NamedTuple):
    pointers: Sequence[Pointer]  # at the current position, for each input and then each output
    mask: Value | None
    values: dict[int, Value]


def _plus(one: Value, two: Value) -> Value:
    return one + two


_COMBINE = {"sum": _plus, "mean": _plus, "amax": numerics.maximum, "amin": numerics.minimum}
_NEUTRAL = {"sum": 0.0, "mean": 0.0, "amax": -math.inf, "amin": math.inf}


def vector_width(target: Target, reduces: bool, across_rows: bool, costly: bool = False) -> int:
    """Wider than a register where steps would otherwise wait on each other, or a cache line be half used."""
    return max(32, target.lanes) if across_rows else target.lanes * (2 if reduces else 4 if costly else 1)


class _Writer:
    def __init__(
        self, target: Target, expression: Expression, operands: Sequence[Access], across_rows: bool, fresh: bool
    ) -> None:
        self.k, self.steps, self.results = Kernel("formula"), expression.steps, expression.results
        self.operands, self.across_rows = operands, across_rows
        self.first_output = len(operands) - len(self.results)
        self.reductions = [place for place in self.needed(self.results, True) if self.steps[place].op in REDUCTIONS]
        costly = any(step.op in numerics.COSTLY for step in self.steps)
        self.width = vector_width(target, bool(self.reductions), across_rows, costly)
        self.levels: list[int] = []
        for op, inputs, detail in self.steps:
            own = operands[detail].level if op == "tensor" else PER_ROW
            self.levels.append(PER_ROW if op in REDUCTIONS else max([own, *(self.levels[each] for each in inputs)]))
        self.starts = [self.k.array(numerics.ELEMENTS[operand.dtype]) for operand in operands]
        self.numbers = [self.k.number() for step in self.steps if step.op == "number"]
        self.strides = [self.k.size_list(f"strides{place}", ROW_LOOPS + 2) for place in range(len(operands))]
        *self.row_sizes, self.middle, self.inner = self.k.size_list("sizes", ROW_LOOPS + 2)
        self.parked = self.worth_parking() if fresh else None
        self.is_parked = False

    def needed(self, roots: Sequence[int], through_reductions: bool = False) -> list[int]:
        found = set(roots)
        for place in reversed(range(len(self.steps))):
            if place in found and (through_reductions or self.steps[place].op not in REDUCTIONS):
                found.update(self.steps[place].operands)
        return sorted(found)

    def worth_parking(self) -> int | None:
        """A costly value that a reduction and the result both need, like softmax's powers. It waits in the output."""
        if self.operands[self.first_output][:2] != ("float32", PER_ELEMENT):
            return None
        reduced = self.needed([self.steps[place].operands[0] for place in self.reductions])
        shared = set(reduced) & set(self.needed(self.results))
        costly = [place for place in shared if self.steps[place].op in numerics.COSTLY]
        return max((place for place in costly if self.levels[place] == PER_ELEMENT), default=None)

    def _how(self, operand: int, scope: _Scope) -> tuple[Value | None, Value | None]:
        strided = self.operands[operand].lanes == STRIDED
        return scope.mask, self.strides[operand][ROW_LOOPS - 1 if self.across_rows else -1] if strided else None

    def load(self, operand: int, scope: _Scope) -> Value:
        dtype, _, lanes = self.operands[operand]
        how = () if lanes == BROADCAST else (self.width, *self._how(operand, scope))
        return numerics.read(scope.pointers[operand], dtype, *how)

    def store(self, operand: int, value: Value, scope: _Scope) -> None:
        dtype, _, lanes = self.operands[operand]
        stored = numerics.narrow(value, dtype)
        scope.pointers[operand].store(
            stored if lanes == BROADCAST else stored.spread(self.width), *self._how(operand, scope)
        )

    def value(self, place: int, scope: _Scope) -> Value:
        if place not in scope.values:
            scope.values[place] = self._compute(place, scope)
        return scope.values[place]

    def _compute(self, place: int, scope: _Scope) -> Value:
        op, inputs, detail = self.steps[place]
        if op == "tensor" or (place == self.parked and self.is_parked):
            return self.load(detail if op == "tensor" else self.first_output, scope)
        if op in ("number", "constant"):
            return self.numbers[detail] if op == "number" else self.k.value(float(detail), F64)
        given, count = [self.value(each, scope) for each in inputs], numerics.CONDITIONS.get(op, 0)
        # Arithmetic among Python numbers stays in float64, as it would in Python.
        exact = op not in numerics.COSTLY and all(each.element == F64 for each in given[count:])
        conditions = [each if each.element == BOOL else each.differs(0.0) for each in given[:count]]
        result = numerics.OPS[op](*conditions, *(each.to(F64 if exact else F32) for each in given[count:]))
        if place == self.parked:
            self.store(self.first_output, result, scope)
        return result

    def moved(self, scope: _Scope, loop: int, index: Value, mask: Value | None) -> _Scope:
        along_vector = loop == (ROW_LOOPS - 1 if self.across_rows else -1)
        pointers = [
            pointer + index * (operand.lanes if along_vector and operand.lanes != STRIDED else strides[loop])
            for pointer, operand, strides in zip(scope.pointers, self.operands, self.strides)
        ]
        return _Scope(pointers, mask, dict(scope.values))

    def sweep(
        self, roots: Sequence[int], row: _Scope, block: Value | int, after_block: Callable[[], None]
    ) -> Iterator[_Scope]:
        """A pass over one row. Whatever `roots` need is computed in the outermost loop that allows it."""
        k, needed = self.k, self.needed(roots)

        def hoist(level: int, scope: _Scope) -> _Scope:
            for place in needed:
                if self.levels[place] == level:
                    self.value(place, scope)
            return scope

        hoist(PER_ROW, row)
        with k.loop(self.middle) as middle:
            line = hoist(PER_MIDDLE, self.moved(row, -2, middle, row.mask))
            with k.loop(*self.span, block) as start:
                stop = (start + block).at_most(self.span[1])
                if self.across_rows:
                    with k.loop(start, stop) as index:
                        yield self.moved(line, -1, index, row.mask)
                else:
                    for index, mask in k.vector_loop(start, stop, self.width):
                        yield self.moved(line, -1, index, mask)
                after_block()

    def reduce(self, places: Sequence[int], row: _Scope) -> None:
        k, ops = self.k, [self.steps[place].op for place in places]
        sources = [self.steps[place].operands[0] for place in places]
        partial = [k.variable(_NEUTRAL[op], F32, self.width) for op in ops]
        totals = {
            n: k.variable(0.0, F64, self.width * self.across_rows) for n, op in enumerate(ops) if _COMBINE[op] is _plus
        }

        def gathered(n: int) -> Value:
            return partial[n].get() if self.across_rows else partial[n].get().fold(_COMBINE[ops[n]])

        def flush() -> None:
            for n, total in totals.items():
                total.add(gathered(n).to(F64))
                partial[n].set(0.0)

        for scope in self.sweep(sources, row, _SUM_BLOCK * (1 if self.across_rows else self.width), flush):
            for op, source, running in zip(ops, sources, partial):
                term = self.value(source, scope).to(F32).spread(self.width)
                term = term if scope.mask is None else scope.mask.select(term, _NEUTRAL[op])
                running.set(_COMBINE[op](running.get(), term))
        self.is_parked |= self.parked in self.needed(sources)
        for n, (place, op) in enumerate(zip(places, ops)):
            total = totals[n].get() if n in totals else gathered(n)
            row.values[place] = (total / (self.middle * self.inner).to(F64) if op == "mean" else total).to(F32)

    def row(self, row: _Scope) -> None:
        self.is_parked, waiting = False, self.reductions
        while waiting:
            ready = [place for place in waiting if not set(self.needed(self.steps[place].operands)) & set(waiting)]
            self.reduce(ready, row)
            waiting = [place for place in waiting if place not in ready]
        outputs = list(enumerate(self.results, self.first_output))
        small = [
            (operand, self.value(place, row)) for operand, place in outputs if self.operands[operand].level == PER_ROW
        ]
        full = [(operand, place) for operand, place in outputs if self.operands[operand].level != PER_ROW]
        if full:
            for scope in self.sweep([place for _, place in full], row, self.inner, lambda: None):
                # All before any is stored, since an output may be one of the inputs.
                for operand, value in [(operand, self.value(place, scope)) for operand, place in full]:
                    self.store(operand, value, scope)
        for operand, value in small:
            self.store(operand, value, row)

    def write(self) -> Kernel:
        """A task is some rows, or some vectors of rows, or where nothing is reduced a part of one long row."""
        k = self.k
        units, per_task, part = k.sizes("units per_task part")
        group, piece = split_index(k.task, [self.inner.divided_up(part)])
        self.span = (piece * part, ((piece + 1) * part).at_most(self.inner))
        step = self.width if self.across_rows else 1
        sizes = [*self.row_sizes[:-1], self.row_sizes[-1].divided_up(step)]
        unit, end = k.variable(group * per_task), ((group + 1) * per_task).at_most(units)
        with k.repeat_while(lambda: unit.get() < end):
            *outer, first = split_index(unit.get(), sizes[1:])
            count = (end - unit.get()).at_most(sizes[-1] - first)
            pointers = [
                start + dot(outer, strides[: ROW_LOOPS - 1]) for start, strides in zip(self.starts, self.strides)
            ]
            scope = _Scope(pointers, None, {})
            if self.across_rows:
                for index, mask in k.vector_loop(
                    first * step, ((first + count) * step).at_most(self.row_sizes[-1]), step
                ):
                    self.row(self.moved(scope, ROW_LOOPS - 1, index, mask))
            else:
                with k.loop(first, first + count) as index:
                    self.row(self.moved(scope, ROW_LOOPS - 1, index, None))
            unit.add(count)
        return k


@functools.cache
def kernel_for(
    target: Target, expression: Expression, operands: tuple[Access, ...], across_rows: bool, fresh: bool
) -> Kernel:
    """With `across_rows`, a vector holds one element of many rows. `fresh` says that no output is an input."""
    return _Writer(target, expression, operands, across_rows, fresh).write()
