"""The named tuples that ops such as `max` return."""

from flowcompat._core.namespace import publish

__getattr__ = publish(globals())
