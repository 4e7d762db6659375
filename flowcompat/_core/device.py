"""Names for where a tensor lives and how it is laid out."""

from __future__ import annotations

import operator
import re
from typing import Any

from flowcompat._core.state import state

# All that torch can name. Programs compare against these freely; only cpu, cuda and meta can hold a tensor.
_TYPES = "cpu cuda ipu xpu mkldnn opengl opencl ideep hip ve fpga maia xla lazy vulkan mps meta hpu mtia privateuseone"


class device:
    """A device type and an optional index. As a context manager, it sets the default for new tensors."""

    __slots__ = ("index", "type")
    type: str
    index: int | None

    def __new__(cls, type: Any = None, index: int | None = None, *, device: Any = None) -> device:
        given: Any = device if type is None else type
        if isinstance(given, cls) and index is None:
            return given
        if isinstance(given, int) and index is None:
            given, index = "cuda", int(given)
        if not isinstance(given, str):
            raise TypeError(f"device() takes a string, an index or a device, but got {given!r}")
        parts = re.fullmatch(r"([A-Za-z_]+)(?::(0|[1-9]\d*))?", given)
        if parts is None:
            raise RuntimeError(f"Invalid device string: {given!r}")
        if parts[1] not in _TYPES.split():
            known = _TYPES.replace(" ", ", ")
            raise RuntimeError(f"Expected one of {known} device type at start of device string: {given}")
        if parts[2] and index is not None:
            raise RuntimeError(f"type (string) must not include an index because index was passed explicitly: {given}")
        self = super().__new__(cls)
        self.type = parts[1]
        self.index = int(parts[2]) if parts[2] else None if index is None else operator.index(index)
        if self.index is not None and self.index < 0:
            raise RuntimeError(f"Device index must not be negative, but got {self.index}")
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, device) and self.type == other.type and self.index == other.index

    def __hash__(self) -> int:
        return hash((self.type, self.index))

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"device(type={self.type!r}{'' if self.index is None else f', index={self.index}'})"

    def __reduce__(self) -> tuple[Any, ...]:
        return device, (self.type,) if self.index is None else (self.type, self.index)

    def __enter__(self) -> device:
        vars(state).setdefault("outer_devices", []).append(state.default_device)
        state.default_device = self
        return self

    def __exit__(self, *exception: object) -> None:
        state.default_device = vars(state)["outer_devices"].pop()


CONSTANTS: dict[str, Any] = {}


class _Constant:
    def __init__(self, name: str) -> None:
        self.name = name
        CONSTANTS[name] = self

    def __repr__(self) -> str:
        return f"torch.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return constant, (self.name,)


def constant(name: str) -> Any:
    return CONSTANTS[name]


class layout(_Constant):
    """How a tensor's elements are stored. Every tensor here is `strided`."""


class memory_format(_Constant):
    """The order of a strided tensor's dimensions in memory."""


class qscheme(_Constant):
    """A way to quantize a tensor. Only the names exist here."""


strided = layout("strided")
contiguous_format = CONSTANTS["legacy_contiguous_format"] = memory_format("contiguous_format")
preserve_format = memory_format("preserve_format")
channels_last = memory_format("channels_last")
channels_last_3d = memory_format("channels_last_3d")

for _name in ("sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc", "jagged", "_mkldnn"):
    layout(_name)
for _name in ("tensor_affine", "tensor_symmetric", "channel_affine", "channel_symmetric"):
    qscheme(f"per_{_name}")
qscheme("per_channel_affine_float_qparams")
