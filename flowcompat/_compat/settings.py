"""Changing a module's settings for the length of a block."""

import contextlib
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def overridden(module_name: str, **settings: object) -> Iterator[None]:
    """Set attributes of a module, leaving those given as None, and put them back afterwards."""
    namespace = vars(sys.modules[module_name])
    before = {name: namespace[name] for name, value in settings.items() if value is not None}
    namespace.update({name: settings[name] for name in before})
    try:
        yield
    finally:
        namespace.update(before)
