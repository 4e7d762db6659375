"""Writing into existing tensors: the copy itself, the checks before it and the bookkeeping after it."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from flowcompat._core import dtypes, geometry
from flowcompat._core.autograd.derivative import snapshot
from flowcompat._core.autograd.graph import (
    CopyBackwards,
    CopySlices,
    Node,
    any_requires_grad,
    edge_of,
    grad_fn,
    set_history,
)
from flowcompat._core.backend import META, Array, Backend, Shape
from flowcompat._core.state import policy, state
from flowcompat._core.tensor import Tensor, allocate, over_storage


def cast(array: Array, source: dtypes.dtype, target: dtypes.dtype) -> Array:
    """`array`, or a copy of it that numpy and CuPy can convert to `target` the way torch does."""
    if source is target:
        return array
    if source.bits_only or target.bits_only:
        raise NotImplementedError(f"cannot convert {source} to {target}: use view() to see the bits as another type")
    if source.opmath is not source and target is not source.opmath:
        array = array.astype(source.opmath.numpy)
    if source.is_complex and not target.is_complex:
        return array != 0 if target is dtypes.bool_ else array.real
    if source.is_floating_point and target.category == dtypes.INTEGRAL and target.itemsize < 4:
        return array.astype("int64")  # so that values out of range wrap
    if target.opmath is not target and target is not dtypes.float16:
        return array.astype(target.opmath.numpy, copy=False)
    return array


def _copy_elements(target: Tensor, source: Tensor) -> None:
    backend, array = target._kind.backend, source._array
    if source._kind.backend is not backend:
        array = backend.upload(source._kind.backend.download(array))
    backend.xp.copyto(target._array, cast(array, source._kind.dtype, target._kind.dtype), casting="unsafe")


def assign(target: Tensor, source: Tensor) -> Tensor:
    """Copy the elements, broadcast, converted and moved as needed. Neither autograd nor any counter hears of it."""
    backend = target._kind.backend
    if target._array.size >= policy.elementwise and source._kind.backend is backend:
        tuned = backend.tuned.get("copy")
        if tuned is not None and tuned(target, source) is not None:
            return target
    backend.run(_copy_elements, target, source)
    return target


def converted(source: Tensor, dtype: dtypes.dtype, backend: Backend, strides: Shape | None = None) -> Tensor:
    """A new tensor with the same values and no history."""
    return assign(allocate(source._array.shape, dtype, backend, strides), source)


def check_writable(tensor: Tensor, recorded: bool) -> None:
    """Raise if `tensor` may not be changed in place. `recorded` says whether autograd follows this write."""
    if tensor._storage is not None:
        if (
            not tensor._kind.contiguous
            and any(n > 1 and not step for n, step in zip(*tensor._layout()))
            and tensor.numel()
        ):
            raise RuntimeError(
                "unsupported operation: more than one element of the written-to tensor refers to a single memory "
                "location. Please clone() the tensor before performing the operation."
            )
        flags = tensor._array.flags
        if not getattr(flags, "writeable", True) and tensor._kind.backend is not META:
            raise RuntimeError("this tensor lies in read-only memory. Please clone() it before writing to it.")
    if not recorded:
        return
    base, record = tensor._base, tensor._autograd
    if base is not None and record is not None and record.restriction:
        raise RuntimeError(f"A view is being modified inplace with grad mode enabled. This view {record.restriction}.")
    if base is not None and base._requires_grad and grad_fn(base) is None:
        raise RuntimeError("a view of a leaf Variable that requires grad is being used in an in-place operation.")
    if tensor._requires_grad and grad_fn(tensor) is None:
        raise RuntimeError("a leaf Variable that requires grad is being used in an in-place operation.")


def check_fits(tensor: Tensor, shape: Shape, dtype: dtypes.dtype) -> None:
    if not dtypes.can_cast(dtype, tensor._kind.dtype):
        raise RuntimeError(f"result type {dtype.label} can't be cast to the desired output type {tensor.dtype.label}")
    if shape != tensor._array.shape:
        raise RuntimeError(f"output with shape {list(tensor.shape)} doesn't match the broadcast shape {list(shape)}")


def note_write(tensor: Tensor) -> None:
    counter = tensor._counter
    if counter is None:
        tensor._counter = [1]
    else:
        counter[0] += 1
    if tensor._storage is not None:
        tensor._storage.note_write()


def rebase(tensor: Tensor, change: Node) -> None:
    """Record that `change`, whose first edge is the tensor's old value, has rewritten it."""
    if not (tensor.dtype.is_floating_point or tensor.dtype.is_complex):
        return
    base = tensor._base
    if base is None:
        set_history(tensor, change, 0)
    else:
        set_history(base, CopySlices(base, tensor, change), 0)


def copy_into(target: Tensor, source: Tensor) -> Tensor:
    """`Tensor.copy_`, once its arguments are known to be tensors."""
    shape = target._array.shape
    if source._array.shape != shape:
        check_fits(target, geometry.broadcast_shapes(shape, source._array.shape), target.dtype)
    recorded = state.grad and any_requires_grad((target, source))
    check_writable(target, recorded)
    change = CopyBackwards(target, source) if recorded else None
    note_write(assign(target, source))
    if change is not None:
        rebase(target, change)
    return target


def snapshot_if_recorded(tensor: Tensor, others: Sequence[Any]) -> Tensor:
    """What an in-place composite reads: a copy if autograd may save it, since the tensor is about to change."""
    recorded = state.grad and any_requires_grad((tensor, *others))
    check_writable(tensor, recorded)
    return snapshot(tensor) if recorded else tensor


def overwrite(tensor: Tensor, result: Tensor) -> Tensor:
    """Finish an in-place composite: give `tensor` the values of `result`, and its history."""
    check_fits(tensor, result._array.shape, result._kind.dtype)
    edge = edge_of(result) if state.grad else None
    if edge is None or tensor._base is not None or tensor._kind.dense is not result._kind.dense:
        return copy_into(tensor, result)
    note_write(assign(tensor, result))
    set_history(tensor, *edge)
    return tensor


def resize(tensor: Tensor, shape: Shape, strides: Shape | None = None) -> None:
    """Give `tensor` another shape, and its storage more room if that needs it."""
    storage, offset, dtype = tensor._settle(), tensor._offset, tensor._kind.dtype
    strides = geometry.contiguous_strides(shape) if strides is None else strides
    reach = geometry.extent(shape, strides)
    if reach > 0 and (offset + reach) * dtype.itemsize > storage.nbytes():
        storage.resize_((offset + reach) * dtype.itemsize)
    tensor._take_data(over_storage(storage, dtype, shape, strides, offset))


def write_out(name: str, out: Any, result: Any) -> Any:
    """Serve `out=`: put a result, or each of several, where the caller asked."""
    if not isinstance(result, Tensor):
        if not isinstance(out, (tuple, list)) or len(out) != len(result):
            raise TypeError(f"{name}(): argument 'out' must be a tuple of {len(result)} Tensors")
        return type(result)([write_out(name, *pair) for pair in zip(out, result)])
    if not isinstance(out, Tensor):
        raise TypeError(f"{name}(): argument 'out' must be Tensor, not {type(out).__name__}")
    if state.grad and any_requires_grad((out, result)):
        raise RuntimeError(
            f"{name}(): functions with out=... arguments don't support automatic differentiation, "
            "but one of the arguments requires grad."
        )
    shape = result._array.shape
    check_fits(out, out._array.shape, result.dtype)
    if out._array.shape != shape:
        if out._array.size:
            message = f"An output with one or more elements was resized since it had shape {list(out.shape)}"
            warnings.warn(f"{message}, which does not match the required output shape {list(shape)}.", stacklevel=4)
        resize(out, shape, geometry.preserved_strides(*result._layout()))
    return copy_into(out, result)
