"""The seed and state of the default generators."""

from __future__ import annotations

from flowcompat._core.dispatch import composite, export
from flowcompat._core.generator import DEFAULTS, Generator, default_generator
from flowcompat._core.tensor import Tensor

export(Generator, ["Generator"], ["torch", "random"])
export(default_generator, ["default_generator"], ["torch", "random"])


@composite("random", "torch")
def manual_seed(seed: int) -> Generator:
    """Seed the default generator of every device, and return the CPU's."""
    DEFAULTS.seed_all(int(seed))
    return default_generator


@composite("random", "torch")
def seed() -> int:
    """`manual_seed` with a seed that the operating system picks, which is returned."""
    return manual_seed(default_generator.seed()).initial_seed()


@composite("random", "torch")
def initial_seed() -> int:
    """The seed that the CPU's stream started from."""
    return default_generator.initial_seed()


@composite("random", "torch")
def get_rng_state() -> Tensor:
    """Where the CPU's stream stands, as bytes."""
    return default_generator.get_state()


@composite("random", "torch")
def set_rng_state(new_state: Tensor) -> None:
    """Put the CPU's stream back to what `get_rng_state` gave."""
    default_generator.set_state(new_state)
