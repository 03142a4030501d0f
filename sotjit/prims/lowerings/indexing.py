"""Lowerings of the ops that read or write elements by index."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import EllipsisType
from typing import Any

from sotjit.graph import sizes
from sotjit.graph.dtypes import INTEGERS, NARROW, NUMBERS, STORED
from sotjit.graph.ir import Meta
from sotjit.graph.ops.indexing import leading_numbers
from sotjit.graph.sizes import Size
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Box, IndexUpdate
from sotjit.prims.build import Expr, ExprShape, Operand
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


def _select(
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
    box, lengths, _ = _select(x.shape, items, out.shape)
    return p.take(x, box, lengths)


def _checked_index(index: Expr, length: Size) -> Expr:
    """Wrap negative indices, and check their bounds before any write that uses them."""
    p.require(index.dtype in INTEGERS)
    index = p.cast(index, "int64")
    index = p.where(index < 0, index + p.size(length, "int64", index.shape), index)
    return p.checked(index, outside(index, length))


def _update(x: Expr, elements: Expr, index: Expr, axis: int, adds: bool) -> Expr:
    p.require(not (x.tracked or elements.tracked) and elements.dtype == x.dtype)
    p.require(not adds or x.dtype in NUMBERS)
    args = x, elements, p.broadcast(index, elements.shape)
    return Expr(prims.INDEX_UPDATE, args, x.shape, x.dtype, IndexUpdate(axis, adds))


def _update_by_tensors(x: Expr, keys: Sequence[Any], value: Expr, adds: bool) -> Expr:
    """Lower `x[keys] = value`, or `+=` with `adds`, where some keys are index tensors.

    The tensor keys must be adjacent, and any integer keys must come first.
    """
    picks = [key for key in keys if isinstance(key, Expr)]
    basic = [slice(None) if isinstance(key, Expr) else key for key in keys]
    at = next(k for k, key in enumerate(keys) if isinstance(key, Expr))
    p.require(all(isinstance(key, Expr) for key in keys[at : at + len(picks)]))
    others = keys[len(leading_numbers(keys)) :]
    p.require(all(isinstance(key, Expr | slice | EllipsisType) for key in others))
    box, lengths, _ = _select(x.shape, tuple(basic), None)
    first = x.rank - len(keys) + at if any(key is ... for key in keys[:at]) else at
    strides = [math.prod(x.shape[axis + 1 :]) for axis in range(x.rank)]
    picked = p.broadcast_shapes(*(pick.shape for pick in picks))
    own = range(first, first + len(picks))
    shape = (*lengths[:first], *picked, *lengths[own.stop :])
    offsets = p.size(sum(start * stride for start, stride in zip(box.starts, strides)), "int64")
    for axis, stride in enumerate(strides):
        if axis in own:
            positions = _checked_index(picks[axis - first], x.shape[axis])
            positions = p.reshape(positions, positions.shape + (1,) * (x.rank - own.stop))
        else:
            result_axis = axis if axis < first else axis - x.rank
            positions = p.iota(shape, result_axis) * box.steps[axis]
        offsets += positions * p.size(stride, "int64")
    p.require(value.rank <= len(shape))
    elements, flat_offsets = (
        p.reshape(p.broadcast(each, shape), (math.prod(shape),)) for each in (value, offsets)
    )
    return p.reshape(
        _update(p.reshape(x, (math.prod(x.shape),)), elements, flat_offsets, 0, adds), x.shape
    )


def _fill_masked(x: Expr, mask: Expr, value: Operand) -> Expr:
    p.require(not isinstance(value, Expr) and mask.rank and x.shape[: mask.rank] == mask.shape)
    spread = p.reshape(mask, mask.shape + (1,) * (x.rank - mask.rank))
    return p.where(p.broadcast(spread, x.shape), p.const(value, x.dtype, x.shape), x)


@lowers("setitem", STORED)
def setitem(x: Expr, index: Any | Expr, value: Operand) -> Expr:
    if isinstance(value, Expr):
        p.require(value.dtype == x.dtype or {x.dtype, value.dtype}.isdisjoint(NARROW))
    else:
        p.require(x.dtype not in NARROW)
    part = p.cast(value, x.dtype) if isinstance(value, Expr) else p.const(value, x.dtype)
    keys = index if isinstance(index, tuple) else (index,)
    if len(keys) == 1 and isinstance(keys[0], Expr) and keys[0].dtype == "bool":
        return _fill_masked(x, keys[0], value)
    if any(isinstance(key, Expr) for key in keys):
        return _update_by_tensors(x, keys, part, adds=False)
    box, lengths, final = _select(x.shape, index, None)
    p.require(part.rank <= len(final))
    return p.overwrite(x, p.reshape(p.broadcast(part, final), lengths), box)


@lowers("index_put")
def index_put(x: Expr, indices: list[Expr], value: Expr, accumulate: bool) -> Expr:
    return _update_by_tensors(x, indices, value, accumulate)


@lowers("scatter", NUMBERS)
def scatter(x: Expr, index: Expr, updates: Expr, overwrite: bool) -> Expr:
    """Lower `scatter`. Without `overwrite`, the indexed rows are zeroed and then added to."""
    p.require(index.rank and index.shape[0] == updates.shape[0] and index.shape[1:] in ((), (1,)))
    rows = p.reshape(_checked_index(index, x.shape[0]), p.resized((1,) * x.rank, 0, index.shape[0]))
    if not overwrite:
        x = _update(x, p.const(0, x.dtype, updates.shape), rows, 0, adds=False)
    return _update(x, updates, rows, 0, adds=not overwrite)


@lowers("put_along_axis", NUMBERS)
def put_along_axis(
    x: Expr, index: Expr, value: Expr, axis: int, reduce: str, include_self: bool
) -> Expr:
    p.require(reduce in ("assign", "add") and include_self)
    p.require(index.shape == value.shape == p.resized(x.shape, axis, index.shape[axis]))
    return _update(
        x, value, _checked_index(index, x.shape[axis]), axis % x.rank, adds=reduce == "add"
    )


@lowers("slice")
def slice_axes(
    x: Expr, axes: Sequence[int], starts: Sequence[Size], decrease_axis: Sequence[int], out: Meta
) -> Expr:
    dropped, lengths = [axis % x.rank for axis in decrease_axis], iter(out.shape)
    shape = tuple(1 if axis in dropped else next(lengths) for axis in range(x.rank))
    first: list[Size] = [0] * x.rank
    for axis, start in zip(axes, starts):
        first[axis] = _clamped(_from_front(start, x.shape[axis]), 0, x.shape[axis] - shape[axis])
    return p.take(x, Box(tuple(first), (1,) * x.rank), shape)


def _along(axes: Sequence[int], rank: int, *bounds: Sequence[Size]) -> tuple[slice, ...]:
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
    return getitem(x, _along(axes, x.rank, starts, ends, strides), out)


@lowers("set_value_with_tensor")
def set_value(
    x: Expr,
    value: Expr,
    starts: Sequence[Size],
    ends: Sequence[Size],
    steps: Sequence[int],
    axes: Sequence[int],
    decrease_axes: Sequence[int],
) -> Expr:
    index = list[Any](_along(axes, x.rank, starts, ends, steps))
    for axis in decrease_axes:
        index[axis] = index[axis].start
    return setitem(x, tuple(index), value)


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


@lowers("gather_nd")
def gather_nd(x: Expr, index: Expr) -> Expr:
    depth, flat = index.shape[-1], p.const(0, "int64")
    if not isinstance(depth, int):
        raise p.NotLowerable
    for axis in range(depth):
        column = p.cast(p.narrow(index, -1, axis, 1), "int64")
        length = p.size(x.shape[axis], "int64", column.shape)
        column = p.where(column < 0, column + length, column)
        flat = flat * length + p.checked(column, outside(column, x.shape[axis]))
    return pick_slices(p.reshape(x, (math.prod(x.shape[:depth]), *x.shape[depth:])), flat, 0)
