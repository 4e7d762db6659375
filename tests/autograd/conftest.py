import gc

import pytest


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()
