import pytest
import torch

import flowcompat
from flowcompat.func._batched import Level
from tests.autograd.twins import assert_same_tree, leaf, like_torch, noise, on_both


def _write(t, x, y):
    result = x.new_zeros(3, 4) + y * 0
    result[1:, 0] = y[:2]
    result[0].add_(x[1]).mul_(2)
    return result.t_()


def _index(t, y):
    return (y[:3] > 0).long()


# Each takes a 3x4 matrix and a 4-vector, and must run with no loop over the samples.
VECTORISED = {
    "pointwise": lambda t, x, y: t.where(x > y, x.exp() + 2, -y).clamp(max=y).lerp(x, 0.3) ** 2,
    "promotion": lambda t, x, y: (x.float() * y[0], x.long() + y[0].float(), x[0, 0].float() + y[0], x.to(y.float())),
    "reshapes": lambda t, x, y: (
        x.view(2, -1),
        x.flatten()[None].squeeze(),
        y.expand(2, 4),
        y.expand_as(x),
        y[0].unsqueeze(0),
    ),
    "orders": lambda t, x, y: (x.T, x.t(), x[None].permute(2, 0, -2), x.movedim(0, 1), x.mT, y.repeat(2, 3)),
    "splits": lambda t, x, y: (
        x.split(2, 1),
        x.unbind(),
        x.chunk(2),
        y.narrow(0, 1, 2),
        x.diagonal(),
        x.flip(0),
        y.diag_embed(),
    ),
    "joins": lambda t, x, y: (t.cat([x, y[None]]), t.stack([x[0], y], -1), t.stack([x[0, 0], y[0]])),
    "reductions": lambda t, x, y: (x.sum(), x.mean(0), x.amax((0, 1), True), x.argmax(), x.max(), y[0].sum(), x.norm()),
    "pairs": lambda t, x, y: (
        x.max(1),
        x.min(dim=0, keepdim=True),
        t.max(x, y),
        x.var(0),
        x.std(),
        y.sort(),
        x.topk(2),
    ),
    "scans": lambda t, x, y: (x.cumsum(0), x.softmax(0), t.nn.functional.log_softmax(y, dim=-1), x.tril()),
    "products": lambda t, x, y: (x @ y, y @ x.T, y.dot(x[0]), x.mm(x.T), t.outer(y, x[0]), x.expand(2, 3, 4) @ y),
    "einsum": lambda t, x, y: t.einsum("...j,j->...", x, y),
    "basic indices": lambda t, x, y: (x[1], x[..., None, ::2], x[-1, 1:], y[()]),
    "tensor indices": lambda t, x, y: (
        x[_index(t, y)],
        x[:, _index(t, y)],
        x[_index(t, y), _index(t, y)],
        x[1, _index(t, y)],
    ),
    "0-d indices": lambda t, x, y: (x[y.argmax() % 3], x[None, :, y.argmin()], x[y.argmax() % 3, y.argmin()]),
    "indices apart": lambda t, x, y: x.view(3, 2, 2)[None, _index(t, y), :, _index(t, y)],
    "gathers": lambda t, x, y: (x.gather(1, _index(t, y)[:, None]), x.index_select(1, _index(t, y))),
    "writes": _write,
    "linear": lambda t, x, y: t.nn.functional.linear(y, x, y[:3]),
    "embedding": lambda t, x, y: t.nn.functional.embedding(_index(t, y), x),
    "convolution": lambda t, x, y: t.nn.functional.conv1d(x.view(1, 2, 6), y.view(2, 1, 2), y[:2], groups=2),
    "pooling": lambda t, x, y: t.nn.functional.max_pool1d(x[None], 2) + y[0],
    "linalg": lambda t, x, y: (t.linalg.inv(x[:, :3]), t.linalg.det(x[:, 1:]), t.linalg.svdvals(x * y)),
}
LOOPED = {
    "losses": lambda t, x, y: t.nn.functional.cross_entropy(x, _index(t, y)),
    "fills": lambda t, x, y: (x.masked_fill(x > 0, y[0]), y.new_full((2,), 3.0), x.hsplit(2)),
    "solvers": lambda t, x, y: t.linalg.solve(x[:, :3], y[:3]),
    "indexed writes": lambda t, x, y: (x * y).index_put_((t.tensor([0, 2]),), y),
}


@pytest.mark.parametrize("in_dims", [(0, 0), (2, None), (None, -1)], ids=str)
@pytest.mark.parametrize("name", [*VECTORISED, *LOOPED])
def test_vmap_matches_a_loop_in_torch(name, in_dims, monkeypatch):
    function = {**VECTORISED, **LOOPED}[name]

    def samples(t):
        shapes = zip([(3, 4), (4,)], in_dims)
        return [[noise(t, *shape, seed=0 if dim is None else n) for n in range(5)] for shape, dim in shapes]

    results = [function(torch, *pair) for pair in zip(*samples(torch))]
    want = torch.utils._pytree.tree_map(lambda *column: torch.stack(column), *results)
    if name in VECTORISED:
        monkeypatch.delattr(Level, "each_sample")
    args = [each[0] if dim is None else flowcompat.stack(each, dim) for each, dim in zip(samples(flowcompat), in_dims)]
    assert_same_tree(flowcompat.vmap(lambda x, y: function(flowcompat, x, y), in_dims)(*args), want)


def test_a_mask_four_deep_is_vectorised(monkeypatch):
    def build(t):
        padding, documents = noise(t, 2, 6) > 0, t.tensor([[0, 0, 1, 1, 1, 2], [0, 1, 1, 1, 2, 2]])

        def mask(batch, head, query, key):
            allowed = query.new_ones((), dtype=t.bool) & (key <= query).to(query.device) & padding[batch, key]
            return allowed | (documents[batch, query] == documents[batch, key])

        for place in reversed(range(4)):
            mask = t.vmap(mask, tuple(0 if each == place else None for each in range(4)))
        return mask(t.arange(2), t.arange(1), t.arange(5), t.arange(6))

    monkeypatch.delattr(Level, "each_sample")
    assert_same_tree(build(flowcompat), build(torch))


@pytest.mark.parametrize("chunk_size", [None, 2])
@like_torch
def test_nested_arguments_and_backward(t, chunk_size):
    x, w = leaf(t, 3, 5), leaf(t, 3)

    def function(given, scale=1):
        return {"y": (given["x"] * given["w"]).sin() * scale, "w": given["w"]}

    result = t.vmap(function, ({"x": 1, "w": None},), {"y": 1, "w": 0}, chunk_size=chunk_size)(
        {"x": x, "w": w}, scale=2
    )
    return result, t.autograd.grad(result["y"].sum(), [x, w])


@on_both
def test_randomness(t):
    def draws(x):
        return t.nn.functional.dropout(x, 0.5), t.randn(64), t.randint(1000, (64,)), t.rand_like(x)

    ones = t.ones(3, 64)
    for randomness in ("same", "different"):
        for each in t.vmap(draws, randomness=randomness)(ones):
            assert each[0].equal(each[2]) == (randomness == "same")
    with pytest.raises(RuntimeError, match="randomness"):
        t.vmap(draws)(ones)
    assert t.vmap(lambda x: t.nn.functional.dropout(x, 0.5, training=False))(ones).equal(ones)


@on_both
@pytest.mark.parametrize(
    ("function", "options", "error"),
    [
        (lambda t, x: x if x.sum() > 0 else -x, {}, RuntimeError),
        (lambda t, x: x * x[0].item(), {}, RuntimeError),
        (lambda t, x: t.zeros(3, dtype=x.dtype).add_(x), {}, RuntimeError),
        (lambda t, x: x.sum(1), {}, IndexError),
        (lambda t, x: x.sum(-2), {}, IndexError),
        (lambda t, x: x, {"in_dims": 2}, ValueError),
        (lambda t, x: x, {"in_dims": (0, 0)}, ValueError),
        (lambda t, x: x, {"out_dims": None}, ValueError),
        (lambda t, x: 1.0, {}, ValueError),
    ],
)
def test_vmap_mistakes(t, function, options, error):
    with pytest.raises(error):
        t.vmap(lambda x: function(t, x), **options)(noise(t, 4, 3))


def test_a_write_to_a_looped_view_is_refused_not_lost():
    with pytest.raises(RuntimeError, match="read-only"):
        flowcompat.vmap(lambda x: x.hsplit(3)[0][:1].zero_())(noise(flowcompat, 4, 3))


def _pair(x, y):
    return (x @ y).sin(), {"b": (x * y).exp().sum(0)}


@like_torch
def test_derivatives(t):
    func, primals, tangents = t.func, (noise(t, 2, 3), noise(t, 3)), (noise(t, 2, 3, seed=1), noise(t, 3, seed=1))

    def scalar(x, y):
        return _pair(x, y)[0].sum()

    result, pullback = func.vjp(_pair, *primals)
    slope = func.grad(scalar)(*primals)
    return (
        (slope, slope.requires_grad, result[0].requires_grad),
        func.grad_and_value(lambda x, y: (scalar(x, y), y * 2), (1, 0), has_aux=True)(*primals),
        (result, pullback(result), func.jvp(_pair, primals, tangents)),
        [transform(_pair, (0, 1))(*primals) for transform in (func.jacrev, func.jacfwd)],
        func.hessian(scalar, (0, 1))(*primals),
        func.grad(lambda x, y: y.sum())(*primals),
    )


@like_torch
def test_transforms_compose(t):
    func, xs, w = t.func, noise(t, 4, 3), leaf(t, 3)

    def scalar(x):
        return (x * w).sin().prod()

    with t.no_grad():
        quiet = func.grad(lambda x: func.grad(scalar)(x).square().sum())(xs[0])
    _, pullback = func.vjp(t.sin, xs[0])
    return (
        (quiet, quiet.requires_grad),
        t.autograd.grad(func.grad(scalar)(xs[0]).sum(), w),
        func.grad(lambda xs: t.vmap(scalar)(xs).sum())(xs),
        t.vmap(t.vmap(func.grad(lambda x, y: scalar(x * y)), (None, 0)), (0, None))(xs, xs[:2]),
        [t.vmap(transform(lambda x: x.cumsum(0).exp()))(xs) for transform in (func.jacrev, func.jacfwd)],
        t.vmap(func.hessian(scalar))(xs),
        t.vmap(pullback)(xs),
        t.vmap(lambda v: func.jvp(t.sin, (xs[0],), (v,))[1])(xs),
        t.vmap(lambda x: func.vjp(t.sin, x)[1](x))(xs),
        func.grad(lambda x: func.jvp(scalar, (x,), (x,))[1])(xs[0]),
    )


def _square_by_numpy(t, **members):
    def setup_context(ctx, inputs, output):
        ctx.save_for_forward(inputs[0] * 2)
        ctx.slope = inputs[0] * 2

    members |= {
        "forward": lambda x, label: x * x,
        "backward": lambda ctx, grad: (t.from_numpy((grad * ctx.slope).detach().numpy()), None),
        "setup_context": setup_context,
    }
    square = type("Square", (t.autograd.Function,), {name: staticmethod(each) for name, each in members.items()})
    return lambda x: square.apply(x.sin(), "label").exp()


@like_torch
def test_jvp_uses_a_functions_own_rule(t):
    function = _square_by_numpy(t, jvp=lambda ctx, tangent, _: tangent * ctx.saved_tensors[0])
    return t.func.jvp(function, (noise(t, 3),), (noise(t, 3, seed=1),))


@on_both
def test_jvp_refuses_a_backward_that_it_cannot_follow(t):
    with pytest.raises(NotImplementedError, match="jvp"):
        t.func.jvp(_square_by_numpy(t), (noise(t, 3),), (noise(t, 3),))


def _network(t):
    nn = t.nn
    return nn.Sequential(
        nn.Conv2d(1, 2, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.LayerNorm(8), nn.Linear(8, 3)
    ).double()


@like_torch
def test_per_sample_gradients(t):
    t.manual_seed(0)
    network = _network(t)
    parameters = {name: noise(t, *each.shape) for name, each in network.named_parameters()}

    def loss(parameters, image, label):
        return t.nn.functional.cross_entropy(t.func.functional_call(network, parameters, image[None]), label[None])

    return t.vmap(t.func.grad(loss), (None, 0, 0))(parameters, noise(t, 4, 1, 6, 6), t.tensor([0, 2, 1, 1]))


@like_torch
def test_ensemble(t):
    networks = [_network(t) for _ in range(3)]
    for seed, network in enumerate(networks):
        network.load_state_dict({name: noise(t, *x.shape, seed=seed) for name, x in network.state_dict().items()})
    state = t.func.stack_module_state(networks)
    result = t.vmap(lambda *state: t.func.functional_call(networks[0], state, noise(t, 2, 1, 6, 6)))(*state)
    result.square().sum().backward()
    return result, [each.grad for each in state[0].values()]


@pytest.mark.parametrize("own_rule", [False, True])
@like_torch
def test_autograd_function_under_transforms(t, own_rule):
    class Cube(t.autograd.Function):
        generate_vmap_rule = not own_rule
        forward = staticmethod(lambda x: x**3)
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
        backward = staticmethod(lambda ctx, grad: grad * ctx.saved_tensors[0] * 7)
        if own_rule:
            vmap = staticmethod(lambda info, in_dims, x: (Cube.apply(x), in_dims[0]))

    xs = noise(t, 4, 3)
    return t.vmap(Cube.apply)(xs), t.vmap(t.func.grad(lambda x: Cube.apply(x).sum()))(xs)
