import math

import pytest

import flowcompat
from tests.parity import Case, Named, T, matches_torch

NAN, INF = math.nan, math.inf
BLOCK, WHOLE = T(2, 3, 4, transposed=True), T(3, 4, dtype="int8")
WITH_NAN = T(values=[[1.0, NAN, 3.0, NAN], [2.0, 5.0, 5.0, 0.0]])
WITH_ZEROS = T(values=[[2.0, 0.0, 3.0, 0.0, 1.5], [0.5, 4.0, 0.0, 2.0, 3.0]])
OVER_DIMS = ("sum", "mean", "nansum", "nanmean", "amax", "amin", "var", "std", "var_mean", "std_mean", "logsumexp")
SCANS = ("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp")

CASES = [
    *[Case(name, BLOCK, dim=dim, keepdim=keep) for name in OVER_DIMS for dim, keep in ((1, False), ((0, -1), True))],
    *[Case(name, x) for name in ("sum", "prod", "max", "min", "argmax", "any", "all") for x in (BLOCK, T(), WHOLE)],
    *[Case(name, WITH_NAN, 1) for name in ("max", "min", "argmin", "amax", "nansum", "nanmean", "cummax")],
    *[Case(name, T(0, 3), 0) for name in ("sum", "mean", "prod", "logsumexp", "any", "all")],
    *[Case(name, WITH_ZEROS, 1) for name in ("prod", "cumprod", "count_nonzero")],
    *[Case(name, x, -1) for name in SCANS for x in (T(2, 5), T())],
    *[Case("linalg.vector_norm", BLOCK, order, (0, 2)) for order in (2, 1, 0, 3, 0.5, -1, INF, -INF)],
    *[Case("norm", T(3, 4), order) for order in ("fro", "nuc", 1)],
    Case("sum", WHOLE, 0, dtype=Named("int8")),
    Case("sum", BLOCK, (0, 0), raises=RuntimeError),
    Case("sum", BLOCK, 3, raises=IndexError),
    Case("mean", WHOLE, raises=RuntimeError),
    Case("max", WITH_NAN),
    Case("max", T(0), raises=RuntimeError),
    Case("max", T(0, 3), 0, raises=IndexError),
    Case("aminmax", BLOCK, dim=1),
    Case("var", BLOCK, False),
    Case("std", T(3, 4, dtype="complex64"), 1, correction=2),
    Case("logsumexp", T(values=[[-INF, -INF], [INF, 1.0], [900.0, 901.0]], grad=False), 1),
    Case("logcumsumexp", T(7, dtype="complex128", range=(-0.5, 0.5)), 0),
    Case("cumsum", WHOLE, 1),
    Case("Tensor.sum_to_size", BLOCK, 3, 1),
    Case("Tensor.sum_to_size", BLOCK, 2, 1, raises=RuntimeError),
    Case("trace", T(3, 4)),
    Case("linalg.vector_norm", T(values=[0.0, 0.0]), skip="second", why="not smooth at zero"),
    Case("dist", T(3), T(2, 3), 3),
    Case("renorm", T(4, 3), 2, 0, 1.2),
    Case("diff", T(2, 5), 2, append=T(2, 1)),
    Case("gradient", T(4, 3), spacing=0.5),
    Case("gradient", T(4), spacing=[T(values=[0.0, 1.0, 1.5, 4.0])], edge_order=2),
    Case("trapezoid", T(4, 3), T(4), dim=0),
    Case("cumulative_trapezoid", T(2, 4), dx=0.5),
    Case("cov", T(3, 5), fweights=T(5, dtype="int64", range=(1, 4)), aweights=T(5, range=(0.1, 1))),
    Case("corrcoef", T(3, 5)),
]
test_matches_torch = matches_torch(CASES)


@pytest.mark.parametrize("dim", [0, 1])
def test_long_sums_stay_accurate_along_every_axis(dim, device):
    tenths = flowcompat.full((2, 500_000) if dim else (500_000, 2), 0.1, device=device)
    assert tenths.sum(dim).tolist() == pytest.approx([50_000] * 2, rel=1e-6)
    assert tenths.cumsum(dim).amax(dim).tolist() == pytest.approx([50_000] * 2, rel=1e-6)


@pytest.mark.parametrize("dtype", [flowcompat.float16, flowcompat.bfloat16])
def test_half_precision_accumulates_in_float32(dtype, device):
    assert flowcompat.ones(4096, 2, dtype=dtype, device=device).sum(0).tolist() == [4096, 4096]


def test_a_constant_has_no_variance(device):
    assert flowcompat.full((77,), 0.1, device=device).std().item() == 0
