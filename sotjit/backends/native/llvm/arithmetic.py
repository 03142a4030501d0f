"""The LLVM code of each pointwise primitive, on vectors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from sotjit.backends.native.llvm import halves, special, vmath
from sotjit.backends.native.llvm.irbuilder import Register
from sotjit.graph import dtypes
from sotjit.paddle_compat import versions

ELEMENTS = dict(
    float32="float",
    float64="double",
    int32="i32",
    int64="i64",
    bool="i1",
    float16="i16",
    bfloat16="i16",
    int8="i8",
    uint8="i8",
    int16="i16",
)


def _maximum(x: Register, y: Register) -> Register:
    if x.type.bits == 1:
        return x | y
    return ((x > y) | x.differs(x)).select(x, y)


def _minimum(x: Register, y: Register) -> Register:
    if x.type.bits == 1:
        return x & y
    return ((x < y) | x.differs(x)).select(x, y)


def _quotient(x: Register, y: Register) -> Register:
    """Integer division that rounds towards zero. It never traps, even in unused lanes."""
    divisor = (y.equals(0) | y.equals(-1)).select(1, y)
    return y.equals(-1).select(-x, x.function.emit(x.type, f"sdiv {x}, {divisor.name}"))


def _intrinsic(name: str, x: Register) -> Register:
    return x.intrinsic(name)


OPERATIONS: dict[str, Callable[..., Register]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "xor")},
    **{name: getattr(vmath, name) for name in vmath.FUNCTIONS},
    **special.FUNCTIONS,
    **{name: functools.partial(_intrinsic, name) for name in "sqrt floor ceil trunc rint".split()},
    "copysign": lambda x, y: x.intrinsic("copysign", y),
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "shift_left": lambda x, y: x << (y & (x.type.bits - 1)),
    "shift_right": lambda x, y: x >> (y & (x.type.bits - 1)),
    "eq": Register.equals,
    "ne": Register.differs,
    "where": Register.select,
    "maximum": _maximum,
    "minimum": _minimum,
    "fmax": lambda x, y: (y > x).select(y, x),  # It ignores a NaN in y.
    "quotient": _quotient,
    "fmod": lambda x, y: x.function.emit(x.type, f"frem {x}, {y.name}"),
    "abs": lambda x: abs(x) if x.type.is_float else (x < 0).select(-x, x),
}


def cast(x: Register, source: str, target: str, converts_halves: bool) -> Register:
    """Write the conversion of `x` from the dtype `source` to `target`, as Paddle's `cast`."""
    if target in dtypes.HALVES:
        return halves.narrow(x, target, converts_halves)
    if source in dtypes.HALVES:
        return halves.widen(x, source, converts_halves)
    if source == "uint8":
        x = x.cast("zext", "i16")
    if target == "bool":
        return x.differs(0)
    new = x.type.of(ELEMENTS[target])
    wider = new.bits > x.type.bits
    if source == "bool":
        return x.select(x.function.constant(new, 1), 0)
    if new.is_float:
        return x.cast(
            ("fpext" if wider else "fptrunc") if x.type.is_float else "sitofp", new.element
        )
    if x.type.is_float and versions.SATURATES_CASTS:
        return x.function.call(new, f"@llvm.fptosi.sat.{new.suffix}.{x.type.suffix}", x)
    if x.type.is_float:  # Out of range it gives the lowest integer, as x86 does.
        limit = 2 ** (new.bits - 1)
        return (abs(x) < limit).select(x.cast("fptosi", new.element), -limit)
    return x if new == x.type else x.cast("sext" if wider else "trunc", new.element)
