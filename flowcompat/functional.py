"""The top-level ops that torch also has under this name, which editors like to import them from."""

from flowcompat import Tensor
from flowcompat._compat.modules import module_getattr
from flowcompat._core.dispatch import EXPORTS
from flowcompat.nn import functional as F

_OPS = """atleast_1d atleast_2d atleast_3d block_diag broadcast_shapes broadcast_tensors cartesian_prod cdist einsum
    istft meshgrid norm split stft tensordot unique unique_consecutive unravel_index"""
globals().update({name: EXPORTS[""][name] for name in _OPS.split()})

__all__ = ["F", "Tensor"]
__getattr__ = module_getattr(__name__)
