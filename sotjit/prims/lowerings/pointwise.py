"""Lowerings of arithmetic, logic and elementary functions, with Paddle's special values on CPUs."""

from __future__ import annotations

import math
from collections.abc import Callable

from sotjit.graph import sizes
from sotjit.graph.dtypes import FLOATS, HALVES, INTEGERS, NARROW_INTEGERS, NUMBERS, STORED
from sotjit.graph.ir import Meta
from sotjit.graph.sizes import Number, Sym
from sotjit.paddle_compat import versions
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.build import Expr, Operand
from sotjit.prims.lowerings.registry import lowers


def with_gradient(result: Expr, x: Expr, gradient: Callable[[Expr], Expr]) -> Expr:
    """Give `result`, a function of `x` alone, a custom gradient rule."""
    return p.custom(result, [x], lambda g: [gradient(g)])


def _tensor(x: Operand, dtype: str) -> Expr:
    return p.cast(x, dtype) if isinstance(x, Expr) else p.const(x, dtype)


def _term(x: Operand, dtype: str) -> Expr:
    """Convert an operand of `+`, `-` or `*` to `dtype`. As in eager, an int goes via float64."""
    if dtype == "int64" and not isinstance(x, Expr):
        return p.cast(p.const(x, "float64"), dtype)
    return _tensor(x, dtype)


# Arithmetic. With a Python number, Paddle's operators all run as `scale`.


@lowers("scale", NUMBERS)
def scale(x: Expr, scale: Number, bias: Number, bias_after_scale: bool = True) -> Expr:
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
    """Compare for equality as Paddle does, which treats floats within 1e-15 as equal."""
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
    if x.dtype in INTEGERS:
        return p.const(name == "isfinite", "bool", x.shape)
    p.require(x.dtype in FLOATS)
    size = p.absolute(x)
    return {"isnan": x.differs(x), "isinf": size.equals(math.inf), "isfinite": size < math.inf}[
        name
    ]


@lowers("assertion")
def assertion(x: Expr, expected: bool) -> Expr:
    return p.checked(x, ~x if expected else x)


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
    p.require((x.dtype, out.dtype) not in versions.IRREGULAR_CASTS)
    if out.dtype in HALVES and x.dtype != out.dtype:
        p.require(x.dtype == "float32")
    elif x.dtype in HALVES and x.dtype != out.dtype:
        x = p.cast(x, "float32")
    if out.dtype in NARROW_INTEGERS and x.dtype in FLOATS:
        x = p.cast(x, "int32")  # As Paddle's code does, so that it wraps around alike.
    return p.cast(x, out.dtype)


@lowers("clip", NUMBERS)
def clip(x: Expr, min: Number, max: Number) -> Expr:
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


@lowers("lerp", FLOATS)
def lerp(x: Expr, y: Expr, weight: Expr) -> Expr:
    return x + weight * (y - x)


@lowers("tan", FLOATS)
def tan(x: Expr) -> Expr:
    cosine = p.pointwise(prims.COS, x)
    return with_gradient(p.pointwise(prims.SIN, x) / cosine, x, lambda g: g / (cosine * cosine))
