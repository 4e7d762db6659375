"""The largest and smallest elements, and where they are."""

from __future__ import annotations

from typing import Any

from flowcompat._core import dtypes
from flowcompat._core.backend import Array, Shape
from flowcompat._core.dispatch import composite, return_type
from flowcompat._core.elementwise import Function
from flowcompat._core.geometry import wrap_dim
from flowcompat._core.primitive import Primitive, Spec, primitive
from flowcompat._core.tensor import Tensor
from flowcompat._operators.conditionals import maximum, minimum
from flowcompat._operators.pointwise import BOTH, check_real
from flowcompat._operators.reductions import kept, reduced_dims, reduced_shape


def _extreme_rule(input: Tensor, dims: Shape, keepdim: bool) -> Spec:
    check_real("max and min", input)
    shape = input._array.shape
    if 0 in shape:
        for dim in dims:
            if not shape[dim]:
                raise IndexError(f"Expected reduction dim {dim} to have non-zero size.")
    return Spec(reduced_shape(shape, dims, keepdim), input._kind.dtype)


def _check_whole(name: str, input: Tensor, error: type[Exception] = RuntimeError) -> None:
    if not input._array.size:
        raise error(f"{name}(): Expected reduction dim to be specified for input.numel() == 0.")


def _amax(xp: Any, input: Array, dims: Shape, keepdim: bool) -> Array:
    return input.max(dims, None, keepdim)


def _amin(xp: Any, input: Array, dims: Shape, keepdim: bool) -> Array:
    return input.min(dims, None, keepdim)


def _among_ties(grad: Tensor, input: Tensor, result: Tensor, dims: Shape) -> Tensor:
    tied = input == kept(result, input.shape, dims)
    return kept(grad, input.shape, dims) / tied.sum(dims, keepdim=True) * tied


def among_equals(grad: Tensor, input: Tensor, result: Tensor) -> Tensor:
    """The gradient of one value picked from a whole tensor: shared by all that equal it, or that are NaN as it is."""
    tied = (input == result) | (input.isnan() & result.isnan())
    return (grad / tied.sum()).where(tied, 0)


def picked_rule(input: Tensor, dim: int, keepdim: bool, *rest: Any) -> tuple[Spec, Spec]:
    """The rule of an op that picks one element along `dim`, and gives its index too."""
    values = _extreme_rule(input, (dim,) if input._array.ndim else (), keepdim)
    return values, Spec(values.shape, dtypes.int64)


def pick(xp: Any, input: Array, indices: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    """What such an op's kernel returns, from indices that have size 1 along `dim`."""
    values = xp.take_along_axis(input, indices, dim)
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


def to_indices(grad: tuple[Tensor, Tensor], result_1: Tensor, input_shape: Shape, dim: int) -> Tensor:
    """The gradient of an op that returns values and their distinct indices along `dim`."""
    values, indices = grad[0], result_1
    if not input_shape:
        return values
    if values.ndim < len(input_shape):
        values, indices = values.unsqueeze(dim), indices.unsqueeze(dim)
    return values.new_zeros(input_shape).scatter(dim, indices, values)


def _define(name: str, which: str, values_kernel: Function, of_two: Function) -> None:
    """Export `max`, `amax` and `argmax`, or the same for `min`."""
    node = name.title()
    over_dims = primitive(_extreme_rule, f"A{name}Backward0", {"input": _among_ties}, widen=True)(values_kernel)
    over_all = primitive(_extreme_rule, f"{node}Backward1", {"input": among_equals}, widen=True)(values_kernel)
    pair = return_type(name, "values", "indices")

    def locate(xp: Any, input: Array, dim: int | None, keepdim: bool) -> Array:
        # The first NaN wins, as in torch, so a value and its index always agree.
        return getattr(input, f"arg{name}")(dim if input.ndim else None, keepdims=keepdim)

    def locate_and_pick(xp: Any, input: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
        indices = locate(xp, input, dim, True)
        return pick(xp, input, indices, dim, keepdim) if input.ndim else (input, indices)

    def index_rule(input: Tensor, dim: int | None, keepdim: bool) -> Spec:
        return Spec(_extreme_rule(input, reduced_dims(dim, input._array.ndim), keepdim).shape, dtypes.int64)

    locate.__name__, locate_and_pick.__name__ = f"arg{name}", name
    index = Primitive(locate, index_rule, "", None, widen=True)
    with_index = Primitive(locate_and_pick, picked_rule, f"{node}Backward0", {"input": to_indices}, widen=True)

    def values_only(input: Tensor, dim: Any = (), keepdim: bool = False) -> Tensor:
        if not input._array.size and dim in (None, (), []):
            _check_whole(f"a{name}", input)
        return over_dims(input, reduced_dims(dim, input._array.ndim), keepdim)

    def index_only(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        if input._kind.dtype is dtypes.bool_:
            raise RuntimeError(f"arg{name}(): does not support bool input")
        if dim is None:
            _check_whole(f"arg{name}", input, IndexError)
        return index(input, None if dim is None else wrap_dim(dim, input._array.ndim), keepdim)

    def overloaded(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
        if other is not None or isinstance(dim, Tensor):
            return of_two(input, dim if other is None else other)
        if dim is not None:
            return pair(with_index(input, wrap_dim(dim, input._array.ndim), keepdim))
        if keepdim:
            raise TypeError(f"{name}() received an invalid combination of arguments: keepdim needs a dim")
        _check_whole(name, input)
        return over_all(input, tuple(range(input._array.ndim)), False)

    values_only.__doc__ = f"The {which} element over `dim`."
    index_only.__doc__ = f"The index of the first {which} element along `dim`, or in the flattened tensor."
    overloaded.__doc__ = f"The {which} element: of all, along `dim` with its index, or of each pair from two tensors."
    for prefix, function in (("a", values_only), ("arg", index_only), ("", overloaded)):
        composite(*BOTH, name=prefix + name)(function)


_define("max", "largest", _amax, maximum)
_define("min", "smallest", _amin, minimum)
_Bounds = return_type("aminmax", "min", "max")


@composite(*BOTH)
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Any:
    """The smallest and the largest element along `dim`."""
    return _Bounds((input.amin(dim, keepdim), input.amax(dim, keepdim)))
