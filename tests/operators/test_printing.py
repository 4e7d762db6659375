import math

import pytest
import torch

import flowcompat
from tests.parity import T

TENSORS = [
    *[T(*shape) for shape in ((), (0,), (0, 3), (1,), (30,), (2, 3), (2, 3, 20), (2000,), (40, 40), (7, 2, 8, 11))],
    *[T(3, 9, dtype=name) for name in ("float64", "float16", "bfloat16", "int64", "int8", "bool", "complex64")],
    *[T(*shape, dtype=name) for shape in ((), (0,), (2, 0), (1100,)) for name in ("int64", "bool", "complex128")],
    *[T(n, dtype="int16") for n in range(12, 20)],
    T(values=[1.0, 20.0, -300.0]),
    T(values=[0.0, 0.0]),
    T(values=[1.0, 1e4]),
    T(values=[1e9, 2e9]),
    T(values=[1e-5, 2e-5, 0.0]),
    T(values=[-0.5, 1000.25]),
    T(values=[math.nan, math.inf, -math.inf, 1.0]),
    T(values=[math.nan, 0.5, -0.0]),
    T(values=[1 + 2j, 30 - 0.5j], dtype="complex64"),
]
OPTIONS = [
    {},
    {"profile": "short"},
    {"precision": 8, "linewidth": 40},
    {"sci_mode": True},
    {"sci_mode": False},
    {"threshold": 5, "edgeitems": 1},
]


@pytest.fixture(params=OPTIONS, ids=str)
def options(request):
    for engine in (torch, flowcompat):
        engine.set_printoptions(**request.param)
    yield
    for engine in (torch, flowcompat):
        engine.set_printoptions(profile="default")


@pytest.mark.parametrize("tensor", TENSORS, ids=repr)
def test_values_print_as_in_torch(tensor, options):
    assert repr(tensor.build(flowcompat, "cpu", 0)) == repr(tensor.build(torch, "cpu", 0))


@pytest.mark.parametrize(
    "make",
    [
        lambda e: e.ones(2, requires_grad=True),
        lambda e: e.ones(16, dtype=e.float64, requires_grad=True).view(-1),
        lambda e: e.ones(2, 3, device="meta"),
        lambda e: e.ones(2, dtype=e.int64, device="meta"),
        lambda e: e.ones(0, device="meta"),
        lambda e: e.nn.Parameter(e.ones(2, 2)),
        lambda e: e.ones(2, 2).as_subclass(type("Marked", (e.Tensor,), {})),
        lambda e: e.ones(2).to(e.float8_e4m3fn),
    ],
)
def test_notes_print_as_in_torch(make):
    assert str(make(flowcompat)) == str(make(torch))
