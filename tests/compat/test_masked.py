import pytest
import torch

import flowcompat as flow
from tests.parity import assert_same

REDUCTIONS = ["sum", "mean", "var", "std", "amax", "amin", "logsumexp"]
CASES = [
    *((name, options) for name in REDUCTIONS for options in ({"dim": (0, 2), "keepdim": True}, {"dim": 1}, {})),
    *((name, {"dim": 2}) for name in ["argmax", "argmin", "softmax", "log_softmax", "cumsum", "cumprod"]),
    ("var", {"dim": 2, "unbiased": False}),
    ("mean", {"dim": 0}),
]


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_matches_torch(name, options):
    def run(engine):
        engine.manual_seed(0)
        mask = engine.tensor([[1, 0, 1, 1], [0, 1, 1, 0], [1, 0, 0, 1]]).bool()
        return getattr(engine.masked, name)(engine.rand(2, 3, 4), mask=mask, **options)

    assert_same(run(flow), run(torch))
