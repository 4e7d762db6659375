"""flowcompat does not call OpenMP."""

from flowcompat._compat import inert

is_available = inert.never
