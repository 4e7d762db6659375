import gc
import math

import numpy as np
import pytest

import flowcompat as flow
from flowcompat._devices.cpu import derived, winograd
from flowcompat.nn import functional as F
from tests.kernels.reference import agrees, noise

# input, weight, stride, padding, dilation, groups
SHAPES = [
    ((2, 3, 23, 37), (10, 3, 7, 7), 2, 3, 1, 1),
    ((2, 70, 7, 7), (33, 70, 1, 1), 1, 0, 1, 1),
    ((3, 140, 5, 3), (130, 70, 1, 1), 2, 0, 1, 2),
    ((3, 20, 1, 1), (9, 20, 1, 1), 1, 0, 1, 1),
    ((1, 9, 14, 15), (7, 9, 1, 1), 2, 0, 1, 1),
    ((1, 5, 4, 4), (7, 5, 1, 1), 1, 2, 1, 1),
    ((2, 50, 9, 5), (14, 50, 3, 3), 2, 1, 1, 1),
    ((1, 3, 40, 50), (8, 3, 8, 8), 8, 0, 1, 1),
    ((2, 6, 17, 19), (9, 2, 3, 2), (3, 1), (0, 4), (2, 3), 3),
    ((2, 4, 12, 13), (6, 4, 3, 3), 2, 1, 2, 1),
    ((2, 5, 301), (7, 5, 10), 5, 2, 1, 1),
    ((1, 1, 900), (4, 1, 400), 160, 0, 1, 1),
    ((1, 3, 5, 6, 7), (4, 3, 2, 3, 3), (1, 2, 1), 1, 1, 1),
    ((2, 5, 7, 7), (5, 1, 3, 3), 1, 1, 1, 5),
    ((1, 4, 29, 35), (8, 1, 5, 5), 2, 2, 1, 4),
    ((1, 3, 20, 31), (3, 1, 3, 4), (1, 3), 1, 2, 3),
    ((2, 6, 50), (6, 1, 4), 1, 3, 1, 6),
]


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_forward_and_both_gradients(tuned, shapes):
    def convolve(input, weight, bias):
        return getattr(F, f"conv{input.ndim - 2}d")(input, weight, bias, *shapes[2:])

    def gradients(*tensors):
        with flow.enable_grad():
            leaves = [each.detach().requires_grad_() for each in tensors]
            result = convolve(*leaves)
            return flow.autograd.grad(result, leaves[:2], noise(*result.shape).to(result.dtype))

    tensors = noise(*shapes[0]), noise(*shapes[1]), noise(shapes[1][0])
    agrees(tuned, "convolve", convolve, *tensors)
    agrees(tuned, "correlate", gradients, *tensors)
    agrees(tuned, "convolve_transposed", gradients, *tensors)


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "extra"), [(4, 2, 1, 0), (2, 3, 0, 2), (3, 1, 2, 0), (1, 2, 0, 1)]
)
def test_transposed(tuned, kernel, stride, padding, extra):
    tensors = noise(2, 6, 9, 11), noise(6, 5, kernel, kernel), noise(10)
    agrees(tuned, "convolve_transposed", F.conv_transpose2d, *tensors, stride, padding, extra, 2)


def test_channels_last_and_half(tuned):
    input = noise(2, 8, 9, 10, dtype=flow.bfloat16).contiguous(memory_format=flow.channels_last)
    agrees(tuned, "convolve", F.conv2d, input, noise(5, 8, 3, 3, dtype=flow.bfloat16))
    agrees(tuned, "convolve", F.conv2d, input.float(), noise(5, 8, 1, 1), noise(5))


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "dilation"), [(3, 2, 1, 1), (2, 2, 0, 1), (3, 1, 1, 2), (5, 3, 2, 1)]
)
def test_max_pool(tuned, kernel, stride, padding, dilation):
    input = noise(2, 3, 19, 38)
    input[0, 0, 5, 5] = math.nan
    for ceil_mode in (False, True):
        agrees(tuned, "max_pool", F.max_pool2d, input, kernel, stride, padding, dilation, ceil_mode)


@pytest.fixture(params=[2, 4])
def by_winograd(request, monkeypatch):
    monkeypatch.setattr(winograd, "best_tile", lambda *args: request.param)


@pytest.mark.parametrize(
    ("input", "outputs", "padding"),
    [
        ((1, 1, 3, 3), 1, 0),
        ((3, 17, 7, 7), 70, 1),
        ((2, 32, 13, 30), 16, (0, 3)),
        ((1, 5, 2, 300), 3, 1),
        ((9, 150, 40, 33), 20, 1),
    ],
)
def test_winograd(tuned, by_winograd, input, outputs, padding):
    agrees(tuned, "convolve", F.conv2d, noise(*input), noise(outputs, input[1], 3, 3), noise(outputs), 1, padding)
    agrees(tuned, "convolve_transposed", F.conv_transpose2d, noise(*input), noise(input[1], outputs, 3, 3))


@pytest.mark.parametrize("format", [flow.contiguous_format, flow.channels_last])
@pytest.mark.parametrize(("input", "outputs", "padding"), [((3, 17, 7, 9), 21, 1), ((9, 150, 40, 33), 20, 0)])
def test_winograd_gradients(tuned, by_winograd, input, outputs, padding, format):
    def everything(*tensors):
        with flow.enable_grad():
            leaves = [each.detach().requires_grad_() for each in tensors]
            result = F.conv2d(*leaves, None, 1, padding)
            seed = noise(*result.shape).to(result.dtype, memory_format=format)
            return result, *flow.autograd.grad(result, leaves, seed)

    agrees(tuned, "correlate", everything, noise(*input).to(memory_format=format), noise(outputs, input[1], 3, 3))


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_winograd_does_not_smear(tuned, by_winograd, value):
    input = noise(1, 4, 12, 12)
    input[0, 1, 5, 6] = value
    agrees(tuned, "convolve", F.conv2d, input, noise(3, 4, 3, 3))


def through_an_export_taken_earlier(weight):
    array = weight.numpy()
    F.conv2d(noise(1, 4, 8, 8), weight)
    array *= 2


WRITES = {
    "in place": lambda weight: weight.mul_(2),
    "data": lambda weight: weight.data.mul_(2),
    "set data": lambda weight: setattr(weight, "data", weight * 2),
    "view": lambda weight: weight[1].zero_(),
    "index": lambda weight: weight.__setitem__([0, 2], 1.0),
    "out": lambda weight: flow.add(weight, 1, out=weight),
    "random": lambda weight: weight.normal_(),
    "numpy": lambda weight: weight.numpy().fill(3),
    "dlpack": lambda weight: np.from_dlpack(weight).fill(3),
    "earlier export": through_an_export_taken_earlier,
    "storage": lambda weight: weight.untyped_storage()[16:32].fill_(0),
}


@pytest.mark.parametrize("write", WRITES)
def test_transformed_weights_never_go_stale(tuned, by_winograd, write):
    input, weight = noise(1, 4, 8, 8), noise(3, 4, 3, 3)
    F.conv2d(input, weight)
    WRITES[write](weight)
    agrees(tuned, "convolve", F.conv2d, input, weight)


def test_transformed_weights_are_kept_while_the_weight_lives_and_within_the_limit(tuned, by_winograd, monkeypatch):
    gc.collect()
    before, weight = len(derived._alive), noise(3, 4, 3, 3)
    F.conv2d(noise(1, 4, 8, 8), weight)
    assert len(derived._alive) == before + 1
    monkeypatch.setattr(derived, "LIMIT", 0)
    weight = noise(3, 4, 3, 3)
    F.conv2d(noise(1, 4, 8, 8), weight)
    assert len(derived._alive) == before
