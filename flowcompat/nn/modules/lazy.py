"""Layers that learn their input size from the first batch, or from a state dict."""

from __future__ import annotations

from typing import Any

import flowcompat as flow
from flowcompat.nn.parameter import UninitializedBuffer, UninitializedParameter, is_lazy

__all__ = ["LazyModuleMixin"]


class LazyModuleMixin:
    """Calls `initialize_parameters` before the first forward pass, then turns the module into `cls_to_become`."""

    cls_to_become: type | None = None

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._load_hook = self._register_load_state_dict_pre_hook(self._lazy_load_hook)
        self._initialize_hook = self.register_forward_pre_hook(self._infer_parameters, with_kwargs=True)

    def initialize_parameters(self, *args: Any, **kwargs: Any) -> None:
        """Override this to materialise the parameters, given the arguments of the first call."""
        raise NotImplementedError(f"initialize_parameters is not implemented for {type(self).__name__}")

    def has_uninitialized_params(self: Any) -> bool:
        """Whether any of the module's own parameters or buffers still has no shape."""
        return any(map(is_lazy, [*self._parameters.values(), *self._buffers.values()]))

    def _defer(self: Any, *names: str) -> None:
        """Replace these tensors, where present, by shapeless ones of the same device and dtype."""
        for name in names:
            if (tensor := getattr(self, name)) is not None:
                kind = UninitializedParameter if name in self._parameters else UninitializedBuffer
                setattr(self, name, kind(device=tensor.device, dtype=tensor.dtype))

    def _materialize(self: Any, **shapes: tuple[int, ...]) -> None:
        """Give shapes to those of the named tensors that have none, and initialise the layer if there were any."""
        pending = [name for name in shapes if is_lazy(getattr(self, name))]
        with flow.no_grad():
            for name in pending:
                getattr(self, name).materialize(shapes[name])
            if pending:
                self.reset_parameters()

    def _lazy_load_hook(self: Any, state_dict: dict[str, Any], prefix: str, *reports: Any) -> None:
        for name, tensor in (self._parameters | self._buffers).items():
            given = state_dict.get(prefix + name)
            if is_lazy(tensor) and given is not None and not is_lazy(given):
                tensor.materialize(given.shape)

    def _infer_parameters(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> None:
        module.initialize_parameters(*args, **(kwargs or {}))
        if module.has_uninitialized_params():
            raise RuntimeError(f"module {module._get_name()} has not been fully initialized")
        for name in ("_initialize_hook", "_load_hook"):
            module.__dict__.pop(name).remove()
        module.__class__ = module.cls_to_become or type(module)
