"""The CPUs that an export can hold code for. `standalone/cpu.c` tests for the same names."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from sotjit import config
from sotjit.backends.native.target import Target
from sotjit.paddle_compat import versions


class Platform(NamedTuple):
    """A system that a library is linked for, as LLVM and as Zig spell it."""

    triple: str
    zig_target: str


LINUX_X86 = Platform("x86_64-unknown-linux-gnu", "x86_64-linux-gnu.2.17")
LINUX_ARM = Platform("aarch64-unknown-linux-gnu", "aarch64-linux-gnu.2.17")

_SSE4 = "sse3 ssse3 sse4.1 sse4.2 popcnt"
_AVX2 = f"{_SSE4} avx avx2 bmi bmi2 f16c fma lzcnt movbe"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512cd avx512dq avx512vl"
# Each target's platform, CPU and features. A library runs its first target that the CPU has.
_TARGETS = {
    "avx512-vnni": (LINUX_X86, "x86-64-v4", f"{_AVX512} avx512vnni"),
    "avx512": (LINUX_X86, "x86-64-v4", _AVX512),
    "avx2-vnni": (LINUX_X86, "x86-64-v3", f"{_AVX2} avxvnni"),
    "avx2": (LINUX_X86, "x86-64-v3", _AVX2),
    "sse4": (LINUX_X86, "x86-64-v2", _SSE4),
    "neon-dotprod": (LINUX_ARM, "generic", "neon dotprod"),
    "neon": (LINUX_ARM, "generic", "neon"),
}
_DEFAULT = ("neon",) if versions.IS_ARM else ("avx512", "avx2")
_FOR_INTEGERS = ("neon-dotprod",) if versions.IS_ARM else ("avx512-vnni", "avx2-vnni")


def choose(names: Iterable[str] | None, has_integers: bool, fast_math: bool) -> dict[str, Target]:
    """The named targets, best first. Only a model that `has_integers` gains by VNNI or `sdot`."""
    if names is None:
        names = (*_DEFAULT, *_FOR_INTEGERS) if has_integers else _DEFAULT
    if not (wanted := [names] if isinstance(names, str) else list(names)):
        raise ValueError("targets cannot be empty")
    for name in wanted:
        config.require("a target", name, _TARGETS)
        if platform_of([name]) != platform_of(wanted):
            raise ValueError(
                f"one library cannot hold both {wanted[0]} and {name}; export them separately"
            )
    return {name: _target(name, fast_math) for name in _TARGETS if name in wanted}


def platform_of(names: Iterable[str]) -> Platform:
    """The platform of an export's targets, which all share it."""
    return _TARGETS[next(iter(names))][0]


def _target(name: str, fast_math: bool) -> Target:
    platform, cpu, features = _TARGETS[name]
    spelled = ",".join(f"+{feature}" for feature in features.split())
    return replace(Target.of(platform.triple, cpu, spelled), fast_math=fast_math)
