"""Recurrent layers, and cells that take one step at a time."""

from __future__ import annotations

import math
import numbers
import warnings
from typing import Any

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.nn import functional as F
from flowcompat.nn import init
from flowcompat.nn._recurrence import CELLS, State, Weights, run_stack
from flowcompat.nn.common_types import Device, DType
from flowcompat.nn.modules._layer import add_parameter, describe
from flowcompat.nn.modules.module import Module
from flowcompat.nn.utils.rnn import PackedSequence

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNBase", "RNNCell", "RNNCellBase"]


def _reset_uniformly(layer: Module) -> None:
    bound = 1 / math.sqrt(layer.hidden_size) if layer.hidden_size else 0
    for parameter in layer.parameters():
        init.uniform_(parameter, -bound, bound)


def _as_state(hx: Any, is_lstm: bool) -> State:
    if not is_lstm:
        return (hx,)
    if len(hx) != 2:
        raise RuntimeError(f"An LSTM expects two hidden states, but got {len(hx)}")
    return hx[0], hx[1]


def _reorder(state: State, order: Tensor | None) -> State:
    return state if order is None else tuple(part.index_select(1, order) for part in state)


def _elman_mode(nonlinearity: str, error: type[Exception]) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise error(f"Unknown nonlinearity '{nonlinearity}'. Select from 'tanh' or 'relu'.")
    return f"RNN_{nonlinearity.upper()}"


class RNNBase(Module):
    """A stack of recurrent layers of the kind `mode`, over padded or packed sequences."""

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__()
        if isinstance(dropout, bool) or not isinstance(dropout, numbers.Number) or not 0 <= float(dropout) <= 1:
            raise ValueError(f"dropout should be a number in range [0, 1], but got {dropout!r}")
        self.mode = mode
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.num_layers = num_layers
        self.bias = bias
        self.batch_first = batch_first
        self.dropout = float(dropout)
        self.bidirectional = bidirectional
        self.proj_size = proj_size
        self._check_settings()

        suffixes = ["", "_reverse"] if bidirectional else [""]
        gate_rows, output_size = CELLS[mode].gates * hidden_size, proj_size or hidden_size
        self._all_weights: list[list[str]] = []
        for layer in range(num_layers):
            shapes: dict[str, tuple[int, ...]] = {
                "weight_ih": (gate_rows, output_size * len(suffixes) if layer else input_size),
                "weight_hh": (gate_rows, output_size),
            }
            if bias:
                shapes.update(bias_ih=(gate_rows,), bias_hh=(gate_rows,))
            if proj_size:
                shapes.update(weight_hr=(proj_size, hidden_size))
            for suffix in suffixes:
                self._all_weights.append([f"{role}_l{layer}{suffix}" for role in shapes])
                for name, shape in zip(self._all_weights[-1], shapes.values()):
                    add_parameter(self, name, shape, device, dtype)
        self._flat_weights_names = [name for names in self._all_weights for name in names]
        self.reset_parameters()

    def _check_settings(self) -> None:
        if self.mode not in CELLS:
            raise ValueError(f"Unrecognized RNN mode: {self.mode}")
        for name, kind in (("bias", bool), ("batch_first", bool), ("input_size", int), ("hidden_size", int)):
            if not isinstance(getattr(self, name), kind):
                raise TypeError(f"{name} should be of type {kind.__name__}, got: {type(getattr(self, name)).__name__}")
        for name in ("input_size", "hidden_size", "num_layers"):
            if getattr(self, name) <= 0:
                raise ValueError(f"{name} must be greater than zero")
        if self.proj_size and self.mode != "LSTM":
            raise ValueError("proj_size argument is only supported for LSTM, not RNN or GRU")
        if not 0 <= self.proj_size < self.hidden_size:
            raise ValueError("proj_size has to be smaller than hidden_size, and not negative")
        if self.dropout and self.num_layers == 1:
            warnings.warn("dropout acts between recurrent layers, so with num_layers=1 it does nothing", stacklevel=4)

    def reset_parameters(self) -> None:
        _reset_uniformly(self)

    def flatten_parameters(self) -> None:
        """Nothing to do: each weight is read where it lies, on every call."""

    _init_flat_weights = _update_flat_weights = flatten_parameters

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The parameters of each layer and direction."""
        return [[getattr(self, name) for name in names] for names in self._all_weights]

    @property
    def _flat_weights(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._flat_weights_names]

    @_flat_weights.setter
    def _flat_weights(self, weights: list[Tensor]) -> None:
        # Weight-dropping wrappers refresh this list after they replace a weight.
        for name, weight in zip(self._flat_weights_names, weights):
            if getattr(self, name, None) is not weight:
                setattr(self, name, weight)

    def check_input(self, input: Tensor, batch_sizes: Tensor | None) -> None:
        """Raise unless `input` has this layer's dtype and width, and the rank of padded or packed data."""
        dtype = getattr(self, self._flat_weights_names[0]).dtype
        if input.dtype != dtype and not flow.is_autocast_enabled(input.device.type):
            raise ValueError(f"RNN input dtype ({input.dtype}) does not match weight dtype ({dtype}).")
        rank = 3 if batch_sizes is None else 2
        if input.ndim != rank:
            raise RuntimeError(f"input must have {rank} dimensions, got {input.ndim}")
        if input.shape[-1] != self.input_size:
            raise RuntimeError(
                f"input.size(-1) must be equal to input_size. Expected {self.input_size}, got {input.shape[-1]}"
            )

    def _starting_state(self, hx: Any, rows: Tensor, batch: int, is_batched: bool) -> State:
        is_lstm = self.mode == "LSTM"
        widths = [self.proj_size or self.hidden_size, *[self.hidden_size] * is_lstm]
        shapes = [(len(self._all_weights), batch, width) for width in widths]
        if hx is None:
            return tuple(rows.new_zeros(shape) for shape in shapes)
        state = _as_state(hx, is_lstm)
        for index, (part, shape) in enumerate(zip(state, shapes)):
            expected = shape if is_batched else shape[::2]
            if part.shape != expected:
                label = f"hidden[{index}]" if is_lstm else "hidden"
                raise RuntimeError(f"Expected {label} size {expected}, got {list(part.shape)}")
        return state if is_batched else tuple(part.unsqueeze(1) for part in state)

    def _run_rows(self, rows: Tensor, batch_sizes: list[int], state: State) -> tuple[Tensor, State]:
        weights = [
            Weights(**{name.partition("_l")[0]: getattr(self, name) for name in names}) for names in self._all_weights
        ]
        dropout = self.dropout if self.training else 0.0
        return run_stack(CELLS[self.mode], rows, batch_sizes, state, weights, 2 if self.bidirectional else 1, dropout)

    def _run_packed(self, input: PackedSequence, hx: Any) -> tuple[PackedSequence, State]:
        self.check_input(input.data, input.batch_sizes)
        batch_sizes = input.batch_sizes.tolist()
        state = self._starting_state(hx, input.data, batch_sizes[0], is_batched=True)
        rows, state = self._run_rows(input.data, batch_sizes, _reorder(state, input.sorted_indices))
        return input._replace(data=rows), _reorder(state, input.unsorted_indices)

    def _run_padded(self, input: Tensor, hx: Any) -> tuple[Tensor, State]:
        if input.ndim not in (2, 3):
            raise ValueError(f"{self._get_name()}: Expected input to be 2D or 3D, got {input.ndim}D instead")
        is_batched = input.ndim == 3
        if not is_batched:
            input = input.unsqueeze(1)
        elif self.batch_first:
            input = input.transpose(0, 1)
        self.check_input(input, None)
        length, batch, _ = input.shape
        if length == 0:
            raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
        rows, state = self._run_rows(
            input.flatten(0, 1), [batch] * length, self._starting_state(hx, input, batch, is_batched)
        )
        if not is_batched:
            return rows, tuple(part.squeeze(1) for part in state)
        output = rows.unflatten(0, (length, batch))
        return output.transpose(0, 1) if self.batch_first else output, state

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        output, state = (
            self._run_packed(input, hx) if isinstance(input, PackedSequence) else self._run_padded(input, hx)
        )
        return output, state if self.mode == "LSTM" else state[0]

    extra_repr = describe(
        lead=["input_size", "hidden_size"],
        proj_size=0,
        num_layers=1,
        bias=True,
        batch_first=False,
        dropout=0,
        bidirectional=False,
    )


class RNN(RNNBase):
    """Elman layers, with tanh or ReLU."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        settings = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(_elman_mode(nonlinearity, ValueError), input_size, hidden_size, *settings, 0, device, dtype)
        self.nonlinearity = nonlinearity


class _GatedRNN(RNNBase):
    mode: str

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        settings = num_layers, bias, batch_first, dropout, bidirectional, proj_size
        super().__init__(self.mode, input_size, hidden_size, *settings, device, dtype)


class LSTM(_GatedRNN):
    """Long short-term memory layers. Their state is a pair: the hidden state and the cell state."""

    mode = "LSTM"


class GRU(_GatedRNN):
    """Layers of gated recurrent units."""

    mode = "GRU"


class RNNCellBase(Module):
    """The parameters of a cell with `num_chunks` gates."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool, num_chunks: int, device: Device = None, dtype: DType = None
    ) -> None:
        super().__init__()
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.bias = bias
        gate_rows = num_chunks * hidden_size
        add_parameter(self, "weight_ih", (gate_rows, input_size), device, dtype)
        add_parameter(self, "weight_hh", (gate_rows, hidden_size), device, dtype)
        add_parameter(self, "bias_ih", (gate_rows,), device, dtype, bias)
        add_parameter(self, "bias_hh", (gate_rows,), device, dtype, bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _reset_uniformly(self)

    extra_repr = describe(lead=["input_size", "hidden_size"], bias=True)


def _step(layer: RNNCellBase, mode: str, input: Tensor, hx: Any) -> State:
    is_lstm = mode == "LSTM"
    shape = (*input.shape[:-1], layer.hidden_size)
    state = (input.new_zeros(shape),) * (1 + is_lstm) if hx is None else _as_state(hx, is_lstm)
    for tensor in (input, *state):
        if tensor.ndim not in (1, 2):
            raise ValueError(
                f"{layer._get_name()}: Expected input and state to be 1D or 2D, got {tensor.ndim}D instead"
            )
    if input.shape[-1] != layer.input_size:
        raise RuntimeError(f"input has inconsistent input_size: got {input.shape[-1]} expected {layer.input_size}")
    for part in state:
        if part.shape != shape:
            raise RuntimeError(f"Expected hidden size {shape}, got {list(part.shape)}")
    weights = Weights(layer.weight_ih, layer.weight_hh, layer.bias_ih, layer.bias_hh)
    return CELLS[mode].advance(F.linear(input, weights.weight_ih, weights.bias_ih), state, weights)


class RNNCell(RNNCellBase):
    """One step of an Elman network."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, 1, device, dtype)
        self.nonlinearity = nonlinearity

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return _step(self, _elman_mode(self.nonlinearity, RuntimeError), input, hx)[0]

    extra_repr = describe(lead=["input_size", "hidden_size"], bias=True, nonlinearity="tanh")


class LSTMCell(RNNCellBase):
    """One step of an LSTM."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: Device = None, dtype: DType = None
    ) -> None:
        super().__init__(input_size, hidden_size, bias, CELLS["LSTM"].gates, device, dtype)

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> State:
        return _step(self, "LSTM", input, hx)


class GRUCell(RNNCellBase):
    """One step of a GRU."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: Device = None, dtype: DType = None
    ) -> None:
        super().__init__(input_size, hidden_size, bias, CELLS["GRU"].gates, device, dtype)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return _step(self, "GRU", input, hx)[0]
