"""The safetensors format, one tensor at a time. The library reads only paths, and writes only from memory."""

from __future__ import annotations

import json
import math
import reprlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import IO, Any

from flowcompat.serialization.errors import Malformed, Unsupported
from flowcompat.serialization.rules import Shape
from flowcompat.serialization.source import Blob, Source
from flowcompat.serialization.stored import (
    Geometry,
    LazyTensor,
    StoredStorage,
    checked_shape,
    dense_strides,
    dtype_named,
    is_count,
)

MAX_HEADER_BYTES = 100_000_000
# The format cannot share bytes between names, so this metadata entry maps each further name to the stored one.
TIED_WEIGHTS = "tied_weights"
_DTYPE_NAMES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",  # the header counts the 4-bit values, and torch counts pairs of them
}
_DTYPE_CODES = {name: code for code, name in _DTYPE_NAMES.items()}


@dataclass
class SafetensorsFile:
    """Where each tensor lies, and the header's free text. Tied names have the same entry."""

    tensors: dict[str, tuple[StoredStorage, Geometry]]
    metadata: dict[str, str]


def read_json(source: Source, offset: int, nbytes: int, what: str) -> Any:
    """Parse a JSON text of bounded size."""
    source.require(offset, nbytes, what)
    if nbytes > MAX_HEADER_BYTES:
        raise source.error(f"{what} has {nbytes:,} bytes, over the limit of {MAX_HEADER_BYTES:,}.")
    try:
        return json.loads(source.read(offset, nbytes, what))
    except (ValueError, RecursionError) as error:
        raise source.damaged(f"{what} is incomplete or not valid JSON ({error})") from error


def open_safetensors(source: Source) -> SafetensorsFile:
    """Read the header, and check it against the file."""
    length = int.from_bytes(source.read(source.start, 8, "its header"), "little")
    header = read_json(source, source.start + 8, length, "its header")
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict):
        raise source.damaged("its metadata is not a table")
    tensors = {}
    for name, entry in header.items():
        try:
            tensors[name] = _locate(source, source.start + 8 + length, name, entry)
        except Unsupported as error:
            raise source.error(f"{error}.") from error
        except Malformed as error:
            raise source.damaged(f"tensor {name!r}: {error}") from error
    position = source.start + 8 + length
    for blob in sorted((stored.blob for stored, _ in tensors.values()), key=lambda blob: (blob.offset, blob.nbytes)):
        if blob.offset != position:
            raise source.damaged(f"{blob.label} does not start where the one before it ends")
        position += blob.nbytes
    if position != source.end:
        raise source.damaged(f"{source.end - position:,} bytes follow its last tensor")
    try:
        ties = json.loads(metadata.pop(TIED_WEIGHTS, "{}"))
        aliases = {alias: tensors[name] for alias, name in ties.items() if alias not in tensors}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise source.damaged(f"its {TIED_WEIGHTS!r} metadata does not name its tensors") from error
    return SafetensorsFile(tensors | aliases, metadata)


def _locate(source: Source, data_start: int, name: str, entry: Any) -> tuple[StoredStorage, Geometry]:
    match entry:
        case {"dtype": str(code), "shape": list(sizes), "data_offsets": [begin, end]} if is_count(begin) and is_count(
            end
        ):
            dtype = dtype_named(_DTYPE_NAMES.get(code, f"{code!r}"))
        case _:
            raise Malformed(f"{reprlib.repr(entry)} is not a dtype, a shape and two offsets")
    shape = checked_shape(sizes, dtype.itemsize)
    if code == "F4" and shape:
        shape = (*shape[:-1], shape[-1] // 2)
    nbytes = math.prod(shape) * dtype.itemsize
    if end - begin != nbytes:
        raise Malformed(f"the shape {list(shape)} in {code} needs {nbytes:,} bytes, but it is given {end - begin:,}")
    blob = Blob(source, f"tensor {name!r}", data_start + begin, nbytes)
    source.require(blob.offset, nbytes, blob.label)
    return StoredStorage(blob, dtype, nbytes), Geometry(dtype, 0, shape, dense_strides(shape))


def find_ties(tensors: Mapping[str, LazyTensor]) -> dict[str, str]:
    """Map each name whose tensor has already appeared to the name that it first had."""
    first: dict[Hashable, str] = {}
    ties = {name: first.setdefault(tensor.identity, name) for name, tensor in tensors.items()}
    return {name: original for name, original in ties.items() if name != original}


def _header_entry(name: str, tensor: LazyTensor, position: int) -> dict[str, Any]:
    code = _DTYPE_CODES.get(tensor.dtype.name)
    if code is None or name == "__metadata__":
        raise ValueError(f"safetensors cannot hold {name!r} of dtype {tensor.dtype.name}. Write a torch file instead.")
    shape: Shape = (*tensor.shape[:-1], tensor.shape[-1] * 2) if code == "F4" and tensor.shape else tensor.shape
    return {"dtype": code, "shape": shape, "data_offsets": [position, position + tensor.nbytes]}


def write_safetensors(tensors: Mapping[str, LazyTensor], file: IO[bytes], metadata: Mapping[str, str]) -> None:
    """Write tensors, reading each in its turn. Tied ones are stored once."""
    ties = find_ties(tensors)
    # The widest elements go first, so that every tensor is aligned with no padding, which the format forbids.
    order = sorted((name for name in tensors if name not in ties), key=lambda name: -tensors[name].dtype.itemsize)
    entries, position = {}, 0
    for name in order:
        entries[name] = _header_entry(name, tensors[name], position)
        position += tensors[name].nbytes
    notes = {"format": "pt", **metadata} | ({TIED_WEIGHTS: json.dumps(ties)} if ties else {})
    header = json.dumps({"__metadata__": notes} | {name: entries[name] for name in tensors if name in entries}).encode()
    header += b" " * (-len(header) % 8)
    file.write(len(header).to_bytes(8, "little") + header)
    for name in order:
        file.write(tensors[name].read_bytes())
