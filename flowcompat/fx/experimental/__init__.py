"""The parts of fx that model code calls while running eagerly."""

from flowcompat._compat.modules import module_getattr

__getattr__ = module_getattr(__name__)
