"""Conversions between float32 and the bits of float16 and bfloat16, rounding to nearest even."""

from __future__ import annotations

from sotjit.backends.native.llvm.irbuilder import Register

_REBIAS = (127 - 15) << 23  # From float16's exponent to float32's, in place.
_LEAST_NORMAL = 2.0**-14
_HALF_BITS = 0x3F000000  # Those of 0.5, whose last place is that of a subnormal float16.


def narrow(x: Register, dtype: str, has_instruction: bool) -> Register:
    """Round float32 to the 16 bits of a float16 or bfloat16."""
    if dtype == "float16" and has_instruction:
        return x.cast("fptrunc", "half").cast("bitcast", "i16")
    bits = x.cast("bitcast", "i32")
    if dtype == "bfloat16":
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return x.differs(x).select(0x7FC0, nearest).cast("trunc", "i16")
    size = abs(x)
    normal = ((bits & 0x7FFFFFFF) - _REBIAS + 0xFFF + ((bits >> 13) & 1)) >> 13
    subnormal = (size + 0.5).cast("bitcast", "i32") - _HALF_BITS
    result = (size < _LEAST_NORMAL).select(subnormal, normal.at_most(0x7C00))
    return (x.differs(x).select(0x7E00, result) | ((bits >> 16) & 0x8000)).cast("trunc", "i16")


def widen(x: Register, dtype: str, has_instruction: bool) -> Register:
    """Convert the 16 bits of a float16 or bfloat16 to float32."""
    if dtype == "float16" and has_instruction:
        return x.cast("bitcast", "half").cast("fpext", "float")
    bits = x.cast("zext", "i32")
    if dtype == "bfloat16":
        return (bits << 16).cast("bitcast", "float")
    size = bits & 0x7FFF
    subnormal = (size.cast("sitofp", "float") * 2.0**-24).cast("bitcast", "i32")
    normal = (size < 0x7C00).select((size << 13) + _REBIAS, (size << 13) | 0x7F800000)
    return ((size < 0x400).select(subnormal, normal) | ((bits ^ size) << 16)).cast(
        "bitcast", "float"
    )
