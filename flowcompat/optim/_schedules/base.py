"""What all schedulers share, and the two that combine others."""

from __future__ import annotations

import bisect
import types
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from flowcompat._core.tensor import Tensor
from flowcompat.optim.optimizer import Optimizer


def copied(value: Any) -> Any:
    """A rate that later changes in place leave alone."""
    return value.clone() if isinstance(value, Tensor) else value


def group_values(optimizer: Optimizer, key: str = "lr") -> list[Any]:
    """One option of every parameter group."""
    return [copied(group[key]) for group in optimizer.param_groups]


def set_rate(group: dict[str, Any], rate: Any) -> None:
    """Change a group's learning rate; one that is a tensor stays the same tensor."""
    if isinstance(group["lr"], Tensor):
        group["lr"].fill_(float(rate))
    else:
        group["lr"] = rate


def per_group(name: str, optimizer: Optimizer, value: Any) -> list[Any]:
    """A setting that was given once or for each parameter group, as one value for each."""
    count = len(optimizer.param_groups)
    if not isinstance(value, list | tuple):
        return [copied(value) for _ in range(count)]
    if len(value) != count:
        raise ValueError(f"Expected {count} values for {name}, one for each parameter group, but got {len(value)}")
    return [copied(each) for each in value]


def attributes_of(function: Any) -> dict[str, Any] | None:
    """What a state dict keeps of a user's callable: an object's attributes, and nothing of a plain function."""
    return None if function is None or isinstance(function, types.FunctionType) else dict(vars(function))


def check_optimizer(optimizer: Any) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"{type(optimizer).__name__} is not an Optimizer")


class LRScheduler:
    """Sets an optimizer's learning rates at each `step`. Subclasses write `get_lr`."""

    _get_lr_called_within_step = False
    _is_initial = False

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        check_optimizer(optimizer)
        self.optimizer = optimizer
        for index, group in enumerate(optimizer.param_groups):
            if last_epoch != -1 and "initial_lr" not in group:
                raise KeyError(
                    f"param 'initial_lr' is not specified in param_groups[{index}] when resuming with last_epoch >= 0"
                )
            group.setdefault("initial_lr", copied(group["lr"]))
        self.base_lrs = group_values(optimizer, "initial_lr")
        self.last_epoch = last_epoch
        self._initial_step()

    def _initial_step(self) -> None:
        self._step_count = 0
        self._is_initial = True
        self.step()
        self._is_initial = False

    def state_dict(self) -> dict[str, Any]:
        """Every attribute but the optimizer."""
        state = dict(vars(self))
        state.pop("optimizer", None)
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from a `state_dict`."""
        vars(self).update(state_dict)

    def get_last_lr(self) -> list[Any]:
        """The rates that the latest step set."""
        return self._last_lr

    def get_lr(self) -> list[Any]:
        """The rates for `last_epoch`, often worked out from the present ones; only `step` should call it."""
        raise NotImplementedError(f"{type(self).__name__} should implement get_lr")

    def step(self, epoch: Any = None) -> None:
        """Move on by one epoch."""
        if self._step_count == 1 and getattr(self.optimizer, "_opt_called", True) is False:
            warnings.warn(
                "Detected call of `lr_scheduler.step()` before `optimizer.step()`, which skips the first rate.",
                stacklevel=2,
            )
        if epoch is not None:
            warnings.warn("The epoch parameter in `scheduler.step()` is deprecated: call `step()`.", stacklevel=2)
        self._step_count += 1
        self._update_lr(epoch)

    def _update_lr(self, epoch: Any = None) -> None:
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._set_rates(self.get_lr if epoch is None else getattr(self, "_get_closed_form_lr", self.get_lr))

    def _set_rates(self, compute: Any) -> None:
        self._get_lr_called_within_step = True
        try:
            rates = compute()
        finally:
            self._get_lr_called_within_step = False
        for group, rate in zip(self.optimizer.param_groups, rates):
            set_rate(group, rate)
        self._last_lr = group_values(self.optimizer)


class _LRScheduler(LRScheduler):
    """The name by which many libraries subclass `LRScheduler`."""


class _Combination(LRScheduler):
    def __init__(self, optimizer: Optimizer | None, schedulers: Sequence[LRScheduler]) -> None:
        name = type(self).__name__
        if not schedulers:
            raise ValueError(f"{name} expects at least one scheduler, but got no scheduler.")
        for index, scheduler in enumerate(schedulers):
            if not hasattr(scheduler, "optimizer"):
                raise TypeError(f"{name} at index {index} should have `optimizer` as its attribute.")
            if getattr(scheduler, "_needs_metrics", False):
                raise ValueError(f"{name} does not support `{type(scheduler).__name__}`, whose step needs a metric.")
            optimizer = optimizer or scheduler.optimizer
            if scheduler.optimizer is not optimizer:
                raise ValueError(f"{name} expects all schedulers to belong to the same optimizer: see index {index}.")
        self.optimizer, self._schedulers = schedulers[0].optimizer, schedulers

    def state_dict(self) -> dict[str, Any]:
        """Our attributes, with the state dict of each scheduler in its place."""
        return {**super().state_dict(), "_schedulers": [scheduler.state_dict() for scheduler in self._schedulers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from a `state_dict`."""
        super().load_state_dict({**state_dict, "_schedulers": self._schedulers})
        for scheduler, state in zip(self._schedulers, state_dict["_schedulers"]):
            scheduler.load_state_dict(state)


def _leaves(schedulers: Sequence[LRScheduler]) -> Iterable[LRScheduler]:
    for scheduler in schedulers:
        yield from _leaves(scheduler._schedulers) if isinstance(scheduler, _Combination) else [scheduler]


class SequentialLR(_Combination):
    """Hands over from each scheduler to the next at the `milestones`."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: list[int], last_epoch: int = -1
    ) -> None:
        super().__init__(optimizer, schedulers)
        if len(milestones) != len(schedulers) - 1:
            raise ValueError(
                "Sequential Schedulers expects number of schedulers provided to be one more than the number of "
                f"milestone points, but got {len(schedulers)} and {len(milestones)}"
            )
        self._milestones, self.last_epoch = milestones, last_epoch + 1
        # Building each scheduler took its first step. Take those back, and let only the first one start.
        for group in optimizer.param_groups:
            set_rate(group, group["initial_lr"])
        for scheduler in _leaves(schedulers):
            scheduler.last_epoch -= 1
        self._initial_step()

    def _initial_step(self) -> None:
        self._schedulers[0]._initial_step()
        self._last_lr = self._schedulers[0].get_last_lr()

    def _update_lr(self, epoch: Any = None) -> None:
        self._schedulers[0]._update_lr(epoch)
        self._last_lr = self._schedulers[0].get_last_lr()

    def step(self) -> None:  # type: ignore[override]
        """Step the scheduler whose turn it is."""
        self.last_epoch += 1
        scheduler = self._schedulers[bisect.bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch in self._milestones:
            scheduler._update_lr(0)
        else:
            scheduler.step()
        self._last_lr = scheduler.get_last_lr()


class ChainedScheduler(_Combination):
    """Applies all of its schedulers at every step, one after another."""

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        super().__init__(optimizer, schedulers)
        self._last_lr = group_values(self.optimizer)

    def _initial_step(self) -> None:
        for scheduler in self._schedulers:
            scheduler._initial_step()
        self._last_lr = group_values(self.optimizer)

    def _update_lr(self, epoch: Any = None) -> None:
        for group in self.optimizer.param_groups:
            set_rate(group, group["initial_lr"])
        self._initial_step()

    def step(self) -> None:  # type: ignore[override]
        """Step every scheduler."""
        for scheduler in self._schedulers:
            scheduler.step()
        self._last_lr = group_values(self.optimizer)
