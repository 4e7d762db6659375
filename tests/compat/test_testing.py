import numpy as np
import pytest
import torch

import flowcompat as flow

NAN, INF = float("nan"), float("inf")
PAIRS = [
    lambda t: (t.tensor([1.0, 2, 3]), t.tensor([1.0, 4, 5]), {}),
    lambda t: (t.tensor([[1, 2, 3]]), t.tensor([[1, 4, 5]]), {}),
    lambda t: (t.tensor(1.0), t.tensor(2.0), {}),
    lambda t: (t.tensor([1.0]), t.tensor([1.000005]), {}),
    lambda t: (t.tensor([1.0]).double(), t.tensor([1.000005]).double(), {}),
    lambda t: (t.tensor([1.0]).bfloat16(), t.tensor([1.01]), {"check_dtype": False}),
    lambda t: (t.tensor([NAN]), t.tensor([NAN]), {}),
    lambda t: (t.tensor([NAN, INF]), t.tensor([NAN, INF]), {"equal_nan": True}),
    lambda t: (t.tensor([1.0]), t.tensor([INF]), {}),
    lambda t: (t.tensor([2**62]), t.tensor([2**62 + 1]), {}),
    lambda t: (t.tensor([-1, 5]), t.tensor([1, 4]), {"rtol": 0, "atol": 2}),
    lambda t: (t.tensor([True]), t.tensor([False]), {}),
    lambda t: (t.tensor([1j]), t.tensor([1.1j]), {}),
    lambda t: (t.ones(2), t.ones(2).double(), {}),
    lambda t: (t.ones(2, 2), t.ones(2, 2).T, {"check_stride": True}),
    lambda t: ({"a": [t.ones(2)]}, {"a": (t.ones(3),)}, {}),
    lambda t: (t.nn.Parameter(t.ones(1)), t.ones(1), {"allow_subclasses": False}),
    lambda t: (t.ones(0), t.ones(0), {}),
    lambda t: (t.tensor(1.0), 1.0, {}),
    lambda t: (np.ones(2), np.ones(2) + 1e-9, {}),
    lambda t: ({"a": 1}, {"b": 1}, {}),
    lambda t: ([1], [1, 2], {}),
    lambda t: (1.0, 1, {}),
    lambda t: (np.float64(1), 1.0, {}),
    lambda t: (None, None, {}),
    lambda t: ("a", "a", {}),
    lambda t: (1, 1, {"rtol": 1}),
    lambda t: (1, 2, {"msg": str.upper}),
]


def failure(engine, pair):
    actual, expected, options = pair(engine)
    try:
        engine.testing.assert_close(actual, expected, **options)
    except Exception as error:
        return error
    return None


@pytest.mark.parametrize("pair", PAIRS)
def test_assert_close_passes_and_fails_as_torch_does(pair):
    assert type(failure(flow, pair)) is type(failure(torch, pair))


@pytest.mark.parametrize("pair", [*PAIRS[:3], PAIRS[-1]])
def test_assert_close_reports_the_worst_element(pair):
    assert str(failure(flow, pair)) == str(failure(torch, pair))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "float32"])
def test_make_tensor_covers_the_same_range(dtype):
    ours, theirs = (t.testing.make_tensor(5000, dtype=getattr(t, dtype), device="cpu").float() for t in (flow, torch))
    assert [round(bound.item()) for bound in ours.aminmax()] == [round(bound.item()) for bound in theirs.aminmax()]


def test_make_tensor_options():
    made = flow.testing.make_tensor(
        (9, 9), dtype=flow.int32, device="cpu", low=0, high=2, exclude_zero=True, noncontiguous=True
    )
    assert made.shape == (9, 9) and not made.is_contiguous() and (made == 1).all()
    with pytest.raises(ValueError, match="less than"):
        flow.testing.make_tensor(1, dtype=flow.float32, device="cpu", low=1, high=0)
