"""Calls for which CuPy's function of the same name does not give torch's answer."""

import math

import pytest

import flowcompat as flow
from tests.parity import Case, T, matches_torch

DIVIDENDS = T(values=[[1.0], [-1.0], [0.0], [7.5], [1e17], [math.inf]], dtype="float64", grad=False)
DIVISORS = T(values=[0.1, -0.1, 3.0, 0.0, math.inf, -math.inf], dtype="float64", grad=False)
LARGE = T(values=[[2**62 + 1], [-(2**62) - 1], [6]], dtype="int64")
SMALL = T(values=[3, -3, 2**61], dtype="int64")
COMPLEX = T(values=[0, 1j, 2], dtype="complex64", grad=False)

CASES = [
    *[Case(name, DIVIDENDS, DIVISORS) for name in ("floor_divide", "remainder", "fmod")],
    *[Case(name, LARGE, SMALL) for name in ("floor_divide", "remainder", "fmod")],
    *[Case(f"logical_{name}", COMPLEX, T(2, 1, dtype="complex64", grad=False)) for name in ("and", "or", "xor")],
    Case("logical_not", COMPLEX),
    Case("topk", T(values=[math.nan, *range(999)]), 2),
    Case("special.airy_ai", T(5)),
    Case("matmul", T(2, 3, 4, dtype="bfloat16"), T(2, 4, 2, dtype="bfloat16")),
    Case("index_add", T(3, dtype="int8"), 0, T(values=[0, 0], dtype="int64"), T(2, dtype="int8")),
    Case("index_select", T(3), 0, T(values=[3], dtype="int64"), raises=IndexError),
    Case("nn.functional.embedding", T(values=[5] * 40, dtype="int64"), T(5, 2), raises=IndexError),
    Case("linalg.cholesky", T(values=[[1.0, 2.0], [2.0, 1.0]]), raises=RuntimeError),
    Case("linalg.inv", T(values=[[1.0, 1.0], [1.0, 1.0]]), raises=RuntimeError),
    Case(lambda t, x: t.full_like(x, -0.0).signbit(), T(2), why="full of minus zero"),
    Case(lambda t, x: x.clone().fill_(-0.0).signbit(), T(2), why="fill with minus zero"),
]
test_matches_torch = matches_torch(CASES)


@pytest.mark.parametrize("shift", [1, -1])
def test_a_copy_may_overlap(device, shift):
    numbers = flow.arange(5, device=device)
    target, source = (numbers[1:], numbers[:-1])[::shift]
    expected = source.tolist()
    assert target.copy_(source).tolist() == expected
