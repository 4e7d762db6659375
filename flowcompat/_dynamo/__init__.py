"""Hints for torch's bytecode tracer. Python always runs as it is here, so they have nothing to change."""

from flowcompat._compat import inert
from flowcompat._compat.modules import module_getattr
from flowcompat._dynamo.eval_frame import OptimizedModule
from flowcompat.compiler import allow_in_graph, assume_constant_result, disable, is_compiling, list_backends, reset

__all__ = [
    "OptimizedModule",
    "allow_in_graph",
    "assume_constant_result",
    "disable",
    "is_compiling",
    "list_backends",
    "reset",
]

disallow_in_graph = forbid_in_graph = inert.unchanged
graph_break = mark_dynamic = mark_static = mark_static_address = maybe_mark_dynamic = inert.nothing

__getattr__ = module_getattr(__name__)
