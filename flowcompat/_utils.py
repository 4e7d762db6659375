"""Private helpers of torch that libraries use."""

import importlib
from collections.abc import Sequence
from typing import Any

import flowcompat as flow
from flowcompat import Tensor
from flowcompat._compat.modules import module_getattr


def _flatten_dense_tensors(tensors: Sequence[Tensor]) -> Tensor:
    return flow.cat([tensor.reshape(-1) for tensor in tensors])


def _unflatten_dense_tensors(flat: Tensor, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    pieces = flat.split([tensor.numel() for tensor in tensors])
    return tuple(piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors))


def _element_size(dtype: flow.dtype) -> int:
    return dtype.itemsize


def __getattr__(name: str) -> Any:
    if name.startswith("_rebuild"):  # named in pickles; they cost an import of the checkpoint reader
        rebuilders = importlib.import_module("flowcompat.serialization.names").REBUILDERS
        if ("torch._utils", name) in rebuilders:
            return rebuilders["torch._utils", name]
    return module_getattr(__name__)(name)
