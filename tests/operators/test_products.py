import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import flowcompat
from tests.parity import Case, T, assert_same, matches_torch

LAYOUT = {"skip": "strides", "why": "the order in memory follows from how the product is arranged"}

CASES = [
    Case("einsum", "bhqd,bhkd->bhqk", T(2, 3, 4, 5), T(2, 3, 6, 5)),
    Case("einsum", "...ij, ...jk", T(2, 1, 3, 4), T(5, 4, 2), **LAYOUT),
    Case("einsum", "ii->i", T(3, 3)),
    Case("einsum", "iji", T(3, 2, 3)),
    Case("einsum", "i,j->ji", [T(3), T(2, dtype="int64")], **LAYOUT),
    Case("einsum", "ij,jk,kl,l->i", T(2, 3), T(3, 4), T(4, 5), T(5)),
    Case("einsum", "ij,jk", T(2, 0), T(0, 3)),
    Case("einsum", T(2, 3, dtype="complex64"), [0, 1], T(3, dtype="complex64"), [1], [0]),
    Case("einsum", "ij,jk", T(2, 3), T(4, 2), raises=RuntimeError),
    Case("einsum", "ij->ik", T(2, 3), raises=RuntimeError),
    Case("einsum", "ij->ii", T(2, 3), raises=RuntimeError),
    Case("einsum", "ii", T(2, 3), raises=RuntimeError),
    Case("einsum", "i1", T(2, 3), raises=RuntimeError),
    Case("einsum", "i,i", T(2), raises=RuntimeError),
    Case("tensordot", T(2, 3, 4), T(3, 4, 5)),
    Case("tensordot", T(3, 1, 4), T(4, 2, 5), dims=([-1, 1], [0, 2])),
    Case("tensordot", T(2), T(), dims=0),
    Case("tensordot", T(2, 3), T(4, 2), dims=1, raises=RuntimeError),
    Case("dot", T(5), T(5, gaps=True)),
    Case("dot", T(5, dtype="int8"), T(5, dtype="int8")),
    Case("dot", T(5), T(4), raises=RuntimeError),
    Case("dot", T(5), T(5, dtype="float64"), raises=RuntimeError),
    Case("vdot", T(4, dtype="complex64"), T(4, dtype="complex64")),
    Case("linalg.vecdot", T(2, 3), T(3)),
    Case("mv", T(3, 4, dtype="complex64", transposed=True), T(4, dtype="complex64")),
    Case("mv", T(3, 4), T(3), raises=RuntimeError),
    Case("addmv", T(3), T(3, 4), T(4), beta=0.5, alpha=2),
    Case("addbmm", T(3, 5), T(2, 3, 4), T(2, 4, 5), alpha=2),
    Case("addr", T(2, 3), T(2), T(3), beta=2, alpha=-1),
    Case("addr", T(values=[math.nan]), T(2), T(3), beta=0),
    Case("outer", T(2, dtype="int64"), T(3)),
    Case("outer", T(2, 2), T(3), raises=RuntimeError),
    Case("inner", T(2, 3), T(4, 5, 3)),
    Case("inner", T(), T(3)),
    Case("kron", T(2, 3), T(2, 1, 4)),
    Case("cross", T(3, 2), T(3, 2)),
    Case("linalg.cross", T(4, 3), T(1, 3)),
    Case("linalg.cross", T(4), T(4), raises=RuntimeError),
    Case("nn.functional.bilinear", T(2, 6, 3), T(2, 6, 4), T(5, 3, 4), T(5)),
    Case("nn.functional.bilinear", T(2, 3), T(1, 4), T(5, 3, 4), raises=RuntimeError),
    Case("vander", T(4), 3),
    Case("linalg.vander", T(2, 3, dtype="int32")),
    Case("linalg.multi_dot", [T(3), T(3, 6), T(6, 2), T(2, 5)]),
    Case("chain_matmul", T(2, 3), T(3, 4), T(4, 2)),
    *[Case("cdist", T(2, 4, 3), T(5, 3), p) for p in (0, 0.5, 1, 2, 3, math.inf)],
    Case("cdist", T(30, 3, dtype="float64"), T(2, 4, 3, dtype="float64")),
    Case("cdist", T(values=[[1.0, 2.0]]), T(values=[[1.0, 2.0], [1.0, 3.0]])),
    Case("cdist", T(2, 3), T(2, 4), raises=RuntimeError),
    Case("nn.functional.pdist", T(5, 3)),
    Case("nn.functional.pdist", T(4, 3), p=1),
]

test_matches_torch = matches_torch(CASES)


@settings(max_examples=150)
@given(st.lists(st.text("abcD", max_size=4), min_size=1, max_size=4), st.data())
def test_any_equation(terms, data):
    sizes = {label: data.draw(st.integers(1, 3)) for label in "abcD"}
    used = sorted(set("".join(terms)))
    output = data.draw(st.permutations(used))[: data.draw(st.integers(0, len(used)))]
    equation = ",".join(terms) + data.draw(st.sampled_from(["", "->" + "".join(output)]))
    operands = []
    for term in terms:
        broadcast = data.draw(st.sampled_from(" abcD"))
        operands.append(T(*[1 if label == broadcast else sizes[label] for label in term], dtype="float64"))
    case = Case("einsum", equation, *operands)
    assert_same(case.run(flowcompat, "cpu")[0][0], case.run(torch, "cpu")[0][0])


def test_cdist_in_blocks(monkeypatch):
    monkeypatch.setattr("flowcompat._operators.pairwise._BLOCK", 30)
    case = Case("cdist", T(7, 3), T(5, 3), 1)
    assert_same(case.run(flowcompat, "cpu")[0][0], case.run(torch, "cpu")[0][0])
