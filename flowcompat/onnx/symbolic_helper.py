"""The decorator that libraries put on their ONNX export rules, which are never called here."""

from flowcompat._compat import inert

parse_args = inert.Scope
