import math

import pytest
import torch

import flowcompat as flow


def start(engine, **options):
    param = engine.ones(2, requires_grad=True)
    return param, engine.optim.SGD([param], lr=0.5), engine.amp.GradScaler("cpu", **options)


@pytest.mark.parametrize(
    "options", [{"growth_interval": 2}, {"growth_interval": 1, "init_scale": 2.0**127}, {"enabled": False}]
)
def test_follows_torch_through_overflows(options):
    def run(engine):
        param, optimizer, scaler = start(engine, **options)
        history = []
        for step, slope in enumerate([1, 1, 1, math.inf, 1, 1e38, 1, 1]):
            optimizer.zero_grad()
            scaler.scale((param * slope).sum()).backward()
            if step % 2:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update(8.0 if step == 6 else None)
            history.append((param.tolist(), param.grad.tolist(), scaler.state_dict()))
        return history

    assert run(flow) == run(torch)


def test_loads_torchs_state():
    theirs, ours = torch.amp.GradScaler("cpu", 4.0, 3.0, 0.25, 7).state_dict(), flow.amp.GradScaler("cpu")
    ours.load_state_dict(theirs)
    assert ours.state_dict() == theirs


@pytest.mark.parametrize("calls", [("unscale_", "unscale_"), ("step", "unscale_"), ("step", "step")])
def test_each_stage_happens_once(calls):
    param, optimizer, scaler = start(flow)
    scaler.scale(param.sum()).backward()
    getattr(scaler, calls[0])(optimizer)
    with pytest.raises(RuntimeError, match="called"):
        getattr(scaler, calls[1])(optimizer)


@pytest.mark.skipif(flow.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_forms_switch_off_without_a_gpu():
    from flowcompat.cuda.amp.grad_scaler import GradScaler

    with pytest.warns(UserWarning, match="CUDA is not available"):
        assert not GradScaler().is_enabled()
    with pytest.warns(UserWarning, match="CUDA is not available"), flow.cuda.amp.autocast():
        assert not flow.is_autocast_enabled()
