"""Runs one call on real torch and on flowcompat, in every form that torch has, and compares all that can be seen."""

import contextlib
import functools
import warnings
import zlib

import numpy as np
import pytest
import torch

import flowcompat
from flowcompat._core.state import policy

TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 2e-5, "complex64": 2e-5, "complex32": 2e-3}


class T:
    """A tensor argument, built alike on both engines: seeded noise, uniform in `range`, or the given `values`.

    `transposed` reverses the order of the dimensions in memory, and `gaps` leaves every other element out.
    """

    def __init__(self, *shape, dtype="float32", range=None, values=None, grad=True, **layout):
        self.shape, self.dtype, self.range, self.values, self.grad = shape, dtype, range, values, grad
        self.layout = next((name for name, chosen in layout.items() if chosen), None)
        assert self.layout in (None, "transposed", "gaps", "channels_last")

    def __repr__(self):
        size = "x".join(map(str, self.shape if self.values is None else np.shape(self.values)))
        return f"{self.dtype}[{size}]{self.layout or ''}"

    def numbers(self, seed):
        rng = np.random.default_rng(zlib.crc32(f"{self}{seed}".encode()))
        if self.values is not None:
            return np.array(self.values)
        if self.dtype == "bool":
            return np.array(rng.random(self.shape) < 0.5)
        if "int" in self.dtype:
            return np.array(rng.integers(*self.range or (0 if "uint" in self.dtype else -9, 10), self.shape))
        parts = rng.uniform(*self.range, (2, *self.shape)) if self.range else rng.standard_normal((2, *self.shape))
        return np.array(parts[0] + 1j * parts[1] if "complex" in self.dtype else parts[0])

    def build(self, engine, device, seed):
        tensor = engine.from_numpy(self.numbers(seed)).to(device, getattr(engine, self.dtype), copy=True)
        if self.layout == "transposed":
            order = list(reversed(range(tensor.ndim)))
            return tensor.permute(order).contiguous().permute(order).detach()
        if self.layout == "gaps":
            return engine.stack([tensor, tensor], -1)[..., 1].detach()
        if self.layout == "channels_last":
            return tensor.contiguous(
                memory_format=engine.channels_last if tensor.ndim == 4 else engine.channels_last_3d
            )
        return tensor


class Named:
    """An attribute of the engine, such as `Named("float16")` or `Named("channels_last")`."""

    def __init__(self, name):
        self.name = name

    def __repr__(self):
        return self.name


class Case:
    """A call. `op` is a dotted name ("Tensor.view" for a method), or a function that takes the engine first.

    `skip` names the checks that do not apply: "strides", "meta", "grad", "second" (double backward), "forms", and
    "values". Say `why` when you use it.
    """

    def __init__(self, op, *args, raises=None, why="", skip=(), tolerance=None, **kwargs):
        self.op, self.args, self.kwargs = op, args, kwargs
        self.raises, self.why, self.tolerance = raises, why, tolerance
        self.skip = {skip} if isinstance(skip, str) else set(skip)

    def __repr__(self):
        arguments = [*map(repr, self.args), *(f"{key}={value!r}" for key, value in self.kwargs.items())]
        return f"{self.op if isinstance(self.op, str) else self.why or self.op.__name__}({', '.join(arguments)})"

    def run(self, engine, device, form="function", grad=False):
        """The outputs, and the tensors among the arguments."""
        inputs = []

        def build(value):
            if isinstance(value, T):
                tensor = value.build(engine, device, len(inputs))
                inputs.append(tensor)
                differentiable = tensor.is_floating_point() or tensor.is_complex()
                return tensor.requires_grad_() if grad and value.grad and differentiable else tensor
            if isinstance(value, (list, tuple)):
                return type(value)(map(build, value))
            return getattr(engine, value.name) if isinstance(value, Named) else value

        args, kwargs = build(self.args), {key: build(value) for key, value in self.kwargs.items()}
        # Factories, and tensors that a function makes for itself, go to the device too.
        with contextlib.nullcontext() if device == "cpu" else engine.device(device):
            return flatten(self._call(engine, form, args, kwargs)), inputs

    def _call(self, engine, form, args, kwargs):
        if not isinstance(self.op, str):
            return self.op(engine, *args, **kwargs)
        function = functools.reduce(getattr, self.op.split("."), engine)
        name = self.op.removeprefix("Tensor.")
        if form == "method":
            return getattr(args[0], name)(*args[1:], **kwargs)
        if form == "in place":
            target = args[0].clone()
            assert getattr(target, f"{name}_")(*args[1:], **kwargs) is target
            return target
        if form == "out":
            outs = [each.new_empty(0) for each in flatten(function(*args, **kwargs))]
            function(*args, **kwargs, out=outs[0] if len(outs) == 1 else tuple(outs))
            return [each.contiguous() for each in outs]
        return function(*args, **kwargs)


def flatten(value):
    return [leaf for item in value for leaf in flatten(item)] if isinstance(value, (list, tuple)) else [value]


def short(value):
    return str(value).rpartition(".")[2]


def to_numpy(tensor):
    tensor = tensor.detach().cpu()
    tensor = tensor.resolve_conj().resolve_neg() if isinstance(tensor, torch.Tensor) else tensor
    if tensor.is_complex():
        return tensor.cdouble().numpy()
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy()


def assert_same(got, want, tolerance=None, strides=False, values=True):
    """`got` is flowcompat's, and `want` torch's."""
    if isinstance(want, (list, tuple)):
        for ours, theirs in zip(got, want, strict=True):
            assert_same(ours, theirs, tolerance, strides, values)
        return
    if isinstance(want, (torch.dtype, torch.device, torch.layout, torch.memory_format)):
        got, want = repr(got), repr(want)
    if not isinstance(want, torch.Tensor):
        assert got == (pytest.approx(want, nan_ok=True) if isinstance(want, (float, complex)) else want)
        return
    assert isinstance(got, flowcompat.Tensor)
    assert (tuple(got.shape), short(got.dtype)) == (tuple(want.shape), short(want.dtype))
    if strides and want.numel():
        assert [s for n, s in zip(got.shape, got.stride()) if n > 1] == [
            s for n, s in zip(want.shape, want.stride()) if n > 1
        ]
    if not values or got.is_meta:
        return
    ours, theirs = to_numpy(got), to_numpy(want)
    if theirs.dtype.kind in "fc":
        tolerance = tolerance or TOLERANCES.get(short(want.dtype), 1e-9)
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance * max(scale, 0.1))
    else:
        np.testing.assert_array_equal(ours, theirs)


def _aliasing(outputs, inputs, engine):
    def shares(a, b):
        return a.numel() > 0 and b.numel() > 0 and a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()

    return [[shares(output, each) for each in inputs] for output in outputs if isinstance(output, engine.Tensor)]


def _gradients(engine, outputs, inputs, order):
    """Of a fixed random projection of the outputs and, for the second order, of such a projection of those."""
    leaves = [each for each in inputs if each.requires_grad]
    for remaining in reversed(range(order)):
        tracked = [each for each in outputs if isinstance(each, engine.Tensor) and each.requires_grad]
        if not tracked:
            return [engine.zeros_like(leaf) for leaf in leaves]
        seeds = [T(*each.shape, dtype=short(each.dtype)).build(engine, each.device, "seed") for each in tracked]
        grads = engine.autograd.grad(tracked, leaves, seeds, allow_unused=True, create_graph=remaining > 0)
        outputs = [engine.zeros_like(leaf) if grad is None else grad for leaf, grad in zip(leaves, grads)]
    return outputs


def _where_torch_can(action):
    try:
        return action()
    except (RuntimeError, TypeError, AttributeError, IndexError, ValueError, AssertionError):
        return None


def _compare(case, got, want, factor=1, strides=False):
    assert len(got) == len(want)
    for ours, theirs in zip(got, want):
        tolerance = case.tolerance or TOLERANCES.get(short(getattr(theirs, "dtype", "")), 1e-9)
        assert_same(ours, theirs, tolerance * factor, strides, "values" not in case.skip)


def _check_form(case, device, form):
    expected = case.run(torch, "cpu") if form == "function" else _where_torch_can(lambda: case.run(torch, "cpu", form))
    if expected is None:
        return
    (got, inputs), (want, their_inputs) = case.run(flowcompat, device, form), expected
    _compare(case, got, want, strides="strides" not in case.skip)
    _compare(case, inputs, their_inputs)
    assert _aliasing(got, inputs, flowcompat) == _aliasing(want, their_inputs, torch)
    if (
        form in ("method", "out")
        or "grad" in case.skip
        or not any(x.is_floating_point() or x.is_complex() for x in inputs)
    ):
        return
    for order in (1,) if "second" in case.skip or form != "function" else (1, 2):
        want = _where_torch_can(lambda n=order: _gradients(torch, *case.run(torch, "cpu", form, grad=True), n))
        if want is not None:
            _compare(
                case, _gradients(flowcompat, *case.run(flowcompat, device, form, grad=True), order), want, 5**order
            )


@contextlib.contextmanager
def kernels(name):
    before = policy.name
    policy.choose(name)
    try:
        yield
    finally:
        policy.choose(before)


def check(case, device="cpu"):
    """Compare values, dtypes, shapes, strides, aliasing, two orders of gradients and `meta`, or else the error."""
    with warnings.catch_warnings(action="ignore"):
        if case.raises:
            for engine, place in ((torch, "cpu"), (flowcompat, device)):
                with pytest.raises(case.raises):
                    case.run(engine, place)
            return
        derived = isinstance(case.op, str) and "forms" not in case.skip
        with kernels("reference"):
            for form in ("function", "method", "in place", "out") if derived else ("function",):
                _check_form(case, device, form)
        with kernels("always"):
            _compare(
                case, case.run(flowcompat, device)[0], case.run(torch, "cpu")[0], strides="strides" not in case.skip
            )
        if "meta" not in case.skip and _where_torch_can(lambda: case.run(torch, "meta")):
            _compare(case, case.run(flowcompat, "meta")[0], case.run(torch, "cpu")[0])


def matches_torch(cases):
    """The test for a table: `test_matches_torch = matches_torch(CASES)`."""

    @pytest.mark.parametrize("case", cases, ids=repr)
    def test(case, device):
        check(case, device)

    return test
