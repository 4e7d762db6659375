import array
import math

import numpy as np
import pytest
import torch

import flowcompat
from tests.parity import Case, Named, T, assert_same, matches_torch

UNSET = {"skip": "values", "why": "uninitialised"}
DATA = [
    *(3, 2.5, True, 1j, [], [[], []], [1, True], [[1, 2.5], (3, 4)], range(3), [2**63 - 1, 1], [math.inf, 1e300]),
    *(np.float64(2), [np.float64(2), 1.0], [np.int8(2), np.int16(3)], [np.float16(1), 2]),
    *(np.arange(6).reshape(2, 3).T, np.array(2.0), [np.ones(2, "f4"), np.ones(2, "i8")], [np.ones(2), [1, 2]]),
    *([T(), T()], [T(1, dtype="bfloat16"), 2], T(2, 3, transposed=True), [[T(dtype="int32")], [T(dtype="int8")]]),
]

CASES = [
    *[Case("tensor", data, skip="meta", why="items are read") for data in DATA],
    *[Case("tensor", [0, 2.7, -1], dtype=Named(name)) for name in ("int8", "int64", "bool", "bfloat16", "complex64")],
    Case("tensor", [-1, 255], dtype=Named("uint8")),
    Case("tensor", [300], dtype=Named("uint8"), raises=RuntimeError),
    Case("tensor", [math.nan], dtype=Named("int64"), raises=RuntimeError),
    Case("tensor", [2**70], raises=(RuntimeError, ValueError)),
    Case("tensor", [[1, 2], [3]], raises=ValueError),
    Case("tensor", [[1], 2], raises=TypeError),
    Case("tensor", [1, [2]], raises=TypeError),
    Case("tensor", [T(2), T(2)], raises=ValueError),
    Case("tensor", "12", raises=TypeError),
    Case("tensor", None, raises=RuntimeError),
    Case("tensor", {1: 2}, raises=RuntimeError),
    Case("tensor", np.array(["a"]), raises=TypeError),
    Case("tensor", [1], requires_grad=True, raises=RuntimeError),
    Case("as_tensor", T(3)),
    Case("as_tensor", T(3), dtype=Named("float64")),
    Case("asarray", T(3), copy=True),
    Case("asarray", [1, 2], copy=False, raises=ValueError),
    Case("asarray", T(3), dtype=Named("int64"), copy=False, raises=ValueError),
    Case("Tensor.new_tensor", T(3, dtype="int16"), [1.5]),
    Case("Tensor.new", T(3, dtype="int16"), (1, 2)),
    Case("Tensor.new", T(3), 2, 3, **UNSET),
    Case("Tensor.new", T(3)),
    Case("empty", 2, 3, 4, 5, memory_format=Named("channels_last"), **UNSET),
    Case("empty_strided", (2, 3), (1, 4), **UNSET),
    Case("empty_permuted", (2, 3, 4), (1, 2, 0), **UNSET),
    Case("empty_like", T(2, 3, transposed=True), **UNSET),
    Case("zeros", size=(2, 0)),
    Case("zeros", 2, -1, raises=RuntimeError),
    Case("zeros", 2.0, raises=TypeError),
    Case("zeros", 2, colour=3, raises=TypeError),
    Case("ones", (), dtype=bool),
    *[Case("full", (2,), value) for value in (1, 2.5, True, 1j, -math.inf)],
    Case("full", (2,), 1e10, dtype=Named("float16"), raises=RuntimeError),
    Case("full_like", T(2, 3, 4, 5, channels_last=True, dtype="int8"), 2.7),
    Case("ones_like", T(2, 3, transposed=True), memory_format=Named("contiguous_format")),
    Case("Tensor.new_full", T(2, dtype="bfloat16"), (2, 3), 0.1),
    Case("Tensor.new_zeros", T(2), 3, dtype=Named("int32")),
    Case("scalar_tensor", 3),
    Case("eye", 2, 3),
    *[Case("arange", *bounds) for bounds in ((5,), (2, 2), (9, -1, -4), (0, 1, 0.1), (2.5,), (2**60, 2**60 + 3))],
    Case("arange", end=4, dtype=Named("bfloat16")),
    Case("arange", 0, 5, 1.5, dtype=Named("int32")),
    Case("arange", 0, 5, 1.5, dtype=Named("int64")),
    *[Case("arange", *bounds, raises=RuntimeError) for bounds in ((0, 1, 0), (2, 1), (math.inf,))],
    Case("range", 1, 4, 0.5),
    *[Case("linspace", -1, 2.5, steps) for steps in (0, 1, 2, 7)],
    Case("linspace", 0, 999, 50, dtype=Named("int64")),
    Case("linspace", 1j, 2, 3),
    Case("logspace", -1, 2, 5, base=3),
    Case("fill", T(2, 3), 2),
    Case("fill", T(2, 3), T()),
    Case(lambda e, x: x.clone().zero_() + x, T(3), why="zero_"),
    Case(lambda e, x: x.clone().expand(2, 3).fill_(4), T(3, grad=False), why="filling an expanded tensor"),
    Case(lambda e: e.ones(3, out=e.empty(0, dtype=e.int8)), why="out sets the dtype"),
]

test_matches_torch = matches_torch(CASES)


@pytest.mark.parametrize("bounds", [(1e-4, 0.02, 1000), (0.00085**0.5, 0.012**0.5, 1000), (0, 999, 50)])
def test_noise_schedules_agree_to_the_last_place(bounds):
    np.testing.assert_array_max_ulp(flowcompat.linspace(*bounds).numpy(), torch.linspace(*bounds).numpy(), 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda e: e.Tensor(),
        lambda e: e.Tensor([[1, 2]]),
        lambda e: e.Tensor(2, 3).zero_(),
        lambda e: e.Tensor(e.Size([2])).zero_(),
        lambda e: e.Tensor(e.arange(3)),
        lambda e: e.Tensor(np.arange(3.0)),
        lambda e: e.LongTensor([1.5, 2]),
        lambda e: e.ByteTensor(e.tensor([1, 2], dtype=e.uint8).untyped_storage()),
        lambda e: e.asarray(array.array("f", [1, 2])),
        lambda e: e.asarray(np.float64(2)),
    ],
)
def test_constructors(make):
    assert_same(make(flowcompat), make(torch))


def test_a_subclass_constructs_itself():
    class Marked(flowcompat.Tensor):
        pass

    assert type(Marked([1, 2])) is Marked


def test_only_tensor_copies_an_array():
    source = np.zeros(2, np.float32)
    made = [make(source) for make in (flowcompat.tensor, flowcompat.as_tensor, flowcompat.asarray)]
    source[0] = 1
    assert [each[0].item() for each in made] == [0, 1, 1]


def test_asarray_reads_part_of_a_storage_in_place():
    whole = flowcompat.arange(4.0)
    part = flowcompat.asarray(whole.untyped_storage()[4:12], dtype=flowcompat.uint8).view(dtype=flowcompat.float32)
    assert part.tolist() == [1, 2] and part.data_ptr() == whole.data_ptr() + 4


def test_a_list_that_holds_itself_is_refused():
    loop = []
    loop += [loop, loop]
    with pytest.raises(ValueError, match="too many dimensions"):
        flowcompat.tensor(loop)
