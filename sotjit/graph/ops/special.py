"""Special functions, and the rarer functions of two numbers."""

from __future__ import annotations

import functools

from sotjit.graph.dtypes import DTYPES, FLOATS, INTEGERS, NUMBERS
from sotjit.graph.ir import Meta
from sotjit.graph.ops.registry import dynamic_op
from sotjit.graph.ops.shape_env import ShapeEnv, require, shaped
from sotjit.graph.schema import Splits
from sotjit.graph.sizes import product

pointwise = functools.partial(dynamic_op, splits=Splits.POINTWISE)


@pointwise("gammaln i0", FLOATS)
@pointwise("i0e i1 i1e", FLOATS, saves="inputs output")
def of_one_number(env: ShapeEnv, x: Meta) -> Meta:
    return x


@pointwise("polygamma", FLOATS)
def polygamma(env: ShapeEnv, x: Meta, n: int) -> Meta:
    require(n > 0)
    return x


@pointwise("heaviside", NUMBERS)
@pointwise("copysign", FLOATS)
@pointwise("nextafter", FLOATS, gradient="")
@pointwise("trunc_divide", NUMBERS, gradient="", fallible=True)
def of_two_numbers(env: ShapeEnv, x: Meta, y: Meta) -> Meta:
    env.expect_alike(x, y)
    return shaped(x, env.broadcast(x.shape, y.shape))


@pointwise("gammaincc", FLOATS, gradient="y")
def gammaincc(env: ShapeEnv, x: Meta, y: Meta) -> Meta:
    env.expect_alike(x, y)
    return shaped(x, env.same_shape(x.shape, y.shape))


@pointwise("bitwise_left_shift bitwise_right_shift", INTEGERS, gradient="")
def shift(env: ShapeEnv, x: Meta, y: Meta, is_arithmetic: bool) -> Meta:
    return of_two_numbers(env, x, y)


@dynamic_op("increment", NUMBERS, gradient="")
def increment(env: ShapeEnv, x: Meta, value: float) -> Meta:
    env.same(product(x.shape), 1)
    return x


@dynamic_op("allclose", FLOATS, gradient="")
def allclose(env: ShapeEnv, x: Meta, y: Meta, rtol: float, atol: float, equal_nan: bool) -> Meta:
    env.expect(type(rtol) is type(atol) is float)
    return shaped(gammaincc(env, x, y), (), "bool")


@dynamic_op("equal_all", DTYPES, gradient="")
def equal_all(env: ShapeEnv, x: Meta, y: Meta) -> Meta:
    env.expect_alike(x, y)
    return shaped(x, (), "bool")


@dynamic_op("is_empty", NUMBERS, gradient="", reads_shape_only=True)
def is_empty(env: ShapeEnv, x: Meta) -> Meta:
    return shaped(x, (), "bool")
