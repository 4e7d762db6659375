"""Optimizers that give each element a step size of its own, from the size or sign of its past gradients."""

from __future__ import annotations

from typing import Any

import flowcompat as flow
from flowcompat._core.formula import formula
from flowcompat._core.tensor import Tensor
from flowcompat.optim._stepping import Options, ParameterwiseOptimizer, State, apply, downhill, scalar, unless_zero
from flowcompat.optim.optimizer import ParamsT


def _filled_like(param: Tensor, value: Any) -> Tensor:
    return flow.full_like(param, complex(value, value) if param.is_complex() else float(value))


@formula
def _adagrad(
    param: Tensor, grad: Tensor, total: Tensor, maximize: bool, decay: float | None, lr: float, eps: float
) -> tuple[Tensor, ...]:
    grad = downhill(param, grad, maximize, decay)
    total = total + grad * grad
    return param - grad * lr / (total.sqrt() + eps), total


class Adagrad(ParameterwiseOptimizer):
    """Divides the gradient by the root of the sum of all its past squares."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params, lr=lr, lr_decay=lr_decay, weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value, eps=eps, foreach=foreach, maximize=maximize,
            differentiable=differentiable, fused=fused,
        )  # fmt: skip
        for group in self.param_groups:  # at once, so that it can be shared before processes are started
            for param in group["params"]:
                self.state[param] = {"step": scalar(0), **self._initial_state(param, Options(**group))}

    def share_memory(self) -> None:
        """Move the sums to shared memory, for training from several processes."""
        for state in self.state.values():
            state["sum"].share_memory_()

    def _initial_state(self, param: Tensor, options: Options) -> State:
        return {"sum": _filled_like(param, options.initial_accumulator_value)}

    def _update(self, param: Tensor, grad: Tensor, state: State, step: float, options: Options) -> None:
        lr = options.lr / (1 + (step - 1) * options.lr_decay)
        apply(
            _adagrad, param, grad, [state["sum"]], options.maximize, unless_zero(options.weight_decay), lr, options.eps
        )


@formula
def _adadelta(
    param: Tensor,
    grad: Tensor,
    square: Tensor,
    moved: Tensor,
    maximize: bool,
    decay: float | None,
    rho: float,
    gain: float,
    lr: float,
    eps: float,
) -> tuple[Tensor, ...]:
    grad = downhill(param, grad, maximize, decay)
    square = square * rho + grad * grad * gain
    move = (moved + eps).sqrt() / (square + eps).sqrt() * grad
    return param - move * lr, square, moved * rho + move * move * gain


class Adadelta(ParameterwiseOptimizer):
    """Scales the gradient by the ratio of the recent steps' size to the recent gradients'."""

    _buffers = ("square_avg", "acc_delta")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        if not 0 <= rho <= 1:
            raise ValueError(f"Invalid rho value: {rho}")
        super().__init__(
            params, lr=lr, rho=rho, eps=eps, weight_decay=weight_decay, foreach=foreach, capturable=capturable,
            maximize=maximize, differentiable=differentiable,
        )  # fmt: skip

    def _update(self, param: Tensor, grad: Tensor, state: State, step: float, options: Options) -> None:
        numbers = (unless_zero(options.weight_decay), options.rho, 1 - options.rho, options.lr, options.eps)
        apply(_adadelta, param, grad, [state["square_avg"], state["acc_delta"]], options.maximize, *numbers)


@formula
def _rmsprop(
    param: Tensor,
    grad: Tensor,
    square: Tensor,
    velocity: Tensor | None,
    mean: Tensor | None,
    maximize: bool,
    decay: float | None,
    alpha: float,
    gain: float,
    momentum: float,
    lr: float,
    eps: float,
) -> tuple[Tensor, ...]:
    grad = downhill(param, grad, maximize, decay)
    variance = square = square * alpha + grad * grad * gain
    if mean is not None:
        mean = mean + (grad - mean) * gain
        variance = square - mean * mean
    move = grad / (variance.sqrt() + eps)
    if velocity is not None:
        move = velocity = velocity * momentum + move
    return tuple(each for each in (param - move * lr, square, velocity, mean) if each is not None)


class RMSprop(ParameterwiseOptimizer):
    """Divides the gradient by its moving root mean square or, if `centered`, its moving standard deviation."""

    _buffers = ("square_avg",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(
            params, lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum, centered=centered,
            capturable=capturable, foreach=foreach, maximize=maximize, differentiable=differentiable,
        )  # fmt: skip

    def _update(self, param: Tensor, grad: Tensor, state: State, step: float, options: Options) -> None:
        buffers = [state["square_avg"]]
        for name, used in (("momentum_buffer", options.momentum > 0), ("grad_avg", options.centered)):
            if used and name not in state:
                state[name] = flow.zeros_like(param)
            buffers.append(state[name] if used else None)
        numbers = (options.alpha, 1 - options.alpha, options.momentum, options.lr, options.eps)
        apply(_rmsprop, param, grad, buffers, options.maximize, unless_zero(options.weight_decay), *numbers)


@formula
def _rprop(
    param: Tensor,
    grad: Tensor,
    previous: Tensor,
    size: Tensor,
    maximize: bool,
    shrink: float,
    grow: float,
    smallest: float,
    largest: float,
) -> tuple[Tensor, ...]:
    grad = downhill(param, grad, maximize, None)
    agreement = grad * previous
    size = (size * grow).where(agreement > 0, (size * shrink).where(agreement < 0, size)).clamp(smallest, largest)
    grad = grad.where(~(agreement < 0), 0.0)  # after overshooting, rest for a step
    return param - grad.sign() * size, grad, size


class Rprop(ParameterwiseOptimizer):
    """Follows the gradient's sign, with steps that grow while it holds and shrink when it flips."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        if not 0 < etas[0] < 1 < etas[1]:
            raise ValueError(f"Invalid eta values: {etas[0]}, {etas[1]}")
        super().__init__(
            params, lr=lr, etas=etas, step_sizes=step_sizes, capturable=capturable, foreach=foreach,
            maximize=maximize, differentiable=differentiable,
        )  # fmt: skip

    def _initial_state(self, param: Tensor, options: Options) -> State:
        return {"prev": flow.zeros_like(param), "step_size": _filled_like(param, options.lr)}

    def _update(self, param: Tensor, grad: Tensor, state: State, step: float, options: Options) -> None:
        buffers = [state["prev"], state["step_size"]]
        apply(_rprop, param, grad, buffers, options.maximize, *options.etas, *options.step_sizes)
