"""Scaled dot-product attention."""

from __future__ import annotations

import math

from flowcompat._core import dtypes
from flowcompat._core.dispatch import EXPORTS, composite
from flowcompat._core.form import Form
from flowcompat._core.geometry import broadcast_shapes, remembered
from flowcompat._core.primitive import different_devices, fused
from flowcompat._core.tensor import Tensor, forms


def _weights(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float) -> Tensor:
    scores = (query * scale) @ key.mT
    if is_causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=dtypes.bool_).triu(1), -math.inf)
    if mask is None or not scores.shape[-1]:
        return scores.softmax(-1)
    scores = scores.masked_fill(~mask, -math.inf) if mask.dtype is dtypes.bool_ else scores + mask
    # A query that may attend to nothing gives zeros, where softmax alone would give NaN.
    blind = scores.detach().amax(-1, keepdim=True) == -math.inf
    return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)


def _step_by_step(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float, dropout_p: float
) -> Tensor:
    dtype = query.dtype
    query, key, value = (_for_each_head(each, query).to(dtype.opmath) for each in (query, key, value))
    weights = _weights(query, key, mask, is_causal, scale)
    if dropout_p:
        weights = EXPORTS["nn.functional"]["dropout"](weights, dropout_p)
    return (weights @ value).to(dtype)


def _shares_heads(tensor: Tensor | Form, query: Tensor | Form) -> bool:
    return min(len(tensor.shape), len(query.shape)) > 2 and 1 < tensor.shape[-3] < query.shape[-3]


def _for_each_head(tensor: Tensor, query: Tensor) -> Tensor:
    """Repeat heads that a group of query heads has in common."""
    return tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3) if _shares_heads(tensor, query) else tensor


# Fused, so that the scores, which grow with the square of the length, are never kept.
@fused("ScaledDotProductFlashAttentionForCpuBackward0")
def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float) -> Tensor:
    result = _step_by_step(query, key, value, mask, is_causal, scale, 0.0)
    if result.shape != query.shape or query.is_contiguous() or query.stride(-1) != 1:
        return result
    return EXPORTS[""]["empty_like"](query).copy_(result)  # so that putting the heads back together needs no copy


@remembered
def _check(query: Form, key: Form, value: Form, mask: Form | None, enable_gqa: bool) -> None:
    name = "scaled_dot_product_attention"
    for other in (key, value, mask):
        if other is not None and other.kind.backend is not query.kind.backend:
            raise different_devices(name, query.kind.backend, other.kind.backend)
    if not query.dtype is key.dtype is value.dtype or not query.dtype.is_floating_point:
        raise RuntimeError(
            "Expected query, key, and value to have the same floating dtype, but got "
            f"query.dtype: {query.dtype} key.dtype: {key.dtype} and value.dtype: {value.dtype} instead."
        )
    shapes = [each.shape for each in (query, key, value)]
    if min(map(len, shapes)) < 2 or shapes[0][-1] != shapes[1][-1] or shapes[1][-2] != shapes[2][-2]:
        raise RuntimeError(
            f"{name}: query, key and value of sizes {', '.join(str(list(s)) for s in shapes)} do not fit"
        )
    batches = [shape[:-2] for shape in shapes]
    for place, shared in ((1, key), (2, value)):
        if enable_gqa and _shares_heads(shared, query):
            if batches[0][-1] % batches[place][-1]:
                raise RuntimeError("Number of heads in key and value must divide the number of heads in query")
            batches[place] = (*batches[place][:-1], 1)
    broadcast_shapes(*batches)
    if mask is not None:
        if mask.dtype not in (dtypes.bool_, dtypes.float32, query.dtype):
            raise RuntimeError(
                "Expected attn_mask dtype to be bool or float or to match query dtype, "
                f"but got attn_mask.dtype: {mask.dtype} and query.dtype: {query.dtype} instead."
            )
        scores = (*broadcast_shapes(*batches[:2]), shapes[0][-2], shapes[1][-2])
        if broadcast_shapes(scores, mask.shape) != scores:
            raise RuntimeError(f"{name}: a mask of size {list(mask.shape)} does not fit scores of size {list(scores)}")


@composite("nn.functional")
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query @ key.mT * scale + attn_mask) @ value`. A boolean mask is True where a key may be seen."""
    _check(*forms([query, key, value]), None if attn_mask is None else forms([attn_mask])[0], bool(enable_gqa))
    scale = 1 / math.sqrt(query.shape[-1] or 1) if scale is None else float(scale)
    if dropout_p:
        return _step_by_step(query, key, value, attn_mask, bool(is_causal), scale, dropout_p)
    return _attention(query, key, value, attn_mask, bool(is_causal), scale)
