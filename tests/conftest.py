import pytest
from hypothesis import settings

from flowcompat._core.state import policy

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where flowcompat runs the op tests: cpu or cuda")


@pytest.fixture
def device(request):
    return request.config.getoption("--device")


@pytest.fixture
def generated_kernels():
    """Use generated code however small the tensors are."""
    before = policy.name
    policy.choose("always")
    yield
    policy.choose(before)
