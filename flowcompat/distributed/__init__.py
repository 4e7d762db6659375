"""Distributed training is unavailable, and says so in the way that programs ask."""

import enum

from flowcompat._compat import inert
from flowcompat._compat.modules import module_getattr

is_available = is_initialized = is_torchelastic_launched = inert.never
is_gloo_available = is_mpi_available = is_nccl_available = is_xccl_available = inert.never

# Real, since its members are default arguments in code that also runs in one process.
ReduceOp = enum.Enum("ReduceOp", "SUM AVG PRODUCT MIN MAX BAND BOR BXOR")

__getattr__ = module_getattr(__name__)
