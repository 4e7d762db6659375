from tests.parity import Case, T, matches_torch

CASES = [
    Case("conv1d", T(2, 4, 11), T(6, 2, 3), T(6), 2, 1, 2, 2),
    Case("conv1d", T(4, 11), T(6, 4, 4), padding="same", why="unbatched, and uneven padding"),
    Case("conv2d", T(2, 3, 7, 8), T(4, 3, 3, 3), T(4), padding=1),
    Case("conv2d", T(2, 3, 7, 8), T(4, 3, 2, 3), stride=(2, 1), padding="valid", dilation=[2]),
    Case("conv2d", T(2, 3, 7, 8, channels_last=True), T(4, 3, 3, 3)),
    Case("conv2d", T(2, 3, 7, 8), T(6, 1, 3, 3), groups=3),
    Case("conv2d", T(0, 3, 7, 8), T(4, 3, 3, 3)),
    Case("conv2d", T(1, 2, 5, 5, dtype="complex64"), T(3, 2, 2, 2, dtype="complex64")),
    Case("conv2d", T(1, 2, 5, 5, dtype="int64"), T(3, 2, 2, 2, dtype="int64")),
    Case("conv2d", T(1, 2, 5, 5, dtype="bfloat16"), T(3, 2, 2, 2, dtype="bfloat16")),
    Case("conv3d", T(1, 2, 4, 5, 6), T(3, 2, 2, 3, 2), T(3), (1, 2, 1), 1),
    Case("conv_transpose1d", T(2, 4, 5), T(4, 3, 3), T(6), 2, 1, 1, 2, 2),
    Case("conv_transpose2d", T(2, 4, 5, 3), T(4, 3, 4, 4), T(3), stride=2, padding=1),
    Case("conv_transpose3d", T(2, 3, 3, 3), T(2, 3, 2, 2, 2), stride=3, output_padding=2),
    Case("convolution", T(1, 2, 5), T(2, 3, 2), None, [2], [0], [1], True, [1], 1),
    Case("conv2d", T(2, 3, 7, 8), T(4, 2, 3, 3), raises=RuntimeError),
    Case("conv2d", T(2, 3, 2, 2), T(4, 3, 3, 3), raises=RuntimeError),
    Case("conv2d", T(7, 8), T(4, 3, 3, 3), raises=RuntimeError),
    Case("conv2d", T(2, 3, 7, 8), T(4, 3, 3, 3), T(3), raises=RuntimeError),
    Case("conv2d", T(2, 3, 7, 8, dtype="float64"), T(4, 3, 3, 3), raises=RuntimeError),
    Case("conv2d", T(2, 3, 7, 8), T(4, 3, 3, 3), stride=0, raises=RuntimeError),
    Case("conv2d", T(2, 3, 7, 8), T(4, 3, 3, 3), padding=-1, raises=RuntimeError),
    Case("conv2d", T(2, 3, 7, 8), T(4, 3, 3, 3), padding="same", stride=2, raises=RuntimeError),
    Case("conv2d", T(2, 3, 7, 8), T(4, 3, 3, 3), stride=1.5, raises=TypeError),
    Case("conv_transpose2d", T(2, 4, 5, 3), T(4, 3, 4, 4), output_padding=1, raises=RuntimeError),
]

test_matches_torch = matches_torch(CASES)
