from tests.parity import Case, T, matches_torch

ATTEND = "nn.functional.scaled_dot_product_attention"
QKV = T(2, 3, 4, 8), T(2, 3, 6, 8), T(2, 3, 6, 8)


def heads_last(engine, *tensors):
    return engine.nn.functional.scaled_dot_product_attention(*(each.transpose(1, 2) for each in tensors))


CASES = [
    Case(ATTEND, *QKV),
    Case(ATTEND, *QKV, is_causal=True, scale=0.3),
    Case(ATTEND, *QKV, T(2, 1, 4, 6, dtype="bool")),
    Case(ATTEND, *QKV, T(4, 6)),
    Case(ATTEND, *QKV, T(values=[[False], [True], [True], [False]], dtype="bool"), why="queries that see nothing"),
    Case(ATTEND, T(2, 6, 4, 8), T(2, 2, 5, 8), T(2, 2, 5, 8), enable_gqa=True),
    Case(ATTEND, T(4, 8), T(5, 8), T(5, 3)),
    Case(ATTEND, T(2, 1, 3, 4, 8), T(2, 3, 5, 8), T(1, 5, 2)),
    Case(ATTEND, *[T(1, 2, 4, 8, dtype="bfloat16")] * 3),
    Case(heads_last, *[T(2, 5, 3, 8)] * 3, why="the result is laid out like the query"),
    Case(ATTEND, T(2, 6, 4, 8), T(2, 2, 5, 8), T(2, 2, 5, 8), raises=RuntimeError),
    Case(ATTEND, T(4, 8), T(5, 7), T(5, 3), raises=RuntimeError),
    Case(ATTEND, T(4, 8), T(5, 8, dtype="float64"), T(5, 3), raises=RuntimeError),
    Case(ATTEND, *QKV, T(4, 5), raises=RuntimeError),
]

test_matches_torch = matches_torch(CASES)
