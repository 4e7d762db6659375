"""An array that is not numpy's, and the way in which numpy's functions are made to work on it."""

import functools
import math
from types import SimpleNamespace

import numpy as np

from tests.standin import listing, runtime

_WRITERS = ("fill", "sort", "partition", "put", "copyto")


def check_dtype(dtype):
    if dtype.char not in "?bhilqBHILQefdFD" and dtype.name != "bfloat16":
        raise ValueError(f"Unsupported dtype {dtype}")


def check_launch(arrays):
    """A kernel runs on the current GPU, and only on the types that CuPy has."""
    for array in arrays:
        check_dtype(array.dtype)
        if array.data.device_id != runtime.current.device:
            raise ValueError(f"an array on GPU {array.data.device_id} was used while another was current")


def to_host(value, found):
    """`value` with numpy's arrays in place of ours, which are added to `found`."""
    if isinstance(value, ndarray):
        found.append(value)
        return value._host
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if type(value) in (list, tuple):
        return type(value)(to_host(each, found) for each in value)
    return value


def upload(host):
    host = np.asarray(host)
    array = ndarray(host.shape, host.dtype)
    array._host[...] = host
    return array


def from_host(value, inputs):
    """What numpy returned, as one of `inputs`, a view of one, or else a new C-ordered array. Never a scalar."""
    if isinstance(value, (list, tuple)):
        return tuple(from_host(each, inputs) for each in value)
    if not isinstance(value, (np.ndarray, np.generic)):
        return value
    for array in inputs:
        if value is array._host:
            return array
    for array in inputs:
        if value.base is array.data.owner:
            view = object.__new__(ndarray)
            view._host, view.base = value, array if array.base is None else array.base
            view.data = array.data + (value.ctypes.data - array.data.ptr if value.size else 0)
            return view
    check_launch(inputs)
    return upload(value)


def call(function, args, kwargs, writes=False):
    inputs = []
    args, kwargs = to_host(args, inputs), {key: to_host(value, inputs) for key, value in kwargs.items()}
    if writes:
        check_launch(inputs)
    return from_host(function(*args, **kwargs), inputs)


def lift(name, counterpart, function=None):
    """CuPy's function `name`, computed by its counterpart in numpy or else by `function`."""
    writes = name.rpartition(".")[2] in _WRITERS

    def lifted(*args, **kwargs):
        listing.check_call(name, counterpart, len(args), tuple(kwargs))
        return call(function or counterpart, args, kwargs, writes or kwargs.get("out") is not None)

    return lifted


def _wrapped(key, shape):
    """`key` with its integer arrays wrapped into range, and such that single elements are 0-d views."""

    def width(part):
        is_mask = isinstance(part, np.ndarray) and part.dtype == bool
        return part.ndim if is_mask else int(part is not None and part is not Ellipsis)

    parts = list(key) if isinstance(key, tuple) else [key]
    if not any(part is Ellipsis for part in parts):
        parts.append(Ellipsis)
    axis, skipped = 0, len(shape) - sum(map(width, parts))
    for position, part in enumerate(parts):
        if isinstance(part, np.ndarray) and part.dtype.kind in "iu" and shape[axis]:
            parts[position] = np.asarray(part.astype(np.int64) % shape[axis])
        axis += skipped if part is Ellipsis else width(part)
    return tuple(parts)


def check_no_overlap(target, source):
    """CuPy copies between like contiguous arrays with memcpy, which is undefined where they overlap."""
    alike = isinstance(source, np.ndarray) and (source.dtype, source.size) == (target.dtype, target.size)
    shifted = alike and source.ctypes.data != target.ctypes.data and np.may_share_memory(source, target)
    if shifted and source.flags.forc and target.flags.forc:
        raise RuntimeError("memcpy between overlapping arrays")


def _assign(host, key, value):
    key = _wrapped(key, host.shape)
    check_no_overlap(host[key], value)
    host[key] = value


class ndarray:
    __slots__ = ("__weakref__", "_host", "base", "data")
    __array_ufunc__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        dtype, shape = np.dtype(dtype), tuple(shape) if np.iterable(shape) else (shape,)
        if memptr is None:
            check_dtype(dtype)
            memptr = runtime.allocate(math.prod(shape) * dtype.itemsize)
        self.data, self.base = memptr, None
        self._host = np.ndarray(shape, dtype, memptr.owner, memptr.offset, strides)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    @property
    def flags(self):
        flags = self._host.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)

    def get(self):
        return self._host.copy()

    def set(self, arr):
        if not isinstance(arr, np.ndarray) or (arr.shape, arr.dtype) != (self.shape, self.dtype):
            raise TypeError("set() takes a numpy array of the same shape and dtype")
        if not self._host.flags.forc:
            raise RuntimeError("Cannot set to non-contiguous array")
        self._host[...] = arr

    def fill(self, value):
        check_launch([self])
        value = np.asarray(value._host if isinstance(value, ndarray) else value, self.dtype)[()]
        self._host.fill(0 if value == 0 and self.flags.c_contiguous else value)  # a memset, which loses a minus sign

    def __getitem__(self, key):
        return call(lambda host, key: host[_wrapped(key, host.shape)], (self, key), {})

    def __setitem__(self, key, value):
        call(_assign, (self, key, value), {}, writes=True)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __matmul__(self, other):
        return matmul(self, other)

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        return self

    def __dlpack_device__(self):
        return 2, self.data.device_id


class ufunc:
    def __init__(self, name, function):
        self.__name__, self._function = name.rpartition(".")[2], function
        self._loops = listing.ENTRIES[name][1][0].replace("E", "").replace("V", "")

    def __call__(self, *args, out=None, dtype=None, casting="same_kind"):
        for arg in args:
            if isinstance(arg, ndarray) and not _has_loop(arg.dtype, self._loops):
                raise TypeError(f"Wrong type ({arg.dtype}) of arguments for cupy_{self.__name__}")
        options = {} if out is None and dtype is None else {"out": out, "dtype": dtype, "casting": casting}
        return call(self._function, args, options, writes=True)

    def at(self, a, indices, b):
        atomic = {"add": "ilqILQefd", "maximum": "ilqILQfd", "minimum": "ilqILQfd"}
        if a.dtype.char not in atomic.get(self.__name__, ""):
            raise TypeError(f"cupy.{self.__name__}.at does not support {a.dtype}")
        call(lambda a, key, b: self._function.at(a, _wrapped(key, a.shape), b), (a, indices, b), {}, writes=True)


@functools.cache
def _has_loop(dtype, loops):
    return any(np.can_cast(dtype, loop) for loop in loops)


def _floor_divide(x, y, **options):
    if np.result_type(x, y).kind != "f":
        return np.floor_divide(x, y, **options)
    return np.floor(np.divide(x, y), **options)


def _remainder(x, y, **options):
    if np.result_type(x, y).kind != "f":
        return np.remainder(x, y, **options)
    return np.subtract(x, _floor_divide(x, y) * y, **options)


def _fmod(x, y, **options):
    if np.result_type(x, y).kind == "f":
        return np.fmod(x, y, **options)
    return np.positive(np.fmod(x, y, dtype=np.float64).astype(np.result_type(x, y)), **options)


# Where CuPy's formula gives other numbers than numpy's.
_FORMULAS = {"cupy.floor_divide": _floor_divide, "cupy.remainder": _remainder, "cupy.fmod": _fmod}


def make_ufunc(name, counterpart):
    return ufunc(name, _FORMULAS.get(name, counterpart))


def _matmul(a, b, **options):
    if a.dtype.name == "bfloat16" and max(a.ndim, b.ndim) > 2:
        raise TypeError("CuPy has no batched matmul in bfloat16")
    return np.matmul(a, b, **options)


def _take(host, indices, axis=None, out=None):
    return host.take(indices, axis, out, "wrap")


def _sort(host, axis=-1, kind=None):
    if not host.flags.c_contiguous:
        raise NotImplementedError("Sorting non-contiguous array is not supported.")
    host.sort(axis, kind)


matmul = lift("cupy.matmul", np.matmul, _matmul)


def _part(name):
    def read(self):
        return call(lambda host: getattr(host, name), (self,), {})

    return property(read, lambda self, value: read(self).__setitem__(..., value))


def _add_operators(operator, name):
    function = make_ufunc(f"cupy.{name}", getattr(np, name))
    setattr(ndarray, f"__{operator}__", lambda self, *other: function(self, *other))
    setattr(ndarray, f"__r{operator}__", lambda self, other: function(other, self))
    setattr(ndarray, f"__i{operator}__", lambda self, other: function(self, other, out=self))


_OPERATORS = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "power",
    "lshift": "left_shift",
    "rshift": "right_shift",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "invert": "invert",
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "neg": "negative",
    "pos": "positive",
    "abs": "absolute",
}
for _operator, _name in _OPERATORS.items():
    _add_operators(_operator, _name)
for _name in ("shape", "strides", "ndim", "size", "dtype", "itemsize", "nbytes"):
    setattr(ndarray, _name, property(lambda self, name=_name: getattr(self._host, name)))
for _name in ("__len__", "__bool__", "__int__", "__float__", "__complex__", "item", "tolist"):
    setattr(ndarray, _name, lambda self, name=_name: getattr(self._host, name)())
for _name in ("real", "imag", "T", "mT"):
    setattr(ndarray, _name, _part(_name))
for _entry in listing.ENTRIES:
    _owner, _, _name = _entry.rpartition(".")
    if _owner == "cupy.ndarray" and _name not in vars(ndarray):
        setattr(ndarray, _name, lift(_entry, getattr(np.ndarray, _name), {"take": _take, "sort": _sort}.get(_name)))
