"""Vector code for the special functions: the gamma family, `erfinv` and `atan2`.

The gamma functions add `_SHIFT` to their argument by the recurrence, and then sum Stirling's series
in float64. So near their zeros the error is small in absolute terms, but not in relative ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from sotjit.backends.native.llvm import vmath
from sotjit.backends.native.llvm.irbuilder import Register
from sotjit.backends.native.llvm.vmath import as_double, bits_of, polynomial, rounded_like

_SHIFT = 8
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4...

# Chebyshev fits of erfinv(x) / x, as polynomials in w / (w + knee) scaled to run from -1 to 1,
# where w is -log(1 - x**2). By the float's bits: the knee, the largest w, and the coefficients.
_ERFINV = {
    32: (8, 17, (
        1.886352, 1.41492128, 0.444852451, 0.0467452048, 0.0780042444, 0.0858913828, 0.0112921109,
        -0.0183239611, 0.00260904898, 0.0105593039, 0.00204131386, -0.000869064133,
    )),
    64: (14, 37, (
        2.656007470329505, 2.2093461976851954, 0.46346003930929786, 0.2941348647936673,
        0.24332490490201045, -0.06451942219320235, 0.09233696297273841, 0.08918190191037206,
        -0.09155789229017847, 0.024009640580761396, 0.06409516159760104, -0.04942208857978306,
        -0.0037531572266607657, 0.03371876597373996, -0.022483004558810353, -0.001808534521112206,
        0.018715984620969926, -0.015896650265349102, -0.0023380010139537268, 0.016575115287329346,
        -0.008952910623052432, -0.00933531224098754, 0.010602088544569139, 0.0031507675525191893,
        -0.00674061731222722, -0.0005138351156121505, 0.0027104094751973697,
        -1.5573974298299884e-05, -0.0006528536073646279, 1.4378545189138265e-05,
        7.25557715445241e-05,
    )),
}  # fmt: skip


def _stirling(y: Register, x: Register, divisor: Callable[[int], int]) -> Register:
    """The sum of B(n) / divisor(n) / y**(n - 2) over even n, to the precision of `x`."""
    terms = _BERNOULLI[: 3 if x.type.bits == 32 else None]
    return polynomial(1 / (y * y), [b / divisor(2 * k) for k, b in enumerate(terms, 1)])


def _by_reflection(
    x: Register,
    of_positive: Callable[[Register], Register],
    reflect: Callable[[Register, Register], Register],
) -> Register:
    """A function of `x`, from its value at 1 - x wherever x is not positive.

    `reflect` gets that value, and pi times the distance from the nearest whole number to x.
    """
    wide = as_double(x)
    is_reflected = wide <= 0
    result = x.function.variable(wide.type, of_positive(is_reflected.select(1 - wide, wide)))
    with x.function.when(is_reflected.any()):
        angle = wide.equals(-math.inf).select(0, wide - wide.intrinsic("rint")) * math.pi
        result.set(is_reflected.select(reflect(result.get(), angle), result))
    return rounded_like(result.get(), x)


def lgamma(x: Register) -> Register:
    def of_positive(z: Register) -> Register:
        y, is_small = z + _SHIFT, z < _SHIFT
        y = is_small.select(y, z)
        skipped = is_small.select(math.prod((z + k for k in range(1, _SHIFT)), start=z), 1)
        tail = _stirling(y, x, lambda n: n * (n - 1)) / y + (math.log(2 * math.pi) - 1) / 2
        result = (y - 0.5).fma(vmath.log(y) - 1, tail) - vmath.log(skipped)
        return (z.equals(1) | z.equals(2)).select(0, result)

    def reflect(other: Register, angle: Register) -> Register:
        result = math.log(math.pi) - vmath.log(abs(vmath.sin(angle))) - other
        return angle.equals(0).select(math.inf, result)

    return _by_reflection(x, of_positive, reflect)


def digamma(x: Register) -> Register:
    """The derivative of `lgamma`. It is NaN at 0 and at the negative whole numbers."""

    def of_positive(z: Register) -> Register:
        is_small, top, bottom = z < _SHIFT, z.function.constant(z.type, 1), z
        for k in range(1, _SHIFT):  # The sum of 1 / (z + k), as one fraction.
            top, bottom = top.fma(z + k, bottom), bottom * (z + k)
        y = is_small.select(z + _SHIFT, z)
        tail = (_stirling(y, x, lambda n: n) / y + 0.5) / y
        return vmath.log(y) - tail - is_small.select(top / bottom, 0)

    def reflect(other: Register, angle: Register) -> Register:
        result = other - math.pi * vmath.cos(angle) / vmath.sin(angle)
        return angle.equals(0).select(math.nan, result)

    return _by_reflection(x, of_positive, reflect)


def trigamma(x: Register) -> Register:
    """The derivative of `digamma`."""

    def of_positive(z: Register) -> Register:
        top, bottom = z.function.constant(z.type, 0), z.function.constant(z.type, 1)
        for k in range(1, _SHIFT):
            square = (z + k) * (z + k)
            top, bottom = top.fma(square, bottom), bottom * square
        y = (z < _SHIFT).select(z + _SHIFT, z)
        tail = ((_stirling(y, x, lambda n: 1) / y + 0.5) / y + 1) / y
        return tail + (z < _SHIFT).select(top / bottom + 1 / (z * z), 0)

    def reflect(other: Register, angle: Register) -> Register:
        ratio = math.pi / vmath.sin(angle)
        return ratio * ratio - other

    return _by_reflection(x, of_positive, reflect)


def erfinv(x: Register) -> Register:
    knee, most, coefficients = _ERFINV[x.type.bits]
    w = -vmath.log((1 - x) * (1 + x))
    position = (w / (w + knee)).fma(2 * (most + knee) / most, -1)
    return abs(x).equals(1).select(math.inf, polynomial(position, coefficients)) * x


def atan2(y: Register, x: Register) -> Register:
    is_steep = abs(y) > abs(x)
    ratio = is_steep.select(abs(x), abs(y)) / is_steep.select(abs(y), abs(x))
    ratio = abs(y).equals(abs(x)).select(y.equals(0).select(abs(y), 1), ratio)  # Not NaN.
    is_far = ratio > math.tan(math.pi / 8)
    r = is_far.select((ratio - 1) / (ratio + 1), ratio)
    series = [(-1) ** k / (2 * k + 1) for k in range(1, 10 if x.type.bits == 32 else 21)]
    angle = (r * r * polynomial(r * r, series)).fma(r, r)
    angle = is_far.select(angle + math.pi / 4, angle)
    angle = is_steep.select(math.pi / 2 - angle, angle)
    return (bits_of(x) < 0).select(math.pi - angle, angle).intrinsic("copysign", y)


FUNCTIONS = {each.__name__: each for each in (lgamma, digamma, trigamma, erfinv, atan2)}
