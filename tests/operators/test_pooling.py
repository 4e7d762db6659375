import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import flowcompat
from tests.parity import Case, T, assert_same, matches_torch

F = "nn.functional."
INPUTS = {1: T(2, 3, 11), 2: T(2, 3, 7, 8), 3: T(2, 2, 5, 6, 7)}
LAST, TIES = T(2, 3, 7, 8, channels_last=True), T(2, 2, 6, 7, dtype="int8", range=(0, 3))
NANS = T(values=[[[1, math.nan, 5, 5], [math.nan, 2, 5, 0], [-math.inf] * 4, [-math.inf] * 4]])


def then_relu_in_place(engine, input):
    return engine.nn.functional.max_pool2d(input, 2).relu_()


def unpooled(engine, input, **options):
    axes = input.ndim - 2
    values, indices = getattr(engine.nn.functional, f"max_pool{axes}d")(input, 2, return_indices=True)
    return getattr(engine.nn.functional, f"max_unpool{axes}d")(values, indices, 2, **options)


def seeded_fractional(engine, input):
    engine.manual_seed(0)
    return engine.nn.functional.fractional_max_pool2d(input, 2, output_ratio=(0.5, 0.7), return_indices=True)


def in_every_rank(name, *args, **kwargs):
    return [Case(f"{F}{name}{axes}d", input, *args, **kwargs) for axes, input in INPUTS.items()]


CASES = [
    *in_every_rank("max_pool", 2),
    *in_every_rank("max_pool", 3, 2, 1, 2, True, True),
    *in_every_rank("avg_pool", 2),
    *in_every_rank("avg_pool", 3, 2, 1, True),
    *in_every_rank("avg_pool", 4, 3, 2, True, False),
    *in_every_rank("adaptive_avg_pool", 1),
    *in_every_rank("adaptive_avg_pool", 3),
    *in_every_rank("adaptive_avg_pool", 13),
    *in_every_rank("adaptive_max_pool", 3, return_indices=True),
    *in_every_rank("lp_pool", 2, 3, 2, True),
    *[Case(unpooled, input, output_size=input.shape) for input in INPUTS.values()],
    Case(unpooled, T(2, 3, 4, 6)),
    Case("max_pool2d", LAST, (3, 2), [], (1, 0)),
    Case(F + "max_pool2d", T(3, 7, 8, dtype="bfloat16"), 3, 1),
    Case(F + "max_pool2d", T(0, 3, 4, 4), 2),
    Case(F + "max_pool2d_with_indices", TIES, 3, 1, 1),
    Case(F + "max_pool2d_with_indices", NANS, 2),
    Case(F + "max_pool2d_with_indices", T(1, 2, 190, 190), 3, 2, 1, why="large enough to go tap by tap"),
    Case(F + "max_pool1d_with_indices", T(2, 5000), 5000),
    Case(then_relu_in_place, INPUTS[2]),
    Case("adaptive_max_pool1d", INPUTS[1], 4),
    Case(F + "adaptive_max_pool2d", LAST, (None, 1)),
    Case(F + "adaptive_avg_pool2d", LAST, (2, None)),
    Case(F + "adaptive_avg_pool2d", T(3, 4, 5), (0, 2), skip="grad", why="torch refuses"),
    Case(F + "avg_pool2d", LAST, (2, 3), divisor_override=5),
    Case(F + "avg_pool2d", T(1, 5, 5, dtype="int64"), 2, 1),
    Case(F + "avg_pool2d", T(1, 4, 4, dtype="float16", range=(3e4, 6e4)), 4, why="the sum is too large for half"),
    Case(F + "avg_pool2d", T(0, 3, 4, 4), 2),
    Case(F + "avg_pool2d", NANS, 3, 1, 1, skip="second", why="NaN"),
    *[Case(F + "lp_pool1d", INPUTS[1], power, 2) for power in (1, math.inf, -math.inf)],
    Case(F + "lp_pool1d", T(values=[[0.0, 0, 1, 2]]), 2, 2, skip="second", why="undefined at zero"),
    Case(F + "fractional_max_pool2d", INPUTS[2], 2, (4, 5), None, True, T(2, 3, 2, range=(0, 1), grad=False)),
    Case(F + "fractional_max_pool3d", INPUTS[3], 2, (3, 1, 4), None, True, T(2, 2, 3, range=(0, 1), grad=False)),
    Case(seeded_fractional, T(3, 9, 11)),
    Case(F + "unfold", INPUTS[2], (2, 3), (2, 1), (1, 2), (3, 2)),
    Case(F + "unfold", T(2, 4, 4, transposed=True), 1),
    Case(F + "unfold", T(0, 2, 4, 4), 4),
    Case(F + "fold", T(2, 12, 9), (4, 5), (2, 3)),
    Case(F + "fold", T(9, 4), 5, 3, 2, 1, 2),
    Case(F + "max_pool2d", T(1, 3, 3), 4, raises=RuntimeError),
    Case(F + "max_pool2d", T(1, 3, 3), 2, padding=2, raises=RuntimeError),
    Case(F + "max_pool2d", T(1, 3, 3), 2, 0, raises=RuntimeError),
    Case(F + "max_pool2d", T(1, 3, 3), (2, 2, 2), raises=RuntimeError),
    Case(F + "max_pool2d", T(3, 3), 2, raises=RuntimeError),
    Case(F + "max_pool2d", T(1, 3, 3), 1.5, raises=TypeError),
    Case(F + "avg_pool2d", T(1, 3, 3), 2, divisor_override=0, raises=RuntimeError),
    Case(F + "adaptive_avg_pool2d", T(1, 3, 3), -1, raises=RuntimeError),
    Case(F + "max_unpool1d", T(1, 2), T(values=[[0, 9]], dtype="int64"), 2, raises=RuntimeError),
    Case(unpooled, INPUTS[1], output_size=(20,), raises=ValueError),
    Case(F + "fractional_max_pool2d", INPUTS[2], 2, 7, raises=RuntimeError),
    Case(F + "unfold", T(1, 3, 3), 4, raises=RuntimeError),
    Case(F + "fold", T(1, 4, 5), 3, 2, raises=RuntimeError),
]

test_matches_torch = matches_torch(CASES)


@settings(max_examples=150)
@given(
    *[st.integers(1, most) for most in (12, 5, 4)], st.integers(0, 2), st.integers(1, 3), st.booleans(), st.booleans()
)
def test_any_windows(size, kernel, stride, padding, dilation, ceil_mode, average):
    def pool(engine):
        input = T(1, 2, size, 6).build(engine, "cpu", 0)
        if average:
            return engine.nn.functional.avg_pool2d(input, kernel, stride, padding, ceil_mode, dilation > 1)
        return engine.nn.functional.max_pool2d(input, kernel, stride, padding, dilation, ceil_mode)

    try:
        want = pool(torch)
    except RuntimeError:
        with pytest.raises(RuntimeError):
            pool(flowcompat)
    else:
        assert_same(pool(flowcompat), want)
