"""`DataParallel`, which here runs the whole batch on the first of its devices."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.nn.common_types import Device
from flowcompat.nn.modules.module import Module


def _gpu_indices(device_ids: Sequence[Device] | None) -> list[int]:
    if not flow.cuda.is_available():
        return []
    indices = [flow.device(device).index or 0 for device in device_ids or range(flow.cuda.device_count())]
    if len(indices) > 1:
        warnings.warn(f"flowcompat's DataParallel runs the whole batch on cuda:{indices[0]}", stacklevel=3)
    return indices[:1]


def _call_on(
    gpus: list[int], module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], output_device: Device
) -> Any:
    if not gpus:
        return module(*args, **kwargs)

    def move(tree: Any, device: Device) -> Any:
        return flow.utils._pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device), tree)

    output = module(*move(args, gpus[0]), **move(kwargs, gpus[0]))
    return output if output_device is None else move(output, output_device)


class DataParallel(Module):
    """Holds a model as `module` and calls it, first moving the inputs to the GPU if there is one."""

    def __init__(
        self, module: Module, device_ids: Sequence[Device] | None = None, output_device: Device = None, dim: int = 0
    ) -> None:
        super().__init__()
        self.device_ids = _gpu_indices(device_ids)
        self.output_device = output_device
        self.dim = dim
        self.module = module.to(self.device_ids[0]) if self.device_ids else module

    def __class_getitem__(cls, model_type: type) -> type:
        return cls

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        # One that torch pickled on a machine without a GPU has no `output_device`.
        return _call_on(self.device_ids, self.module, inputs, kwargs, getattr(self, "output_device", None))


def data_parallel(
    module: Module,
    inputs: Any,
    device_ids: Sequence[Device] | None = None,
    output_device: Device = None,
    dim: int = 0,
    module_kwargs: dict[str, Any] | None = None,
) -> Any:
    """One call of `module`, as `DataParallel` would make it."""
    if not isinstance(inputs, tuple):
        inputs = () if inputs is None else (inputs,)
    return _call_on(_gpu_indices(device_ids), module, inputs, module_kwargs or {}, output_device)
