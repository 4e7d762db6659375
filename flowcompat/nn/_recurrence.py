"""The arithmetic of recurrent networks: one step of each kind of cell, and a stack of layers over time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.nn import functional as F
from flowcompat.nn._gates import gru_step, lstm_step

State = tuple[Tensor, ...]  # The hidden state, followed in an LSTM by the cell state.


class Weights(NamedTuple):
    """The parameters of one layer in one direction."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None
    weight_hr: Tensor | None = None


class Cell(NamedTuple):
    """A kind of cell: how many gates it has, and how their two projections make the next state."""

    gates: int
    update: Callable[[Tensor, Tensor, State], State]

    def advance(self, from_input: Tensor, state: State, weights: Weights) -> State:
        """The next state, given the input's projection."""
        hidden, *rest = self.update(from_input, F.linear(state[0], weights.weight_hh, weights.bias_hh), state)
        return hidden if weights.weight_hr is None else F.linear(hidden, weights.weight_hr), *rest


CELLS = {
    "LSTM": Cell(4, lambda from_input, from_hidden, state: lstm_step(from_input + from_hidden, state[1])),
    "GRU": Cell(3, lambda from_input, from_hidden, state: (gru_step(from_input, from_hidden, state[0]),)),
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
    for projected, live in zip(steps[order], batch_sizes[order]):
        if live == batch:
            state = advanced = cell.advance(projected, state, weights)
        else:
            advanced = cell.advance(projected, tuple(part[:live] for part in state), weights)
            state = tuple(flow.cat([new, old[live:]]) for new, old in zip(advanced, state))
        outputs.append(advanced[0])
    return flow.cat(outputs[order]), state


def as_state(hx: Any, mode: str) -> State:
    """The state that callers give as one tensor, or for an LSTM as two."""
    if mode != "LSTM":
        return (hx,)
    if len(hx) != 2:
        raise RuntimeError(f"An LSTM expects two hidden states, but got {len(hx)}")
    return hx[0], hx[1]


def from_state(state: State) -> Any:
    """The state as callers know it."""
    return state if len(state) > 1 else state[0]


def step(
    mode: str,
    input: Tensor,
    hx: Any,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Any:
    """The state after one step."""
    state = as_state(hx, mode)
    if input.shape[-1] != w_ih.shape[1]:
        raise RuntimeError(f"input has inconsistent input_size: got {input.shape[-1]} expected {w_ih.shape[1]}")
    expected = (*input.shape[:-1], w_hh.shape[1])
    for part in state:
        if part.shape != expected:
            raise RuntimeError(f"Expected hidden size {expected}, got {list(part.shape)}")
    return from_state(CELLS[mode].advance(F.linear(input, w_ih, b_ih), state, Weights(w_ih, w_hh, b_ih, b_hh)))


def _grouped(params: Sequence[Tensor], has_biases: bool, count: int) -> list[Weights]:
    roles = [role for role in Weights._fields if has_biases or not role.startswith("bias")]
    size = len(params) // count
    return [Weights(**dict(zip(roles, params[start : start + size]))) for start in range(0, len(params), size)]


def run_packed(
    mode: str,
    data: Tensor,
    batch_sizes: Tensor | list[int],
    hx: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    """The output and the final state of a stack of layers, over rows that hold `batch_sizes[t]` inputs for step t."""
    directions = 2 if bidirectional else 1
    weights = _grouped(params, has_biases, num_layers * directions)
    initial = as_state(hx, mode)
    sizes = batch_sizes.tolist() if isinstance(batch_sizes, Tensor) else batch_sizes
    finals = []
    for first in range(0, len(weights), directions):
        if first and train and dropout:
            data = F.dropout(data, dropout)
        outputs = []
        for index in range(first, first + directions):
            state = tuple(part[index] for part in initial)
            output, state = _scan(CELLS[mode], data, sizes, state, weights[index], backwards=index > first)
            outputs.append(output)
            finals.append(state)
        data = flow.cat(outputs, 1) if bidirectional else outputs[0]
    return data, *(flow.stack(parts) for parts in zip(*finals))


def run_padded(mode: str, input: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """`run_packed` over (time, batch, features). It takes no `batch_sizes`, and `batch_first` comes last."""
    *settings, batch_first = arguments
    steps = input.transpose(0, 1) if batch_first else input
    length, batch, _ = steps.shape
    if length == 0:
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
    rows, *state = run_packed(mode, steps.flatten(0, 1), [batch] * length, *settings)
    output = rows.unflatten(0, (length, batch))
    return output.transpose(0, 1) if batch_first else output, *state


def _function_of(mode: str) -> Callable[..., tuple[Tensor, ...]]:
    def run(*arguments: Any) -> tuple[Tensor, ...]:
        """A stack of recurrent layers, over padded input or over packed data and its batch sizes."""
        is_packed = isinstance(arguments[1], Tensor) and arguments[1].ndim == 1
        return (run_packed if is_packed else run_padded)(mode, *arguments)

    return run


# The functions of these names in torch, which custom recurrent layers call.
lstm, gru, rnn_tanh, rnn_relu = map(_function_of, CELLS)
lstm_cell, gru_cell, rnn_tanh_cell, rnn_relu_cell = (functools.partial(step, mode) for mode in CELLS)
