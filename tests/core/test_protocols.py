"""Tensors among other Python objects: subclasses, modes, numpy, copies and storages."""

import copy
import gc
import pickle
import threading

import numpy as np
import pytest
import torch

import flowcompat as flow
from flowcompat._core.state import interception
from flowcompat.overrides import TorchFunctionMode


class Tagged(flow.Tensor):
    pass


class Recorder(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **kwargs)


def test_results_keep_the_subclass_and_the_gradient():
    leaf = flow.ones(2, 3, requires_grad=True)
    tagged = leaf.as_subclass(Tagged)
    for result in (tagged + 1, 2 * tagged, tagged.T, tagged.max(1).values, flow.cat([leaf, tagged]), tagged[0]):
        assert type(result) is Tagged
    (tagged * 3).sum().backward()
    assert leaf.grad.tolist() == [[3] * 3] * 2


def test_calls_are_checked_only_while_a_subclass_instance_lives():
    gc.collect()
    before, tagged = len(interception.holds), flow.ones(1).as_subclass(Tagged)
    assert len(interception.holds) == before + 1
    del tagged
    assert len(interception.holds) == before


def test_a_mode_sees_public_calls_once_and_only_on_its_thread():
    x = flow.ones(2, 4)
    with Recorder() as mode:
        flow.nn.functional.glu(x)
        x + x
        thread = threading.Thread(target=x.exp)
        thread.start()
        thread.join()
    assert mode.seen == [flow.nn.functional.glu, flow.add]


def test_an_object_that_is_no_tensor_can_override():
    class Duck:
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func.__name__

    assert (flow.exp(Duck()), flow.ones(1) * Duck(), flow.mm(flow.ones(1, 1), Duck())) == ("exp", "mul", "mm")


def test_the_engines_refuse_each_other():
    ours, theirs = flow.ones(2, 2), torch.ones(2, 2)
    for action in (
        lambda: ours + theirs,
        lambda: ours.mm(theirs),
        lambda: torch.add(theirs, ours),
        lambda: torch.exp(ours),
    ):
        with pytest.raises(TypeError, match="real PyTorch and flowcompat"):
            action()


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match=r"mm\(\): argument 'mat2' must be Tensor, not list"):
        flow.mm(flow.ones(1, 1), [[1]])
    with pytest.raises(TypeError, match="unexpected keyword argument 'colour'"):
        flow.ones(1).clone(colour=1)
    assert flow.ones(2, 3).sum(axis=0, keepdims=True).shape == (1, 3)


def test_numpy_settings_are_neither_used_nor_changed():
    with np.errstate(all="raise"):
        assert (flow.ones(1) / 0).item() == float("inf")
        assert np.geterr()["divide"] == "raise"


def test_memory_is_shared_with_numpy_and_dlpack():
    array = np.arange(12.0).reshape(3, 4)
    for tensor in (flow.from_numpy(array[:, ::2]), flow.from_dlpack(array[:, ::2])):
        assert tensor.stride() == (4, 2)
        for back in (tensor.numpy(), np.asarray(tensor), np.from_dlpack(tensor)):
            assert np.shares_memory(back, array)
    with pytest.raises(ValueError, match="negative"):
        flow.from_numpy(array[::-1])
    with pytest.raises(RuntimeError, match="requires grad"):
        flow.ones(1, requires_grad=True).numpy()


def test_read_only_memory_is_never_written():
    with pytest.warns(UserWarning, match="not writable"):
        tensor = flow.frombuffer(bytes(1 << 20), dtype=flow.float32)
    with pytest.raises(RuntimeError, match="read-only"):
        tensor.add_(1)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_keep_ties_classes_and_attributes(duplicate):
    weight = flow.nn.Parameter(flow.zeros(2, 3))
    weight.note = "kept"
    first, same, row = duplicate([weight, weight, weight.detach()[1]])
    row.fill_(1)
    assert first is same
    assert (type(first), first.requires_grad, first.note) == (flow.nn.Parameter, True, "kept")
    assert (first.sum().item(), weight.sum().item()) == (3, 0)


def test_functions_pickle_by_name():
    for function in (flow.exp, flow.nn.functional.relu, flow.Tensor.view, flow.Tensor.add_):
        assert pickle.loads(pickle.dumps(function)) is function


def test_views_follow_a_storage_that_moves():
    base = flow.arange(4.0)
    view = base[1:3]
    base.resize_(1 << 16)
    base[1] = 9
    assert view.tolist() == [9, 2]


def test_a_tensor_whose_storage_shrank_raises_until_it_grows_back():
    tensor = flow.ones(1 << 16)
    tensor.untyped_storage().resize_(0)
    for action in (tensor.sum, tensor.exp, tensor.clone, tensor.numpy, lambda: tensor[1], lambda: tensor @ tensor):
        with pytest.raises(RuntimeError, match="resized"):
            action()
    tensor.untyped_storage().resize_(4 << 16)
    assert tensor.fill_(2).mean().item() == 2


def test_writes_through_data_leave_the_version_alone():
    tensor = flow.ones(3)
    tensor.data.add_(1)
    assert tensor._version == 0
    tensor[:1].detach().add_(1)
    assert tensor._version == 1


def test_legacy_classes_stand_for_dtypes():
    assert isinstance(flow.ones(1).char(), flow.CharTensor)
    assert not isinstance(flow.ones(1), flow.ShortTensor)
    assert flow.ShortTensor([1, 2]).type(flow.DoubleTensor).type() == "torch.DoubleTensor"
