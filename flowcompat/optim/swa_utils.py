"""Running averages of a model's weights: stochastic weight averaging, and exponential moving averages."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.nn import Module
from flowcompat.nn.modules.batchnorm import _BatchNorm
from flowcompat.optim._schedules.base import LRScheduler, group_values, per_group
from flowcompat.optim._schedules.cycles import ANNEALING, check_annealing
from flowcompat.optim.optimizer import Optimizer

Average = Callable[[Tensor, Tensor, Any], Tensor]
MultiAverage = Callable[[list[Tensor], list[Tensor], Any], None]


def _equal_average(average: Tensor, current: Tensor, count: Any) -> Tensor:
    return average + (current - average) / (count + 1)


def _for_lists(function: Average) -> MultiAverage:
    @flow.no_grad()
    def update(averages: list[Tensor], currents: list[Tensor], count: Any) -> None:
        for average, current in zip(averages, currents):
            average.copy_(function(average, current, count))

    return update


def get_swa_avg_fn() -> Average:
    """An `avg_fn` that weighs all models alike."""
    return _equal_average


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    """An `avg_fn` that keeps `decay` of the average at each update."""
    if not 0 <= decay <= 1:
        raise ValueError(f"Invalid decay value {decay} provided. Please provide a value in [0,1] range.")
    return lambda average, current, count: decay * average + (1 - decay) * current


def get_swa_multi_avg_fn() -> MultiAverage:
    """`get_swa_avg_fn`, as a `multi_avg_fn`."""
    return _for_lists(_equal_average)


def get_ema_multi_avg_fn(decay: float = 0.999) -> MultiAverage:
    """`get_ema_avg_fn`, as a `multi_avg_fn`."""
    return _for_lists(get_ema_avg_fn(decay))


class AveragedModel(Module):
    """A copy of a model that holds the average of the weights shown to `update_parameters`."""

    def __init__(
        self,
        model: Module,
        device: Any = None,
        avg_fn: Average | None = None,
        multi_avg_fn: MultiAverage | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        if avg_fn is not None and multi_avg_fn is not None:
            raise AssertionError("Only one of avg_fn and multi_avg_fn should be provided")
        self.module = copy.deepcopy(model) if device is None else copy.deepcopy(model).to(device)
        self.register_buffer("n_averaged", flow.tensor(0, device=device))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @flow.no_grad()
    def update_parameters(self, model: Module) -> None:
        """Fold in `model`'s weights. Its buffers are averaged too if `use_buffers`, and otherwise copied."""
        parameters = list(zip(self.module.parameters(), model.parameters()))
        buffers = list(zip(self.module.buffers(), model.buffers()))
        averaged, copied = (parameters + buffers, []) if self.use_buffers else (parameters, buffers)
        if self.n_averaged == 0:
            averaged, copied = [], parameters + buffers
        for ours, theirs in copied:
            ours.copy_(theirs)
        if averaged:
            update = self.multi_avg_fn or _for_lists(self.avg_fn or _equal_average)
            lists = [
                [ours.detach() for ours, _ in averaged],
                [theirs.detach().to(ours.device) for ours, theirs in averaged],
            ]
            for (averages, currents), _ in Optimizer._group_tensors_by_device_and_dtype(lists).values():
                update(averages, currents, self.n_averaged.to(averages[0].device))
        self.n_averaged.add_(1)


@flow.no_grad()
def update_bn(loader: Iterable[Any], model: Module, device: Any = None) -> None:
    """Recompute the running statistics of `model`'s batch norms in one pass over `loader`."""
    momentums = {layer: layer.momentum for layer in model.modules() if isinstance(layer, _BatchNorm)}
    if not momentums:
        return
    training = model.training
    model.train()
    try:
        for layer in momentums:
            layer.reset_running_stats()
            layer.momentum = None  # a plain average
        for batch in loader:
            input = batch[0] if isinstance(batch, list | tuple) else batch
            model(input if device is None else input.to(device))
    finally:
        model.train(training)
        for layer, momentum in momentums.items():
            layer.momentum = momentum


class SWALR(LRScheduler):
    """Anneals the rate to `swa_lr` over `anneal_epochs`, and holds it there."""

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: Any,
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        check_annealing(anneal_strategy)
        if not isinstance(anneal_epochs, int) or anneal_epochs < 0:
            raise ValueError(f"anneal_epochs must be equal or greater than 0, got {anneal_epochs}")
        for group, rate in zip(optimizer.param_groups, per_group("swa_lr", optimizer, swa_lr)):
            group["swa_lr"] = rate
        self._anneal_strategy, self.anneal_epochs = anneal_strategy, anneal_epochs
        super().__init__(optimizer, last_epoch)

    def _gap(self, step: int) -> float:
        """How much of the way to `swa_lr` is left after `step` steps."""
        progress = min(max(step / self.anneal_epochs, 0), 1) if self.anneal_epochs else 1
        return ANNEALING[self._anneal_strategy](1.0, 0.0, progress)

    def get_lr(self) -> list[Any]:
        before, now = self._gap(self._step_count - 2), self._gap(self._step_count - 1)
        kept = now / before if before else 0.0
        pairs = zip(group_values(self.optimizer), group_values(self.optimizer, "swa_lr"))
        return [target + (rate - target) * kept for rate, target in pairs]
