import weakref

import pytest
import torch.utils.checkpoint  # noqa: F401

import flowcompat
from flowcompat.utils.checkpoint import checkpoint
from tests.autograd.twins import leaf, like_torch, on_both

both_kinds = pytest.mark.parametrize("reentrant", [True, False])


@both_kinds
@like_torch
def test_dropout_is_replayed_and_the_stream_goes_on(t, reentrant):
    x, w = leaf(t, 4, 5), leaf(t, 5, 5)

    def block(x, factor):
        return t.nn.functional.dropout((x @ w).tanh(), 0.5) * factor, x.argmax()

    t.manual_seed(0)
    y, _ = t.utils.checkpoint.checkpoint(block, x, 2, use_reentrant=reentrant)
    between = t.rand(2)
    y.square().sum().backward()
    return x.grad, w.grad, between, t.rand(2)


@both_kinds
@like_torch
def test_nested_and_sequential(t, reentrant):
    api, x = t.utils.checkpoint, leaf(t, 3)

    def outer(x):
        return api.checkpoint(lambda y: y.sin() * y, x.exp(), use_reentrant=reentrant).cos()

    api.checkpoint_sequential([outer, t.tanh, outer, t.sigmoid, t.exp], 2, x, use_reentrant=reentrant).sum().backward()
    return x.grad


@both_kinds
@like_torch
def test_autocast_is_replayed(t, reentrant):
    x, seen = leaf(t, 2, 2, dtype="float32"), []

    def block(x):
        seen.append((x @ x).dtype is t.bfloat16)
        return (x @ x).sin()

    with t.autocast("cpu"):
        y = t.utils.checkpoint.checkpoint(block, x, use_reentrant=reentrant)
    y.sum().backward()
    return seen, t.is_autocast_enabled("cpu")


@like_torch
def test_keywords_grad_and_double_backward(t):
    x = leaf(t, 3)
    y = t.utils.checkpoint.checkpoint(lambda *, x: {"y": x.sin().exp()}, x=x, use_reentrant=False)["y"]
    (first,) = t.autograd.grad(y.sum(), x, create_graph=True)
    decorated = t.utils.checkpoint.checkpoint(use_reentrant=False)(lambda x, debug: x.sin() * debug)
    return first, t.autograd.grad(first.square().sum(), x), t.autograd.grad(decorated(x, debug=2).sum(), x)


@pytest.mark.parametrize("early_stop", [True, False])
@like_torch
def test_how_far_the_second_run_goes(t, early_stop):
    seen = []

    def block(x):
        seen.append("start")
        y = x.sin().exp()
        seen.append("end")
        return y

    t.utils.checkpoint.checkpoint(block, leaf(t, 2), use_reentrant=False, early_stop=early_stop).sum().backward()
    return seen


@on_both
def test_mistakes(t):
    api, x, sizes = t.utils.checkpoint, leaf(t, 4), iter([2, 3])
    with pytest.raises(api.CheckpointError, match="different metadata"):
        api.checkpoint(lambda x: x[: next(sizes)].sin(), x, use_reentrant=False).sum().backward()
    with pytest.raises(RuntimeError, match="use_reentrant=True"):
        t.autograd.grad(api.checkpoint(t.sin, x, use_reentrant=True).sum(), x)


def test_a_saved_tensor_that_changes_is_noticed():
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        checkpoint(lambda x: x.exp().add_(1).sin(), leaf(flowcompat, 3), use_reentrant=False).sum().backward()


@both_kinds
@pytest.mark.usefixtures("no_collector")
def test_nothing_inside_is_kept(reentrant):
    storages = []

    def block(x):
        inner = x.exp()
        storages.append(weakref.ref(inner.untyped_storage()))
        return inner.sin()

    argument = leaf(flowcompat, 3) * 2
    storages.append(weakref.ref(argument.untyped_storage()))
    loss = checkpoint(block, argument, use_reentrant=reentrant).sum()
    del argument
    assert [storage() is not None for storage in storages] == [True, False]
    loss.backward()
    assert [storage() for storage in storages] == [None] * 3
