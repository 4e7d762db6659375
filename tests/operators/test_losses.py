import math

import pytest

import flowcompat
from tests.parity import Case, T, matches_torch

F = "nn.functional."
X, UNIT = T(4, 5), T(4, 5, range=(0.05, 0.95))
WEIGHTS, POSITIVE = T(5, range=(0.5, 2), grad=False), T(4, 5, range=(0.5, 3))
SIGNS = T(values=[1.0, -1, -1, 1], grad=False)


def longs(*values):
    return T(values=values, dtype="int64")


CLASSES = longs(1, -100, 4, 0)
LABELS = longs([1, 1, 2], [3, 0, 0], [2, 1, 0])


def ctc(engine, logits, *args, **kwargs):
    return engine.nn.functional.ctc_loss(logits.log_softmax(-1), *args, **kwargs)


def each_reduction(name, *args, **kwargs):
    op = F + name if isinstance(name, str) else name
    return [Case(op, *args, **kwargs, reduction=reduction) for reduction in ("none", "mean", "sum")]


CASES = [
    *each_reduction("cross_entropy", X, CLASSES),
    *each_reduction("cross_entropy", X, CLASSES, WEIGHTS, label_smoothing=0.2),
    *each_reduction("cross_entropy", T(2, 5, 3, 2), T(2, 3, 2, dtype="int64", range=(0, 5)), WEIGHTS, ignore_index=2),
    *each_reduction("cross_entropy", X, UNIT, T(5), label_smoothing=0.1),
    *each_reduction("nll_loss", X, CLASSES, WEIGHTS),
    Case(F + "cross_entropy", T(5), T(values=3, dtype="int64"), reduction="none"),
    Case(F + "cross_entropy", T(5), T(5), reduction="none"),
    Case(F + "cross_entropy", T(2, 5, 3, transposed=True), T(2, 3, dtype="int64", range=(0, 5))),
    Case(F + "cross_entropy", X, T(4, dtype="uint8", range=(0, 5))),
    Case(F + "cross_entropy", T(4, 5, range=(1e5, 1e5 + 3)), CLASSES, why="large logits"),
    Case(F + "cross_entropy", T(values=[[-math.inf, 1.0, 2.0]] * 2), longs(1, -100), skip="second", why="-inf"),
    Case(F + "cross_entropy", X, longs(*[-100] * 4), skip="second", why="all ignored, so NaN"),
    Case(F + "cross_entropy", T(0, 5), T(0, dtype="int64")),
    Case(F + "cross_entropy", T(4, 300, dtype="bfloat16"), CLASSES),
    Case(F + "cross_entropy", X, CLASSES, size_average=False),
    Case(F + "nll_loss", T(5), T(values=3, dtype="int64"), reduce=False),
    Case(F + "nll_loss", T(2, 5, 3), T(2, 3, dtype="int64", range=(0, 5))),
    Case(F + "linear_cross_entropy", T(4, 3), T(5, 3), CLASSES, linear_bias=T(5)),
    *[case for name in ("mse_loss", "l1_loss", "huber_loss") for case in each_reduction(name, X, X, weight=POSITIVE)],
    *each_reduction("mse_loss", X, X),
    Case(F + "mse_loss", T(4, 1), T(4, dtype="float64"), tolerance=2e-5),
    Case(F + "mse_loss", T(0), T(0)),
    Case(F + "l1_loss", T(3, dtype="complex64"), T(3)),
    Case(F + "huber_loss", X, X, delta=0.6),
    *[Case(F + "smooth_l1_loss", X, X, beta=beta) for beta in (0, 0.6)],
    *each_reduction("binary_cross_entropy", UNIT, UNIT, WEIGHTS),
    Case(
        F + "binary_cross_entropy",
        T(values=[0.0, 1, 0, 1]),
        T(values=[1.0, 0, 0, 1], grad=False),
        skip="second",
        why="the bounds",
    ),
    *each_reduction("binary_cross_entropy_with_logits", X, UNIT, WEIGHTS, pos_weight=WEIGHTS),
    Case("binary_cross_entropy_with_logits", T(values=[-200.0, 0, 200]), T(3, range=(0, 1))),
    Case(F + "multilabel_soft_margin_loss", X, UNIT, WEIGHTS),
    Case(F + "soft_margin_loss", T(3, 4), SIGNS),
    Case(F + "kl_div", X, UNIT, reduction="batchmean"),
    Case(F + "kl_div", T(2), T(values=[0.0, 1.0], grad=False)),
    Case("kl_div", X, X, 2, log_target=True),
    Case(F + "poisson_nll_loss", X, POSITIVE, full=True),
    Case("poisson_nll_loss", POSITIVE, POSITIVE, False, False, 0.1, 0),
    *[Case(F + "gaussian_nll_loss", X, X, var, True, 0.8) for var in (POSITIVE, T(4, range=(0.5, 2)), 1.5)],
    Case(F + "hinge_embedding_loss", T(3, 4), SIGNS, 0.5),
    Case(F + "margin_ranking_loss", T(4), T(4), SIGNS, 0.5),
    Case(F + "cosine_embedding_loss", X, X, SIGNS, -0.2, reduction="none"),
    Case(F + "triplet_margin_loss", X, X, X, 2.0, 3, swap=True),
    Case(F + "triplet_margin_with_distance_loss", X, X, X, reduction="none"),
    *each_reduction("multi_margin_loss", X, longs(1, 1, 4, 0), 2, 0.7, WEIGHTS),
    Case(F + "multi_margin_loss", T(5), T(values=3, dtype="int64"), reduction="none"),
    *each_reduction("multilabel_margin_loss", T(3, 4), longs([3, 0, -1, 1], [-1, 2, 2, 2], [1, 1, 2, -1])),
    *each_reduction(ctc, T(7, 3, 4), LABELS, (7, 5, 6), (3, 1, 0)),
    Case(ctc, T(7, 3, 4, dtype="float64"), longs(1, 1, 2, 0, 2), longs(7, 5, 6), longs(3, 1, 1), blank=3),
    Case(ctc, T(7, 3, 4), LABELS, (3, 5, 0), (3, 1, 2), zero_infinity=True),
    Case(ctc, T(7, 4), longs(1, 2), T(values=6, dtype="int64"), T(values=2, dtype="int64"), reduction="none"),
    Case(F + "ctc_loss", T(7, 3, 4), LABELS, (7, 5, 6), (3, 1, 2), why="torch's gradient assumes a log-softmax"),
    Case("ctc_loss", T(7, 3, 4), LABELS, (7, 5, 6), (3, 1, 2)),
    Case("hinge_embedding_loss", T(3, 4), SIGNS),
    Case("margin_ranking_loss", T(4), T(4), SIGNS),
    Case("cosine_embedding_loss", X, X, SIGNS),
    Case("triplet_margin_loss", X, X, X),
    Case(F + "cross_entropy", X, longs(0, 1, 2, 5), raises=IndexError),
    Case(F + "cross_entropy", X, longs(0, 1, 2, -1), raises=IndexError),
    Case(F + "cross_entropy", X, longs(0, 1), raises=ValueError),
    Case(F + "cross_entropy", X, T(4), raises=RuntimeError),
    Case(F + "cross_entropy", X, T(4, 1, dtype="int64"), raises=RuntimeError),
    Case(F + "cross_entropy", X, T(4, 5, dtype="int64"), raises=RuntimeError),
    Case(F + "cross_entropy", X, CLASSES, T(4), raises=RuntimeError),
    Case(F + "cross_entropy", X, CLASSES, reduction="average", raises=ValueError),
    Case(F + "cross_entropy", X, CLASSES, label_smoothing=2.0, raises=RuntimeError),
    Case(F + "mse_loss", X, T(3), raises=RuntimeError),
    Case(F + "huber_loss", X, X, delta=0.0, raises=RuntimeError),
    Case(F + "binary_cross_entropy", POSITIVE, UNIT, raises=RuntimeError),
    Case(F + "binary_cross_entropy_with_logits", X, T(5), raises=ValueError),
    Case(F + "gaussian_nll_loss", X, X, X, raises=ValueError),
    Case(F + "multi_margin_loss", X, longs(0, 1, 2, 5), raises=RuntimeError),
    Case(F + "ctc_loss", T(7, 3, 4), LABELS, (8, 5, 6), (3, 1, 2), raises=RuntimeError),
    Case(F + "ctc_loss", T(7, 3, 4), LABELS, (7, 5, 6), (4, 1, 2), raises=RuntimeError),
]

test_matches_torch = matches_torch(CASES)


def test_ctc_refuses_a_second_order():
    logits = flowcompat.ones(4, 1, 3, requires_grad=True)
    loss = ctc(flowcompat, logits, flowcompat.tensor([[1]]), (4,), (1,))
    (grad,) = flowcompat.autograd.grad(loss, logits, create_graph=True)
    with pytest.raises(NotImplementedError, match="ctc_loss"):
        grad.square().sum().backward()
