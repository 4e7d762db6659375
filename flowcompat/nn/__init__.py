"""Neural-network layers, and `Module`, from which models are built."""

from flowcompat._compat.modules import module_getattr
from flowcompat.nn import functional as functional
from flowcompat.nn import init as init
from flowcompat.nn.modules import *  # noqa: F403
from flowcompat.nn.parallel import DataParallel as DataParallel
from flowcompat.nn.parameter import Buffer as Buffer
from flowcompat.nn.parameter import Parameter as Parameter
from flowcompat.nn.parameter import UninitializedBuffer as UninitializedBuffer
from flowcompat.nn.parameter import UninitializedParameter as UninitializedParameter

__getattr__ = module_getattr(__name__)
