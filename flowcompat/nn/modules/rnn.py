"""Recurrent layers, and cells that take one step at a time."""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Callable
from typing import Any

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.nn import init
from flowcompat.nn._recurrence import CELLS, State, as_state, from_state, run_packed, run_padded, step
from flowcompat.nn.common_types import Device, DType
from flowcompat.nn.modules._layer import add_parameter, describe
from flowcompat.nn.modules.module import Module
from flowcompat.nn.utils.rnn import PackedSequence

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNBase", "RNNCell", "RNNCellBase"]


def _reset_uniformly(layer: Module) -> None:
    bound = 1 / math.sqrt(layer.hidden_size) if layer.hidden_size else 0
    for parameter in layer.parameters():
        init.uniform_(parameter, -bound, bound)


def _map_state(hx: Any, change: Callable[[Tensor], Tensor]) -> Any:
    return change(hx) if isinstance(hx, Tensor) else tuple(map(change, hx))


def _state_shapes(layer: RNNBase, input: Tensor, batch_sizes: Tensor | None) -> list[tuple[int, int, int]]:
    hidden = layer.get_expected_hidden_size(input, batch_sizes)
    return [hidden, layer.get_expected_cell_size(input, batch_sizes)] if layer.mode == "LSTM" else [hidden]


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

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_flat_weights": self._flat_weights}  # torch needs it to load the module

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

    def get_expected_hidden_size(self, input: Tensor, batch_sizes: Tensor | None) -> tuple[int, int, int]:
        """The shape of the hidden state for this input."""
        batch = input.shape[0 if self.batch_first else 1] if batch_sizes is None else int(batch_sizes[0])
        return len(self._all_weights), batch, self.proj_size or self.hidden_size

    def get_expected_cell_size(self, input: Tensor, batch_sizes: Tensor | None) -> tuple[int, int, int]:
        """The shape of an LSTM's cell state for this input."""
        return *self.get_expected_hidden_size(input, batch_sizes)[:2], self.hidden_size

    def check_hidden_size(
        self, hx: Tensor, expected_hidden_size: tuple[int, int, int], msg: str = "Expected hidden size {}, got {}"
    ) -> None:
        """Raise unless `hx` has the expected shape."""
        if hx.shape != expected_hidden_size:
            raise RuntimeError(msg.format(expected_hidden_size, list(hx.shape)))

    def check_forward_args(self, input: Tensor, hidden: Any, batch_sizes: Tensor | None) -> None:
        """Raise unless a batched input and a state fit this layer and each other."""
        self.check_input(input, batch_sizes)
        state = as_state(hidden, self.mode)
        for index, (part, shape) in enumerate(zip(state, _state_shapes(self, input, batch_sizes))):
            label = f"hidden[{index}]" if len(state) > 1 else "hidden"
            self.check_hidden_size(part, shape, f"Expected {label} size {{}}, got {{}}")

    def permute_hidden(self, hx: Any, permutation: Tensor | None) -> Any:
        """The state with its batch reordered."""
        return hx if permutation is None else _map_state(hx, lambda part: part.index_select(1, permutation))

    def _run_batch(
        self, input: Tensor, batch_sizes: Tensor | None, hx: Any, order: Tensor | None
    ) -> tuple[Tensor, Any]:
        if hx is None:
            hx = from_state(tuple(map(input.new_zeros, _state_shapes(self, input, batch_sizes))))
        self.check_forward_args(input, hx, batch_sizes)
        settings = self.bias, self.num_layers, self.dropout, self.training, self.bidirectional
        arguments = self.permute_hidden(hx, order), self._flat_weights, *settings
        if batch_sizes is None:
            output, *state = run_padded(self.mode, input, *arguments, self.batch_first)
        else:
            output, *state = run_packed(self.mode, input, batch_sizes, *arguments)
        return output, from_state(tuple(state))

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        if isinstance(input, PackedSequence):
            rows, hx = self._run_batch(input.data, input.batch_sizes, hx, input.sorted_indices)
            return input._replace(data=rows), self.permute_hidden(hx, input.unsorted_indices)
        if input.ndim == 3:
            return self._run_batch(input, None, hx, None)
        if input.ndim != 2:
            raise ValueError(f"{self._get_name()}: Expected input to be 2D or 3D, got {input.ndim}D instead")
        batch_dim = 0 if self.batch_first else 1
        if hx is not None:
            hx = _map_state(hx, lambda part: part.unsqueeze(1))
        output, hx = self._run_batch(input.unsqueeze(batch_dim), None, hx, None)
        return output.squeeze(batch_dim), _map_state(hx, lambda part: part.squeeze(1))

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


def _step(layer: RNNCellBase, mode: str, input: Tensor, hx: Any) -> Any:
    if input.ndim not in (1, 2):
        raise ValueError(f"{layer._get_name()}: Expected input to be 1D or 2D, got {input.ndim}D instead")
    if hx is None:
        zeros = input.new_zeros((*input.shape[:-1], layer.hidden_size))
        hx = (zeros, zeros) if mode == "LSTM" else zeros
    return step(mode, input, hx, layer.weight_ih, layer.weight_hh, layer.bias_ih, layer.bias_hh)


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
        return _step(self, _elman_mode(self.nonlinearity, RuntimeError), input, hx)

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
        return _step(self, "GRU", input, hx)
