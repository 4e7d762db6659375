"""Layers as functions. The ops are defined in `_operators`, by family."""

from flowcompat._core.namespace import publish
from flowcompat._core.tensor import Tensor as Tensor
from flowcompat.nn._multi_head import multi_head_attention_forward as multi_head_attention_forward
from flowcompat.overrides import handle_torch_function as handle_torch_function
from flowcompat.overrides import has_torch_function as has_torch_function
from flowcompat.overrides import has_torch_function_unary as has_torch_function_unary
from flowcompat.overrides import has_torch_function_variadic as has_torch_function_variadic

__getattr__ = publish(globals())
