"""The profiler, under the name that it also has here."""

from flowcompat._compat.modules import module_getattr
from flowcompat.profiler import EventList, FunctionEvent, profile, record_function

__all__ = ["EventList", "FunctionEvent", "profile", "record_function"]
__getattr__ = module_getattr(__name__)
