"""Writes one LLVM function from ordinary Python: operators make instructions, and `with` blocks make control flow.

Integers are 64 bits wide unless converted. Where a scalar or a Python number meets a vector, it is spread over it.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

F32, F64, F16, BOOL, I8, I16, I32, I64 = "float", "double", "half", "i1", "i8", "i16", "i32", "i64"
_BYTES = {F64: 8, I64: 8, F32: 4, I32: 4, F16: 2, I16: 2, I8: 1, BOOL: 0}
_FLOATS = {F16: "f16", F32: "f32", F64: "f64"}
_SELF = "@self"  # stands for the function's name until its text, which the name is a hash of, is complete


def _type(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def _literal(number: Any, element: str) -> str:
    if element not in _FLOATS:
        return str(bool(number)).lower() if element == BOOL else str(int(number))
    with np.errstate(over="ignore"):
        exact = float(np.float32(number)) if element == F32 else float(number)
    return f"0x{struct.pack('>d', exact).hex()}"


def _operator(integer: str, floating: str = "", reflected: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        left, right = self.code.unify(other, self) if reflected else self.code.unify(self, other)
        opcode = floating if left.element in _FLOATS else integer
        element = BOOL if "cmp" in opcode else left.element
        return self.code.assign(f"{opcode} {left}, {right.name}", element, left.lanes)

    return method


class Value:
    """A scalar (`lanes` is 0) or a vector. Floating-point operators are exact IEEE, with no fast-math."""

    def __init__(self, code: Code, name: str, element: str, lanes: int = 0) -> None:
        self.code, self.name, self.element, self.lanes = code, name, element, lanes
        self.type = _type(element, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a run-time value cannot decide a Python branch: use Code.when or select")

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", reflected=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")  # for counts, which are never negative
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__, __lshift__, __rshift__ = _operator("xor"), _operator("shl"), _operator("ashr")
    __lt__, __le__ = _operator("icmp slt", "fcmp olt"), _operator("icmp sle", "fcmp ole")
    __gt__, __ge__ = _operator("icmp sgt", "fcmp ogt"), _operator("icmp sge", "fcmp oge")
    equals, differs = _operator("icmp eq", "fcmp oeq"), _operator("icmp ne", "fcmp une")
    within = _operator("icmp ult")  # 0 <= self < other

    def __neg__(self) -> Value:
        return self.code.assign(f"fneg {self}", self.element, self.lanes) if self.element in _FLOATS else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def select(self, chosen: Any, otherwise: Any) -> Value:
        chosen, otherwise = self.code.unify(chosen, otherwise, lanes=self.lanes)
        return self.code.assign(f"select {self}, {chosen}, {otherwise}", chosen.element, chosen.lanes)

    def at_most(self, limit: Any) -> Value:
        """NaN in `self` stays; NaN in `limit` does not."""
        return (self > limit).select(limit, self)

    def at_least(self, limit: Any) -> Value:
        return (self < limit).select(limit, self)

    def divided_up(self, divisor: Any) -> Value:
        return (self + divisor - 1) // divisor

    def apply(self, intrinsic: str, *others: Any) -> Value:
        """An LLVM intrinsic whose operands and result have one type, such as `sqrt`."""
        first, *rest = self.code.unify(self, *others)
        return self.code.intrinsic(f"{intrinsic}.{first.suffix}", first.element, first.lanes, first, *rest)

    def times_plus(self, factor: Any, addend: Any) -> Value:
        return self.apply("fmuladd", factor, addend)

    @property
    def suffix(self) -> str:
        return f"{f'v{self.lanes}' if self.lanes else ''}{_FLOATS.get(self.element, self.element)}"

    def to(self, element: str, signed: bool = True) -> Value:
        """The same number in another type."""
        if element == self.element:
            return self
        wider, sign = _BYTES[element] > _BYTES[self.element], "s" if signed and self.element != BOOL else "u"
        if self.element in _FLOATS:
            opcode = ("fpext" if wider else "fptrunc") if element in _FLOATS else "fptosi"
        elif element in _FLOATS:
            opcode = f"{sign}itofp"
        else:
            opcode = {"s": "sext", "u": "zext"}[sign] if wider else "trunc"
        return self.code.assign(f"{opcode} {self} to {_type(element, self.lanes)}", element, self.lanes)

    def bits_as(self, element: str) -> Value:
        return self.code.assign(f"bitcast {self} to {_type(element, self.lanes)}", element, self.lanes)

    def spread(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        assert not self.lanes, f"cannot spread {self.type} over {lanes} lanes"
        one = self.code.assign(f"insertelement {_type(self.element, 1)} poison, {self}, i32 0", self.element, 1)
        return one.shuffle(one, [0] * lanes)

    def shuffle(self, other: Value, picks: Sequence[int]) -> Value:
        """Lanes picked from this vector and `other`, laid end to end."""
        return self.code.assign(
            f"shufflevector {self}, {other}, {self.code.vector(picks, I32)}", self.element, len(picks)
        )

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        """All lanes combined pairwise into a scalar."""
        vector = self
        while vector.lanes > 1:
            half = vector.lanes // 2
            vector = combine(vector.shuffle(vector, range(half)), vector.shuffle(vector, range(half, 2 * half)))
        return self.code.assign(f"extractelement {vector}, i32 0", self.element) if vector.lanes else vector


class Pointer:
    """An address, which counts in elements. Nothing checks bounds; lanes that a mask turns off touch no memory."""

    def __init__(self, code: Code, name: str, element: str) -> None:
        self.code, self.name, self.element = code, name, element

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def __add__(self, offset: Any) -> Pointer:
        if isinstance(offset, int) and not offset:
            return self
        step = f"getelementptr {self.element}, {self}, {self.code.value(offset)}"
        return Pointer(self.code, self.code.assign(step, "ptr").name, self.element)

    def of(self, element: str) -> Pointer:
        return Pointer(self.code, self.name, element)

    def address(self) -> Value:
        return self.code.assign(f"ptrtoint {self} to i64", I64)

    def __getitem__(self, offset: Any) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Any, value: Any) -> None:
        (self + offset).store(self.code.value(value, self.element))

    def _at_each(self, offsets: Value) -> Value:
        return self.code.assign(f"getelementptr {self.element}, {self}, {offsets}", "ptr", offsets.lanes)

    def gather(self, offsets: Value, mask: Value | None = None) -> Value:
        code, lanes = self.code, offsets.lanes
        blank, mask = (
            Value(code, "zeroinitializer", self.element, lanes),
            code.value(True if mask is None else mask, BOOL, lanes),
        )
        return code.intrinsic(
            f"masked.gather.{blank.suffix}.v{lanes}p0",
            self.element,
            lanes,
            self._at_each(offsets),
            "i32 1",
            mask,
            blank,
        )

    def load(self, lanes: int = 0, mask: Value | None = None, stride: Any = None) -> Value:
        """Lanes that are off read as zero. With `stride`, lanes lie that many elements apart."""
        code, blank = self.code, Value(self.code, "zeroinitializer", self.element, lanes)
        if lanes and stride is not None:
            return self.gather(code.vector(range(lanes)) * stride, mask)
        if not lanes or mask is None:
            return code.assign(f"load {blank.type}, {self}, align 1", self.element, lanes)
        return code.intrinsic(f"masked.load.{blank.suffix}.p0", self.element, lanes, self, "i32 1", mask, blank)

    def store(self, value: Value, mask: Value | None = None, stride: Any = None) -> None:
        code, lanes = self.code, value.lanes
        assert value.element == self.element, f"storing {value.type} at a pointer to {self.element}"
        if not lanes or (mask is None and stride is None):
            code.emit(f"store {value}, {self}, align 1")
            return
        mask = code.value(True, BOOL, lanes) if mask is None else mask
        if stride is None:
            code.intrinsic(f"masked.store.{value.suffix}.p0", "void", 0, value, self, "i32 1", mask)
        else:
            name = f"masked.scatter.{value.suffix}.v{lanes}p0"
            code.intrinsic(name, "void", 0, value, self._at_each(code.vector(range(lanes)) * stride), "i32 1", mask)

    def prefetch(self, locality: int = 3) -> None:
        """Ask for this cache line early. Any address will do, mapped or not."""
        self.code.intrinsic("prefetch.p0", "void", 0, self, "i32 0", f"i32 {locality}", "i32 1")


class Variable:
    """A value that changes across loops and branches. LLVM keeps it in a register."""

    def __init__(self, code: Code, initial: Value) -> None:
        self.code, self.element, self.lanes = code, initial.element, initial.lanes
        self.slot = f"%v{next(code.numbers)}"
        code.slots.append(f"{self.slot} = alloca {initial.type}")
        self.set(initial)

    def get(self) -> Value:
        return self.code.assign(f"load {_type(self.element, self.lanes)}, ptr {self.slot}", self.element, self.lanes)

    def set(self, value: Any) -> None:
        self.code.emit(f"store {self.code.value(value, self.element, self.lanes)}, ptr {self.slot}")

    def add(self, value: Any) -> None:
        self.set(self.get() + value)


class Routine:
    """A finished function. Its name is a hash of its text, and so of the text of all that it calls."""

    def __init__(self, title: str, text: str, parameters: Sequence[str], callees: Sequence[Routine]) -> None:
        self.name = f"{title}_{hashlib.sha256(text.encode()).hexdigest()[:24]}"
        self.text, self.parameters, self.callees = text.replace(_SELF, f"@{self.name}"), parameters, callees


class Code:
    """The body of a function that returns nothing."""

    def __init__(self, title: str) -> None:
        self.title, self.numbers = title, itertools.count()
        self.parameters: list[str] = []
        self.slots: list[str] = []
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}
        self.callees: list[Routine] = []

    def integer_parameters(self, count: int) -> list[Value]:
        return [Value(self, self._parameter(I64), I64) for _ in range(count)]

    def pointer_parameter(self, element: str = F32) -> Pointer:
        return Pointer(self, self._parameter("ptr"), element)

    def _parameter(self, type: str) -> str:
        self.parameters.append(type)
        return f"%p{len(self.parameters) - 1}"

    def emit(self, line: str) -> None:
        self.lines.append(line)

    def assign(self, instruction: str, element: str, lanes: int = 0) -> Value:
        name = f"%t{next(self.numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return Value(self, name, element, lanes)

    def value(self, given: Any, element: str = I64, lanes: int = 0) -> Value:
        """`given` as a value, in `element` if it is a Python number, and spread if `lanes` is not 0."""
        if isinstance(given, Value):
            return given.spread(lanes) if lanes else given
        literal = _literal(given, element)
        return Value(self, f"splat ({element} {literal})" if lanes else literal, element, lanes)

    def vector(self, numbers: Sequence[Any], element: str = I64) -> Value:
        items = ", ".join(f"{element} {_literal(number, element)}" for number in numbers)
        return Value(self, f"<{items}>", element, len(numbers))

    def unify(self, *given: Any, lanes: int = 0) -> list[Value]:
        values = [each for each in given if isinstance(each, Value)]
        elements = {each.element for each in values} or {F32 if float in map(type, given) else I64}
        assert len(elements) == 1, f"operands of different types: {elements}"
        element, lanes = elements.pop(), max([lanes, *(each.lanes for each in values)])
        return [self.value(each, element, lanes) for each in given]

    def first_lanes(self, count: Any, lanes: int) -> Value:
        """A mask that turns on the first `count` lanes. The count may be negative, or more than there are."""
        return self.vector(range(lanes), I32) < self.value(count).at_most(lanes).at_least(0).to(I32)

    def pointer_at(self, address: Value, element: str = F32) -> Pointer:
        return Pointer(self, self.assign(f"inttoptr {address} to ptr", "ptr").name, element)

    def variable(self, initial: Any, element: str = I64, lanes: int = 0) -> Variable:
        return Variable(self, self.value(initial, element, lanes))

    def intrinsic(self, name: str, element: str, lanes: int, *arguments: Any) -> Value:
        texts = list(map(str, arguments))
        types = [text[: text.index(">") + 1] if text[0] == "<" else text.partition(" ")[0] for text in texts]
        result = _type(element, lanes)
        self.declarations[name] = f"declare {result} @llvm.{name}({', '.join(types)})"
        call = f"call {result} @llvm.{name}({', '.join(texts)})"
        if element != "void":
            return self.assign(call, element, lanes)
        self.emit(call)
        return Value(self, "", element)

    def call(self, callee: Routine | Pointer, *arguments: Any) -> None:
        """Call a routine, or the function at an address. Pass None for a null pointer."""
        texts = ["ptr null" if a is None else str(a if isinstance(a, Pointer) else self.value(a)) for a in arguments]
        if isinstance(callee, Routine):
            assert [text.partition(" ")[0] for text in texts] == list(callee.parameters), f"bad call of {callee.name}"
            self.declarations[callee.name] = f"declare void @{callee.name}({', '.join(callee.parameters)})"
            self.callees.append(callee)
        self.emit(f"call void {'@' * isinstance(callee, Routine)}{callee.name}({', '.join(texts)})")

    def _labels(self, count: int) -> list[str]:
        return [f"b{next(self.numbers)}" for _ in range(count)]

    def _jump(self, destination: str, following: str) -> None:
        self.lines += [f"br label %{destination}", f"{following}:"]

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, after = self._labels(2)
        self.lines += [f"br {condition}, label %{body}, label %{after}", f"{body}:"]
        yield
        self._jump(after, after)

    @contextlib.contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = self._labels(3)
        self._jump(test, test)
        self.lines += [f"br {condition()}, label %{body}, label %{after}", f"{body}:"]
        yield
        self._jump(test, after)

    @contextlib.contextmanager
    def loop(self, *bounds: Any) -> Iterator[Value]:
        """Takes what `range` takes, with a positive step."""
        start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        counter = self.variable(start)
        with self.repeat_while(lambda: counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(index + step)

    def vector_loop(self, start: Any, stop: Any, lanes: int) -> Iterator[tuple[Value, Value | None]]:
        """Iterate over this to write a loop's body twice: for whole vectors, then masked for what is left."""
        whole = self.value(stop) - (self.value(stop) - start).at_least(0) % lanes
        with self.loop(start, whole, lanes) as index:
            yield index, None
        with self.when(whole < stop):
            yield whole, self.first_lanes(stop - whole, lanes)

    def transpose(self, rows: Sequence[Value]) -> list[Value]:
        """Of as many vectors as each has lanes. It moves groups of four first, which suits x86's shuffles."""
        rows, lanes = list(rows), len(rows)
        for low in range(0, lanes, 4):
            for _ in range(2):
                group = rows[low : low + 4]
                for place, (first, half) in enumerate(itertools.product((0, 1), (0, 2))):
                    picks = [lane // 4 * 4 + half + lane % 4 // 2 + lane % 2 * lanes for lane in range(lanes)]
                    rows[low + place] = group[first].shuffle(group[first + 2], picks)
        span = 4
        while span < lanes:
            for low in (place for place in range(lanes) if not place & span):
                one, two = rows[low], rows[low + span]
                rows[low] = one.shuffle(two, [lane - span + lanes if lane & span else lane for lane in range(lanes)])
                rows[low + span] = one.shuffle(
                    two, [lane + lanes if lane & span else lane + span for lane in range(lanes)]
                )
            span *= 2
        return rows

    def finish(self) -> Routine:
        parameters = ", ".join(f"{type} %p{place}" for place, type in enumerate(self.parameters))
        # Without the attributes LLVM would halve AVX-512 vectors on CPUs that it thinks prefer that.
        head = (
            f'define void {_SELF}({parameters}) nounwind "prefer-vector-width"="512" "min-legal-vector-width"="512" {{'
        )
        text = "\n".join([*self.declarations.values(), head, *self.slots, *self.lines, "ret void", "}"])
        return Routine(self.title, text, self.parameters, self.callees)
