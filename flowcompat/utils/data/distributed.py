"""The sampler that gives each process of a job its share of a dataset."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

import flowcompat as flow
from flowcompat.utils.data.sampler import Sampler, batch_count

__all__ = ["DistributedSampler"]


class DistributedSampler(Sampler[int]):
    """Every `num_replicas`-th index of an order that all ranks agree on, padded or cut to equal shares."""

    def __init__(
        self,
        dataset: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        if (num_replicas is None or rank is None) and not flow.distributed.is_available():
            raise RuntimeError("Requires distributed package to be available, or both num_replicas and rank")
        self.num_replicas = flow.distributed.get_world_size() if num_replicas is None else num_replicas
        self.rank = flow.distributed.get_rank() if rank is None else rank
        if not 0 <= self.rank < self.num_replicas:
            raise ValueError(f"Invalid rank {self.rank}, rank should be in the interval [0, {self.num_replicas - 1}]")
        self.dataset, self.shuffle, self.seed, self.drop_last = dataset, shuffle, seed, drop_last
        self.epoch = 0
        self.num_samples = batch_count(len(dataset), self.num_replicas, drop_last)
        self.total_size = self.num_samples * self.num_replicas

    def __iter__(self) -> Iterator[int]:
        if self.shuffle:
            generator = flow.Generator().manual_seed(self.seed + self.epoch)
            order = flow.randperm(len(self.dataset), generator=generator, device="cpu").numpy()
        else:
            order = np.arange(len(self.dataset))
        return iter(np.resize(order, self.total_size)[self.rank :: self.num_replicas].tolist())

    def __len__(self) -> int:
        return self.num_samples

    def set_epoch(self, epoch: int) -> None:
        """Choose the shuffle for the next pass."""
        self.epoch = epoch
