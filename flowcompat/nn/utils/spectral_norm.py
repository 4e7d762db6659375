"""Spectral normalisation by a hook, which stores `<name>_orig` and the singular vectors `<name>_u` and `<name>_v`."""

from __future__ import annotations

from typing import Any

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.nn import functional as F
from flowcompat.nn.modules.conv import _ConvTransposeNd
from flowcompat.nn.modules.module import Module
from flowcompat.nn.parameter import Parameter
from flowcompat.nn.utils._derived import remove_hook, weight_to_derive


def output_dim(module: Module, dim: int | None) -> int:
    """`dim`, or by default the dimension of the module's weight that counts its outputs."""
    if dim is not None:
        return dim
    return 1 if isinstance(module, _ConvTransposeNd) else 0


def check_iterations(count: int) -> int:
    """`count`, which must be positive."""
    if count <= 0:
        raise ValueError(f"Expected n_power_iterations to be positive, but got n_power_iterations={count}")
    return count


def as_matrix(weight: Tensor, dim: int) -> Tensor:
    """`weight` with one row for each index of `dim`."""
    return weight.movedim(dim, 0).reshape(weight.shape[dim], -1)


def random_singular_vectors(matrix: Tensor, eps: float) -> list[Tensor]:
    """A first guess at the left and the right singular vector."""
    return [F.normalize(matrix.new_empty(size).normal_(), dim=0, eps=eps) for size in matrix.shape]


def power_iterate(matrix: Tensor, first: Tensor, second: Tensor, count: int, eps: float) -> None:
    """Refine the leading singular vectors in place: `first` from `matrix @ second`, and then `second` from it."""
    with flow.no_grad():
        for _ in range(count):
            first.copy_(F.normalize(matrix @ second, dim=0, eps=eps))
            second.copy_(F.normalize(matrix.mH @ first, dim=0, eps=eps))


def singular_value(matrix: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """The estimate that `u` and `v` give. They are copied, as a second forward pass may update them before backward."""
    return flow.vdot(u.clone(), matrix @ v.clone())


class SpectralNorm:
    """The pre-hook that divides the weight `name` by its largest singular value."""

    _version = 1

    def __init__(self, name: str = "weight", n_power_iterations: int = 1, dim: int = 0, eps: float = 1e-12) -> None:
        self.name = name
        self.n_power_iterations = check_iterations(n_power_iterations)
        self.dim = dim
        self.eps = eps

    def compute_weight(self, module: Module, do_power_iteration: bool) -> Tensor:
        """The normalised weight, after improving the estimate if asked to."""
        weight, u, v = (getattr(module, f"{self.name}_{part}") for part in ("orig", "u", "v"))
        matrix = as_matrix(weight, self.dim)
        if do_power_iteration:
            power_iterate(matrix.mH, v, u, self.n_power_iterations, self.eps)
        return weight / singular_value(matrix, u, v)

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self.name, self.compute_weight(module, module.training))

    @staticmethod
    def apply(module: Module, name: str, n_power_iterations: int, dim: int, eps: float) -> SpectralNorm:
        """Rename the parameter, add the vectors and register the hook."""
        weight: Any = weight_to_derive(module, SpectralNorm, name, "spectral_norm")
        hook = SpectralNorm(name, n_power_iterations, dim, eps)
        u, v = random_singular_vectors(as_matrix(weight.detach(), dim), eps)
        delattr(module, name)
        module.register_parameter(f"{name}_orig", weight)
        module.register_buffer(f"{name}_u", u)
        module.register_buffer(f"{name}_v", v)
        setattr(module, name, weight.data)  # Initialisers that write to `module.weight` still reach the parameter.
        module.register_forward_pre_hook(hook)
        module._register_state_dict_hook(SpectralNormStateDictHook(hook))
        module._register_load_state_dict_pre_hook(SpectralNormLoadStateDictPreHook(hook))
        return hook

    def remove(self, module: Module) -> None:
        """Put the normalised weight back as an ordinary parameter."""
        setattr(module, self.name, Parameter(self.compute_weight(module, False).detach()))
        for part in ("orig", "u", "v"):
            delattr(module, f"{self.name}_{part}")
        for table in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
            for key, hook in list(table.items()):
                if getattr(getattr(hook, "hook", hook), "fn", None) is self:
                    del table[key]


class SpectralNormStateDictHook:
    """Notes in a state dict's metadata which layout of the vectors it holds, as torch expects on loading."""

    def __init__(self, fn: SpectralNorm) -> None:
        self.fn = fn

    def __call__(self, module: Module, state_dict: Any, prefix: str, local_metadata: dict[str, Any]) -> None:
        local_metadata.setdefault("spectral_norm", {})[f"{self.fn.name}.version"] = self.fn._version


class SpectralNormLoadStateDictPreHook:
    """Loads checkpoints that hold the normalised weight in place of `<name>_v`, by solving for that vector."""

    def __init__(self, fn: SpectralNorm) -> None:
        self.fn = fn

    def __call__(self, state_dict: dict[str, Any], prefix: str, *reports: Any) -> None:
        key = prefix + self.fn.name
        if f"{key}_v" in state_dict or not all(key + suffix in state_dict for suffix in ("", "_orig", "_u")):
            return
        original, u = state_dict[f"{key}_orig"], state_dict[f"{key}_u"]
        matrix = as_matrix(original, self.fn.dim)
        sigma = flow.linalg.vector_norm(original) / flow.linalg.vector_norm(state_dict.pop(key))
        direction = flow.linalg.pinv(matrix) @ u
        state_dict[f"{key}_v"] = direction * (sigma / singular_value(matrix, u, direction))


def spectral_norm(
    module: Module, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Any:
    """Keep the largest singular value of a weight at one."""
    SpectralNorm.apply(module, name, n_power_iterations, output_dim(module, dim), eps)
    return module


def remove_spectral_norm(module: Module, name: str = "weight") -> Any:
    """Undo `spectral_norm`, keeping the weight's present value."""
    remove_hook(module, SpectralNorm, name, "spectral_norm")
    return module
