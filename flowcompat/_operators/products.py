"""Products of vectors and matrices that are built on the matrix product or on broadcasting."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from flowcompat._core import dtypes
from flowcompat._core.dispatch import composite
from flowcompat._core.elementwise import result_type
from flowcompat._core.geometry import wrap_dim
from flowcompat._core.primitive import fused
from flowcompat._core.tensor import Tensor
from flowcompat._operators.einsum import tensordot
from flowcompat._operators.joining import cat, stack


def _check_ranks(name: str, ranks: Sequence[int], *operands: Tensor) -> None:
    if [operand.ndim for operand in operands] != list(ranks):
        expected, given = (" and ".join(f"{rank}D" for rank in each) for each in (ranks, [x.ndim for x in operands]))
        raise RuntimeError(f"{name}: {expected} tensors expected, but got {given} tensors")


def _check_same_dtype(name: str, first: Tensor, second: Tensor) -> None:
    if first.dtype is not second.dtype:
        raise RuntimeError(
            f"{name}: expected both inputs to have same dtype, but found {first.dtype} and {second.dtype}"
        )


@fused(
    "DotBackward0",
    {"input": lambda grad, tensor: grad * tensor.conj(), "tensor": lambda grad, input: grad * input.conj()},
)
def _dot(input: Tensor, tensor: Tensor) -> Tensor:
    return input.unsqueeze(0).mm(tensor.unsqueeze(1)).view(())


@composite("torch", "Tensor")
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """The sum of the products of two vectors' elements."""
    _check_ranks("dot", (1, 1), input, tensor)
    _check_same_dtype("dot", input, tensor)
    if len(input) != len(tensor):
        raise RuntimeError(f"dot: inconsistent tensor size: the vectors have {len(input)} and {len(tensor)} elements")
    return _dot(input, tensor)


@composite("torch", "Tensor")
def vdot(input: Tensor, other: Tensor) -> Tensor:
    """`dot`, with the first vector conjugated."""
    return dot(input.conj(), other)


@composite("linalg")
def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    """`vdot` along `dim` of two tensors that broadcast."""
    if x.dtype.category < dtypes.FLOATING:
        raise RuntimeError(f"linalg.vecdot: Expected a floating point or complex tensor as input. Got {x.dtype.label}")
    _check_same_dtype("linalg.vecdot", x, y)
    return (x.conj() * y).sum(dim)


@fused(
    "MvBackward0",
    {"input": lambda grad, vec: outer(grad, vec.conj()), "vec": lambda grad, input: _mv(input.mH, grad)},
)
def _mv(input: Tensor, vec: Tensor) -> Tensor:
    return input.mm(vec.unsqueeze(1)).squeeze(1)


def _check_matrix_and_vector(name: str, matrix: Tensor, vector: Tensor) -> None:
    _check_ranks(name, (2, 1), matrix, vector)
    if matrix.shape[1] != len(vector):
        raise RuntimeError(f"{name}: size mismatch, got mat {list(matrix.shape)} and vec {list(vector.shape)}")


@composite("torch", "Tensor")
def mv(input: Tensor, vec: Tensor) -> Tensor:
    """A matrix times a vector."""
    _check_matrix_and_vector("mv", input, vec)
    return _mv(input, vec)


@composite("torch", "Tensor", inplace=("Tensor", "torch"))
def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """`beta * input + alpha * mv(mat, vec)`."""
    _check_matrix_and_vector("addmv", mat, vec)
    return input.expand(len(mat)).unsqueeze(1).addmm(mat, vec.unsqueeze(1), beta=beta, alpha=alpha).squeeze(1)


@composite("torch", "Tensor", inplace=True)
def addbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """`beta * input + alpha * bmm(batch1, batch2).sum(0)`, as one matrix product."""
    _check_ranks("addbmm", (3, 3), batch1, batch2)
    if (batch1.shape[0], batch1.shape[2]) != batch2.shape[:2]:
        raise RuntimeError(f"addbmm: Incompatible matrix sizes {list(batch1.shape)} and {list(batch2.shape)}")
    return input.addmm(batch1.transpose(0, 1).flatten(1), batch2.flatten(0, 1), beta=beta, alpha=alpha)


@composite("torch", "Tensor", aliases=["ger"])
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """The matrix of all products of an element of `input` and one of `vec2`."""
    _check_ranks("outer", (1, 1), input, vec2)
    return input.unsqueeze(1) * vec2


@composite("torch", "Tensor", inplace=True)
def addr(input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """`beta * input + alpha * outer(vec1, vec2)`. With a `beta` of zero, NaN in `input` does not show."""
    product = outer(vec1, vec2)
    input, dtype = input.expand(product.shape), result_type(input, product)
    for name, scale in {"beta": beta, "alpha": alpha}.items():
        if dtypes.of_scalar(scale).category > max(dtype.category, dtypes.INTEGRAL):
            raise RuntimeError(f"addr: For {dtype} tensors, argument {name} must not be {scale!r}")
    if dtype is dtypes.bool_:
        beta, alpha = bool(beta), bool(alpha)
    scaled = input * beta if beta else input.masked_fill(input.new_ones((), dtype=dtypes.bool_), 0)
    return scaled + product * alpha


@composite("torch", "Tensor")
def inner(input: Tensor, other: Tensor) -> Tensor:
    """Dot products along the last dimension, of every vector of `input` with every one of `other`."""
    if not (input.ndim and other.ndim):
        return input * other
    if input.shape[-1] != other.shape[-1]:
        shapes = f"{list(input.shape)} and {list(other.shape)}"
        raise RuntimeError(f"inner() the last dimension must match on both input tensors but got shapes {shapes}")
    return tensordot(input, other, ([-1], [-1]))


@composite("torch", "Tensor")
def kron(input: Tensor, other: Tensor) -> Tensor:
    """The Kronecker product: a copy of `other` for each element of `input`, scaled by it."""
    rank = max(input.ndim, other.ndim)
    coarse, fine = ((1,) * (rank - each.ndim) + tuple(each.shape) for each in (input, other))
    blocks = input.reshape([n for size in coarse for n in (size, 1)]) * other.reshape(
        [n for size in fine for n in (1, size)]
    )
    return blocks.reshape([many * size for many, size in zip(coarse, fine)])


@composite("linalg", name="cross")
def _cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """The cross products of the 3-vectors that lie along `dim`."""
    if input.ndim != other.ndim:
        raise RuntimeError(
            f"linalg.cross: inputs must have the same number of dimensions, not {input.ndim} and {other.ndim}"
        )
    if (input.size(dim), other.size(dim)) != (3, 3):
        raise RuntimeError(
            f"linalg.cross: inputs dimension {dim} must have length 3. Got {input.size(dim)} and {other.size(dim)}"
        )
    _check_same_dtype("linalg.cross", input, other)
    (a, b, c), (x, y, z) = input.to(input.dtype.opmath).unbind(dim), other.to(input.dtype.opmath).unbind(dim)
    return stack([b * z - c * y, c * x - a * z, a * y - b * x], wrap_dim(dim, input.ndim)).to(input.dtype)


@composite("torch", "Tensor")
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """`linalg.cross`, by default along the first dimension of size 3."""
    if dim is None and 3 not in input.shape:
        raise RuntimeError(f"cross: no dimension of size 3 in input of shape {list(input.shape)}")
    return _cross(input, other, dim=input.shape.index(3) if dim is None else dim)


@composite("nn.functional", "torch")
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input1 @ weight[k] @ input2 + bias[k]` for each output feature `k`."""
    fits = input1.ndim and input2.ndim and weight.shape[1:] == (input1.shape[-1], input2.shape[-1])
    if not fits or input1.shape[:-1] != input2.shape[:-1] or (bias is not None and bias.shape != weight.shape[:1]):
        shapes = ", ".join(str(list(each.shape)) for each in (input1, input2, weight, bias) if each is not None)
        raise RuntimeError(f"bilinear(): the sizes of the inputs, weight and bias do not match: {shapes}")
    result = (tensordot(input1, weight, ([-1], [1])) @ input2.unsqueeze(-1)).squeeze(-1)
    return result if bias is None else result + bias


def _powers(x: Tensor, count: int) -> Tensor:
    x = x.unsqueeze(-1) if x.dtype.category >= dtypes.FLOATING else x.long().unsqueeze(-1)
    higher = x.expand(*x.shape[:-1], max(count - 1, 0)).cumprod(-1)
    return cat([x.new_ones(*x.shape[:-1], min(count, 1)), higher], -1)


@composite("linalg", name="vander")
def _increasing_vander(x: Tensor, *, N: int | None = None) -> Tensor:
    """For each vector, the matrix whose columns are its powers from 0 to `N - 1`."""
    x = x if x.ndim else x.unsqueeze(0)
    count = x.shape[-1] if N is None else N
    if count <= 1:
        raise RuntimeError(f"linalg.vander: N must be greater than 1, but is {count}.")
    return _powers(x, count)


@composite("torch")
def vander(x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    """The matrix whose columns are the powers of a vector, from `N - 1` down to 0 unless `increasing`."""
    _check_ranks("vander", (1,), x)
    if N is not None and N < 0:
        raise RuntimeError(f"vander: N must be non-negative, but is {N}.")
    powers = _powers(x, len(x) if N is None else N)
    return powers if increasing else powers.flip(-1)


@composite("linalg")
def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """The product of matrices, in the cheapest order. The first and last may be vectors."""
    if len(tensors) < 2:
        raise RuntimeError(f"multi_dot(): expected at least 2 tensors but got {len(tensors)}")
    first, *middle, last = tensors
    matrices = [
        first.unsqueeze(0) if first.ndim == 1 else first,
        *middle,
        last.unsqueeze(1) if last.ndim == 1 else last,
    ]
    _check_ranks("multi_dot()", [2] * len(matrices), *matrices)
    sizes = [len(matrices[0]), *[matrix.shape[1] for matrix in matrices]]

    @functools.cache
    def cheapest(start: int, end: int) -> tuple[int, int]:
        """The cost of the product of `matrices[start:end]`, and where to split it."""
        costs = (
            (cheapest(start, split)[0] + cheapest(split, end)[0] + sizes[start] * sizes[split] * sizes[end], split)
            for split in range(start + 1, end)
        )
        return min(costs, default=(0, start))

    return _chain(matrices, cheapest, 0, len(matrices)).reshape(first.shape[:-1] + last.shape[1:])


def _chain(matrices: Sequence[Tensor], cheapest: Any, start: int, end: int) -> Tensor:
    if end - start == 1:
        return matrices[start]
    split = cheapest(start, end)[1]
    return _chain(matrices, cheapest, start, split).mm(_chain(matrices, cheapest, split, end))


@composite("torch")
def chain_matmul(*matrices: Tensor) -> Tensor:
    """`linalg.multi_dot` of one or more matrices."""
    _check_ranks("chain_matmul()", [2] * len(matrices), *matrices)
    return matrices[0].clone() if len(matrices) == 1 else multi_dot(matrices)
