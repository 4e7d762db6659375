"""Tensors as Python objects: subclasses, copying and pickling."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

from flowcompat._core import dtypes
from flowcompat._core.autograd.graph import grad_fn, requires_grad
from flowcompat._core.backend import Shape
from flowcompat._core.dispatch import export, refuse_pytorch
from flowcompat._core.state import setting
from flowcompat._core.storage import UntypedStorage
from flowcompat._core.tensor import Tensor, alias, become, over_storage
from flowcompat._core.view import view_op


@view_op("AliasBackward0", lambda grad: grad)
def _alias(shape: Shape, strides: Shape) -> tuple[Shape, Shape, int]:
    return shape, strides, 0


def as_subclass(input: Tensor, cls: type[Tensor]) -> Any:
    """A view of this tensor that is an instance of `cls`."""
    if not (isinstance(cls, type) and issubclass(cls, Tensor)):
        raise TypeError(f"cls must be a subclass of Tensor, not {cls!r}")
    return become(_alias(input), cls)


def _make_subclass(cls: type[Tensor], data: Tensor, require_grad: bool = False) -> Any:
    if not isinstance(data, Tensor):
        raise TypeError(f"{cls.__name__}(): argument 'data' must be Tensor, not {type(data).__name__}")
    instance = alias(data, cls)
    instance.requires_grad = require_grad
    return instance


def _keeping_class(result: Any, cls: type[Tensor]) -> Any:
    if isinstance(result, Tensor):
        return result if isinstance(result, cls) else as_subclass(result, cls)
    if isinstance(result, (tuple, list)) and any(isinstance(item, Tensor) for item in result):
        return type(result)([_keeping_class(item, cls) for item in result])
    return result


def _torch_function(
    cls: type[Tensor],
    func: Callable[..., Any],
    types: Sequence[type],
    args: Sequence[Any] = (),
    kwargs: dict[str, Any] | None = None,
) -> Any:
    """What a subclass does unless it says otherwise: run the op, and give results its own class."""
    refuse_pytorch(func)
    if not all(issubclass(cls, other) for other in types):
        return NotImplemented
    with setting(subclass_handlers=False):
        return _keeping_class(func(*args, **(kwargs or {})), cls)


def _deepcopy(input: Tensor, memo: dict[int, Any]) -> Tensor:
    if grad_fn(input) is not None:
        raise RuntimeError(
            "Only Tensors created explicitly by the user (graph leaves) support the deepcopy protocol at the moment. "
            "Detach this one first."
        )
    # Through the storage, so that tensors which shared memory still do.
    twin = memo[id(input)] = rebuild(*_fields(input, copy.deepcopy(input._settle(), memo)))
    twin._grad = copy.deepcopy(input._grad, memo)
    vars(twin).update(copy.deepcopy(vars(input), memo))
    return twin


def _fields(input: Tensor, storage: UntypedStorage) -> tuple[Any, ...]:
    return type(input), storage, input.dtype, *input._layout(), input.storage_offset(), requires_grad(input)


def rebuild(
    cls: type[Tensor],
    storage: UntypedStorage,
    dtype: dtypes.dtype,
    shape: Shape,
    strides: Shape,
    offset: int,
    needs_grad: bool,
) -> Tensor:
    return _make_subclass(cls, over_storage(storage, dtype, shape, strides, offset), needs_grad)


def _reduce(input: Tensor, protocol: int) -> tuple[Any, ...]:
    return rebuild, _fields(input, input._settle()), vars(input) or None


export(as_subclass, ["as_subclass"], ["Tensor"])
export(staticmethod(_make_subclass), ["_make_subclass"], ["Tensor"])
export(classmethod(_torch_function), ["__torch_function__"], ["Tensor"])
export(_deepcopy, ["__deepcopy__"], ["Tensor"])
export(_reduce, ["__reduce_ex__"], ["Tensor"])
