"""Read one batch from a dataset: the work that a loader does itself or hands to its workers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from flowcompat.utils.data.dataset import fetch_samples


@dataclass(eq=False)
class Fetcher:
    """Turns what the sampler yields into a collated batch."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    streams: bool  # the dataset is iterated, so a key says only how much to read
    batches: bool  # a key is a list of indices
    drop_last: bool
    _stream: Iterator[Any] | None = None

    def start_pass(self) -> None:
        """Rewind a streamed dataset."""
        if self.streams:
            self._stream = iter(self.dataset)

    def fetch(self, key: Any) -> Any:
        """The batch for `key`; raises StopIteration at the end of a stream."""
        if self.streams:
            return self.collate_fn(self._read(key))
        return self.collate_fn(fetch_samples(self.dataset, key) if self.batches else self.dataset[key])

    def _read(self, key: Any) -> Any:
        wanted = len(key) if self.batches else 1
        samples: list[Any] = []
        try:
            while self._stream is not None and len(samples) < wanted:
                samples.append(next(self._stream))
        except StopIteration:
            self._stream = None  # some streams start over when asked again
        if not samples or (self.drop_last and len(samples) < wanted):
            raise StopIteration
        return samples if self.batches else samples[0]
