"""Helpers for the tests of programs."""

from flowcompat._compat.modules import module_getattr
from flowcompat.testing._comparison import assert_allclose, assert_close
from flowcompat.testing._creation import make_tensor

__all__ = ["assert_allclose", "assert_close", "make_tensor"]

__getattr__ = module_getattr(__name__)
