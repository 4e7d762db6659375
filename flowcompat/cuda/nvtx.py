"""Markers for NVIDIA's profilers, which flowcompat does not emit."""

from flowcompat._compat import inert

mark = range_pop = range_push = inert.nothing
range = inert.Scope
