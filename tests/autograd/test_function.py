import weakref

import numpy as np
import pytest

import flowcompat
import flowcompat.utils.dlpack
from tests.autograd.twins import leaf, like_torch, noise, on_both


def define(t, forward, backward=None, **more):
    members = {"forward": forward, **({"backward": backward} if backward else {}), **more}
    return type("Custom", (t.autograd.Function,), {name: staticmethod(member) for name, member in members.items()})


def exponential(t, wrap=lambda backward: backward):
    def forward(ctx, x):
        result = x.exp()
        ctx.save_for_backward(result)
        return result

    return define(t, forward, wrap(lambda ctx, grad: grad * ctx.saved_tensors[0]))


@like_torch
def test_double_backward_through_a_saved_output(t):
    x = leaf(t, 3)
    y = exponential(t).apply(x)
    (first,) = t.autograd.grad(y.square().sum(), x, create_graph=True)
    return y.grad_fn.name(), y.grad_fn.saved_tensors, first, t.autograd.grad(first.sum(), x)


@like_torch
def test_setup_context_sees_defaults_and_keywords(t):
    def setup_context(ctx, inputs, output):
        ctx.order = ctx.edges = ctx.zeros = inputs[1] * inputs[2]

    scale = define(
        t, lambda x, a=2, b=3: x * a * b, lambda ctx, g: (g * ctx.order, None, None), setup_context=setup_context
    )
    x = leaf(t, 2)
    return t.autograd.grad((scale.apply(x) + scale.apply(x, b=5)).sum(), x)


@pytest.mark.parametrize("materialize", [True, False])
@like_torch
def test_several_outputs(t, materialize):
    seen = []

    def forward(ctx, x, constant, factor):
        ctx.set_materialize_grads(materialize)
        mask = x.sign()
        ctx.mark_non_differentiable(mask)
        return x * factor, x + 1, mask, x.argmax(), "text"

    def backward(ctx, *grads):
        seen.append((ctx.needs_input_grad, grads))
        return grads[0] * 2, grads[0], None, None

    x = leaf(t, 3)
    outputs = define(t, forward, backward).apply(x, noise(t, 3), 2)
    outputs[0].sum().backward()
    return seen, x.grad, [each.requires_grad for each in outputs[:4]], outputs[4]


@pytest.mark.parametrize("through_view", [True, False])
@like_torch
def test_mark_dirty(t, through_view):
    def forward(ctx, x):
        ctx.mark_dirty(x.exp_())
        ctx.save_for_backward(x)
        return x

    x = leaf(t, 2, 3)
    y = x * 1
    target = y[1] if through_view else y
    same = define(t, forward, lambda ctx, grad: grad * ctx.saved_tensors[0]).apply(target) is target
    y.square().sum().backward()
    return same, y, x.grad


@pytest.mark.parametrize("forward", [lambda ctx, x: x, lambda ctx, x: x.view_as(x), lambda ctx, x: x.detach()])
@like_torch
def test_gradient_reversal(t, forward):
    x = leaf(t, 3)
    y = define(t, forward, lambda ctx, grad: -grad).apply(x)
    (y * 2 + x * 5).sum().backward()
    return x.grad, x.is_leaf, y.grad_fn.name()


@like_torch
def test_backward_gets_zeros_when_nothing_arrives(t):
    x = leaf(t, 3)
    y = define(t, lambda ctx, x: x * 1, lambda ctx, grad: grad + 1).apply(x)
    define(t, lambda ctx, x: x * 1, lambda ctx, grad: None).apply(y * 2).sum().backward()
    return x.grad


@like_torch
def test_no_history_when_none_is_needed(t):
    x, identity = leaf(t, 2), define(t, lambda ctx, x: x * 1)
    with t.no_grad():
        quiet = identity.apply(x)
    return quiet.requires_grad, identity.apply(x.detach()).requires_grad


@on_both
@pytest.mark.parametrize(
    ("backward", "error", "words"),
    [
        (lambda ctx, grad: grad, RuntimeError, "incorrect number of gradients"),
        (lambda ctx, grad: (grad, grad), RuntimeError, "was not a Variable"),
        (lambda ctx, grad: (grad[:2], None), RuntimeError, "invalid gradient"),
        (lambda ctx, grad: (1.0, None), RuntimeError, "expected Variable or None"),
        (lambda ctx, grad: 1 / 0, ZeroDivisionError, "division"),
        (None, NotImplementedError, "backward or vjp"),
    ],
)
def test_bad_backward(t, backward, error, words):
    with pytest.raises(error, match=words):
        define(t, lambda ctx, x, factor: x * factor, backward).apply(leaf(t, 3), 2).sum().backward()


@on_both
def test_misuse(t):
    x = leaf(t, 3)
    y = exponential(t).apply(x)
    y.sum().backward()
    with pytest.raises(RuntimeError, match="second time"):
        y.sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        exponential(t).apply(x).add_(1).sum().backward()
    with pytest.raises(RuntimeError, match="custom Function"):
        define(t, lambda ctx, x: x).apply(x * 1).add_(1)
    with pytest.raises(TypeError, match="can only save variables"):
        define(t, lambda ctx, x: ctx.save_for_backward(1) or x * 1).apply(x)
    once = exponential(t, t.autograd.function.once_differentiable)
    (first,) = t.autograd.grad(once.apply(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        first.sum().backward()


@pytest.mark.usefixtures("no_collector")
def test_a_saved_output_makes_no_cycle():
    y = exponential(flowcompat).apply(leaf(flowcompat, 3))
    storage = weakref.ref(y.untyped_storage())
    del y
    assert storage() is None


@on_both
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_gradcheck_tells_right_from_wrong(t, dtype):
    inputs = leaf(t, 2, 3, dtype=dtype), noise(t, 2, 3, dtype=dtype).t().requires_grad_(), 2
    assert t.autograd.gradcheck(lambda x, y, n: ((x @ y) ** n, x.abs()), inputs)
    assert t.autograd.gradgradcheck(lambda x, y, n: (x @ y).sin() * n, inputs)
    wrong = define(t, lambda ctx, x: x * 2, lambda ctx, grad: grad * 2.1)
    assert not t.autograd.gradcheck(wrong.apply, inputs[0], raise_exception=False)
    with pytest.raises(RuntimeError, match="Jacobian mismatch"):
        t.autograd.gradcheck(wrong.apply, inputs[0])
    flat = define(
        t, lambda ctx, x: ctx.save_for_backward(x) or x * x, lambda ctx, g: 2 * g * ctx.saved_tensors[0].detach().conj()
    )
    assert t.autograd.gradcheck(flat.apply, inputs[0])
    assert not t.autograd.gradgradcheck(flat.apply, inputs[0], raise_exception=False)


@pytest.mark.parametrize("create_graph", [False, True])
@like_torch
def test_functional(t, create_graph):
    api, inputs, vectors = (
        t.autograd.functional,
        (leaf(t, 2, 3), noise(t, 3)),
        (noise(t, 2, 3, seed=1), noise(t, 3, seed=1)),
    )

    def pair(x, y):
        return (x * y).sin(), y.exp()

    def scalar(x, y):
        return (x @ y).tanh().sum()

    jacobian = api.jacobian(pair, inputs, create_graph)
    return (
        [product(pair, inputs, vectors, create_graph) for product in (api.vjp, api.jvp)],
        [product(scalar, inputs, vectors, create_graph) for product in (api.vhp, api.hvp)],
        (jacobian, jacobian[0][0].requires_grad, api.hessian(scalar, inputs, create_graph)),
        api.jacobian(pair, inputs, vectorize=True, strategy="forward-mode"),
    )


@on_both
def test_strict_refuses_an_unused_input(t):
    with pytest.raises(RuntimeError, match="independent"):
        t.autograd.functional.jacobian(lambda x, y: x * 2, (noise(t, 2), noise(t, 2)), strict=True)


def test_dlpack_shares_memory():
    original = flowcompat.arange(4.0)
    twin = flowcompat.utils.dlpack.from_dlpack(flowcompat.utils.dlpack.to_dlpack(original))
    original[0] = 9
    np.testing.assert_array_equal(twin.numpy(), [9, 1, 2, 3])
