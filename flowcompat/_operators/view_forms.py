"""What is derived from each view: its copy, its in-place form, and the copy with that part replaced."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from flowcompat._core import geometry, mutation
from flowcompat._core.autograd.graph import edge_of, grad_fn, requires_grad, set_history
from flowcompat._core.device import contiguous_format, preserve_format
from flowcompat._core.dispatch import composite
from flowcompat._core.geometry import integers
from flowcompat._core.mutation import note_write
from flowcompat._core.state import state
from flowcompat._core.tensor import Tensor, allocate, over_storage
from flowcompat._operators import reshaping, splitting, strided, views
from flowcompat._operators.history import detach

View = Callable[..., Any]


def _slice(input: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    return views.slice_along(input, *integers((dim, start or 0, views.OPEN_END if end is None else end, step)))


def _copying(view: View) -> View:
    @functools.wraps(view)
    def form(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        found = view(input, *args, **kwargs)
        if isinstance(found, Tensor):
            return found.clone(memory_format=contiguous_format)
        return tuple(each.clone(memory_format=contiguous_format) for each in found)

    form.__doc__ = "The view of this name, as a contiguous copy."
    return form


_COPIED: dict[str, View] = {
    **{name: getattr(views, name) for name in ("diagonal", "expand", "permute", "select", "t", "transpose")},
    **{name: getattr(strided, name) for name in ("as_strided", "unfold", "view_as_complex", "view_as_real")},
    **{name: getattr(splitting, name) for name in ("split_with_sizes", "unbind")},
    "alias": lambda input: input,
    "detach": detach,
    "slice": _slice,
    "split": Tensor.split,  # type: ignore[attr-defined]
    "squeeze": reshaping.squeeze,
    "unsqueeze": reshaping.unsqueeze,
    "view": lambda input, *args, **kwargs: input.contiguous().view(*args, **kwargs),
}
for _name, _view in _COPIED.items():
    composite("torch", name=f"{_name}_copy")(_copying(_view))
composite("torch", "Tensor", name="narrow_copy")(_copying(views.narrow))


def _in_place(view: View) -> View:
    @functools.wraps(view)
    def form(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        recorded = state.grad and requires_grad(input)
        if recorded and grad_fn(input if input._base is None else input._base) is None:
            raise RuntimeError("a leaf Variable that requires grad is being used in an in-place operation.")
        result = view(input, *args, **kwargs)
        edge = edge_of(result) if recorded else None
        input._take_data(result)
        note_write(input)
        if edge is not None:
            set_history(input, *edge)
        return input

    form.__doc__ = "Become the view of this name."
    return form


for _view in (views.t, views.transpose, views.swapaxes, reshaping.squeeze, reshaping.unsqueeze):
    composite("Tensor", name=f"{_view.__name__}_")(_in_place(_view))
composite("Tensor", name="swapdims_")(_in_place(views.transpose))
composite("torch", "Tensor", name="as_strided_")(_in_place(strided.as_strided))


def _write_part(part: Tensor, src: Tensor) -> None:
    if part.shape != src.shape:
        raise RuntimeError(
            "expected src to have a size equal to the slice of self. "
            f"src size = {list(src.shape)}, slice size = {list(part.shape)}"
        )
    part.copy_(src)


def _scattering(view: View) -> View:
    def form(input: Tensor, src: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """A copy of `input`, with `src` in the place of the view of this name."""
        result = input.clone()
        _write_part(view(result, *args, **kwargs), src)
        return result

    return form


for _name in ("diagonal", "select", "slice"):
    composite("torch", "Tensor", name=f"{_name}_scatter")(_scattering(_COPIED[_name]))


@composite("torch", "Tensor")
def as_strided_scatter(
    input: Tensor, src: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    """A copy of `input` and of its storage, with `src` in the place of a strided view."""
    offset = input.storage_offset()
    memory = input.as_strided((input.untyped_storage().nbytes() // input.itemsize,), (1,), 0).clone()
    _write_part(memory.as_strided(size, stride, offset if storage_offset is None else storage_offset), src)
    return memory.as_strided(input.shape, input.stride(), offset)


@composite("Tensor")
def resize_(input: Tensor, *sizes: Any, size: Sequence[int] | None = None, memory_format: Any = None) -> Tensor:
    """Take another shape on the same storage, which grows if it has to."""
    shape = views.sizes_of(sizes, size)
    if shape == input.shape and memory_format is None:
        return input
    if requires_grad(input):
        raise RuntimeError("cannot resize variables that require grad")
    mutation.resize(input, shape, geometry.format_strides(shape, memory_format or contiguous_format))
    note_write(input)
    return input


@composite("torch", "Tensor")
def resize_as_(input: Tensor, the_template: Tensor, *, memory_format: Any = None) -> Tensor:
    """`resize_` to the shape of another tensor."""
    if memory_format is preserve_format:
        memory_format = geometry.suggest_format(*the_template._layout())
    return resize_(input, the_template.shape, memory_format=memory_format)


@composite("Tensor")
def resize(input: Tensor, *sizes: Any) -> Tensor:
    """The older name of `reshape`."""
    return input.reshape(*sizes)


@composite("Tensor")
def resize_as(input: Tensor, tensor: Tensor) -> Tensor:
    """The older name of `reshape_as`."""
    return input.reshape(tensor.shape)


def _window_on(input: Tensor, source: Any, offset: int, size: Any, stride: Any) -> Tensor:
    if getattr(source, "dtype", input.dtype) is not input.dtype:
        raise RuntimeError(f"Could not set tensor of type {source.dtype} to a tensor of type {input.dtype}")
    if isinstance(source, Tensor):
        if size is None:
            return source
        storage, offset = source.untyped_storage(), offset + source.storage_offset()
    else:
        storage = source.untyped()
    if size is None:
        return over_storage(storage, input.dtype, (storage.nbytes() // input.itemsize,), (1,), 0)
    shape, window = integers(size), over_storage(storage, input.dtype, (0,), (1,), offset)
    mutation.resize(window, shape, integers(stride) if stride else None)
    return window


@composite("Tensor")
def set_(input: Tensor, source: Any = None, storage_offset: int = 0, size: Any = None, stride: Any = None) -> Tensor:
    """Become a window on another tensor's elements or on a storage; given neither, become empty."""
    if state.grad and requires_grad(input):
        raise RuntimeError("set_ cannot be used on a Variable that requires grad. Call it under torch.no_grad().")
    if source is None:
        source = allocate((0,), input.dtype, input._kind.backend)
    window = _window_on(input, source, operator.index(storage_offset), size, stride)
    if window.device != input.device:
        raise RuntimeError(
            f'Attempted to set the storage of a tensor on device "{input.device}" to a storage on different device '
            f'"{window.device}".'
        )
    input._take_data(window)
    input._base = None
    note_write(input)
    return input


@composite("Tensor")
def is_set_to(input: Tensor, tensor: Tensor) -> bool:
    """Whether both show the same elements of one storage, in the same way."""
    same_place = input.untyped_storage() is tensor.untyped_storage() and input._offset == tensor._offset
    return same_place and input._layout() == tensor._layout()


@composite("torch", "Tensor")
def is_same_size(input: Tensor, other: Tensor) -> bool:
    """Whether both have one shape."""
    return input._array.shape == other._array.shape


@composite("Tensor")
def dim_order(input: Tensor) -> tuple[int, ...]:
    """The dimensions in the order in which they lie in memory, the outermost first."""
    shape, strides = input._layout()
    return tuple(
        sorted(range(len(shape)), key=lambda dim: (-strides[dim], shape[dim] == 1 and not input.is_contiguous()))
    )
