import torch

import flowcompat
from tests.parity import Case, T, matches_torch

CASES = [
    Case("mm", T(3, 4), T(4, 5)),
    Case("mm", T(3, 4, transposed=True), T(4, 5, transposed=True)),
    Case("mm", T(3, 0), T(0, 5), why="an empty sum is zero"),
    Case("mm", T(3, 4, dtype="complex64"), T(4, 2, dtype="complex64")),
    Case("mm", T(3, 40, dtype="int8"), T(40, 2, dtype="int8"), why="wraps"),
    Case("mm", T(3, 4, dtype="int16"), T(4, 2, dtype="int16")),
    Case("mm", T(3, 300, dtype="bfloat16"), T(300, 2, dtype="bfloat16")),
    Case("mm", T(3, 4), T(5, 4), raises=RuntimeError),
    Case("mm", T(3, 4), T(4, 2, dtype="float64"), raises=RuntimeError),
    Case("mm", T(4), T(4, 2), raises=RuntimeError),
    Case("mm", T(3, 4), [[1.0]], raises=TypeError),
    Case("bmm", T(2, 3, 4), T(2, 4, 5)),
    Case("bmm", T(1, 3, 4), T(2, 4, 5), raises=RuntimeError),
    Case("addmm", T(3, 5), T(3, 4), T(4, 5)),
    Case("addmm", T(5), T(3, 4), T(4, 5), beta=0.5, alpha=2),
    Case("addmm", T(values=[float("nan")]), T(3, 4), T(4, 5), beta=0),
    Case("addmm", T(2, 3, 5), T(3, 4), T(4, 5), raises=RuntimeError),
    Case("baddbmm", T(2, 3, 5), T(2, 3, 4), T(2, 4, 5), alpha=0.5),
    *(
        Case("matmul", T(*left), T(*right))
        for left in [(4,), (3, 4), (2, 3, 4), (5, 1, 3, 4)]
        for right in [(4,), (4, 2), (2, 4, 3)]
    ),
    Case("matmul", T(), T(3), raises=RuntimeError),
    Case("matmul", T(2, 3, 4), T(3, 4, 5), raises=RuntimeError),
    Case(lambda engine, a, b: a @ b, T(2, 3), T(3), why="operator"),
    Case("nn.functional.linear", T(2, 3, 4), T(5, 4), T(5)),
    Case("nn.functional.linear", T(4), T(5, 4), T(5)),
    Case("nn.functional.linear", T(2, 3, 4, transposed=True), T(5, 4)),
    Case("nn.functional.linear", T(0, 4), T(5, 4), T(5)),
    Case("nn.functional.linear", T(3, 4), T(4)),
    Case("nn.functional.linear", T(3, 4), T(5, 3), raises=RuntimeError),
]

test_matches_torch = matches_torch(CASES)


def test_a_linear_layer_has_torchs_graph():
    def names(engine):
        node = engine.nn.Linear(3, 2)(engine.ones(4, 3, requires_grad=True).exp()).grad_fn
        return [node.name(), *(following.name() for following, _ in node.next_functions)]

    assert names(flowcompat) == names(torch)
