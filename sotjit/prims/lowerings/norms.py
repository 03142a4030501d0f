"""Lowerings of vector and matrix norms."""

from __future__ import annotations

import math

from sotjit.graph.dtypes import FLOATS
from sotjit.graph.ir import Meta
from sotjit.graph.ops.reductions import AxesArgument
from sotjit.graph.sizes import Number
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.build import Expr
from sotjit.prims.lowerings.pointwise import power, sign
from sotjit.prims.lowerings.registry import axes_of, lowers

_MOST_UNROLLED = 8  # Power iterations.


@lowers("p_norm", FLOATS)
def p_norm(x: Expr, order: Number, axis: int, epsilon: Number, as_vector: bool, out: Meta) -> Expr:
    axes, size = axes_of(None if as_vector else axis, x.rank), p.absolute(x)
    if not isinstance(order, int | float) or -math.inf < order < 1:
        raise p.NotLowerable
    if order == 2:
        norm = p.sqrt(p.reduce(prims.SUM, x * x, axes))
        return p.custom(norm, [x], lambda g: [x * (g / (norm + epsilon))])
    if order == 1:
        return p.custom(p.reduce(prims.SUM, size, axes), [x], lambda g: [g * sign(x)])
    if abs(order) == math.inf:
        norm = p.reduce(prims.MAX if order > 0 else prims.MIN, size, axes)
        result = p.custom(norm, [x], lambda g: [p.masked(sign(x), size.equals(norm)) * g])
        return p.checked(result, norm.differs(norm))  # Eager may skip a NaN, by its position.
    norm = p.pointwise(prims.POW, p.reduce(prims.SUM, power(size, order, out), axes), 1 / order)
    slope = power(size, order - 1, out) / (power(norm, order - 1, out) + epsilon)
    return p.custom(norm, [x], lambda g: [slope * g * sign(x)])


@lowers("dist", FLOATS)
def dist(x: Expr, y: Expr, order: float, out: Meta) -> Expr:
    return p_norm(x - y, order, 0, 1e-12, True, out)


@lowers("frobenius_norm", FLOATS)
def frobenius_norm(x: Expr, axis: AxesArgument, reduce_all: bool) -> Expr:
    norm = p.sqrt(p.reduce(prims.SUM, x * x, axes_of(None if reduce_all else axis, x.rank)))
    return p.custom(norm, [x], lambda g: [x / (norm + 1e-12) * g])


@lowers("norm", FLOATS)
def normalised(x: Expr, axis: int, epsilon: float) -> list[Expr]:
    """Lower the op under `weight_norm`. As in Paddle, no gradient flows back from the norms."""
    squares = p.reduce(prims.SUM, x * x, [axis]) + p.single(epsilon, x)
    norm = p.sqrt(squares)
    gradient = lambda g: [(g - x * (p.reduce(prims.SUM, x * g, [axis]) / squares)) / norm]
    result = p.custom(x / norm, [x], gradient)
    return [result, p.custom(norm, [x], lambda g: [p.const(0, x.dtype, x.shape)])]


@lowers("spectral_norm", FLOATS)
def spectral_norm(x: Expr, u: Expr, v: Expr, axis: int, iterations: int, epsilon: float) -> Expr:
    """Lower `spectral_norm`, with Paddle's gradient, which is true only for a uniform seed."""
    p.require(iterations <= _MOST_UNROLLED)
    weight = p.move_axis(x, axis, 0)
    matrix = p.reshape(weight, (*u.shape, *v.shape))
    u, v = p.reshape(u, (*u.shape, 1)), p.reshape(v, (1, *v.shape))
    unit = lambda y: y / (p.sqrt(p.reduce(prims.SUM, y * y, [0, 1])) + p.single(epsilon, x))
    for _ in range(iterations):
        v = unit(p.reduce(prims.SUM, matrix * u, [0]))
        u = unit(p.reduce(prims.SUM, matrix * v, [1]))
    sigma = p.reduce(prims.SUM, p.reduce(prims.SUM, matrix * v, [1]) * u, [0])
    result = matrix / sigma
    slope = (1 - u * v * p.reduce(prims.SUM, result, [0, 1])) / sigma
    result = p.custom(result, [matrix], lambda g: [g * slope])
    return p.move_axis(p.reshape(result, weight.shape), 0, axis)
