"""What the host CPU can do."""

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found,unused-ignore]


def get_cpu_capability() -> str:
    """The widest vector instruction set of this CPU, under torch's name for it."""
    if __cpu_features__.get("AVX512_SKX"):
        return "AVX512"
    return "AVX2" if __cpu_features__.get("AVX2") else "DEFAULT"
