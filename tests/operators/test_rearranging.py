from tests.parity import Case, T, matches_torch

IMAGE = T(2, 4, 4, 6, channels_last=True)

CASES = [
    Case("cat", [T(2, 3), T(2, 1, transposed=True), T(2, 0)], -1),
    Case("cat", [T(2, 3, dtype="int64"), T(0), T(1, 3, dtype="float16")]),
    Case("cat", [T(0), T(0)], 1),
    Case("cat", [IMAGE, IMAGE], 1),
    Case("cat", [T(2, 3), T(3, 3)], 1, raises=RuntimeError),
    Case("cat", [T(), T()], raises=RuntimeError),
    Case("cat", [], raises=ValueError),
    Case("cat", [T(2), 3], raises=TypeError),
    Case("concatenate", [T(2, 3), T(2, 3)], axis=1),
    Case("stack", [T(2, 3), T(2, 3, dtype="float64")], -1),
    Case("stack", [T(0), T(0)]),
    Case("stack", [T(2), T(3)], raises=RuntimeError),
    *[Case(name, (T(3), T(3))) for name in ("hstack", "vstack", "dstack", "column_stack")],
    Case("block_diag", T(2, 3), T(), T(2, dtype="int64")),
    Case("Tensor.repeat", T(2, 3, transposed=True), 2, 1, 3),
    Case("Tensor.repeat", T(2, 3), 0, 2),
    Case("Tensor.repeat", T(2, 3), 2, raises=RuntimeError),
    Case("Tensor.repeat", T(2), -1, raises=RuntimeError),
    Case("tile", T(2, 3), (2,)),
    Case("repeat_interleave", T(2, 3), 2),
    Case("repeat_interleave", T(2, 3), 3, -2),
    Case("repeat_interleave", T(2, 3), T(values=[0, 2, 1], dtype="int64"), 1, output_size=3),
    Case("repeat_interleave", T(values=[2, 0, 3, 0], dtype="int32")),
    Case("repeat_interleave", T(2), T(values=[1, -1], dtype="int64"), raises=RuntimeError),
    Case("flip", T(2, 3, 4, transposed=True), (0, -1)),
    Case("flip", T(1, 3), (0,)),
    *[Case(name, T(2, 3)) for name in ("fliplr", "flipud")],
    Case("roll", T(3, 4), 5),
    Case("roll", T(3, 4), (1, -6), (0, 1)),
    *[Case("rot90", T(2, 3, 4), turns, (2, 0)) for turns in range(-1, 3)],
    *[Case(name, T(2, 3, 4), diagonal) for name in ("tril", "triu") for diagonal in (-1, 0, 2, 99)],
    Case("tril", T(3), raises=RuntimeError),
    *[Case(name, 4, 3, offset) for name in ("tril_indices", "triu_indices") for offset in (-9, -1, 1)],
    Case("diag", T(3), -1),
    Case("diag", T(3, 4), 2),
    Case("diagflat", T(2, 2)),
    Case("diag_embed", T(2, 3), 1, 2, 0),
    *[Case(lambda e, x, w: x.clone().fill_diagonal_(5, w), T(7, 3), wrap, why="diagonal") for wrap in (False, True)],
    *[Case("meshgrid", T(2), T(3), T(), indexing=indexing) for indexing in ("ij", "xy")],
    Case("cartesian_prod", T(2), T(3)),
    *[Case("combinations", T(4), r, repeats) for r in (1, 3, 5) for repeats in (False, True)],
    *[
        Case(name, image, 2)
        for name in ("pixel_shuffle", "pixel_unshuffle", "channel_shuffle")
        for image in (IMAGE, T(4, 4, 2))
    ],
    Case("pixel_shuffle", T(3, 2, 2), 2, raises=RuntimeError),
    Case("nn.functional.pad", T(3, 4), (1, 2, -1, 1), value=7),
    Case("nn.functional.pad", T(3, 4, dtype="bool"), (0, 0)),
    Case("nn.functional.pad", T(3, 4), (-4, 2)),
    *[
        Case("nn.functional.pad", input, widths, mode)
        for mode in ("constant", "reflect", "replicate", "circular")
        for input, widths in ((T(2, 5), (2, 4)), (T(2, 3, 4, 5), (-1, 2, 3, 0)), (T(1, 3, 3, 3), (1, 2, 0, 1, 2, 1)))
    ],
    *[Case("nn.functional.pad", IMAGE, (1, 1, 2, 0), mode) for mode in ("constant", "reflect", "replicate")],
    Case("nn.functional.pad", T(2, 3), (3, 0), "reflect", raises=RuntimeError),
    Case("nn.functional.pad", T(2, 3), (4, 0), "circular", raises=RuntimeError),
    Case("nn.functional.pad", T(3), (1, 1), "replicate", raises=NotImplementedError),
    Case("nn.functional.pad", T(3), (1, 1, 1), raises=RuntimeError),
    Case("nn.functional.pad", T(3), (-2, -2), raises=RuntimeError),
]

test_matches_torch = matches_torch(CASES)
