"""Lowerings of the inverse and hyperbolic functions, special functions and rarer arithmetic."""

from __future__ import annotations

import math

from sotjit.graph.dtypes import FLOATS, INTEGERS, ITEM_SIZES, NUMBERS
from sotjit.graph.sizes import Number
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.build import Expr
from sotjit.prims.lowerings.pointwise import with_gradient
from sotjit.prims.lowerings.registry import lowers

_LARGE = 1e8  # From here on, adding 1 to a number's square changes nothing.


def _log1p(x: Expr) -> Expr:
    return p.pointwise(prims.LOG1P, x)


def _signed_like(size: Expr, x: Expr) -> Expr:
    return p.pointwise(prims.COPYSIGN, size, x)


@lowers("atan2", FLOATS)
def atan2(x: Expr, y: Expr) -> Expr:
    return p.pointwise(prims.ATAN2, x, y)


@lowers("atan", FLOATS)
def atan(x: Expr) -> Expr:
    return with_gradient(p.pointwise(prims.ATAN2, x, 1), x, lambda g: g / (1 + x * x))


@lowers("asin", FLOATS)
def asin(x: Expr) -> Expr:
    return with_gradient(atan2(x, p.sqrt((1 - x) * (1 + x))), x, lambda g: g / p.sqrt(1 - x * x))


@lowers("acos", FLOATS)
def acos(x: Expr) -> Expr:
    return with_gradient(atan2(p.sqrt((1 - x) * (1 + x)), x), x, lambda g: -g / p.sqrt(1 - x * x))


@lowers("sinh cosh", FLOATS)
def hyperbolic(x: Expr, name: str) -> Expr:
    """Lower `sinh` and `cosh` from exp(|x| / 2), which is finite wherever they are."""
    grown = p.pointwise(prims.EXPM1, p.absolute(x) * 0.5)
    root = grown + 1
    cosh = root * 0.5 * root + 0.5 / root / root
    half = grown * 0.5 * (grown + 2)  # (exp(|x|) - 1) / 2
    sinh = _signed_like(half * (1 + 1 / root / root), x)
    result, slope = (sinh, cosh) if name == "sinh" else (cosh, sinh)
    slope = with_gradient(slope, x, lambda g: g * result)
    return with_gradient(result, x, lambda g: g * slope)


@lowers("asinh", FLOATS)
def asinh(x: Expr) -> Expr:
    size = p.absolute(x)
    result = _log1p(p.where(size > _LARGE, size - 1, size + x * x / (1 + p.sqrt(1 + x * x))))
    result = p.where(size > _LARGE, result + math.log(2), result)
    return with_gradient(_signed_like(result, x), x, lambda g: g / p.sqrt(x * x + 1))


@lowers("acosh", FLOATS)
def acosh(x: Expr) -> Expr:
    above = x - 1
    result = _log1p(p.where(x > _LARGE, above, above + p.sqrt(above) * p.sqrt(x + 1)))
    result = p.where(x > _LARGE, result + math.log(2), result)
    return with_gradient(result, x, lambda g: g / p.sqrt(x * x - 1))


@lowers("atanh", FLOATS)
def atanh(x: Expr) -> Expr:
    size = p.absolute(x)
    result = p.where(size > 1, math.nan, 0.5 * _log1p(2 * size / (1 - size)))
    return with_gradient(_signed_like(result, x), x, lambda g: g / (1 - x * x))


@lowers("digamma", FLOATS)
def digamma(x: Expr) -> Expr:
    """Lower `digamma`, which in Paddle has infinities at the two zeros and no slope at inf."""
    result = p.where(x.equals(0), -1 / x, p.pointwise(prims.DIGAMMA, x))
    slope = p.where(x.equals(math.inf), math.nan, p.pointwise(prims.TRIGAMMA, x))
    return with_gradient(result, x, lambda g: g * slope)


@lowers("lgamma gammaln", FLOATS)
def lgamma(x: Expr) -> Expr:
    return with_gradient(p.pointwise(prims.LGAMMA, x), x, lambda g: g * digamma(x))


@lowers("erfinv", FLOATS)
def erfinv(x: Expr) -> Expr:
    """Lower `erfinv`. Paddle maps x to a probability first, and gives infinities beyond 0 to 1."""
    rounded = p.clamp((x * 0.5 + 0.5) * 2 - 1, -1, 1)
    return p.pointwise(prims.ERFINV, p.standing_for(rounded, x))


@lowers("logit", FLOATS)
def logit(x: Expr, epsilon: Number) -> Expr:
    p.require(isinstance(epsilon, int | float) and 0 <= epsilon < 0.5)
    low, high = p.const(epsilon, x.dtype), p.const(1 - epsilon, x.dtype)
    inside, outside = p.clamp(x, low, high) if epsilon else x, (x < low) | (x > high)
    gradient = lambda g: p.where(outside, 0 if epsilon else math.nan, g * (1 / ((1 - x) * x)))
    return with_gradient(p.log(inside / (1 - inside)), x, gradient)


@lowers("round", FLOATS)
def round_(x: Expr, decimals: int) -> Expr:
    p.require(abs(decimals) < 30)
    scale = 10.0 ** abs(decimals)
    if decimals > 0:
        result = p.pointwise(prims.RINT, x * scale) / scale
    else:
        result = p.pointwise(prims.RINT, x / scale) * scale
    return with_gradient(result, x, lambda g: p.const(0, g.dtype, g.shape))


@lowers("copysign", FLOATS)
def copysign(x: Expr, y: Expr) -> Expr:
    return _signed_like(x, y)


@lowers("fmax fmin", NUMBERS)
def extremum_of_numbers(x: Expr, y: Expr, name: str) -> Expr:
    x, y = (p.broadcast(each, p.broadcast_shapes(x.shape, y.shape)) for each in (x, y))
    wins = (x >= y if name == "fmax" else x <= y) | y.differs(y)
    return p.custom(p.where(wins, x, y), [x, y], lambda g: [p.masked(g, wins), p.masked(g, ~wins)])


@lowers("heaviside", NUMBERS)
def heaviside(x: Expr, y: Expr) -> Expr:
    x, y = (p.broadcast(each, p.broadcast_shapes(x.shape, y.shape)) for each in (x, y))
    result = p.where(x.equals(0), y, p.cast(x > 0, x.dtype))
    return p.custom(result, [x, y], lambda g: [g * 0, p.masked(g, x.equals(0))])


@lowers("trunc_divide", NUMBERS)
def trunc_divide(x: Expr, y: Expr) -> Expr:
    if x.dtype in FLOATS:
        return p.pointwise(prims.TRUNC, x / y)
    return p.checked(p.pointwise(prims.QUOTIENT, x, y), y.equals(0))


@lowers("bitwise_left_shift bitwise_right_shift", INTEGERS)
def shift(x: Expr, y: Expr, is_arithmetic: bool, name: str) -> Expr:
    """Lower a shift. As in Paddle, a count that is negative or too large shifts all bits out."""
    bits = 8 * ITEM_SIZES[x.dtype]
    fits = (y >= 0) & (y < bits)
    if name == "bitwise_left_shift":
        return p.where(fits, p.pointwise(prims.SHIFT_LEFT, x, y), 0)
    result = p.pointwise(prims.SHIFT_RIGHT, x, p.where(fits, y, bits - 1))
    if is_arithmetic:
        return result
    kept = ~p.pointwise(prims.SHIFT_LEFT, -2, bits - 1 - y)
    return p.where(fits, result & kept, 0)


@lowers("increment", NUMBERS)
def increment(x: Expr, value: float) -> Expr:
    return x + p.single(value, x)


@lowers("isclose allclose")
def closeness(x: Expr, y: Expr, rtol: float, atol: float, equal_nan: bool, name: str) -> Expr:
    p.require(x.dtype == y.dtype and x.dtype in FLOATS)
    gap = p.absolute(x - y)
    limit = p.cast(atol + rtol * p.cast(p.absolute(y), "float64"), x.dtype)
    close = x.equals(y) | (gap <= limit) | (p.absolute(gap - limit) <= 1e-15)
    if equal_nan:
        close |= x.differs(x) & y.differs(y)
    return close if name == "isclose" else p.reduce(prims.MIN, close, range(close.rank))
