import os

import pytest
from hypothesis import settings

import flowcompat
from flowcompat._core.state import policy
from tests import standin

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    places = "cpu, cuda, or standin for the CUDA path on a stand-in for CuPy"
    parser.addoption("--device", default="cpu", help=f"where flowcompat runs the op tests: {places}")


def pytest_configure(config):
    if getattr(config.option, "numprocesses", None):  # the workers fill the cores, so threads would only spin
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    chosen = config.getoption("--device")
    if chosen == "standin":
        standin.install()
    elif chosen != "cpu":
        try:
            flowcompat.empty(0, device=chosen)
        except RuntimeError as error:
            raise pytest.UsageError(f"--device {chosen}: {error} With no GPU, use --device standin.") from error


@pytest.fixture
def device(request):
    chosen = request.config.getoption("--device")
    return standin.DEVICE if chosen == "standin" else chosen


@pytest.fixture
def generated_kernels():
    """Use generated code however small the tensors are."""
    before = policy.name
    policy.choose("always")
    yield
    policy.choose(before)
