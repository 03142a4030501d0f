"""The multiply-accumulate instructions of microkernels, each as a function that writes its IR.

For all but `FMA`, every lane is a word of 32 bits. It holds two or four numbers, whose products
with those in the same lane of the other operand are all added into that lane of the sums.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from llvmlite.binding import llvm_version_info

from sotjit.backends.native.llvm.irbuilder import Register, Type

WORD = Type("i32")

_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_PMADDUBSW = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}


class DotInstruction(NamedTuple):
    """How a microkernel multiplies a vector of weights by one of inputs and adds up the results."""

    accumulate: Callable[[Register, Register, Register], Register]  # (sums, weights, inputs)
    total: Callable[[Register], Register] = lambda sums: sums  # Sums to the accumulator dtype.
    is_unsigned: bool = False  # Whether the first factor is. The second is always signed.


def reinterpret(x: Register, element: str) -> Register:
    """The bits of a vector as a vector of another element type, with more or fewer lanes."""
    kind = Type(element, x.type.lanes * x.type.bits // Type(element).bits)
    return x.function.emit(kind, f"bitcast {x} to {kind}")


def _vpdpbusd(sums: Register, weights: Register, inputs: Register) -> Register:
    name = f"@llvm.x86.avx512.vpdpbusd.{32 * sums.type.lanes}"
    element = "i8" if llvm_version_info >= (22,) else "i32"
    factors = reinterpret(weights, element), reinterpret(inputs, element)
    return sums.function.call(sums.type, name, sums, *factors)


def _vdpbf16ps(sums: Register, weights: Register, inputs: Register) -> Register:
    name = f"@llvm.x86.avx512bf16.dpbf16ps.{32 * sums.type.lanes}"
    factors = reinterpret(weights, "bfloat"), reinterpret(inputs, "bfloat")
    return sums.function.call(sums.type, name, sums, *factors)


def _sdot(sums: Register, weights: Register, inputs: Register) -> Register:
    factors = reinterpret(weights, "i8"), reinterpret(inputs, "i8")
    return sums.function.call(sums.type, "@llvm.aarch64.neon.sdot.v4i32.v16i8", sums, *factors)


def _pmaddubsw(sums: Register, weights: Register, inputs: Register) -> Register:
    """Each word of the sums holds two sums of 16 bits, which `_add_halves` joins at the end."""
    halves, name = reinterpret(sums, "i16"), f"@llvm.x86.{_PMADDUBSW[sums.type.lanes]}"
    factors = reinterpret(weights, "i8"), reinterpret(inputs, "i8")
    return reinterpret(halves + sums.function.call(halves.type, name, *factors), "i32")


def _add_halves(sums: Register) -> Register:
    halves = reinterpret(sums, "i16")
    return _multiply_pairs(halves, sums.function.constant(halves.type, 1))


def _multiply_pairs(x: Register, y: Register) -> Register:
    kind = WORD.vector(x.type.lanes // 2)
    return x.function.call(kind, f"@llvm.x86.{_PMADDWD[kind.lanes]}", x, y)


def _pmaddwd(sums: Register, weights: Register, inputs: Register) -> Register:
    return sums + _multiply_pairs(reinterpret(weights, "i16"), reinterpret(inputs, "i16"))


def _portable_pairs(sums: Register, weights: Register, inputs: Register) -> Register:
    low = (weights & 0xFFFF) * ((inputs << 16) >> 16)
    return sums + low + (weights >> 16) * (inputs >> 16)


FMA = DotInstruction(lambda sums, weights, inputs: inputs.fma(weights, sums))
VDPBF16PS = DotInstruction(_vdpbf16ps)
VPDPBUSD = DotInstruction(_vpdpbusd, is_unsigned=True)
SDOT = DotInstruction(_sdot)
PMADDUBSW = DotInstruction(_pmaddubsw, _add_halves, is_unsigned=True)
PMADDWD = DotInstruction(_pmaddwd, is_unsigned=True)
PORTABLE = DotInstruction(_portable_pairs, is_unsigned=True)  # `PMADDWD` for any CPU.
