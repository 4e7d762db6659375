"""The tensors that a module registers when they are assigned to it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flowcompat._core import dtypes
from flowcompat._core.backend import backend_of
from flowcompat._core.state import interception, setting
from flowcompat._core.tensor import PLAIN, Tensor, allocate, disabled_torch_function


class _Marked(type):
    """A tensor also counts as an instance if it carries the class's mark, which lets it keep its own class."""

    def __instancecheck__(cls, instance: Any) -> bool:
        if type.__instancecheck__(cls, instance):
            return True
        return "_mark" in vars(cls) and isinstance(instance, Tensor) and vars(instance).get(vars(cls)["_mark"], False)


class Parameter(Tensor, metaclass=_Marked):
    """A tensor that a module lists among its parameters. Ops on it give plain tensors."""

    _mark = "_is_param"
    __torch_function__ = staticmethod(disabled_torch_function)

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        if data is None:
            data = allocate((0,), dtypes.get_default_dtype(), backend_of())
        if type(data) in PLAIN or not isinstance(data, Tensor):
            return Tensor._make_subclass(cls, data, requires_grad)  # type: ignore[attr-defined]
        marked = data.detach().requires_grad_(requires_grad)
        marked._is_param = True
        return marked

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


PLAIN.add(Parameter)


class Buffer(Tensor, metaclass=_Marked):
    """A tensor that a module lists among its buffers."""

    _mark = "_is_buffer"
    __torch_function__ = staticmethod(disabled_torch_function)

    def __new__(cls, data: Tensor | None = None, *, persistent: bool = True) -> Any:
        if data is None:
            data = allocate((0,), dtypes.get_default_dtype(), backend_of())
        marked = data.detach().requires_grad_(data.requires_grad)
        marked.persistent, marked._is_buffer = persistent, True
        return marked


class UninitializedTensorMixin(Tensor):
    """A parameter or buffer of a lazy module, which has a dtype and a device but no shape yet."""

    cls_to_become: type[Tensor]
    _ALLOWED = frozenset(["data", "to", "cpu", "cuda", "half", "float", "double", "bfloat16", "requires_grad_"])

    def __new__(cls, requires_grad: bool = False, device: Any = None, dtype: Any = None) -> Any:
        data = allocate((0,), dtype or dtypes.get_default_dtype(), backend_of(device))
        return Tensor._make_subclass(cls, data, requires_grad)  # type: ignore[attr-defined]

    def materialize(self, shape: Any, device: Any = None, dtype: Any = None) -> None:
        """Give it a shape, and make it an ordinary parameter or buffer in place."""
        self._take_data(allocate(tuple(shape), dtype or self.dtype, backend_of(device or self.device)))
        self.__class__ = self.cls_to_become  # type: ignore[assignment]
        interception.release_early(self)

    @property
    def shape(self) -> Any:
        raise RuntimeError("Can't access the shape of an uninitialized parameter or buffer. Call `forward` first.")

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in cls._ALLOWED:
            raise ValueError(
                f"Attempted to use an uninitialized parameter in {func.__name__}. "
                "Call the lazy module's `forward` once before using its parameters."
            )
        with setting(subclass_handlers=False):
            return func(*args, **(kwargs or {}))

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


class UninitializedParameter(UninitializedTensorMixin, Parameter):
    """A parameter whose shape is not known yet."""

    cls_to_become = Parameter

    def __new__(cls, requires_grad: bool = True, device: Any = None, dtype: Any = None) -> Any:
        return super().__new__(cls, requires_grad, device, dtype)


class UninitializedBuffer(UninitializedTensorMixin):
    """A buffer whose shape is not known yet."""

    cls_to_become = Tensor

    def __new__(
        cls, requires_grad: bool = False, device: Any = None, dtype: Any = None, persistent: bool = True
    ) -> Any:
        self = super().__new__(cls, requires_grad, device, dtype)
        self.persistent, self._is_buffer = persistent, True
        return self


def is_lazy(param: Any) -> bool:
    """Whether `param` still waits for its shape."""
    return isinstance(param, UninitializedTensorMixin)
