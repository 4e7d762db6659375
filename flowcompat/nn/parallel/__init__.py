"""Wrappers that spread a batch over devices or processes, as they act with one of each."""

from flowcompat._compat.modules import module_getattr
from flowcompat.nn.parallel.data_parallel import DataParallel, data_parallel
from flowcompat.nn.parallel.distributed import DistributedDataParallel

__all__ = ["DataParallel", "DistributedDataParallel", "data_parallel"]
__getattr__ = module_getattr(__name__)
