"""Lowerings of the rarer ops that copy elements to other places, or pick among them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sotjit.graph import sizes
from sotjit.graph.dtypes import FLOATS, INTEGERS, NUMBERS
from sotjit.graph.ir import Meta
from sotjit.graph.sizes import Size
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Box
from sotjit.prims.build import Expr
from sotjit.prims.lowerings.indexing import outside
from sotjit.prims.lowerings.registry import lowers


@lowers("broadcast_tensors")
def broadcast_tensors(xs: list[Expr], out: Meta) -> list[Expr]:
    return [p.broadcast(x, out.shape) for x in xs]


@lowers("reduce_as", FLOATS)
def reduce_as(x: Expr, target: Expr) -> Expr:
    kept = (1,) * (x.rank - target.rank) + target.shape
    return p.reduce(prims.SUM, x, [axis for axis, size in enumerate(kept) if size == 1])


@lowers("crop", FLOATS)
def crop(x: Expr, offsets: Sequence[Size], out: Meta) -> Expr:
    return p.take(x, Box(tuple(offsets), (1,) * x.rank), out.shape)


@lowers("multiplex", NUMBERS)
def multiplex(xs: list[Expr], index: Expr) -> Expr:
    result = xs[0]
    index = p.reshape(p.cast(index, "int64"), (index.shape[0], *[1] * (result.rank - 1)))
    for number, x in enumerate(xs[1:], 1):
        result = p.where(index.equals(number), x, result)
    return p.checked(result, outside(index, len(xs)))


@lowers("maxout", FLOATS)
def maxout(x: Expr, groups: int, axis: int, out: Meta) -> Expr:
    """Lower `maxout`. As in Paddle, a NaN hides the elements before it in its group."""
    parts = [p.narrow(x, axis, k, out.shape[axis], groups) for k in range(groups)]
    result = p.const(float(np.finfo("float32").min), x.dtype, out.shape)
    for part in parts:
        result = p.where(result > part, result, part)

    def gradient(g: Expr) -> list[Expr]:
        shares = []
        for part in parts:  # The first of the largest gets all.
            shares.append(p.where(part.equals(result), g, 0))
            g = p.where(part.equals(result), 0, g)
        return shares

    return p.custom(result, parts, gradient)


@lowers("temporal_shift", FLOATS)
def temporal_shift(x: Expr, frames: int, ratio: float, data_format: str) -> Expr:
    axis = data_format.index("C") + 1
    x = p.reshape(x, (x.shape[0] // frames, frames, *x.shape[1:]))
    if not isinstance(channels := x.shape[axis], int):
        raise p.NotLowerable
    early, late = (int(np.float32(channels * k) * np.float32(ratio)) for k in (1, 2))
    parts = [(p.const(0, x.dtype, x.shape), Box.along(x.rank))]
    for first, stop, shift in ((0, early, 1), (early, late, -1), (late, channels, 0)):
        if first < stop and abs(shift) < frames:
            part = p.narrow(x, axis, first, stop - first)
            starts = p.resized((0, max(shift, 0), 0, 0, 0), axis, first)
            part = p.narrow(part, 1, max(-shift, 0), frames - abs(shift))
            parts.append((part, Box(starts, (1,) * x.rank)))
    return p.assemble(x.shape, parts, "over")


@lowers("affine_grid", FLOATS)
def affine_grid(x: Expr, align_corners: bool, out: Meta) -> Expr:
    batch, *sides, count = out.shape
    p.require(all(sizes.bounds(size)[0] > 1 for size in sides))
    column = lambda k: p.reshape(p.narrow(x, 2, k, 1), (batch, *[1] * len(sides), count))
    result = column(count)
    for k, size in enumerate(sides[::-1]):
        last = p.const(size - 1, x.dtype)
        reach = 1 if align_corners else last / (last + 1)
        steps = p.cast(p.iota((size, *[1] * (k + 1)), 0), x.dtype)
        result = result + (steps * (2 * reach / last) - reach) * column(k)
    return result


@lowers("shard_index", INTEGERS)
def shard_index(x: Expr, count: int, shards: int, shard: int, other: int) -> Expr:
    width = -(-count // shards)
    local = x - shard * width
    return p.checked(p.where(outside(local, width), other, local), outside(x, count))


@lowers("sequence_mask")
def sequence_mask(x: Expr, out: Meta) -> Expr:
    p.require(x.dtype in INTEGERS)
    return p.cast(p.iota(out.shape, -1) < p.reshape(p.cast(x, "int64"), (*x.shape, 1)), out.dtype)
