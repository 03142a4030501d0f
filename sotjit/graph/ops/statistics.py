"""Norms, moments, order statistics and counts."""

from __future__ import annotations

from typing import Literal

from sotjit.graph.dtypes import FLOATS, NUMBERS
from sotjit.graph.ir import Meta
from sotjit.graph.ops.reductions import AxesArgument, reduced, total
from sotjit.graph.ops.registry import dynamic_op
from sotjit.graph.ops.shape_env import ShapeEnv, axes_of, axis_of, replaced, require, shaped
from sotjit.graph.sizes import Number, Size, product


@dynamic_op("frobenius_norm", FLOATS, saves="inputs output")
def frobenius_norm(
    env: ShapeEnv, x: Meta, axis: AxesArgument, keepdim: bool, reduce_all: bool
) -> Meta:
    require(x.shape)
    axes_of(axis, len(x.shape))
    return reduced(env, x, None if reduce_all else axis, keepdim)


@dynamic_op("norm", FLOATS)
def normalised(
    env: ShapeEnv, x: Meta, axis: int, epsilon: float, is_test: Literal[False]
) -> tuple[Meta, Meta]:
    """Shape rule of the op under `weight_norm`, which gives x over its norms and those norms."""
    return x, reduced(env, x, axis_of(axis, len(x.shape)), True)


@dynamic_op("renorm", FLOATS)
def renorm(env: ShapeEnv, x: Meta, order: float, axis: int, max_norm: float) -> Meta:
    axis_of(axis, len(x.shape))
    return x


@dynamic_op("std var", (), saves="inputs output")
def moment(
    env: ShapeEnv, x: Meta, axis: AxesArgument, keepdim: bool, unbiased: object, correction: float
) -> Meta:
    """Shape rule of the ops that `paddle.std` and `paddle.var` call in Paddle's CUDA builds."""
    return reduced(env, x, axis, keepdim)


@dynamic_op("nansum", ())
def nansum(env: ShapeEnv, x: Meta, axis: AxesArgument, dtype: object, keepdim: bool) -> Meta:
    return total(env, x, axis, dtype, keepdim)


@dynamic_op("reduce_as", NUMBERS, gradient="x")
def reduce_as(env: ShapeEnv, x: Meta, target: Meta) -> Meta:
    env.expect(x.dtype in FLOATS)
    env.broadcast_to(target.shape, x.shape)
    return shaped(x, target.shape)


@dynamic_op("median nanmedian", FLOATS, saves="inputs outputs")
def median(
    env: ShapeEnv, x: Meta, axis: list[int], keepdim: bool, mode: Literal["avg", "min"]
) -> tuple[Meta, Meta]:
    """Shape rule of `median`. The mode "avg" gives the positions of both middle elements."""
    require(x.shape)
    values = reduced(env, x, axis, keepdim)
    return values, shaped(x, (*values.shape, *[2] * (mode == "avg")), "int64")


@dynamic_op("mode", NUMBERS, saves="inputs outputs")
def most_common(env: ShapeEnv, x: Meta, axis: int, keepdim: bool) -> tuple[Meta, Meta]:
    values = reduced(env, x, axis_of(axis, len(x.shape)), keepdim)
    return values, values._replace(dtype="int64")


@dynamic_op("kthvalue", NUMBERS, saves="inputs outputs")
def kthvalue(env: ShapeEnv, x: Meta, k: Size, axis: int, keepdim: bool) -> tuple[Meta, Meta]:
    require(env.holds("ge", k, 1) and env.holds("le", k, x.shape[axis_of(axis, len(x.shape))]))
    return most_common(env, x, axis, keepdim)


@dynamic_op("histogram", NUMBERS, gradient="", fallible=True)
def histogram(
    env: ShapeEnv,
    x: Meta,
    weight: Meta | None,
    bins: Size,
    low: Number,
    high: Number,
    density: bool,
) -> Meta:
    env.expect(weight is None)
    return shaped(x, (bins,), "float32" if weight or density else "int64")


@dynamic_op("accuracy", FLOATS, gradient="", fallible=True)
def accuracy(env: ShapeEnv, x: Meta, indices: Meta, label: Meta) -> tuple[Meta, Meta, Meta]:
    """Shape rule of `accuracy`, which gives the share of hits, the hits and the rows."""
    require(len(x.shape) == 2)
    return shaped(x, (), "float32"), shaped(x, (), "int32"), shaped(x, (), "int32")


@dynamic_op("spectral_norm", FLOATS, gradient="x")
def spectral_norm(
    env: ShapeEnv, x: Meta, u: Meta, v: Meta, axis: Literal[0, 1], iterations: int, epsilon: float
) -> Meta:
    require(2 <= len(x.shape) <= 5 and iterations >= 0)
    env.expect_alike(x, u, v)
    env.same_shape(u.shape, (x.shape[axis],))
    env.same_shape(v.shape, (product(replaced(x.shape, axis)),))
    return x
