"""Conversion between a model's parameters and one flat vector."""

from __future__ import annotations

from collections.abc import Iterable

import flowcompat as flow
from flowcompat._core.tensor import Tensor


def _on_one_device(parameters: Iterable[Tensor]) -> list[Tensor]:
    parameters = list(parameters)
    if len({parameter.device for parameter in parameters}) > 1:
        raise TypeError("Found two parameters on different devices, this is currently not supported.")
    return parameters


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """All the parameters, flattened and joined."""
    return flow.cat([parameter.reshape(-1) for parameter in _on_one_device(parameters)])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Make the parameters views of successive stretches of `vec`."""
    if not isinstance(vec, Tensor):
        raise TypeError(f"expected torch.Tensor, but got: {type(vec).__name__}")
    parameters = _on_one_device(parameters)
    sizes = [parameter.numel() for parameter in parameters]
    for parameter, stretch in zip(parameters, vec.detach()[: sum(sizes)].split(sizes)):
        parameter.data = stretch.view(parameter.shape)
