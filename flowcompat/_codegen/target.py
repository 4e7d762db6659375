"""The shape of the host's vector unit, which decides the shape of every kernel."""

from __future__ import annotations

import functools
from typing import NamedTuple


class Target(NamedTuple):
    """Any target runs on any host, since LLVM splits vectors that are too wide. Only the host's own is fast."""

    lanes: int  # float32 values in a vector register
    tile_vectors: int  # the product tile is TILE_ROWS by this many vectors, all in registers
    cache_floats: int  # how much of a packed operand stays in the second-level cache of such CPUs

    @property
    def panel(self) -> int:
        """The columns of the product tile."""
        return self.lanes * self.tile_vectors


TILE_ROWS = 6
AVX512, AVX2 = Target(16, 4, 96 << 10), Target(8, 2, 48 << 10)
NEON, SSE = Target(4, 4, 96 << 10), Target(4, 2, 32 << 10)


class Host(NamedTuple):
    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def converts_float16(self) -> bool:
        """Elsewhere LLVM would call a helper library that we do not have."""
        return self.has("f16c") or self.triple.startswith(("aarch64", "arm64"))


@functools.cache
def host() -> Host:
    import llvmlite.binding as llvm  # on first use: programs with only small tensors never need it

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return Host(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


@functools.cache
def native() -> Target:
    machine = host()
    if not machine.is_x86:
        return NEON
    return AVX512 if machine.has("avx512f") else AVX2 if machine.has("avx2") else SSE


forced: Target | None = None  # tests set this to reach the other shapes


def current() -> Target:
    return forced or native()
