"""Pointwise ops: each result element depends only on the operands' elements at its position."""

from __future__ import annotations

import functools
from typing import Any, Literal

import numpy as np

from sotjit.graph.dtypes import DTYPES, FLOATS, INTEGERS, NUMBERS, STORED
from sotjit.graph.ir import Meta, Var
from sotjit.graph.ops.registry import op
from sotjit.graph.ops.shape_env import ShapeEnv, dtype_name, replaced, require, shaped
from sotjit.graph.schema import Params, Splits
from sotjit.graph.sizes import Number, hint

pointwise = functools.partial(op, splits=Splits.POINTWISE)


@pointwise("acosh asin atanh cos cosh log log10 log1p log2 sin sinh", FLOATS, keywords="")
@pointwise("acos", FLOATS, keywords="", static=False)  # Only eager has its second derivative.
@pointwise("asinh atan digamma erf hardswish lgamma logsigmoid softsign swish", FLOATS)
@pointwise("tan tanh_shrink", FLOATS)
@pointwise("exp expm1 rsqrt sigmoid sqrt tanh", FLOATS, keywords="", saves="output")
@pointwise("erfinv reciprocal relu relu6", FLOATS, saves="output")
@pointwise("silu", FLOATS, saves="inputs output")
@pointwise("ceil floor", FLOATS, keywords="", saves="")
@pointwise("trunc", FLOATS, saves="")
@pointwise("abs", NUMBERS, keywords="")
@pointwise("sign", NUMBERS, keywords="", saves="")
@pointwise("square", NUMBERS)
@pointwise("bitwise_not", (*INTEGERS, "bool"), gradient="")
@pointwise("assign clone", STORED, saves="", formula=lambda x: x)
def unary(env: ShapeEnv, x: Meta) -> Meta:
    return x


def _of_integers(answer: bool, p: Params) -> dict[str, Any]:
    """Schema override for a test that has the same answer for every integer."""
    if not (isinstance(p["x"], Var) and p["x"].meta.dtype in INTEGERS):
        return {}
    return {"reads_shape_only": True, "formula": lambda x: np.full(x.shape, answer, object)}


_classifies = functools.partial(pointwise, dtypes=NUMBERS, keywords="", gradient="")


@_classifies("isfinite", overrides=functools.partial(_of_integers, True))
@_classifies("isinf isnan", overrides=functools.partial(_of_integers, False))
@pointwise("logical_not", DTYPES, keywords="", gradient="")
def predicate(env: ShapeEnv, x: Meta) -> Meta:
    return x._replace(dtype="bool")


@pointwise("cast", STORED, saves="", formula=lambda x, dtype: x)
def cast(env: ShapeEnv, x: Meta, dtype: object) -> Meta:
    return x._replace(dtype=dtype_name(dtype))


def _scaled(x: Any, scale: Any, bias: Any, bias_after_scale: bool) -> Any:
    require(all(type(n) in (int, float) and n % 1 == 0 for n in (scale, bias)))
    return x * int(scale) + int(bias) if bias_after_scale else (x + int(bias)) * int(scale)


@pointwise("scale", NUMBERS, saves="", gradient="x", formula=_scaled)
def scale(
    env: ShapeEnv, x: Meta, scale: Meta | Number, bias: Number, bias_after_scale: bool
) -> Meta:
    env.expect(not isinstance(scale, Meta))
    return x


def _bounds_vary(p: Params) -> dict[str, bool]:
    """Mark `clip` as fallible unless both bounds are constants, as it raises if min > max."""
    return {"fallible": not all(isinstance(p[end], int | float) for end in ("min", "max"))}


@pointwise("clip", NUMBERS, gradient="x", overrides=_bounds_vary)
def clip(env: ShapeEnv, x: Meta, min: Meta | Number, max: Meta | Number) -> Meta:
    bounds = [hint(end) for end in (min, max) if not isinstance(end, Meta)]
    env.expect(len(bounds) == 2 and bounds[0] <= bounds[1])
    env.expect(x.dtype in FLOATS or all(type(end) is int for end in bounds))
    return x


@pointwise("round", FLOATS, keywords="", saves="")
def round_(env: ShapeEnv, x: Meta, decimals: int = 0) -> Meta:
    return x


@pointwise("celu", FLOATS)
@pointwise("elu", FLOATS, saves="inputs output")
def elu(env: ShapeEnv, x: Meta, alpha: Number) -> Meta:
    return x


@pointwise("gelu", FLOATS, keywords="")
def gelu(env: ShapeEnv, x: Meta, approximate: bool | Literal["none", "tanh"] = False) -> Meta:
    return x


@pointwise("hardshrink mish softshrink", FLOATS)
def by_threshold(env: ShapeEnv, x: Meta, threshold: Number) -> Meta:
    return x


@pointwise("thresholded_relu", FLOATS)
def thresholded_relu(env: ShapeEnv, x: Meta, threshold: Number, value: Number) -> Meta:
    return x


@pointwise("hardsigmoid", FLOATS, saves="output")
def hardsigmoid(env: ShapeEnv, x: Meta, slope: Number, offset: Number) -> Meta:
    return x


@pointwise("hardtanh", FLOATS)
def hardtanh(env: ShapeEnv, x: Meta, min: Number, max: Number) -> Meta:
    return x


@pointwise("leaky_relu", FLOATS)
def leaky_relu(env: ShapeEnv, x: Meta, slope: Number) -> Meta:
    return x


@pointwise("logit", FLOATS)
def logit(env: ShapeEnv, x: Meta, epsilon: Number) -> Meta:
    return x


@pointwise("selu", FLOATS, saves="output")
def selu(env: ShapeEnv, x: Meta, factor: Number, alpha: Number) -> Meta:
    return x


@pointwise("softplus", FLOATS, keywords="")
def softplus(env: ShapeEnv, x: Meta, beta: Number = 1, threshold: Number = 20) -> Meta:
    return x


@pointwise("stanh", FLOATS)
def stanh(env: ShapeEnv, x: Meta, inner: Number, outer: Number) -> Meta:
    return x


@op("swiglu", FLOATS)
def swiglu(env: ShapeEnv, x: Meta, y: Meta | None) -> Meta:
    require(x.shape)
    if y is not None:
        env.expect_alike(x, y)
        return shaped(x, env.same_shape(x.shape, y.shape))
    width = env.specialise(x.shape[-1])
    require(width % 2 == 0)
    return shaped(x, replaced(x.shape, -1, width // 2))


@pointwise("add_n", NUMBERS, saves="", static=False)
def add_n(env: ShapeEnv, xs: list[Meta]) -> Meta:
    require(xs)
    env.expect_alike(*xs)
    return shaped(xs[0], env.same_shape(*(x.shape for x in xs)))


@pointwise("lerp", FLOATS, saves="inputs output", gradient="x y")
def lerp(env: ShapeEnv, x: Meta, y: Meta, weight: Meta) -> Meta:
    env.expect_alike(x, y, weight)
    return shaped(x, env.broadcast(x.shape, y.shape, weight.shape))


@pointwise("where", DTYPES, saves="", gradient="x y")
def where(env: ShapeEnv, condition: Meta, x: Meta, y: Meta) -> Meta:
    env.expect(condition.dtype == "bool" and x.dtype in DTYPES)
    env.expect_alike(x, y)
    return shaped(x, env.same_shape(condition.shape, x.shape, y.shape))


@pointwise("masked_fill", DTYPES, saves="", gradient="x value")
def masked_fill(env: ShapeEnv, x: Meta, mask: Meta, value: Meta) -> Meta:
    env.expect(mask.dtype == "bool" and value.shape in ((), (1,)) and x.shape)
    env.expect_alike(x, value)
    return shaped(x, env.broadcast(x.shape, mask.shape))
