"""Type aliases that libraries use in annotations."""

import os
from collections.abc import Sequence
from typing import IO, TypeAlias

from flowcompat import Size, Tensor, UntypedStorage, device, dtype, layout

_bool, _float, _int, _str = bool, float, int, str
_device, _dtype, _layout = device, dtype, layout
_size: TypeAlias = Size | list[int] | tuple[int, ...]
_TensorOrTensors: TypeAlias = Tensor | Sequence[Tensor]

Device: TypeAlias = device | str | int | None
FileLike: TypeAlias = str | os.PathLike[str] | IO[bytes]
Number: TypeAlias = int | float | bool
Storage: TypeAlias = UntypedStorage
