import copy
import importlib
import warnings

import numpy as np
import pytest
import torch

import flowcompat as flow
from tests.optim.lists import assert_all_same

SINGLE = [
    ("LambdaLR", {"lr_lambda": [lambda epoch: 0.9**epoch, lambda epoch: 1 / (epoch + 1)]}),
    ("MultiplicativeLR", {"lr_lambda": lambda epoch: 0.9}),
    ("StepLR", {"step_size": 3}),
    ("MultiStepLR", {"milestones": [0, 2, 2, 7]}),
    ("ConstantLR", {}),
    ("LinearLR", {"end_factor": 0.8, "total_iters": 9}),
    ("ExponentialLR", {"gamma": 0.8}),
    ("PolynomialLR", {"power": 2.0, "total_iters": 8}),
    ("CosineAnnealingLR", {"T_max": 3, "eta_min": 0.01}),
    ("CosineAnnealingWarmRestarts", {"T_0": 2, "T_mult": 2}),
    ("CosineAnnealingWarmRestarts", {"T_0": 3, "eta_min": 0.01}),
    (
        "CyclicLR",
        {"base_lr": 0.01, "max_lr": [0.2, 0.3], "step_size_up": 2, "step_size_down": 3, "mode": "triangular2"},
    ),
    ("CyclicLR", {"base_lr": 0.01, "max_lr": 0.2, "step_size_up": 2, "mode": "exp_range", "gamma": 0.9}),
    (
        "CyclicLR",
        {"base_lr": 0.01, "max_lr": 0.2, "step_size_up": 2, "scale_fn": lambda x: 1 / x, "cycle_momentum": False},
    ),
    ("OneCycleLR", {"max_lr": [1.0, 2.0], "total_steps": 14}),
    (
        "OneCycleLR",
        {"max_lr": 1.0, "epochs": 2, "steps_per_epoch": 7, "three_phase": True, "anneal_strategy": "linear"},
    ),
    ("SWALR", {"swa_lr": 0.02, "anneal_epochs": 6}),
    ("SWALR", {"swa_lr": [0.02, 0.5], "anneal_epochs": 0, "anneal_strategy": "linear"}),
]
COMBINED = [
    lambda lr, o: lr.SequentialLR(o, [lr.LinearLR(o), lr.ConstantLR(o), lr.CosineAnnealingLR(o, 5)], [3, 6]),
    lambda lr, o: lr.ChainedScheduler([lr.ConstantLR(o), lr.ExponentialLR(o, 0.9), lr.CosineAnnealingLR(o, 20)]),
    lambda lr, o: lr.SequentialLR(o, [lr.ChainedScheduler([lr.ConstantLR(o), lr.StepLR(o, 2)]), lr.LinearLR(o)], [6]),
    lambda lr, o: lr.SequentialLR(o, [lr.LinearLR(o), lr.CosineAnnealingWarmRestarts(o, 3)], [4]),
]


def optimizer_for(engine, name="SGD"):
    groups = [{"params": [engine.ones(1, requires_grad=True)], "lr": rate} for rate in (0.1, 0.5)]
    optimizer = getattr(engine.optim, name)(groups)
    optimizer.step()
    return optimizer


def make(engine, name, optimizer, options):
    module = importlib.import_module(f"{engine.__name__}.optim.{'swa_utils' if name == 'SWALR' else 'lr_scheduler'}")
    return getattr(module, name)(optimizer, **options)


def trace(scheduler, steps):
    rows = []
    for arguments in steps:
        momentums = [group.get("betas", [group.get("momentum")])[0] for group in scheduler.optimizer.param_groups]
        rows.append(
            [*scheduler.get_last_lr(), *[group["lr"] for group in scheduler.optimizer.param_groups], *momentums]
        )
        scheduler.step(*arguments)
    return rows


def assert_engines_agree(run):
    np.testing.assert_allclose(run(flow), run(torch), rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize(("name", "options"), SINGLE)
@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
def test_rates(name, options, optimizer):
    assert_engines_agree(lambda engine: trace(make(engine, name, optimizer_for(engine, optimizer), options), [()] * 14))


@pytest.mark.parametrize(("name", "options"), SINGLE)
def test_resuming_with_last_epoch(name, options):
    def run(engine):
        optimizer = optimizer_for(engine)
        trace(make(engine, name, optimizer, options), [()] * 3)
        return trace(make(engine, name, optimizer, {**options, "last_epoch": 3}), [()] * 6)

    assert_engines_agree(run)


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize(("name", "options"), SINGLE)
def test_stepping_to_an_epoch(name, options):
    epochs = [(4,), (2,), (9.5,), (6,), (0,)]
    assert_engines_agree(lambda engine: trace(make(engine, name, optimizer_for(engine), options), epochs))


@pytest.mark.parametrize("combine", COMBINED)
def test_combinations(combine):
    assert_engines_agree(lambda engine: trace(combine(engine.optim.lr_scheduler, optimizer_for(engine)), [()] * 14))


@pytest.mark.parametrize("case", [*SINGLE, *COMBINED])
def test_state_dicts_are_exchanged_with_torch(case):
    def fresh(engine):
        optimizer = optimizer_for(engine)
        return (
            case(engine.optim.lr_scheduler, optimizer) if callable(case) else make(engine, case[0], optimizer, case[1])
        )

    assert fresh(flow).state_dict().keys() == fresh(torch).state_dict().keys()
    for source, target in [(fresh(flow), fresh(torch)), (fresh(torch), fresh(flow))]:
        trace(source, [()] * 5)
        target.optimizer.load_state_dict(source.optimizer.state_dict())
        target.load_state_dict(copy.deepcopy(source.state_dict()))
        np.testing.assert_allclose(trace(target, [()] * 8), trace(source, [()] * 8), rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize(
    "options", [{}, {"mode": "max", "cooldown": 2}, {"threshold_mode": "abs", "threshold": 0.3, "min_lr": [0.03, 0.1]}]
)
def test_plateau(options):
    metrics = [(value,) for value in 3 + np.random.default_rng(0).normal(size=30)]
    options = {"patience": 1, "factor": 0.5, **options}
    ours, theirs = (make(engine, "ReduceLROnPlateau", optimizer_for(engine), options) for engine in (flow, torch))
    assert trace(ours, metrics) == trace(theirs, metrics)
    assert ours.state_dict() == theirs.state_dict()


def test_a_tensor_rate_changes_in_place():
    rate = flow.tensor(0.5)
    optimizer = flow.optim.SGD([flow.ones(1, requires_grad=True)], lr=rate)
    scheduler = flow.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.step()
    scheduler.step()
    assert (rate.item(), scheduler.base_lrs[0].item()) == (0.25, 0.5)


def test_warns_only_if_it_steps_before_the_optimizer():
    with pytest.warns(UserWarning, match="before `optimizer.step"):
        flow.optim.lr_scheduler.StepLR(flow.optim.SGD([flow.ones(1, requires_grad=True)]), 1).step()
    with warnings.catch_warnings(action="error"):
        flow.optim.lr_scheduler.StepLR(optimizer_for(flow), 1).step()


@pytest.mark.parametrize(
    "options",
    [
        lambda _: {},
        lambda swa: {"multi_avg_fn": swa.get_ema_multi_avg_fn(0.7), "use_buffers": True},
        lambda swa: {"avg_fn": swa.get_ema_avg_fn(0.7)},
    ],
)
def test_averaged_model(options):
    def run(engine):
        engine.manual_seed(0)
        swa = engine.optim.swa_utils
        model = engine.nn.Sequential(engine.nn.Linear(3, 2), engine.nn.BatchNorm1d(2))
        averaged = swa.AveragedModel(model, **options(swa))
        for _ in range(4):
            model(engine.rand(4, 3))
            model[0].reset_parameters()
            averaged.update_parameters(model)
        before = [value.clone() for value in averaged.state_dict().values()]
        swa.update_bn([(engine.rand(4, 3), None) for _ in range(3)], averaged)
        return [*before, *averaged.state_dict().values()]

    assert_all_same(run(flow), run(torch))
