"""The step loop of every optimizer that treats each parameter on its own."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import flowcompat as flow
from flowcompat._core.formula import Formula
from flowcompat._core.mutation import note_write
from flowcompat._core.tensor import Tensor
from flowcompat.optim.optimizer import Optimizer, ParamsT, _get_scalar_dtype, _use_grad_for_differentiable

Options = SimpleNamespace  # a group's options, with Python numbers for 0-d tensors
State = dict[str, Any]

# Each of these must not be negative. The values are what torch's messages call them.
_NON_NEGATIVE = {
    "lr": "learning rate",
    "eps": "epsilon value",
    **{
        name: f"{name} value"
        for name in ("weight_decay", "momentum", "lr_decay", "initial_accumulator_value", "momentum_decay", "alpha")
    },
}


def check_options(options: dict[str, Any]) -> None:
    """Refuse values of the common options that no optimizer takes."""
    if isinstance(options["lr"], Tensor) and options["lr"].numel() != 1:
        raise ValueError("Tensor lr must be 1-element")
    for name, label in _NON_NEGATIVE.items():
        value = options.get(name, 0)
        if not all(each is None or each >= 0 for each in (value if isinstance(value, tuple | list) else [value])):
            raise ValueError(f"Invalid {label}: {value}")
    for index, beta in enumerate(options.get("betas", ())):
        if not 0 <= beta < 1:
            raise ValueError(f"Invalid beta parameter at index {index}: {beta}")
    for other in ("foreach", "differentiable"):
        if options.get("fused") and options.get(other):
            raise RuntimeError(f"`fused` and `{other}` cannot be `True` together.")


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_plain(member) for member in value]
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.reshape(()) if value.requires_grad else value.item()
    return value


def _options_of(group: dict[str, Any]) -> Options:
    return Options(**{key: _plain(group[key]) for key in group if key not in ("params", "param_names")})


def scalar(value: Any) -> Tensor:
    """A number kept in an optimizer's state, in the form that torch expects there."""
    return flow.tensor(float(value), dtype=_get_scalar_dtype(), device="cpu")


def _counted(step: Tensor) -> float:
    """Add 1 to a parameter's count of steps, and give it."""
    if not step.is_cpu or step.requires_grad:
        return step.add_(1).item()
    count = step._array[...] = step._array.item() + 1  # a tenth of the cost of an op, once for each parameter
    note_write(step)
    return count


def unless_zero(value: Any) -> Any:
    """None for a factor of zero, which leaves its term out of the kernel."""
    return value if isinstance(value, Tensor) or value else None


def downhill(param: Tensor, grad: Tensor, maximize: bool, decay: float | None) -> Tensor:
    """For use in a formula: the gradient of what is minimized, with the L2 penalty's."""
    grad = -grad if maximize else grad
    return grad if decay is None else grad + param * decay


def apply(rule: Formula, param: Tensor, grad: Tensor, buffers: list[Tensor | None], *numbers: Any) -> None:
    """Overwrite `param` and the buffers that exist with the results of `rule(param, grad, *buffers, *numbers)`."""
    tensors = [param, grad, *buffers]
    if param.is_complex():  # the two parts are optimized as independent numbers
        tensors = [tensor if tensor is None else flow.view_as_real(tensor) for tensor in tensors]
    targets = [tensor for tensor in (tensors[0], *tensors[2:]) if tensor is not None]
    if not flow.is_grad_enabled():
        rule.update(targets, *tensors, *numbers)
        return
    results = rule(*[tensor if tensor is None else tensor.clone() for tensor in tensors], *numbers)
    for target, result in zip(targets, results, strict=True):
        target.copy_(result)


class ParameterwiseOptimizer(Optimizer):
    """Subclasses say what state a parameter starts with, and how one step changes both.

    `foreach`, `fused` and `capturable` only choose among torch's implementations of the same maths. They are kept in
    the groups, and every update here is one kernel whatever they say.
    """

    _buffers: tuple[str, ...] = ()  # state that starts as zeros in the parameter's shape
    _counts_steps = True

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        check_options(defaults)
        super().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Bring what earlier versions of torch saved up to date: they had fewer options, and numbers for scalars."""
        for group in state["param_groups"]:
            for name, default in state.get("defaults", vars(self).get("defaults", {})).items():
                group.setdefault(name, default)
        super().__setstate__(state)
        for entry in self.state.values():
            for name in ("step", "mu_product", "eta", "mu"):
                if isinstance(entry, dict) and isinstance(entry.get(name), int | float):
                    entry[name] = scalar(entry[name])

    def _initial_state(self, param: Tensor, options: Options) -> State:
        return {name: flow.zeros_like(param) for name in self._buffers}

    def _update(self, param: Tensor, grad: Tensor, state: State, step: float, options: Options) -> None:
        raise NotImplementedError

    @_use_grad_for_differentiable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, after calling `closure`, whose loss is returned."""
        loss = None if closure is None else flow.enable_grad()(closure)()
        for group in self.param_groups:
            options = _options_of(group)
            for param in group["params"]:
                grad = param.grad
                if grad is not None:
                    self._step_parameter(param, grad, options)
        return loss

    def _step_parameter(self, param: Tensor, grad: Tensor, options: Options) -> None:
        if not self._counts_steps:
            state = self.state.get(param) or {}
            self._update(param, grad, state, 0, options)
            if state:
                self.state[param] = state
            return
        state = self.state[param]
        if not state:
            state.update(step=scalar(0), **self._initial_state(param, options))
        self._update(param, grad, state, _counted(state["step"]), options)


@flow.no_grad()
def step_with(
    cls: Any, params: list[Tensor], grads: list[Tensor], states: list[State], options: dict[str, Any]
) -> None:
    """The functional form of an optimizer: one step, on the caller's gradients and state."""
    for name in ("grad_scale", "found_inf"):
        if options.pop(name, None) is not None:
            raise NotImplementedError(f"{name} is not supported: unscale the gradients with GradScaler.unscale_")
    if options.get("differentiable"):
        raise NotImplementedError(f"differentiable=True is supported by the class {cls.__name__} only")
    # The two `has_` flags say only what the tensors themselves do.
    options = {name: value for name, value in options.items() if name not in ("has_sparse_grad", "has_complex")}
    optimizer = cls([{"params": []}], **options)
    optimizer.state.update(zip(params, states, strict=True))
    for param, grad in zip(params, grads, strict=True):
        optimizer._step_parameter(param, grad, _options_of(optimizer.param_groups[0]))
