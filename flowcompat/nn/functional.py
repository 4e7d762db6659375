"""Layers as functions. The ops are defined in `_operators`, by family."""

from flowcompat._core.namespace import publish
from flowcompat._core.tensor import Tensor as Tensor
from flowcompat.nn._multi_head import multi_head_attention_forward as multi_head_attention_forward

__getattr__ = publish(globals())
