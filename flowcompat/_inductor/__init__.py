"""Hints for torch's code generator, which have nothing to change here."""

from flowcompat._compat.modules import module_getattr
from flowcompat.compiler import cudagraph_mark_step_begin

__all__ = ["cudagraph_mark_step_begin"]

__getattr__ = module_getattr(__name__)
