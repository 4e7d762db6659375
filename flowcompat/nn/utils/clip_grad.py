"""Gradient clipping. `foreach` picks between equivalent kernels in torch, and so changes nothing here."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

import flowcompat as flow
from flowcompat._core.tensor import Tensor

Tensors = Tensor | Iterable[Tensor]


def _listed(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _gradients(parameters: Tensors) -> list[Tensor]:
    return [parameter.grad for parameter in _listed(parameters) if parameter.grad is not None]


def get_total_norm(
    tensors: Tensors, norm_type: float = 2.0, error_if_nonfinite: bool = False, foreach: bool | None = None
) -> Tensor:
    """The norm of all the tensors' elements, taken as one vector."""
    order = float(norm_type)
    with flow.no_grad():
        norms = [flow.linalg.vector_norm(tensor, order) for tensor in _listed(tensors)]
    if not norms:
        return flow.tensor(0.0)
    total = flow.linalg.vector_norm(flow.stack([norm.to(norms[0].device) for norm in norms]), order)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"The total norm of order {order} for gradients from `parameters` is non-finite, so it cannot be clipped."
        )
    return total


def clip_grads_with_norm_(
    parameters: Tensors, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """Scale the gradients, whose joint norm is `total_norm`, down to at most `max_norm`."""
    with flow.no_grad():
        scale = (float(max_norm) / (total_norm + 1e-6)).clamp(max=1.0)
        # Reading the scale would make a GPU wait; on the CPU it can save a pass over every gradient.
        if scale.is_cpu and scale == 1:
            return
        for grad in _gradients(parameters):
            grad.mul_(scale.to(grad.device))


def clip_grad_norm_(
    parameters: Tensors,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`, and return what it was."""
    listed = _listed(parameters)
    if not listed and iter(parameters) is parameters:
        warnings.warn("`parameters` is an empty generator, no gradient clipping will occur.", stacklevel=2)
    total = get_total_norm(_gradients(listed), norm_type, error_if_nonfinite)
    clip_grads_with_norm_(listed, max_norm, total)
    return total


def clip_grad_value_(parameters: Tensors, clip_value: float, foreach: bool | None = None) -> None:
    """Clamp every element of every gradient to within `clip_value` of zero."""
    with flow.no_grad():
        for grad in _gradients(parameters):
            grad.clamp_(-float(clip_value), float(clip_value))


clip_grad_norm = clip_grad_norm_
_get_total_norm = get_total_norm
_clip_grads_with_norm_ = clip_grads_with_norm_
