"""Everything about a tensor but its values, interned. What follows from forms alone is worked out once and kept."""

from __future__ import annotations

import math
from typing import Any

from flowcompat._core import geometry
from flowcompat._core.backend import Backend, Kind, Shape
from flowcompat._core.dtypes import dtype


class Form:
    """Device, dtype, shape and strides. It hashes by identity, so a lookup keyed on forms is nearly free."""

    __slots__ = ("is_plain", "kind", "numel", "shape", "size", "steps", "strides")

    def __init__(self, kind: Kind, shape: Shape, strides: Shape) -> None:
        self.kind = kind.dense if geometry.has_format(shape, strides) else kind.strided
        self.shape, self.strides = shape, strides
        self.size, self.numel = geometry.Size(shape), math.prod(shape)
        self.steps = tuple([stride * kind.dtype.itemsize for stride in strides])  # the strides in bytes
        self.is_plain = strides == geometry.contiguous_strides(shape)

    @property
    def dtype(self) -> dtype:
        return self.kind.dtype


class Memo(dict[Any, Any]):
    """A dict that starts afresh when it is full. On a hit it is several times cheaper than `lru_cache`."""

    def __init__(self, limit: int = 1024) -> None:
        self.limit = limit

    def keep(self, key: Any, value: Any) -> Any:
        if len(self) >= self.limit:
            self.clear()
        self[key] = value
        return value


_forms = Memo(1 << 14)


def form_of(backend: Backend, dtype: dtype, shape: Shape, strides: Shape | None = None) -> Form:
    """With no strides, contiguous."""
    key = backend.kinds[dtype], shape, geometry.contiguous_strides(shape) if strides is None else strides
    return _forms.get(key) or _forms.keep(key, Form(*key))
