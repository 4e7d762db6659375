import copy
import pickle

import numpy as np
import pytest
import torch

import flowcompat
from tests.parity import Case, Named, T, assert_same, flatten, to_numpy

DTYPES = [Named(name) for name in ("float32", "float64", "float16", "bfloat16")]

DRAWS = [
    *[Case(op, n, dtype=dtype) for op in ("rand", "randn") for n in (0, 5, 16, 39, 3000) for dtype in DTYPES],
    *[Case(op, n, dtype=Named("complex64")) for op in ("rand", "randn") for n in (3, 20)],
    *[Case("randn", 2**15 + extra) for extra in (0, 7, 16, 21)],
    *[Case(op, T(2, 3, 4, 5, channels_last=True)) for op in ("rand_like", "randn_like")],
    *[Case("Tensor.uniform_", T(500, dtype=dtype.name), -0.3, 2) for dtype in DTYPES],
    *[Case("Tensor.normal_", T(n, dtype=dtype.name), 1, 0.02) for dtype in DTYPES for n in (7, 50)],
    Case("Tensor.uniform_", T(4, 5, transposed=True), **{"from": 2, "to": 3}),
    Case("Tensor.uniform_", T(4, 5, gaps=True)),
    Case("Tensor.normal_", T(5, 5, transposed=True)),
    Case(lambda e: [e.randn(3), e.rand(2), e.randn(20), e.randn(1), e.randn(2).double()], why="a spare normal waits"),
    Case("normal", 2.0, 3.0, (4, 5)),
    Case("normal", T(4, 5), 0.5),
    Case("normal", 1.0, T(4, 5, range=(0, 1))),
    Case("normal", T(4, 1), T(5, range=(0, 1))),
    *[Case("randint", high, (9,)) for high in (1, 1003, 2**28 - 1, 2**28, 2**32, 2**40)],
    *[Case("randint", -3, 100, (9,), dtype=Named(name)) for name in ("int8", "int32", "float32", "float64")],
    Case("randint", low=2, high=5, size=(3,)),
    Case("randint", 2, (8,), dtype=Named("bool")),
    Case("randint_like", T(3, 4), 2, 9),
    *[
        Case("Tensor.random_", T(9, dtype=name), *bounds)
        for name in ("uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
        for bounds in ((), (7,), (3, None))
    ],
    Case("Tensor.random_", T(9, dtype="bool")),
    Case("Tensor.random_", T(9, dtype="int64"), -(2**63), None),
    *[Case("randperm", n) for n in (0, 1, 2, 3, 30, 5000)],
    Case("randperm", 10, dtype=Named("float32")),
    *[Case("bernoulli", T(6, 7, range=(0, 1), dtype=dtype.name)) for dtype in DTYPES],
    Case("bernoulli", T(6, 7, range=(0, 1), transposed=True)),
    Case("bernoulli", T(6, 7), 0.3),
    Case("Tensor.bernoulli_", T(6, 7, dtype="bool"), T(7, range=(0, 1))),
    *[
        Case(f"Tensor.{name}_", T(30, dtype=dtype), 0.4)
        for name in ("exponential", "cauchy", "geometric", "log_normal")
        for dtype in ("float32", "float64", "bfloat16")
    ],
    *[Case("poisson", T(200, range=(0, high))) for high in (0, 4, 30, 1e4)],
    *[
        Case("multinomial", T(*shape, range=(0, 1)), count, replacement)
        for shape in ((50,), (4, 50))
        for count in (1, 20)
        for replacement in (False, True)
    ],
    Case("nn.functional.dropout", T(4, 25), 0.3),
    Case("nn.functional.dropout", T(4, 25, transposed=True), 0.3, inplace=True),
    Case("nn.functional.dropout", T(4, 25, dtype="bfloat16"), 0.3),
    *[Case("nn.functional.dropout", T(4, 5), p) for p in (0.0, 1.0)],
    *[Case("nn.functional.dropout1d", T(*shape)) for shape in ((9, 2), (3, 4, 2))],
    *[Case("nn.functional.dropout2d", T(*shape)) for shape in ((3, 4, 2), (3, 4, 2, 2))],
    *[Case("nn.functional.dropout3d", T(*shape)) for shape in ((9, 2, 2, 2), (3, 4, 2, 2, 2))],
    *[Case(f"nn.functional.{name}_dropout", T(3, 4, 5), 0.3, True) for name in ("alpha", "feature_alpha")],
    *[Case(name, T(3, 4, 5), 0.3, True) for name in ("dropout_", "feature_dropout", "native_dropout")],
]

MISTAKES = [
    Case("rand", 3, dtype=Named("int64")),
    Case("randint", 5, 5, (2,)),
    Case("randint", 0, 300, (2,), dtype=Named("uint8")),
    Case("randperm", -1),
    Case("Tensor.uniform_", T(2), 2, 1),
    Case("Tensor.normal_", T(2), 0, -1),
    Case("Tensor.exponential_", T(2), 0),
    Case("bernoulli", T(values=[1.5])),
    Case("poisson", T(values=[-1.0])),
    Case("multinomial", T(values=[0.0, 0.0]), 1),
    Case("multinomial", T(values=[float("nan"), 1.0]), 1),
    Case("multinomial", T(values=[1.0, 1.0]), 3),
    Case(lambda e: e.ones(2, requires_grad=True).normal_(), why="a leaf"),
    Case(lambda e: e.ones(1).expand(3).uniform_(), why="overlap"),
    Case(lambda e: e.set_rng_state(e.zeros(5056, dtype=e.uint8, device="cpu")), why="a damaged state"),
]


@pytest.mark.parametrize("case", DRAWS, ids=repr)
@pytest.mark.filterwarnings("ignore")
def test_the_seeded_stream_is_torchs(case):
    results = []
    for engine in (flowcompat, torch):
        engine.manual_seed(7)
        results.append([*case.run(engine, "cpu")[0], engine.randint(2**20, (2,))])
    for got, want in zip(*results, strict=True):
        assert_same(got, want, strides=True)


@pytest.mark.parametrize("case", MISTAKES, ids=repr)
def test_bad_input_raises(case, device):
    for engine, place in ((torch, "cpu"), (flowcompat, device)):
        with pytest.raises(RuntimeError):
            case.run(engine, place)


@pytest.mark.parametrize("words", [0, 3, 624, 700])
def test_states_pass_between_the_engines(words):
    states = []
    for engine in (flowcompat, torch):
        source = engine.Generator().manual_seed(-5)
        engine.rand(words, generator=source)
        engine.randn(min(words, 1), generator=source)
        states.append(source.get_state().numpy())
    ours = flowcompat.Generator().set_state(flowcompat.from_numpy(states[1]))
    theirs = torch.Generator().set_state(torch.from_numpy(states[0]))
    assert ours.initial_seed() == theirs.initial_seed() == 2**64 - 5
    assert_same(flowcompat.randn(9, generator=ours), torch.randn(9, generator=theirs))


def test_a_new_generator_has_torchs_seed_and_survives_copying():
    source = flowcompat.Generator()
    assert_same(flowcompat.rand(3, generator=source), torch.rand(3, generator=torch.Generator()))
    twins = [source, source.clone_state(), copy.deepcopy(source), pickle.loads(pickle.dumps(source))]
    assert len({flowcompat.rand(1, generator=each).item() for each in twins}) == 1


def test_fork_rng_and_meta_leave_the_stream_alone():
    assert flowcompat.manual_seed(3) is flowcompat.default_generator
    before = flowcompat.get_rng_state()
    with flowcompat.random.fork_rng():
        flowcompat.manual_seed(4)
        flowcompat.randn(5)
    assert flowcompat.randn(10**6, 10**6, device="meta").uniform_().is_meta
    assert before.equal(flowcompat.get_rng_state())


def test_dropout_passes_the_gradient_of_what_it_kept(device):
    input = flowcompat.ones(100, device=device, requires_grad=True)
    (output,) = flatten(flowcompat.nn.functional.dropout(input, 0.5))
    output.sum().backward()
    assert input.grad.equal(output) and set(output.tolist()) == {0, 2}


def test_a_large_poisson_sample_has_the_right_moments(device):
    flowcompat.manual_seed(0)
    counts = to_numpy(flowcompat.poisson(flowcompat.full((100_000,), 12.0, device=device)))
    np.testing.assert_allclose([counts.mean(), counts.var()], 12, rtol=0.02)
