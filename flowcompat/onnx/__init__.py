"""ONNX export is unsupported; code that merely prepares for it runs."""

from flowcompat._compat import inert
from flowcompat._compat.modules import module_getattr

is_in_onnx_export = inert.never
register_custom_op_symbolic = unregister_custom_op_symbolic = inert.nothing

__getattr__ = module_getattr(__name__)
