"""Limited-memory BFGS, with an optional line search."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.optim._stepping import State, check_options
from flowcompat.optim.optimizer import Optimizer, ParamsT

_SUFFICIENT_DECREASE, _CURVATURE = 1e-4, 0.9  # the constants of the two Wolfe conditions
_SMALLEST_INTERVAL = 1e-9


class _Probe(NamedTuple):
    """The objective at one distance along the search direction."""

    at: float
    loss: float
    grad: Tensor
    slope: float


def _cubic_minimum(a: _Probe, b: _Probe, low: float, high: float) -> float:
    """Where the cubic through both probes is lowest, kept within bounds (Nocedal and Wright, equation 3.59)."""
    left, right = (a, b) if a.at <= b.at else (b, a)
    try:
        bend = left.slope + right.slope - 3 * (left.loss - right.loss) / (left.at - right.at)
        root = math.sqrt(bend * bend - left.slope * right.slope)
        best = right.at - (right.at - left.at) * (right.slope + root - bend) / (right.slope - left.slope + 2 * root)
    except (ValueError, ZeroDivisionError):  # it has no minimum
        best = math.nan
    return (low + high) / 2 if math.isnan(best) else min(max(best, low), high)


class _WolfeSearch:
    """Finds a distance that meets the strong Wolfe conditions: first an interval that holds one, then the point."""

    def __init__(self, probe: Callable[[float], _Probe], origin: _Probe, budget: int, reach: float) -> None:
        self.probe, self.origin, self.reach = probe, origin, reach
        self.budget = budget  # how many more probes it may make after the first

    def _too_high(self, point: _Probe) -> bool:
        return point.loss > self.origin.loss + _SUFFICIENT_DECREASE * point.at * self.origin.slope

    def _flat(self, point: _Probe) -> bool:
        return abs(point.slope) <= -_CURVATURE * self.origin.slope

    def run(self, distance: float) -> _Probe:
        behind, ahead = self.origin, self.probe(distance)
        for widenings in range(self.budget):
            if self._too_high(ahead) or (widenings > 1 and ahead.loss >= behind.loss):
                return self._narrow(behind, ahead)
            if self._flat(ahead):
                return ahead
            if ahead.slope >= 0:
                return self._narrow(behind, ahead)
            further = _cubic_minimum(behind, ahead, ahead.at + 0.01 * (ahead.at - behind.at), ahead.at * 10)
            behind, ahead = ahead, self.probe(further)
            self.budget -= 1
        return self._narrow(self.origin, ahead)

    def _narrow(self, best: _Probe, other: _Probe) -> _Probe:
        if not best.loss <= other.loss:
            best, other = other, best
        crept = False  # whether the last guess lay close to an end of the interval
        for _ in range(self.budget):
            low, high = sorted((best.at, other.at))
            if (high - low) * self.reach < _SMALLEST_INTERVAL:
                break
            guess, margin = _cubic_minimum(best, other, low, high), 0.1 * (high - low)
            close = min(high - guess, guess - low) < margin
            if close and (crept or not low < guess < high):
                guess, close = min(max(guess, low + margin), high - margin), False
            crept, point = close, self.probe(guess)
            if self._too_high(point) or point.loss >= best.loss:
                best, other = (best, point) if best.loss <= point.loss else (point, best)
            elif self._flat(point):
                return point
            else:
                best, other = point, best if point.slope * (other.at - best.at) >= 0 else other
        return best


def _real(tensor: Tensor) -> Tensor:
    return flow.view_as_real(tensor) if tensor.is_complex() else tensor


def _remember_curvature(state: State, grad: Tensor, history_size: int) -> None:
    change, move = grad - state["prev_flat_grad"], state["d"] * state["t"]
    curvature = change.dot(move)
    if curvature > 1e-10:
        for name, newest in (("old_dirs", change), ("old_stps", move), ("ro", 1 / curvature)):
            state[name] = [*state[name], newest][-history_size:]
        state["H_diag"] = curvature / change.dot(change)


def _direction(state: State, grad: Tensor) -> Tensor:
    """The inverse Hessian that the history implies, times the negative gradient: the two-loop recursion."""
    history = list(zip(state["old_dirs"], state["old_stps"], state["ro"]))
    direction, weights = -grad, []
    for change, move, scale in reversed(history):
        weights.append(float(move.dot(direction) * scale))
        direction.add_(change, alpha=-weights[-1])
    direction.mul_(state["H_diag"])
    for change, move, scale in history:
        direction.add_(move, alpha=weights.pop() - float(change.dot(direction) * scale))
    return direction


class LBFGS(Optimizer):
    """A quasi-Newton method over all parameters as one vector. A step runs many iterations, and needs a closure."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
        *,
        maximize: bool = False,
    ) -> None:
        defaults = {"lr": lr, "max_iter": max_iter, "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval}
        defaults |= {"tolerance_grad": tolerance_grad, "tolerance_change": tolerance_change}
        check_options(defaults)
        search = {"history_size": history_size, "line_search_fn": line_search_fn, "maximize": maximize}
        super().__init__(params, {**defaults, **search})
        if len(self.param_groups) != 1:
            raise ValueError("LBFGS doesn't support per-parameter options (parameter groups)")

    @property
    def _params(self) -> list[Tensor]:
        return self.param_groups[0]["params"]

    def _evaluate(self, closure: Callable[[], Any]) -> tuple[Any, float, Tensor]:
        """What `closure` returns, and the value and gradient of what is minimized."""
        with flow.enable_grad():
            returned = closure()
        self.state[self._params[0]]["func_evals"] += 1
        grads = [flow.zeros_like(param) if param.grad is None else param.grad for param in self._params]
        grad = flow.cat([_real(each).reshape(-1) for each in grads])
        if self.param_groups[0].get("maximize"):
            return returned, -float(returned), -grad
        return returned, float(returned), grad

    def _move(self, direction: Tensor, distance: float) -> None:
        params = [_real(param) for param in self._params]
        for param, part in zip(params, direction.split([param.numel() for param in params])):
            param.add_(part.view(param.shape), alpha=distance)

    def _search(
        self, closure: Callable[[], Any], origin: _Probe, direction: Tensor, first: float, budget: int
    ) -> _Probe:
        start = [param.clone() for param in self._params]

        def probe(distance: float) -> _Probe:
            self._move(direction, distance)
            _, loss, grad = self._evaluate(closure)
            for param, saved in zip(self._params, start):
                param.copy_(saved)
            return _Probe(distance, loss, grad, float(grad.dot(direction)))

        return _WolfeSearch(probe, origin, budget, float(direction.abs().max())).run(first)

    @flow.no_grad()
    def step(self, closure: Callable[[], Any]) -> Any:
        """Iterate until a limit or a tolerance is reached, and return the first loss."""
        options, state = self.param_groups[0], self.state[self._params[0]]
        if options["line_search_fn"] not in (None, "strong_wolfe"):
            raise RuntimeError(f"only 'strong_wolfe' is supported, but line_search_fn is {options['line_search_fn']!r}")
        last_evaluation = state.setdefault("func_evals", 0) + options["max_eval"]
        state.setdefault("n_iter", 0)
        first_loss, loss, grad = self._evaluate(closure)
        tolerance = options["tolerance_change"]
        for iteration in range(1, options["max_iter"] + 1):
            if grad.abs().max() <= options["tolerance_grad"]:
                break
            direction, distance = self._plan(state, grad, loss)
            slope = float(grad.dot(direction))
            if slope > -tolerance:
                break
            if options["line_search_fn"] is not None:
                budget = last_evaluation - state["func_evals"]
                state["t"], loss, grad, _ = self._search(
                    closure, _Probe(0, loss, grad, slope), direction, distance, budget
                )
            self._move(direction, state["t"])
            if iteration == options["max_iter"]:
                break
            if options["line_search_fn"] is None:
                _, loss, grad = self._evaluate(closure)
            stalled = (direction * state["t"]).abs().max() <= tolerance or abs(loss - state["prev_loss"]) < tolerance
            if stalled or state["func_evals"] >= last_evaluation:
                break
        return first_loss

    def _plan(self, state: State, grad: Tensor, loss: float) -> tuple[Tensor, float]:
        """Begin an iteration: its direction, and the distance to try first."""
        options = self.param_groups[0]
        distance = float(options["lr"])
        if state["n_iter"]:
            _remember_curvature(state, grad, options["history_size"])
        else:
            state.update(old_dirs=[], old_stps=[], ro=[], H_diag=1)
            distance *= min(1.0, 1 / float(grad.abs().sum()))
        direction = _direction(state, grad)
        state.update(n_iter=state["n_iter"] + 1, d=direction, t=distance, prev_flat_grad=grad, prev_loss=loss)
        return direction, distance
