"""Runs one scenario on torch and on flowcompat, and compares what it returns or raises."""

import functools
import inspect
import warnings

import pytest
import torch

import flowcompat
from tests.parity import T, assert_same


def noise(engine, *shape, seed=0, dtype="float64"):
    return T(*shape, dtype=dtype).build(engine, "cpu", seed)


def leaf(engine, *shape, seed=0, dtype="float64"):
    return noise(engine, *shape, seed=seed, dtype=dtype).requires_grad_()


def assert_same_tree(got, want):
    if isinstance(want, dict):
        assert list(got) == list(want)
        got, want = list(got.values()), list(want.values())
    if isinstance(want, (tuple, list)):
        assert isinstance(got, (tuple, list))
        assert len(got) == len(want)
        for pair in zip(got, want):
            assert_same_tree(*pair)
    elif isinstance(want, torch.Tensor):
        assert_same(got, want)
    else:
        assert got == want


def like_torch(scenario):
    """Make a test of a function whose first argument is the engine. Any others are pytest's to supply."""

    @functools.wraps(scenario)
    def test(**given):
        with warnings.catch_warnings(action="ignore"):
            want = scenario(torch, **given)
            assert want is not None
            assert_same_tree(scenario(flowcompat, **given), want)

    signature = inspect.signature(scenario)
    test.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    return test


on_both = pytest.mark.parametrize("t", [torch, flowcompat], ids=["torch", "flowcompat"])
