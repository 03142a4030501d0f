"""Arithmetic, logic and activations, with the special values of Paddle's CPU kernels."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from sotjit.graph import sizes
from sotjit.graph.dtypes import FLOATS, HALVES, NARROW_INTEGERS, NUMBERS, STORED
from sotjit.graph.ir import Meta
from sotjit.graph.sizes import Number, Sym
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.build import Expr, Operand
from sotjit.prims.lowerings.registry import lowers


def with_gradient(result: Expr, x: Expr, gradient: Callable[[Expr], Expr]) -> Expr:
    return p.custom(result, [x], lambda g: [gradient(g)])


def _tensor(x: Operand, dtype: str) -> Expr:
    return p.cast(x, dtype) if isinstance(x, Expr) else p.const(x, dtype)


def _term(x: Operand, dtype: str) -> Expr:
    """On its way to `scale`, a Python int is a float64 for a moment."""
    if dtype == "int64" and not isinstance(x, Expr):
        return p.cast(p.const(x, "float64"), dtype)
    return _tensor(x, dtype)


# Arithmetic. With a Python number, Paddle's operators all run as `scale`.


@lowers("scale", NUMBERS)
def scale(x: Expr, scale: Any, bias: Any, bias_after_scale: bool = True) -> Expr:
    return x * scale + bias if bias_after_scale else (x + bias) * scale


@lowers("add", NUMBERS)
def add(x: Operand, y: Operand, out: Meta) -> Expr:
    return _term(x, out.dtype) + _term(y, out.dtype)


@lowers("subtract", NUMBERS)
def subtract(x: Operand, y: Operand, out: Meta) -> Expr:
    return _term(x, out.dtype) - _term(y, out.dtype)


@lowers("multiply", NUMBERS)
def multiply(x: Operand, y: Operand, out: Meta) -> Expr:
    if not isinstance(x, Expr):
        x, y = y, x
    product = _term(x, out.dtype) * _term(y, out.dtype)
    return product if isinstance(y, Expr) else product + 0


@lowers("divide", FLOATS)
def divide(x: Operand, y: Operand, out: Meta) -> Expr:
    if isinstance(y, Expr):
        return _tensor(x, out.dtype) / _tensor(y, out.dtype)
    return _tensor(x, out.dtype) * p.cast(1 / p.const(y, "float64"), out.dtype) + 0


@lowers("floor_divide remainder", NUMBERS)
def floored(x: Operand, y: Operand, name: str, out: Meta) -> Expr:
    a, b = _tensor(x, out.dtype), _tensor(y, out.dtype)
    if out.dtype in FLOATS:
        p.require(name == "remainder" and not (a.tracked or b.tracked))
        rest = p.pointwise(prims.FMOD, a, b)
        return p.where(rest.differs(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)
    quotient = p.pointwise(prims.QUOTIENT, a, b)
    rest = a - quotient * b
    behind = rest.differs(0) & ((rest < 0) ^ (b < 0))
    if name == "remainder":
        return p.checked(p.where(behind, rest + b, rest), b.equals(0))
    return p.checked(p.where(behind, quotient - 1, quotient), b.equals(0))


@lowers("pow elementwise_pow", NUMBERS)
def power(x: Operand, y: Operand, out: Meta) -> Expr:
    base = _tensor(x, out.dtype)
    if isinstance(y, int | float) and y in (1, 2, 3, 4):
        factors = [base] * (int(y) - 1)
        below = math.prod(factors[1:], start=factors[0]) if factors else p.const(1, out.dtype)
        return with_gradient(below * base, base, lambda g: g * y * below)
    p.require(out.dtype in FLOATS)
    if isinstance(y, int | float) and y in (0.5, -0.5):
        root = p.where(base.equals(-math.inf), math.inf, p.sqrt(base) + 0)
        slope = y * p.pointwise(prims.POW, base, y - 1)
        return with_gradient(root if y > 0 else 1 / root, base, lambda g: g * slope)
    # Paddle holds a number that is the exponent in a float32.
    exponent = y if isinstance(y, Expr) else p.const(y, "float32")
    return p.pointwise(prims.POW, base, p.cast(exponent, out.dtype))


@lowers("maximum minimum", NUMBERS)
def extremum(x: Expr, y: Expr, name: str, out: Meta) -> Expr:
    p.require(x.dtype == y.dtype or out.stop_gradient)  # Eager's gradient has the wider dtype.
    return p.pointwise(prims.named(name), p.cast(x, out.dtype), p.cast(y, out.dtype))


@lowers("add_n", NUMBERS)
def add_n(xs: list[Expr]) -> Expr:
    return sum(xs[1:], xs[0])


# Comparison and logic


def _equal(x: Expr, y: Expr) -> Expr:
    """Paddle lets floats differ by 1e-15."""
    if x.dtype not in FLOATS:
        return x.equals(y)
    least = 1e-15 if x.dtype == "float64" else _ABOVE_TOLERANCE
    return x.equals(y) | (p.absolute(x - y) < least)


_ABOVE_TOLERANCE = 1.00000000362749e-15  # The least float32 that is not below 1e-15.
_COMPARISONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "equal": _equal,
    "not_equal": lambda x, y: ~_equal(x, y),
    "less_than": Expr.__lt__,
    "less_equal": Expr.__le__,
    "greater_than": Expr.__gt__,
    "greater_equal": Expr.__ge__,
}


@lowers(" ".join(_COMPARISONS))
def compare(x: Expr, y: Operand, name: str) -> Expr:
    if not isinstance(y, Expr):
        x = (
            p.cast(x, "float32")
            if isinstance(sizes.hint(y), float) and x.dtype not in FLOATS
            else x
        )
        p.require(x.dtype != "bool" or isinstance(y, bool))
        y = p.const(y, x.dtype)
    if x.dtype == y.dtype == "bool":
        x, y = p.cast(x, "int32"), p.cast(y, "int32")
    return _COMPARISONS[name](x, y)


@lowers("logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor")
def logic(x: Expr, y: Expr, name: str, out: Meta) -> Expr:
    return p.pointwise(
        prims.named(name.partition("_")[2]), p.cast(x, out.dtype), p.cast(y, out.dtype)
    )


@lowers("logical_not bitwise_not")
def invert(x: Expr, out: Meta) -> Expr:
    return ~p.cast(x, out.dtype)


@lowers("isnan isinf isfinite")
def classify(x: Expr, name: str) -> Expr:
    p.require(x.dtype in FLOATS)
    size = p.absolute(x)
    return {"isnan": x.differs(x), "isinf": size.equals(math.inf), "isfinite": size < math.inf}[
        name
    ]


@lowers("where")
def where(condition: Expr, x: Expr, y: Expr, out: Meta) -> Expr:
    p.require(condition.dtype == "bool")
    return p.where(condition, _tensor(x, out.dtype), _tensor(y, out.dtype))


@lowers("masked_fill")
def masked_fill(x: Expr, mask: Expr, value: Expr) -> Expr:
    p.require(not value.tracked)
    return p.where(p.cast(mask, "bool"), _tensor(value, x.dtype), x)


@lowers("cast", STORED)
def cast(x: Expr, out: Meta) -> Expr:
    if out.dtype in HALVES and x.dtype != out.dtype:
        p.require(x.dtype == "float32")
    elif x.dtype in HALVES and x.dtype != out.dtype:
        x = p.cast(x, "float32")
    if out.dtype in NARROW_INTEGERS and x.dtype in FLOATS:
        x = p.cast(x, "int32")  # As Paddle's code does, so that it wraps around alike.
    return p.cast(x, out.dtype)


@lowers("clip", NUMBERS)
def clip(x: Expr, min: Any, max: Any) -> Expr:
    low, high = p.const(min, x.dtype), p.const(max, x.dtype)
    result = with_gradient(
        p.clamp(x, low, high), x, lambda g: p.where((x >= low) & (x <= high), g, 0)
    )
    return p.checked(result, low > high) if Sym in (type(min), type(max)) else result


# Functions of one number


@lowers("floor ceil trunc", FLOATS)
@lowers("log log1p erf sin cos", FLOATS)
def of_input(x: Expr, name: str, out: Meta) -> Expr:
    return p.pointwise(prims.named(name), p.cast(x, out.dtype))


@lowers("exp expm1 tanh sigmoid sqrt", FLOATS)
def of_output(x: Expr, name: str, out: Meta) -> Expr:
    return p.pointwise(prims.named(name), p.cast(x, out.dtype))


@lowers("log2 log10", FLOATS)
def log_in_base(x: Expr, name: str, out: Meta) -> Expr:
    # In float64, so that a power of the base gives a whole number.
    return p.cast(p.log(p.cast(x, "float64")) / math.log(int(name[3:])), out.dtype)


@lowers("abs", NUMBERS)
def absolute(x: Expr) -> Expr:
    return p.absolute(x)


@lowers("sign", NUMBERS)
def sign(x: Expr) -> Expr:
    result = p.where(x.differs(x), x, p.cast(x > 0, x.dtype) - p.cast(x < 0, x.dtype))
    return with_gradient(result, x, lambda g: g * 0)


@lowers("square", NUMBERS)
def square(x: Expr) -> Expr:
    return with_gradient(x * x, x, lambda g: g * 2 * x)


@lowers("reciprocal", FLOATS)
def reciprocal(x: Expr, out: Meta) -> Expr:
    result = 1 / p.cast(x, out.dtype)
    return with_gradient(result, x, lambda g: -g * result * result)


@lowers("rsqrt", FLOATS)
def rsqrt(x: Expr, out: Meta) -> Expr:
    result = 1 / p.sqrt(p.cast(x, out.dtype))
    return with_gradient(result, x, lambda g: -0.5 * g * result * result * result)


# Activations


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
        """Eager's first gradient reads the result, but its second reads x and leads to x."""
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


@lowers("lerp", FLOATS)
def lerp(x: Expr, y: Expr, weight: Expr) -> Expr:
    return x + weight * (y - x)


@lowers("tan", FLOATS)
def tan(x: Expr) -> Expr:
    cosine = p.pointwise(prims.COS, x)
    return with_gradient(p.pointwise(prims.SIN, x) / cosine, x, lambda g: g / (cosine * cosine))
