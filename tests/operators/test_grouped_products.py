from tests.parity import Case, T, matches_torch

GROUPED = "nn.functional.grouped_mm"


def ends(*values):
    return T(values=values, dtype="int32")


CASES = [
    Case(GROUPED, T(12, 4), T(3, 4, 8), offs=ends(4, 4, 12)),
    Case(GROUPED, T(2, 8, 4), T(4, 12), offs=ends(4, 12)),
    Case(GROUPED, T(4, 12), T(12, 8), offs=ends(4, 12)),
    Case(GROUPED, T(2, 4, 8), T(2, 8, 12)),
    Case(GROUPED, T(12, 4), T(3, 4, 8), raises=RuntimeError),
    Case(GROUPED, T(12, 4), T(3, 4, 8), offs=ends(4, 12), raises=RuntimeError),
    Case(GROUPED, T(2, 4, 8), T(2, 8, 12), bias=T(2, 12), raises=RuntimeError),
]

test_matches_torch = matches_torch(CASES)
