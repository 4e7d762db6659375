from tests.parity import Case, T, matches_torch

BAG = "nn.functional.embedding_bag"
TABLE = T(6, 3)


def longs(*values):
    return T(values=values, dtype="int64")


INDICES = longs(1, 4, 4, 0, 5, 2, 1)

CASES = [
    *[
        case
        for mode in ("sum", "mean", "max")
        for case in (
            Case(BAG, INDICES, TABLE, longs(0, 3, 3, 6), mode=mode),
            Case(BAG, INDICES, TABLE, longs(0, 1, 3, 7), mode=mode, include_last_offset=True, padding_idx=-2),
            Case(BAG, T(3, 4, dtype="int32", range=(0, 6)), TABLE, mode=mode),
            Case(BAG, T(0, dtype="int64"), TABLE, longs(0, 0), mode=mode),
        )
    ],
    Case(BAG, INDICES, TABLE, longs(0, 3), mode="sum", per_sample_weights=T(7)),
    Case(BAG, INDICES, TABLE, longs(0, 3), max_norm=1.0),
    Case(BAG, longs([1, 0]), T(values=[[1.0, 2.0], [1.0, 0.0]]), mode="max", why="a tie"),
    Case(BAG, INDICES, TABLE, raises=ValueError),
    Case(BAG, INDICES, TABLE, longs(1, 3), raises=RuntimeError),
    Case(BAG, INDICES, TABLE, longs(0, 9), raises=RuntimeError),
    Case(BAG, INDICES, TABLE, longs(0), mode="min", raises=ValueError),
    Case(BAG, INDICES, TABLE, longs(0), per_sample_weights=T(7), raises=NotImplementedError),
]

test_matches_torch = matches_torch(CASES)
