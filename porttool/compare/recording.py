"""What one run of a program leaves behind, and its file: an .npz of plain arrays, so reading one runs no code."""

import json
import zipfile
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

INPUT, OUTPUT = "input", "output"
INPUT_GRADIENT, OUTPUT_GRADIENT, PARAMETER_GRADIENT = "input gradient", "output gradient", "gradient"
_FORMAT = "porttool compare 1"
ROUNDING = 1e-4  # as a fraction of a tensor's largest value
_NEAR_ZERO_COUNT = 64
_WIDTH = 4093  # a prime, so that no row or channel of a tensor lands on the same sums as the next


@dataclass
class Entry:
    """One tensor that passed through a module."""

    module: str
    layer: str  # its class
    kind: str
    part: str  # which of several tensors, or the parameter's name
    call: int
    shape: list[int]
    dtype: str
    non_finite: int  # a checksum of the NaNs and infinities and their places; 0 for none
    near_zero: list[tuple[int, float]]  # the values that rounding could give the other sign, by flat index

    @property
    def key(self) -> tuple[str, str, str, int]:
        """What pairs it with its twin in the other run."""
        return self.module, self.kind, self.part, self.call


@dataclass
class Recording:
    """The entries in the order of their making, each with the sketch of its values."""

    engine: str
    seed: int
    limit: int
    entries: list[Entry]
    sketches: list[np.ndarray]
    truncated: bool = False
    failure: str | None = None

    def save(self, path: Path) -> None:
        """Write the file."""
        header = {name: getattr(self, name) for name in ("engine", "seed", "limit", "truncated", "failure")}
        index = json.dumps({"format": _FORMAT, "header": header, "entries": [asdict(each) for each in self.entries]})
        with path.open("wb") as file:
            np.savez(file, *self.sketches, index=np.frombuffer(index.encode(), np.uint8))


def load(path: Path) -> Recording:
    """Read a recording, or raise ValueError."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            index: dict[str, Any] = json.loads(arrays["index"].tobytes())
            if index["format"] != _FORMAT:
                raise ValueError(index["format"])
            entries = [Entry(**fields) for fields in index["entries"]]
            sketches = [arrays[f"arr_{number}"] for number in range(len(entries))]
            return Recording(entries=entries, sketches=sketches, **index["header"])
    except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError):
        raise ValueError(f"{path} is damaged, or was not written by this version's `compare --record`") from None


def near_zero(values: np.ndarray) -> list[tuple[int, float]]:
    """The few smallest values that are within rounding of zero without being zero."""
    sizes = np.abs(values.reshape(-1))
    places = np.flatnonzero((sizes > 0) & (sizes < ROUNDING * sizes.max(initial=0)))
    return [(int(place), float(values.flat[place])) for place in places[sizes[places].argsort()[:_NEAR_ZERO_COUNT]]]


def sketch(values: np.ndarray) -> tuple[np.ndarray, int]:
    """A few thousand numbers that depend on every finite value and keep their scale, and a checksum of the others.

    Small tensors are kept whole. Larger ones are cut into rows, which are added up with fixed random signs.
    """
    flat = values.reshape(-1)
    if flat.dtype.kind == "c":
        flat = np.stack([flat.real, flat.imag], axis=-1).reshape(-1)
    finite, checksum = np.isfinite(flat), 0
    if not finite.all():
        codes = (~finite).astype(np.uint8) + (flat == np.inf) + np.uint8(2) * (flat == -np.inf)
        flat, checksum = np.where(finite, flat, 0), zlib.crc32(codes.tobytes()) | 1
    kept = np.float32 if flat.dtype == np.float32 else np.float64
    if flat.size <= _WIDTH:
        return flat.astype(kept), checksum
    rows = np.pad(flat, (0, -flat.size % _WIDTH)).reshape(-1, _WIDTH)
    signs = np.random.RandomState(0).randint(2, size=len(rows)) * 2.0 - 1  # numpy never changes this stream
    return (np.einsum("r,rc->c", signs, rows, dtype=np.float64) / np.sqrt(len(rows))).astype(kept), checksum
