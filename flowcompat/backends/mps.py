"""flowcompat has no Metal device."""

from flowcompat._compat import inert

is_available = is_built = is_macos13_or_newer = is_macos_or_newer = inert.never
