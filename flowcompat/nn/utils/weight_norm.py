"""Weight normalisation by a hook, which stores `<name>_g` and `<name>_v`."""

from __future__ import annotations

from typing import Any

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.nn.modules.module import Module
from flowcompat.nn.parameter import Parameter
from flowcompat.nn.utils._derived import remove_hook, weight_to_derive


def norm_except_dim(v: Tensor, pow: int = 2, dim: int = 0) -> Tensor:
    """The norm of each slice along `dim`, shaped to broadcast. -1 stands for one norm of the whole tensor."""
    if dim == -1:
        return flow.linalg.vector_norm(v, pow)
    others = list(range(v.ndim))
    del others[dim]
    return flow.linalg.vector_norm(v, pow, others, keepdim=True) if others else v.abs()


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """The direction `v`, with each slice along `dim` rescaled to its magnitude in `g`."""
    return v * (g / norm_except_dim(v, dim=dim))


class WeightNorm:
    """The pre-hook that rebuilds the weight `name` from its magnitude and direction."""

    def __init__(self, name: str, dim: int | None) -> None:
        self.name = name
        self.dim = -1 if dim is None else dim

    def compute_weight(self, module: Module) -> Tensor:
        """The weight that the two parameters stand for."""
        return _weight_norm(getattr(module, f"{self.name}_v"), getattr(module, f"{self.name}_g"), self.dim)

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self.name, self.compute_weight(module))

    @staticmethod
    def apply(module: Module, name: str, dim: int | None) -> WeightNorm:
        """Split the parameter and register the hook."""
        weight = weight_to_derive(module, WeightNorm, name, "weight_norm").detach()
        hook = WeightNorm(name, dim)
        magnitude = norm_except_dim(weight, dim=hook.dim)
        del module._parameters[name]
        module.register_parameter(f"{name}_g", Parameter(magnitude))
        module.register_parameter(f"{name}_v", Parameter(weight))
        hook(module, ())
        module.register_forward_pre_hook(hook)
        return hook

    def remove(self, module: Module) -> None:
        """Replace the two parameters by the weight that they stand for."""
        setattr(module, self.name, Parameter(self.compute_weight(module).detach()))
        for suffix in ("_g", "_v"):
            delattr(module, self.name + suffix)


def weight_norm(module: Module, name: str = "weight", dim: int | None = 0) -> Any:
    """Learn the magnitude and the direction of a weight separately."""
    WeightNorm.apply(module, name, dim)
    return module


def remove_weight_norm(module: Module, name: str = "weight") -> Any:
    """Undo `weight_norm`, keeping the weight's present value."""
    remove_hook(module, WeightNorm, name, "weight_norm")
    return module
