"""`Target`: the CPU that code is compiled for, and the settings that change that code."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import llvmlite.binding as llvm

from sotjit.backends.native.tuning import Tuning
from sotjit.host import locks, system

_UNKNOWN_CACHES = Tuning.for_caches()
# The features that generated code can use begin with one of these.
_USEFUL_FEATURES = (
    *("64bit", "cmov", "cx", "fxsr", "mmx", "sahf", "bmi", "lzcnt", "movbe", "popcnt"),
    *("sse", "ssse3", "avx", "evex512", "f16c", "fma", "gfni"),
    *("neon", "fp-armv8", "fullfp16", "dotprod"),
)
# The bit of each of ARM's features in Linux's `AT_HWCAP`.
_ARM_BITS = {"fp-armv8": 0, "neon": 1, "fullfp16": 10, "dotprod": 20, "sve": 22}


@dataclass(frozen=True)
class Target:
    """The CPU and block sizes that a program is compiled for.

    `triple`, `cpu` and `features` are in LLVM's spelling. Every field is part of the key under
    which the disk cache keeps a program.
    """

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    vector_registers: int
    fast_math: bool = False  # Winograd's method runs without its tests of the data.
    tuning: Tuning = _UNKNOWN_CACHES
    is_emulated: bool = False  # Kernels are planned for this CPU, but compiled for the host.

    @classmethod
    def of(cls, triple: str, cpu: str, features: str) -> Target:
        """A target that uses the CPU's widest vectors, with block sizes for unknown caches."""
        _, vector_bytes, vector_registers = _widest_vectors(triple, features)
        return cls(triple, cpu, features, vector_bytes, vector_registers)

    @classmethod
    def host(cls) -> Target:
        """The target for the CPU that this process runs on, with block sizes for its caches."""
        tuning = Tuning.for_caches(system.data_cache_bytes(1), system.data_cache_bytes(2))
        target = cls.of(*_host())
        is_new_zen = target.cpu.startswith("znver") and target.has("avx512f")
        tuning = tuning._replace(has_fast_prefetcher=is_new_zen, can_bypass_caches=is_new_zen)
        return replace(target, tuning=tuning)

    def lanes(self, itemsize: int) -> int:
        """How many elements of `itemsize` bytes fit in one vector register."""
        return self.vector_bytes // itemsize

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def converts_halves(self) -> bool:
        """Whether the CPU has instructions that convert between float16 and float32."""
        return self.has("f16c") or not self.triple.startswith("x86")

    @property
    def runs_here(self) -> bool:
        return self.is_emulated or (self.triple, self.cpu, self.features) == _host()

    @property
    def for_packing(self) -> Target:
        """The target for code that packs weights, which runs here but gives this CPU's layout."""
        return self if self.runs_here else replace(self, is_emulated=True)

    @property
    def machine(self) -> Target:
        """The target whose instructions the code may use."""
        return Target.host() if self.is_emulated else self

    def __str__(self) -> str:
        extension = _widest_vectors(self.triple, self.features)[0]
        return f"{self.cpu} with {extension} ({8 * self.vector_bytes}-bit vectors)"


@functools.cache
def _host() -> tuple[str, str, str]:
    with locks.COMPILE:  # llvmlite has a lock of its own, which a fork must not find held.
        try:
            features = str(llvm.get_host_cpu_features().flatten())
        except RuntimeError:  # LLVM cannot ask every system; the CPU's name then implies them.
            features = ""
        triple, cpu = _linkable(llvm.get_process_triple()), llvm.get_host_cpu_name()
    if triple.startswith("aarch64"):
        # LLVM lists few of ARM's features, and takes the rest from a name that may be that of only
        # the fastest cores. The system reports what all of them have.
        features = _arm_features(system.hardware_capabilities())
    return triple, cpu, _useful(features)


def _arm_features(capabilities: int) -> str:
    return ",".join("-+"[capabilities >> bit & 1] + name for name, bit in _ARM_BITS.items())


def _linkable(triple: str) -> str:
    """The triple with the same calling convention whose objects are ELF, as the linker needs."""
    return f"{triple}-elf" if "windows" in triple else triple


def _useful(features: str) -> str:
    """The features, with those that generated code has no use for turned off.

    Hypervisors and microcode hide features such as `rtm` or `pku` on some machines of one type,
    which should still share a disk cache. Leaving one out would let the CPU's name imply it.
    """
    signed = filter(None, features.split(","))
    return ",".join(x if x[1:].startswith(_USEFUL_FEATURES) else f"-{x[1:]}" for x in signed)


def _widest_vectors(triple: str, features: str) -> tuple[str, int, int]:
    """The name of the widest vector extension, its bytes per register and its registers."""
    present = features.split(",")
    if triple.startswith(("aarch64", "arm64")):
        return "NEON", 16, 32
    if "+avx512f" in present:
        return "AVX-512", 64, 32
    if "+avx2" in present:
        return "AVX2", 32, 16
    return "baseline", 16, 16
