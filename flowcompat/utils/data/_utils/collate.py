"""Turn samples into batches of tensors, keeping their nesting."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import numpy as np

import flowcompat as flow
from flowcompat._core.tensor import Tensor

np_str_obj_array_pattern = re.compile("[SaUO]")
default_collate_err_msg_format = (
    "default_collate: batch must contain tensors, numpy arrays, numbers, dicts or lists; found {}"
)


def _rebuild(template: Any, members: dict[Any, Any] | list[Any]) -> Any:
    """A container of `template`'s type that holds `members`, or the plain dict or list if it cannot be made."""
    if isinstance(template, tuple):
        return type(template)(*members) if hasattr(template, "_fields") else members
    try:
        if not isinstance(template, MutableMapping | MutableSequence):
            return type(template)(members)
        rebuilt = copy.copy(template)  # keeps whatever attributes the container has besides its members
        for key, member in members.items() if isinstance(members, dict) else enumerate(members):
            rebuilt[key] = member
    except TypeError:
        return members
    return rebuilt


def map_leaves(function: Callable[[Any], Any], data: Any) -> Any:
    """Apply `function` to everything in nested mappings and sequences."""
    if isinstance(data, Mapping):
        return _rebuild(data, {key: map_leaves(function, data[key]) for key in data})
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        return _rebuild(data, [map_leaves(function, member) for member in data])
    return function(data)


def _holds_numbers(array: Any) -> bool:
    return array.dtype.kind not in "SUO"


def _convert_leaf(leaf: Any) -> Any:
    return flow.as_tensor(leaf) if isinstance(leaf, np.ndarray | np.generic) and _holds_numbers(leaf) else leaf


def default_convert(data: Any) -> Any:
    """Make tensors of the numpy arrays and scalars in one sample."""
    return map_leaves(_convert_leaf, data)


def collate(batch: Any, *, collate_fn_map: Mapping[Any, Callable[..., Any]] | None = None) -> Any:
    """Merge samples field by field, with the function that `collate_fn_map` has for each field's type."""
    first = batch[0]
    mergers = collate_fn_map or {}
    merge = mergers.get(type(first)) or next((mergers[kind] for kind in mergers if isinstance(first, kind)), None)
    if merge is not None:
        return merge(batch, collate_fn_map=collate_fn_map)
    if isinstance(first, Mapping):
        fields = {key: [sample[key] for sample in batch] for key in first}
        return _rebuild(first, {key: collate(field, collate_fn_map=collate_fn_map) for key, field in fields.items()})
    if isinstance(first, Sequence):
        if any(len(sample) != len(first) for sample in batch):
            raise RuntimeError("each element in list of batch should be of equal size")
        return _rebuild(first, [collate(field, collate_fn_map=collate_fn_map) for field in zip(*batch)])
    raise TypeError(default_collate_err_msg_format.format(type(first)))


def collate_tensor_fn(batch: Any, *, collate_fn_map: Any = None) -> Tensor:
    """Stack tensors along a new first dimension."""
    return flow.stack(batch)


def collate_numpy_array_fn(batch: Any, *, collate_fn_map: Any = None) -> Any:
    """Collate arrays as the tensors they convert to."""
    if not _holds_numbers(batch[0]):
        raise TypeError(default_collate_err_msg_format.format(batch[0].dtype))
    return collate([flow.as_tensor(array) for array in batch], collate_fn_map=collate_fn_map)


def collate_int_fn(batch: Any, *, collate_fn_map: Any = None) -> Tensor:
    """A vector of the numbers, in the dtype that they suggest."""
    return flow.tensor(batch)


def collate_float_fn(batch: Any, *, collate_fn_map: Any = None) -> Tensor:
    """A float64 vector, which loses nothing of a Python float."""
    return flow.tensor(batch, dtype=flow.float64)


def collate_str_fn(batch: Any, *, collate_fn_map: Any = None) -> Any:
    """Text stays as it is."""
    return batch


collate_numpy_scalar_fn = collate_int_fn

default_collate_fn_map: dict[Any, Callable[..., Any]] = {
    Tensor: collate_tensor_fn,
    np.ndarray: collate_numpy_array_fn,
    (np.bool_, np.number, np.object_): collate_numpy_scalar_fn,
    float: collate_float_fn,
    int: collate_int_fn,
    str: collate_str_fn,
    bytes: collate_str_fn,
}


def default_collate(batch: Any) -> Any:
    """Stack a list of samples into one sample whose tensors have a leading batch dimension."""
    return collate(batch, collate_fn_map=default_collate_fn_map)
