"""The Tensor class: its fields, what they say about it, and the ways to make one. Ops attach the methods."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from flowcompat._core import dtypes, geometry
from flowcompat._core.backend import CPU, META, Array, Backend, Kind, Shape
from flowcompat._core.device import contiguous_format, device, layout, memory_format, preserve_format, strided
from flowcompat._core.form import Form, form_of
from flowcompat._core.geometry import Size, wrap_dim
from flowcompat._core.state import interception
from flowcompat._core.storage import UntypedStorage

_new = object.__new__


class Tensor:
    """A strided, typed window on a storage, with its place in the autograd graph."""

    __slots__ = (
        *("_array", "_kind", "_form", "_storage", "_offset", "_strides"),
        *("_base", "_counter", "_requires_grad", "_autograd"),
        *("__dict__", "__weakref__"),
    )
    _array: Array  # the elements, as the device's array module sees them
    _kind: Kind
    _form: Form | None  # read it as `_form or _find_form()`
    # A fresh result is contiguous and owns its array. It gets these three only once something asks (`_settle`).
    _storage: UntypedStorage | None
    _offset: int
    _strides: Shape
    _base: Tensor | None  # for a view, the tensor that is not one
    _counter: list[int] | None  # how many in-place writes; shared with views, and made on first need
    _requires_grad: bool
    _autograd: Any  # an autograd.graph.History, made on first need

    __module__ = "flowcompat"
    __array_priority__ = 1000  # numpy leaves `array * tensor` to us

    def _settle(self) -> UntypedStorage:
        storage = self._storage
        if storage is None:
            self._offset, self._strides = 0, (self._form or self._find_form()).strides
            storage = self._storage = UntypedStorage.adopt(self._array, self._kind.backend)
        return storage

    def _find_form(self) -> Form:
        kind, strides = self._kind, None if self._storage is None else self._strides
        form = self._form = form_of(kind.backend, kind.dtype, self._array.shape, strides)
        return form

    def _layout(self) -> tuple[Shape, Shape]:
        """Shape and strides."""
        form = self._form or self._find_form()
        return form.shape, form.strides

    def _shared_counter(self) -> list[int]:
        counter = self._counter
        if counter is None:
            counter = self._counter = [0]
        return counter

    def _follow_storage(self) -> None:
        """Look again at a storage that moved. If it shrank from under us, hold nothing until it grows back."""
        storage, shape, dtype = self._settle(), self._array.shape, self._kind.dtype
        try:
            self._array = over_storage(storage, dtype, shape, self._strides, self._offset)._array
        except RuntimeError:
            self._array = _Released(shape)

    def _take_data(self, source: Tensor) -> None:
        """Become a window on the same elements as `source`, keeping our own identity and history."""
        self._storage, self._array, self._kind = source._settle(), source._array, source._kind
        self._offset, self._strides, self._form = source._offset, source._strides, source._form

    @property
    def shape(self) -> Size:
        return (self._form or self._find_form()).size

    @property
    def ndim(self) -> int:
        return self._array.ndim

    @property
    def dtype(self) -> dtypes.dtype:
        return self._kind.dtype

    @property
    def device(self) -> device:
        return self._kind.device

    @property
    def layout(self) -> layout:
        return strided

    @property
    def itemsize(self) -> int:
        return self._kind.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self._array.size * self._kind.dtype.itemsize

    @property
    def _version(self) -> int:
        return 0 if self._counter is None else self._counter[0]

    def size(self, dim: int | None = None) -> Any:
        form = self._form or self._find_form()
        if dim is None:
            return form.size
        try:
            return form.shape[dim + 0]
        except (IndexError, TypeError):
            return form.shape[self._existing_dim(dim)]

    def stride(self, dim: int | None = None) -> Any:
        strides = self._layout()[1]
        return strides if dim is None else strides[self._existing_dim(dim)]

    def _existing_dim(self, dim: int) -> int:
        if not self._array.ndim:
            raise IndexError(f"Dimension specified as {dim} but tensor has no dimensions")
        return wrap_dim(dim, self._array.ndim)

    def dim(self) -> int:
        return self._array.ndim

    def numel(self) -> int:
        return self._array.size

    def element_size(self) -> int:
        return self._kind.dtype.itemsize

    ndimension, nelement = dim, numel

    def is_floating_point(self) -> bool:
        return self._kind.dtype.is_floating_point

    def is_complex(self) -> bool:
        return self._kind.dtype.is_complex

    def is_signed(self) -> bool:
        return self._kind.dtype.is_signed

    def is_contiguous(self, memory_format: memory_format = contiguous_format) -> bool:
        if memory_format is contiguous_format or memory_format is preserve_format:
            return self._kind.contiguous
        return geometry.has_format(*self._layout(), memory_format)

    def storage_offset(self) -> int:
        return 0 if self._storage is None else self._offset

    def untyped_storage(self) -> UntypedStorage:
        return self._settle()

    def data_ptr(self) -> int:
        start = self._settle().data_ptr()
        return start + self._offset * self._kind.dtype.itemsize if start and self._array.size else 0

    def get_device(self) -> int:
        index = self._kind.device.index
        return -1 if index is None else index

    def __len__(self) -> int:
        shape = self._array.shape
        if not shape:
            raise TypeError("len() of a 0-d tensor")
        return shape[0]

    def __hash__(self) -> int:
        return id(self)

    if TYPE_CHECKING:

        def __init__(self, *args: Any, **kwargs: Any) -> None: ...
        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...
        def __iter__(self) -> Any: ...
        def _takes_none(self) -> Any: ...
        def _takes_one(self, other: Any) -> Any: ...
        def __setitem__(self, index: Any, value: Any) -> None: ...

        __neg__ = __pos__ = __invert__ = __abs__ = __int__ = __float__ = __index__ = __complex__ = _takes_none
        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __matmul__ = _takes_one
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = __rmatmul__ = _takes_one
        __and__ = __or__ = __xor__ = __rand__ = __ror__ = __rxor__ = __lshift__ = __rshift__ = _takes_one
        __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __getitem__ = __contains__ = _takes_one


def _is_on(device_type: str) -> property:
    return property(lambda self: self._kind.device.type == device_type)


for _name in ("cpu", "cuda", "meta", "mps", "xpu", "xla", "ipu", "mtia", "maia", "vulkan"):
    setattr(Tensor, f"is_{_name}", _is_on(_name))
for _name in ("sparse", "sparse_csr", "nested", "quantized", "mkldnn"):  # every tensor here is dense and strided
    setattr(Tensor, f"is_{_name}", property(lambda self: False))


class _Released:
    """In place of the array of a tensor whose storage was resized to less than it needs."""

    def __init__(self, shape: Shape) -> None:
        self.shape, self.ndim, self.size = shape, len(shape), Size(shape).numel()

    def __getattr__(self, name: str) -> Any:
        raise RuntimeError(f"the storage of this tensor of size {list(self.shape)} was resized and no longer holds it")


def wrap(array: Array, kind: Kind, form: Form | None = None) -> Tensor:
    """A tensor that owns `array`, which is contiguous and which nobody else holds."""
    tensor = _new(Tensor)
    tensor._array = array
    tensor._kind = kind
    tensor._form = form
    tensor._requires_grad = False
    tensor._storage = tensor._base = tensor._counter = tensor._autograd = None
    return tensor


def window(array: Array, form: Form, storage: UntypedStorage, offset: int) -> Tensor:
    """A tensor for an array that already lies in `storage`, at this offset and in this form."""
    tensor = _new(Tensor)
    tensor._array = array
    tensor._kind = form.kind
    tensor._form = form
    tensor._storage = storage
    tensor._offset = offset
    tensor._strides = form.strides
    tensor._requires_grad = False
    tensor._base = tensor._counter = tensor._autograd = None
    return tensor


def forms(tensors: Sequence[Tensor]) -> tuple[Form, ...]:
    return tuple([tensor._form or tensor._find_form() for tensor in tensors])


def over_storage(storage: UntypedStorage, dtype: dtypes.dtype, shape: Shape, strides: Shape, offset: int) -> Tensor:
    """A tensor on `storage`, once it is certain to lie within it."""
    if len(shape) != len(strides):
        raise RuntimeError(f"mismatch in length of strides {list(strides)} and shape {list(shape)}")
    if min((*shape, *strides, offset)) < 0:
        given = f"sizes {list(shape)}, strides {list(strides)} and storage offset {offset}"
        raise RuntimeError(f"Negative values are not supported, but got {given}")
    backend, itemsize, reach = storage._backend, dtype.itemsize, geometry.extent(shape, strides)
    if reach and (offset + reach) * itemsize > storage.nbytes() and backend is not META:
        raise RuntimeError(
            f"setStorage: sizes {list(shape)}, strides {list(strides)}, storage offset {offset}, and itemsize "
            f"{itemsize} requiring a storage size of {(offset + reach) * itemsize} are out of bounds for storage "
            f"of size {storage.nbytes()}"
        )
    form = form_of(backend, dtype, tuple(shape), tuple(strides))
    array = backend.window(form.shape, dtype.numpy, storage._memory, offset * itemsize if reach else 0, form.steps)
    return window(array, form, storage, offset)


def allocate(shape: Shape, dtype: dtypes.dtype, backend: Backend = CPU, strides: Shape | None = None) -> Tensor:
    """An uninitialised tensor, contiguous unless `strides` say otherwise."""
    if shape and min(shape) < 0:
        raise RuntimeError(f"Trying to create tensor with negative dimension {min(shape)}: {list(shape)}")
    if strides is not None and (len(strides) != len(shape) or min(strides, default=0) < 0):
        raise RuntimeError(f"the strides {list(strides)} are negative, or do not fit the size {list(shape)}")
    return allocate_as(form_of(backend, dtype, tuple(shape), None if strides is None else tuple(strides)))


def allocate_as(form: Form) -> Tensor:
    kind = form.kind
    backend, array_type = kind.backend, kind.dtype.numpy
    try:
        if form.is_plain:
            return wrap(backend.empty(form.shape, array_type), kind, form)
        memory = backend.empty((geometry.extent(form.shape, form.strides),), array_type)
        array = backend.window(form.shape, array_type, memory, 0, form.steps)
    except (MemoryError, ValueError, OverflowError) as error:
        size = list(form.shape)
        raise RuntimeError(f"can't allocate memory for a {kind.dtype} tensor of size {size}: {error}") from error
    return window(array, form, UntypedStorage.adopt(memory, backend), 0)


def from_host(array: np.ndarray[Any, Any], backend: Backend = CPU) -> Tensor:
    """A tensor on `backend` for a numpy array that nobody else holds."""
    return wrap(backend.upload(np.asarray(array, order="C")), backend.kinds[dtypes.of_numpy(array.dtype)])


def alias(source: Tensor, cls: type[Tensor] = Tensor) -> Any:
    """The same elements and version counter, with no history: what `detach` gives, as an instance of `cls`."""
    storage = source._settle()
    tensor = window(source._array, source._form or source._find_form(), storage, source._offset)
    tensor._counter = source._shared_counter()
    return tensor if cls is Tensor else become(tensor, cls)


PLAIN: set[type] = {Tensor}  # classes that never intercept a call; Parameter joins


def become(tensor: Tensor, cls: type[Tensor]) -> Any:
    """Move the fields of a tensor that nobody else holds into a new instance of `cls`."""
    instance = _new(cls)
    for field in Tensor.__slots__[:-2]:
        if hasattr(tensor, field):
            object.__setattr__(instance, field, getattr(tensor, field))
    if intercepts(cls):
        interception.hold_while_alive(instance)
    return instance


def disabled_torch_function(func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """A class opts out of interception by making this its `__torch_function__`."""
    return NotImplemented


def intercepts(cls: type) -> bool:
    return (
        cls not in PLAIN and getattr(cls, "__torch_function__", disabled_torch_function) is not disabled_torch_function
    )
