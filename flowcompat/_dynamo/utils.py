"""Questions that libraries put to torch's tracer."""

from flowcompat._compat import inert

# Asked before choosing code that is affordable only once it is fused.
is_compile_supported = inert.never
