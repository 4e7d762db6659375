"""A place for the settings that programs give to torch's code generator. None has effect."""

from types import SimpleNamespace

from flowcompat._compat import inert

cpp, cuda, triton = SimpleNamespace(), SimpleNamespace(), SimpleNamespace()
patch = inert.Scope
