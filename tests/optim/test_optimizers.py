import copy
import importlib
import inspect
import pickle

import numpy as np
import pytest
import torch

import flowcompat as flow
from flowcompat._core.formula import Formula
from tests.optim.lists import assert_all_same
from tests.parity import kernels

DECAY = {"weight_decay": 0.1, "maximize": True}
CASES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, **DECAY}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "foreach": True}),
    ("ASGD", {"t0": 3, "lambd": 0.1, **DECAY}),
    ("Adam", {}),
    ("Adam", {"amsgrad": True, "betas": (0.8, 0.5), **DECAY}),
    ("Adam", {"decoupled_weight_decay": True, **DECAY}),
    ("AdamW", {}),
    ("Adamax", DECAY),
    ("NAdam", DECAY),
    ("NAdam", {"decoupled_weight_decay": True, **DECAY}),
    ("RAdam", DECAY),
    ("RAdam", {"decoupled_weight_decay": True, "betas": (0.9, 0.99), **DECAY}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, **DECAY}),
    ("Adadelta", DECAY),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.5, "centered": True, **DECAY}),
    ("Rprop", {"step_sizes": (0.02, 0.06), "maximize": True}),
    ("Adafactor", {}),
    ("Adafactor", {"d": 2.0, "eps": (1e-3, 2.0), **DECAY}),
]
every_case = pytest.mark.parametrize(("name", "options"), CASES, ids=str)
every_elementwise_case = pytest.mark.parametrize(
    ("name", "options"), [case for case in CASES if case[0] != "Adafactor"], ids=str
)
SHAPES = [(3, 5), (7,), (), (2, 3, 4)]


def draw(rng, shape, dtype):
    real, imaginary = rng.normal(size=(2, *shape))
    return np.asarray(real + 1j * imaginary if dtype.startswith("complex") else real, dtype)


def build(engine, name, options, dtype="float32", shapes=SHAPES):
    rng = np.random.default_rng(0)
    params = [engine.tensor(draw(rng, shape, dtype), requires_grad=True) for shape in shapes]
    groups = [{"params": params[:1], "lr": 0.02}, {"params": params[1:]}]
    return params, getattr(engine.optim, name)(groups, **{"lr": 0.05, **options})


def train(engine, params, optimizer, steps):
    for step in steps:
        rng = np.random.default_rng(step)
        for index, param in enumerate(params):
            grad = draw(rng, param.shape, str(param.dtype).removeprefix("torch."))
            param.grad = None if (step, index) == (2, 1) else engine.tensor(grad)
        optimizer.step()


def carried(value, engine):
    """A state dict of one engine as the other would load it from a file."""
    if isinstance(value, dict):
        return {key: carried(member, engine) for key, member in value.items()}
    if isinstance(value, list):
        return [carried(member, engine) for member in value]
    return engine.tensor(value.numpy()) if hasattr(value, "numpy") else value


def assert_same_run(ours, theirs):
    assert_all_same([param.detach() for param in ours[0]], [param.detach() for param in theirs[0]])
    got, want = ours[1].state_dict(), theirs[1].state_dict()
    assert got["param_groups"] == want["param_groups"]
    assert {key: set(state) for key, state in got["state"].items()} == {k: set(s) for k, s in want["state"].items()}
    for key, state in want["state"].items():
        assert_all_same([got["state"][key][name] for name in state], list(state.values()))


def compare(name, options, **how):
    runs = [build(engine, name, options, **how) for engine in (flow, torch)]
    for engine, run in zip((flow, torch), runs):
        train(engine, *run, range(1, 10))
    assert_same_run(*runs)


@every_case
@pytest.mark.parametrize("policy", ["reference", "always"])
def test_steps_match_torch(name, options, policy):
    with kernels(policy):
        compare(name, options)


@every_elementwise_case
def test_complex_parameters(name, options):
    compare(name, options, dtype="complex64", shapes=SHAPES[:2])


def test_fused_and_tensor_rates():
    compare("AdamW", {"fused": True})
    plain, boxed = build(flow, "Adam", {"lr": 0.25}), build(flow, "Adam", {"lr": flow.tensor(0.25)})
    for run in (plain, boxed):
        train(flow, *run, range(3))
    assert all(flow.equal(a, b) for a, b in zip(plain[0], boxed[0]))


@pytest.mark.parametrize("adjust", [None, "match_rms_adamw", "spectral_unclamped"])
def test_muon(adjust):
    results = []
    for engine in (flow, torch):
        params, optimizer = build(engine, "Muon", {"adjust_lr_fn": adjust}, shapes=[(3, 5), (6, 2)])
        train(engine, params, optimizer, range(1, 4))
        results.append(np.concatenate([param.detach().numpy().ravel() for param in params]))
    np.testing.assert_allclose(*results, atol=5e-3)  # each step is 0.05 times a matrix worked out in bfloat16


@every_case
def test_state_dicts_are_exchanged_with_torch(name, options):
    ours, theirs = build(flow, name, options), build(torch, name, options)
    train(flow, *ours, range(1, 4))
    train(torch, *theirs, range(1, 4))
    from_us, from_them = carried(ours[1].state_dict(), torch), carried(theirs[1].state_dict(), flow)
    ours, theirs = [(p, type(o)([{"params": p[:1]}, {"params": p[1:]}])) for p, o in (ours, theirs)]
    ours[1].load_state_dict(from_them)
    theirs[1].load_state_dict(from_us)
    train(flow, *ours, range(4, 8))
    train(torch, *theirs, range(4, 8))
    assert_same_run(ours, theirs)


def test_loads_the_state_of_old_versions():
    params, optimizer = build(flow, "Adam", {})
    train(flow, params, optimizer, [1])
    old = copy.deepcopy(optimizer.state_dict())
    for state in old["state"].values():
        state["step"] = 1
    for group in old["param_groups"]:
        del group["maximize"], group["decoupled_weight_decay"]
    optimizer.load_state_dict(old)
    train(flow, params, optimizer, [3])
    assert optimizer.state[params[0]]["step"] == 2


@pytest.mark.parametrize(
    "options",
    [
        {"lr": 0.1},
        {"line_search_fn": "strong_wolfe"},
        {"line_search_fn": "strong_wolfe", "lr": 30, "history_size": 2, "max_eval": 7},
        {"line_search_fn": "strong_wolfe", "lr": 1e-3, "maximize": True},
    ],
    ids=str,
)
def test_lbfgs_visits_the_points_that_torch_does(options):
    def visits(engine):
        x, seen = engine.tensor([-1.2, 1.0, 0.5], dtype=engine.float64, requires_grad=True), []
        optimizer = engine.optim.LBFGS([x], max_iter=5, **options)

        def closure():
            optimizer.zero_grad()
            seen.append(x.tolist())
            loss = (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum() * (-1 if "maximize" in options else 1)
            loss.backward()
            return loss

        return [optimizer.step(closure).item() for _ in range(4)], seen

    for got, want in zip(visits(flow), visits(torch)):
        np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("name", ["SGD", "Adam", "RMSprop"])
def test_differentiable_steps(name):
    def gradient(engine):
        start = engine.tensor([0.5, -1.0], requires_grad=True)
        param = start.clone()
        optimizer = getattr(engine.optim, name)([param], lr=0.1, differentiable=True)
        for _ in range(2):
            param.grad = start**3 + 1 + param.clone()
            optimizer.step()
        return engine.autograd.grad(param.sum(), start)

    assert_all_same(gradient(flow), gradient(torch))


@pytest.mark.parametrize("name", [name for name in torch.optim.__all__ if name[0].isupper()])
def test_signatures(name):
    ours, theirs = (inspect.signature(getattr(engine.optim, name)).parameters.values() for engine in (flow, torch))
    assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs]


def test_hooks_run_in_torchs_order():
    def log(engine):
        params, optimizer = build(engine, "SGD", {})
        calls, module = [], importlib.import_module(f"{engine.__name__}.optim.optimizer")
        for event in ("step", "state_dict", "load_state_dict"):
            for when in ("pre", "post"):
                getattr(optimizer, f"register_{event}_{when}_hook")(
                    lambda *a, tag=(event, when): calls.append((tag, len(a)))
                )
        optimizer.register_state_dict_pre_hook(lambda _: calls.append("prepended"), prepend=True)
        optimizer.register_step_pre_hook(lambda _, args, kwargs: (args, {"closure": lambda: 7}))
        with module.register_optimizer_step_post_hook(lambda *_: calls.append("global")):
            calls.append(optimizer.step())
        train(engine, params, optimizer, [1])
        optimizer.load_state_dict(optimizer.state_dict())
        return calls

    assert log(flow) == log(torch)


def test_named_parameters_repr_and_pickle():
    ours, theirs = (engine.optim.AdamW(engine.nn.Linear(2, 2).named_parameters()) for engine in (flow, torch))
    assert repr(ours) == repr(theirs)
    assert ours.state_dict() == theirs.state_dict() == pickle.loads(pickle.dumps(ours)).state_dict()
    assert importlib.import_module("flowcompat.optim.adamw").AdamW is flow.optim.AdamW


def test_zero_grad():
    params, optimizer = build(flow, "SGD", {})
    train(flow, params, optimizer, [1])
    optimizer.zero_grad(set_to_none=False)
    assert not any(param.grad.any() for param in params)
    optimizer.zero_grad()
    assert all(param.grad is None for param in params)


@pytest.mark.parametrize(
    "action",
    [
        lambda optim, p: optim.SGD(p),
        lambda optim, p: optim.SGD([]),
        lambda optim, p: optim.SGD([1]),
        lambda optim, p: optim.SGD([p * 2]),
        lambda optim, p: optim.SGD([{"params": {p}}]),
        lambda optim, p: optim.SGD([{"params": p}, {"params": p}]),
        lambda optim, p: optim.SGD([p], lr=-1),
        lambda optim, p: optim.SGD([p], nesterov=True),
        lambda optim, p: optim.Adam([p], betas=(0.9, 1.0)),
        lambda optim, p: optim.Adam([p], eps=float("nan")),
        lambda optim, p: optim.Adam([p], fused=True, foreach=True),
        lambda optim, p: optim.Adam([p]).load_state_dict({"state": {}, "param_groups": []}),
        lambda optim, p: optim.Rprop([p], etas=(1.5, 2)),
        lambda optim, p: optim.Muon([p]),
        lambda optim, p: (p.sum().backward(), optim.SparseAdam([p]).step()),
    ],
)
def test_errors(action):
    with pytest.raises((TypeError, ValueError, RuntimeError)) as theirs:
        action(torch.optim, torch.ones(2, requires_grad=True))
    with pytest.raises(theirs.type):
        action(flow.optim, flow.ones(2, requires_grad=True))


def test_functional_forms():
    def run(engine):
        functional = importlib.import_module(f"{engine.__name__}.optim._functional")
        param, mean, square = (engine.full((3,), value) for value in (1.0, 0.2, 0.3))
        grads, step, buffers = [engine.arange(3.0)], engine.tensor(2.0), [None]
        common = {"lr": 0.1, "weight_decay": 0.2, "maximize": False}
        for form in (functional.adam, functional.adamw):
            form([param], grads, [mean], [square], [], [step], amsgrad=False, beta1=0.9, beta2=0.9, eps=1e-8, **common)
            functional.sgd([param], grads, buffers, momentum=0.9, dampening=0.1, nesterov=False, **common)
        return param, mean, square, step, buffers

    assert_all_same(run(flow), run(torch))


def test_swapping_in_other_parameters():
    def run(engine):
        params, optimizer = build(engine, "Adam", {})
        train(engine, params, optimizer, [1])
        others = {str(index): param.detach() + 1 for index, param in enumerate(params)}
        state = copy.deepcopy(optimizer.state_dict())
        with engine.optim.swap_in_optimizer_params_and_state(optimizer, others, state):
            train(engine, others.values(), optimizer, [3])
        train(engine, params, optimizer, [4])
        return params, list(others.values()), state["state"][0]["exp_avg"]

    assert_all_same(run(flow), run(torch))


@every_elementwise_case
def test_each_elementwise_update_is_one_kernel(name, options, generated_kernels, monkeypatch):
    monkeypatch.setattr(Formula, "_reference", lambda *_: pytest.fail("the update ran op by op"))
    params, optimizer = build(flow, name, options, shapes=SHAPES[:2])
    before = params[0].detach().clone()
    train(flow, params, optimizer, range(1, 8))
    assert not flow.equal(before, params[0])
