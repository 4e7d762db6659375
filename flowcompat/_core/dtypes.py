"""Element types, their limits, and the rules that promote them."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import numpy as np

BOOLEAN, INTEGRAL, FLOATING, COMPLEX, OPAQUE = range(5)  # a result takes the highest category among its operands

BY_NAME: dict[str, dtype] = {}


class dtype:
    """The type of a tensor's elements."""

    def __init__(
        self, name: str, itemsize: int, category: int, *aliases: str, label: str = "", bits_only: bool = False
    ):
        self.name = name
        self.itemsize = itemsize
        self.category = category
        self.label = label or name.capitalize()  # as torch's error messages spell it
        self.is_floating_point = category == FLOATING
        self.is_complex = category == COMPLEX
        self.is_signed = not (name.startswith("uint") or name in ("bool", "float8_e8m0fnu"))
        self.bits_only = bits_only or category == OPAQUE  # can be stored, viewed and copied, but has no arithmetic
        self.opmath = self  # what arithmetic on this type is carried out in
        BY_NAME.update(dict.fromkeys((name, *aliases), self))

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        """The array type that holds these elements."""
        if self.bits_only:
            return np.dtype(f"u{self.itemsize}")
        # Importing ml_dtypes is slow, and most programs never need it.
        return np.dtype(getattr(np, self.name, None) or getattr(importlib.import_module("ml_dtypes"), self.name))

    def to_real(self) -> dtype:
        """The type of a complex number's parts; any other type is its own."""
        return _REAL_PART.get(self, self)

    def to_complex(self) -> dtype:
        """The complex type whose parts have this type."""
        if self.is_complex:
            return self
        if self not in _COMPLEX_OF:
            raise RuntimeError(f"{self} has no complex counterpart")
        return _COMPLEX_OF[self]

    def __repr__(self) -> str:
        return f"torch.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return named, (self.name,)


def named(name: str) -> dtype:
    return BY_NAME[name]


bool_ = dtype("bool", 1, BOOLEAN)
uint8 = dtype("uint8", 1, INTEGRAL, label="Byte")
int8 = dtype("int8", 1, INTEGRAL, label="Char")
int16 = dtype("int16", 2, INTEGRAL, "short", label="Short")
int32 = dtype("int32", 4, INTEGRAL, "int", label="Int")
int64 = dtype("int64", 8, INTEGRAL, "long", label="Long")
uint16 = dtype("uint16", 2, INTEGRAL, label="UInt16")
uint32 = dtype("uint32", 4, INTEGRAL, label="UInt32")
uint64 = dtype("uint64", 8, INTEGRAL, label="UInt64")
float16 = dtype("float16", 2, FLOATING, "half", label="Half")
bfloat16 = dtype("bfloat16", 2, FLOATING, label="BFloat16")
float32 = dtype("float32", 4, FLOATING, "float", label="Float")
float64 = dtype("float64", 8, FLOATING, "double", label="Double")
complex32 = dtype("complex32", 4, COMPLEX, "chalf", label="ComplexHalf")
bcomplex32 = dtype("bcomplex32", 4, COMPLEX, label="BComplex32")
complex64 = dtype("complex64", 8, COMPLEX, "cfloat", label="ComplexFloat")
complex128 = dtype("complex128", 16, COMPLEX, "cdouble", label="ComplexDouble")
FLOAT8 = [dtype(f"float8_{name}", 1, FLOATING) for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]

dtype("float4_e2m1fn_x2", 1, FLOATING, bits_only=True)
dtype("bits16", 2, OPAQUE)
dtype("qint32", 4, OPAQUE)
for _name in ("bits8", "bits1x8", "bits2x4", "bits4x2", "qint8", "quint8", "quint2x4", "quint4x2"):
    dtype(_name, 1, OPAQUE)
for _bits in range(1, 8):
    dtype(f"int{_bits}", 1, OPAQUE)
    dtype(f"uint{_bits}", 1, OPAQUE)
BY_NAME["bit"] = BY_NAME["uint1"]

for _narrow in (float16, bfloat16, *FLOAT8):
    _narrow.opmath = float32
complex32.opmath = bcomplex32.opmath = complex64

_COMPLEX_OF = {float16: complex32, bfloat16: bcomplex32, float32: complex64, float64: complex128}
_REAL_PART = {whole: part for part, whole in _COMPLEX_OF.items()}
_PYTHON_TYPES = {bool: bool_, int: int64, float: float64, complex: complex128}
default = float32


def get_default_dtype() -> dtype:
    """The type that Python floats and most factories get."""
    return default


def set_default_dtype(d: dtype, /) -> None:
    """Choose the type that Python floats and most factories get."""
    global default
    if d not in _COMPLEX_OF:
        raise TypeError(f"only floating-point types are supported as the default type, but got {d!r}")
    default = d


def as_dtype(value: Any) -> dtype:
    """Accept what a `dtype=` argument may be: one of ours, or `bool`, `int`, `float` or `complex`."""
    if type(value) is dtype:
        return value
    if isinstance(value, type) and value in _PYTHON_TYPES:
        return _PYTHON_TYPES[value]
    raise TypeError(f"argument 'dtype' must be torch.dtype, not {type(value).__name__} ({value!r})")


@functools.cache
def of_numpy(array_type: np.dtype[Any]) -> dtype:
    """The dtype for arrays of `array_type`."""
    found = BY_NAME.get(array_type.name)
    if found is None or found.bits_only:
        raise TypeError(f"can't convert np.ndarray of type numpy.{array_type.type.__name__} to a tensor")
    if not array_type.isnative:
        raise ValueError("given numpy array has byte order different from the native byte order")
    return found


def of_scalar(value: Any) -> dtype:
    """The dtype that a Python or numpy number takes when nothing else decides."""
    if isinstance(value, (bool, np.bool_)):
        return bool_
    if isinstance(value, (int, np.integer)):
        return int64
    if isinstance(value, (float, np.floating)):
        return default
    if isinstance(value, (complex, np.complexfloating)):
        return default.to_complex()
    raise TypeError(f"expected a Tensor or a number, but got {type(value).__name__}")


@functools.cache
def promote_types(type1: dtype, type2: dtype) -> dtype:
    """The smallest dtype that is of no lower category and no smaller size than either."""
    pair = (as_dtype(type1), as_dtype(type2))
    low, high = sorted(pair, key=lambda each: (each.category, each.itemsize))
    if low is high:
        return low
    attempt = f"is not supported, attempted to promote {pair[0].label} and {pair[1].label}"
    if low in FLOAT8 or high in FLOAT8:
        raise RuntimeError(f"Promotion for Float8 Types {attempt}")
    if low.bits_only or high.bits_only:
        raise RuntimeError(f"Promotion for packed and quantized types {attempt}")
    if {low, high} & {uint16, uint32, uint64} and not high.is_floating_point:
        raise RuntimeError(f"Promotion for uint16, uint32, uint64 types {attempt}")
    if high.is_complex and low.category >= FLOATING:
        return promote_types(low.to_real(), high.to_real()).to_complex()
    if low.category == high.category and low.itemsize == high.itemsize:
        return float32 if low.is_floating_point else int16  # half with bfloat16, or uint8 with int8
    return high


def outrank(strong: dtype | None, weak: dtype | None) -> dtype | None:
    """Combine two ranks of operand: the weaker counts only when its category is higher."""
    if strong is None or weak is None:
        return strong or weak
    if weak.category <= strong.category:
        return strong
    if weak.is_complex:
        return strong.to_complex() if strong.is_floating_point else weak
    return promote_types(strong, weak)


def can_cast(from_: dtype, to: dtype) -> bool:
    """Whether a result of one type may be written into a tensor of another."""
    return as_dtype(from_).category <= as_dtype(to).category


class _Limits:
    dtype: str

    def __repr__(self) -> str:
        shown = {name: value for name, value in vars(self).items() if name != "bits"}
        fields = (f"{name}={value}" if name == "dtype" else f"{name}={value:g}" for name, value in shown.items())
        return f"{type(self).__name__}({', '.join(fields)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Limits) and self.dtype == other.dtype

    def __hash__(self) -> int:
        return hash(self.dtype)


# Bits of mantissa, exponent of the smallest normal number, largest value. Listed, so that asking loads no ml_dtypes.
_FLOAT_FORMATS = {
    "float64": (52, -1022, 1.7976931348623157e308),
    "float32": (23, -126, 3.4028234663852886e38),
    "bfloat16": (7, -126, 3.3895313892515355e38),
    "float16": (10, -14, 65504.0),
    "float8_e4m3fn": (3, -6, 448.0),
    "float8_e4m3fnuz": (3, -7, 240.0),
    "float8_e5m2": (2, -14, 57344.0),
    "float8_e5m2fnuz": (2, -15, 57344.0),
    "float8_e8m0fnu": (0, -127, 2.0**127),
}


class finfo(_Limits):
    """The limits of a floating-point dtype."""

    def __init__(self, type: Any = None) -> None:
        real = as_dtype(default if type is None else type).to_real()
        if real.name not in _FLOAT_FORMATS:
            raise TypeError(f"torch.finfo() requires a floating point input type. Use torch.iinfo to handle {real}")
        mantissa, least_exponent, largest = _FLOAT_FORMATS[real.name]
        self.bits = 8 * real.itemsize
        self.resolution = 10.0 ** -int(mantissa * 0.30103)
        self.min = -largest if real.is_signed else 2.0**least_exponent
        self.max = largest
        self.eps = 2.0**-mantissa
        self.smallest_normal = self.tiny = 2.0**least_exponent
        self.dtype = real.name


class iinfo(_Limits):
    """The limits of an integer dtype."""

    def __init__(self, type: Any) -> None:
        integer = as_dtype(type)
        if integer.category != INTEGRAL:
            raise TypeError(f"torch.iinfo() requires an integer input type. Use torch.finfo to handle {integer}")
        self.bits = 8 * integer.itemsize
        self.min = -(2 ** (self.bits - 1)) if integer.is_signed else 0
        self.max = self.min + 2**self.bits - 1
        self.dtype = integer.name
