"""Compares a generated kernel with the reference kernel in float64."""

import numpy as np

import flowcompat as flow
from tests.parity import kernels, to_numpy

LIMITS = {flow.float32: 1e-5, flow.float16: 1e-3, flow.bfloat16: 8e-3, flow.bool: 0, flow.int64: 0}


def noise(*shape, dtype=flow.float32):
    return flow.from_numpy(np.array(np.random.default_rng(shape).standard_normal(shape))).to(dtype, copy=True)


def agrees(taken, kernel, function, *args):
    """`kernel` must take the call, and be right to within the rounding of the largest value."""
    taken.clear()
    results = function(*args)
    assert kernel in taken
    with kernels("reference"):
        wide = [arg.double() if flow.is_tensor(arg) and arg.is_floating_point() else arg for arg in args]
        expected = function(*wide)
    for got, want in zip(*(each if isinstance(each, tuple) else (each,) for each in (results, expected)), strict=True):
        want = to_numpy(want)
        scale = np.abs(want[np.isfinite(want)].astype(float)).max(initial=0)
        assert got.shape == want.shape
        np.testing.assert_allclose(to_numpy(got), want, rtol=0, atol=LIMITS[got.dtype] * scale)
