"""Products with a Jacobian, and the Jacobian itself, for `autograd.functional`, `gradcheck` and `func`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import flowcompat
from flowcompat._core.autograd.entry import gradients
from flowcompat._core.state import setting
from flowcompat._core.tensor import Tensor
from flowcompat.autograd.function import transposing

Tensors = Sequence[Tensor]


def tracked(input: Tensor, keeps_history: bool) -> Tensor:
    """A new point in the graph with the values of `input`, to differentiate by."""
    with setting(grad=True):
        return input.view_as(input) if keeps_history and input.requires_grad else input.detach().requires_grad_()


class Linearization:
    """The derivative of recorded `outputs` by `inputs`. Where they are unrelated it is zero, or `strict` raises."""

    def __init__(self, outputs: Tensors, inputs: Tensors, create_graph: bool, strict: bool = False) -> None:
        self.outputs, self.inputs, self.create_graph, self.strict = outputs, inputs, create_graph, strict

    def pull(self, cotangents: Sequence[Tensor | None], retain_graph: bool = True) -> list[Tensor]:
        """A vector times the Jacobian. An output whose cotangent is None is left out."""
        given = [(output, seed) for output, seed in zip(self.outputs, cotangents) if seed is not None]
        pairs = [pair for pair in given if pair[0].requires_grad]
        found = [None] * len(self.inputs)
        if pairs:
            outputs, seeds = zip(*pairs)
            found = gradients(outputs, self.inputs, seeds, retain_graph or self.create_graph, self.create_graph)
        if self.strict and (len(pairs) < len(given) or any(each is None for each in found)):
            raise RuntimeError(
                "An output of the function is independent of an input, which strict=True does not allow."
            )
        return [flowcompat.zeros_like(input) if grad is None else grad for input, grad in zip(self.inputs, found)]

    @functools.cached_property
    def _transposed(self) -> Linearization:
        """`pull` is linear in its cotangents, so its own derivative is the transposed Jacobian."""
        zeros = [flowcompat.zeros_like(output) for output in self.outputs]
        dummies = [
            self._variable_like(zero) if output.requires_grad else zero for zero, output in zip(zeros, self.outputs)
        ]
        token = transposing.set(True)
        try:
            pulled = Linearization(self.outputs, self.inputs, True, self.strict).pull(dummies)
        finally:
            transposing.reset(token)
        return Linearization(pulled, [each for each in dummies if each.requires_grad], self.create_graph, self.strict)

    def _variable_like(self, tensor: Tensor) -> Tensor:
        return tracked(tensor, keeps_history=False)

    def push(self, tangents: Sequence[Tensor | None]) -> list[Tensor]:
        """The Jacobian times a vector."""
        found = iter(self._transposed.pull(tangents))
        return [next(found) if output.requires_grad else flowcompat.zeros_like(output) for output in self.outputs]

    def by_rows(self) -> list[list[Tensor]]:
        """The Jacobian of each output by each input, with one pass for each element of the outputs."""
        return _blocks(self.pull, self.outputs, self.inputs)

    def by_columns(self) -> list[list[Tensor]]:
        """`by_rows`, with one pass for each element of the inputs."""
        blocks = _blocks(self.push, self.inputs, self.outputs)
        return [
            [
                row[place].permute([*range(x.ndim, x.ndim + y.ndim), *range(x.ndim)])
                for row, x in zip(blocks, self.inputs)
            ]
            for place, y in enumerate(self.outputs)
        ]


def _blocks(product: Callable[..., list[Tensor]], sources: Tensors, targets: Tensors) -> list[list[Tensor]]:
    """The matrix of a linear map, from its results for unit vectors."""
    blocks = []
    for place, source in enumerate(sources):
        rows = []
        for element in range(source.numel()):
            unit = flowcompat.zeros(source.shape, dtype=source.dtype, device=source.device)
            unit.view(-1)[element] = 1
            rows.append(product([unit if other == place else None for other in range(len(sources))]))
        stacks = [flowcompat.stack(column) for column in zip(*rows)] or [target.new_zeros(0) for target in targets]
        blocks.append([stack.reshape(source.shape + target.shape) for stack, target in zip(stacks, targets)])
    return blocks
