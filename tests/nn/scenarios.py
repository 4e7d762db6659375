"""Runs a piece of user code on real torch and on flowcompat, and compares what it saw."""

import warnings
from collections.abc import Iterator, Mapping

import pytest
import torch

import flowcompat
from tests.parity import assert_same


def observe(scenario, engine, *args):
    """Run `scenario` from a fixed seed. Each thing that it yields is copied at once."""
    engine.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        return [snapshot(engine, seen) for seen in scenario(engine, *args)]


def snapshot(engine, value):
    if isinstance(value, engine.Tensor):
        return value.detach().clone(), value.requires_grad
    if isinstance(value, engine.nn.Module):
        return repr(value), snapshot(engine, value.state_dict())
    if isinstance(value, Mapping):
        return snapshot(engine, list(value.items()))
    if isinstance(value, list | tuple | Iterator):
        return [snapshot(engine, item) for item in value]
    return value


def assert_alike(got, want, where="observation"):
    if isinstance(want, list | tuple):
        assert len(got) == len(want), f"{where}: {got} against {want}"
        for index, (ours, theirs) in enumerate(zip(got, want)):
            assert_alike(ours, theirs, f"{where}[{index}]")
        return
    try:
        assert_same(got, want, 1e-4 if getattr(want, "dtype", None) == torch.float32 else None)
    except AssertionError as error:
        raise AssertionError(f"{where}: {error}") from None


def compare(scenario, *args):
    want = observe(scenario, torch, *args)
    assert want, "the scenario observed nothing"
    assert_alike(observe(scenario, flowcompat, *args), want)


def like_torch(scenario):
    """Make a test of a generator that takes an engine and yields what it observes."""

    def test():
        compare(scenario)

    return test


def each_like_torch(*rows):
    """Make one test per row of a generator that takes an engine and a row."""

    def decorate(scenario):
        @pytest.mark.parametrize("row", rows, ids=str)
        def test(row):
            compare(scenario, row)

        return test

    return decorate


def failure(function, *args, **kwargs):
    """The name of the exception that the call must raise."""
    with pytest.raises(Exception) as caught:
        function(*args, **kwargs)
    assert caught.type not in (NameError, SyntaxError), "the test itself is at fault"
    return caught.type.__name__


def evaluate(engine, source, **names):
    """A table's expression, in which layers go by their bare names."""
    return eval(source, {**vars(engine.nn), "flow": engine, "nn": engine.nn, "r": engine.randn, **names})


def expressions(text):
    """The expressions in a list that semicolons separate."""
    return [source.strip() for source in text.split(";")]
