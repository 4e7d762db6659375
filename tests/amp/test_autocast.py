import threading

import pytest
import torch

import flowcompat as flow
from tests.optim.lists import assert_all_same

CALLS = [
    "x @ x", "x.mm(half)", "t.addmm(x, x, x)", "t.bmm(x[None], x[None])", "F.linear(x, weight=x, bias=x[0])",
    "x.double() @ x.double()", "x.long() @ x.long()", "t.mm(x, x, out=t.empty(4, 4))", "t.mv(x, x[0])", "x[0] @ x[0]",
    "F.conv2d(image, t.rand(2, 1, 3, 3))", "F.conv_transpose1d(x[None], t.rand(4, 2, 3))", "F.prelu(x, x[0, :1])",
    "F.scaled_dot_product_attention(image, image, image)", "t.einsum('ij,jk', x, x)", "t.einsum('ij->i', x)",
    "t.einsum('ij,jk', x, half)", "t.tensordot(x, x, 1)", "t.inner(x, x)", "t.outer(x[0], x[0])",
    "t.linalg.multi_dot([x, x, x])", "t.linalg.vecdot(x, x)", "x + half", "half.softmax(-1)", "half.sum()",
    "half.prod()", "F.layer_norm(half, (4,), x[0], x[1])", "F.group_norm(half, 2, x[0], x[1])",
    "F.batch_norm(half, x[0], x[1], x[2], x[3])", "t.cat([x, half])", "t.stack([half, half])",
    "F.mse_loss(half, x)", "F.cross_entropy(half, t.arange(4))", "F.binary_cross_entropy(half, x)",
    "F.interpolate(image, scale_factor=2, mode='bilinear')", "F.adaptive_avg_pool2d(image, 3)", "t.cdist(half, half)",
    "t.linalg.inv(half)", "t.fft.rfft(half)", "F.pad(half[None], (1, 1), 'reflect')", "F.pad(half, (1, 1))",
    "t.nn.MultiheadAttention(4, 2)(x, x, x)[0]", "t.nn.TransformerEncoderLayer(4, 2, 8)(x)", "t.nn.GRU(4, 3)(x)[0]",
]  # fmt: skip


@pytest.mark.parametrize("call", CALLS)
def test_result_dtypes(call):
    def dtype(engine):
        x = engine.rand(4, 4)
        names = {"t": engine, "F": engine.nn.functional, "x": x, "half": x.bfloat16(), "image": x[None, None]}
        with engine.autocast("cpu"):
            return str(eval(call, names).dtype)

    assert dtype(flow) == dtype(torch)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_gradients_reach_float32_weights(dtype):
    def run(engine):
        engine.manual_seed(0)
        layer = engine.nn.Linear(5, 3)
        with engine.autocast("cpu", getattr(engine, dtype)):
            output = layer(engine.rand(4, 5))
            loss = engine.nn.functional.cross_entropy(output, engine.tensor([0, 1, 2, 0]))
        loss.backward()
        assert layer.weight.grad.dtype is engine.float32
        return output.detach(), layer.weight.grad.to(output.dtype)

    assert_all_same(run(flow), run(torch))


def test_regions_nest_and_belong_to_their_thread():
    x, seen = flow.ones(2, 2), []

    @flow.autocast("cpu", enabled=False)
    def exact():
        return (x @ x).dtype

    with pytest.raises(KeyError), flow.autocast("cpu", flow.float16):
        thread = threading.Thread(target=lambda: seen.append((x @ x).dtype))
        thread.start()
        thread.join()
        seen += [exact(), (x @ x).dtype, flow.is_autocast_enabled("cpu"), flow.is_autocast_enabled()]
        raise KeyError
    assert seen == [flow.float32, flow.float32, flow.float16, True, False]
    assert ((x @ x).dtype, flow.get_autocast_dtype("cpu")) == (flow.float32, flow.bfloat16)


def test_a_kept_cast_never_goes_stale():
    weight = flow.nn.Parameter(flow.ones(1, 1))
    with flow.autocast("cpu"):
        with flow.no_grad():
            before = weight @ weight
            weight.data.mul_(2)
            assert (before.item(), (weight @ weight).item()) == (1, 4)
        assert (weight @ weight).requires_grad


def test_unusable_settings():
    with pytest.warns(UserWarning, match="dtype is not supported"), flow.autocast("cpu", flow.float32):
        assert not flow.is_autocast_enabled("cpu")
    with pytest.raises(RuntimeError, match="unsupported autocast device_type"):
        flow.autocast("meta")


@pytest.mark.parametrize("cast", [None, "float32"])
def test_custom_functions(cast):
    def run(engine):
        seen = []

        class Square(engine.autograd.Function):
            @staticmethod
            @engine.amp.custom_fwd(device_type="cpu", cast_inputs=cast and getattr(engine, cast))
            def forward(ctx, x):
                seen.append((str(x.dtype), engine.is_autocast_enabled("cpu")))
                return x @ x

            @staticmethod
            @engine.amp.custom_bwd(device_type="cpu")
            def backward(ctx, grad):
                seen.append(engine.is_autocast_enabled("cpu"))
                return grad

        with engine.autocast("cpu"):
            result = Square.apply(engine.ones(2, 2, dtype=engine.bfloat16, requires_grad=True))
        result.sum().backward()
        return seen

    assert run(flow) == run(torch)


def test_cpu_forms():
    with flow.cpu.amp.autocast():
        assert (flow.ones(1, 1) @ flow.ones(1, 1)).dtype is flow.bfloat16
    assert flow.cpu.amp.GradScaler(4.0).get_scale() == 4
