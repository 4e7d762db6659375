"""Switches for the libraries under torch.

They permit shortcuts, such as TF32, or choose between kernels with the same result. We keep each setting, so that
programs read back what they set, and compute at full precision whatever it is.
"""

from flowcompat._compat.modules import module_getattr

fp32_precision = "none"

__getattr__ = module_getattr(__name__)
