"""One matrix product for each group, as the experts of a mixture need."""

from __future__ import annotations

from flowcompat._core import dtypes
from flowcompat._core.dispatch import composite
from flowcompat._core.tensor import Tensor
from flowcompat._operators.joining import cat, stack


def _lengths(offs: Tensor, total: int) -> list[int]:
    """Of each group, and last of what lies beyond them all."""
    if offs.dtype is not dtypes.int32 or offs.ndim != 1:
        raise RuntimeError(f"Offsets have to be int32 and 1-D, but got {offs.dtype} of size {list(offs.shape)}")
    ends = [total] * len(offs) if offs.is_meta else offs.tolist()
    lengths = [end - start for start, end in zip([0, *ends], [*ends, total])]
    if min(lengths) < 0:
        raise RuntimeError(f"grouped_mm: offsets have to rise from 0 to at most {total}, but got {ends}")
    return lengths


@composite("nn.functional")
def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: dtypes.dtype | None = None,
) -> Tensor:
    """A 3-D operand has one matrix for each group. A 2-D one is cut into groups that end at `offs`."""
    ranks = mat_a.ndim, mat_b.ndim
    if not {*ranks} <= {2, 3} or (offs is None) != (ranks == (3, 3)):
        raise RuntimeError(
            f"grouped_mm: operands must be 2-D or 3-D, with offsets if one is 2-D, but have ranks {ranks}"
        )
    if bias is not None or out_dtype not in (None, mat_a.dtype):
        raise RuntimeError("grouped_mm: neither a bias nor an output dtype other than that of `mat_a` is supported")
    if offs is None:
        return mat_a.bmm(mat_b)
    if ranks == (2, 2):
        lengths = _lengths(offs, len(mat_b))
        return stack([left @ right for left, right in zip(mat_a.split(lengths, 1)[:-1], mat_b.split(lengths))])
    if ranks == (3, 2):
        return grouped_mm(mat_b.t(), mat_a.transpose(1, 2), offs=offs).t().contiguous()
    *groups, unused = mat_a.split(_lengths(offs, len(mat_a)))
    if len(groups) != len(mat_b):
        raise RuntimeError(f"grouped_mm: matrix batch sizes have to match, but got {len(groups)} and {len(mat_b)}")
    products = [rows @ matrix for rows, matrix in zip(groups, mat_b.unbind())]
    return cat([*products, mat_a.new_zeros(len(unused), mat_b.shape[2])])
