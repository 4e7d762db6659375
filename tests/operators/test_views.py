import pytest
import torch

import flowcompat
from tests.parity import Case, Named, T, matches_torch


def changed(engine, input, name, *args):
    copy = input.clone()
    assert getattr(copy, name)(*args) is copy
    return copy


def part_assigned(engine, input, values):
    copy = input.clone()
    copy.imag = values
    return copy


CASES = [
    Case("Tensor.view", T(2, 3, 4), 6, -1),
    Case("Tensor.view", T(2, 3, 4, gaps=True), size=(4, 1, 6)),
    Case("Tensor.view", T(4, 6, transposed=True), 2, 2, 1, 3, 2),
    Case("Tensor.view", T(1), ()),
    Case("Tensor.view", T(0, 3), 3, 0, 2),
    Case("Tensor.view", T(4, 6, transposed=True), 24, raises=RuntimeError),
    Case("Tensor.view", T(4, 6), 5, -1, raises=RuntimeError),
    Case("Tensor.view", T(4, 6), -1, -1, raises=RuntimeError),
    Case("Tensor.view", T(0, 6), 0, -1, raises=RuntimeError),
    Case("Tensor.view", T(4, 6), 4.0, 6, raises=TypeError),
    *[Case("Tensor.view", T(3, 4), Named(name)) for name in ("int32", "uint8", "int64")],
    Case("Tensor.view", T(3, 3), Named("int64"), raises=RuntimeError),
    Case("Tensor.view", T(3, 4, transposed=True), Named("uint8"), raises=RuntimeError),
    Case("reshape", T(4, 6, transposed=True), (3, 8)),
    Case("reshape", T(4, 6), shape=[-1]),
    Case("flatten", T(2, 3, 4, 5, channels_last=True), 2),
    Case("flatten", T()),
    Case("flatten", T(2, 3), 1, 0, raises=RuntimeError),
    Case("ravel", T(3, 4, gaps=True)),
    Case("unflatten", T(2, 12), -1, (3, -1)),
    Case("unflatten", T(2, 12), 1, (5, 2), raises=RuntimeError),
    *[Case("squeeze", T(1, 3, 1), *dims) for dims in ((), (-1,), (1,), ((0, 2),))],
    Case("unsqueeze", T(2, 3, transposed=True), -2),
    Case("unsqueeze", T(2, 3), 3, raises=IndexError),
    *[Case(f"atleast_{rank}d", T(), T(2), T(2, 3)) for rank in (1, 2, 3)],
    Case("transpose", T(2, 3, 4), -1, 0),
    Case("swapaxes", T(2, 3, 4), axis0=1, axis1=0),
    Case("t", T(2, 3)),
    Case("t", T(2, 3, 4), raises=RuntimeError),
    Case("permute", T(2, 3, 4), (-1, 0, 1)),
    Case("permute", T(2, 3), (0, 0), raises=RuntimeError),
    Case("movedim", T(2, 3, 4, 5), (0, -1), (2, 0)),
    Case(lambda e, x: (x.T, x.mT, x.H, x.mH, x.real), T(2, 3), why="attributes"),
    Case("Tensor.expand", T(3, 1), 2, -1, 4),
    Case("Tensor.expand", T(3, 2), 3, 4, raises=RuntimeError),
    Case("Tensor.expand", T(3), -1, 3, raises=RuntimeError),
    Case("broadcast_tensors", T(3, 1), T(2), T()),
    Case("broadcast_shapes", (3, 1), 2, ()),
    Case("Tensor.sum_to_size", T(2, 3, 4), 3, 1),
    Case("select", T(2, 3), 1, -1),
    Case("select", T(2, 3), 1, 3, raises=IndexError),
    Case("narrow", T(2, 5), -1, -3, 2),
    Case("narrow", T(2, 5), 1, 4, 2, raises=RuntimeError),
    *[Case("diagonal", T(3, 4, 5), offset, 2, 0) for offset in (0, 1, -2, 9)],
    *[Case("Tensor.unfold", T(2, 7), 1, 3, step) for step in (1, 2, 4)],
    Case("Tensor.unfold", T(2, 7), 1, 8, 1, raises=RuntimeError),
    Case("as_strided", T(3, 4), (2, 3), (1, 2), 3),
    Case("as_strided", T(3, 4), (3, 4, 2), (1, 1, 0), why="overlap"),
    Case(lambda e, x: x.expand(3, 4).as_strided((2, 2), (1, 1)), T(4), why="overlapping input"),
    Case("as_strided", T(4), (5,), (1,), raises=RuntimeError),
    Case("as_strided", T(4), (2,), (-1,), 3, raises=RuntimeError),
    *[Case(name, T(2, 3, dtype="complex64", transposed=True)) for name in ("real", "imag", "view_as_real")],
    Case("view_as_complex", T(3, 2)),
    Case("view_as_complex", T(3, 2, transposed=True), raises=RuntimeError),
    Case(part_assigned, T(3, dtype="complex64"), T(3)),
    *[Case("split", T(7, 2), sizes) for sizes in (3, 9, [2, 0, 5])],
    Case("split", T(7), [2, 2], raises=RuntimeError),
    *[Case("chunk", T(2, length), 3, -1) for length in (0, 4, 7)],
    Case("unbind", T(2, 3), -1),
    *[Case("tensor_split", T(7, 2), cuts) for cuts in (3, (1, 5, 3, 20))],
    *[Case(name, T(2, 4, 6), 2) for name in ("hsplit", "vsplit", "dsplit")],
    Case("hsplit", T(2, 5), 2, raises=RuntimeError),
    Case(lambda e, x: (list(x), reversed(x)), T(3, 2), why="iteration"),
    Case(lambda e, x: iter(x), T(), raises=TypeError),
    Case("permute_copy", T(2, 3), (1, 0)),
    Case("split_copy", T(5, 3), 2),
    Case("slice_copy", T(5, 3), 0, 1, None, 2),
    Case("slice_scatter", T(5, 3), T(2, 3), 0, 1, None, 2),
    Case("select_scatter", T(5, 3), T(5), 1, 2),
    Case("diagonal_scatter", T(3, 4), T(3), 1),
    Case("diagonal_scatter", T(3, 4), T(2), raises=RuntimeError),
    Case("as_strided_scatter", T(3, 4, grad=False), T(2, 2), (2, 2), (4, 2), 1),
    Case(changed, T(2, 3), "t_"),
    Case(changed, T(2, 3), "as_strided_", (2, 2), (1, 2), 1),
    Case(lambda e, x: (x * 2)[1].unsqueeze_(1).mul_(x[0, 0]), T(2, 3), why="a view changes shape, then values"),
    Case(lambda e, x: x.clone().resize_(2, 2), T(2, 3), why="resize_"),
    Case(lambda e, x: x.clone().resize_(9)[:6], T(2, 3), why="growing keeps the values"),
    Case(lambda e, x: e.empty(0).set_(x.untyped_storage(), 1, (2, 2), (1, 2)), T(6, grad=False), why="set_ storage"),
    Case(lambda e, x: e.empty(0).set_(x).is_set_to(x), T(2, 3, grad=False), why="set_ tensor"),
    Case(lambda e, x: x.requires_grad_().t_(), T(2, 3), raises=RuntimeError, why="a leaf"),
    Case(lambda e, x: x.requires_grad_().clone().unbind()[0].zero_(), T(2, 3), raises=RuntimeError, why="a sibling"),
]

test_matches_torch = matches_torch(CASES)


def test_as_strided_scatter_gives_no_gradient_to_what_it_overwrote():
    input = flowcompat.ones(4, requires_grad=True)
    input.as_strided_scatter(flowcompat.zeros(2), (2,), (2,)).sum().backward()
    assert input.grad.tolist() == [0, 1, 0, 1]


SAVED = ("dim", "start", "end", "step", "split_size", "split_sizes", "self_sym_sizes")


@pytest.mark.parametrize(
    "make",
    [
        lambda e, x: x.view(-1),
        lambda e, x: x.t().reshape(-1),
        lambda e, x: x.expand(2, 4, 6),
        lambda e, x: x[:, 2:],
        lambda e, x: x[1:3, ::2],
        lambda e, x: x[0:4, 1],
        lambda e, x: x[...],
        lambda e, x: x.split(2, -1)[0],
        lambda e, x: x.split([1, 3])[1],
        lambda e, x: x.chunk(2, 1)[1],
        lambda e, x: x.unbind(-1)[0],
        lambda e, x: e.cat([x, x], -1),
        lambda e, x: e.cat([x, x], 1),
    ],
)
def test_nodes_read_as_pruning_tools_expect(make):
    def describe(engine):
        node = make(engine, engine.ones(4, 6, requires_grad=True)).grad_fn
        saved = {name: getattr(node, f"_saved_{name}", None) for name in SAVED}
        return node.name(), saved, [following.name() for following, _ in node.next_functions]

    assert describe(flowcompat) == describe(torch)
