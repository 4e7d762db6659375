"""Adam and its relatives, which track the first two moments of the gradient."""

from __future__ import annotations

import functools
from typing import Any

import flowcompat as flow
from flowcompat._core.formula import formula
from flowcompat._core.tensor import Tensor
from flowcompat.optim._stepping import (
    Options,
    ParameterwiseOptimizer,
    State,
    apply,
    downhill,
    scalar,
    step_with,
    unless_zero,
)
from flowcompat.optim.optimizer import ParamsT


def _moments(
    grad: Tensor, mean: Tensor, square: Tensor, gain1: float, beta2: float, gain2: float
) -> tuple[Tensor, Tensor]:
    return mean + (grad - mean) * gain1, square * beta2 + grad * grad * gain2


def _rates(options: Options) -> tuple[float, float, float]:
    """The last arguments of `_moments`. They are worked out here, since 1 - 0.999 is far off in float32."""
    beta1, beta2 = options.betas
    return 1 - beta1, beta2, 1 - beta2


def _decays(options: Options) -> tuple[float | None, float]:
    """Weight decay, as an L2 penalty and as a factor on the parameter; at most one of them has an effect."""
    if options.decoupled_weight_decay:
        return None, 1 - options.lr * options.weight_decay
    return unless_zero(options.weight_decay), 1.0


def _corrections(options: Options, step: float) -> tuple[float, float]:
    """How much of each moving average is made of gradients, and not of the zeros that it started with."""
    return 1 - options.betas[0] ** step, 1 - options.betas[1] ** step


@formula
def _adam(
    param: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    peak: Tensor | None,
    maximize: bool,
    decay: float | None,
    shrink: float,
    stride: float,
    root_correction: float,
    eps: float,
    *rates: float,
) -> tuple[Tensor, ...]:
    mean, square = _moments(downhill(param, grad, maximize, decay), mean, square, *rates)
    spread = square if peak is None else peak.maximum(square)
    param = param * shrink - mean * stride / (spread.sqrt() / root_correction + eps)
    return (param, mean, square) if peak is None else (param, mean, square, spread)


class Adam(ParameterwiseOptimizer):
    """Steps along the gradient's moving average, scaled by its moving root mean square."""

    _buffers = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, foreach=foreach,
            maximize=maximize, capturable=capturable, differentiable=differentiable, fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )  # fmt: skip

    def _update(self, param: Tensor, grad: Tensor, state: State, step: float, options: Options) -> None:
        if options.amsgrad and "max_exp_avg_sq" not in state:
            state["max_exp_avg_sq"] = flow.zeros_like(param)
        buffers = [state["exp_avg"], state["exp_avg_sq"], state["max_exp_avg_sq"] if options.amsgrad else None]
        first, second = _corrections(options, step)
        numbers = (options.maximize, *_decays(options), options.lr / first, second**0.5, options.eps)
        apply(_adam, param, grad, buffers, *numbers, *_rates(options))


class AdamW(Adam):
    """Adam, with weight decay applied to the parameters and kept out of the moments."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, maximize=maximize,
            foreach=foreach, capturable=capturable, differentiable=differentiable, fused=fused,
            decoupled_weight_decay=True,
        )  # fmt: skip

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # the state may be Adam's
            group["decoupled_weight_decay"] = True


def adam(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    max_exp_avg_sqs: list[Tensor],
    state_steps: list[Tensor],
    *,
    beta1: float,
    beta2: float,
    **options: Any,
) -> None:
    """One `Adam` step on state that the caller keeps."""
    names = ("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")
    columns = [state_steps, exp_avgs, exp_avg_sqs, *([max_exp_avg_sqs] if options.get("amsgrad") else [])]
    states = [dict(zip(names, row)) for row in zip(*columns, strict=True)]
    step_with(Adam, params, grads, states, {"betas": (beta1, beta2), **options})


adamw = functools.partial(adam, decoupled_weight_decay=True)


class SparseAdam(ParameterwiseOptimizer):
    """Adam for sparse gradients. Every gradient here is dense, so it can be built but refuses to step."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, maximize=maximize)

    def _step_parameter(self, param: Tensor, grad: Tensor, options: Options) -> None:
        raise RuntimeError(
            "SparseAdam does not support dense gradients, and flowcompat has no sparse tensors: use Adam instead"
        )


@formula
def _adamax(
    param: Tensor,
    grad: Tensor,
    mean: Tensor,
    peak: Tensor,
    maximize: bool,
    decay: float | None,
    gain1: float,
    beta2: float,
    eps: float,
    stride: float,
) -> tuple[Tensor, ...]:
    grad = downhill(param, grad, maximize, decay)
    mean, peak = mean + (grad - mean) * gain1, (peak * beta2).maximum(grad.abs() + eps)
    return param - mean * stride / peak, mean, peak


class Adamax(ParameterwiseOptimizer):
    """Adam, scaled by a decaying maximum of the gradient's magnitude."""

    _buffers = ("exp_avg", "exp_inf")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, foreach=foreach, maximize=maximize,
            differentiable=differentiable, capturable=capturable,
        )  # fmt: skip

    def _update(self, param: Tensor, grad: Tensor, state: State, step: float, options: Options) -> None:
        beta1, beta2 = options.betas
        numbers = (unless_zero(options.weight_decay), 1 - beta1, beta2, options.eps, options.lr / (1 - beta1**step))
        apply(_adamax, param, grad, [state["exp_avg"], state["exp_inf"]], options.maximize, *numbers)


@formula
def _nadam(
    param: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    maximize: bool,
    decay: float | None,
    shrink: float,
    grad_stride: float,
    mean_stride: float,
    correction: float,
    eps: float,
    *rates: float,
) -> tuple[Tensor, ...]:
    grad = downhill(param, grad, maximize, decay)
    mean, square = _moments(grad, mean, square, *rates)
    move = (grad * grad_stride + mean * mean_stride) / ((square / correction).sqrt() + eps)
    return param * shrink - move, mean, square


class NAdam(ParameterwiseOptimizer):
    """Adam with Nesterov momentum, which warms up at the rate `momentum_decay`."""

    _buffers = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, momentum_decay=momentum_decay,
            decoupled_weight_decay=decoupled_weight_decay, foreach=foreach, maximize=maximize, capturable=capturable,
            differentiable=differentiable,
        )  # fmt: skip

    def _initial_state(self, param: Tensor, options: Options) -> State:
        return {"mu_product": scalar(1), **super()._initial_state(param, options)}

    def _update(self, param: Tensor, grad: Tensor, state: State, step: float, options: Options) -> None:
        now, ahead = (options.betas[0] * (1 - 0.5 * 0.96 ** (at * options.momentum_decay)) for at in (step, step + 1))
        product = state["mu_product"].mul_(now).item()
        strides = (options.lr * (1 - now) / (1 - product), options.lr * ahead / (1 - product * ahead))
        numbers = (options.maximize, *_decays(options), *strides, _corrections(options, step)[1], options.eps)
        apply(_nadam, param, grad, [state["exp_avg"], state["exp_avg_sq"]], *numbers, *_rates(options))


@formula
def _radam(
    param: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    maximize: bool,
    decay: float | None,
    shrink: float,
    stride: float,
    eps: float | None,
    *rates: float,
) -> tuple[Tensor, ...]:
    mean, square = _moments(downhill(param, grad, maximize, decay), mean, square, *rates)
    move = mean * stride if eps is None else mean * stride / (square.sqrt() + eps)
    return param * shrink - move, mean, square


class RAdam(ParameterwiseOptimizer):
    """Adam that uses plain momentum until the second moment rests on enough samples."""

    _buffers = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay,
            decoupled_weight_decay=decoupled_weight_decay, foreach=foreach, maximize=maximize, capturable=capturable,
            differentiable=differentiable,
        )  # fmt: skip

    def _update(self, param: Tensor, grad: Tensor, state: State, step: float, options: Options) -> None:
        first, second = _corrections(options, step)
        limit = 2 / (1 - options.betas[1]) - 1
        samples = limit - 2 * step * options.betas[1] ** step / second
        stride, eps = options.lr / first, None
        if samples > 5:
            rectifier = (samples - 4) * (samples - 2) * limit / ((limit - 4) * (limit - 2) * samples)
            stride, eps = stride * (rectifier * second) ** 0.5, options.eps
        numbers = (options.maximize, *_decays(options), stride, eps)
        apply(_radam, param, grad, [state["exp_avg"], state["exp_avg_sq"]], *numbers, *_rates(options))
