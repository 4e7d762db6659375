"""The base class of hand-written TorchScript modules."""

from flowcompat._compat.modules import module_getattr
from flowcompat.nn import Module


class ScriptModule(Module):
    """A module like any other: its methods run as Python."""


__getattr__ = module_getattr(__name__)
