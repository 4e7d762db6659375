"""Mixing of channels between groups."""

from __future__ import annotations

from flowcompat._core.tensor import Tensor
from flowcompat.nn import functional as F
from flowcompat.nn.modules._layer import describe
from flowcompat.nn.modules.module import Module

__all__ = ["ChannelShuffle"]


class ChannelShuffle(Module):
    """Interleaves the channels of `groups` equal groups."""

    def __init__(self, groups: int) -> None:
        super().__init__()
        self.groups = groups

    def forward(self, input: Tensor) -> Tensor:
        return F.channel_shuffle(input, self.groups)

    extra_repr = describe("groups")
