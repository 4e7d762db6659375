"""Runs a formula on symbols, which gives its expression as a list of steps that no device is named in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from flowcompat._codegen.numerics import OPS

REDUCTIONS = ("sum", "mean", "amax", "amin")


class Step(NamedTuple):
    """`operands` are places of earlier steps. The ops "tensor", "number" and "constant" have a `detail` instead."""

    op: str
    operands: tuple[int, ...] = ()
    detail: Any = None  # which of the tensors or numbers, or the constant's repr


class Expression(NamedTuple):
    steps: tuple[Step, ...]
    results: tuple[int, ...]
    dims: tuple[int, ...]  # that its reductions run over


class Untraceable(Exception):
    """The formula does something that has no generated form."""


class _Tape:
    def __init__(self) -> None:
        self.places: dict[Step, int] = {}  # equal steps are one step
        self.dims: set[tuple[int, ...]] = set()

    def record(self, op: str, *operands: Any, detail: Any = None) -> Symbol:
        step = Step(op, tuple(self.symbol(operand).place for operand in operands), detail)
        return Symbol(self, self.places.setdefault(step, len(self.places)))

    def symbol(self, value: Any) -> Symbol:
        if isinstance(value, Symbol):
            return value
        if not isinstance(value, (int, float)):
            raise Untraceable(f"an operand of type {type(value).__name__}")
        return self.record("constant", detail=repr(float(value)))


def _forward(op: str) -> Callable[..., Symbol]:
    return lambda self, *others: self.tape.record(op, self, *others)


def _reflected(op: str) -> Callable[..., Symbol]:
    return lambda self, other: self.tape.record(op, other, self)


def _reduction(op: str) -> Callable[..., Symbol]:
    def method(self: Symbol, dim: Any, keepdim: bool = False) -> Symbol:
        if not keepdim:
            raise Untraceable("a reduction that drops its dimensions")
        self.tape.dims.add(tuple(dim) if isinstance(dim, (tuple, list)) else (dim,))
        return self.tape.record(op, self)

    return method


class Symbol:
    """Stands for a tensor or a number, with those of a tensor's methods that a kernel can do."""

    def __init__(self, tape: _Tape, place: int) -> None:
        self.tape, self.place = tape, place

    def __getattr__(self, name: str) -> Any:
        raise Untraceable(name)

    def __bool__(self) -> bool:
        raise Untraceable("a branch on a run-time value")

    def __float__(self) -> float:
        raise Untraceable("a Python function of a run-time value")

    def __pow__(self, exponent: Any) -> Any:
        powers = {1: lambda: self, 2: self.square, 3: lambda: self.square() * self, 0.5: self.sqrt}
        powers |= {-0.5: self.rsqrt, -1: self.reciprocal, -2: lambda: self.square().reciprocal()}
        if isinstance(exponent, Symbol) or exponent not in powers:
            raise Untraceable("a general power")
        return powers[exponent]()

    pow = __pow__

    def where(self, condition: Symbol, other: Any) -> Symbol:
        return self.tape.record("where", condition, self, other)

    def masked_fill(self, mask: Symbol, value: Any) -> Symbol:
        return self.tape.record("where", mask, value, self)

    def clamp(self, min: Any = None, max: Any = None) -> Symbol:
        raised = self if min is None else self.maximum(min)
        return raised if max is None else raised.minimum(max)

    def conj(self) -> Symbol:
        return self


for _op in OPS.keys() - vars(Symbol).keys():
    setattr(Symbol, _op, _forward(_op))
for _op in REDUCTIONS:
    setattr(Symbol, _op, _reduction(_op))
for _name, _op in {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "and": "and", "or": "or"}.items():
    setattr(Symbol, f"__{_name}__", _forward(_op))
    setattr(Symbol, f"__r{_name}__", _reflected(_op))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert"):
    setattr(Symbol, f"__{_name}__", _forward("not" if _name == "invert" else _name))

TENSOR, NUMBER = object(), object()


def trace(body: Callable[..., Any], arguments: Sequence[Any], constants: dict[str, Any]) -> tuple[Expression, bool]:
    """The expression, and whether the body returns a tuple. Arguments that are TENSOR or NUMBER become symbols."""
    tape, given = _Tape(), []
    for place, argument in enumerate(arguments):
        if argument is TENSOR or argument is NUMBER:
            earlier = sum(other is argument for other in arguments[:place])
            argument = tape.record("tensor" if argument is TENSOR else "number", detail=earlier)
        given.append(argument)
    returned = body(*given, **constants)
    several = isinstance(returned, (tuple, list))
    results = tuple(tape.symbol(each).place for each in (returned if several else [returned]))
    if len(tape.dims) > 1:
        raise Untraceable("reductions over different dimensions")
    return Expression(tuple(tape.places), results, next(iter(tape.dims), ())), several


def single_op(name: str) -> Callable[..., Symbol]:
    """The body of one elementwise op, with its operands in the op's own order."""
    return lambda *operands: operands[0].tape.record(name, *operands)
