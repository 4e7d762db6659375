"""Initialisers draw torch's numbers."""

import pytest

import flowcompat
from tests.nn.scenarios import each_like_torch, evaluate, expressions, failure


@each_like_torch(
    *expressions(
        """
        uniform_(p(3, 4), -2, 3); normal_(p(5, 7), 1, 2); constant_(p(2), 3); ones_(p(2)); zeros_(p(2));
        eye_(p(2, 3)); trunc_normal_(p(9, 9)); trunc_normal_(p(40), 1, 2, 0, 2); trunc_normal_(p(40), 0, 1, 1, 1.5);
        trunc_normal_(p(5), 0, 1, -0.1, 0.2); trunc_normal_(p(20), generator=flow.Generator().manual_seed(3));
        dirac_(p(4, 3, 3)); dirac_(p(6, 2, 3, 4), 2); dirac_(p(2, 4, 1, 2, 3), 2); xavier_uniform_(p(3, 4, 2), 2);
        xavier_normal_(p(3, 4)); kaiming_uniform_(p(3, 4), 0.5); kaiming_uniform_(p(0, 4)); sparse_(p(5, 3), 0.5);
        kaiming_normal_(p(3, 4, 2), mode='FAN_OUT', nonlinearity='tanh'); orthogonal_(p(5, 3), 2);
        orthogonal_(p(3, 2, 4)); calculate_gain('selu'); calculate_gain('leaky_relu');
        calculate_gain('conv_transpose2d'); xavier_uniform(p(2, 2)); normal(p(3), std=2);
        _calculate_fan_in_and_fan_out(p(2, 3, 4))
        """
    )
)
def test_initialiser(flow, source):
    yield evaluate(flow, f"init.{source}", p=lambda *shape: flow.nn.Parameter(flow.ones(shape))), flow.rand(1)


@each_like_torch(
    "eye_(r(2))",
    "dirac_(r(2, 2))",
    "dirac_(r(3, 2, 2), 2)",
    "xavier_normal_(r(2))",
    "kaiming_normal_(r(2, 2), mode='x')",
    "orthogonal_(r(2))",
    "sparse_(r(2), 0.5)",
    "calculate_gain('x')",
    "calculate_gain('leaky_relu', True)",
    "trunc_normal_(r(2), a=1, b=0)",
)
def test_bad_use(flow, source):
    yield failure(evaluate, flow, f"init.{source}")


def test_layers_find_replaced_initialisers(monkeypatch):
    monkeypatch.setattr(flowcompat.nn.init, "kaiming_uniform_", lambda tensor, a: tensor.detach().fill_(7))
    assert flowcompat.nn.Linear(1, 2).weight.tolist() == [[7], [7]]


def test_old_names_warn():
    with pytest.warns(FutureWarning, match="constant_"):
        flowcompat.nn.init.constant(flowcompat.ones(1), 2)
