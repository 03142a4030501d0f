"""Integer dot products, in the instructions that a target has.

Each lane is a word of 32 bits. A word of activations holds two or four signed numbers. A word of
weights holds one or more *planes*, each with as many unsigned numbers at the same distances.
"""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

from llvmlite.binding import llvm_version_info

from sotjit.backends.native.llvm.irbuilder import Register, Type
from sotjit.backends.native.target import Target

WORD = Type("i32")
DotInstruction: TypeAlias = Literal["vpdpbusd", "sdot", "pmaddubsw", "pmaddwd", "plain"]

_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_PMADDUBSW = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}


class Dot(NamedTuple):
    instruction: DotInstruction
    weight_bits: int

    @classmethod
    def best(cls, target: Target, weight_bits: int) -> Dot:
        is_wide = target.vector_bytes == 64
        if target.has("avx512vnni" if is_wide else "avxvnni"):
            return cls("vpdpbusd", weight_bits)
        if target.has("dotprod"):
            return cls("sdot", weight_bits)
        if not target.has("avx512bw" if is_wide else "ssse3"):
            return cls("plain", weight_bits)
        # `pmaddubsw` adds in 16 bits, which hold a block's sums only for the smallest weights.
        return cls("pmaddubsw" if weight_bits == 4 else "pmaddwd", weight_bits)

    @property
    def activation_bits(self) -> int:
        return 16 if self.instruction in ("pmaddwd", "plain") else 8

    @property
    def planes(self) -> int:
        return self.activation_bits // self.weight_bits

    @property
    def zero(self) -> int:
        """The stored number that means a weight of 0."""
        return 1 << (self.weight_bits - 1)

    @property
    def excess(self) -> int:
        """By how much the weights are too large in the sums."""
        return 0 if self.instruction == "sdot" else self.zero

    def place(self, position: int) -> tuple[int, int]:
        """The word that holds the weight at a position of a block, and its first bit there."""
        group, slot = divmod(position, WORD.bits // self.activation_bits)
        word, plane = divmod(group, self.planes)
        return word, slot * self.activation_bits + plane * self.weight_bits

    def plane(self, weights: Register, number: int) -> Register:
        if self.planes > 1:
            halves = _as(weights, "i16")
            mask = (2**self.weight_bits - 1) * (0x101 if self.activation_bits == 8 else 1)
            weights = _as((halves >> number * self.weight_bits) & mask, "i32")
        return _as(_as(weights, "i8") - self.zero, "i32") if self.instruction == "sdot" else weights

    def add(self, sums: Register, plane: Register, activations: Register) -> Register:
        """Sums start as zeros, take at most one block, and are then read with `total`."""
        f, kind = sums.function, sums.type
        match self.instruction:
            case "vpdpbusd":
                name = f"@llvm.x86.avx512.vpdpbusd.{32 * kind.lanes}"
                element = "i8" if llvm_version_info >= (22,) else "i32"
                return f.call(kind, name, sums, _as(plane, element), _as(activations, element))
            case "sdot":
                factors = _as(plane, "i8"), _as(activations, "i8")
                return f.call(kind, "@llvm.aarch64.neon.sdot.v4i32.v16i8", sums, *factors)
            case "pmaddubsw":
                halves, name = _as(sums, "i16"), f"@llvm.x86.{_PMADDUBSW[kind.lanes]}"
                pairs = f.call(halves.type, name, _as(plane, "i8"), _as(activations, "i8"))
                return _as(halves + pairs, "i32")
            case "pmaddwd":
                return sums + _pmaddwd(_as(plane, "i16"), _as(activations, "i16"))
        low = (plane & 0xFFFF) * ((activations << 16) >> 16)
        return sums + low + (plane >> 16) * (activations >> 16)

    def total(self, sums: Register) -> Register:
        if self.instruction != "pmaddubsw":
            return sums
        halves = _as(sums, "i16")
        return _pmaddwd(halves, sums.function.constant(halves.type, 1))


def _as(x: Register, element: str) -> Register:
    kind = Type(element, x.type.lanes * x.type.bits // Type(element).bits)
    return x.function.emit(kind, f"bitcast {x} to {kind}")


def _pmaddwd(x: Register, y: Register) -> Register:
    kind = WORD.vector(x.type.lanes // 2)
    return x.function.call(kind, f"@llvm.x86.{_PMADDWD[kind.lanes]}", x, y)
