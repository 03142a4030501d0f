"""Lowerings of the ops that read elements by index."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from sotjit.graph import sizes
from sotjit.graph.dtypes import INTEGERS, STORED
from sotjit.graph.ir import Meta
from sotjit.graph.sizes import Size
from sotjit.prims import build as p
from sotjit.prims.attributes import Box
from sotjit.prims.build import Expr, ExprShape
from sotjit.prims.lowerings.registry import axes_of, lowers


def outside(index: Expr, length: Size) -> Expr:
    """A mask of the indices that are not in `range(length)`."""
    return (index < 0) | (index >= p.size(length, index.dtype, index.shape))


def _from_front(position: Size, length: Size) -> Size:
    """Convert a position that may be negative, counting from the end, to one from the front."""
    p.require(type(sizes.hint(position)) is int)
    return position + length * sizes.apply("int", sizes.apply("lt", position, 0))


def _clamped(number: Size, low: Size, high: Size) -> Size:
    return sizes.apply("min", sizes.apply("max", number, low), high)


def select(
    shape: ExprShape, index: Any, result: ExprShape | None
) -> tuple[Box, ExprShape, ExprShape]:
    """Resolve an index of numbers and slices against a shape.

    Returns the selected box, its shape at the original rank, and its shape after the index has
    added and dropped axes. `result` is that last shape, if it is already known.
    """
    items = list(index) if isinstance(index, tuple) else [index]
    named = sum(item is not None and item is not Ellipsis for item in items)
    at = next((i for i, item in enumerate(items) if item is Ellipsis), len(items))
    items[at : at + 1] = [slice(None)] * (len(shape) - named)
    starts: list[Size] = []
    steps, lengths = [], []
    final: list[Size] = []
    for item in items:
        if item is None:
            final.append(1)
            continue
        n = shape[len(starts)]
        if isinstance(item, slice):
            step = 1 if item.step is None else item.step
            p.require(type(step) is int and (step > 0 or item.start is item.stop is None))
            start = 0 if item.start is None else _clamped(_from_front(item.start, n), 0, n)
            stop = n if item.stop is None else _clamped(_from_front(item.stop, n), start, n)
            length = result[len(final)] if result else (stop - start + abs(step) - 1) // abs(step)
            start = start if step > 0 else n - 1
            final.append(length)
        else:
            start, step, length = _clamped(_from_front(item, n), 0, n - 1), 1, 1
        starts.append(start)
        steps.append(step)
        lengths.append(length)
    return Box(tuple(starts), tuple(steps)), tuple(lengths), tuple(final)


def _pick(x: Expr, index: Expr, axis: int, wrap: bool = True) -> Expr:
    """Gather along an axis, with a bounds check. `wrap` allows negative indices."""
    p.require(index.dtype in INTEGERS)
    if wrap:
        index = p.where(index < 0, index + p.size(x.shape[axis], index.dtype, index.shape), index)
    return p.checked(p.gather(x, index, axis), outside(index, x.shape[axis]))


def pick_slices(x: Expr, index: Expr, axis: int, wrap: bool = True) -> Expr:
    flat = p.resized((1,) * x.rank, axis, math.prod(index.shape))
    return _pick(x, p.reshape(index, flat), axis, wrap)


@lowers("getitem", STORED)
def getitem(x: Expr, index: Any | Expr, out: Meta) -> Expr:
    items = index if isinstance(index, tuple) else (index,)
    *before, last = items or (Ellipsis,)
    if isinstance(last, Expr) and all(item == slice(None) for item in before):
        return pick_slices(x, last, len(before))
    box, lengths, _ = select(x.shape, items, out.shape)
    return p.take(x, box, lengths)


@lowers("slice", STORED)
def slice_axes(
    x: Expr, axes: Sequence[int], starts: Sequence[Size], decrease_axis: Sequence[int], out: Meta
) -> Expr:
    dropped, lengths = [axis % x.rank for axis in decrease_axis], iter(out.shape)
    shape = tuple(1 if axis in dropped else next(lengths) for axis in range(x.rank))
    first: list[Size] = [0] * x.rank
    for axis, start in zip(axes, starts):
        first[axis] = _clamped(_from_front(start, x.shape[axis]), 0, x.shape[axis] - shape[axis])
    return p.take(x, Box(tuple(first), (1,) * x.rank), shape)


def slices_along(axes: Sequence[int], rank: int, *bounds: Sequence[Size]) -> tuple[slice, ...]:
    keys = dict(zip(axes_of(axes, rank), map(slice, *bounds)))
    return tuple(keys.get(axis, slice(None)) for axis in range(rank))


@lowers("strided_slice")
def strided_slice(
    x: Expr,
    axes: Sequence[int],
    starts: Sequence[Size],
    ends: Sequence[Size],
    strides: Sequence[int],
    out: Meta,
) -> Expr:
    return getitem(x, slices_along(axes, x.rank, starts, ends, strides), out)


@lowers("gather index_select", STORED)
def gather(x: Expr, index: Expr, axis: int) -> Expr:
    p.require(isinstance(axis, int))
    return pick_slices(x, index, axis)


@lowers("take_along_axis")
def take_along_axis(x: Expr, index: Expr, axis: int) -> Expr:
    others = p.resized(index.shape, axis, x.shape[axis])
    return _pick(p.take(x, Box.along(x.rank), others), index, axis)


@lowers("index_sample")
def index_sample(x: Expr, index: Expr) -> Expr:
    return _pick(x, index, 1, wrap=False)


def checked_index(index: Expr, length: Size, wrap: bool = True) -> Expr:
    """The indices as int64, with a bounds check. `wrap` allows negative ones, from the end."""
    p.require(index.dtype in INTEGERS)
    index = p.cast(index, "int64")
    if wrap:
        index = p.where(index < 0, index + p.size(length, "int64", index.shape), index)
    return p.checked(index, outside(index, length))


def flat_index(indices: Sequence[Expr], lengths: ExprShape) -> Expr:
    """Join one index tensor for each of some adjacent axes into one for their merged axis."""
    flat = checked_index(indices[0], lengths[0])
    for index, length in zip(indices[1:], lengths[1:]):
        flat = flat * p.size(length, "int64") + checked_index(index, length)
    return flat


def as_rows(x: Expr, index: Expr) -> tuple[Expr, Expr]:
    """Resolve an index whose last axis has coordinates in the leading axes of `x`.

    Returns `x` as a matrix with those axes merged, and a column with the numbers of its rows.
    """
    depth = index.shape[-1]
    if not isinstance(depth, int):
        raise p.NotLowerable
    rows = flat_index([p.narrow(index, -1, axis, 1) for axis in range(depth)], x.shape)
    matrix = p.reshape(x, (math.prod(x.shape[:depth]), math.prod(x.shape[depth:])))
    return matrix, p.reshape(rows, (math.prod(rows.shape), 1))


@lowers("gather_nd")
def gather_nd(x: Expr, index: Expr) -> Expr:
    return p.gather(*as_rows(x, index), 0)
