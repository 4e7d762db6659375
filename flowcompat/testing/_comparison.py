"""Asserting that tensors, numbers and containers of them are close."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import flowcompat as flow
from flowcompat import Tensor

# (rtol, atol). Any other dtype is compared exactly.
_TOLERANCES = {
    flow.float16: (1e-3, 1e-5),
    flow.bfloat16: (1.6e-2, 1e-5),
    flow.float32: (1.3e-6, 1e-5),
    flow.float64: (1e-7, 1e-7),
    flow.complex64: (1.3e-6, 1e-5),
    flow.complex128: (1e-7, 1e-7),
}
_NUMBER_DTYPES = {bool: flow.bool, int: flow.int64, float: flow.float64, complex: flow.complex128}


@dataclass
class _Comparison:
    tolerances: tuple[float, float] | None
    equal_nan: bool
    allow_subclasses: bool
    attributes: list[str]  # that must be equal

    def complaints(self, actual: Any, expected: Any, path: str = "") -> Iterator[str]:
        """What is wrong, for each place where something is."""
        where = f"\n\nThe failure occurred for item {path}" if path else ""
        keys: Any
        if _is_sequence(actual) and _is_sequence(expected):
            keys = range(len(actual))
            complaint = len(actual) != len(expected) and (
                f"The length of the sequences mismatch: {len(actual)} != {len(expected)}"
            )
        elif isinstance(actual, Mapping) and isinstance(expected, Mapping):
            keys = actual.keys()
            complaint = keys != expected.keys() and (
                f"The keys of the mappings do not match: {list(keys ^ expected.keys())} are in only one"
            )
        else:
            keys, complaint = (), self._about_leaves(actual, expected)
        if complaint:
            yield complaint + where
            return
        for key in keys:
            yield from self.complaints(actual[key], expected[key], f"{path}[{key!r}]")

    def _about_leaves(self, actual: Any, expected: Any) -> str:
        if actual is None or expected is None:
            return "" if actual is expected else f"None mismatch: {actual} is not {expected}"
        actual, expected = self._as_tensors(actual, expected)
        for name in self.attributes:
            got, wanted = (each.stride() if name == "stride()" else getattr(each, name) for each in (actual, expected))
            if got != wanted:
                return f"The values for attribute {name!r} do not match: {got} != {wanted}."
        if actual.is_meta or expected.is_meta:
            return ""
        defaults = [_TOLERANCES.get(each.dtype, (0.0, 0.0)) for each in (actual, expected)]
        rtol, atol = self.tolerances or map(max, *defaults)
        return self._about_values(_values(actual), _values(expected), rtol, atol)

    def _as_tensors(self, *pair: Any) -> list[Tensor]:
        numbers = [each.item() if isinstance(each, np.generic) else each for each in pair]
        kinds = [next((kind for kind in _NUMBER_DTYPES if isinstance(each, kind)), None) for each in numbers]
        if kinds[0] and kinds[1] and (kinds[0] is bool) == (kinds[1] is bool):
            return [flow.tensor(each, dtype=_NUMBER_DTYPES[kind], device="cpu") for each, kind in zip(numbers, kinds)]  # type: ignore[index]
        first, second = map(type, pair)
        related = self.allow_subclasses and (issubclass(first, second) or issubclass(second, first))
        if (first is second or related) and isinstance(pair[0], Tensor | np.ndarray):
            return [each if isinstance(each, Tensor) else flow.from_numpy(each.copy("K")) for each in pair]
        raise TypeError(f"assert_close cannot compare a {first} with a {second}.")

    def _about_values(self, actual: Any, expected: Any, rtol: float, atol: float) -> str:
        with np.errstate(all="ignore"):
            exact = rtol == atol == 0
            if actual.dtype.kind in "iub" and expected.dtype.kind in "iub":
                # Subtracting as unsigned neither overflows nor rounds.
                larger, smaller = np.maximum(actual, expected), np.minimum(actual, expected)
                absolute = larger.astype(np.uint64) - smaller.astype(np.uint64)
            else:
                absolute = np.abs(actual - expected)
            scale = np.abs(expected * 1.0)
            close = (actual == expected) | (np.isfinite(absolute) & (absolute <= atol + rtol * scale))
            wrong = ~(close | (self.equal_nan & np.isnan(actual) & np.isnan(expected)))
            if not wrong.any():
                return ""
            errors = {"absolute": (absolute, atol), "relative": (absolute / scale, rtol)}
        lines = [f"{'Tensor-likes' if actual.ndim else 'Scalars'} are not {'equal' if exact else 'close'}!", ""]
        if actual.ndim:
            lines.append(f"Mismatched elements: {wrong.sum()} / {wrong.size} ({wrong.mean():.1%})")
        else:
            lines.append(f"Expected {expected} but got {actual}.")
        for kind, (error, limit) in errors.items():
            index = tuple(map(int, np.unravel_index(np.where(wrong, error, 0).argmax(), wrong.shape)))
            found = f"Greatest {kind} difference: {error[index]} at index {index}"
            allowed = "" if exact else f" (up to {limit} allowed)"
            lines.append((found if actual.ndim else f"{kind.capitalize()} difference: {error}") + allowed)
        return "\n".join(lines)


def _is_sequence(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _values(tensor: Tensor) -> Any:
    wide = flow.complex128 if tensor.is_complex() else flow.float64 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to("cpu", wide).numpy(force=True)


def assert_close(
    actual: Any,
    expected: Any,
    *,
    allow_subclasses: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Assert `|actual - expected| <= atol + rtol * |expected|` everywhere. The defaults depend on the dtype."""
    __tracebackhide__ = True
    if (rtol is None) != (atol is None):
        raise ValueError("Both 'rtol' and 'atol' must be either specified or omitted.")
    checks = {"layout": check_layout, "stride()": check_stride, "device": check_device, "dtype": check_dtype}
    attributes = ["shape", *(name for name, wanted in checks.items() if wanted)]
    tolerances = None if rtol is None or atol is None else (rtol, atol)
    for complaint in _Comparison(tolerances, equal_nan, allow_subclasses, attributes).complaints(actual, expected):
        raise AssertionError(msg(complaint) if callable(msg) else msg or complaint)


def assert_allclose(
    actual: Any,
    expected: Any,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = True,
    msg: str = "",
) -> None:
    """The older, laxer form of `assert_close`, which also takes lists and mixed dtypes."""
    actual = flow.as_tensor(actual)
    expected = expected if isinstance(expected, Tensor) else flow.tensor(expected, dtype=actual.dtype)
    if rtol is None and atol is None:
        defaults = {flow.float16: (1e-3, 1e-3), flow.float32: (1e-4, 1e-5), flow.float64: (1e-5, 1e-8)}
        rtol, atol = map(max, *(defaults.get(each.dtype, (0.0, 0.0)) for each in (actual, expected)))
    assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=equal_nan, check_dtype=False, msg=msg)
