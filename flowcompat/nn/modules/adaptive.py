"""A cheap softmax over a large vocabulary that is sorted by frequency."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.nn.common_types import Device, DType
from flowcompat.nn.modules.container import ModuleList, Sequential
from flowcompat.nn.modules.linear import Linear
from flowcompat.nn.modules.module import Module

__all__ = ["AdaptiveLogSoftmaxWithLoss"]


class _ASMoutput(NamedTuple):
    output: Tensor
    loss: Tensor


class AdaptiveLogSoftmaxWithLoss(Module):
    """Scores frequent classes directly, and rare ones through clusters with ever smaller projections."""

    def __init__(
        self,
        in_features: int,
        n_classes: int,
        cutoffs: Sequence[int],
        div_value: float = 4.0,
        head_bias: bool = False,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__()
        bounds = [*cutoffs, n_classes]
        if len(bounds) < 2 or any(int(high) != high or low >= high for low, high in itertools.pairwise([0, *bounds])):
            raise ValueError(f"cutoffs should be increasing integers between 1 and n_classes-1, but got {cutoffs}")
        self.in_features = in_features
        self.n_classes = n_classes
        self.cutoffs = bounds
        self.div_value = div_value
        self.head_bias = head_bias
        self.shortlist_size = bounds[0]
        self.n_clusters = len(bounds) - 1
        self.head_size = self.shortlist_size + self.n_clusters
        self.head = Linear(in_features, self.head_size, head_bias, device, dtype)
        self.tail = ModuleList()
        for depth, (low, high) in enumerate(itertools.pairwise(bounds), 1):
            width = int(in_features // div_value**depth)
            narrow = Linear(in_features, width, False, device, dtype)
            self.tail.append(Sequential(narrow, Linear(width, high - low, False, device, dtype)))

    def reset_parameters(self) -> None:
        for module in self.modules():
            if isinstance(module, Linear):
                module.reset_parameters()

    def forward(self, input_: Tensor, target_: Tensor) -> _ASMoutput:
        if target_.ndim > 1 or input_.shape[:-1] != target_.shape:
            raise RuntimeError(f"Expected one target per input row, but got sizes {input_.shape} and {target_.shape}")
        input, target = input_.reshape(-1, input_.shape[-1]), target_.reshape(-1)
        if ((target < 0) | (target >= self.n_classes)).any():
            raise RuntimeError(
                f"Target values should be in [0, {self.n_classes - 1}], "
                f"but values in range [{target.min().item()}, {target.max().item()}] were found."
            )
        head_target = target.clone()
        output = input.new_zeros(len(target))
        for cluster, (low, high) in enumerate(itertools.pairwise(self.cutoffs)):
            rows = ((low <= target) & (target < high)).nonzero().flatten()
            if len(rows):
                head_target[rows] = self.shortlist_size + cluster
                within = _log_probability(self.tail[cluster](input[rows]), target[rows] - low)
                output = output.index_copy(0, rows, within.to(output.dtype))
        output = output + _log_probability(self.head(input), head_target)
        return _ASMoutput(output.reshape(target_.shape), -output.mean())

    def log_prob(self, input: Tensor) -> Tensor:
        """The log-probability of every class."""
        shortlist, clusters = self.head(input).log_softmax(1).split([self.shortlist_size, self.n_clusters], 1)
        tails = [tail(input).log_softmax(1) + prior for tail, prior in zip(self.tail, clusters.split(1, 1))]
        return flow.cat([shortlist, *tails], 1)

    def predict(self, input: Tensor) -> Tensor:
        """The likeliest class. Clusters are scored only for the rows where one beats every frequent class."""
        best = self.head(input).argmax(1)
        unsure = best >= self.shortlist_size
        if unsure.any():
            best[unsure] = self.log_prob(input[unsure]).argmax(1)
        return best


def _log_probability(logits: Tensor, target: Tensor) -> Tensor:
    return logits.log_softmax(1).gather(1, target.unsqueeze(1)).squeeze(1)
