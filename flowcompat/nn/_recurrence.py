"""The arithmetic of recurrent networks: one step of each kind of cell, and a stack of layers over time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.nn import functional as F

State = tuple[Tensor, ...]  # The hidden state, followed in an LSTM by the cell state.


class Weights(NamedTuple):
    """The parameters of one layer in one direction."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None
    weight_hr: Tensor | None = None


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    admit, keep, candidate, emit = (from_input + from_hidden).chunk(4, -1)
    cell = keep.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    width = state[0].shape[-1]
    input_gates, input_candidate = from_input.split([2 * width, width], -1)
    hidden_gates, hidden_candidate = from_hidden.split([2 * width, width], -1)
    reset, keep = (input_gates + hidden_gates).sigmoid().chunk(2, -1)
    candidate = (input_candidate + reset * hidden_candidate).tanh()
    return (candidate + keep * (state[0] - candidate),)


class Cell(NamedTuple):
    """A kind of cell: how many gates it has, and how their two projections make the next state."""

    gates: int
    update: Callable[[Tensor, Tensor, State], State]

    def advance(self, from_input: Tensor, state: State, weights: Weights) -> State:
        """The next state, given the input's projection."""
        hidden, *rest = self.update(from_input, F.linear(state[0], weights.weight_hh, weights.bias_hh), state)
        return hidden if weights.weight_hr is None else F.linear(hidden, weights.weight_hr), *rest


CELLS = {
    "LSTM": Cell(4, _lstm),
    "GRU": Cell(3, _gru),
    "RNN_TANH": Cell(1, lambda from_input, from_hidden, state: ((from_input + from_hidden).tanh(),)),
    "RNN_RELU": Cell(1, lambda from_input, from_hidden, state: ((from_input + from_hidden).relu(),)),
}


def _scan(
    cell: Cell, rows: Tensor, batch_sizes: list[int], state: State, weights: Weights, backwards: bool
) -> tuple[Tensor, State]:
    """Run one direction of one layer. At each step only the leading sequences are live, and the rest wait."""
    steps = F.linear(rows, weights.weight_ih, weights.bias_ih).split(batch_sizes)
    order = slice(None, None, -1 if backwards else 1)
    batch = batch_sizes[0]
    outputs = []
    for step, live in zip(steps[order], batch_sizes[order]):
        if live == batch:
            state = advanced = cell.advance(step, state, weights)
        else:
            advanced = cell.advance(step, tuple(part[:live] for part in state), weights)
            state = tuple(flow.cat([new, old[live:]]) for new, old in zip(advanced, state))
        outputs.append(advanced[0])
    return flow.cat(outputs[order]), state


def run_stack(
    cell: Cell,
    rows: Tensor,
    batch_sizes: list[int],
    initial: State,
    weights: Sequence[Weights],
    directions: int,
    dropout: float,
) -> tuple[Tensor, State]:
    """Run all layers over `rows`, which hold `batch_sizes[t]` inputs for each step t. States stack like `weights`."""
    finals = []
    for first in range(0, len(weights), directions):
        if first and dropout:
            rows = F.dropout(rows, dropout)
        outputs = []
        for index in range(first, first + directions):
            state = tuple(part[index] for part in initial)
            output, state = _scan(cell, rows, batch_sizes, state, weights[index], backwards=index > first)
            outputs.append(output)
            finals.append(state)
        rows = outputs[0] if directions == 1 else flow.cat(outputs, 1)
    return rows, tuple(flow.stack(parts) for parts in zip(*finals))
