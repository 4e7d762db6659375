"""Ready-made parametrizations: weight norm, spectral norm and orthogonality."""

from __future__ import annotations

import functools
from typing import Any

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.nn import functional as F
from flowcompat.nn.init import _orthonormal_columns
from flowcompat.nn.modules.module import Module
from flowcompat.nn.utils.parametrize import register_parametrization
from flowcompat.nn.utils.spectral_norm import (
    as_matrix,
    check_iterations,
    output_dim,
    power_iterate,
    random_singular_vectors,
    singular_value,
)
from flowcompat.nn.utils.weight_norm import _weight_norm, norm_except_dim

__all__ = ["orthogonal", "spectral_norm", "weight_norm"]

_WARM_UP_ITERATIONS = 15


def _tensor_named(module: Module, name: str) -> Tensor:
    tensor = getattr(module, name, None)
    if not isinstance(tensor, Tensor):
        raise ValueError(f"Module '{module}' has no parameter or buffer with name '{name}'")
    return tensor


class _WeightNorm(Module):
    def __init__(self, dim: int | None = 0) -> None:
        super().__init__()
        self.dim = -1 if dim is None else dim

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return _weight_norm(weight_v, weight_g, self.dim)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return norm_except_dim(weight, dim=self.dim), weight


def _accept_hook_style_keys(name: str, state_dict: dict[str, Any], prefix: str, *reports: Any) -> None:
    keys = [f"{prefix}{name}_g", f"{prefix}{name}_v"]
    if all(key in state_dict for key in keys):
        for index, key in enumerate(keys):
            state_dict[f"{prefix}parametrizations.{name}.original{index}"] = state_dict.pop(key)


def weight_norm(module: Module, name: str = "weight", dim: int | None = 0) -> Any:
    """Learn a weight's magnitude and direction separately. Checkpoints with `<name>_g` and `<name>_v` load too."""
    register_parametrization(module, name, _WeightNorm(dim), unsafe=True)
    module._register_load_state_dict_pre_hook(functools.partial(_accept_hook_style_keys, name))
    return module


class _SpectralNorm(Module):
    def __init__(self, weight: Tensor, n_power_iterations: int = 1, dim: int = 0, eps: float = 1e-12) -> None:
        super().__init__()
        matrix = as_matrix(weight.detach(), dim)
        self.n_power_iterations = check_iterations(n_power_iterations)
        self.dim = dim % weight.ndim
        self.eps = eps
        if weight.ndim > 1:
            for name, vector in zip(("_u", "_v"), random_singular_vectors(matrix, eps)):
                self.register_buffer(name, vector)
            power_iterate(matrix, self._u, self._v, _WARM_UP_ITERATIONS, eps)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return F.normalize(weight, dim=0, eps=self.eps)
        matrix = as_matrix(weight, self.dim)
        if self.training:
            power_iterate(matrix, self._u, self._v, self.n_power_iterations, self.eps)
        return weight / singular_value(matrix, self._u, self._v)

    def right_inverse(self, value: Tensor) -> Tensor:
        return value


def spectral_norm(
    module: Module, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Any:
    """Keep the largest singular value of a weight at one."""
    step = _SpectralNorm(_tensor_named(module, name), n_power_iterations, output_dim(module, dim), eps)
    return register_parametrization(module, name, step)


def _identity_like(matrix: Tensor) -> Tensor:
    return flow.eye(*matrix.shape[-2:], dtype=matrix.dtype, device=matrix.device)


def _skew_square(tall: Tensor) -> Tensor:
    lower = F.pad(tall.tril(), (0, tall.shape[-2] - tall.shape[-1]))
    return lower - lower.mH


def _by_exponential(tall: Tensor) -> Tensor:
    return flow.matrix_exp(_skew_square(tall))[..., : tall.shape[-1]]


def _by_cayley(tall: Tensor) -> Tensor:
    half = _skew_square(tall) / 2
    identity = _identity_like(half)
    return flow.linalg.solve(identity - half, identity + half)[..., : tall.shape[-1]]


def _by_reflections(tall: Tensor) -> Tensor:
    """Below the diagonal lie Householder vectors; on it, each column's sign, which is not learned."""
    vectors = tall.tril(-1)
    signs = tall.diagonal(0, -2, -1).int().unsqueeze(-2)
    return flow.linalg.householder_product(vectors, 2 / (1 + vectors.square().sum(-2))) * signs


_ORTHOGONAL_MAPS = {"matrix_exp": _by_exponential, "cayley": _by_cayley, "householder": _by_reflections}


def _completed_basis(tall: Tensor) -> Tensor:
    """A square orthogonal matrix whose leading columns are those of `tall`, made orthonormal."""
    *batch, rows, columns = tall.shape
    if rows > columns:
        filler = flow.randn((*batch, rows, rows - columns), dtype=tall.dtype, device=tall.device)
        return _orthonormal_columns(flow.cat([tall, filler], -1))
    tolerance = 10 * rows * flow.finfo(tall.dtype).eps
    if flow.allclose(tall.mH @ tall, _identity_like(tall), atol=tolerance):
        return tall.clone()
    return _orthonormal_columns(tall)


class _Orthogonal(Module):
    """Maps any matrix to an orthogonal one. With trivialization, that is then rotated by the buffer `base`."""

    def __init__(self, weight: Tensor, orthogonal_map: str, *, use_trivialization: bool = True) -> None:
        super().__init__()
        if orthogonal_map == "householder" and weight.is_complex():
            raise ValueError("The householder parametrization does not support complex tensors.")
        self.shape = weight.shape
        self.orthogonal_map = orthogonal_map
        if use_trivialization:
            self.register_buffer("base", None)

    def _turn_if_wide(self, matrix: Tensor) -> Tensor:
        return matrix.mT if self.shape[-2] < self.shape[-1] else matrix

    def forward(self, X: Tensor) -> Tensor:
        tall = _ORTHOGONAL_MAPS[self.orthogonal_map](self._turn_if_wide(X))
        return self._turn_if_wide(self.base @ tall if "base" in self._buffers else tall)

    def right_inverse(self, Q: Tensor) -> Tensor:
        if Q.shape != self.shape:
            raise ValueError(f"Expected a matrix or batch of matrices of shape {self.shape}. Got {Q.shape}.")
        tall = self._turn_if_wide(Q)
        if "base" in self._buffers:
            self.base = _completed_basis(tall)
            return flow.zeros_like(Q) - _identity_like(Q)  # Every map sends this to the identity.
        if self.orthogonal_map != "householder":
            raise NotImplementedError(f"The {self.orthogonal_map} map can be assigned to only with use_trivialization.")
        packed, scales = flow.geqrf(tall)
        diagonal = packed.diagonal(0, -2, -1)
        # QR skips a reflection where the scale is zero, but `_by_reflections` never does, so those signs flip.
        diagonal.copy_(flow.where(scales == 0, -diagonal, diagonal).sign())
        return self._turn_if_wide(packed)


def orthogonal(
    module: Module, name: str = "weight", orthogonal_map: str | None = None, *, use_trivialization: bool = True
) -> Any:
    """Keep a matrix, or a batch of them, orthogonal, through the map "matrix_exp", "cayley" or "householder"."""
    weight = _tensor_named(module, name)
    if weight.ndim < 2:
        raise ValueError(f"Expected a matrix or batch of matrices. Got a tensor of {weight.ndim} dimensions.")
    if orthogonal_map is None:
        is_square = weight.shape[-2] == weight.shape[-1]
        orthogonal_map = "matrix_exp" if is_square or weight.is_complex() else "householder"
    if orthogonal_map not in _ORTHOGONAL_MAPS:
        raise ValueError(f"orthogonal_map has to be one of {list(_ORTHOGONAL_MAPS)}. Got: {orthogonal_map}")
    step = _Orthogonal(weight, orthogonal_map, use_trivialization=use_trivialization)
    return register_parametrization(module, name, step, unsafe=True)
