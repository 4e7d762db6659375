import itertools
import pickle

import pytest
import torch

import flowcompat as flow
from tests.parity import Case, Named, T, matches_torch

ALL = [name for name in dir(torch) if isinstance(getattr(torch, name), torch.dtype)]
USUAL = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
USUAL += ["complex64", "complex128"]


def outcome(action):
    try:
        return str(action())
    except (RuntimeError, TypeError) as error:
        return type(error)


@pytest.mark.parametrize("name", ALL)
def test_every_dtype_exists_and_can_be_stored(name):
    ours, theirs = getattr(flow, name), getattr(torch, name)
    for fact in ("itemsize", "is_floating_point", "is_complex"):
        assert getattr(ours, fact) == getattr(theirs, fact)
    assert repr(ours) == repr(theirs)
    assert pickle.loads(pickle.dumps(ours)) is ours
    raw = flow.ones(32, dtype=flow.uint8)
    assert raw.view(ours).clone().view(flow.uint8).equal(raw)


def test_promotion():
    for first, second in itertools.product([*USUAL, "uint16", "uint64", "float8_e5m2"], repeat=2):
        answers = [outcome(lambda e=e: e.promote_types(getattr(e, first), getattr(e, second))) for e in (flow, torch)]  # noqa: B023
        assert answers[0] == answers[1], (first, second)


def test_result_type_ranks_tensors_over_scalars():
    def operands(engine):
        tensors = [engine.ones(shape, dtype=getattr(engine, name)) for name in USUAL for shape in ((), (1,))]
        return [*tensors, True, 2, 2.5, 1j]

    pairs = [itertools.product(operands(engine), repeat=2) for engine in (flow, torch)]
    for ours, theirs in zip(*pairs):
        assert str(flow.result_type(*ours)) == str(torch.result_type(*theirs)), theirs


@pytest.mark.parametrize("name", [*USUAL[1:], "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"])
def test_limits(name):
    ours, theirs = ((e.iinfo if "int" in name else e.finfo)(getattr(e, name)) for e in (flow, torch))
    assert (repr(ours), ours.bits, ours.max, ours.min) == (repr(theirs), theirs.bits, theirs.max, theirs.min)


@pytest.mark.parametrize(
    "given", [("cpu",), ("cuda:1",), ("cuda", 0), ("meta",), ("gpu",), ("cuda:x",), ("cuda:0", 1), (1.5,)]
)
def test_device_names(given):
    assert outcome(lambda: repr(flow.device(*given))) == outcome(lambda: repr(torch.device(*given)))


def test_the_default_device_nests():
    with flow.device("meta") as meta:
        with flow.device("cpu"):
            assert flow.ones(1).is_cpu
        assert flow.ones(1).device == meta == flow.get_default_device()
    assert flow.ones(1).is_cpu


@pytest.mark.skipif(flow.cuda.is_available(), reason="there is a GPU")
def test_asking_for_a_missing_gpu_says_why():
    for action in (lambda: flow.ones(1, device="cuda"), lambda: flow.ones(1).cuda()):
        with pytest.raises(RuntimeError, match="CUDA is not available: CuPy"):
            action()


def test_the_version_compares_as_one():
    assert flow.__version__ >= "2.6"
    assert (2, 14) <= flow.__version__ < "10.0"


def test_size_stays_a_size():
    size = flow.ones(2, 3, 4).shape
    assert (repr(size[1:] + (5,)), size[:2].numel()) == ("torch.Size([3, 4, 5])", 6)  # noqa: RUF005


CASES = [
    *(
        Case("Tensor.to", T(3, 4, dtype=source, range=(0, 9)), Named(target))
        for source in USUAL[::3]
        for target in USUAL
    ),
    Case("Tensor.char", T(values=[300, -200, 127], dtype="int64"), why="wraps"),
    Case("Tensor.short", T(values=[70000, -3], dtype="int32"), why="wraps"),
    Case("Tensor.to", T(2, 3, transposed=True), dtype=Named("float64"), why="keeps the order of dimensions"),
    Case("Tensor.to", T(2, 3, gaps=True), copy=True),
    Case("Tensor.to", T(2, 3), T(1, dtype="float16")),
    Case("Tensor.to", T(2, 3, 4, 5), memory_format=Named("channels_last")),
    Case("Tensor.to", T(2, 3), memory_format=Named("channels_last"), raises=RuntimeError),
    Case("Tensor.to", T(2, 3), 1.5, 2, 3, 4, 5, raises=TypeError),
    Case("Tensor.contiguous", T(2, 3)),
    Case("Tensor.contiguous", T(2, 3, 4, 5, channels_last=True)),
    Case("clone", T(2, 3, 4, transposed=True)),
    Case("detach", T(2, 3), skip="forms", why="`detach_` is another op"),
    Case(lambda engine, a, b: a.clone().copy_(b), T(2, 3), T(3, dtype="bfloat16"), why="copy_"),
    Case("Tensor.copy_", T(2, 3), T(2), raises=RuntimeError),
    Case(lambda engine, a: a.expand(2, 3).add_(1), T(3), raises=RuntimeError, why="overlapping target"),
    Case("Tensor.item", T(1, 1, dtype="bfloat16")),
    Case("Tensor.item", T(2), raises=RuntimeError),
    Case("Tensor.tolist", T(2, 2, dtype="int8")),
    Case("Tensor.__bool__", T(2), raises=RuntimeError),
    Case("Tensor.__index__", T(), raises=TypeError),
]

test_matches_torch = matches_torch(CASES)
