"""What the built-in layers have in common: making parameters, checking ranks and showing settings."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.nn import init
from flowcompat.nn.common_types import Device, DType
from flowcompat.nn.modules.module import Module
from flowcompat.nn.parameter import Parameter


def add_parameter(
    layer: Module, name: str, shape: Sequence[int], device: Device, dtype: DType, wanted: bool = True
) -> None:
    """Give `layer` an uninitialised parameter, or None under that name if it is not wanted."""
    if wanted:
        setattr(layer, name, Parameter(flow.empty(tuple(shape), device=device, dtype=dtype)))
    else:
        layer.register_parameter(name, None)


def reset_by_fan_in(layer: Module) -> None:
    """Draw `weight` and `bias` uniformly from within `1 / sqrt(fan_in)` of zero."""
    init.kaiming_uniform_(layer.weight, a=math.sqrt(5))
    if layer.bias is not None:
        fan_in = math.prod(layer.weight.shape[1:])
        bound = 1 / math.sqrt(fan_in) if fan_in else 0
        init.uniform_(layer.bias, -bound, bound)


def reset_to_identity(layer: Module) -> None:
    """Set a normalisation layer's scale to one and its shift to zero, where it has them."""
    if layer.weight is not None:
        init.ones_(layer.weight)
    if getattr(layer, "bias", None) is not None:
        init.zeros_(layer.bias)


def check_rank(input: Tensor, *ranks: int) -> None:
    """Raise unless `input` has one of these numbers of dimensions."""
    if input.ndim not in ranks:
        expected = " or ".join(f"{rank}D" for rank in ranks)
        raise ValueError(f"expected {expected} input (got {input.ndim}D input)")


def describe(*shown: str, lead: Sequence[str] = (), **hidden_defaults: Any) -> Callable[[Any], str]:
    """An `extra_repr` method: the values of `lead`, then `name=value` for `shown` and for changed defaults."""

    def setting(layer: Module, name: str) -> Any:
        value = getattr(layer, name, None)
        return value is not None if name == "bias" and not isinstance(value, int) else value

    def extra_repr(self: Module) -> str:
        changed = [name for name, default in hidden_defaults.items() if setting(self, name) != default]
        parts = [str(setting(self, name)) for name in lead]
        parts += [f"{name}={setting(self, name)}" for name in (*shown, *changed)]
        return ", ".join(parts)

    return extra_repr


def is_inference(layer: Module, input: Tensor) -> bool:
    """Whether `layer` is in evaluation mode and autograd has nothing to record for it."""
    if layer.training:
        return False
    return not flow.is_grad_enabled() or not any(tensor.requires_grad for tensor in (input, *layer.parameters()))
