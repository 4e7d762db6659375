"""The part of `Module` that moves its tensors to another device, dtype or memory format."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self, TypeVar

import flowcompat as flow
from flowcompat import __future__ as switches
from flowcompat._core.tensor import Tensor
from flowcompat.nn.common_types import Device, DType
from flowcompat.nn.modules._tree import Tree
from flowcompat.nn.parameter import Parameter

Conversion = Callable[[Tensor], Tensor]
ModuleT = TypeVar("ModuleT", bound="Convertible")


def _convert_parameter(parameter: Parameter, convert: Conversion) -> Parameter:
    """`parameter` and its gradient converted, in the same object wherever optimizers and tied layers expect that."""
    grad = parameter.grad
    with flow.no_grad():
        value = convert(parameter)
        grad_value = None if grad is None else convert(grad)

    if switches.get_swap_module_params_on_conversion():
        parameter.grad = None
        flow.utils.swap_tensors(parameter, Parameter(value, parameter.requires_grad))
    elif switches.get_overwrite_module_params_on_conversion() or value.is_meta != parameter.is_meta:
        parameter = Parameter(value, parameter.requires_grad)
    else:
        if value is not parameter:
            parameter.data = value
        if grad is not None and grad_value is not grad:
            grad.data = grad_value
        return parameter

    if grad is not None and grad_value is not None:
        parameter.grad = grad_value.requires_grad_(grad.requires_grad)
    return parameter


def _parse_destination(
    device: Device = None, dtype: DType = None, non_blocking: bool = False, *, memory_format: Any = None
) -> tuple[Device, DType, bool, Any]:
    if dtype is not None and not (isinstance(dtype, flow.dtype) and (dtype.is_floating_point or dtype.is_complex)):
        raise TypeError(f"nn.Module.to only accepts floating point or complex dtypes, but got desired dtype={dtype}")
    return None if device is None else flow.device(device), dtype, non_blocking, memory_format


def _cast_floats(module: ModuleT, dtype: DType) -> ModuleT:
    return module._apply(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)


class Convertible(Tree):
    """`to` and its shorthands. They all change the module in place, through `_apply`."""

    def _apply(self, fn: Conversion, recurse: bool = True) -> Self:
        for child in self.children() if recurse else ():
            child._apply(fn)
        for name, parameter in self._parameters.items():
            if parameter is not None:
                self._parameters[name] = _convert_parameter(parameter, fn)
        for name, buffer in self._buffers.items():
            if buffer is not None:
                self._buffers[name] = fn(buffer)
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move and cast, with the arguments of `Tensor.to`. Integer and boolean tensors keep their dtype."""
        if "tensor" in kwargs:
            args = (kwargs.pop("tensor"), *args)
        if args and isinstance(args[0], Tensor):
            args = (args[0].device, args[0].dtype, *args[1:])
        elif args and isinstance(args[0], flow.dtype):
            args = (None, *args)
        device, dtype, non_blocking, memory_format = _parse_destination(*args, **kwargs)

        def convert(tensor: Tensor) -> Tensor:
            if tensor.is_meta and device is not None and flow.device(device).type != "meta":
                raise NotImplementedError(
                    "Cannot copy out of meta tensor; no data! Please use torch.nn.Module.to_empty() "
                    "instead of torch.nn.Module.to() when moving module from meta to a different device."
                )
            takes_dtype = tensor.is_floating_point() or tensor.is_complex()
            layout = {"memory_format": memory_format} if memory_format is not None and tensor.ndim in (4, 5) else {}
            return tensor.to(device=device, dtype=dtype if takes_dtype else None, non_blocking=non_blocking, **layout)

        return self._apply(convert)

    def to_empty(self, *, device: Device, recurse: bool = True) -> Self:
        """Give every tensor uninitialised memory on `device`, copying nothing."""
        return self._apply(lambda tensor: flow.empty_like(tensor, device=device), recurse=recurse)

    def cpu(self) -> Self:
        """Move to the CPU."""
        return self._apply(lambda tensor: tensor.cpu())

    def cuda(self, device: Device = None) -> Self:
        """Move to a GPU."""
        return self._apply(lambda tensor: tensor.cuda(device))

    def share_memory(self) -> Self:
        """Move every tensor to memory that other processes can map."""
        return self._apply(lambda tensor: tensor.share_memory_())

    def type(self, dst_type: Any) -> Self:
        """Cast every tensor, integer ones included."""
        return self._apply(lambda tensor: tensor.type(dst_type))

    def float(self) -> Self:
        """Cast floating-point tensors to float32."""
        return _cast_floats(self, flow.float32)

    def double(self) -> Self:
        """Cast floating-point tensors to float64."""
        return _cast_floats(self, flow.float64)

    def half(self) -> Self:
        """Cast floating-point tensors to float16."""
        return _cast_floats(self, flow.float16)

    def bfloat16(self) -> Self:
        """Cast floating-point tensors to bfloat16."""
        return _cast_floats(self, flow.bfloat16)
