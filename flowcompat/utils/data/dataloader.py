"""DataLoader, and its iterators with and without worker processes."""

from __future__ import annotations

import collections
import itertools
import multiprocessing
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import flowcompat as flow
from flowcompat.utils.data._utils.collate import default_collate, default_convert
from flowcompat.utils.data._utils.fetch import Fetcher
from flowcompat.utils.data._utils.pin_memory import pin_memory
from flowcompat.utils.data._utils.pool import Pool, Worker
from flowcompat.utils.data._utils.worker import Failure, Signal, get_worker_info
from flowcompat.utils.data.dataset import Dataset, IterableDataset
from flowcompat.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    batch_count,
    draw_seed,
)

__all__ = ["DataLoader", "Dataset", "Sampler", "default_collate", "default_convert", "get_worker_info"]

T_co = TypeVar("T_co", covariant=True)
_collate_fn_t = Callable[[list[Any]], Any]
_worker_init_fn_t = Callable[[int], None]

# Other attributes are derived from these, so changing one later would have no effect or half of one.
_FIXED = frozenset({"batch_size", "batch_sampler", "sampler", "drop_last", "dataset", "persistent_workers"})


class _DatasetKind:
    Map = 0
    Iterable = 1


class _InfiniteConstantSampler(Sampler[None]):
    def __iter__(self) -> Iterator[None]:
        return itertools.repeat(None)


def _refuse(conflicts: dict[str, Any]) -> None:
    for message, applies in conflicts.items():
        if applies:
            raise ValueError(message)


class DataLoader(Generic[T_co]):
    """Iterates over a dataset in collated batches, optionally prepared ahead by worker processes."""

    __initialized = False

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: _collate_fn_t | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: _worker_init_fn_t | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        streams = isinstance(dataset, IterableDataset)
        has_sampler, has_batch_sampler = sampler is not None, batch_sampler is not None
        unspecified = "DataLoader with IterableDataset: expected unspecified"
        _refuse(
            {
                f"num_workers option should be non-negative, but got {num_workers}": num_workers < 0,
                f"timeout option should be non-negative, but got {timeout}": timeout < 0,
                "prefetch_factor option needs num_workers > 0": prefetch_factor is not None and not num_workers,
                "prefetch_factor option should be positive": prefetch_factor is not None and prefetch_factor <= 0,
                "persistent_workers option needs num_workers > 0": persistent_workers and not num_workers,
                f"{unspecified} shuffle option": streams and shuffle,
                f"{unspecified} sampler option": streams and has_sampler,
                f"{unspecified} batch_sampler option": streams and has_batch_sampler,
                "sampler option is mutually exclusive with shuffle": has_sampler and shuffle,
                "batch_sampler option is mutually exclusive with batch_size, shuffle, sampler, and drop_last": (
                    has_batch_sampler and (batch_size != 1 or shuffle or has_sampler or drop_last)
                ),
                "batch_size=None option disables auto-batching and is mutually exclusive with drop_last": (
                    batch_size is None and drop_last
                ),
            }
        )
        if streams:
            sampler = _InfiniteConstantSampler()
        elif not has_sampler:
            sampler = RandomSampler(dataset, generator=generator) if shuffle else SequentialSampler(dataset)
        if has_batch_sampler:
            batch_size = None
        elif batch_size is not None:
            batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        if collate_fn is None:
            collate_fn = default_convert if batch_sampler is None else default_collate

        self.dataset, self.sampler, self.batch_sampler = dataset, sampler, batch_sampler
        self.batch_size, self.drop_last, self.collate_fn = batch_size, drop_last, collate_fn
        self.generator, self.pin_memory, self.pin_memory_device = generator, pin_memory, pin_memory_device
        self.num_workers, self.worker_init_fn, self.timeout = num_workers, worker_init_fn, timeout
        self.persistent_workers, self.in_order = persistent_workers, in_order
        self.prefetch_factor = (prefetch_factor or 2) if num_workers else None
        self.multiprocessing_context = multiprocessing_context
        self._dataset_kind = _DatasetKind.Iterable if streams else _DatasetKind.Map
        self._iterator: _BaseDataLoaderIter | None = None
        self.__initialized = True

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and self.__initialized:
            raise ValueError(f"{name} attribute should not be set after {type(self).__name__} is initialized")
        super().__setattr__(name, value)

    @property
    def multiprocessing_context(self) -> Any:
        """The context that starts the workers, or None for Python's default; may be set by name."""
        return self.__multiprocessing_context

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        if context is not None and not self.num_workers:
            raise ValueError("multiprocessing_context can only be used with multi-process loading (num_workers > 0)")
        if isinstance(context, str):
            context = multiprocessing.get_context(context)
        if not isinstance(context, multiprocessing.context.BaseContext | None):
            raise TypeError(f"multiprocessing_context option should be a context or a start method, not {context!r}")
        self.__multiprocessing_context = context

    @property
    def _auto_collation(self) -> bool:
        return self.batch_sampler is not None

    @property
    def _index_sampler(self) -> Any:
        return self.batch_sampler if self._auto_collation else self.sampler

    def _get_iterator(self) -> _BaseDataLoaderIter:
        return _MultiProcessingDataLoaderIter(self) if self.num_workers else _SingleProcessDataLoaderIter(self)

    def __iter__(self) -> _BaseDataLoaderIter:
        if not (self.persistent_workers and self.num_workers):
            return self._get_iterator()
        if self._iterator is None:
            self._iterator = self._get_iterator()
        else:
            self._iterator._reset(self)
        return self._iterator

    def __len__(self) -> int:
        if self._dataset_kind == _DatasetKind.Map:
            return len(self._index_sampler)
        return batch_count(len(self.dataset), self.batch_size or 1, self.drop_last)


class _BaseDataLoaderIter:
    def __init__(self, loader: DataLoader[Any]) -> None:
        streams = loader._dataset_kind == _DatasetKind.Iterable
        self._fetcher = Fetcher(loader.dataset, loader.collate_fn, streams, loader._auto_collation, loader.drop_last)
        self._index_sampler = loader._index_sampler
        self._sampler_iter = iter(self._index_sampler)
        self._base_seed = draw_seed(loader.generator)  # drawn without workers too: the seeded order depends on it
        self._num_yielded = 0
        self._pin_memory = loader.pin_memory and flow.cuda.is_available()
        if loader.pin_memory and not self._pin_memory:
            warnings.warn("'pin_memory' argument is set as true but no accelerator is found", stacklevel=2)

    def _reset(self, loader: DataLoader[Any]) -> None:
        self._sampler_iter = iter(self._index_sampler)
        self._num_yielded = 0

    def _next_data(self) -> Any:
        raise NotImplementedError

    def __iter__(self) -> _BaseDataLoaderIter:
        return self

    def __next__(self) -> Any:
        batch = self._next_data()
        self._num_yielded += 1
        return pin_memory(batch) if self._pin_memory else batch

    def __len__(self) -> int:
        return len(self._index_sampler)

    def __getstate__(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} cannot be pickled")


class _SingleProcessDataLoaderIter(_BaseDataLoaderIter):
    def __init__(self, loader: DataLoader[Any]) -> None:
        if loader.timeout:
            raise AssertionError("timeout option needs num_workers > 0")
        super().__init__(loader)
        self._fetcher.start_pass()

    def _next_data(self) -> Any:
        return self._fetcher.fetch(next(self._sampler_iter))


class _MultiProcessingDataLoaderIter(_BaseDataLoaderIter):
    """Deals keys to the workers in turn, and gives a worker its next key when one of its batches is taken."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self._timeout, self._in_order, self._persistent = loader.timeout, loader.in_order, loader.persistent_workers
        self._due: collections.deque[Worker] = collections.deque()  # who has each outstanding key, oldest first
        self._pool = self._start_pool(loader)
        self._reset(loader)

    def _start_pool(self, loader: DataLoader[Any]) -> Pool:
        context = loader.multiprocessing_context or multiprocessing.get_context()
        return Pool(context, self._fetcher, loader.num_workers, self._base_seed, loader.worker_init_fn)

    @property
    def _workers(self) -> list[Any]:
        return [worker.process for worker in self._pool.workers]

    def _shutdown_workers(self) -> None:
        self._due.clear()
        self._pool.close()

    def _reset(self, loader: DataLoader[Any]) -> None:
        super()._reset(loader)
        if not self._pool.workers:  # persistent workers that an error or Ctrl-C ended
            self._pool = self._start_pool(loader)
        self._due.clear()
        self._pool.start_pass()
        for worker in self._pool.workers * (loader.prefetch_factor or 2):
            self._request(worker)

    def _request(self, worker: Worker) -> None:
        for key in itertools.islice(self._sampler_iter, 1):
            self._pool.request(worker, key)
            self._due.append(worker)

    def _next_data(self) -> Any:
        while self._due:
            if not self._pool.workers:
                raise RuntimeError("This DataLoader iterator lost its workers to an earlier error; make a new one")
            worker = self._pool.collect([self._due[0]] if self._in_order else list(self._due), self._timeout)
            self._due.remove(worker)
            reply = worker.replies.popleft().open()
            if reply is Signal.EXHAUSTED:
                continue
            self._request(worker)
            if isinstance(reply, Failure):
                raise reply.exception()
            return reply
        if not self._persistent:
            self._shutdown_workers()
        raise StopIteration
