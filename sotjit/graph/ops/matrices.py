"""Products of vectors and matrices other than `matmul`, and the ops on a matrix's diagonal."""

from __future__ import annotations

import functools

from sotjit.graph.dtypes import DTYPES, FLOATS, INTEGERS, NUMBERS
from sotjit.graph.ir import Meta
from sotjit.graph.ops.movement import diagonal
from sotjit.graph.ops.products import bmm, matmul
from sotjit.graph.ops.registry import dynamic_op
from sotjit.graph.ops.shape_env import ShapeEnv, axes_of, axis_of, require, shaped
from sotjit.graph.sizes import Number

ANY_AXIS = 9  # The `axis` of `cross` that stands for the first one of size 3.


@dynamic_op("dot", NUMBERS, keywords="tensor=y")
def dot(env: ShapeEnv, x: Meta, y: Meta) -> Meta:
    require(len(x.shape) in (1, 2))
    env.expect_alike(x, y)
    return shaped(x, env.same_shape(x.shape, y.shape)[:-1])


@dynamic_op("mv", FLOATS)
def mv(env: ShapeEnv, x: Meta, y: Meta) -> Meta:
    require(len(x.shape) == 2 and len(y.shape) == 1)
    return matmul(env, x, y)


@dynamic_op("addmm", FLOATS)
def addmm(env: ShapeEnv, base: Meta, x: Meta, y: Meta, beta: Number, alpha: Number) -> Meta:
    require(len(x.shape) == len(y.shape) == 2 and len(base.shape) in (1, 2))
    env.expect_alike(base, x)
    result = matmul(env, x, y)
    env.broadcast_to(base.shape, result.shape)
    return result


@dynamic_op("baddbmm", FLOATS)
def baddbmm(env: ShapeEnv, base: Meta, x: Meta, y: Meta, beta: Number, alpha: Number) -> Meta:
    require(len(base.shape) == 3)
    env.expect_alike(base, x)
    result = bmm(env, x, y)
    env.broadcast_to(base.shape, result.shape)
    return result


@dynamic_op("multi_dot", FLOATS)
def multi_dot(env: ShapeEnv, xs: list[Meta]) -> Meta:
    require(len(xs) >= 2 and all(len(x.shape) == 2 for x in xs[1:-1]))
    require(len(xs[0].shape) <= 2 and len(xs[-1].shape) <= 2)
    return functools.reduce(functools.partial(matmul, env), xs)


@dynamic_op("bilinear", FLOATS, saves="x y weight")
def bilinear(env: ShapeEnv, x: Meta, y: Meta, weight: Meta, bias: Meta | None) -> Meta:
    require(len(x.shape) == len(y.shape) == 2 and len(weight.shape) == 3)
    env.expect_alike(x, y, weight, bias)
    env.same_shape(weight.shape[1:], (x.shape[1], y.shape[1]))
    if bias:
        env.same_shape(bias.shape, (1, weight.shape[0]))
    return shaped(x, (env.same(x.shape[0], y.shape[0]), weight.shape[0]))


@dynamic_op("kron", NUMBERS)
def kron(env: ShapeEnv, x: Meta, y: Meta) -> Meta:
    env.expect_alike(x, y)
    rank = max(len(x.shape), len(y.shape))
    left, right = ((1,) * (rank - len(each.shape)) + each.shape for each in (x, y))
    return shaped(x, (a * b for a, b in zip(left, right)))


@dynamic_op("cross", NUMBERS)
def cross(env: ShapeEnv, x: Meta, y: Meta, axis: int) -> Meta:
    env.expect_alike(x, y)
    shape = list(env.same_shape(x.shape, y.shape))
    axes = range(len(shape)) if axis == ANY_AXIS else [axis_of(axis, len(shape))]
    found = next((each for each in axes if env.holds("eq", shape[each], 3)), None)
    require(found is not None)
    return shaped(x, (3 if at == found else size for at, size in enumerate(shape)))


@dynamic_op("trace", NUMBERS, saves="")
def trace(env: ShapeEnv, x: Meta, offset: int, axis1: int, axis2: int) -> Meta:
    *others, length = diagonal(env, x, offset, axis1, axis2).shape
    require(env.holds("ge", length, 1))
    return shaped(x, others)


@dynamic_op("diag", NUMBERS, saves="")
def diag(env: ShapeEnv, x: Meta, offset: int, padding: float) -> Meta:
    require(len(x.shape) in (1, 2))
    return diagonal(env, x, offset) if len(x.shape) == 2 else diag_embed(env, x, offset, 0, 1)


@dynamic_op("diag_embed", NUMBERS, gradient="")
def diag_embed(env: ShapeEnv, x: Meta, offset: int, axis1: int, axis2: int) -> Meta:
    require(x.shape)
    shape = list(x.shape[:-1])
    for axis in sorted(axes_of([axis1, axis2], len(x.shape) + 1)):
        shape.insert(axis, x.shape[-1] + abs(offset))
    return shaped(x, shape)


@dynamic_op("fill_diagonal", DTYPES, saves="")
def fill_diagonal(env: ShapeEnv, x: Meta, value: float, offset: int, wrap: bool) -> Meta:
    require(len(x.shape) == 2)
    return x


@dynamic_op("fill_diagonal_tensor", DTYPES, saves="", gradient="x")
def fill_diagonal_tensor(
    env: ShapeEnv, x: Meta, y: Meta, offset: int, axis1: int, axis2: int
) -> Meta:
    env.expect_alike(x, y)
    *others, length = diagonal(env, x, offset, axis1, axis2).shape
    env.same_shape(y.shape, (*(others or [1]), length))
    return x


@dynamic_op("tril_indices", INTEGERS, gradient="")
def tril_indices(
    env: ShapeEnv, rows: int, columns: int, offset: int, dtype: object, place: object
) -> Meta:
    require(rows > 0 and columns > 0)
    count = sum(min(max(row + offset + 1, 0), columns) for row in range(rows))
    return env.new([2, count], dtype, place)


@dynamic_op("triu_indices", INTEGERS, gradient="")
def triu_indices(
    env: ShapeEnv, rows: int, columns: int, offset: int, dtype: object, place: object
) -> Meta:
    return tril_indices(env, columns, rows, -offset, dtype, place)
