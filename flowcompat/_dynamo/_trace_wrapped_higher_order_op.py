"""A helper for indexing under `vmap`."""

from flowcompat._compat import inert


class TransformGetItemToIndex(inert.Scope):
    """Stops torch from reading a batched 0-d index as a Python int, which our indexing never does."""
