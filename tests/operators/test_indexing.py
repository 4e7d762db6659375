import numpy as np

from tests.parity import Case, T, matches_torch


def I(values, dtype="int64"):  # noqa: E743
    return T(values=values, dtype=dtype)


def get(engine, input, index):
    return input[index]


def put(engine, input, index, value):
    copy = input.clone()
    copy[index] = value
    return copy


ALL = slice(None)
MASK = T(3, 4, dtype="bool")
SPREAD = I([[0, 2, 2], [1, 2, 0]])
REDUCTIONS = ("prod", "mean", "amax", "amin")

CASES = [
    *[
        Case(get, T(3, 4, 5), index)
        for index in (
            np.int64(1),
            I(1),
            (slice(np.int32(1), 99), None, ..., -1),
            True,
            (0, False),
            [],
            [2, -1, 2],
            [True, False, True],
            range(2),
            np.array([[0], [2]], np.int16),
            [[0, 1], [1, 2]],
            (I([[0], [2]]), ALL, I([1, 4], "int32")),
            (0, ALL, [1, 4]),
            MASK,
            (ALL, T(4, dtype="bool"), None),
            I([1, 0, 1], "uint8"),
        )
    ],
    *[
        Case(get, T(3, 4), index, raises=IndexError)
        for index in (3, (0, 0, 0), 1.0, [3], [-4], I([1.0], "float32"), T(4, dtype="bool"), ([0, 1], [0, 1, 2]))
    ],
    Case(get, T(3), I(list(range(50))), raises=IndexError),
    Case(get, T(), 0, raises=IndexError),
    Case(get, T(3), slice(None, None, -1), raises=ValueError),
    Case(get, T(3), slice(1.0, None), raises=TypeError),
    Case(put, T(3, 4), (ALL, 1), 2.5),
    Case(put, T(3, 4, dtype="int64"), 1, T(1, 1, 4)),
    Case(put, T(3, 4), ..., T(4)),
    Case(put, T(3, 4), MASK, 7),
    Case(put, T(3, 4, 2), MASK, T()),
    Case(put, T(3, 4, 2), MASK, T(2)),
    Case(put, T(3, 4), MASK, T(dtype="float64")),
    Case(put, T(3, 4), [0, 2], T(dtype="int64"), raises=RuntimeError),
    Case(put, T(3, 4), (ALL, [3, 0]), T(3, 2)),
    Case(put, T(3, 4, 5), ([0, 2], ALL, [1, 1]), T(2, 4)),
    Case(put, T(3, 4), False, 1),
    Case(put, T(3, 4), 0, T(3), raises=RuntimeError),
    Case(put, T(3, 4), [0, 1], T(3, 4), raises=RuntimeError),
    Case(put, T(3, 4), [0, 1], T(2, 4, dtype="float64"), raises=RuntimeError),
    Case(put, T(3, 4), [0, 3], 1, raises=IndexError),
    Case(put, T(3, 4), 0, [1, 2, 3, 4], raises=TypeError),
    Case(put, T(3, dtype="int8"), 0, 300, raises=RuntimeError),
    Case(lambda e, x: (2 in x, 7 in x), I([1, 2]), why="contains"),
    *[
        Case("index_put", T(3, 4, dtype=dtype, transposed=True), (I([0, -1, 0]),), T(4, dtype=dtype), True)
        for dtype in ("float32", "bfloat16", "int8", "bool", "complex64")
    ],
    Case("index_select", T(3, 4, transposed=True), 1, I([3, 3, 0])),
    Case("index_select", T(), 0, I([0])),
    Case("index_select", T(3), 0, I([-1]), raises=IndexError),
    Case("gather", T(3, 4), 0, SPREAD),
    Case("gather", T(3, 4), 1, I([[4]]), raises=RuntimeError),
    Case("gather", T(3, 4), 1, I([[-1]]), raises=RuntimeError),
    Case("take", T(3, 4, transposed=True), I([[11, -2], [0, 0]])),
    Case("take", T(3, 4), I([12]), raises=IndexError),
    Case("take_along_dim", T(2, 4), I([[3, 0]]), 1),
    Case("put", T(3, 4, transposed=True), I([5, -1, 5]), T(3), True),
    Case("scatter", T(3, 4), 0, I([[0, 2], [1, 0]]), T(2, 2)),
    Case("scatter", T(3, 4), 1, SPREAD, value=2),
    Case("scatter", T(3, 4), 1, SPREAD, 2, reduce="multiply"),
    Case("scatter", T(3, 4), 1, SPREAD, T(2, 2), raises=RuntimeError),
    Case("scatter", T(3, 4), 0, I([[3]]), 1, raises=RuntimeError),
    Case("scatter_add", T(3, 4, transposed=True), 1, SPREAD, T(2, 3)),
    *[
        Case("scatter_reduce", T(3, 4, dtype=dtype), 1, SPREAD, T(2, 3, dtype=dtype), reduce, include_self=own)
        for reduce in ("sum", *REDUCTIONS)
        for own in (True, False)
        for dtype in ("float32", "int16")
    ],
    Case("scatter_reduce", T(values=[1.0, 5]), 0, I([0, 0, 1]), T(values=[1.0, 1, 2]), "amax", why="ties"),
    Case(
        *("scatter_reduce", T(values=[2.0, 3]), 0, I([0, 0, 1, 1]), T(values=[0.0, 4, 0, 0]), "prod"),
        skip="second",
        why="with zeros, only the first order is defined here",
    ),
    *[Case("index_reduce", T(3, 2), 0, I([2, 0, 2]), T(3, 2), reduce) for reduce in REDUCTIONS],
    Case("index_add", T(2, 3, 2), 1, I([2, 2]), T(2, 2, 2), alpha=3),
    Case("index_add", T(3), 0, I([3]), T(1), raises=(IndexError, RuntimeError)),
    Case("index_copy", T(2, 3), 1, I([2, 0]), T(2, 2)),
    Case("index_fill", T(2, 3), 1, I([-1, 2]), T()),
    Case("index_fill", T(2, 3), 0, I([1]), 4),
    Case("masked_select", T(4), MASK),
    Case("masked_scatter", T(4), MASK, T(12)),
    Case("masked_scatter", T(3, 4), MASK, T(1), raises=RuntimeError),
    *[Case("argwhere", T(*shape, dtype="bool")) for shape in ((), (6,), (2, 3, 4))],
    Case("nonzero", MASK, as_tuple=True),
    Case("nonzero_static", MASK, size=20, skip="strides", why="row-major"),
    Case("unravel_index", I([0, 7, 11]), (3, 4), skip="strides", why="separate vectors"),
    Case("nn.functional.embedding", SPREAD, T(3, 4)),
    Case("nn.functional.embedding", SPREAD, T(3, 4), -2, scale_grad_by_freq=True, skip="second", why="torch's is off"),
    Case("nn.functional.embedding", SPREAD, T(4, 4), max_norm=1.0),
    *[Case("nn.functional.embedding", I([wrong]), T(3, 4), raises=IndexError) for wrong in (3, -1)],
    Case("nn.functional.one_hot", SPREAD),
    Case("nn.functional.one_hot", SPREAD, 2, raises=RuntimeError),
]

test_matches_torch = matches_torch(CASES)
