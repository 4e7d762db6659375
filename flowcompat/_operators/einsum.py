"""Contractions named by an equation, carried out two operands at a time as batched matrix products."""

from __future__ import annotations

import functools
import itertools
import math
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from flowcompat._core.backend import Shape
from flowcompat._core.dispatch import composite
from flowcompat._core.geometry import wrap_dims
from flowcompat._core.tensor import Tensor

Labels = list[str]  # one for each dimension: a letter, or a number for those under the ellipsis
_LETTERS = string.ascii_uppercase + string.ascii_lowercase


class _Tidying(NamedTuple):
    """What is done to one operand alone."""

    diagonals: list[tuple[int, int]]  # each leaves its dimension last
    squeezed: Shape  # dimensions of size 1 that are broadcast
    summed: Shape

    def __call__(self, operand: Tensor) -> Tensor:
        for first, second in self.diagonals:
            operand = operand.diagonal(0, first, second)
        operand = operand.squeeze(self.squeezed) if self.squeezed else operand
        return operand.sum(self.summed) if self.summed else operand


class _Arrangement(NamedTuple):
    order: Shape | None
    shape: Shape

    def __call__(self, operand: Tensor) -> Tensor:
        operand = operand if self.order is None else operand.permute(self.order)
        return operand if operand._array.shape == self.shape else operand.reshape(self.shape)


class _Product(NamedTuple):
    """Takes two operands from the list, and puts the result in place of the first."""

    places: tuple[int, int]
    left: _Arrangement
    right: _Arrangement
    shape: Shape | None  # of the result; None if nothing is summed, so that the operands just broadcast


def _labels(term: str, rank: int | None, which: str) -> Labels:
    """Dimensions under an ellipsis are numbered from its end, as they broadcast. `rank` is None for the output."""
    before, ellipsis, after = term.partition("...")
    for letter in before + after:
        if letter not in _LETTERS:
            raise RuntimeError(f"einsum(): invalid subscript '{letter}' for {which}: they must be in [a-zA-Z] or '...'")
    if rank is None:
        return [*before, *[ellipsis] * bool(ellipsis), *after]
    hidden = rank - len(before) - len(after)
    if hidden < 0 or (hidden and not ellipsis):
        raise RuntimeError(
            f"einsum(): the number of subscripts in the equation ({len(before + after)}) does not match the number "
            f"of dimensions ({rank}) for {which}"
        )
    return [*before, *map(str, range(-hidden, 0)), *after]


def _parse(equation: str, shapes: Sequence[Shape]) -> tuple[list[Labels], Labels]:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != len(shapes):
        comparison = "more" if len(shapes) > len(terms) else "fewer"
        raise RuntimeError(f"einsum(): {comparison} operands were provided than specified in the equation")
    inputs = [_labels(term, len(shape), f"operand {place}") for place, (term, shape) in enumerate(zip(terms, shapes))]
    every = [label for labels in inputs for label in labels]
    hidden = sorted({label for label in every if not label.isalpha()}, key=int)
    if not arrow:
        return inputs, hidden + sorted(label for label in every if label.isalpha() and every.count(label) == 1)
    output = [each for label in _labels(wanted, None, "the output") for each in (hidden if label == "..." else [label])]
    for label in output:
        if label not in every:
            raise RuntimeError(
                f"einsum(): output subscript {label} does not appear in the equation for any input operand"
            )
        if output.count(label) > 1:
            raise RuntimeError(f"einsum(): output subscript {label} appears more than once in the output")
    return inputs, output


def _sizes(inputs: Sequence[Labels], shapes: Sequence[Shape]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for place, (labels, shape) in enumerate(zip(inputs, shapes)):
        for label, size in zip(labels, shape):
            if size != shape[labels.index(label)]:
                raise RuntimeError(
                    f"einsum(): subscript {label} is repeated for operand {place} but the sizes don't match"
                )
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                raise RuntimeError(
                    f"einsum(): subscript {label if label.isalpha() else '...'} has size {size} for operand {place} "
                    f"which does not broadcast with previously seen size {sizes[label]}"
                )
    return sizes


def _needed(inputs: Sequence[Labels], output: Labels, *apart: int) -> set[str]:
    """The labels of the output, and of the operands other than those at the places `apart`."""
    return {*output, *[label for place, labels in enumerate(inputs) if place not in apart for label in labels]}


def _drop(labels: Labels, unwanted: Any) -> Shape:
    """Remove labels from the list, and return the places that they had."""
    places = tuple(place for place, label in enumerate(labels) if label in unwanted)
    labels[:] = [label for label in labels if label not in unwanted]
    return places


def _merge_repeats(labels: Labels) -> list[tuple[int, int]]:
    pairs = []
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first = labels.index(repeated[0])
        pairs.append((first, labels.index(repeated[0], first + 1)))
        del labels[pairs[-1][1]]
        labels.append(labels.pop(first))
    return pairs


def _arrange(labels: Labels, groups: Sequence[Labels], sizes: dict[str, int]) -> _Arrangement:
    """Make one dimension of each group."""
    order = tuple(labels.index(label) for group in groups for label in group)
    shape = tuple(math.prod(sizes[label] for label in group) for group in groups)
    return _Arrangement(None if order == tuple(sorted(order)) else order, shape)


def _contract(inputs: list[Labels], output: Labels, sizes: dict[str, int]) -> _Product:
    """Plan the product with the smallest result, and update `inputs` to what is left after it."""

    def result_size(pair: tuple[int, int]) -> int:
        return math.prod(
            sizes[label] for label in {*inputs[pair[0]], *inputs[pair[1]]} & _needed(inputs, output, *pair)
        )

    pair = min(itertools.combinations(range(len(inputs)), 2), key=result_size)
    left, right, needed = inputs[pair[0]], inputs[pair[1]], _needed(inputs, output, *pair)
    rank = {label: place for place, label in enumerate([*sizes, *output])}
    kept = sorted({*left, *right} & needed, key=rank.__getitem__)
    summed = [label for label in left if label not in needed]
    del inputs[pair[1]]
    if not summed:
        inputs[pair[0]] = kept
        first, second = (_arrange(own, [[label] * (label in own) for label in kept], sizes) for own in (left, right))
        return _Product(pair, first, second, None)
    batch = [label for label in kept if label in left and label in right]
    rows, columns = [label for label in kept if label not in right], [label for label in kept if label not in left]
    inputs[pair[0]] = batch + rows + columns
    first, second = _arrange(left, [batch, rows, summed], sizes), _arrange(right, [batch, summed, columns], sizes)
    return _Product(pair, first, second, tuple(sizes[label] for label in batch + rows + columns))


@functools.lru_cache(maxsize=1024)
def _plan(equation: str, *shapes: Shape) -> tuple[list[_Tidying], list[_Product], Shape]:
    inputs, output = _parse(equation, shapes)
    sizes = _sizes(inputs, shapes)
    broadcast = [{x for x, size in zip(labels, shape) if size != sizes[x]} for labels, shape in zip(inputs, shapes)]
    diagonals = [_merge_repeats(labels) for labels in inputs]
    squeezed = [_drop(*pair) for pair in zip(inputs, broadcast)]
    summed = [_drop(labels, {*labels} - _needed(inputs, output, place)) for place, labels in enumerate(inputs)]
    products = [_contract(inputs, output, sizes) for _ in shapes[1:]]
    return list(map(_Tidying, diagonals, squeezed, summed)), products, tuple(map(inputs[0].index, output))


def _from_sublists(args: Sequence[Any]) -> tuple[str, Sequence[Tensor]]:
    """The call `einsum(a, [0, 1], b, [1, 2], [0, 2])` as an equation and operands."""

    def term(sublist: Sequence[Any]) -> str:
        if not all(each is Ellipsis or (isinstance(each, int) and 0 <= each < len(_LETTERS)) for each in sublist):
            raise ValueError("einsum(): subscript in subscript list is not within the valid range [0, 52)")
        return "".join("..." if each is Ellipsis else _LETTERS[each] for each in sublist)

    output = f"->{term(args[-1])}" if len(args) % 2 else ""
    return ",".join(map(term, args[1::2])) + output, args[:-1:2]


@composite("torch")
def einsum(*args: Any) -> Tensor:
    """Multiply operands, and sum over the subscripts that the output lacks: `einsum("ij,jk->ik", a, b)`."""
    if len(args) < 2:
        raise ValueError("einsum(): must specify the equation string and at least one operand")
    equation, operands = _from_sublists(args) if isinstance(args[0], Tensor) else (args[0], args[1:])
    if len(operands) == 1 and isinstance(operands[0], (list, tuple)):
        operands = operands[0]
    for place, operand in enumerate(operands):
        if not isinstance(operand, Tensor):
            raise TypeError(f"einsum(): expected Tensor as operand {place}, but got {type(operand).__name__}")
    tidyings, products, order = _plan(equation, *[operand._array.shape for operand in operands])
    pending = [tidy(operand) for tidy, operand in zip(tidyings, operands)]
    for (first, second), arrange_left, arrange_right, shape in products:
        left, right = arrange_left(pending[first]), arrange_right(pending.pop(second))
        pending[first] = left * right if shape is None else left.bmm(right).reshape(shape)
    return pending[0].permute(order)


def _paired_dims(a: Tensor, b: Tensor, dims: Any) -> tuple[Shape, Shape]:
    if isinstance(dims, Tensor):
        dims = int(dims) if dims.numel() == 1 else dims.tolist()
    if isinstance(dims, int):
        if not 0 <= dims <= min(a.ndim, b.ndim):
            raise RuntimeError(f"tensordot expects dims between 0 and the rank of both inputs, but got dims={dims}")
        return tuple(range(a.ndim - dims, a.ndim)), tuple(range(dims))
    of_a, of_b = wrap_dims(dims[0], a.ndim), wrap_dims(dims[1], b.ndim)
    if len(of_a) != len(of_b):
        raise RuntimeError(f"tensordot: both dimension lists should have same length, but got {dims}")
    return of_a, of_b


@composite("torch")
def tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    """Sum products over the last `dims` dimensions of `a` and the first of `b`, or over two lists of dimensions."""
    of_a, of_b = _paired_dims(a, b, dims)
    if a.dtype is not b.dtype:
        raise RuntimeError(f"tensordot: both inputs should have same dtype, but got {a.dtype} and {b.dtype}")
    for mine, theirs in zip(of_a, of_b):
        if a.shape[mine] == b.shape[theirs]:
            continue
        if 1 not in (a.shape[mine], b.shape[theirs]):
            raise RuntimeError(
                f"contracted dimensions need to match, but first has size {a.shape[mine]} in dim {mine} "
                f"and second has size {b.shape[theirs]} in dim {theirs}"
            )
        a, b = a.sum(mine, keepdim=True, dtype=a.dtype), b.sum(theirs, keepdim=True, dtype=b.dtype)
    a, b = a.movedim(of_a, tuple(range(-len(of_a), 0))), b.movedim(of_b, tuple(range(len(of_b))))
    rows, inner, columns = a.shape[: a.ndim - len(of_a)], b.shape[: len(of_b)], b.shape[len(of_b) :]
    return a.reshape(rows.numel(), inner.numel()).mm(b.reshape(inner.numel(), columns.numel())).reshape(rows + columns)
