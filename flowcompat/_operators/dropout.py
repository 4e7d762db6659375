"""Zeroing elements or whole channels at random."""

from __future__ import annotations

from flowcompat._core.backend import Shape
from flowcompat._core.dispatch import composite
from flowcompat._core.tensor import Tensor
from flowcompat._operators.creation import empty_like

_SELU_LIMIT = 1.7580993408473766  # how far below zero SELU saturates


def _check_probability(p: float, error: type[Exception] = ValueError) -> None:
    if not 0 <= p <= 1:
        raise error(f"dropout probability has to be between 0 and 1, but got {p}")


def _dropped(input: Tensor, p: float, train: bool, inplace: bool, shape: Shape | None, alpha: bool = False) -> Tensor:
    """`shape` is that of the mask, if it is not the input's. With `alpha`, mean and variance stay as SELU left them."""
    _check_probability(p, RuntimeError)
    if not (p and train and input._array.size):
        return input
    multiply = input.mul_ if inplace else input.mul
    if p == 1:
        return multiply(input.new_zeros(()))
    kept = (empty_like(input) if shape is None else input.new_empty(shape)).bernoulli_(1 - p)
    if not alpha:
        return multiply(kept.div_(1 - p))
    scale = ((_SELU_LIMIT**2 * p + 1) * (1 - p)) ** -0.5
    return multiply(kept * scale).add_((kept + (p - 1)) * (_SELU_LIMIT * scale))


def _per_channel(input: Tensor, leading: int = 2) -> Shape:
    return (*input.shape[:leading], *[1] * (input.ndim - leading))


def _features(input: Tensor, p: float, train: bool, inplace: bool, alpha: bool = False) -> Tensor:
    if input.ndim < 2 and train and 0 < p < 1:
        raise RuntimeError("Feature dropout requires at least 2 dimensions in the input")
    return _dropped(input, p, train, inplace, _per_channel(input), alpha)


def _export_top_level(name: str, by_channel: bool, alpha: bool, inplace: bool) -> None:
    def op(input: Tensor, p: float, train: bool) -> Tensor:
        if by_channel:
            return _features(input, p, train, inplace, alpha)
        return _dropped(input, p, train, inplace, None, alpha)

    op.__doc__ = "The function of `nn.functional` with no default arguments."
    composite("torch", name=name + "_" * inplace)(op)


for _name in ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"):
    for _inplace in (False, True):
        _export_top_level(_name, "feature" in _name, "alpha" in _name, _inplace)


@composite("torch")
def native_dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """`dropout`, and the mask of the elements that were kept."""
    kept = empty_like(input, dtype=bool)
    if train is False:
        return input.clone(), kept.fill_(True)
    return input * kept.bernoulli_(1 - p) * (0.0 if p == 1 else 1 / (1 - p)), kept


@composite("nn.functional")
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`, and scale up the others to keep the mean."""
    _check_probability(p)
    return _dropped(input, p, training, inplace, None) if training else input


@composite("nn.functional")
def dropout1d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of (C, L) or (N, C, L)."""
    _check_probability(p)
    if input.ndim not in (2, 3):
        raise RuntimeError(f"dropout1d: Expected 2D or 3D input, but received a {input.ndim}D input.")
    return _dropped(input, p, training, inplace, _per_channel(input, input.ndim - 1))


@composite("nn.functional")
def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of (N, C, H, W)."""
    _check_probability(p)
    return _features(input, p, training, inplace)


@composite("nn.functional")
def dropout3d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of (C, D, H, W) or (N, C, D, H, W)."""
    _check_probability(p)
    return _dropped(input, p, training, inplace, _per_channel(input, 2 if input.ndim == 5 else 1))


@composite("nn.functional")
def alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    """`dropout` for SELU networks, which keeps both mean and variance."""
    _check_probability(p)
    return _dropped(input, p, training, inplace, None, alpha=True)


@composite("nn.functional")
def feature_alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    """`alpha_dropout` of whole channels."""
    _check_probability(p)
    return _features(input, p, training, inplace, alpha=True)
