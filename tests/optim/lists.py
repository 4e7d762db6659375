from tests.parity import assert_same, flatten


def assert_all_same(got, want):
    """`assert_same`, for nested lists of tensors."""
    for pair in zip(flatten(got), flatten(want), strict=True):
        assert_same(*pair)
