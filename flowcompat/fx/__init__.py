"""Symbolic tracing is unsupported; code that merely prepares for it runs."""

from flowcompat._compat import inert
from flowcompat._compat.modules import module_getattr

wrap = inert.unchanged

__getattr__ = module_getattr(__name__)
