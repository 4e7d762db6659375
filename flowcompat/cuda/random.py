"""Seeding the GPUs' default generators. With no GPU, seeding does nothing."""

from collections.abc import Iterable

import flowcompat as flow
from flowcompat._core.generator import default_generator_of
from flowcompat.cuda._devices import Device, device_count, index_of, is_available


def _generator(device: Device = None) -> flow.Generator:
    return default_generator_of(flow.device("cuda", index_of(device)))


default_generators = tuple(map(_generator, range(device_count())))


def manual_seed(seed: int) -> None:
    """Seed the current GPU."""
    if is_available():
        _generator().manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    """Seed every GPU."""
    for index in range(device_count()):
        _generator(index).manual_seed(seed)


def seed() -> None:
    """Seed the current GPU unpredictably."""
    if is_available():
        _generator().seed()


def seed_all() -> None:
    """Give every GPU the same unpredictable seed."""
    if is_available():
        manual_seed_all(_generator().seed())


def initial_seed() -> int:
    """The current GPU's seed."""
    return _generator().initial_seed()


def get_rng_state(device: Device = "cuda") -> flow.Tensor:
    """The state of a GPU's generator."""
    return _generator(device).get_state()


def set_rng_state(new_state: flow.Tensor, device: Device = "cuda") -> None:
    """Return a GPU's generator to an earlier state."""
    _generator(device).set_state(new_state)


def get_rng_state_all() -> list[flow.Tensor]:
    """The state of each GPU's generator."""
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[flow.Tensor]) -> None:
    """Return each GPU's generator to an earlier state."""
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
