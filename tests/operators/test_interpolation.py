import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import flowcompat
from tests.parity import Case, T, assert_same, matches_torch

F = "nn.functional."
RESIZE = F + "interpolate"
LINE, IMAGE, VOLUME = T(2, 3, 7), T(2, 3, 5, 8), T(1, 2, 3, 4, 5)
LAST = T(2, 3, 5, 8, channels_last=True)
SMOOTH = [(LINE, "linear"), (IMAGE, "bilinear"), (LAST, "bicubic"), (VOLUME, "trilinear")]
BLOCKY = [(input, mode) for input in (LINE, LAST, VOLUME) for mode in ("nearest", "nearest-exact", "area")]
TARGETS = [{"size": 4}, {"scale_factor": 2}, {"scale_factor": 1.7}]
PADDINGS = ["zeros", "border", "reflection"]

CASES = [
    *[Case(RESIZE, input, mode=mode, **target) for input, mode in SMOOTH + BLOCKY for target in TARGETS],
    *[Case(RESIZE, input, size, mode=mode, align_corners=True) for input, mode in SMOOTH for size in (1, 9)],
    *[
        Case(RESIZE, IMAGE, size, mode=mode, antialias=True)
        for mode in ("bilinear", "bicubic", "lanczos")
        for size in ((2, 3), (5, 11))
    ],
    Case(RESIZE, IMAGE, scale_factor=(0.6, 1.3), mode="bilinear", recompute_scale_factor=True),
    Case(RESIZE, IMAGE, scale_factor=(3, 1)),
    Case(RESIZE, T(1, 1, 9, 9), scale_factor=2.1, why="the size is doubled"),
    Case(
        RESIZE, T(1, 1, 9), scale_factor=2.1, skip="grad", why="torch's backward picks other samples than its forward"
    ),
    Case(RESIZE, T(1, 1, 2), 159, mode="nearest-exact", skip="grad", why="a tie, which its backward breaks otherwise"),
    Case(RESIZE, T(1, 1, 5000), 7001, mode="linear", why="too long for its tables to be kept"),
    Case(RESIZE, T(2, 3, 4, 4, gaps=True), scale_factor=2),
    Case(RESIZE, IMAGE, (5, 8), mode="bilinear"),
    Case(RESIZE, T(0, 3, 4, 4), 6, mode="bilinear"),
    Case(RESIZE, T(1, 2, 4, 4, dtype="uint8"), 7),
    Case(RESIZE, T(1, 2, 4, 4, dtype="bfloat16"), 7, mode="bilinear"),
    Case(RESIZE, T(values=[[[1, 2, 3, 4, 5, math.inf]]]), 9, mode="linear", skip="grad", why="inf stays local"),
    Case(F + "upsample", IMAGE, 3, mode="bicubic"),
    Case(F + "upsample_nearest", IMAGE, scale_factor=2),
    Case(F + "upsample_bilinear", IMAGE, 6),
    *[
        Case(F + "grid_sample", IMAGE, T(2, 4, 3, 2, range=(-3, 3)), mode, padding, align)
        for mode in ("bilinear", "nearest", "bicubic")
        for padding in PADDINGS
        for align in (False, True)
    ],
    *[Case(F + "grid_sample", VOLUME, T(1, 2, 3, 2, 3), "bilinear", padding, False) for padding in PADDINGS],
    *[Case(F + "grid_sample", T(1, 1, 1, 3), T(values=[[[[-1.0, 1], [1, 0]]]]), "bilinear", p, True) for p in PADDINGS],
    *[Case(F + "affine_grid", T(2, 2, 3), (2, 1, 4, 1), align) for align in (False, True)],
    Case("affine_grid_generator", T(1, 3, 4), (1, 1, 2, 3, 4), False),
    Case(RESIZE, IMAGE, raises=ValueError),
    Case(RESIZE, IMAGE, 3, 2, raises=ValueError),
    Case(RESIZE, IMAGE, (3,), raises=ValueError),
    Case(RESIZE, IMAGE, (3.0, 3), raises=TypeError),
    Case(RESIZE, IMAGE, 0, raises=RuntimeError),
    Case(RESIZE, IMAGE, 3, align_corners=True, raises=ValueError),
    Case(RESIZE, IMAGE, 3, antialias=True, raises=ValueError),
    Case(RESIZE, IMAGE, 3, mode="linear", raises=NotImplementedError),
    Case(RESIZE, T(3, 3), 3, raises=NotImplementedError),
    Case(RESIZE, T(1, 1, 3, dtype="int64"), 4, raises=NotImplementedError),
    Case(F + "grid_sample", IMAGE, T(1, 2, 2, 2), raises=RuntimeError),
    Case(F + "grid_sample", IMAGE, T(2, 2, 2, 2), "cubic", raises=ValueError),
    Case(F + "affine_grid", T(2, 3, 3), (2, 1, 4, 4), raises=ValueError),
]

test_matches_torch = matches_torch(CASES)

MODES = st.sampled_from(
    [{"mode": mode} for mode in ("nearest", "nearest-exact", "area", "bilinear", "bicubic")]
    + [{"mode": mode, "antialias": True} for mode in ("bilinear", "bicubic", "lanczos")]
    + [
        {"mode": mode, "align_corners": True, "antialias": smooth}
        for mode in ("bilinear", "bicubic")
        for smooth in (False, True)
    ]
)


@settings(max_examples=200)
@given(st.integers(2, 40), st.integers(2, 40), st.integers(2, 90), st.integers(2, 90), MODES)
def test_any_sizes(height, width, new_height, new_width, options):
    def resize(engine):
        input = T(1, 1, height, width).build(engine, "cpu", 0)
        return engine.nn.functional.interpolate(input, (new_height, new_width), **options)

    assert_same(resize(flowcompat), resize(torch))


@pytest.mark.parametrize("size", [(13, 17), (40, 90), (77, 31)])
@pytest.mark.parametrize(
    ("mode", "antialias"),
    [("bilinear", False), ("bilinear", True), ("bicubic", False), ("bicubic", True), ("lanczos", True)],
)
def test_images_of_bytes(mode, antialias, size):
    def resize(engine):
        image = T(1, 3, 40, 50, dtype="uint8", range=(0, 256)).build(engine, "cpu", 0)
        return engine.nn.functional.interpolate(image, size, mode=mode, antialias=antialias).numpy()

    np.testing.assert_array_equal(resize(flowcompat), resize(torch), strict=True)
