"""The bytes behind tensors."""

from flowcompat._core.storage import UntypedStorage
from flowcompat._core.typed_storage import TypedStorage

__all__ = ["TypedStorage", "UntypedStorage"]
