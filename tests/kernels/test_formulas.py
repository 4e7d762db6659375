import math

import numpy as np
import pytest

import flowcompat as flow
from flowcompat._core.formula import formula
from flowcompat.nn import functional as F
from tests.kernels.reference import agrees, noise
from tests.parity import kernels

SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    math.inf,
    -math.inf,
    math.nan,
    1e-45,
    -1e-40,
    3e38,
    -3e38,
    88.7,
    88.8,
    -87.5,
    -103,
    -105,
]


@pytest.mark.parametrize(
    "name",
    [
        "exp",
        "expm1",
        "log",
        "log1p",
        "tanh",
        "sigmoid",
        "erf",
        "sin",
        "cos",
        "sqrt",
        "rsqrt",
        "reciprocal",
        "floor",
        "sign",
        "relu",
    ],
)
def test_functions_are_good_to_a_few_ulps(tuned, name):
    magnitudes = np.concatenate([np.geomspace(1e-30, 1e30, 5000), np.linspace(0, 12, 20000), np.linspace(12, 87, 3000)])
    input = flow.from_numpy(np.concatenate([magnitudes, -magnitudes, SPECIAL]).astype(np.float32))
    got = getattr(input, name)().numpy()
    assert "elementwise" in tuned
    with kernels("reference"):
        want = getattr(input.double(), name)().float().numpy()
    np.testing.assert_allclose(got, want, rtol=4 * 2.0**-23, atol=3e-39 if name == "sigmoid" else 3e-45)
    zeros = (want == 0) & (name not in ("relu", "sign"))
    assert np.array_equal(np.signbit(got[zeros]), np.signbit(want[zeros]))


@pytest.mark.parametrize("dtype", [flow.bfloat16, flow.float16])
def test_narrowing_rounds_as_the_reference_does(tuned, dtype):
    input = flow.cat([noise(5000) * 100, flow.tensor([*SPECIAL, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 65520.0])])
    got = input.to(dtype)
    with kernels("reference"):
        np.testing.assert_array_equal(got.float().numpy(), input.to(dtype).float().numpy())


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((37,), (37,)),
        ((70001,), ()),
        ((5, 33), (33,)),
        ((5, 1, 9), (4, 1)),
        ((2, 3, 4, 5, 6), (3, 1, 5, 1)),
        ((300, 2), (300, 1)),
    ],
)
def test_broadcasting_and_strides(tuned, first, second):
    for input in (noise(*first), noise(*first, 2)[..., 0], noise(*first[::-1]).permute(*reversed(range(len(first))))):
        agrees(tuned, "elementwise", flow.sub, input, noise(*second))


def test_masks_numbers_and_mixed_dtypes(tuned):
    input = noise(9, 41)
    agrees(tuned, "elementwise", flow.where, noise(41) > 0, input, 0.25)
    agrees(tuned, "elementwise", flow.masked_fill, input, noise(9, 1) > 0, -math.inf)
    agrees(tuned, "elementwise", flow.mul, input, flow.arange(41))
    agrees(tuned, "elementwise", flow.lt, input, noise(41))
    agrees(tuned, "elementwise", flow.add, input, noise(41, dtype=flow.bfloat16))


def test_overlapping_operands_are_read_before_they_are_written(tuned):
    values = flow.arange(100.0)
    values[1:] += values[:-1]
    assert values.tolist() == [0, *range(1, 198, 2)]


@pytest.mark.parametrize("order", [(0, 2, 1), (2, 1, 0), (1, 2, 0), (1, 0, 2)])
def test_permuted_copies(tuned, order):
    for shape in [(3, 131, 70), (17, 5, 200)]:
        agrees(tuned, "copy", lambda input: input.permute(order).contiguous(), noise(*shape))


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_ops_along_one_dimension(tuned, dim):
    input = noise(21, 37, 18, 2).round()[..., 0]
    input[3:5, 4:6, 5:7] = math.nan
    agrees(tuned, "flip", flow.flip, input, [dim, dim - 1])
    agrees(tuned, "cumsum", flow.cumsum, input, dim)
    agrees(tuned, "max", lambda x: tuple(x.max(dim)), input)
    agrees(tuned, "argmin", lambda x: x.argmin(dim, keepdim=True), input)
    agrees(tuned, "along", lambda x: tuple(x.topk(3, dim)), input)
    agrees(tuned, "along", lambda x: flow.view_as_real(flow.fft.rfft(x, dim=dim)), noise(21, 37, 18))


def test_ops_with_no_generated_form_are_shared_among_threads(tuned):
    agrees(tuned, "elementwise", flow.atan2, noise(9, 1, 33), noise(5, 33))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        flow.arange(100) // flow.arange(100)


@pytest.mark.parametrize("dims", [(0,), (1,), (2,), (0, 2), (0, 1), (0, 1, 2)])
@pytest.mark.parametrize("name", ["sum", "mean", "amax"])
def test_reductions(tuned, name, dims):
    for shape in [(7, 130, 45), (2, 3, 5000)]:
        agrees(tuned, name, getattr(flow, name), noise(*shape) + 0.5, dims)


def test_long_sums_do_not_drift(tuned):
    ones = flow.full((2**20, 4), 0.1)
    assert ones.sum().item() == pytest.approx(0.4 * 2**20, rel=1e-6)
    assert ones.sum(0).tolist() == pytest.approx([0.1 * 2**20] * 4, rel=1e-6)


LAYERS = {
    "softmax": lambda x: x.softmax(-1),
    "softmax across rows": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "gelu": F.gelu,
    "silu": F.silu,
    "layer_norm": lambda x: F.layer_norm(x, [37], x[0, 0, 0], x[0, 0, 1]),
    "group_norm": lambda x: F.group_norm(x, 2, x[0, :, 0, 0], x[1, :, 0, 0]),
    "batch_norm": lambda x: F.batch_norm(x, None, None, x[0, :, 0, 0], x[1, :, 0, 0], training=True),
    "eval batch_norm": lambda x: F.batch_norm(
        x, x[0, :, 1, 0], flow.ones(6, dtype=x.dtype), x[0, :, 0, 0], x[1, :, 0, 0]
    ),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_layers_are_one_kernel(tuned, layer):
    agrees(tuned, "formula", LAYERS[layer], noise(3, 6, 5, 37))
    assert "elementwise" not in tuned


@formula
def moving_average(value, average, rate):
    average = average * rate + value * (1 - rate)
    return value - average, average


def test_update_writes_all_results_in_place_and_keeps_numbers_exact(tuned):
    def step(value, average):
        value, average = value.clone(), average.clone()
        moving_average.update([value, average], value, average, 0.99999)
        assert value._version == average._version == 1
        return value, average

    agrees(tuned, "formula", step, noise(1000), flow.zeros(1000))


def test_a_body_with_no_generated_form_runs_op_by_op(tuned):
    assert formula(lambda input: input.cumsum(0) * 2)(flow.ones(3)).tolist() == [2, 4, 6]
    assert "formula" not in tuned
