"""Lookup tables of vectors."""

from __future__ import annotations

from typing import Any, Self

import flowcompat as flow
from flowcompat._core.tensor import Tensor
from flowcompat.nn import functional as F
from flowcompat.nn import init
from flowcompat.nn.common_types import Device, DType
from flowcompat.nn.modules._layer import describe
from flowcompat.nn.modules.module import Module
from flowcompat.nn.parameter import Parameter

__all__ = ["Embedding", "EmbeddingBag"]


class _Table(Module):
    """What `Embedding` and `EmbeddingBag` share."""

    def _set_up(
        self,
        shape: tuple[int, int],
        padding_idx: int | None,
        weight: Tensor | None,
        trainable: bool,
        device: Device,
        dtype: DType,
    ) -> None:
        self.num_embeddings, self.embedding_dim = shape
        if padding_idx and not -shape[0] <= padding_idx < shape[0]:
            raise AssertionError("Padding_idx must be within num_embeddings")
        self.padding_idx = padding_idx % shape[0] if padding_idx else padding_idx
        if weight is None:
            self.weight = Parameter(flow.empty(shape, device=device, dtype=dtype), requires_grad=trainable)
            self.reset_parameters()
        elif weight.shape == shape:
            self.weight = Parameter(weight, requires_grad=trainable)
        else:
            raise AssertionError("Shape of weight does not match num_embeddings and embedding_dim")

    @classmethod
    def _around(cls, embeddings: Tensor, **settings: Any) -> Self:
        if embeddings.ndim != 2:
            raise AssertionError("Embeddings parameter is expected to be 2-dimensional")
        rows, width = embeddings.shape
        return cls(num_embeddings=rows, embedding_dim=width, _weight=embeddings, **settings)

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        self._fill_padding_idx_with_zero()

    def _fill_padding_idx_with_zero(self) -> None:
        if self.padding_idx is not None:
            with flow.no_grad():
                self.weight[self.padding_idx].zero_()


class Embedding(_Table):
    """Maps each index to a row of `weight`. The row `padding_idx` starts at zero and gets no gradient."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__()
        self.max_norm = max_norm
        self.norm_type = norm_type
        self.scale_grad_by_freq = scale_grad_by_freq
        self.sparse = sparse
        self._set_up((num_embeddings, embedding_dim), padding_idx, _weight, not _freeze, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(
            input, self.weight, self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        )

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Self:
        """A table whose weight is `embeddings`, not copied."""
        lookup = {"max_norm": max_norm, "norm_type": norm_type, "scale_grad_by_freq": scale_grad_by_freq}
        return cls._around(embeddings, _freeze=freeze, padding_idx=padding_idx, sparse=sparse, **lookup)

    extra_repr = describe(
        lead=["num_embeddings", "embedding_dim"],
        padding_idx=None,
        max_norm=None,
        norm_type=2,
        scale_grad_by_freq=False,
        sparse=False,
    )


class EmbeddingBag(_Table):
    """The sum, mean or maximum of the rows of `weight` in each bag of indices."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__()
        self.max_norm = max_norm
        self.norm_type = norm_type
        self.scale_grad_by_freq = scale_grad_by_freq
        self.mode = mode
        self.sparse = sparse
        self.include_last_offset = include_last_offset
        self._set_up((num_embeddings, embedding_dim), padding_idx, _weight, True, device, dtype)

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        lookup = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode, self.sparse
        return F.embedding_bag(
            input, self.weight, offsets, *lookup, per_sample_weights, self.include_last_offset, self.padding_idx
        )

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> Self:
        """A table whose weight is `embeddings`, not copied."""
        lookup = {"max_norm": max_norm, "norm_type": norm_type, "scale_grad_by_freq": scale_grad_by_freq}
        bags = {"mode": mode, "include_last_offset": include_last_offset}
        return cls._around(embeddings, padding_idx=padding_idx, sparse=sparse, **lookup, **bags).requires_grad_(
            not freeze
        )

    def extra_repr(self) -> str:
        lookup = describe(
            lead=["num_embeddings", "embedding_dim"], max_norm=None, norm_type=2, scale_grad_by_freq=False
        )
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{lookup(self)}, mode={self.mode!r}{padding}"
