"""`compile` and the hints that programs give to it. Compiled code runs eagerly, and so gives eager's result."""

import functools
from collections.abc import Callable
from typing import Any

from flowcompat._compat import inert
from flowcompat._compat.modules import module_getattr

_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")

is_compiling = is_dynamo_compiling = is_exporting = inert.never
allow_in_graph = assume_constant_result = nonstrict_trace = inert.unchanged
disable = nested_compile_region = inert.decorator
cudagraph_mark_step_begin = reset = inert.nothing
set_stance = inert.Scope


def compile(
    model: Callable[..., Any] | None = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: str | Callable[..., Any] | None = None,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,
    disable: bool = False,
    recompile_limit: int | None = None,
) -> Any:
    """Wrap a function or module. The keywords choose how torch compiles, and none changes a result."""
    # Not at the top: ops and layers ask `is_compiling` while nn is still loading.
    from flowcompat._dynamo.eval_frame import optimized

    if callable(backend):
        raise NotImplementedError("compile: a custom backend needs an fx graph, which flowcompat does not produce")
    if mode is not None and options is not None:
        raise RuntimeError("compile takes either mode or options, not both")
    if mode is not None and mode not in _MODES:
        raise RuntimeError(f"Unrecognized mode={mode}, should be one of: {', '.join(_MODES)}")
    if model is None:
        return functools.partial(compile, disable=disable)
    if not callable(model):
        raise RuntimeError(f"compile needs a function or a module, got {type(model).__name__}")
    return model if disable else optimized(model)


def list_backends(exclude_tags: tuple[str, ...] = ("debug", "experimental")) -> list[str]:
    """The one way in which compiled code runs."""
    return ["eager"]


__getattr__ = module_getattr(__name__)
