"""The switches of opt_einsum. flowcompat's einsum orders its own contractions."""

from flowcompat._compat import inert

enabled = False
strategy = None

is_available = inert.never
