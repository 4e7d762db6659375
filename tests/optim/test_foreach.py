import pytest
import torch

import flowcompat as flow
from tests.optim.lists import assert_all_same

NAMES = [name.removeprefix("_foreach_") for name in dir(torch) if name.startswith("_foreach_")]
LIST = object()
ARGUMENTS = {
    **{
        name: [(LIST,), (0.5,), ([0.3, 0.6],)]
        for name in ("add", "sub", "mul", "div", "pow", "maximum", "minimum", "clamp_min", "clamp_max")
    },
    **{name: [(LIST, LIST), (LIST, LIST, 0.5), (LIST, LIST, [2, 3])] for name in ("addcmul", "addcdiv")},
    "lerp": [(LIST, 0.3), (LIST, LIST), (LIST, [0.1, 0.2])],
    "copy": [(LIST,)],
    "mm": [(LIST,)],
    "norm": [(), (1,), (float("inf"),)],
    "powsum": [(), (3,)],
}


@pytest.mark.parametrize("name", NAMES)
def test_matches_torch(name):
    def run(engine, arguments):
        engine.manual_seed(0)
        given = [[engine.rand(2, 2), engine.rand(3, 3)] if each is LIST else each for each in (LIST, *arguments)]
        return [*getattr(engine, f"_foreach_{name}")(*given), *given[0]]

    for arguments in ARGUMENTS.get(name.rstrip("_"), [()]):
        assert_all_same(run(flow, arguments), run(torch, arguments))


def test_keywords():
    def run(engine):
        ones = [engine.ones(2)]
        return (
            engine._foreach_add(ones, ones, alpha=3),
            engine._foreach_addcmul(ones, ones, ones, value=4),
            engine._foreach_pow(2, ones),
        )

    assert_all_same(run(flow), run(torch))


def test_lists_of_different_lengths_change_nothing():
    tensors = [flow.ones(1), flow.ones(1)]
    with pytest.raises(RuntimeError, match="same number of tensors"):
        flow._foreach_add_(tensors, tensors[:1])
    assert tensors[0].item() == 1
