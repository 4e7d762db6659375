import concurrent.futures
import gc
import weakref

import pytest

import flowcompat
from tests.autograd.twins import leaf, like_torch, noise, on_both


@like_torch
def test_diamond_broadcast_and_promotion(t):
    x, y = leaf(t, 3, 1, dtype="float32"), leaf(t, 4)
    shared = x * y
    (shared.sin() + shared * shared + x).sum().backward()
    return x.grad, y.grad


@like_torch
def test_order_of_hooks(t):
    seen, x = [], leaf(t, 2)
    y = x * 2
    y.retain_grad()
    y.register_hook(lambda grad: seen.append("tensor") or grad * 3)
    y.grad_fn.register_prehook(lambda grads: seen.append("before node") or (grads[0] + 1,))
    y.grad_fn.register_hook(lambda results, grads: seen.append(("after node", results[0], grads[0])))
    x.register_hook(lambda grad: seen.append("leaf") or grad + 10)
    x.register_post_accumulate_grad_hook(lambda tensor: seen.append(("accumulated", tensor.grad.clone())))
    x.register_hook(lambda grad: seen.append("removed")).remove()
    y.sum().backward()
    return seen, y.grad, x.grad


@like_torch
def test_later_branches_run_first(t):
    seen, x = [], leaf(t, 2)
    branches = [x * factor for factor in range(4)]
    for place, branch in enumerate(branches):
        branch.register_hook(lambda grad, place=place: seen.append(place))
    (branches[2] + branches[0] + branches[3] + branches[1]).sum().backward()
    return seen


@like_torch
def test_hooks_follow_the_value_across_an_inplace_write(t):
    seen, x = [], leaf(t, 2)
    y = x * 1
    y.register_hook(lambda grad: seen.append(("old", grad.clone())))
    y.retain_grad()
    y.mul_(5)
    y.register_hook(lambda grad: seen.append(("new", grad.clone())))
    y.sum().backward()
    return seen, y.grad


@like_torch
def test_grad_runs_hooks_but_leaves_leaves_alone(t):
    seen, x = [], leaf(t, 2)
    y = x * 2
    y.retain_grad()
    x.register_hook(lambda grad: grad * 7)
    x.register_post_accumulate_grad_hook(lambda tensor: seen.append("accumulated"))
    return t.autograd.grad(y.exp().sum(), [x, y]), x.grad, y.grad, seen


@like_torch
def test_retain_grad_on_a_leaf_changes_nothing(t):
    x = leaf(t, 2)
    x.retain_grad()
    (x * 2).sum().backward()
    return x.grad, x.retains_grad


@like_torch
def test_backward_with_inputs(t):
    x, y = leaf(t, 2), leaf(t, 2, seed=1)
    middle = x * 3
    (middle * y).sum().backward(inputs=[y, middle])
    return x.grad, y.grad, middle.grad


@like_torch
def test_several_roots_one_of_which_feeds_another(t):
    x = leaf(t, 2)
    y = x.exp()
    t.autograd.backward([y, y * y, x], [noise(t, 2, seed=n) for n in range(3)])
    return x.grad


@like_torch
def test_options_of_grad(t):
    x, unused = leaf(t, 3), leaf(t, 2)
    grad = t.autograd.grad
    return (
        grad(x.sum(), [x, unused], allow_unused=True),
        grad(x.sum(), [x, unused], materialize_grads=True),
        grad(x.sin(), x, noise(t, 4, 3), is_grads_batched=True),
        grad(x.sin().sum(), {"x": x}),
        grad(x.sin().sum(), [x, x]),
    )


@like_torch
def test_gradient_edges(t):
    x = leaf(t, 3)
    y = x * 2
    before = t.autograd.graph.get_gradient_edge(y)
    y.mul_(3)
    return t.autograd.grad(t.autograd.graph.get_gradient_edge(y), [before, x], noise(t, 3))


def _write_slice(t, x, w):
    y = x * 1
    y[1:, ::2] *= w[0]
    return y


def _write_then_read_sibling(t, x, w):
    y = x * 1
    column, row = y[:, 0], y[1]
    row.mul_(w).sin_()
    return column * 2


def _fill_constant_base(t, x, w):
    y = t.zeros(3, 4, dtype=t.float64)
    earlier = y.t()
    y[0] = w
    y[2].add_(x[1])
    return earlier * x.t()


def _write_transposed_base(t, x, w):
    y = x.t().clone()
    y.t()[1].copy_(w.exp())
    return y * y


def _write_base_after_view(t, x, w):
    y = x * 1
    view = y.view(2, 6)[1]
    y.mul_(w)
    return view.exp()


def _write_offset_base(t, x, w):
    y = t.zeros(5, 4, dtype=t.float64)[2:].detach()
    y[1].add_(w)
    return y * x


def _write_parts_of_complex(t, x, w):
    z = t.complex(x, x * w)
    z.imag.mul_(3)
    return z.abs()


def _overlapping_windows(t, x, w):
    y = x * w
    windows = y.unfold(1, 2, 1)
    y[0].zero_()
    return windows.sin()


@pytest.mark.parametrize(
    "change",
    [
        *(_write_slice, _write_then_read_sibling, _fill_constant_base, _write_transposed_base),
        *(_write_base_after_view, _write_offset_base, _write_parts_of_complex, _overlapping_windows),
    ],
)
@like_torch
def test_inplace_writes_through_views(t, change):
    x, w = leaf(t, 3, 4), leaf(t, 4)
    result = change(t, x, w)
    first = t.autograd.grad(result.square().sum(), [x, w], create_graph=True)
    return result, first, t.autograd.grad(sum(each.square().sum() for each in first), [x, w])


@like_torch
def test_third_derivative(t):
    x = leaf(t, 3)
    y = (x.tanh() * x.exp()).sum()
    for _ in range(3):
        (slope,) = t.autograd.grad(y, x, create_graph=True)
        y = slope.square().sum()
    return slope


@like_torch
def test_create_graph_through_dot_grad(t):
    x = leaf(t, 3)
    x.pow(3).sum().backward(create_graph=True)
    x.sin().sum().backward(create_graph=True)
    return t.autograd.grad(x.grad.sum(), x)


@like_torch
def test_names_and_next_functions(t):
    def walk(node):
        return node and (type(node).__name__, node.name(), [(walk(each), n) for each, n in node.next_functions])

    x, w = leaf(t, 2, 3), leaf(t, 4, 3)
    y = (x @ w.t() + noise(t, 4)).relu()
    y[0].exp_()
    return walk(t.cat([y.unbind(1)[2], x.view(-1)]).sum().grad_fn)


@like_torch
def test_accumulation_never_aliases(t):
    x, y, z, seed = leaf(t, 3), leaf(t, 3), leaf(t, 1, 3), noise(t, 3)
    kept = []
    z.register_hook(kept.append)
    (x + y + z.view(3)).backward(seed)
    x.grad.mul_(2)
    z.grad.mul_(3)
    (x + y).backward(seed)
    return x.grad, y.grad, z.grad, seed, kept


@like_torch
def test_gradient_has_the_leafs_strides_and_keeps_its_identity(t):
    x = noise(t, 3, 4).t().requires_grad_()
    x.sum().backward()
    first = x.grad
    (x * 2).sum().backward()
    return x.grad, x.grad.stride(), x.grad is first


@like_torch
def test_callbacks_run_after_the_pass(t):
    seen, x = [], leaf(t, 2)
    y = x * 2
    y.register_hook(lambda grad: t.autograd.Variable._execution_engine.queue_callback(lambda: seen.append(x.grad)))
    y.sum().backward()
    return seen


@pytest.mark.parametrize("mode", ["all", "any"])
@like_torch
def test_multi_grad_hook(t, mode):
    seen, a, b = [], leaf(t, 2), leaf(t, 2, seed=1)
    c, d = a * b, a + b
    handle = t.autograd.graph.register_multi_grad_hook([a, b, c, d], seen.append, mode=mode)
    c.sum().backward(retain_graph=True)
    c.sum().backward(inputs=[a], retain_graph=True)
    handle.remove()
    c.sum().backward()
    return seen


@like_torch
def test_saved_tensors_hooks(t):
    shelf, x = [], leaf(t, 3)
    with t.autograd.graph.saved_tensors_hooks(
        lambda kept: shelf.append(kept.detach()) or len(shelf), lambda n: shelf[n - 1] * 2
    ):
        y = (x * x.exp()).sum()
    with t.autograd.graph.save_on_cpu():
        z = x.sin().sum()
    (first,) = t.autograd.grad(y + z, x, create_graph=True)
    return len(shelf), first, t.autograd.grad(first.sum(), x)


@like_torch
def test_variable(t):
    made = t.autograd.Variable(leaf(t, 2) * 2, requires_grad=True)
    return made, made.is_leaf, isinstance(noise(t, 1), t.autograd.Variable), isinstance(1, t.autograd.Variable)


@like_torch
def test_grad_modes(t):
    x, seen = leaf(t, 1), []

    @t.no_grad()
    def generate():
        yield (x * 2).requires_grad
        with t.enable_grad():
            yield (x * 2).requires_grad

    for inside in generate():
        seen += [inside, t.is_grad_enabled()]
    with t.set_grad_enabled(False):
        seen += [(x * 2).requires_grad, x.view(1).requires_grad]
    with t.inference_mode():
        seen.append((x * 2).requires_grad)
    return seen, t.is_grad_enabled()


def _twice(t, x):
    y = x.exp().sum()
    y.backward()
    y.backward()


def _saved_then_changed(t, x):
    y = x.exp()
    y[0] += 1
    y.sum().backward()


def _changed_through_detach(t, x):
    y = x.sin()
    x.detach().zero_()
    y.sum().backward()


def _view_from_no_grad(t, x):
    y = x * 1
    with t.no_grad():
        view = y[0]
    view.mul_(2)


def _bad_hook(t, x):
    x.register_hook(lambda grad: grad[:1])
    x.sum().backward()


@on_both
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (_twice, "second time"),
        (_saved_then_changed, "modified by an inplace operation"),
        (_changed_through_detach, "modified by an inplace operation"),
        (_view_from_no_grad, "no_grad mode"),
        (_bad_hook, "has changed the size"),
        (lambda t, x: x.add_(1), "leaf Variable that requires grad"),
        (lambda t, x: x[0].add_(1), "view of a leaf Variable"),
        (lambda t, x: (x * 1).unbind()[0].add_(1), "multiple views"),
        (lambda t, x: (x * 1).backward(), "only for scalar outputs"),
        (lambda t, x: (x * 1).backward(t.ones(2)), "Mismatch in shape"),
        (lambda t, x: x.detach().sum().backward(), "does not require grad"),
        (lambda t, x: t.autograd.grad(x.sum(), leaf(t, 1)), "not have been used"),
        (lambda t, x: t.autograd.grad(x.sum(), x.detach()), "does not require grad"),
        (lambda t, x: x.sum().backward(inputs=[]), "cannot be empty"),
        (lambda t, x: t.autograd.Variable._execution_engine.queue_callback(print), "during backward"),
    ],
)
def test_mistakes(t, mistake, words):
    with pytest.raises(RuntimeError, match=words):
        mistake(t, leaf(t, 3))
    assert t.is_grad_enabled()


@on_both
@pytest.mark.filterwarnings("ignore:Anomaly")
def test_anomaly_detection_names_the_forward_call(t):
    x = t.zeros(1, requires_grad=True)
    with t.autograd.detect_anomaly(check_nan=False):
        (x.sqrt() * 0).backward()
    with (
        t.autograd.detect_anomaly(),
        pytest.warns(UserWarning, match=r"x\.sqrt\(\)"),
        pytest.raises(RuntimeError, match="'SqrtBackward0' returned nan"),
    ):
        (x.sqrt() * 0).backward()
    assert not t.is_anomaly_enabled()


def test_threads_share_a_leaf_but_not_grad_mode():
    x = flowcompat.ones(50_000, requires_grad=True)

    def work(_):
        for _ in range(20):
            (x * 2).sum().backward()

    with flowcompat.no_grad(), concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert (x.grad == 160).all()


def test_a_gradient_that_nobody_else_holds_is_not_copied():
    x, addresses = leaf(flowcompat, 3), []
    x.register_hook(lambda grad: addresses.append(grad.data_ptr()))
    x.sin().sum().backward()
    assert addresses == [x.grad.data_ptr()]


def test_a_long_chain_runs_and_is_freed():
    x = y = flowcompat.ones(1, requires_grad=True)
    for _ in range(20_000):
        y = y + 1
    y.backward()
    first = weakref.ref(y.grad_fn)
    del y
    assert x.grad.item() == 1
    assert first() is None


@pytest.mark.usefixtures("no_collector")
def test_saved_tensors_go_as_backward_passes_them():
    x, alive = leaf(flowcompat, 4), []
    early = x.exp()
    late = early.sin().exp()
    loss = late.cos().sum()
    storages = [weakref.ref(each.untyped_storage()) for each in (early, late)]
    early.register_hook(lambda grad: alive.extend(storage() is not None for storage in storages))
    del early, late
    loss.backward()
    assert alive == [True, False]
    assert storages[0]() is None


@pytest.mark.usefixtures("no_collector")
def test_a_training_step_leaves_no_cycles():
    def step():
        y = flowcompat.nn.functional.layer_norm(leaf(flowcompat, 2, 4), (4,)).softmax(-1) * 1
        y[0].mul_(y[1].clone()).tanh_()
        y.retain_grad()
        y.sum().backward(retain_graph=True)

    step()
    gc.collect()
    step()
    assert gc.collect() == 0
