"""Connectionist temporal classification. Each step of time is one pass over all samples and all their states.

A sample's states are its labels with a blank before, between and after them.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from flowcompat._core import dtypes
from flowcompat._core.backend import Array, Shape
from flowcompat._core.dispatch import composite
from flowcompat._core.primitive import Spec, primitive
from flowcompat._core.tensor import Tensor
from flowcompat._operators.layer_arguments import require_floating
from flowcompat._operators.loss_reduction import chosen


def _states(xp: Any, targets: Array, lengths: Shape, blank: int, classes: int) -> Array:
    """The class of each state, from targets that are padded rows or are joined end to end."""
    counts = xp.asarray(np.array(lengths))
    used = xp.arange(max(lengths)) < counts[:, None]
    labels = targets[:, : max(lengths)][used] if targets.ndim == 2 else targets
    if ((labels < 0) | (labels >= classes)).any():
        raise RuntimeError(f"ctc_loss: targets must be in the label range, from 0 to {classes - 1}")
    states = xp.full((len(lengths), 2 * max(lengths) + 1), blank, "int64")
    states[:, 1::2][used] = labels
    return states


def _arrivals(xp: Any, emissions: Array, states: Array) -> Array:
    """The log-probability of entering each state at each time, and once more after the last."""
    barred = xp.where(states[:, 2:] == states[:, :-2], -math.inf, 0).astype(emissions.dtype)
    arrivals = xp.full((len(emissions) + 1, *states.shape), -math.inf, emissions.dtype)
    arrivals[0, :, :2] = 0
    for before, emitted, after in zip(arrivals, emissions, arrivals[1:]):
        present = before + emitted
        after[:, 0] = present[:, 0]
        xp.logaddexp(present[:, 1:], present[:, :-1], out=after[:, 1:])
        xp.logaddexp(after[:, 2:], present[:, :-2] + barred, out=after[:, 2:])  # past a blank, to another label
    return arrivals


class _Lattice:
    """All alignments of a batch, and the log-probability that each sample's add up to."""

    def __init__(self, xp: Any, log_probs: Array, targets: Array, steps: Shape, lengths: Shape, blank: int) -> None:
        self.states = _states(xp, targets, lengths, blank, log_probs.shape[2])
        self.steps, self.last = xp.asarray(np.array(steps)), 2 * xp.asarray(np.array(lengths))
        self.samples = xp.arange(len(steps))[:, None]
        self.emissions = log_probs[:, self.samples, self.states]
        self.arrivals = _arrivals(xp, self.emissions, self.states)
        # Entering the last blank after the end is the same as ending in it or in the last label.
        self.total = self.arrivals[self.steps, self.samples[:, 0], self.last]


def _no_second_order(grad: Tensor) -> NoReturn:
    raise NotImplementedError("the derivative for '_ctc_loss_backward' is not implemented")


@primitive(lambda log_probs, *rest: Spec(log_probs.shape, log_probs.dtype), "NotImplemented", _no_second_order)
def _ctc_slope(xp: Any, log_probs: Array, targets: Array, steps: Shape, lengths: Shape, blank: int) -> Array:
    """As in torch, the gradient for the logits under the log-softmax, which passes it on unchanged."""
    lattice = _Lattice(xp, log_probs, targets, steps, lengths, blank)
    times, places = xp.arange(len(log_probs))[:, None, None], xp.arange(lattice.states.shape[1])
    # The ways on from a state are the ways into it, once each sample's time and states are reversed.
    reverse_places = (lattice.last[:, None] - places) % len(places)
    reverse = ((lattice.steps[:, None] - 1 - times) % len(times), lattice.samples, reverse_places)
    departures = _arrivals(xp, lattice.emissions[reverse], lattice.states[lattice.samples, reverse_places])[reverse]
    occupancy = xp.exp(lattice.arrivals[:-1] + lattice.emissions + departures - lattice.total[:, None])
    slope = xp.exp(log_probs)
    xp.add.at(slope, (times, lattice.samples, lattice.states), xp.where(places > lattice.last[:, None], 0, -occupancy))
    return xp.where(times < lattice.steps[:, None], slope, 0)


def _ctc_gradient(grad: Tensor, log_probs: Tensor, targets: Tensor, steps: Shape, lengths: Shape, blank: int) -> Tensor:
    scale = grad.unsqueeze(1)
    # A sample that `zero_infinity` dropped gets no gradient, though its slope is NaN.
    return _ctc_slope(log_probs, targets, steps, lengths, blank).masked_fill(scale == 0, 0) * scale


def _ctc_rule(log_probs: Tensor, targets: Tensor, steps: Shape, lengths: Shape, blank: int) -> Spec:
    require_floating("ctc_loss", log_probs)
    if log_probs.ndim != 3 or not log_probs.numel():
        raise RuntimeError(f"log_probs must be a non-empty (time, batch, class) tensor, not {list(log_probs.shape)}")
    time, batch, classes = log_probs.shape
    if not 0 <= blank < classes:
        raise RuntimeError(f"blank must be in label range, but got {blank} for {classes} classes")
    if len(steps) != batch or len(lengths) != batch:
        raise RuntimeError(f"input_lengths and target_lengths must be of size batch_size, which is {batch}")
    if min(*steps, *lengths) < 0 or max(steps) > time:
        raise RuntimeError(f"Expected lengths of at least 0, and input_lengths to have value at most {time}")
    padded = targets.ndim == 2 and len(targets) == batch and targets.shape[1] >= max(lengths)
    if not padded and targets.shape != (sum(lengths),):
        raise RuntimeError(f"ctc_loss: targets of size {list(targets.shape)} do not have the lengths {list(lengths)}")
    return Spec((batch,), log_probs.dtype)


@primitive(_ctc_rule, "CtcLossBackward0", {"log_probs": _ctc_gradient})
def _ctc(xp: Any, log_probs: Array, targets: Array, steps: Shape, lengths: Shape, blank: int) -> Array:
    return -_Lattice(xp, log_probs, targets, steps, lengths, blank).total


def _integers(name: str, lengths: Tensor | Sequence[int]) -> Shape:
    if isinstance(lengths, Tensor):
        if lengths.dtype.category != dtypes.INTEGRAL:
            raise RuntimeError(f"{name} must be integral, but got {lengths.dtype}")
        lengths = lengths.reshape(-1).tolist()
    return tuple(map(operator.index, lengths))


@composite("nn.functional")
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """The negative log-likelihood of label sequences over all their alignments. A mean is per label."""
    reduction, lengths = chosen(reduction), _integers("target_lengths", target_lengths)
    batch = (log_probs.unsqueeze(1) if log_probs.ndim == 2 else log_probs).to(log_probs.dtype.opmath)
    targets = targets.to(log_probs.device, dtypes.int64)
    losses = _ctc(batch, targets, _integers("input_lengths", input_lengths), lengths, operator.index(blank))
    losses = (losses.masked_fill(losses == math.inf, 0) if zero_infinity else losses).to(log_probs.dtype)
    if reduction == "mean":
        return (losses / losses.new_tensor(lengths).clamp_min(1)).mean()
    return losses.sum() if reduction == "sum" else losses.view(log_probs.shape[1:-1])


@composite("torch", name="ctc_loss")
def _torch_ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: int = 0,
    zero_infinity: bool = False,
) -> Tensor:
    """The function in `nn.functional`, with a numbered reduction."""
    return ctc_loss(log_probs, targets, input_lengths, target_lengths, blank, reduction, zero_infinity)
