import pytest
import torch

import flowcompat as flow
from tests.distributions.table import assert_close, attempt, evaluate

TRANSFORMS = [
    *(
        f"{name}Transform()"
        for name in [
            "Abs",
            "Exp",
            "Sigmoid",
            "Softplus",
            "Tanh",
            "Softmax",
            "StickBreaking",
            "CorrCholesky",
            "LowerCholesky",
            "PositiveDefinite",
        ]
    ),
    "AffineTransform(real(), -2, event_dim=1)",
    "AffineTransform(1, real(3))",
    "ComposeTransform([ExpTransform(), PowerTransform(real())])",
    "ComposeTransform([SigmoidTransform(), ReshapeTransform((3, 3), (9,)), StickBreakingTransform()])",
    "IndependentTransform(TanhTransform(), 2)",
    "CumulativeDistributionTransform(Normal(real(), 2))",
    "CatTransform([ExpTransform(), TanhTransform()], -1, [1, 2])",
    "StackTransform([ExpTransform(), TanhTransform(), SigmoidTransform()], 1)",
    *(
        f"{registry}(constraints.{constraint})"
        for registry in ("biject_to", "transform_to")
        for constraint in [
            "real_vector",
            "positive",
            "less_than(2.0)",
            "unit_interval",
            "interval(-1, 3)",
            "simplex",
            "corr_cholesky",
        ]
    ),
    "transform_to(constraints.positive_definite)",
]


@pytest.mark.parametrize("expression", TRANSFORMS)
def test_transforms(expression):
    def names(engine):
        transform, x = evaluate(engine, f"{expression}, real(3, 3)")[0]
        return {"it": transform, "x": x, "y": transform(x)}

    ours, theirs = names(flow), names(torch)
    for query in (
        "y",
        "it.inv(y)",
        "it.log_abs_det_jacobian(x, y)",
        "it.inv.log_abs_det_jacobian(y, x)",
        "it.codomain.check(y)",
    ):
        want = attempt(lambda query=query: eval(query, theirs))
        if want is not None:
            assert_close(eval(query, ours), want, what=query)
    for query in (
        "it.bijective",
        "it.domain.event_dim",
        "it.codomain.event_dim",
        "it.forward_shape(x.shape)",
        "it.inverse_shape(y.shape)",
        "it.inv.inv == it",
        "repr(it)",
        "repr(it.codomain)",
    ):
        assert eval(query, ours) == eval(query, theirs), query


def test_a_cache_inverts_what_rounding_lost():
    transform, x = flow.distributions.TanhTransform().with_cache(1), flow.tensor(30.0)
    assert transform.inv(transform(x)) is x


def test_constraints():
    for name in torch.distributions.constraints.__all__:
        ours, theirs = (getattr(engine.distributions.constraints, name) for engine in (flow, torch))
        if callable(theirs):
            continue
        assert (repr(ours), ours.is_discrete, ours.event_dim) == (repr(theirs), theirs.is_discrete, theirs.event_dim)
        for value in (
            "real(2, 2)",
            "gram(real(2, 3))",
            "real(2, 2).round().tril()",
            "tensor([[1, 0], [0, 1]])",
            "unit(2, 3)",
        ):
            assert ours.check(evaluate(flow, value)[0]).tolist() == theirs.check(evaluate(torch, value)[0]).tolist(), (
                name
            )
