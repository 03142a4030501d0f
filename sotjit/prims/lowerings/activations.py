"""Lowerings of activation functions, with the special values of Paddle's CPU kernels."""

from __future__ import annotations

import math

from sotjit.graph.dtypes import FLOATS
from sotjit.graph.ir import Meta
from sotjit.graph.sizes import Number
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.build import Expr
from sotjit.prims.lowerings.pointwise import with_gradient
from sotjit.prims.lowerings.registry import lowers


@lowers("relu", FLOATS)
def relu(x: Expr) -> Expr:
    result = p.where(x > 0, x, 0)
    return with_gradient(result, x, lambda g: p.masked(g, result > 0))


@lowers("relu6", FLOATS)
def relu6(x: Expr) -> Expr:
    result = p.clamp(x, 0, 6)
    return with_gradient(result, x, lambda g: p.masked(g, (result > 0) & (result < 6)))


@lowers("hardtanh", FLOATS)
def hardtanh(x: Expr, min: Number, max: Number) -> Expr:
    low, high = p.single(min, x), p.single(max, x)
    return with_gradient(p.clamp(x, low, high), x, lambda g: p.masked(g, (x > low) & (x < high)))


@lowers("hardsigmoid", FLOATS)
def hardsigmoid(x: Expr, slope: Number, offset: Number) -> Expr:
    rise = p.single(slope, x)
    result = p.clamp(x * rise + p.single(offset, x), 0, 1)
    return with_gradient(result, x, lambda g: p.masked(g, (result > 0) & (result < 1)) * rise)


@lowers("hardswish", FLOATS)
def hardswish(x: Expr) -> Expr:
    inside = p.cast(x + 3 < 6, x.dtype)
    slope = p.masked(x / 3 + 0.5, x + 3 > 0) * inside + (1 - inside)
    return with_gradient(p.clamp(x + 3, 0, 6) * x * (1 / 6), x, lambda g: g * slope)


@lowers("leaky_relu", FLOATS)
def leaky_relu(x: Expr, slope: Number) -> Expr:
    rise = p.masked(p.const(slope, x.dtype, x.shape), x < 0) + p.cast(x >= 0, x.dtype)
    below = x * slope  # A slope of 0 leaves -inf as it is.
    return with_gradient(p.where((x < 0) & below.equals(below), below, x), x, lambda g: g * rise)


@lowers("prelu", FLOATS)
def prelu(x: Expr, alpha: Expr, data_format: str, mode: str) -> Expr:
    p.require(mode in ("all", "channel"))
    trailing = x.rank - 2 if mode == "channel" and data_format == "NCHW" else 0
    shape = (math.prod(alpha.shape), *[1] * trailing) if x.rank else ()
    slope = p.broadcast(p.reshape(alpha, shape), x.shape)
    gradient = lambda g: [p.where(x > 0, g, g * slope), p.where(x > 0, 0, g * x)]
    return p.custom(p.where(x > 0, x, x * slope), [x, slope], gradient)


@lowers("elu", FLOATS)
def elu(x: Expr, alpha: Number) -> Expr:
    depth = p.single(alpha, x)
    below = depth * p.exp(x)
    result = p.where(x < 0, below - depth, x)

    def from_result(g: Expr) -> Expr:
        """ELU's gradient from its result. As in eager, the second gradient reads x instead."""
        second = lambda h: [p.where(x > 0, h, h * below), p.where(x > 0, 0, h * g * below)]
        return p.custom(g * p.where(result > 0, 1, result + depth), [g, x], second)

    if isinstance(alpha, int | float) and alpha > 0:
        return with_gradient(result, x, from_result)
    return with_gradient(result, x, lambda g: p.where(x > 0, g, g * below))


@lowers("silu", FLOATS)
@lowers("swish", FLOATS)
def silu(x: Expr) -> Expr:
    gate = p.sigmoid(x)
    return with_gradient(x * gate, x, lambda g: g * gate * (1 + x * (1 - gate)))


@lowers("swiglu", FLOATS)
def swiglu(x: Expr, y: Expr | None, out: Meta) -> Expr:
    if y is None:
        x, y = (p.narrow(x, -1, start, out.shape[-1]) for start in (0, out.shape[-1]))
    return silu(x) * y


@lowers("gelu", FLOATS)
def gelu(x: Expr, approximate: bool | str) -> Expr:
    root = math.sqrt(2 / math.pi)
    if approximate and approximate != "none":
        curve = p.tanh(x * (root + root * 0.044715 * (x * x)))
        density = (1 - curve * curve) * (root / 2 + root * 0.0670725 * (x * x))
    else:
        curve = p.pointwise(prims.ERF, x * math.sqrt(0.5))
        density = p.exp(x * x * -0.5) * (root / 2)
    below = 0.5 + 0.5 * curve
    return with_gradient(x * below, x, lambda g: g * (below + x * density))


@lowers("softplus", FLOATS)
def softplus(x: Expr, beta: Number, threshold: Number) -> Expr:
    scaled = x * beta
    result = p.where(scaled > threshold, x, p.pointwise(prims.LOG1P, p.exp(scaled)) / beta)
    return with_gradient(result, x, lambda g: p.where(scaled > threshold, g, g * p.sigmoid(scaled)))


@lowers("mish", FLOATS)
def mish(x: Expr, threshold: Number) -> Expr:
    soft = p.where(x > p.single(threshold, x), x, p.pointwise(prims.LOG1P, p.exp(x)))
    gate = p.tanh(soft)
    slope = gate + x * (1 - gate * gate) * (1 - p.exp(-soft))
    return with_gradient(x * gate, x, lambda g: g * slope)


@lowers("logsigmoid", FLOATS)
def logsigmoid(x: Expr) -> Expr:
    shift = p.where(x > 0, 0, -x)
    below = p.exp(-x - shift)
    total = p.exp(-shift) + below
    return with_gradient(-shift - p.log(total), x, lambda g: g * (below / total))


@lowers("softsign", FLOATS)
def softsign(x: Expr) -> Expr:
    scale = 1 + p.absolute(x)
    return with_gradient(x / scale, x, lambda g: g / (scale * scale))


@lowers("tanh_shrink", FLOATS)
def tanh_shrink(x: Expr) -> Expr:
    curve = p.tanh(x)
    return with_gradient(x - curve, x, lambda g: g * curve * curve)


@lowers("stanh", FLOATS)
def stanh(x: Expr, inner: Number, outer: Number) -> Expr:
    return p.tanh(x * p.single(inner, x)) * p.single(outer, x)


@lowers("selu", FLOATS)
def selu(x: Expr, factor: Number, alpha: Number) -> Expr:
    scale, depth = p.single(factor, x), p.single(alpha, x)
    result = scale * p.where(x <= 0, depth * p.exp(x) - depth, x)
    return with_gradient(
        result, x, lambda g: g * p.where(result <= 0, result + scale * depth, scale)
    )


@lowers("hardshrink", FLOATS)
def hardshrink(x: Expr, threshold: Number) -> Expr:
    return p.masked(x, p.absolute(x) >= p.single(threshold, x))


@lowers("softshrink", FLOATS)
def softshrink(x: Expr, threshold: Number) -> Expr:
    limit = p.single(threshold, x)
    return p.masked(x - limit, x > limit) + p.masked(x + limit, x < -limit)


@lowers("thresholded_relu", FLOATS)
def thresholded_relu(x: Expr, threshold: Number, value: Number) -> Expr:
    limit = p.single(threshold, x)
    return p.masked(x, x > limit) + p.masked(p.single(value, x), x <= limit)


@lowers("celu", FLOATS)
def celu(x: Expr, alpha: Number) -> Expr:
    p.require(isinstance(alpha, int | float) and alpha > 0)
    depth = p.single(alpha, x)
    power = p.exp(x / depth)
    # Like eager's, the gradient is NaN where the power overflows.
    slope = p.cast(x > 0, x.dtype) + p.masked(power, x <= 0) + p.detach(power) * 0
    return with_gradient(p.where(x < 0, depth * (power - 1), x), x, lambda g: g * slope)
