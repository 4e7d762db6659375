import collections
import multiprocessing
import os
import random
import signal
import time

import numpy as np
import pytest
import torch

import flowcompat as flow
from flowcompat.utils.data import DataLoader, TensorDataset

Point = collections.namedtuple("Point", "x y")


def plain(value):
    """Batches of either engine, in a form that compares with `==`."""
    if isinstance(value, flow.Tensor | torch.Tensor):
        return str(value.dtype), value.tolist()
    if isinstance(value, dict):
        return type(value), {key: plain(member) for key, member in value.items()}
    return (type(value), [plain(member) for member in value]) if isinstance(value, list | tuple) else value


def assert_engines_agree(make, passes=2):
    """The batches are the same, and so is what is left of the random stream."""

    def run(engine):
        engine.manual_seed(3)
        iterable = make(engine, engine.utils.data)
        return [[plain(batch) for batch in iterable] for _ in range(passes)], engine.rand(1).item()

    assert run(flow) == run(torch)


def seeded(engine):
    return engine.Generator().manual_seed(5)


@pytest.mark.parametrize(
    "make",
    [
        lambda t, d: d.RandomSampler(range(7)),
        lambda t, d: d.RandomSampler(range(7), generator=seeded(t)),
        lambda t, d: d.RandomSampler(range(7), num_samples=17, generator=seeded(t)),
        lambda t, d: d.RandomSampler(range(7), replacement=True, num_samples=70),
        lambda t, d: d.SubsetRandomSampler([5, 9, 2, 7]),
        lambda t, d: d.WeightedRandomSampler([0.1, 3, 2, 0.5], 9),
        lambda t, d: d.WeightedRandomSampler([0.1, 3, 2, 0.5], 3, replacement=False),
        lambda t, d: d.BatchSampler(range(7), 3, drop_last=True),
        lambda t, d: d.DistributedSampler(range(10), 3, 2, seed=4),
        lambda t, d: d.DistributedSampler(range(10), 3, 1, drop_last=True),
        lambda t, d: d.DistributedSampler(range(2), 7, 5, shuffle=False),
        lambda t, d: [list(part) for part in d.random_split(range(11), [0.3, 0.3, 0.4])],
        lambda t, d: [list(part) for part in d.random_split(range(5), [2, 3], seeded(t))],
        lambda t, d: d.DataLoader(range(10), 3, shuffle=True),
        lambda t, d: d.DataLoader(range(10), 3, shuffle=True, drop_last=True, generator=seeded(t)),
        lambda t, d: d.DataLoader(range(10), batch_sampler=[[3, 1], [4]]),
        lambda t, d: d.DataLoader([{"a": np.ones(2), "b": (np.int8(1), "x")}], batch_size=None),
        lambda t, d: d.DataLoader(d.TensorDataset(t.rand(5, 2), t.arange(5)), 2),
        lambda t, d: d.DataLoader(d.Subset(d.ConcatDataset([range(3), [], range(9, 12)]), [-1, 3, 0]), 2),
        lambda t, d: d.DataLoader(d.StackDataset(a=range(3), b="xyz"), 2),
        lambda t, d: d.DataLoader(range(11), 2, shuffle=True, num_workers=2),
        lambda t, d: d.DataLoader(range(11), 2, shuffle=True, num_workers=2, persistent_workers=True),
        lambda t, d: d.DataLoader(d.TensorDataset(*t.rand(20, 3, 2)), None, num_workers=1),
    ],
)
def test_order_and_values(make):
    assert_engines_agree(make)


def test_collation():
    sample = {
        "numbers": [1, 2.5, True, np.float32(1), np.arange(2, dtype=np.int16)],
        "text": ("a", b"b"),
        "point": Point(1, collections.OrderedDict(z=2.0)),
    }
    assert_engines_agree(lambda t, d: [d.default_collate([sample, sample])])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("options", [{"batch_size": None}, {"batch_size": 2}, {"batch_size": 2, "drop_last": True}])
def test_streams(workers, options):
    def make(engine, data):
        class Uneven(data.IterableDataset):
            def __iter__(self):
                worker = data.get_worker_info()
                return iter(range(100, 109) if worker and worker.id else range(3))

        return data.DataLoader(Uneven() + Uneven(), num_workers=workers, persistent_workers=bool(workers), **options)

    assert_engines_agree(make)


def test_workers_are_seeded_as_torchs_are():
    def make(engine, data):
        def draws(_):
            worker = data.get_worker_info()
            return [worker.id, worker.seed, random.random(), np.random.rand(), engine.rand(1), engine.get_num_threads()]

        return data.DataLoader(range(4), num_workers=2, collate_fn=draws)

    assert_engines_agree(make)


@pytest.mark.parametrize(
    "action",
    [
        lambda d: d.DataLoader([1], num_workers=-1),
        lambda d: d.DataLoader([1], batch_size=0),
        lambda d: d.DataLoader([1], prefetch_factor=2),
        lambda d: d.DataLoader([1], persistent_workers=True),
        lambda d: d.DataLoader([1], shuffle=True, sampler=[0]),
        lambda d: d.DataLoader([1], batch_size=2, batch_sampler=[[0]]),
        lambda d: d.DataLoader([], shuffle=True),
        lambda d: d.DataLoader([1], num_workers=1, multiprocessing_context="other"),
        lambda d: setattr(d.DataLoader([1]), "batch_size", 2),
        lambda d: d.default_collate([[1], [1, 2]]),
        lambda d: d.default_collate([None]),
        lambda d: d.default_collate([np.array(["a"])]),
        lambda d: d.random_split(range(3), [1, 1]),
        lambda d: d.ConcatDataset([[1]])[1],
    ],
)
def test_errors(action):
    with pytest.raises((TypeError, ValueError, RuntimeError, IndexError)) as theirs:
        action(torch.utils.data)
    with pytest.raises(theirs.type):
        action(flow.utils.data)


def test_a_subset_subclass_sees_every_sample():
    class Doubled(flow.utils.data.Subset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)

    assert next(iter(DataLoader(Doubled(range(9), [1, 4]), 2))).tolist() == [2, 8]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_batches_arrive_in_shared_memory(method):
    rows = flow.arange(12.0).view(6, 2)
    batches = [batch for (batch,) in DataLoader(TensorDataset(rows), 2, num_workers=1, multiprocessing_context=method)]
    assert all(batch.is_shared() for batch in batches)
    assert flow.equal(flow.cat(batches), rows)
    assert not multiprocessing.active_children()


def test_kept_batches_hold_no_descriptors():
    before = len(os.listdir("/dev/fd"))
    kept = list(DataLoader(range(100), num_workers=1))
    assert len(os.listdir("/dev/fd")) - before < 10 < len(kept)


def test_a_row_travels_without_its_table():
    (row,) = next(iter(DataLoader(TensorDataset(flow.ones(50, 4)), None, num_workers=1)))
    assert row.untyped_storage().nbytes() == 16


def test_large_keys_and_replies_do_not_block_each_other():
    loader = DataLoader(range(400_000), 100_000, num_workers=1, collate_fn=list)
    assert [batch[0] for batch in loader] == [0, 100_000, 200_000, 300_000]


def test_persistent_workers_forget_an_abandoned_pass():
    loader = DataLoader(range(9), num_workers=2, persistent_workers=True, collate_fn=lambda it: (*it, os.getpid()))
    first = next(iter(loader))
    second = list(loader)
    assert second[0] == first
    assert [index for index, _ in second] == list(range(9))


def test_out_of_order():
    released = multiprocessing.Event()
    batches = iter(
        DataLoader(range(2), num_workers=2, in_order=False, collate_fn=lambda it: it[0] or released.wait() - 1)
    )
    assert next(batches) == 1
    released.set()
    assert list(batches) == [0]


def test_a_workers_exception_keeps_its_type_and_the_pass_goes_on():
    batches = iter(DataLoader({0: 5, 2: 6, 7: 7}, num_workers=1))
    assert next(batches) == 5
    with pytest.raises(KeyError, match=r"worker process 0\.\nOriginal Traceback"):
        next(batches)
    assert next(batches) == 6


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"collate_fn": lambda _: os.kill(os.getpid(), signal.SIGKILL)}, RuntimeError, "killed by signal"),
        ({"collate_fn": lambda _: os._exit(3)}, RuntimeError, "exit code 3"),
        ({"collate_fn": lambda _: time.sleep(60), "timeout": 0.1}, RuntimeError, "timed out"),
        ({"collate_fn": lambda _: (each for each in ())}, TypeError, "pickle"),
        ({"collate_fn": lambda _: b"\xff".decode()}, RuntimeError, "UnicodeDecodeError"),
        ({"worker_init_fn": lambda _: 1 / 0}, ZeroDivisionError, "worker process 0"),
    ],
)
def test_failures_are_errors_and_not_hangs(options, error, message):
    with pytest.raises(error, match=message):
        list(DataLoader(range(4), num_workers=1, **options))
