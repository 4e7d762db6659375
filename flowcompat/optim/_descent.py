"""Stochastic gradient descent, plain and averaged."""

from __future__ import annotations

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


@formula
def _sgd(
    param: Tensor,
    grad: Tensor,
    velocity: Tensor | None,
    maximize: bool,
    decay: float | None,
    momentum: float | None,
    intake: float,
    nesterov: bool,
    lr: float,
) -> tuple[Tensor, ...]:
    grad = downhill(param, grad, maximize, decay)
    if velocity is None:
        return (param - grad * lr,)
    velocity = velocity * momentum + grad * intake
    return param - (grad + velocity * momentum if nesterov else velocity) * lr, velocity


class SGD(ParameterwiseOptimizer):
    """Gradient descent, optionally with classical or Nesterov momentum."""

    _counts_steps = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        super().__init__(
            params, lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov,
            maximize=maximize, foreach=foreach, differentiable=differentiable, fused=fused,
        )  # fmt: skip

    def _update(self, param: Tensor, grad: Tensor, state: State, step: float, options: Options) -> None:
        momentum, intake = unless_zero(options.momentum), 1.0 - options.dampening
        if momentum is not None and state.get("momentum_buffer") is None:
            state["momentum_buffer"], intake = flow.zeros_like(param), 1.0  # the first gradient is not dampened
        buffers = [None if momentum is None else state["momentum_buffer"]]
        numbers = (options.maximize, unless_zero(options.weight_decay), momentum, intake, options.nesterov, options.lr)
        apply(_sgd, param, grad, buffers, *numbers)


def sgd(
    params: list[Tensor], d_p_list: list[Tensor], momentum_buffer_list: list[Tensor | None], **options: Any
) -> None:
    """One `SGD` step on state that the caller keeps; momentum buffers that were None are filled in."""
    states = [{"momentum_buffer": buffer} for buffer in momentum_buffer_list] or [{} for _ in params]
    step_with(SGD, params, d_p_list, states, options)
    momentum_buffer_list[:] = [state["momentum_buffer"] for state in states if state]


@formula
def _asgd(
    param: Tensor,
    grad: Tensor,
    average: Tensor,
    maximize: bool,
    decay: float | None,
    shrink: float,
    eta: float,
    mu: float,
) -> tuple[Tensor, ...]:
    param = param * shrink - downhill(param, grad, maximize, decay) * eta
    return param, average + (param - average) * mu


class ASGD(ParameterwiseOptimizer):
    """Gradient descent with a decaying rate, which keeps the average of the iterates after step `t0`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        super().__init__(
            params, lr=lr, lambd=lambd, alpha=alpha, t0=t0, weight_decay=weight_decay, foreach=foreach,
            maximize=maximize, differentiable=differentiable, capturable=capturable,
        )  # fmt: skip

    def _initial_state(self, param: Tensor, options: Options) -> State:
        return {"eta": scalar(options.lr), "mu": scalar(1), "ax": flow.zeros_like(param)}

    def _update(self, param: Tensor, grad: Tensor, state: State, step: float, options: Options) -> None:
        eta, mu = state["eta"].item(), state["mu"].item()
        numbers = (options.maximize, unless_zero(options.weight_decay), 1 - options.lambd * eta, eta, mu)
        apply(_asgd, param, grad, [state["ax"]], *numbers)
        state["eta"].fill_(options.lr / (1 + options.lambd * options.lr * step) ** options.alpha)
        state["mu"].fill_(1 / max(1, step - options.t0))
