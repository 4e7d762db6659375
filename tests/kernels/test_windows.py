import math

import pytest

import flowcompat as flow
from flowcompat.nn import functional as F
from tests.kernels.reference import agrees, noise

SUMS = {
    "average": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "average 1-d": lambda x: F.avg_pool1d(x[0], 4, 3),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (5, 7)),
    "bilinear": lambda x: F.interpolate(x, (30, 51), mode="bilinear"),
    "bicubic": lambda x: F.interpolate(x, (7, 18), mode="bicubic", antialias=True),
}


@pytest.mark.parametrize("name", SUMS)
def test_sums_and_their_gradients(tuned, name):
    def both(input):
        with flow.enable_grad():
            result = SUMS[name](input.requires_grad_())
            return result, *flow.autograd.grad(result, input, noise(*result.shape).to(result.dtype))

    agrees(tuned, "window_sums", both, noise(2, 3, 19, 38))


@pytest.mark.parametrize("window", [(3, 2, 1), (2, 2, 0), (3, 1, 1, 2), ((1, 5), 3, (0, 2))])
def test_indices_of_ties_nans_and_infinities(tuned, window):
    input = noise(2, 3, 19, 38).round()
    input[0, 0, 4:7, 5:7] = math.nan
    input[1, 1] = -math.inf
    agrees(tuned, "window_maxima_with_indices", F.max_pool2d_with_indices, input, *window)
