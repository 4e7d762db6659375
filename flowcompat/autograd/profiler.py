"""The profiler, under the name that it also has here."""

from flowcompat._compat.modules import module_getattr
from flowcompat.profiler import profile, record_function

__all__ = ["profile", "record_function"]
__getattr__ = module_getattr(__name__)
