"""The samples of PyTorch's own operator database: values, dtypes, aliasing, contiguity and gradients."""

import contextlib
import re
import types
from itertools import islice

import numpy as np
import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

import flowcompat
from tests.parity import flatten, short

TIES = "equal values have no unique order; ours is always the stable one"
ROUNDING = "in bfloat16 torch rounds at each step, and we only at the end"
SERIES = "in float64 torch's series is good to about 1e-7; ours is scipy's"
# Every operator that differs, and why. Each has to go on differing, so that the list cannot go stale.
DIFFERENT = {
    **dict.fromkeys(["sort", "argsort", "topk", "kthvalue", "mode"], TIES),
    **dict.fromkeys(["linalg.eig", "linalg.eigh"], "eigenvectors are unique only up to sign and order"),
    **dict.fromkeys(["matrix_exp", "histc", "nn.functional.nll_loss"], ROUNDING),
    "nn.functional.binary_cross_entropy_with_logits": ROUNDING,
    **{f"special.{name}": SERIES for name in ["airy_ai", "bessel_j0", "bessel_j1", "bessel_y0", "bessel_y1"]},
    "as_strided_scatter": "torch sends a gradient to the elements that were overwritten",
    "nn.functional.triplet_margin_with_distance_loss": "the sample holds a real torch module, so the call raises",
}
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int16, torch.int8, torch.bool]
SAMPLES = 40
OUT_OF_SCOPE = re.compile(r"^_[a-z]|torch\.ops|jiterator|sparse|^masked\.|empty|^resize_|^hash_tensor|lowrank")
TOLERANCE = {torch.float16: 1e-2, torch.bfloat16: 5e-2, torch.float64: 1e-8, torch.complex128: 1e-8}


def translate(value, engine, leaves, device):
    """Rebuild a sample for `engine`, strides and storage offset included."""
    if isinstance(value, torch.Tensor):
        plain = value.detach().resolve_conj().resolve_neg()
        flat = torch.empty(0, dtype=plain.dtype).set_(plain.untyped_storage())
        dtype = getattr(engine, short(plain.dtype))
        data = (flat.float() if plain.dtype == torch.bfloat16 else flat).numpy().copy()
        storage = engine.from_numpy(data).to(device=device, dtype=dtype)
        tensor = storage.as_strided(tuple(plain.shape), plain.stride(), plain.storage_offset()).detach()
        if value.requires_grad:
            leaves.append(tensor.requires_grad_())
        return tensor
    if isinstance(value, (torch.dtype, torch.memory_format, torch.layout)):
        return getattr(engine, short(value))
    if isinstance(value, torch.device):
        return engine.device(device)
    if isinstance(value, dict):
        return {k: device if k == "device" else translate(v, engine, leaves, device) for k, v in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(translate(v, engine, leaves, device) for v in value)
    if isinstance(value, slice):
        return slice(*translate((value.start, value.stop, value.step), engine, leaves, device))
    return value


def resolve(info, engine):
    """The engine's operator of the same name; the database's own lambdas are re-pointed at the engine."""
    if getattr(info.op, "__name__", "") == "<lambda>":
        names = {**info.op.__globals__, "torch": engine, "wrapper_set_seed": lambda f, *a, **k: f(*a, **k)}
        return types.FunctionType(info.op.__code__, names, None, info.op.__defaults__, info.op.__closure__)
    target = engine.Tensor if info.op is getattr(torch.Tensor, info.name, None) else engine
    for part in info.name.split("."):
        target = getattr(target, part)
    return target


def observe(value, engine, source=None):
    if not isinstance(value, engine.Tensor):
        return type(value).__name__, None if value is None else np.asarray(value), False
    dtype, contiguous = short(value.dtype), source is not None and value.is_contiguous()
    shared = isinstance(source, engine.Tensor) and value.numel() > 0 and source.numel() > 0
    shared = shared and value.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
    value = value.detach().cpu()
    if value.is_complex():
        value = value.resolve_conj()
    return "view of " * shared + dtype, (value.float() if dtype == "bfloat16" else value.clone()).numpy(), contiguous


def evaluate(info, sample, engine, device):
    leaves = []
    first, args, kwargs = translate((sample.input, sample.args, sample.kwargs), engine, leaves, device)
    outputs = list(flatten(resolve(info, engine)(first, *args, **kwargs)))
    results = [observe(output, engine, first) for output in outputs]
    tracked = [o for o in outputs if isinstance(o, engine.Tensor) and o.requires_grad and o.is_floating_point()]
    if leaves and tracked:
        rng = np.random.default_rng(0)
        seeds = [engine.tensor(rng.standard_normal(tuple(o.shape))).to(device=o.device, dtype=o.dtype) for o in tracked]
        grads = engine.autograd.grad(tracked, leaves, seeds, allow_unused=True)
        results += [observe(engine.zeros_like(leaf) if g is None else g, engine) for leaf, g in zip(leaves, grads)]
    return results


def difference(got, want, tolerance):
    if len(got) != len(want):
        return f"{len(got)} outputs and gradients, expected {len(want)}"
    for place, ((kind, a, contiguous), (want_kind, b, want_contiguous)) in enumerate(zip(got, want)):
        if kind != want_kind or np.shape(a) != np.shape(b):
            return f"result {place} is {kind}{list(np.shape(a))}, expected {want_kind}{list(np.shape(b))}"
        if want_contiguous and not contiguous:
            return f"result {place} is not contiguous"
        if b is not None and b.dtype.kind in "fc":
            scale = np.abs(b[np.isfinite(b)]).max(initial=1.0)
            same = np.allclose(a, b, rtol=tolerance, atol=tolerance * 0.1 * float(scale), equal_nan=True)
        else:
            same = np.array_equal(a, b)
        if not same:
            return f"result {place} has other values"
    return None


def samples_of(info, dtype):
    grad = dtype == torch.float32 and info.supports_autograd
    torch.manual_seed(0)
    with contextlib.suppress(Exception):  # a few of the database's generators fail part-way
        yield from islice(info.sample_inputs("cpu", dtype, requires_grad=grad, set_seed=False), SAMPLES)


def expected(info, sample):
    """None for a sample that torch itself refuses, or that draws random numbers."""
    with contextlib.suppress(Exception):
        generator = torch.get_rng_state()
        want = evaluate(info, sample, torch, "cpu")
        return want if generator.equal(torch.get_rng_state()) else None


def entry(info):
    reason = DIFFERENT.get(info.full_name)
    return pytest.param(
        info, id=info.full_name, marks=[pytest.mark.xfail(reason=reason, strict=True)] if reason else []
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("info", [entry(info) for info in op_db if not OUT_OF_SCOPE.search(info.name)])
def test_matches_torch(info, device):
    compared = 0
    for dtype in (dtype for dtype in DTYPES if dtype in info.supported_dtypes("cpu")):
        for number, sample in enumerate(samples_of(info, dtype)):
            if (want := expected(info, sample)) is not None:
                problem = difference(evaluate(info, sample, flowcompat, device), want, TOLERANCE.get(dtype, 1e-3))
                assert problem is None, f"{dtype} sample {number}: {problem}"
                compared += 1
    if not compared:
        pytest.skip("every sample is random, or needs another device or dtype")
