"""Multi-head attention from its projection weights: the function behind `nn.MultiheadAttention`."""

from __future__ import annotations

import math

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.nn.common_types import DType


def additive_mask(mask: Tensor | None, name: str, dtype: DType) -> Tensor | None:
    """`mask` as values to add to attention scores. In a boolean mask, true forbids attention."""
    if mask is None or mask.is_floating_point():
        return mask
    if mask.dtype != flow.bool:
        raise AssertionError(f"only bool and floating types of {name} are supported")
    return flow.zeros_like(mask, dtype=dtype).masked_fill_(mask, -math.inf)


def _check_inputs(query: Tensor, key: Tensor, value: Tensor, width: int, heads: int) -> None:
    if query.ndim not in (2, 3):
        raise AssertionError(
            f"query should be unbatched 2D or batched 3D tensor but received {query.ndim}-D query tensor"
        )
    if key.ndim != query.ndim or value.ndim != query.ndim:
        raise AssertionError(
            f"For a {query.ndim}-D `query`, expected `key` and `value` to be {query.ndim}-D "
            f"but found {key.ndim}-D and {value.ndim}-D tensors respectively"
        )
    if query.shape[-1] != width:
        raise AssertionError(f"was expecting embedding dimension of {width}, but got {query.shape[-1]}")
    if width % heads:
        raise AssertionError(f"embed_dim {width} not divisible by num_heads {heads}")
    if key.shape[:-1] != value.shape[:-1]:
        raise AssertionError(f"key shape {key.shape} does not match value shape {value.shape}")
    if key.shape[1:-1] != query.shape[1:-1]:
        raise RuntimeError(f"key has a batch of {key.shape[1]}, but query has one of {query.shape[1]}")


def _project(
    inputs: tuple[Tensor, Tensor, Tensor], weights: Tensor | list[Tensor | None] | None, bias: Tensor | None
) -> list[Tensor]:
    """The queries, keys and values. Self-attention with stacked weights takes one matrix product."""
    linear = flow.nn.functional.linear
    if isinstance(weights, Tensor):
        if inputs[0] is inputs[1] is inputs[2]:
            return list(linear(inputs[0], weights, bias).chunk(3, -1))
        weights = list(weights.chunk(3))
    if weights is None or any(weight is None for weight in weights):
        raise AssertionError("pass in_proj_weight, or use_separate_proj_weight=True and all three separate weights")
    biases = (None,) * 3 if bias is None else bias.chunk(3)
    return [linear(*operands) for operands in zip(inputs, weights, biases)]


def combine_masks(attn_mask: Tensor | None, padding: Tensor | None, shape: tuple[int, int, int, int]) -> Tensor | None:
    """The sum of two additive masks, broadcastable to the scores' `shape`: (batch, heads, queries, keys)."""
    batch, heads, queries, keys = shape
    if attn_mask is not None:
        if attn_mask.ndim not in (2, 3):
            raise AssertionError(f"expected `attn_mask` to be 2-D or 3-D but found {attn_mask.ndim}-D tensor instead")
        expected = (batch * heads, queries, keys)[-attn_mask.ndim :]
        if attn_mask.shape != expected:
            raise RuntimeError(
                f"The shape of the {attn_mask.ndim}D attn_mask is {attn_mask.shape}, but should be {expected}."
            )
        attn_mask = attn_mask.reshape(shape if attn_mask.ndim == 3 else (1, 1, queries, keys))
    if padding is None:
        return attn_mask
    if padding.shape != (batch, keys):
        raise AssertionError(f"Expected key_padding_mask of shape {(batch, keys)}, but got {tuple(padding.shape)}")
    padding = padding.reshape(batch, 1, 1, keys)
    return padding if attn_mask is None else attn_mask + padding


def _static_heads(given: Tensor, name: str, like: Tensor) -> Tensor:
    batch, heads, _, width = like.shape
    if given.ndim != 3 or given.shape[::2] != (batch * heads, width):
        raise AssertionError(f"expecting {name} of shape ({batch * heads}, *, {width}), but got {tuple(given.shape)}")
    return given.unflatten(0, (batch, heads))


def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Attend from `query` to `key` and `value`, each (length, [batch,] width); return the result and the weights."""
    F = flow.nn.functional  # It re-exports this function, so it cannot be imported above.
    _check_inputs(query, key, value, embed_dim_to_check, num_heads)
    if is_causal and attn_mask is None:
        raise RuntimeError(
            "Need attn_mask if specifying the is_causal hint. "
            "Make one with `Transformer.generate_square_subsequent_mask`."
        )
    if (bias_k is None) != (bias_v is None):
        raise AssertionError("bias_k and bias_v must be given together")
    if bias_k is not None and (static_k is not None or static_v is not None):
        raise AssertionError("bias cannot be added to static key or value.")
    is_batched = query.ndim == 3
    batch = query.shape[1] if is_batched else 1
    head_width = embed_dim_to_check // num_heads

    def split_heads(rows: Tensor, batch: int) -> Tensor:
        return rows.reshape(rows.shape[0], batch, num_heads, head_width).permute(1, 2, 0, 3)

    weights = [q_proj_weight, k_proj_weight, v_proj_weight] if use_separate_proj_weight else in_proj_weight
    q, k, v = (split_heads(rows, batch) for rows in _project((query, key, value), weights, in_proj_bias))
    k = k if static_k is None else _static_heads(static_k, "static_k", q)
    v = v if static_v is None else _static_heads(static_v, "static_v", q)

    # The hint stands in for the mask only where nothing has to be added to it.
    is_causal = is_causal and key_padding_mask is None and not need_weights
    attn_mask = None if is_causal else additive_mask(attn_mask, "attn_mask", query.dtype)
    padding = additive_mask(key_padding_mask, "key_padding_mask", query.dtype)
    if padding is not None and not is_batched:
        padding = padding.unsqueeze(0)
    given_keys = k.shape[2]
    mask = combine_masks(attn_mask, padding, (batch, num_heads, q.shape[2], given_keys))

    if bias_k is not None and bias_v is not None:
        k = flow.cat([k, bias_k.reshape(1, num_heads, 1, -1).expand(batch, -1, -1, -1)], 2)
        v = flow.cat([v, bias_v.reshape(1, num_heads, 1, -1).expand(batch, -1, -1, -1)], 2)
    if add_zero_attn:
        k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
    if mask is not None and k.shape[2] > given_keys:
        mask = F.pad(mask, (0, k.shape[2] - given_keys))

    dropout_p = dropout_p if training else 0.0
    attention = None
    if need_weights:
        scores = (q * head_width**-0.5) @ k.transpose(2, 3)
        attention = (scores if mask is None else scores + mask.to(scores.dtype)).softmax(-1)
        if dropout_p:
            attention = F.dropout(attention, dropout_p)
        context = attention @ v
        attention = attention.mean(1) if average_attn_weights else attention
        attention = attention if is_batched else attention.squeeze(0)
    else:
        context = F.scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal)
    merged = context.permute(2, 0, 1, 3).reshape(query.shape).contiguous()
    return F.linear(merged, out_proj_weight, out_proj_bias), attention
