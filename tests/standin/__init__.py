"""A strict stand-in for CuPy, on numpy, so that the CUDA path can be run where there is no GPU.

It has only the functions, parameters and ufunc types in listing.txt. Host arrays cross over only through `asarray`,
`get` and `set`. Where CuPy is known to differ from numpy without a word, so does this.
"""

import functools
import importlib
import importlib.machinery
import importlib.util
import sys
from types import SimpleNamespace

import numpy as np

from tests.standin import arrays, listing, runtime
from tests.standin.arrays import ndarray

DEVICE = "cuda:1"  # not the current GPU, so that a kernel launched without choosing its GPU fails


def _asarray(a, dtype=None):
    if isinstance(a, ndarray):
        arrays.check_launch([a])
        return a if dtype is None else a.astype(dtype, copy=False)
    return arrays.upload(np.asarray(a, dtype))


def _copyto(dst, src, **options):
    arrays.check_no_overlap(dst, src)
    np.copyto(dst, src, **options)


def _failing_silently(function):
    """Unless asked to raise, cuSOLVER leaves whatever it had got to, which need not hold a NaN."""

    def factorise(*matrices):
        try:
            return function(*matrices)
        except np.linalg.LinAlgError:
            if runtime.current.linalg == "raise":
                raise
            return np.ones_like(matrices[-1])

    return factorise


_FUNCTIONS = {
    "cupy.argpartition": lambda a, *args: np.argpartition(np.where(a == a, a, 0), *args),  # NaN may land anywhere
    "cupy.copyto": _copyto,
    "cupy.linalg.cholesky": _failing_silently(np.linalg.cholesky),
    "cupy.linalg.solve": _failing_silently(np.linalg.solve),
}


def _listed(module, name):
    entry = f"{module}.{name}"
    if entry not in listing.ENTRIES:
        raise AttributeError(f"module '{module}' has no attribute '{name}'")
    counterpart = getattr(importlib.import_module(module.removeprefix("cupyx.").replace("cupy", "numpy")), name)
    if listing.ENTRIES[entry][0] == "ufunc":
        return arrays.make_ufunc(entry, counterpart)
    return arrays.lift(entry, counterpart, _FUNCTIONS.get(entry))


def _module(name, **members):
    module = sys.modules[name] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
    vars(module).update(members, __getattr__=functools.cache(functools.partial(_listed, name)))
    return module


def install():
    """Be `cupy` and `cupyx` from now on. flowcompat must not have looked for a GPU yet."""
    cuda = SimpleNamespace(
        Device=runtime.Device,
        memory=SimpleNamespace(OutOfMemoryError=runtime.OutOfMemoryError),
        runtime=SimpleNamespace(getDeviceCount=lambda: runtime.COUNT, getDevice=lambda: runtime.current.device),
    )
    tricks = SimpleNamespace(as_strided=lambda x, shape, strides: ndarray(shape, x.dtype, x.data, strides))
    _module(
        "cupy",
        ndarray=ndarray,
        empty=lambda shape, dtype=float: ndarray(shape, dtype),
        asarray=_asarray,
        matmul=arrays.matmul,
        take=lambda a, indices, axis=None: a.take(indices, axis),
        from_dlpack=lambda array: array.__dlpack__().view(),
        cuda=cuda,
        lib=SimpleNamespace(stride_tricks=tricks),
        fft=_module("cupy.fft"),
        linalg=_module("cupy.linalg"),
    )
    scipy = _module("cupyx.scipy", linalg=_module("cupyx.scipy.linalg"), special=_module("cupyx.scipy.special"))
    _module("cupyx", scipy=scipy, errstate=runtime.errstate)
