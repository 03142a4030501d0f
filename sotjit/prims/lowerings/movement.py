"""Lowerings of the ops that create or move elements without arithmetic on them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sotjit.graph import sizes
from sotjit.graph.dtypes import FLOATS, STORED
from sotjit.graph.ir import Meta, leaves
from sotjit.graph.ops.reductions import AxesArgument
from sotjit.graph.sizes import Number, Size, Sym
from sotjit.prims import build as p
from sotjit.prims.attributes import Box
from sotjit.prims.build import Expr, Operand
from sotjit.prims.lowerings.indexing import outside
from sotjit.prims.lowerings.registry import axes_of, lowers

# Making tensors


@lowers("full full_like fill")
def full(value: Operand, out: Meta) -> Expr:
    if isinstance(value, Expr):
        return p.broadcast(p.cast(p.reshape(p.detach(value), ()), out.dtype), out.shape)
    return p.const(value, out.dtype, out.shape)


@lowers("zeros ones empty zeros_like ones_like empty_like")
def filled(name: str, out: Meta) -> Expr:
    return p.const(int(name.startswith("ones")), out.dtype, out.shape)


@lowers("eye")
def eye(out: Meta) -> Expr:
    return p.cast(p.iota(out.shape, 0).equals(p.iota(out.shape, 1)), out.dtype)


@lowers("linspace", FLOATS)
def linspace(start: Expr, stop: Expr, out: Meta) -> Expr:
    """Lower `linspace` as Paddle computes it: in float64, each half from its nearer end."""
    first, last = (p.cast(p.cast(p.reshape(x, (1,)), out.dtype), "float64") for x in (start, stop))
    (count,) = out.shape
    if count == 1:
        return p.cast(first, out.dtype)
    at, steps = p.cast(p.iota(out.shape, 0), "float64"), p.const(count - 1, "float64")
    step = (last - first) / steps
    line = p.where(at < count // 2, first + step * at, last - step * (steps - at))
    if sizes.bounds(count)[0] < 2:  # A symbol, which may be 1 in some call.
        line = p.where(steps.equals(0), first, line)
    return p.cast(line, out.dtype)


@lowers("arange")
def arange(start: Operand, step: Operand, out: Meta) -> Expr:
    first, stride = (full(x, out._replace(shape=())) for x in (start, step))
    if out.dtype in FLOATS:  # Paddle adds the step again and again, which rounds each time.
        return p.scan(p.where(p.iota(out.shape, 0).equals(0), first, stride), 0)
    return first + p.cast(p.iota(out.shape, 0), out.dtype) * stride


@lowers("to_tensor")
def to_tensor(data: Any, out: Meta) -> Expr:
    numbers = list(leaves(data))
    if any(isinstance(number, Sym) for number in numbers):
        p.require(len(numbers) <= 16)
        return p.concat([p.const(number, out.dtype, (1,)) for number in numbers], 0)
    contents = np.asarray(data)
    p.require(contents.dtype.kind in "bif" and (contents.dtype.kind != "f" or out.dtype in FLOATS))
    with np.errstate(over="ignore"):
        return p.array(contents.astype(out.dtype))


@lowers("shape64")
def shape(x: Expr, out: Meta) -> Expr:
    return to_tensor(list(x.shape), out)


@lowers("numel")
def numel(x: Expr) -> Expr:
    return p.const(math.prod(x.shape), "int64")


@lowers("one_hot")
def one_hot(x: Expr, out: Meta) -> Expr:
    labels = p.reshape(p.cast(x, "int64"), (*x.shape, 1))
    hot = p.cast(p.iota(out.shape, -1).equals(labels), out.dtype)
    return p.checked(hot, outside(labels, out.shape[-1]))


@lowers("tril triu")
def triangle(x: Expr, diagonal: Size, name: str) -> Expr:
    column, limit = p.iota(x.shape, -1), p.iota(x.shape, -2) + diagonal
    return p.where(column <= limit if name == "tril" else column >= limit, x, 0)


# Rearranging


@lowers("reshape view_shape flatten squeeze unsqueeze assign clone contiguous detach", STORED)
def same_elements(x: Expr) -> Expr:
    p.require(isinstance(x, Expr))
    return x


@lowers("transpose", STORED)
def transpose(x: Expr, perm: Sequence[int]) -> Expr:
    return p.permute(x, perm)


@lowers("diagonal")
def diagonal(x: Expr, offset: int, axis1: int, axis2: int, out: Meta) -> Expr:
    pair = axes_of([axis1, axis2], x.rank)
    x = p.permute(x, [axis for axis in range(x.rank) if axis not in pair] + pair)
    *others, rows, columns = x.shape
    p.require(isinstance(columns, int))
    start = offset if offset >= 0 else -offset * columns
    return p.narrow(p.reshape(x, (*others, rows * columns)), -1, start, out.shape[-1], columns + 1)


@lowers("expand expand_as", STORED)
def expand(x: Expr, out: Meta) -> Expr:
    return p.broadcast(x, out.shape)


@lowers("tile")
def tile(x: Expr, out: Meta) -> Expr:
    lengths = (1,) * (len(out.shape) - x.rank) + x.shape
    spaced = p.reshape(x, [n for length in lengths for n in (1, length)])
    pairs = zip(out.shape, lengths)
    return p.broadcast(spaced, tuple(n for whole, part in pairs for n in (whole // part, part)))


@lowers("repeat_interleave")
def repeat_interleave(x: Expr, repeats: Size, axis: int) -> Expr:
    spaced = p.reshape(x, p.resized(x.shape, axis, x.shape[axis], 1))
    return p.broadcast(spaced, p.resized(x.shape, axis, x.shape[axis], repeats))


@lowers("meshgrid")
def meshgrid(xs: list[Expr], out: Meta) -> list[Expr]:
    lines = (p.resized((1,) * len(xs), axis, n) for axis, n in enumerate(out.shape))
    return [p.broadcast(p.reshape(x, line), out.shape) for x, line in zip(xs, lines)]


@lowers("pixel_shuffle")
def pixel_shuffle(x: Expr, factor: int, data_format: str, out: Meta) -> Expr:
    axis = 1 if data_format == "NCHW" else 3
    split = p.reshape(x, p.resized(x.shape, axis, out.shape[axis], factor, factor))
    return p.permute(split, (0, 1, 4, 2, 5, 3))


@lowers("pixel_unshuffle")
def pixel_unshuffle(x: Expr, factor: int, data_format: str, out: Meta) -> Expr:
    if data_format == "NCHW":
        split = (*x.shape[:2], out.shape[2], factor, out.shape[3], factor)
        return p.permute(p.reshape(x, split), (0, 1, 3, 5, 2, 4))
    split = (x.shape[0], out.shape[1], factor, out.shape[2], factor, x.shape[3])
    return p.permute(p.reshape(x, split), (0, 1, 3, 5, 2, 4))


@lowers("channel_shuffle")
def channel_shuffle(x: Expr, groups: int, data_format: str) -> Expr:
    axis = 1 if data_format == "NCHW" else 3
    split = p.reshape(x, p.resized(x.shape, axis, groups, x.shape[axis] // groups))
    return p.move_axis(split, axis, axis + 1)


@lowers("flip")
def flip(x: Expr, axis: AxesArgument) -> Expr:
    p.require(axis)
    for each in sorted(set(axes_of(axis, x.rank))):
        x = p.narrow(x, each, x.shape[each] - 1, x.shape[each], -1)
    return x


@lowers("roll")
def roll(x: Expr, shifts: Size | list[Size], axis: AxesArgument) -> Expr:
    if axis is None or axis == []:
        x, axis = p.reshape(x, (math.prod(x.shape),)), 0
    for shift, each in zip(leaves(shifts), axes_of(axis, x.rank)):
        moved = shift % x.shape[each]
        kept = x.shape[each] - moved
        x = p.concat([p.narrow(x, each, kept, moved), p.narrow(x, each, 0, kept)], each)
    return x


@lowers("concat", STORED)
def concat(xs: list[Expr], axis: int, out: Meta) -> Expr:
    p.require(isinstance(axis, int) and len({(x.dtype, x.rank) for x in xs}) == 1)
    whole = p.concat(xs, axis)
    if whole in xs or whole.rank != len(out.shape):
        return whole
    # The parts' sizes may be other expressions than the result's, which would need a reshape.
    return Expr(whole.prim, whole.args, out.shape, whole.dtype, whole.attrs)


@lowers("write_part", STORED)
def write_part(x: Expr, value: Expr, axis: int, start: Size) -> Expr:
    return p.overwrite(x, value, Box.along(x.rank, axis, start))


@lowers("first_part", STORED)
def first_part(x: Expr, out: Meta) -> Expr:
    return p.take(x, Box.along(x.rank), out.shape)


@lowers("stack", STORED)
def stack(xs: list[Expr], axis: int) -> Expr:
    p.require(isinstance(axis, int) and len({x.dtype for x in xs}) == 1)
    return p.stack(xs, axis)


@lowers("split split_with_num", STORED)
def split(x: Expr, axis: int, outs: list[Meta]) -> list[Expr]:
    # For a negative axis, which `paddle.split` never passes on, the kernel cuts the flat data.
    p.require(isinstance(axis, int) and axis >= 0)
    parts, start = [], 0
    for out in outs:
        parts.append(p.narrow(x, axis, start, out.shape[axis]))
        start += out.shape[axis]
    return parts


@lowers("unbind unstack", STORED)
def unbind(x: Expr, axis: int, outs: list[Meta]) -> list[Expr]:
    return [p.narrow(x, axis, index, 1) for index in range(len(outs))]


@lowers("pad")
def pad(x: Expr, paddings: Sequence[Size], value: Number, out: Meta) -> Expr:
    box = Box(tuple(paddings[::2]), (1,) * x.rank)
    return p.overwrite(p.const(value, x.dtype, out.shape), x, box)


@lowers("pad3d")
def pad3d(
    x: Expr, paddings: Sequence[Size], mode: str, value: Number, data_format: str, out: Meta
) -> Expr:
    pairs = [*paddings[4:6], *paddings[2:4], *paddings[0:2]]
    pairs = [0, 0, 0, 0, *pairs] if data_format == "NCDHW" else [0, 0, *pairs, 0, 0]
    if mode == "constant":
        return pad(x, pairs, value, out)
    p.require(all(isinstance(amount, int) and amount >= 0 for amount in pairs))
    for axis, (before, after) in enumerate(zip(pairs[::2], pairs[1::2])):
        last = x.shape[axis] - 1
        if mode == "reflect":
            ends = p.narrow(x, axis, before, before, -1), p.narrow(x, axis, last - 1, after, -1)
        elif mode == "circular":
            ends = p.narrow(x, axis, last + 1 - before, before), p.narrow(x, axis, 0, after)
        else:
            ends = p.narrow(x, axis, 0, before, 0), p.narrow(x, axis, last, after, 0)
        x = p.concat([ends[0], x, ends[1]], axis)
    return x
