import operator
import os
import time

import pytest

import flowcompat as flow
from flowcompat import multiprocessing as mp


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_writes_to_a_shared_tensor(method):
    tensor = flow.zeros(2, 3)
    column = tensor[:, 1]
    assert tensor.share_memory_().is_shared()
    child = mp.get_context(method).Process(target=operator.setitem, args=(column, 1, 7.0))
    child.start()
    child.join()
    assert tensor.tolist() == [[0, 0, 0], [0, 7, 0]]


def test_a_queue_shares_what_is_put_in_it():
    there, back = mp.Queue(), mp.Queue()

    def double():
        tensor, parameter = there.get()
        tensor.mul_(2)
        back.put(type(parameter).__name__)

    child = mp.get_context("fork").Process(target=double)
    child.start()
    tensor = flow.arange(3)
    there.put((tensor, flow.nn.Parameter(flow.ones(1))))
    assert back.get() == "Parameter"
    child.join()
    assert tensor.tolist() == [0, 2, 4]


def test_history_cannot_be_sent():
    ours, _ = mp.Pipe()
    with pytest.raises(RuntimeError, match="non-leaf"):
        ours.send(flow.ones(1, requires_grad=True) * 2)


def test_spawn_runs_each_index():
    results = flow.zeros(3).share_memory_()
    mp.spawn(lambda index, value: results[index].fill_(index + value), (10,), nprocs=3, start_method="fork")
    assert results.tolist() == [10, 11, 12]


@pytest.mark.parametrize(
    ("failure", "error", "message"),
    [
        (lambda: {}["x" * 100_000], mp.ProcessRaisedException, "KeyError"),
        (lambda: os._exit(4), mp.ProcessExitedException, "exit code 4"),
        (lambda: os.kill(os.getpid(), 9), mp.ProcessExitedException, "SIGKILL"),
    ],
)
def test_spawn_reports_a_failure_and_stops_the_rest(failure, error, message):
    group = mp.spawn(lambda index: failure() if index else time.sleep(60), nprocs=2, join=False, start_method="fork")
    with pytest.raises(error, match=message) as caught:
        while not group.join():
            pass
    assert caught.value.error_index == 1
    assert not any(process.is_alive() for process in group.processes)
