"""The type names that TorchScript code imports."""

from typing import Any, Dict, List, Optional, Tuple, Union  # noqa: UP035

from flowcompat import Tensor

__all__ = [
    "Any",
    "BroadcastingList1",
    "BroadcastingList2",
    "BroadcastingList3",
    "Dict",
    "List",
    "Optional",
    "Tensor",
    "Tuple",
    "Union",
]


class _BroadcastingList:
    """`BroadcastingList2[int]` is an int or a list of them."""

    def __class_getitem__(cls, item: type) -> Any:
        return item | list[item]  # type: ignore[valid-type]


BroadcastingList1 = BroadcastingList2 = BroadcastingList3 = _BroadcastingList
