"""The gates of LSTM and GRU cells, as one kernel and one graph node for each time step."""

from __future__ import annotations

import flowcompat as flow
from flowcompat._core.formula import formula
from flowcompat._core.primitive import fused
from flowcompat._core.tensor import Tensor

Tensors = tuple[Tensor, ...]


@formula
def _lstm_values(admit: Tensor, keep: Tensor, candidate: Tensor, emit: Tensor, cell: Tensor) -> Tensors:
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell


@formula
def _lstm_slopes(
    of_hidden: Tensor, of_cell: Tensor, admit: Tensor, keep: Tensor, candidate: Tensor, emit: Tensor, cell: Tensor
) -> Tensors:
    admit, keep, candidate, emit = admit.sigmoid(), keep.sigmoid(), candidate.tanh(), emit.sigmoid()
    squashed = (keep * cell + admit * candidate).tanh()
    of_cell = of_cell + of_hidden * emit * (1 - squashed.square())
    return (
        of_cell * candidate * admit * (1 - admit),
        of_cell * cell * keep * (1 - keep),
        of_cell * admit * (1 - candidate.square()),
        of_hidden * squashed * emit * (1 - emit),
        of_cell * keep,
    )


def _lstm_gradients(grad: Tensors, gates: Tensor, cell: Tensor) -> Tensors:
    *of_gates, of_cell = _lstm_slopes(*grad, *gates.chunk(4, -1), cell)
    return flow.cat(of_gates, -1), of_cell


@fused("ThnnFusedLstmCellBackward0", _lstm_gradients)
def lstm_step(gates: Tensor, cell: Tensor) -> Tensors:
    hidden, cell = _lstm_values(*gates.chunk(4, -1), cell)
    return hidden, cell.to(hidden.dtype)


def _gru_gates(projections: Tensors) -> Tensors:
    """Reset, keep and candidate, from the three projections of the input and then the three of the state."""
    reset, keep = (projections[0] + projections[3]).sigmoid(), (projections[1] + projections[4]).sigmoid()
    return reset, keep, (projections[2] + reset * projections[5]).tanh()


@formula
def _gru_values(hidden: Tensor, *projections: Tensor) -> Tensor:
    _, keep, candidate = _gru_gates(projections)
    return candidate + keep * (hidden - candidate)


@formula
def _gru_slopes(grad: Tensor, hidden: Tensor, *projections: Tensor) -> Tensors:
    reset, keep, candidate = _gru_gates(projections)
    of_candidate = grad * (1 - keep) * (1 - candidate.square())
    of_reset = of_candidate * projections[5] * reset * (1 - reset)
    return of_reset, grad * (hidden - candidate) * keep * (1 - keep), of_candidate, of_candidate * reset, grad * keep


def _gru_gradients(grad: Tensor, from_input: Tensor, from_hidden: Tensor, hidden: Tensor) -> Tensors:
    projections = *from_input.chunk(3, -1), *from_hidden.chunk(3, -1)
    *of_gates, of_input, of_hidden, of_state = _gru_slopes(grad, hidden, *projections)
    return flow.cat([*of_gates, of_input], -1), flow.cat([*of_gates, of_hidden], -1), of_state


@fused("ThnnFusedGruCellBackward0", _gru_gradients)
def gru_step(from_input: Tensor, from_hidden: Tensor, hidden: Tensor) -> Tensor:
    return _gru_values(hidden, *from_input.chunk(3, -1), *from_hidden.chunk(3, -1))
