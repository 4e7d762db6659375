"""Print options for the length of a block."""

import contextlib
from collections.abc import Iterator
from typing import Any

from flowcompat._operators.printing import OPTIONS as PRINT_OPTS
from flowcompat._operators.printing import set_printoptions


@contextlib.contextmanager
def printoptions(**options: Any) -> Iterator[None]:
    """`set_printoptions`, undone afterwards."""
    before = dict(vars(PRINT_OPTS))
    set_printoptions(**options)
    try:
        yield
    finally:
        vars(PRINT_OPTS).update(before)
