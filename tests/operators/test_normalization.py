import numpy as np
import pytest
import torch

import flowcompat
from tests.parity import Case, T, matches_torch

F = "nn.functional."
IMAGES, LAST = T(3, 4, 2, 5), T(3, 4, 2, 5, channels_last=True)
RUNNING = T(4, grad=False), T(4, range=(0.5, 2), grad=False)
AFFINE = T(4), T(4)
HALF = T(3, 4, 6, dtype="bfloat16")


def then_relu_in_place(engine, *args):
    return engine.nn.functional.batch_norm(*args).relu_()


def eval_then_train(engine, input, mean, variance):
    frozen = engine.nn.functional.batch_norm(input, mean, variance)
    return frozen + engine.nn.functional.batch_norm(input, mean, variance, training=True, momentum=0.0)


CASES = [
    Case(F + "layer_norm", IMAGES, (5,), T(5), T(5)),
    Case(F + "layer_norm", LAST, (2, 5), T(2, 5), eps=0.1),
    Case("layer_norm", T(6), [6], None, T(6)),
    Case(F + "layer_norm", T(0, 4), (4,), *AFFINE),
    Case(F + "layer_norm", T(2, 300, range=(1000, 1001)), (300,), tolerance=1e-3, why="a mean far from zero"),
    Case(F + "layer_norm", HALF, (6,), T(6), T(6), skip="grad", why="torch's half gradients are coarser"),
    Case("native_layer_norm", IMAGES, (2, 5), T(2, 5), None, 1e-5),
    Case(F + "rms_norm", IMAGES, (5,), T(5)),
    Case("rms_norm", LAST, (2, 5), eps=0.1),
    Case(F + "rms_norm", HALF, (6,), T(6, dtype="bfloat16")),
    Case(F + "rms_norm", T(2, 3, dtype="complex64"), (3,)),
    *[Case(F + "group_norm", input, 2, *AFFINE) for input in (IMAGES, LAST, T(3, 4), T(2, 4, 3, transposed=True))],
    Case("group_norm", IMAGES, 4, eps=0.1),
    Case(F + "group_norm", T(0, 4, 3), 2, *AFFINE),
    Case(
        "native_group_norm", IMAGES, *AFFINE, 3, 4, 10, 2, 1e-5, skip="second", why="torch omits the statistics' part"
    ),
    *[
        Case(F + "batch_norm", input, *RUNNING, *AFFINE, training, 0.3)
        for input in (IMAGES, LAST, T(5, 4), T(2, 4, 3, transposed=True), T(0, 4, 2))
        for training in (False, True)
    ],
    Case(F + "batch_norm", IMAGES, None, None, training=True),
    Case(F + "batch_norm", IMAGES, *RUNNING, None, T(4)),
    Case(F + "batch_norm", HALF, *RUNNING, *AFFINE, True, skip="grad", why="torch's half gradients are coarser"),
    Case(then_relu_in_place, IMAGES, *RUNNING, *AFFINE, True),
    Case(eval_then_train, IMAGES, *RUNNING),
    Case("batch_norm", IMAGES, *AFFINE, *RUNNING, True, 0.1, 1e-5, False),
    *[Case("native_batch_norm", IMAGES, *AFFINE, *RUNNING, training, 0.1, 1e-5) for training in (False, True)],
    Case(F + "instance_norm", LAST),
    *[Case(F + "instance_norm", IMAGES, *RUNNING, *AFFINE, own) for own in (False, True)],
    Case("instance_norm", IMAGES, *AFFINE, None, None, True, 0.1, 1e-5, False),
    *[Case(F + "local_response_norm", input, size, 0.5) for input in (IMAGES, T(2, 5, 3)) for size in (2, 3)],
    Case(F + "normalize", IMAGES),
    Case(F + "normalize", T(3, 4), 1, -1, 2.5),
    Case(F + "cosine_similarity", T(3, 1, 4), T(1, 5, 4), -1),
    Case(F + "cosine_similarity", T(3, 1), T(4, dtype="float64"), tolerance=2e-5),
    Case("cosine_similarity", T(3, 4), T(3, 4), 0, 1.5, skip="second", why="torch's hides the bound only in part"),
    Case("cosine_similarity", T(values=[[0.0, 0.0]]), T(1, 2), skip="second", why="undefined at zero"),
    Case(F + "pairwise_distance", T(3, 4), T(4), 3, keepdim=True),
    Case(F + "layer_norm", IMAGES, (4,), raises=RuntimeError),
    Case(F + "layer_norm", IMAGES, (5,), T(4), raises=RuntimeError),
    Case(F + "layer_norm", IMAGES, (5,), T(5, dtype="float64"), raises=RuntimeError),
    Case(F + "layer_norm", T(3, dtype="int64"), (3,), raises=RuntimeError),
    Case(F + "group_norm", IMAGES, 3, raises=RuntimeError),
    Case(F + "group_norm", IMAGES, 2, T(2), raises=RuntimeError),
    Case(F + "batch_norm", IMAGES, None, None, raises=RuntimeError),
    Case(F + "batch_norm", IMAGES, T(1), T(1), raises=RuntimeError),
    Case(F + "batch_norm", IMAGES, T(3), T(3), training=True, raises=RuntimeError),
    Case(F + "batch_norm", T(1, 4), *RUNNING, training=True, raises=ValueError),
    Case(F + "instance_norm", T(2, 4, 1), raises=ValueError),
    Case(F + "cosine_similarity", *[T(2, 2, dtype="int64")] * 2, raises=RuntimeError),
]

test_matches_torch = matches_torch(CASES)


@pytest.mark.parametrize("gap", [1e-2, 1e-3, 1e-4])
def test_batch_norm_gradient_of_two_nearly_equal_samples(gap):
    first = np.random.default_rng(0).standard_normal(8)
    samples = np.float32([first, first + gap])

    def gradient(engine, dtype):
        input = engine.tensor(samples, dtype=dtype, requires_grad=True)
        engine.nn.functional.batch_norm(input, None, None, training=True)[0].sum().backward()
        return input.grad.numpy()

    np.testing.assert_allclose(gradient(flowcompat, flowcompat.float32), gradient(torch, torch.float64), rtol=1e-4)


@pytest.mark.parametrize(
    "layer",
    [
        lambda functional, x, w: functional.batch_norm(x, None, None, w, w, True),
        lambda functional, x, w: functional.group_norm(x, 2, w, w),
        lambda functional, x, w: functional.layer_norm(x, (4,), w, w),
    ],
)
def test_a_layer_is_one_node(layer):
    def names(engine):
        input, weight = engine.ones(2, 4, 4, requires_grad=True), engine.ones(4, requires_grad=True)
        node = layer(engine.nn.functional, input, weight).grad_fn
        return [node.name(), *[following.name() for following, _ in node.next_functions]]

    assert names(flowcompat) == names(torch)
