import math

from tests.parity import Case, T, matches_torch

NAN, INF = math.nan, math.inf
ODD_VALUES = [1.0, NAN, -0.0, INF, 0.0, -NAN, -INF, -2.0, 1.0]
WITH_NAN, WHOLE = T(values=[[1.0, NAN, 3.0, 0.5], [2.0, 5.0, 4.0, 0.0]]), T(6, 2, dtype="int64", range=(0, 3))
EDGES = T(values=[-1.0, 0.0, 0.0, 1.0], grad=False)
TIED = (T(values=ODD_VALUES), T(values=ODD_VALUES * 40), T(300, 2, dtype="int16"), WHOLE, T())


def halve_values(engine, input, name, *args):
    values = getattr(input, name)(*args)[0]
    values /= 2
    return values


CASES = [
    *[Case("sort", input, dim=0, descending=down, stable=True) for input in TIED for down in (False, True)],
    *[Case("topk", T(2, width), 3, largest=largest) for width in (5, 2000) for largest in (False, True)],
    *[Case(name, x, 1) for name in ("median", "nanmedian", "argsort") for x in (WITH_NAN, T(2, 5))],
    *[Case(name, x) for name in ("median", "nanmedian", "msort") for x in (WITH_NAN, T(4, 2))],
    *[Case("quantile", T(3, 6), 0.3, 1, interpolation=way) for way in ("linear", "higher", "nearest", "midpoint")],
    *[Case(name, WITH_NAN, T(values=[0.2, 0.9], grad=False), 1, True) for name in ("quantile", "nanquantile")],
    *[
        Case(name, WHOLE, return_inverse=True, return_counts=True, dim=dim, skip="meta", why="depends on data")
        for name in ("unique", "unique_consecutive")
        for dim in (None, 0)
    ],
    *[
        Case(halve_values, T(3, 4), *call)
        for call in (("topk", 2), ("sort",), ("max", 1), ("kthvalue", 2), ("median", 1), ("mode",), ("cummax", 1))
    ],
    *[Case("bucketize", T(values=[0.0, NAN, -3.0, 0.5]), EDGES, right=right) for right in (False, True)],
    *[
        Case("searchsorted", T(values=[[1, 3, 3], [0, 2, 9]]), T(values=[[3, 0], [9, 10]]), side=s)
        for s in ("left", "right")
    ],
    Case("topk", T(3), 4, raises=RuntimeError),
    Case("kthvalue", T(3, 5), 2, 0, True),
    Case("mode", WHOLE, 0),
    Case("quantile", T(3), 1.5, raises=RuntimeError),
    Case("bincount", T(9, dtype="int64", range=(0, 5)), T(9, grad=False), 7),
    Case("bincount", T(values=[-1], dtype="int64"), raises=RuntimeError),
    Case("histc", T(40, grad=False), 5),
    Case("histogram", T(40, grad=False), 4, range=(-1.0, 1.0), density=True),
    Case("histogramdd", T(40, 2, grad=False), [2, 3], weight=T(40, grad=False)),
]
test_matches_torch = matches_torch(CASES)
