import math

import pytest

import flowcompat
from tests.parity import Case, T, matches_torch

NAN, INF = math.nan, math.inf
EDGES = T(values=[NAN, -INF, -2.5, -1.0, -0.0, 0.0, 0.5, 1.0, 1.5, INF], grad=False)
UNIT, POSITIVE, COMPLEX = T(2, 3, range=(0.1, 0.9)), T(2, 3, range=(1.5, 4)), T(3, dtype="complex64")
WHOLE, DIVISORS, MASK = T(2, 3, dtype="int64"), T(values=[-3, 2, 5], dtype="int64"), T(2, 3, dtype="bool")

ANALYTIC = """neg abs sgn reciprocal square sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sigmoid sin cos tan sinh cosh
    tanh sinc asin acos atan asinh atanh angle"""
REAL = "sign floor ceil trunc round frac deg2rad rad2deg logit erf erfc erfinv lgamma digamma"
TESTS = "isnan isinf isfinite isposinf isneginf isreal signbit nan_to_num"
SPECIAL = "i0 i0e i1 i1e entr erfcx ndtr ndtri log_ndtr bessel_j0 bessel_y1 airy_ai scaled_modified_bessel_k0"
PAIRS = "add sub mul div remainder fmod floor_divide maximum minimum fmax fmin atan2 copysign eq ne lt le gt ge"
POLYNOMIALS = """chebyshev_polynomial_t chebyshev_polynomial_u chebyshev_polynomial_v shifted_chebyshev_polynomial_w
    hermite_polynomial_h hermite_polynomial_he laguerre_polynomial_l legendre_polynomial_p"""

CASES = [
    *[Case(name, input) for name in ANALYTIC.split() for input in (UNIT, EDGES, COMPLEX)],
    *[Case(name, input) for name in f"{REAL} {TESTS}".split() for input in (UNIT, EDGES)],
    *[Case(f"special.{name}", UNIT) for name in SPECIAL.split()],
    *[
        Case(f"special.{name}", T(4, 1, grad=False), T(values=[-1, 0, 1, 2, 5], grad=False))
        for name in POLYNOMIALS.split()
    ],
    *[Case(name, *pair) for name in PAIRS.split() for pair in ((T(2, 3, transposed=True), T(3)), (WHOLE, DIVISORS))],
    *[Case(name, POSITIVE, UNIT) for name in ("pow", "hypot", "logaddexp", "logaddexp2", "xlogy", "float_power")],
    *[Case(name, WHOLE, DIVISORS) for name in ("gcd", "lcm", "bitwise_and", "bitwise_xor", "logical_or", "pow")],
    *[Case("pow", POSITIVE, exponent) for exponent in (2, 3, 0.5, -1, -0.5, 0, 1.7)],
    *[
        Case("div", x, y, rounding_mode=mode)
        for mode in ("floor", "trunc")
        for x, y in ((T(3), 0.3), (WHOLE, DIVISORS))
    ],
    *[Case("lerp", T(2, 3), T(3), weight) for weight in (0.2, 0.8, UNIT)],
    *[
        Case("nextafter", T(values=[0.0, 1.0, -2.0], dtype=dtype), T(3, dtype=dtype), tolerance=1e-12)
        for dtype in ("float32", "bfloat16")
    ],
    Case("logical_not", EDGES),
    Case("pow", 2, T(3)),
    Case("pow", WHOLE, -1, raises=RuntimeError),
    Case("add", T(2, 3), T(3), alpha=-0.5),
    Case("add", WHOLE, T(3), alpha=2),
    Case("add", WHOLE, WHOLE, alpha=0.5, raises=RuntimeError),
    Case("Tensor.add_", T(3), T(2, 3), alpha=2, raises=RuntimeError),
    Case("sub", T(3, dtype="bfloat16"), 1.5, alpha=2),
    Case("sub", MASK, MASK, raises=RuntimeError),
    Case("rsub", T(3), 2, alpha=3),
    Case("mul", COMPLEX, T(2, 3, dtype="complex64")),
    Case("mul", T(values=[100, -100], dtype="int8"), 3, why="wraps"),
    Case("remainder", WHOLE, 0, raises=RuntimeError),
    Case("addcmul", T(2, 3), T(3), T(2, 1), value=0.3),
    Case("addcdiv", T(2, 3), T(3), POSITIVE, value=-2),
    Case("acosh", POSITIVE),
    Case("round", POSITIVE, decimals=2),
    Case("logit", T(6), 0.1),
    Case("frexp", T(4)),
    Case("ldexp", T(2, 3), DIVISORS),
    Case("polygamma", 2, POSITIVE),
    Case("mvlgamma", POSITIVE, 2),
    Case("igamma", T(3, range=(1, 3), grad=False), POSITIVE),
    Case("special.zeta", T(3, range=(2, 3), grad=False), POSITIVE),
    Case("complex", T(2, 3), T(3)),
    Case("polar", POSITIVE, T(3)),
    Case("conj_physical", COMPLEX),
    Case("conj", T(3)),
    Case("where", MASK, T(3), T(2, 1)),
    Case("where", MASK, 1, 2.5),
    Case("where", T(3), 1, 2, raises=RuntimeError),
    Case("masked_fill", T(2, 3, transposed=True), MASK, -INF),
    Case("masked_fill", T(2, 3), MASK, T()),
    Case("masked_fill", WHOLE, MASK, 2.5),
    Case("masked_fill", T(2, 3, dtype="float16"), MASK, -1e9, raises=RuntimeError),
    Case("maximum", T(values=[1.0, NAN, 2.0]), T(values=[1.0, 0.0, NAN]), why="ties and NaN"),
    *[Case("clamp", T(values=[-1.0, 0.0, 0.5, 1.0, NAN]), *bounds) for bounds in ((0, 1), (0,), (None, 1), (1, 0))],
    *[Case("clamp", T(3), *bounds) for bounds in ((NAN, 1), (0, NAN), (NAN,), (None, NAN))],
    Case("clamp", T(values=[[[0.0]], [[1.0]], [[2.0]]]), T(values=[[0.0], [1.0], [2.0]]), T(values=[0.0, 1.0, 2.0])),
    Case("clamp", T(3), raises=RuntimeError),
    Case("heaviside", WHOLE, DIVISORS),
    Case("isclose", EDGES, EDGES, equal_nan=True),
    Case("allclose", UNIT, T(3), atol=9.0),
    Case("equal", WHOLE, DIVISORS),
    Case("isin", WHOLE, DIVISORS, invert=True),
    Case("isin", T(90, dtype="int64", range=(0, 200)), T(90, dtype="int32", range=(0, 200))),
    Case(lambda _, x: (1 - x, 2 / x, x**2, 2**x, x // 0.3, 1 % x, -x, +x, abs(x)), UNIT, why="operators"),
    Case(lambda _, x: (x << 1, x >> 1, ~x, 3 & x, x | 4, x ^ x), WHOLE, why="bitwise operators"),
]
test_matches_torch = matches_torch(CASES)


@pytest.mark.parametrize("name", ["sigmoid", "rsqrt"])
def test_the_path_for_small_tensors_keeps_zero_dimensions(name):
    result = getattr(flowcompat.tensor(4.0), name)()
    assert result.shape == ()
    assert result.add_(1).item() == pytest.approx({"sigmoid": 1.982014, "rsqrt": 1.5}[name])
