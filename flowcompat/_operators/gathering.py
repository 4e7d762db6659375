"""Picking elements by index tensors and masks."""

from __future__ import annotations

from typing import Any

from flowcompat._core import dtypes, geometry
from flowcompat._core.backend import Shape
from flowcompat._core.dispatch import composite
from flowcompat._core.geometry import wrap_dim
from flowcompat._core.primitive import fused
from flowcompat._core.state import state
from flowcompat._core.tensor import Tensor
from flowcompat._operators.addressing import add_at, counting, outlier, reader
from flowcompat._operators.views import broadcast_tensors, replaced

INDEX_TYPES = (dtypes.int64, dtypes.int32)
_index_select, _gather, _take = reader("IndexSelectBackward0"), reader("GatherBackward0"), reader("TakeBackward0")
_masked_select = reader("MaskedSelectBackward0")


def with_dimension(input: Tensor) -> Tensor:
    """A 0-d tensor as a vector, which is how the indexed ops treat it."""
    return input if input._array.ndim else input.unsqueeze(0)


def index_vector(name: str, index: Tensor, size: int, lowest: int = 0) -> Tensor:
    """Check the `index` of an `index_*` op against the size of its dimension."""
    if index._array.ndim > 1:
        raise IndexError(f"{name}(): Index is supposed to be a vector, but got dim: {index.ndim}")
    if index._kind.dtype not in INDEX_TYPES:
        raise RuntimeError(f"{name}(): Expected dtype int32 or int64 for index but got: {index.dtype.label}")
    if (wrong := outlier(index, lowest, size)) is not None:
        raise IndexError(f"{name}(): index out of range in self: {wrong} is out of bounds for size {size}")
    return with_dimension(index)


@composite("torch", "Tensor")
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The positions along `dim` that `index` lists."""
    source = with_dimension(input)
    dim = wrap_dim(dim, source._array.ndim)
    if source is not input and index.numel() != 1:
        raise RuntimeError(f"index_select(): Index to scalar can have only 1 value, got {index.numel()} value(s)")
    result = _index_select(source, dim, index_vector("index_select", index, source._array.shape[dim]))
    return result if source is input else result.view(())


def address_along(name: str, input: Tensor, dim: int, index: Tensor) -> list[Tensor]:
    """Check the `index` of `gather` or `scatter`, and complete it with an index for each other dimension."""
    shape, index = input._array.shape, with_dimension(index)
    if index._kind.dtype not in INDEX_TYPES:
        raise RuntimeError(f"{name}(): Expected dtype int32/int64 for index, but got {index.dtype.label}")
    if index._array.ndim != len(shape):
        raise RuntimeError(f"{name}(): Index tensor must have the same number of dimensions as input tensor")
    if (wrong := outlier(index, 0, shape[dim])) is not None:
        raise RuntimeError(f"index {wrong} is out of bounds for dimension {dim} with size {shape[dim]}")
    address, ones = [], (1,) * len(shape)
    for other, size in enumerate(index._array.shape):
        if other != dim and size > shape[other]:
            raise RuntimeError(
                f"Size does not match at dimension {other} expected index {list(index.shape)} to be no larger than "
                f"self {list(shape)} apart from dimension {dim}"
            )
        address.append(index if other == dim else counting(size, input._kind.backend, replaced(ones, other, size)))
    return address


@composite("torch", "Tensor")
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """For each element of `index`, the one of `input` at its place, moved along `dim` to where it says."""
    _refuse_sparse("gather", sparse_grad, input)
    source, dim = with_dimension(input), wrap_dim(dim, input.ndim)
    if not index.numel():
        return input.reshape(-1)[:0].reshape(index.shape).clone()
    result = _gather(source, 0, *address_along("gather", source, dim, index))
    return result if index.ndim else result.view(())


def _refuse_sparse(name: str, sparse: bool, source: Tensor) -> None:
    if sparse and state.grad and source.requires_grad:
        raise NotImplementedError(f"{name}: flowcompat has no sparse gradients. Ask for a dense one instead.")


@composite("torch", "Tensor")
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """`gather` with broadcasting, or on the flattened tensors if there is no `dim`."""
    if indices.dtype is not dtypes.int64:
        raise RuntimeError(f"torch.take_along_dim(): dtype of indices should be Long but got {indices.dtype.label}")
    if dim is None:
        return gather(input.reshape(-1), 0, indices.reshape(-1))
    if input.ndim != indices.ndim:
        raise RuntimeError(
            "torch.take_along_dim(): input and indices should have the same number of dimensions, "
            f"but got {input.ndim} dimensions for input, and {indices.ndim} dimensions for indices"
        )
    source, places, dim = with_dimension(input), with_dimension(indices), wrap_dim(dim, input.ndim)
    shape = geometry.broadcast_shapes(replaced(source.shape, dim, 1), replaced(places.shape, dim, 1))
    places = (places + source.size(dim) * (places < 0)).expand(replaced(shape, dim, -1))
    result = gather(source.expand(replaced(shape, dim, -1)), dim, places)
    return result if input.ndim else result.view(())


def flat_index(name: str, input: Tensor, index: Tensor) -> Tensor:
    """Check the `index` of `take` or `put`, which counts through all of `input`."""
    if index.dtype is not dtypes.int64:
        raise RuntimeError(f"{name}(): Expected a long tensor for index, but got {index.dtype.label}")
    if (wrong := outlier(index, -input.numel(), input.numel())) is not None:
        raise IndexError(f"out of range: tried to access index {wrong} on a tensor of {input.numel()} elements.")
    return index


@composite("torch", "Tensor")
def take(input: Tensor, index: Tensor) -> Tensor:
    """Elements by their place in the flattened tensor."""
    return _take(input.reshape(-1), 0, flat_index("take", input, index))


@composite("torch", "Tensor")
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """The elements where `mask` is set, as a vector. The two broadcast."""
    if mask.dtype is not dtypes.bool_:
        raise RuntimeError(f"masked_select: expected BoolTensor for mask, but got {mask.dtype.label}")
    source, chosen = broadcast_tensors(with_dimension(input), mask)
    return _masked_select(source, 0, *chosen.nonzero(as_tuple=True))


def _embedding_grad(grad: Tensor, weight_shape: Shape, indices: Tensor, padding_idx: int, by_freq: bool) -> Tensor:
    total = add_at.inplace(grad.new_zeros(weight_shape), grad, 0, indices)
    if by_freq:
        counts = add_at(indices.new_zeros(weight_shape[0]), indices.new_ones(()), 0, indices)
        total /= counts.clamp(min=1).unsqueeze(1)
    if padding_idx >= 0:
        total[padding_idx] = 0
    return total


@fused("EmbeddingBackward0", {"weight": _embedding_grad})
def _embedding(weight: Tensor, indices: Tensor, padding_idx: int, by_freq: bool) -> Tensor:
    return _index_select(weight, 0, indices)


def _check_lookup(weight: Tensor, indices: Tensor) -> None:
    if weight._array.ndim != 2:
        raise RuntimeError(f"'weight' must be 2-D, but has size {list(weight.shape)}")
    if indices._kind.dtype not in INDEX_TYPES:
        raise RuntimeError(
            "Expected tensor for argument #1 'indices' to have one of the following scalar types: Long, Int; "
            f"but got {indices.type()} instead (while checking arguments for embedding)"
        )
    if (wrong := outlier(indices, 0, len(weight))) is not None:
        raise IndexError(f"index out of range in self: {wrong} is not among the {len(weight)} rows of the embedding")


@composite("torch", name="embedding")
def _lookup(
    weight: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Tensor:
    """The rows of `weight` that `indices` name."""
    _refuse_sparse("embedding", sparse, weight)
    _check_lookup(weight, indices)
    return _embedding(weight, indices, padding_idx, scale_grad_by_freq)


@composite("torch")
def embedding_renorm_(input: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    """Scale down those of the named rows whose norm exceeds `max_norm`."""
    _check_lookup(input, indices)
    rows = input[indices.reshape(-1)]
    norms = rows.norm(norm_type, 1, keepdim=True)
    input[indices.reshape(-1)] = (rows * (max_norm / (norms + 1e-7))).where(norms > max_norm, rows)
    return input


@composite("nn.functional")
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` that `input` names. The row `padding_idx` gets no gradient."""
    if padding_idx is not None and not -len(weight) <= padding_idx < len(weight):
        raise AssertionError(f"Padding_idx must be within num_embeddings, but is {padding_idx} of {len(weight)}")
    if max_norm is not None:
        embedding_renorm_(weight.detach(), input, max_norm, norm_type)
    return _lookup(weight, input, -1 if padding_idx is None else padding_idx % len(weight), scale_grad_by_freq, sparse)


@composite("nn.functional")
def one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """A new last dimension with a one at each class's place. By default it is as long as the classes need."""
    if input.dtype is not dtypes.int64:
        raise RuntimeError("one_hot is only applicable to index tensor of type LongTensor.")
    if num_classes <= 0 and not input.numel():
        raise RuntimeError("Can not infer total number of classes from empty tensor.")
    if outlier(input, 0, 2**63) is not None:
        raise RuntimeError("Class values must be non-negative.")
    count = int(input.max()) + 1 if num_classes == -1 else num_classes
    if outlier(input, 0, count) is not None:
        raise RuntimeError("Class values must be smaller than num_classes.")
    return input.new_zeros((*input.shape, count)).scatter_(-1, input.unsqueeze(-1), 1)


@composite("torch")
def unravel_index(indices: Tensor, shape: Any) -> tuple[Tensor, ...]:
    """For places in a flattened tensor of this shape, the position along each dimension."""
    if indices.dtype.category != dtypes.INTEGRAL:
        raise ValueError(f"expected 'indices' to be integer dtype, but got {indices.dtype}")
    sizes = geometry.integers((shape,))
    if min(sizes, default=0) < 0:
        raise ValueError(f"'shape' cannot have negative values, but got {sizes}")
    return tuple(indices.long() // stride % size for size, stride in zip(sizes, geometry.contiguous_strides(sizes)))
