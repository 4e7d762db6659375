"""Settings of torch's tracer that programs read before they change them. Any other can be set too; none has effect."""

from flowcompat._compat import inert

accumulated_cache_size_limit = accumulated_recompile_limit = 256
cache_size_limit = recompile_limit = 8
capture_dynamic_output_shape_ops = capture_scalar_outputs = disable = suppress_errors = verbose = False
automatic_dynamic_shapes = optimize_ddp = True

patch = inert.Scope
