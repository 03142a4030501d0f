"""The rarer ops that copy elements to other places, or pick among them."""

from __future__ import annotations

from typing import Literal

from sotjit.graph.dtypes import DTYPES, FLOATS, INTEGERS, NUMBERS
from sotjit.graph.ir import Meta
from sotjit.graph.ops.registry import dynamic_op
from sotjit.graph.ops.shape_env import ShapeEnv, axis_of, replaced, require, shaped
from sotjit.graph.schema import View
from sotjit.graph.sizes import Number, Size


@dynamic_op("broadcast_tensors", DTYPES, saves="")
def broadcast_tensors(env: ShapeEnv, xs: list[Meta]) -> list[Meta]:
    require(xs)
    env.expect_alike(*xs)
    shape = env.broadcast(*(x.shape for x in xs))
    env.expect(0 < len(shape) <= 5)
    return [shaped(x, shape) for x in xs]


@dynamic_op("crop", FLOATS)
def crop(env: ShapeEnv, x: Meta, shape: list[Size], offsets: list[Size]) -> Meta:
    require(len(shape) == len(offsets) == len(x.shape) > 0)
    lengths = []
    for whole, start, length in zip(x.shape, offsets, shape):
        lengths.append(whole - start if env.holds("eq", length, -1) else length)
        require(env.holds("ge", start, 0) and env.holds("ge", lengths[-1], 1))
        require(env.holds("le", start + lengths[-1], whole))
    return shaped(x, lengths)


@dynamic_op("multiplex", NUMBERS, fallible=True, gradient="xs")
def multiplex(env: ShapeEnv, xs: list[Meta], index: Meta) -> Meta:
    require(len(xs) >= 2 and len(xs[0].shape) >= 2)
    shape = env.same_shape(*(x.shape for x in xs))
    env.same_shape(index.shape, (shape[0], 1))
    env.expect_alike(*xs)
    env.expect(index.dtype == "int32")
    return shaped(xs[0], shape)


@dynamic_op("maxout", FLOATS, saves="inputs output")
def maxout(env: ShapeEnv, x: Meta, groups: int, axis: Literal[1, 3, -1]) -> Meta:
    require(len(x.shape) == 4 and groups > 1)
    channels = env.specialise(x.shape[axis])
    require(channels % groups == 0)
    return shaped(x, replaced(x.shape, axis, channels // groups))


@dynamic_op("temporal_shift", FLOATS, saves="")
def temporal_shift(
    env: ShapeEnv, x: Meta, frames: int, ratio: float, data_format: Literal["NCHW", "NHWC"]
) -> Meta:
    require(len(x.shape) == 4 and frames > 0 and 0 < ratio < 0.5)
    require(env.holds("eq", x.shape[0] % frames, 0))
    return x


@dynamic_op("affine_grid", FLOATS, saves="")
def affine_grid(env: ShapeEnv, x: Meta, shape: list[Size], align_corners: bool) -> Meta:
    require(len(shape) in (4, 5) and all(env.holds("ge", size, 1) for size in shape))
    sides = shape[2:]
    batch, *_ = env.same_shape(x.shape, (shape[0], len(sides), len(sides) + 1))
    return shaped(x, (batch, *sides, len(sides)))


@dynamic_op("gather_tree", INTEGERS, gradient="", fallible=True)
def gather_tree(env: ShapeEnv, x: Meta, parents: Meta) -> Meta:
    require(len(x.shape) == 3)
    env.expect_alike(x, parents)
    return shaped(x, env.same_shape(x.shape, parents.shape))


@dynamic_op("shard_index", INTEGERS, gradient="", fallible=True)
def shard_index(env: ShapeEnv, x: Meta, count: int, shards: int, shard: int, other: int) -> Meta:
    require(len(x.shape) >= 2 and count > 0 and 0 <= shard < shards)
    env.same(x.shape[-1], 1)
    return x


@dynamic_op("tensor_unfold", DTYPES, view=View.STRIDED)
def windows(env: ShapeEnv, x: Meta, axis: int, size: Size, step: int) -> Meta:
    length = x.shape[axis_of(axis, len(x.shape))]
    require(step > 0 and env.holds("ge", size, 1) and env.holds("le", size, length))
    return shaped(x, (*replaced(x.shape, axis, (length - size) // step + 1), size))


@dynamic_op("npu_identity", (), fallible=True)
def npu_identity(env: ShapeEnv, x: Meta, layout: int) -> Meta:
    return x


@dynamic_op("set_value", (), fallible=True, saves="")
def set_numbers(
    env: ShapeEnv,
    x: Meta,
    starts: list[Size],
    ends: list[Size],
    steps: list[int],
    axes: list[int],
    dropped: list[int],
    added: list[int],
    shape: list[int],
    values: list[Number | bool],
) -> Meta:
    return x


@dynamic_op("embedding_with_scaled_gradient", (), fallible=True, gradient="weight")
def scaled_embedding(env: ShapeEnv, x: Meta, weight: Meta, padding: int) -> Meta:
    return shaped(weight, (*x.shape, *weight.shape[1:]))
