"""Finds the products of a quantized export, and gives them to the integer kernels.

An export rounds both operands of a product to whole numbers, and scales them back to floats. This
pass multiplies the whole numbers, and scales the result:

    before:  y = conv(clamp(rint(x * f)) * s / 127, cast(w_int8) * t / 127)
    after:   y = integer_conv(clamp(rint(x * f)), cast(w_int8)) * (s / 127 * t / 127)

A convolution that those kernels do not take, such as a depthwise one, multiplies the same whole
numbers as floats.

A scale that is infinite or huge makes Paddle add up infinities of both signs, and must not move.
So the scales are among the `fold_guards`, as in conv_folding.py.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from sotjit.prims import build as p
from sotjit.prims import integer_products
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Permutation
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation
from sotjit.prims.passes.freezing import constants_of
from sotjit.prims.traversal import reachable

_LARGEST_FACTOR = 2.0**80


class _Scaled(NamedTuple):
    """A value as whole numbers that fit int8, times constant factors that broadcast to them."""

    whole: Expr
    factors: Expr


def unclamped(x: Expr) -> tuple[Expr, float, float] | None:
    """If `x` is what `build.clamp` makes with two numbers, that function's arguments."""
    limits = []
    for is_upper in (True, False):
        if x.prim is not prims.WHERE or x.args[0].prim is not prims.LT:
            return None
        test, limit, x = x.args
        if limit.number is None or test.args != ((limit, x) if is_upper else (x, limit)):
            return None
        limits.append(limit.number)
    return x, limits[1], limits[0]


def is_integral(x: Expr) -> bool:
    """Whether `x` is known to hold only whole numbers that fit int8, or NaN."""
    if x.prim is prims.CAST:
        return x.args[0].dtype == "int8"
    if not (found := unclamped(x)):
        return False
    rounded, *limits = found
    return rounded.prim in (prims.RINT, prims.TRUNC) and all(n in range(-128, 128) for n in limits)


def constant_factor(x: Expr, constants: Container[Expr]) -> Expr | None:
    """An operand before it is broadcast, if it is the same in every call."""
    if x.number is not None:
        return p.const(x.number, x.dtype, (1,) * x.rank)
    x = x.args[0] if x.prim is prims.EXPAND else x
    return x if x in constants else None


def _scaled(x: Expr, constants: Container[Expr]) -> _Scaled | None:
    """`x` as whole numbers and their factors, if it has that form."""
    if is_integral(x):
        return _Scaled(x, p.const(1, x.dtype, (1,) * x.rank))
    if x.prim in (prims.MUL, prims.DIV):
        if (factor := constant_factor(x.args[1], constants)) and (
            inner := _scaled(x.args[0], constants)
        ):
            return inner._replace(factors=p.pointwise(x.prim, inner.factors, factor))
    elif (x.prim is prims.PERMUTE or x.prim.reshapes) and (inner := _scaled(x.args[0], constants)):
        whole = x.with_args([inner.whole])
        if x.prim is prims.PERMUTE:
            return _Scaled(whole, p.permute(inner.factors, x.attrs_as(Permutation).order))
        if inner.factors.count == 1:
            return _Scaled(whole, p.reshape(inner.factors, (1,) * x.rank))
    return None


def guard_of(factors: Iterable[Expr]) -> list[Expr]:
    """One fold guard for all of some constants, if there are any: 1 if they may move, else 0."""
    flags = [
        p.reshape(p.reduce(prims.MIN, p.cast(fits, "float32"), range(fits.rank)), ())
        for fits in (p.absolute(x) <= _LARGEST_FACTOR for x in dict.fromkeys(factors))
    ]
    return [functools.reduce(p.minimum, flags)] if flags else []


def multiply_whole_numbers(computation: Computation) -> Computation:
    if not computation.frozen or not any(map(is_integral, reachable(computation.results))):
        return computation
    constants, moved = constants_of(computation), list[Expr]()

    def rule(value: Expr, args: Sequence[Expr]) -> Expr | None:
        if value.prim not in (prims.CONV, prims.MATMUL) or args[1] not in constants:
            return None
        x, w = (_scaled(arg, constants) for arg in args)
        if not (x and w) or x.factors.count != 1 or value.dtype != "float32":
            return None
        outputs = 0 if value.prim is prims.CONV else -1
        if w.factors.count != w.factors.shape[outputs]:
            return None
        operands, scales = (x.whole, w.whole), w.factors * p.reshape(x.factors, ())
        moved.append(scales)
        if integer_products.can_compute(value, is_integral=True):
            return integer_products.scaled(integer_products.like(value, operands), scales)
        return integer_products.scaled(value.with_args(operands), scales)

    return computation.guarded(computation.rewritten(rule, known=constants), guard_of(moved))
