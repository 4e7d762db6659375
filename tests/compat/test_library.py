import pytest
import torch

import flowcompat as flow
from tests.parity import assert_same


def define_weighted_sums(engine, name):
    seen = []

    def sums(xs, sizes, by=2.0, *, shift=0.0):
        seen.append(engine.is_grad_enabled())
        return sum(xs) * by + shift, [x * len(sizes) for x in xs]

    def setup_context(ctx, inputs, keyword_only_inputs, output):
        seen.append((inputs[1:], keyword_only_inputs))
        ctx.by = inputs[2]

    def backward(ctx, total, each):
        return [total * ctx.by * 10 + grad for grad in each], None, None

    schema = "(Tensor[] xs, int[] sizes, float by=2.0, *, float shift=0.0) -> (Tensor, Tensor[])"
    op = engine.library.custom_op(name, sums, mutates_args=(), schema=schema)
    op.register_autograd(backward, setup_context=setup_context)
    return seen


def test_custom_op_uses_the_registered_gradient_as_torch_does():
    def run(engine):
        seen = define_weighted_sums(engine, "tests::sums")
        xs = [engine.tensor([1.0, value], requires_grad=True) for value in (2.0, 3.0)]
        total, each = engine.ops.tests.sums(xs, [4, 5], shift=1.0)
        (total.sum() + each[1].square().sum()).backward()
        return seen, [total, *each, xs[0].grad, xs[1].grad]

    (seen, got), (expected_seen, expected) = run(flow), run(torch)
    assert seen == expected_seen
    for pair in zip(got, expected, strict=True):
        assert_same(*pair)


def test_custom_op_without_gradient_or_fake_says_so():
    @flow.library.custom_op("tests::double", mutates_args=())
    def double(x: flow.Tensor) -> flow.Tensor:
        return x * 2

    assert flow.ops.tests.double.default(flow.ones(1)).item() == 2
    with pytest.raises(RuntimeError, match="no autograd formula"):
        double(flow.ones(1, requires_grad=True)).backward()
    with pytest.raises(RuntimeError, match="no fake impl"):
        double(flow.ones(1, device="meta"))
    with pytest.raises(RuntimeError, match="missing a required argument"):
        double()
    double.register_fake(lambda x: x.new_empty(3))
    assert double(flow.ones(1, device="meta")).shape == (3,)


def test_mutating_op_and_autocast():
    @flow.library.custom_op("tests::bump", mutates_args=["x"])
    def bump(x: flow.Tensor) -> None:
        x.add_(1)

    x = flow.zeros(1)
    assert bump(x) is None and x.item() == 1
    with pytest.raises(ValueError, match="mutates_args"):
        flow.library.custom_op("tests::bad", lambda x: x, mutates_args=["y"])

    square = flow.library.custom_op("tests::square", lambda x: x @ x, mutates_args=())
    square.register_autocast("cpu", flow.float16)
    with flow.autocast("cpu", dtype=flow.bfloat16):
        assert square(flow.ones(2, 2)).dtype is flow.float16


def test_library_defines_overloads_and_kernels():
    library = flow.library.Library("tests_lib", "DEF")
    library.define("scale(Tensor x, Tensor by) -> Tensor")
    library.define("scale.Scalar(Tensor(a) x, float by=3., int[2] dims=[0, 1], str note='a,b') -> Tensor(a)")
    library.impl("scale", lambda x, by: x * by)
    flow.library.impl(library, "scale.Scalar", "CPU")(lambda x, by, dims, note: (x * by, dims, note))
    x = flow.ones(1, requires_grad=True)
    flow.ops.tests_lib.scale(x, flow.tensor(5.0)).backward()
    assert x.grad.item() == 5
    assert flow.ops.tests_lib.scale(x) == (3, [0, 1], "a,b")
    with pytest.raises(NotImplementedError, match="'Meta' backend"):
        flow.ops.tests_lib.scale(x.to("meta"), 2.0)
    with pytest.raises(RuntimeError, match="more than once"):
        library.define("scale(Tensor x) -> Tensor")
    with pytest.raises(RuntimeError, match="schema"):
        library.define("nonsense")
    library._destroy()
    assert not hasattr(flow.ops.tests_lib, "scale")


def test_aten_and_foreign_libraries():
    assert flow.ops.aten.add.Tensor(flow.ones(1), flow.ones(1), alpha=2).item() == 3
    assert not hasattr(flow.ops.aten, "nothing")
    with pytest.raises(OSError, match="cannot load extensions"):
        flow.ops.load_library("package/_C.so")
    with pytest.raises(RuntimeError, match="does not exist"):
        flow.library.register_autograd("tests::absent", print)
