"""Linear algebra."""

from flowcompat._core.namespace import publish

__getattr__ = publish(globals())
