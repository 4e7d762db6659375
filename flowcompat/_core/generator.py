"""The source of random numbers: torch's Mersenne Twister stream, in bulk."""

from __future__ import annotations

import copy
import functools
import operator
import os
from typing import Any

import numpy as np

from flowcompat._core import dtypes
from flowcompat._core.backend import CPU, Array
from flowcompat._core.device import device as Device
from flowcompat._core.tensor import Tensor, from_host

_WORDS = 624
_FIRST_SEED = 67280421310721  # of a new generator in torch
_MANTISSA = {"float32": 24, "float64": 53}

# torch's layout of a saved state, so that checkpoints can go either way.
_STATE = np.dtype(
    {
        "names": ["seed", "left", "seeded", "next", "key", "spare", "has_spare"],
        "formats": ["u8", "i4", "i4", "u8", ("u8", _WORDS), "f8", "i4"],
        "offsets": [0, 8, 12, 16, 24, 5024, 5040],
        "itemsize": 5056,
    }
)


class Generator:
    """A seeded stream of random numbers for one device. Those for a GPU are drawn on the host too."""

    def __init__(self, device: Any = "cpu") -> None:
        self.device = Device("cpu" if device is None else device)
        if self.device.type not in ("cpu", "cuda"):
            raise RuntimeError(f"flowcompat has no generator for the device {self.device}")
        self.manual_seed(_FIRST_SEED)

    def manual_seed(self, seed: int) -> Generator:
        """Start the stream that belongs to `seed`."""
        if isinstance(seed, bool) or not isinstance(seed, (int, np.integer)):
            raise RuntimeError(f"manual_seed expected a long, but got {type(seed).__name__}")
        if not -(2**63) <= seed < 2**64:
            raise ValueError(f"Overflow when unpacking long long: the seed {seed} needs more than 64 bits")
        self._seed = operator.index(seed) % 2**64
        self._spare_normal: float | None = None  # the second of a pair, kept for the next draw
        vars(self).pop("_source", None)
        return self

    def seed(self) -> int:
        """Start from a seed that the operating system picks, and return it."""
        return self.manual_seed(int.from_bytes(os.urandom(8))).initial_seed()

    def initial_seed(self) -> int:
        """The seed that the stream started from."""
        return self._seed

    @functools.cached_property
    def _source(self) -> Any:
        """Made on the first draw, since numpy.random is slow to import."""
        bits: Any = np.random.MT19937(0)
        bits.state = np.random.RandomState(self._seed % 2**32).get_state(legacy=False)
        return np.random.Generator(bits)

    def _words(self, count: int, wide: bool = False) -> Array:
        """The next 32-bit outputs or, if `wide`, 64-bit ones that are each made of two."""
        if wide:
            return self._source.integers(0, 2**64, count, np.uint64)
        return self._source.integers(0, 2**32, count, np.uint32)

    def _uniform(self, count: int, dtype: dtypes.dtype = dtypes.float64) -> Array:
        """The next numbers in [0, 1), as float32 or float64."""
        bits = _MANTISSA[dtype.name]
        words = self._words(count, wide=bits > 32)
        words &= (1 << bits) - 1
        values = words.view(f"i{words.itemsize}").astype(dtype.numpy)
        values *= 2.0**-bits
        return values

    def get_state(self) -> Tensor:
        """Where the stream stands, as bytes."""
        saved, twister = np.zeros(1, _STATE), self._source.bit_generator.state["state"]
        spare, position = self._spare_normal, twister["pos"]
        saved[0] = self._seed, _WORDS + 1 - position, 1, position, twister["key"], spare or 0.0, spare is not None
        if twister["key"][0] == self._seed % 2**32:  # nothing drawn yet
            saved["next"] = 0
        return from_host(saved.view(np.uint8))

    def set_state(self, new_state: Tensor) -> Generator:
        """Go back to what `get_state` gave."""
        if not isinstance(new_state, Tensor) or new_state._kind.dense is not CPU.kinds[dtypes.uint8]:
            raise TypeError("RNG state must be a torch.ByteTensor")
        if new_state.numel() != _STATE.itemsize:
            raise RuntimeError(f"Expected an RNG state of size {_STATE.itemsize}, but got size {new_state.numel()}")
        saved = new_state._array.flatten().view(_STATE)[0]
        if not (saved["seeded"] and 0 < saved["left"] <= _WORDS and saved["next"] <= _WORDS):
            raise RuntimeError("Invalid mt19937 state")
        self.manual_seed(int(saved["seed"]))
        twister = {"key": saved["key"].astype(np.uint32), "pos": _WORDS + 1 - int(saved["left"])}
        self._source.bit_generator.state = {"bit_generator": "MT19937", "state": twister}
        self._spare_normal = float(saved["spare"]) if saved["has_spare"] else None
        return self

    def clone_state(self) -> Generator:
        """Another generator, at the same place in the same stream."""
        return copy.copy(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (self.device,), (self.initial_seed(), None, self.get_state())  # as torch pickles it

    def __setstate__(self, state: tuple[int, int | None, Tensor]) -> None:
        self.set_state(state[2])


class _Defaults(dict[Device, Generator]):
    """By device. One that is first asked for after `seed_all` starts from that seed."""

    seed = int.from_bytes(os.urandom(8))

    def __missing__(self, place: Device) -> Generator:
        return self.setdefault(place, Generator(place).manual_seed(self.seed))

    def seed_all(self, seed: int) -> None:
        for generator in list(self.values()):
            generator.manual_seed(seed)
        self.seed = seed


DEFAULTS = _Defaults()
default_generator = DEFAULTS[CPU.device]


def default_generator_of(place: Device) -> Generator:
    """What samplers on this device use when they are given no generator."""
    return DEFAULTS[place]
