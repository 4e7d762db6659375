"""flowcompat does not call MKL."""

from flowcompat._compat import inert

is_available = inert.never
