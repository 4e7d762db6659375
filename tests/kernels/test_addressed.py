import numpy as np
import pytest

import flowcompat as flow
from tests.kernels.reference import agrees, noise


def places(limit, *shape, low=0):
    return flow.tensor(np.random.default_rng(shape).integers(low, limit, shape))


@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16, flow.int64, flow.bool])
def test_reading(tuned, dtype):
    table = (noise(9, 21, 35) * 9).to(dtype)
    for input in (table, table.permute(2, 0, 1)):
        agrees(tuned, "read", lambda x: x[places(9, 4, 3, low=-9)], input)
        agrees(tuned, "read", lambda x: x[:, places(9, 5, 1).int(), places(9, 7)], input)
        agrees(tuned, "read", lambda x: x.gather(1, places(9, 6, 30, 11)), input)


def test_writing_keeps_the_last_of_repeated_places(tuned):
    agrees(tuned, "write", flow.index_put, noise(9, 35), (places(9, 20),), noise(35))
    agrees(tuned, "write", flow.scatter, noise(9, 35), 1, places(35, 9, 50), noise(9, 50))


def test_adding(tuned):
    agrees(tuned, "add_at", flow.index_add, noise(9, 35), 0, places(9, 20), noise(20, 35))
    agrees(tuned, "add_at", flow.index_add, noise(35, 9), 1, places(9, 20), noise(35, 20))
    agrees(tuned, "add_at", flow.scatter_add, noise(4, 9, 35).transpose(0, 1), 2, places(35, 9, 4, 50), noise(9, 4, 50))
