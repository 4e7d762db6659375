"""What the factorisations share: argument checks, the way to LAPACK, and its errors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowcompat._core import dtypes, geometry
from flowcompat._core.backend import Array, Shape, scipy_for
from flowcompat._core.dispatch import export
from flowcompat._core.primitive import Spec
from flowcompat._core.tensor import Tensor

_LAPACK_DTYPES = (dtypes.float32, dtypes.float64, dtypes.complex64, dtypes.complex128)


class LinAlgError(RuntimeError):
    """The values of a matrix rule out the operation: it is singular, say."""

    __module__ = "flowcompat.linalg"


export(LinAlgError, ["LinAlgError"], ["linalg"])


def check_inexact(name: str, A: Tensor) -> None:
    if not (A.dtype.is_floating_point or A.dtype.is_complex):
        raise RuntimeError(f"{name}: Expected a floating point or complex tensor as input. Got {A.dtype.label}")


def check_shape(name: str, A: Tensor, square: bool = False) -> None:
    if A.ndim < 2:
        raise RuntimeError(f"{name}: The input tensor A must have at least 2 dimensions, but has {A.ndim}.")
    rows, columns = A.shape[-2:]
    if square and rows != columns:
        raise RuntimeError(f"{name}: A must be batches of square matrices, but they are {rows} by {columns} matrices")


def check_matrices(name: str, A: Tensor, square: bool = False) -> None:
    """Raise unless LAPACK can work on `A`."""
    check_shape(name, A, square)
    check_inexact(name, A)
    if A.dtype not in _LAPACK_DTYPES:
        raise NotImplementedError(f"{name}: Low precision dtypes not supported. Got {A.dtype.label}")


def check_system(name: str, A: Tensor, B: Tensor, left: bool = True) -> None:
    """Raise unless `A X = B`, or `X A = B`, makes sense."""
    check_matrices(name, A, square=True)
    if B.ndim < 2:
        raise RuntimeError(f"{name}: The input tensor B must have at least 2 dimensions, but has {B.ndim}.")
    if A.dtype is not B.dtype:
        raise RuntimeError(f"{name}: Expected A and B to have the same dtype, but found {A.dtype} and {B.dtype}")
    if A.shape[-1] != B.shape[-2 if left else -1]:
        raise RuntimeError(
            f"{name}: Incompatible shapes of A and B for the equation {'AX' if left else 'XA'} = B "
            f"({A.shape[-2]}x{A.shape[-1]} and {B.shape[-2]}x{B.shape[-1]})"
        )


def check_info(name: str, info: Tensor, problem: str) -> None:
    """Raise for the first matrix on which LAPACK failed. `problem` has a place for its code."""
    if info.is_meta or not info.any():
        return
    codes = info.reshape(-1).tolist()
    place = next(place for place, code in enumerate(codes) if code)
    where = f"(Batch element {place}): " if info.ndim else ""
    raise LinAlgError(f"{name}: {where}{problem.format(codes[place])}")


def by_columns(shape: Sequence[int], dtype: dtypes.dtype) -> Spec:
    """Matrices stored column after column, as LAPACK and so torch leave them."""
    rank = len(shape)
    return Spec(shape, dtype, geometry.strides_in_order(tuple(shape), [rank - 2, rank - 1, *range(rank - 3, -1, -1)]))


def info_for(A: Tensor) -> Spec:
    return Spec(A.shape[:-2], dtypes.int32)


def solution_for(A: Tensor, B: Tensor, *rest: Any) -> Spec:
    return by_columns((*geometry.broadcast_shapes(A.shape[:-2], B.shape[:-2]), *B.shape[-2:]), B.dtype)


def identity(like: Tensor, size: int) -> Tensor:
    return like.new_ones(size).diag_embed()


def diagonal_of(A: Tensor) -> Tensor:
    return A.diagonal(0, -2, -1)


def solve_together(solver: Callable[[Tensor], Tensor], A: Tensor, B: Tensor) -> Tensor:
    """`solver(B)`. Where one matrix `A` serves a batch, the batch becomes columns, so that it is one call."""
    if A.ndim > 2 or B.ndim == 2 or not B.numel():
        return solver(B)
    return solver(B.mT.reshape(-1, B.shape[-2]).mT).mT.reshape(B.mT.shape).mT


def to_host(array: Array) -> np.ndarray[Any, Any]:
    return array if isinstance(array, np.ndarray) else array.get()


def lapack(name: str, like: Array) -> Any:
    """The routine for this array's dtype."""
    return scipy_for(np, "linalg").get_lapack_funcs(name, dtype=like.dtype)


def each_matrix(
    xp: Any, function: Callable[..., Sequence[Any]], matrices: Sequence[Array], results: Sequence[tuple[Shape, Any]]
) -> list[Array]:
    """Call a host function of single matrices on a broadcast batch. `results` are its shapes and array types."""
    batch = np.broadcast_shapes(*[each.shape[:-2] for each in matrices])
    inputs = [np.broadcast_to(to_host(each), (*batch, *each.shape[-2:])) for each in matrices]
    outputs = [np.zeros((*batch, *shape), array_type) for shape, array_type in results]
    if math.prod(matrices[0].shape[-2:]):  # LAPACK refuses empty matrices
        for index in np.ndindex(batch):
            for output, value in zip(outputs, function(*[each[index] for each in inputs])):
                output[index] = value
    return [xp.asarray(output) for output in outputs]


def if_regular(xp: Any, function: Callable[..., Array], *arrays: Array) -> Array | None:
    """The result of a routine that does a whole batch at once, or None if it failed on any of the matrices."""
    try:
        result = function(*arrays)
    except np.linalg.LinAlgError:
        return None
    return result if xp is np or xp.isfinite(result).all() else None  # CuPy reports failure only as NaN


def without_gradient(name: str) -> Callable[[Any], Any]:
    """The gradient rule of an op that has none, so that backward raises instead of stopping short."""

    def refuse(grad: Any) -> Any:
        raise NotImplementedError(f"the derivative for '{name}' is not implemented.")

    return refuse
