import functools
import math

import pytest

import flowcompat
from tests.parity import Case, Named, T, matches_torch

F = "nn.functional."
IN_PLACE = ["relu", "relu6", "silu", "mish", "elu", "selu", "celu", "leaky_relu", "rrelu"]
IN_PLACE += ["hardtanh", "hardsigmoid", "hardswish"]
OTHERS = ["gelu", "softplus", "logsigmoid", "hardshrink", "softshrink", "softsign", "tanhshrink", "sigmoid", "tanh"]
WIDE = T(3, 7, range=(-8, 8))
CORNERS = T(values=[-100, -3, -1, -0.5, 0, 0.5, 1, 3, 6, 20, 100])
SPECIAL = T(values=[-math.inf, math.inf, math.nan])


def in_place(engine, input, name, *args):
    changed = input.clone()
    options = {} if name.endswith("_") else {"inplace": True}
    assert getattr(engine.nn.functional, name)(changed[1:], *args, **options)._base is changed
    return changed


def seeded(engine, name, *args, **kwargs):
    engine.manual_seed(3)
    return functools.reduce(getattr, name.split("."), engine)(*args, **kwargs), engine.rand(1)


CASES = [
    *[Case(F + name, input) for name in IN_PLACE + OTHERS for input in (WIDE, T(), T(0, 2), T(3, 4, transposed=True))],
    *[Case(F + name, T(9, dtype="bfloat16"), skip="second", why="too coarse") for name in IN_PLACE + OTHERS],
    *[Case(F + name, CORNERS, skip="second", why="no second derivative at a corner") for name in IN_PLACE + OTHERS],
    *[Case(F + name, SPECIAL, skip="grad", why="undefined there") for name in IN_PLACE + OTHERS],
    *[Case(in_place, WIDE, name) for name in [*IN_PLACE, "relu_", "elu_", "selu_", "celu_", "leaky_relu_", "rrelu_"]],
    Case(in_place, WIDE, "threshold", 0.5, -2),
    Case(in_place, WIDE, "hardtanh_", -2, 3),
    Case("relu", T(4, 3, dtype="int8")),
    Case("relu", T(2, 3, 4, 5, channels_last=True)),
    Case(F + "relu6", T(9, dtype="int16")),
    Case(F + "gelu", T(3, 7, dtype="float64"), approximate="tanh"),
    Case(F + "gelu", CORNERS, approximate="tanh"),
    Case(F + "silu", T(5, dtype="complex64")),
    Case(F + "softplus", WIDE, 2, 3),
    Case(F + "elu", WIDE, 0.3),
    Case("celu", WIDE, 2.5),
    Case(F + "leaky_relu", WIDE, -2),
    Case("threshold", WIDE, 1, 9),
    Case("threshold", T(9, dtype="int64"), 0.5, 2.5),
    Case("hardshrink", WIDE, 3),
    Case("prelu", T(2, 3, 4), T(3)),
    Case("prelu", T(4), T(1)),
    Case("prelu", T(), T()),
    Case(F + "glu", T(4, 6)),
    Case(F + "glu", T(4, 3), 0),
    Case(seeded, F + "rrelu", WIDE, training=True),
    Case(seeded, F + "gumbel_softmax", WIDE, tau=0.5),
    Case(seeded, F + "gumbel_softmax", WIDE, hard=True, dim=0),
    *[
        Case(name, *arguments)
        for name in ("softmax", "log_softmax", F + "softmin")
        for arguments in [(WIDE, -1), (T(2, 3, 4, transposed=True), 1), (T(), 0), (T(2, 0), 1), (CORNERS, 0)]
    ],
    Case("softmax", T(3, 5, dtype="int64"), 0, dtype=Named("float64")),
    Case("softmax", T(3, 50, dtype="float16"), 1),
    Case("softmax", T(values=[[-math.inf, 0.0], [-math.inf, -math.inf]]), 1, skip="grad", why="NaN"),
    Case(F + "softmax", T(2, 3, 4)),
    Case(F + "log_softmax", T(2, 3)),
    Case("_softmax_backward_data", T(2, 3), T(2, 3), 1, Named("float32")),
    Case("_log_softmax_backward_data", T(2, 3), T(2, 3), 0, Named("float32")),
    Case("softmax", T(2, 3), 2, raises=IndexError),
    Case("softmax", T(3, dtype="int64"), 0, raises=NotImplementedError),
    Case("relu", T(3, dtype="bool"), raises=NotImplementedError),
    Case(F + "gelu", T(3, dtype="int64"), raises=NotImplementedError),
    Case(F + "gelu", T(3), approximate="quick", raises=RuntimeError),
    Case(F + "hardtanh", T(3), 2, 1, raises=ValueError),
    Case(F + "celu", T(3), 0, raises=RuntimeError),
    Case(F + "softshrink", T(3), -1, raises=RuntimeError),
    Case(F + "rrelu", T(3), 0.5, 0.1, raises=RuntimeError),
    Case(F + "glu", T(3), raises=RuntimeError),
    Case("prelu", T(2, 3), T(2), raises=RuntimeError),
]

test_matches_torch = matches_torch(CASES)


@pytest.mark.parametrize("name", IN_PLACE)
def test_a_leaf_is_not_changed_in_place(name):
    leaf = flowcompat.full((3,), -1.0, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        getattr(flowcompat.nn.functional, name)(leaf, inplace=True)
    assert leaf.tolist() == [-1, -1, -1]


def test_warnings_point_at_the_caller():
    with pytest.warns(UserWarning, match="Implicit dimension") as caught:
        flowcompat.nn.functional.softmax(flowcompat.ones(2))
    assert caught[0].filename == __file__
