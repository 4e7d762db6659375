"""float32 functions and conversions on IR values. Each is good to a few ulps, and keeps NaN, inf and signed zero."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from flowcompat._codegen.ir import BOOL, F16, F32, F64, I8, I16, I32, I64, Pointer, Value

# How each dtype lies in memory.
ELEMENTS = {"float32": F32, "float64": F64, "float16": F16, "bfloat16": I16, "bool": I8}
ELEMENTS |= {"uint8": I8, "int8": I8, "int16": I16, "int32": I32, "int64": I64}

_LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


def widen(stored: Value, dtype: str) -> Value:
    """An element as it was loaded, as float32 or as a mask."""
    if dtype == "bfloat16":
        return (stored.to(I32, signed=False) << 16).bits_as(F32)
    return stored.differs(0) if dtype == "bool" else stored.to(F32, signed=dtype != "uint8")


def narrow(value: Value, dtype: str) -> Value:
    """The way back, for floating dtypes and bool."""
    if dtype == "bool":
        return (value if value.element == BOOL else value.differs(0)).to(I8)
    value = value.to(F32)
    if dtype != "bfloat16":
        return value.to(ELEMENTS[dtype])
    bits = value.bits_as(I32)
    to_nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return isnan(value).select(0x7FC0, to_nearest_even).to(I16)


def read(source: Pointer, dtype: str, *how: Any) -> Value:
    return widen(source.load(*how), dtype)


@functools.cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """A near-minimax polynomial, highest power first, by interpolation at Chebyshev points."""
    count = degree + 1
    points = [(low + high + (high - low) * math.cos(math.pi * (k + 0.5) / count)) / 2 for k in range(count)]
    return np.linalg.solve(np.vander(points), [function(point) for point in points]).tolist()


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    total: Any = coefficients[0]
    for coefficient in coefficients[1:]:
        total = x.times_plus(total, coefficient)
    return total


def _exp_remainder(r: float) -> float:
    return sum(r**power / math.factorial(power + 2) for power in range(12))


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """An integer n and a small q, with exp(x) = 2**n * (1 + q)."""
    shifted = x.times_plus(1 / math.log(2), _ROUNDER)
    whole = shifted - _ROUNDER
    r = whole.times_plus(-_LN2_LOW, whole.times_plus(-_LN2_HIGH, x))
    q = (r * r).times_plus(_polynomial(r, _fit(_exp_remainder, -0.35, 0.35, 4)), r)
    return shifted.bits_as(I32) - 0x4B400000, q


def _two_to(exponent: Value) -> Value:
    return ((exponent + 127) << 23).bits_as(F32)


def exp(x: Value) -> Value:
    exponent, q = _exp_parts(x.at_most(89.0).at_least(-104.0))
    # Zero is chosen, since reaching it by underflow is very slow on some CPUs, and masked scores are common.
    mantissa = (x < -104.0).select(0.0, q + 1.0)
    half = exponent >> 1  # in two steps, to reach subnormals and inf
    return mantissa * _two_to(half) * _two_to(exponent - half)


def _expm1_in_range(x: Value) -> Value:
    exponent, q = _exp_parts(x)
    scale = _two_to(exponent)
    return q.times_plus(scale, scale - 1.0)


def expm1(x: Value) -> Value:
    return (x > 80.0).select(exp(x), _expm1_in_range(x.at_least(-20.0)).apply("copysign", x))


def tanh(x: Value) -> Value:
    grown = _expm1_in_range(x.apply("fabs").at_most(10.0) * 2.0)
    return (grown / (grown + 2.0)).apply("copysign", x)


def sigmoid(x: Value) -> Value:
    return 1.0 / (exp(-x) + 1.0)


def _erf_exponent(a: float) -> float:
    return math.log(math.erfc(a)) / a


def erf(x: Value) -> Value:
    """As 1 - exp(a * P(a)), which is accurate near 0 and near 1 alike with one polynomial."""
    a = x.apply("fabs").at_most(4.0)
    return _expm1_in_range(a * _polynomial(a, _fit(_erf_exponent, 0.0, 4.0, 11))).apply("copysign", x)


def _log_remainder(z: float) -> float:
    return sum(2 * z**power / (2 * power + 3) for power in range(12))


def log(x: Value) -> Value:
    subnormal = x < 2.0**-126
    bits = subnormal.select(x * 2.0**23, x).bits_as(I32)
    exponent = (bits - 0x3F3504F3) >> 23  # which leaves a mantissa between sqrt(1/2) and sqrt(2)
    f = (bits - (exponent << 23)).bits_as(F32) - 1.0
    s = f / (f + 2.0)
    z = s * s
    near_one = (-s).times_plus(f - z * _polynomial(z, _fit(_log_remainder, 0.0, 0.03, 3)), f)
    whole = exponent.to(F32) - subnormal.select(23.0, 0.0)
    result = whole.times_plus(_LN2_HIGH, whole.times_plus(_LN2_LOW, near_one))
    special = x.equals(0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(result, special)


def log1p(x: Value) -> Value:
    rounded = x + 1.0
    corrected = log(rounded) * (x / (rounded - 1.0))  # makes up for what the sum lost
    return (rounded.equals(1.0) | x.equals(math.inf)).select(x, corrected)


# The first 203 binary digits of 1 / pi, in pieces short enough that their products with a float32 are exact in float64.
_INVERSE_PI = 0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820FF28B1D5
_INVERSE_PI_PIECES = [(_INVERSE_PI >> (224 - 29 * n)) % 2**29 / 2 ** (29 * n) for n in range(1, 8)]


def _sine_over_turn(z: float) -> float:
    return math.sin(math.pi * math.sqrt(z)) / math.sqrt(z)


def _sine(x: Value, phase: float) -> Value:
    """sin(x + pi * phase). Whole turns are taken off exactly, however large x is."""
    wide = x.to(F64)
    half_turns: Any = phase
    for piece in _INVERSE_PI_PIECES:
        part = wide * piece
        half_turns = (part * 0.5).apply("rint").times_plus(-2.0, part) + half_turns
    whole = half_turns.apply("rint")
    rest = (half_turns - whole).to(F32)
    sine = rest * _polynomial(rest * rest, _fit(_sine_over_turn, 0.0, 0.25, 5))
    odd = (whole.to(F32) + _ROUNDER).bits_as(I32) << 31
    return (sine.at_most(1.0).at_least(-1.0).bits_as(I32) ^ odd).bits_as(F32)


def sin(x: Value) -> Value:
    return (x.apply("fabs") < 2.0**-12).select(x, _sine(x, 0.0))


def cos(x: Value) -> Value:
    return _sine(x, 0.5)


def isnan(x: Value) -> Value:
    return x.differs(x)


def maximum(x: Value, y: Value) -> Value:
    """NaN if either is."""
    return isnan(y).select(y, x.at_least(y))


def minimum(x: Value, y: Value) -> Value:
    return isnan(y).select(y, x.at_most(y))


# By op name. Operands are floats, apart from the conditions of the last few.
OPS: dict[str, Callable[..., Value]] = {
    **{f.__name__: f for f in (exp, expm1, tanh, sigmoid, erf, log, log1p, sin, cos, isnan)},
    "maximum": maximum,
    "minimum": minimum,
    "clamp": lambda x, low, high: minimum(maximum(x, low), high),
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "neg": lambda x: -x,
    "abs": lambda x: x.apply("fabs"),
    "sign": lambda x: (x > 0.0).to(x.element) - (x < 0.0).to(x.element),
    "square": lambda x: x * x,
    "sqrt": lambda x: x.apply("sqrt"),
    "rsqrt": lambda x: 1.0 / x.apply("sqrt"),
    "reciprocal": lambda x: 1.0 / x,
    "floor": lambda x: x.apply("floor"),
    "ceil": lambda x: x.apply("ceil"),
    "relu": lambda x: x.at_least(0.0),
    "eq": lambda x, y: x.equals(y),
    "ne": lambda x, y: x.differs(y),
    "lt": lambda x, y: x < y,
    "le": lambda x, y: x <= y,
    "gt": lambda x, y: x > y,
    "ge": lambda x, y: x >= y,
    "where": lambda condition, x, y: condition.select(x, y),
    "masked_fill": lambda mask, x, value: mask.select(value, x),
    "and": lambda x, y: x & y,
    "or": lambda x, y: x | y,
    "not": lambda x: ~x,
}
CONDITIONS = {"where": 1, "masked_fill": 1, "and": 2, "or": 2, "not": 1}  # how many leading operands are masks
COSTLY = frozenset(
    ["exp", "expm1", "tanh", "sigmoid", "erf", "log", "log1p", "sin", "cos"]
)  # and these exist for float32 only
