"""Tensors on a GPU beside tensors elsewhere. These run with `--device cuda` or `--device standin`."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch

import flowcompat as flow
from tests.parity import assert_same


@pytest.fixture
def gpu(device):
    if device == "cpu":
        pytest.skip("needs --device cuda or --device standin")
    return flow.empty(0, device=device).device


@pytest.mark.parametrize("dtype", ["bool", "int8", "int16", "int64", "float16", "bfloat16", "float32", "complex64"])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[:, ::2], lambda x: x[1, 1], lambda x: x[:0]])
def test_moving(gpu, dtype, view):
    host = view(flow.arange(12).reshape(3, 4).to(getattr(flow, dtype)))
    moved = host.to(gpu)
    assert (moved.device, moved.dtype, moved.stride()) == (gpu, host.dtype, host.clone().stride())
    assert moved.to(gpu) is moved and moved.cpu().is_cpu and moved.to("meta").is_meta
    assert moved.tolist() == moved.cpu().tolist() == host.tolist()


def test_the_host_sees_only_copies(gpu):
    host = flow.ones(2)
    moved = host.to(gpu)
    host.zero_(), moved.cpu().zero_()
    assert repr(moved) == f"tensor([1., 1.], device='{gpu}')" and moved.sum().item() == 2
    with pytest.raises(TypeError, match=r"Use Tensor.cpu\(\)"):
        np.asarray(moved)


@pytest.mark.parametrize(
    "mix",
    [
        lambda a, b: a + b,
        lambda a, b: b.add_(a),
        lambda a, b: b.sum().add_(a.sum()),
        lambda a, b: a @ b,
        lambda a, b: flow.cat([a, b]),
        lambda a, b: flow.where(b > 0, a, a),
        lambda a, b: b[a.long()],
        lambda a, b: flow.nn.functional.linear(a, b),
        lambda a, b: flow.nn.functional.layer_norm(a, [2], b[0]),
        lambda a, b: flow.nn.functional.embedding(b.long(), a),
    ],
)
def test_mixing_devices(gpu, mix):
    with pytest.raises(RuntimeError, match=r"cuda:\d|same device"):
        mix(flow.ones(2, 2, device=gpu), flow.ones(2, 2))


@pytest.mark.parametrize(
    "call",
    [
        lambda t, x: x * t.tensor(2.0) + t.tensor(1),
        lambda t, x: t.tensor(2.0, dtype=t.bfloat16) - x,
        lambda t, x: x.sum() / t.tensor(4.0),
        lambda t, x: x.mul_(t.tensor(3)),
        lambda t, x: x.where(t.tensor(False), t.tensor(7.0)),
        lambda t, x: x.masked_fill(x > 1, t.tensor(5.0)),
        lambda t, x: x.clamp(min=t.tensor(2.0)),
        lambda t, x: x.lerp(x * 2, t.tensor(0.5)),
        lambda t, x: x.fill_(t.tensor(9)),
        lambda t, x: x[t.tensor(1)],
        lambda t, x: x[t.tensor([2, 0])],
        lambda t, x: x[t.tensor([True, False, True, False])],
        lambda t, x: x[[1, 3]],
        lambda t, x: x.index_put_((t.tensor([1]),), t.tensor(8.0)),
        lambda t, x: x.copy_(t.tensor([4, 3, 2, 1])),
    ],
)
def test_host_scalars_and_indices_go_along(gpu, call):
    got = call(flow, flow.arange(4.0, device=gpu))
    assert got.device == gpu
    assert_same(got, call(torch, torch.arange(4.0)))


def test_backward_across_devices(gpu):
    host, scale = flow.ones(3, requires_grad=True), flow.tensor(2.0, requires_grad=True)
    there = flow.arange(3.0, device=gpu, requires_grad=True)
    (host.to(gpu, flow.float64) * there * scale).cpu().sum().backward()
    assert (host.grad.is_cpu, scale.grad.is_cpu, there.grad.device) == (True, True, gpu)
    assert (host.grad.tolist(), scale.grad.item(), there.grad.tolist()) == ([0, 2, 4], 3, [2, 2, 2])


def test_two_gpus(gpu):
    if flow.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    first = flow.ones(2, device="cuda:0", requires_grad=True)
    with flow.cuda.device(1):
        second = first.cuda()
    assert (second.get_device(), flow.cuda.current_device()) == (1, 0)
    (second * 3).sum().backward()
    assert (first.grad.device, first.grad.tolist()) == (first.device, [3, 3])
    with pytest.raises(RuntimeError, match="same device"):
        first + second


def train(t, place, optimizer):
    t.manual_seed(0)
    nn = t.nn
    features = [nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    model = nn.Sequential(*features, nn.LayerNorm(16), nn.Linear(16, 3)).to(place, t.float64)
    images, labels = t.rand(5, 2, 6, 6, dtype=t.float64).to(place), t.tensor([0, 1, 2, 1, 0], device=place)
    steps = getattr(t.optim, optimizer)(model.parameters(), lr=0.01, weight_decay=0.1)
    for _ in range(2):
        steps.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        steps.step()
    return model.state_dict()


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW", "RMSprop"])
def test_training(gpu, optimizer):
    got, want = train(flow, gpu, optimizer), train(torch, "cpu", optimizer)
    for name, value in want.items():
        assert got[name].device == gpu
        assert_same(got[name], value, tolerance=1e-7)


def test_mixed_precision(gpu):
    layer, scaler = flow.nn.Linear(3, 2, device=gpu), flow.amp.GradScaler(init_scale=4.0)
    steps, before = flow.optim.SGD(layer.parameters(), lr=1.0), layer.bias.tolist()
    with flow.autocast("cuda"):
        output = layer(flow.ones(1, 3, device=gpu))
    scaler.scale(output.float().sum()).backward()
    scaler.step(steps)
    scaler.update()
    assert output.dtype is flow.float16 and layer.bias.tolist() == pytest.approx([each - 1 for each in before])


def test_seeding(gpu):
    def draw():
        flow.manual_seed(3)
        return flow.nn.functional.dropout(flow.randn(9, device=gpu)), flow.randperm(9, device=gpu)

    for first, second in zip(draw(), draw()):
        assert first.device == gpu and first.equal(second)


def saved(value, **options):
    file = io.BytesIO()
    flow.save(value, file)
    return flow.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("carry", [saved, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_save_and_load(gpu, carry):
    whole = flow.arange(6, device=gpu, dtype=flow.bfloat16).reshape(2, 3)
    for got, want in zip(carry([whole, whole.T[1:]]), [whole, whole.T[1:]]):
        assert (got.device, got.stride(), got.tolist()) == (gpu, want.stride(), want.tolist())


def test_map_location(gpu):
    assert saved(flow.ones(2, device=gpu), map_location="cpu").numpy().tolist() == [1, 1]
    assert saved(flow.ones(2), map_location=gpu).device == gpu


def test_storage(gpu):
    tensor = flow.zeros(2, dtype=flow.uint8, device=gpu)
    storage = tensor.untyped_storage().resize_(4).fill_(7)
    storage[1] = 3
    assert (storage[1], storage.clone().tolist(), tensor.tolist()) == (3, [7, 3, 7, 7], [7, 3])


def test_dlpack_shares(gpu):
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    whole = flow.zeros(2, 3, device=gpu)
    flow.from_dlpack(Foreign(whole[:, 1])).fill_(1)
    assert whole.tolist() == [[0, 1, 0]] * 2


def test_what_a_gpu_cannot_hold(gpu):
    with pytest.raises(flow.cuda.OutOfMemoryError):
        flow.empty(2**42, device=gpu)
    with pytest.raises(NotImplementedError, match="CuPy has no float8_e5m2"):
        flow.ones(2, dtype=flow.float8_e5m2).to(gpu)
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        flow.ones(2, device=f"cuda:{flow.cuda.device_count()}")
