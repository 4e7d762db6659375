"""Optimizers that treat a parameter as a matrix, and not element by element."""

from __future__ import annotations

import math

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.optim._stepping import Options, ParameterwiseOptimizer, State
from flowcompat.optim.optimizer import ParamsT, _parameters_of


def _refuse_complex(name: str, param: Tensor) -> None:
    if param.is_complex():
        raise RuntimeError(f"{name} does not support complex parameters")


def _root_mean_square(tensor: Tensor) -> float:
    return tensor.norm().item() / math.sqrt(tensor.numel())


class Adafactor(ParameterwiseOptimizer):
    """Keeps a matrix's second moment as one row and one column, and steps in proportion to the parameter's size."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
    ) -> None:
        if not beta2_decay <= 0:
            raise ValueError(f"beta2_decay should be <= 0 but is: {beta2_decay}")
        if not d >= 1:
            raise ValueError(f"Clipping threshold d should be >= 1 but is: {d}")
        super().__init__(
            params, lr=lr, beta2_decay=beta2_decay, eps=eps, d=d, weight_decay=weight_decay, foreach=foreach,
            maximize=maximize,
        )  # fmt: skip

    def _initial_state(self, param: Tensor, options: Options) -> State:
        _refuse_complex("Adafactor", param)
        if param.ndim < 2:
            return {"variance": flow.zeros_like(param)}
        *batch, rows, columns = param.shape
        return {"row_var": param.new_zeros((*batch, rows, 1)), "col_var": param.new_zeros((*batch, 1, columns))}

    def _update(self, param: Tensor, grad: Tensor, state: State, step: float, options: Options) -> None:
        floor = flow.finfo(param.dtype).eps if options.eps[0] is None else options.eps[0]
        gain, square = step**options.beta2_decay, grad * grad
        if param.ndim < 2:
            variance = state["variance"].lerp_(square, gain)
        else:
            rows = state["row_var"].lerp_(square.mean(-1, keepdim=True), gain)
            columns = state["col_var"].lerp_(square.mean(-2, keepdim=True), gain)
            variance = rows * columns / rows.mean(-2, keepdim=True).clamp(min=floor)
        move = grad * variance.clamp(min=floor * floor).rsqrt()
        stride = max(options.eps[1], _root_mean_square(param)) * min(options.lr, step**-0.5)
        stride /= max(1.0, _root_mean_square(move) / options.d)
        param.mul_(1 - options.lr * options.weight_decay).add_(move, alpha=stride if options.maximize else -stride)


_RATE_FOR_SHAPE = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}


def _orthogonalized(matrix: Tensor, options: Options) -> Tensor:
    """Push all singular values towards one with a quintic Newton-Schulz iteration, in bfloat16 by definition."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalized(matrix.T, options).T
    linear, cubic, quintic = options.ns_coefficients
    matrix = matrix.bfloat16()
    matrix = matrix / matrix.norm().clamp(min=options.eps)
    for _ in range(options.ns_steps):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix


class Muon(ParameterwiseOptimizer):
    """Momentum whose steps are made nearly orthogonal; for 2-d parameters only."""

    _counts_steps = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        if adjust_lr_fn is not None and adjust_lr_fn not in _RATE_FOR_SHAPE:
            raise ValueError(f"Adjust learning rate function {adjust_lr_fn} is not supported")
        super().__init__(
            params, lr=lr, weight_decay=weight_decay, momentum=momentum, nesterov=nesterov,
            ns_coefficients=ns_coefficients, eps=eps, ns_steps=ns_steps, adjust_lr_fn=adjust_lr_fn,
        )  # fmt: skip
        for param in _parameters_of(self):
            if param.ndim != 2:
                raise ValueError(f"Muon only supports 2D parameters whereas we found one with size: {param.shape}")

    def _update(self, param: Tensor, grad: Tensor, state: State, step: float, options: Options) -> None:
        _refuse_complex("Muon", param)
        if not state:
            state["momentum_buffer"] = flow.zeros_like(grad)
        velocity = state["momentum_buffer"].lerp_(grad, 1 - options.momentum)
        move = _orthogonalized(grad.lerp(velocity, options.momentum) if options.nesterov else velocity, options)
        stride = options.lr * _RATE_FOR_SHAPE[options.adjust_lr_fn or "original"](*param.shape)
        param.mul_(1 - options.lr * options.weight_decay).add_(move, alpha=-stride)
