"""Random indices, chains of views and broadcasts, on both engines."""

import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import flowcompat
from tests.parity import Case, T, assert_same, check

shapes = st.lists(st.integers(0, 4) | st.integers(2, 4), max_size=4).map(tuple)
bounds = st.none() | st.integers(-5, 5)
slices = st.builds(slice, bounds, bounds, st.none() | st.integers(1, 3))


@st.composite
def indices(draw, shape, basic=False):
    """An index that fits `shape`, though its tensors need not broadcast."""
    items, dim = [], 0
    while dim < len(shape) and draw(st.integers(0, 5)):
        size = shape[dim]
        form = draw(st.sampled_from(["int", "slice", "new", "dots", *(() if basic else ("tensor", "mask", "bool"))]))
        if form == "dots":
            start = draw(st.integers(dim, len(shape)))
            return (
                *items,
                ...,
                *[draw(slices if basic or not n else st.sampled_from([-1, [0]])) for n in shape[start:]],
            )
        if form in ("new", "bool"):
            items.append(None if form == "new" else True)
            continue
        if form == "mask":
            covered = shape[dim : dim + draw(st.integers(1, 2))]
            items.append(T(*covered, dtype="bool"))
            dim += len(covered) - 1
        elif form == "tensor" and size:
            items.append(T(*draw(st.sampled_from([(), (1,), (2,), (3, 1)])), dtype="int64", range=(-size, size)))
        else:
            items.append(draw(st.integers(-size, size - 1) if form == "int" and size else slices))
        dim += 1
    return tuple(items)


def check_or_same_error(case):
    try:
        case.run(torch, "cpu")
    except (IndexError, RuntimeError) as error:
        case.raises = type(error)
    check(case)


@given(st.data(), shapes)
@settings(max_examples=150)
def test_reading(data, shape):
    index = data.draw(indices(shape))
    check_or_same_error(Case(lambda e, x, i: x[i], T(*shape), index, skip=("strides", "meta"), why="any dense result"))


def assigned(engine, input, index, rank):
    copy = input.clone()
    shape = copy[index].shape[rank:]
    copy[index] = engine.arange(float(math.prod(shape))).view(shape)
    return copy


@given(st.data(), shapes, st.integers(0, 3))
@settings(max_examples=150)
def test_writing(data, shape, rank):
    check_or_same_error(Case(assigned, T(*shape), data.draw(indices(shape)), rank, skip="meta", why="masks"))


@st.composite
def view_steps(draw, shape, overlapping):
    """A method and its arguments."""
    choices = [
        st.tuples(st.just("__getitem__"), indices(shape, basic=True)),
        st.tuples(st.just("permute"), st.permutations(range(len(shape)))),
        st.tuples(st.just("unsqueeze"), st.integers(0, len(shape))),
        st.tuples(st.just("reshape"), st.permutations(shape)),
        st.sampled_from([("squeeze",), ("flatten",)]),
    ]
    if len(shape) > 1:
        choices.append(st.sampled_from([("diagonal", 0), ("diagonal", -1), ("flatten", 1), ("flatten", 0, 1)]))
    if overlapping:
        choices.append(st.just(("expand", 2, *[size if size != 1 else 3 for size in shape])))
    if shape and shape[0] > 1:
        choices.append(st.just(("unfold", 0, 2, 1 if overlapping else 2)))
    return draw(st.one_of(choices))


def through(input, steps):
    for name, *args in steps:
        input = getattr(input, name)(*args)
    return input


def chain(data, shape, overlapping):
    steps = []
    for _ in range(data.draw(st.integers(1, 4))):
        steps.append(data.draw(view_steps(tuple(through(torch.empty(shape), steps).shape), overlapping)))
    return steps


@given(st.data(), shapes, st.booleans())
def test_chains_of_views(data, shape, transposed):
    steps = chain(data, shape, overlapping=True)
    check(Case(lambda e, x: through(x, steps), T(*shape, transposed=transposed), why=str(steps)))


@given(st.data(), shapes)
def test_writes_through_one_view_show_in_another(data, shape):
    written, watched = chain(data, shape, overlapping=False), chain(data, shape, overlapping=False)

    def program(engine, input, factor):
        base = input.clone()
        other = through(base, watched)
        through(base, written).mul_(factor).add_(1)
        return base, other

    check(Case(program, T(*shape), T()))


@given(mutually_broadcastable_shapes(num_shapes=3, min_side=0, max_side=3, max_dims=4))
def test_broadcasting(shapes):
    assert_same(tuple(flowcompat.broadcast_shapes(*shapes.input_shapes)), shapes.result_shape)
    inputs = [T(*shape) for shape in shapes.input_shapes]
    check(Case(lambda e, a, b, c: (*e.broadcast_tensors(a, b, c), a * b + c), *inputs))
