"""In-place initialisers for parameters. For a given seed they draw the same numbers as torch's."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import flowcompat as flow
from flowcompat._core.tensor import Tensor

_UNIT_GAIN = ["linear", "sigmoid", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))]
_GAINS = {**dict.fromkeys(_UNIT_GAIN, 1), "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}

# When less than this share of a normal distribution lies within the bounds, uniform proposals are rejected less often.
_LEAST_MASS_FOR_NORMAL_PROPOSALS = 0.3


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps variance level through `nonlinearity`; `param` is leaky_relu's slope."""
    if nonlinearity == "leaky_relu":
        slope = 0.01 if param is None else param
        if isinstance(slope, bool) or not isinstance(slope, int | float):
            raise ValueError(f"negative_slope {param} not a valid number")
        return math.sqrt(2 / (1 + slope**2))
    if nonlinearity not in _GAINS:
        raise ValueError(f"Unsupported nonlinearity {nonlinearity}")
    return _GAINS[nonlinearity]


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    if tensor.ndim < 2:
        raise ValueError("Fan in and fan out can not be computed for tensor with fewer than 2 dimensions")
    outputs, inputs, *window = tensor.shape
    return inputs * math.prod(window), outputs * math.prod(window)


def _calculate_correct_fan(tensor: Tensor, mode: str) -> int:
    modes = ["fan_in", "fan_out"]
    if mode.lower() not in modes:
        raise ValueError(f"Mode {mode} not supported, please use one of {modes}")
    return _calculate_fan_in_and_fan_out(tensor)[modes.index(mode.lower())]


# Libraries replace the public functions to skip initialisation, so those never call each other; they share these.
def _no_grad_uniform_(tensor: Tensor, a: float, b: float, generator: flow.Generator | None = None) -> Tensor:
    with flow.no_grad():
        return tensor.uniform_(a, b, generator=generator)


def _no_grad_normal_(tensor: Tensor, mean: float, std: float, generator: flow.Generator | None = None) -> Tensor:
    with flow.no_grad():
        return tensor.normal_(mean, std, generator=generator)


def _no_grad_fill_(tensor: Tensor, val: float) -> Tensor:
    with flow.no_grad():
        return tensor.fill_(val)


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: flow.Generator | None = None) -> Tensor:
    """Fill with draws from the uniform distribution on [a, b)."""
    return _no_grad_uniform_(tensor, a, b, generator)


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: flow.Generator | None = None) -> Tensor:
    """Fill with draws from a normal distribution."""
    return _no_grad_normal_(tensor, mean, std, generator)


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: flow.Generator | None = None,
) -> Tensor:
    """Fill with draws from a normal distribution restricted to [a, b], by rejection sampling."""
    if tensor.is_meta:
        return tensor
    if not a - 2 * std <= mean <= b + 2 * std:
        warnings.warn("mean is more than 2 std from [a, b] in nn.init.trunc_normal_.", stacklevel=2)
    mass = (math.erf((b - mean) / std / math.sqrt(2)) - math.erf((a - mean) / std / math.sqrt(2))) / 2
    low, high = flow.tensor([a, b], dtype=tensor.dtype, device="cpu").tolist()
    peak = (min(max(mean, a), b) - mean) / std

    def propose_normal(values: Tensor) -> Tensor:
        values.normal_(mean, std, generator=generator)
        return (values < low) | (values > high)

    def propose_uniform(values: Tensor) -> Tensor:
        values.uniform_(a, b, generator=generator)
        log_acceptance = ((values - mean) / std) ** 2 * -0.5 + 0.5 * peak**2
        return flow.empty_like(values).uniform_(generator=generator).log() > log_acceptance

    propose = propose_normal if mass > _LEAST_MASS_FOR_NORMAL_PROPOSALS else propose_uniform
    with flow.no_grad():
        rejected = propose(tensor)
        while rejected.any():
            fresh = flow.empty_like(tensor)
            rejected_again = propose(fresh)
            tensor.copy_(flow.where(rejected, fresh, tensor))
            rejected &= rejected_again
    return tensor


_no_grad_trunc_normal_ = trunc_normal_


def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fill with `val`."""
    return _no_grad_fill_(tensor, val)


def ones_(tensor: Tensor) -> Tensor:
    """Fill with ones."""
    return _no_grad_fill_(tensor, 1)


def zeros_(tensor: Tensor) -> Tensor:
    """Fill with zeros."""
    return _no_grad_fill_(tensor, 0)


def eye_(tensor: Tensor) -> Tensor:
    """Make a matrix the identity, as far as its shape allows."""
    if tensor.ndim != 2:
        raise ValueError("Only tensors with 2 dimensions are supported")
    with flow.no_grad():
        tensor.zero_().diagonal().fill_(1)
    return tensor


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """Make a convolution weight pass each group's input channels through unchanged."""
    if tensor.ndim not in (3, 4, 5):
        raise ValueError("Only tensors with 3, 4, or 5 dimensions are supported")
    if tensor.shape[0] % groups:
        raise ValueError("dim 0 must be divisible by groups")
    centre = [size // 2 for size in tensor.shape[2:]]
    with flow.no_grad():
        taps = tensor.zero_()[(..., *centre)]
        taps.unflatten(0, (groups, tensor.shape[0] // groups)).diagonal(0, 1, 2).fill_(1)
    return tensor


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_calculate_fan_in_and_fan_out(tensor)))


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: flow.Generator | None = None) -> Tensor:
    """Fill uniformly, with variance `2 * gain**2 / (fan_in + fan_out)`."""
    bound = math.sqrt(3) * _xavier_std(tensor, gain)
    return _no_grad_uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: flow.Generator | None = None) -> Tensor:
    """Fill normally, with variance `2 * gain**2 / (fan_in + fan_out)`."""
    return _no_grad_normal_(tensor, 0.0, _xavier_std(tensor, gain), generator)


def _kaiming_std(tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    if tensor.numel() == 0:
        warnings.warn("Initializing zero-element tensors is a no-op", stacklevel=3)
        return 1.0
    return calculate_gain(nonlinearity, slope) / math.sqrt(_calculate_correct_fan(tensor, mode))


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: flow.Generator | None = None,
) -> Tensor:
    """Fill uniformly, with variance `gain**2 / fan`."""
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return _no_grad_uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: flow.Generator | None = None,
) -> Tensor:
    """Fill normally, with variance `gain**2 / fan`."""
    return _no_grad_normal_(tensor, 0.0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


def _orthonormal_columns(matrix: Tensor) -> Tensor:
    """The Q of the one QR factorisation whose R has a positive diagonal."""
    q, r = flow.linalg.qr(matrix)
    return q * r.diagonal(0, -2, -1).sgn().unsqueeze(-2)


def orthogonal_(tensor: Tensor, gain: float = 1, generator: flow.Generator | None = None) -> Tensor:
    """Fill with a random orthogonal matrix; dimensions after the first count as its columns."""
    if tensor.ndim < 2:
        raise ValueError("Only tensors with 2 or more dimensions are supported")
    if tensor.numel() == 0 or tensor.is_meta:
        return tensor
    noise = tensor.new_empty(tensor.shape).flatten(1).normal_(generator=generator)
    is_wide = noise.shape[0] < noise.shape[1]
    matrix = _orthonormal_columns(noise.T).T if is_wide else _orthonormal_columns(noise)
    with flow.no_grad():
        return tensor.copy_(matrix.reshape(tensor.shape) * gain)


def sparse_(tensor: Tensor, sparsity: float, std: float = 0.01, generator: flow.Generator | None = None) -> Tensor:
    """Fill a matrix normally, then zero the share `sparsity` of each column."""
    if tensor.ndim != 2:
        raise ValueError("Only tensors with 2 dimensions are supported")
    rows, columns = tensor.shape
    _no_grad_normal_(tensor, 0.0, std, generator)
    with flow.no_grad():
        for column in range(columns):
            tensor[flow.randperm(rows)[: math.ceil(sparsity * rows)], column] = 0
    return tensor


def _old_name(initialiser: Callable[..., Tensor]) -> Callable[..., Tensor]:
    name = initialiser.__name__.removesuffix("_")

    @functools.wraps(initialiser)
    def alias(*args: Any, **kwargs: Any) -> Tensor:
        warnings.warn(f"`nn.init.{name}` is now deprecated in favor of `nn.init.{name}_`.", FutureWarning, stacklevel=2)
        return initialiser(*args, **kwargs)

    alias.__name__ = alias.__qualname__ = name
    return alias


uniform = _old_name(uniform_)
normal = _old_name(normal_)
constant = _old_name(constant_)
eye = _old_name(eye_)
dirac = _old_name(dirac_)
xavier_uniform = _old_name(xavier_uniform_)
xavier_normal = _old_name(xavier_normal_)
kaiming_uniform = _old_name(kaiming_uniform_)
kaiming_normal = _old_name(kaiming_normal_)
orthogonal = _old_name(orthogonal_)
sparse = _old_name(sparse_)
