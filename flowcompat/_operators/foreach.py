"""The `_foreach_` ops, which map an op over lists of tensors. Each is derived from the method of the same name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from flowcompat._core.dispatch import composite, export
from flowcompat._core.state import setting
from flowcompat._core.tensor import Tensor

_BOTH_FORMS = """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1 floor frac lerp
    lgamma log log10 log1p log2 maximum minimum mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan
    tanh trunc
"""
_ONE_FORM = "clone copy_ max mm zero_"
_OTHER_METHOD = {"maximum": "clamp_min", "minimum": "clamp_max"}  # which also take numbers, and have in-place forms


def _rows(columns: Sequence[Any]) -> list[tuple[Any, ...]]:
    """The arguments of each call: a list gives one member to each, and anything else goes to all."""
    lengths = {len(column) for column in columns if isinstance(column, list | tuple)}
    if not lengths:
        raise TypeError(f"a _foreach_ op needs a list of tensors, but got {[type(each).__name__ for each in columns]}")
    if len(lengths) > 1:
        raise RuntimeError(f"Tensor lists must have the same number of tensors, got {sorted(lengths)}")
    (count,) = lengths
    if not count:
        raise RuntimeError("Tensor list must have at least one tensor.")
    return list(zip(*[column if isinstance(column, list | tuple) else [column] * count for column in columns]))


def _caller(name: str) -> Callable[..., Tensor]:
    stem = name.removesuffix("_")
    method = name.replace(stem, _OTHER_METHOD.get(stem, stem))
    if stem in ("addcmul", "addcdiv"):
        return lambda tensor, first, second, value=1: getattr(tensor, method)(first, second, value=value)
    if name == "pow":
        return lambda base, exponent: base**exponent
    return lambda tensor, *rest, **options: getattr(tensor, method)(*rest, **options)


def _mapped(name: str) -> Callable[..., Any]:
    call = _caller(name)

    def form(*args: Any, **kwargs: Any) -> Any:
        options = {key: kwargs.pop(key) for key in ("alpha", "non_blocking", "memory_format") if key in kwargs}
        order = ("self", "tensor1", "tensor2")
        columns = [*args, *[kwargs.pop(key) for key in order if key in kwargs], *kwargs.values()]
        if name.startswith("addc") and isinstance(columns[-1], Tensor):  # the factors, packed in a vector
            columns[-1] = columns[-1].tolist()
        results = tuple([call(*row, **options) for row in _rows(columns)])
        return columns[0] if name.endswith("_") else results

    form.__name__ = form.__qualname__ = f"_foreach_{name}"
    form.__doc__ = f"`{name}` of each tensor in a list."
    return form


for _name in [*_ONE_FORM.split(), *(f"{stem}{suffix}" for stem in _BOTH_FORMS.split() for suffix in ("", "_"))]:
    export(_mapped(_name), [f"_foreach_{_name}"], ["torch"])


@composite("torch")
def _foreach_norm(self: Sequence[Tensor], ord: float = 2, dtype: Any = None) -> tuple[Tensor, ...]:
    """The vector norm of each tensor in a list."""
    return tuple([tensor.norm(ord, dtype=dtype) for (tensor,) in _rows([self])])


@composite("torch")
def _foreach_powsum(self: Sequence[Tensor], ord: float = 2, dtype: Any = None) -> tuple[Tensor, ...]:
    """The sum of the magnitudes' powers, for each tensor in a list."""
    return tuple([(tensor.to(dtype or tensor.dtype).abs() ** ord).sum() for (tensor,) in _rows([self])])


@composite("torch")
def _amp_foreach_non_finite_check_and_unscale_(self: Sequence[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    """Multiply each tensor by `inv_scale`, and set `found_inf` to 1 if one of them has an infinity or a NaN."""
    with setting(grad=False):
        for tensor in self:
            found_inf.masked_fill_(~tensor.isfinite().all(), 1)
            tensor.mul_(inv_scale.reshape(()))
