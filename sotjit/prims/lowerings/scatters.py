"""Lowerings of the ops that write elements by index."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import numpy as np

from sotjit.graph.dtypes import FLOATS, NARROW, NUMBERS, STORED
from sotjit.graph.ir import Meta
from sotjit.graph.ops.indexing import leading_numbers
from sotjit.graph.sizes import Size
from sotjit.prims import build as p
from sotjit.prims.attributes import Combine
from sotjit.prims.build import Expr, Operand
from sotjit.prims.lowerings.indexing import as_rows, checked_index, flat_index, select, slices_along
from sotjit.prims.lowerings.registry import lowers


def index_along(index: Expr, axis: int, rank: int) -> Expr:
    """A list of indices, shaped to pick whole slices along one axis of a tensor of `rank`."""
    return p.reshape(index, p.resized((1,) * rank, axis, math.prod(index.shape)))


def counts_of(index: Expr, axis: int, length: Size) -> Expr:
    """How often each of `range(length)` occurs along an axis of `index`."""
    zeros = p.const(0, "int64", p.resized(index.shape, axis, length))
    return p.index_update(zeros, 1, index, axis, "add")


def extrema_by_index(x: Expr, elements: Expr, index: Expr, axis: int, combine: Combine) -> Expr:
    """`x` with the largest or smallest of the `elements` at each place that has any.

    No gradient flows through it. A NaN fails the call, since eager's kernels each treat it in their
    own way.
    """
    x, elements = p.detach(x), p.detach(elements)
    if x.dtype in FLOATS:
        first = math.inf if combine == "minimum" else -math.inf
    else:
        first = np.iinfo(x.dtype).max if combine == "minimum" else np.iinfo(x.dtype).min
    found = p.index_update(p.const(first, x.dtype, x.shape), elements, index, axis, combine)
    found = p.checked(found, found.differs(found)) if x.dtype in FLOATS else found
    return p.where(counts_of(index, axis, x.shape[axis]) > 0, found, x)


def winners(index: Expr, axis: int, length: Size, last: bool) -> Expr:
    """A mask of the indices that no later one repeats, or no earlier one unless `last`."""
    ranks, shape = p.iota(index.shape, axis), p.resized(index.shape, axis, length)
    start = p.size(0 if last else index.shape[axis], "int64", shape)
    best = p.index_update(start, ranks, index, axis, "maximum" if last else "minimum")
    return p.gather(best, index, axis).equals(ranks)


def _gradient_only_where(x: Expr, mask: Expr) -> Expr:
    return p.custom(x, [x], lambda g: [p.where(mask, g, 0)]) if x.tracked else x


def _places(x: Expr, keys: Sequence[Any], value: Expr) -> tuple[Expr, Expr, Expr]:
    """Resolve `x[keys] = value`, where some keys are index tensors, to a write along one axis.

    Returns `x`, the elements and their indices, each with three axes of which the middle one is
    indexed. The tensor keys must be adjacent, and any integer keys must come first.
    """
    picks = [key for key in keys if isinstance(key, Expr)]
    basic = [slice(None) if isinstance(key, Expr) else key for key in keys]
    at = next(k for k, key in enumerate(keys) if isinstance(key, Expr))
    p.require(all(isinstance(key, Expr) for key in keys[at : at + len(picks)]))
    others = keys[len(leading_numbers(keys)) :]
    p.require(all(isinstance(key, Expr | slice | EllipsisType) for key in others))
    box, lengths, _ = select(x.shape, tuple(basic), None)
    first = x.rank - len(keys) + at if any(key is ... for key in keys[:at]) else at
    stop = first + len(picks)
    offsets = flat_index(picks, x.shape[first:stop])
    shape = (*lengths[:first], *offsets.shape, *lengths[stop:])
    p.require(value.rank <= len(shape))
    outer, inner = math.prod(x.shape[:first]), math.prod(x.shape[stop:])
    if not all(key is ... or key == slice(None) for key in basic):  # Address single elements.
        offsets = p.reshape(offsets, offsets.shape + (1,) * (x.rank - stop))
        offsets = p.broadcast(offsets * p.size(inner, "int64"), shape)
        for axis in (*range(first), *range(stop, x.rank)):
            positions = p.iota(shape, axis if axis < first else axis - x.rank) * box.steps[axis]
            positions += p.size(box.starts[axis], "int64")
            offsets += positions * p.size(math.prod(x.shape[axis + 1 :]), "int64")
        outer, inner, first, stop = 1, 1, 0, x.rank
    count = math.prod(offsets.shape)
    return (
        p.reshape(x, (outer, math.prod(x.shape[first:stop]), inner)),
        p.reshape(p.broadcast(value, shape), (outer, count, inner)),
        p.reshape(offsets, (1, count, 1)),
    )


def _fill_masked(x: Expr, mask: Expr, number: Expr) -> Expr:
    p.require(mask.rank and x.shape[: mask.rank] == mask.shape)
    spread = p.reshape(mask, mask.shape + (1,) * (x.rank - mask.rank))
    return p.where(p.broadcast(spread, x.shape), p.broadcast(number, x.shape), x)


@lowers("setitem", STORED)
def setitem(x: Expr, index: Any | Expr, value: Operand) -> Expr:
    """Lower `x[index] = value`. Of equal indices, eager gives the gradient to the first."""
    if isinstance(value, Expr):
        p.require(value.dtype == x.dtype or {x.dtype, value.dtype}.isdisjoint(NARROW))
    else:
        p.require(x.dtype not in NARROW)
    part = p.cast(value, x.dtype) if isinstance(value, Expr) else p.const(value, x.dtype)
    keys = index if isinstance(index, tuple) else (index,)
    if len(keys) == 1 and isinstance(keys[0], Expr) and keys[0].dtype == "bool":
        p.require(not isinstance(value, Expr))
        return _fill_masked(x, keys[0], part)
    if any(isinstance(key, Expr) for key in keys):
        table, part, at = _places(x, keys, part)
        part = _gradient_only_where(part, winners(at, 1, table.shape[1], last=False))
        return p.reshape(p.index_update(table, part, at, 1), x.shape)
    box, lengths, final = select(x.shape, index, None)
    p.require(part.rank <= len(final))
    return p.overwrite(x, p.reshape(p.broadcast(part, final), lengths), box)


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
    index = list[Any](slices_along(axes, x.rank, starts, ends, steps))
    for axis in decrease_axes:
        index[axis] = index[axis].start
    return setitem(x, tuple(index), value)


@lowers("index_put")
def index_put(x: Expr, indices: list[Expr], value: Expr, accumulate: bool) -> Expr:
    p.require(not accumulate or x.dtype in NUMBERS)
    if len(indices) == 1 and indices[0].dtype == "bool":
        p.require(value.shape in ((), (1,)) and not (accumulate or value.tracked))
        return _fill_masked(x, indices[0], p.reshape(value, ()))
    updated = p.index_update(*_places(x, indices, value), 1, "add" if accumulate else None)
    return p.reshape(updated, x.shape)


@lowers("index_add", NUMBERS)
def index_add(x: Expr, index: Expr, value: Expr, axis: int) -> Expr:
    index = index_along(checked_index(index, x.shape[axis]), axis, x.rank)
    return p.index_update(x, value, index, axis, "add")


@lowers("scatter", NUMBERS)
def scatter(x: Expr, index: Expr, updates: Expr, overwrite: bool) -> Expr:
    """Lower `scatter`. Without `overwrite`, the indexed rows are zeroed and then added to."""
    p.require(index.rank and index.shape[0] == updates.shape[0] and index.shape[1:] in ((), (1,)))
    rows = index_along(checked_index(index, x.shape[0]), 0, x.rank)
    if overwrite:
        return p.index_update(x, updates, rows, 0)
    return p.index_update(p.index_update(x, 0, rows, 0), updates, rows, 0, "add")


@lowers("scatter_nd_add", NUMBERS)
def scatter_nd_add(x: Expr, index: Expr, updates: Expr) -> Expr:
    matrix, rows = as_rows(x, index)
    elements = p.reshape(updates, (rows.shape[0], matrix.shape[1]))
    return p.reshape(p.index_update(matrix, elements, rows, 0, "add"), x.shape)


@lowers("put_along_axis", NUMBERS)
def put_along_axis(
    x: Expr, index: Expr, value: Expr, axis: int, reduce: str, include_self: bool
) -> Expr:
    p.require(index.shape == value.shape == p.resized(x.shape, axis, index.shape[axis]))
    index = checked_index(index, x.shape[axis])
    if reduce == "assign":
        value = _gradient_only_where(value, winners(index, axis, x.shape[axis], last=True))
        return p.index_update(x, value, index, axis)
    counts = counts_of(index, axis, x.shape[axis])
    if reduce in ("amax", "amin"):
        return _put_extrema(x, value, index, axis, reduce, include_self)
    multiplies = reduce in ("mul", "multiply")
    start = x if include_self else p.index_update(x, int(multiplies), index, axis)
    if multiplies:
        out = p.index_update(p.detach(start), p.detach(value), index, axis, "mul")
        return p.custom(
            out,
            [start, value],
            lambda g: [
                p.where(counts > 0, g * out / start, g),
                p.gather(g, index, axis) * (p.gather(out, index, axis) / value),
            ],
        )
    total = p.index_update(start, value, index, axis, "add")
    if reduce == "add":
        return total
    p.require(reduce == "mean" and x.dtype in FLOATS)
    return total / p.cast(p.maximum(counts + int(include_self), 1), x.dtype)


def _put_extrema(
    x: Expr, value: Expr, index: Expr, axis: int, reduce: str, include_self: bool
) -> Expr:
    """Lower `put_along_axis` with "amax" or "amin". Equal elements share the gradient.

    Eager counts the old element among them even without `include_self`, but then gives it nothing.
    """
    out = extrema_by_index(x, value, index, axis, "maximum" if reduce == "amax" else "minimum")
    if include_self:
        out = p.checked((p.maximum if reduce == "amax" else p.minimum)(out, x), x.differs(x))
    out = p.detach(out)

    def gradient(g: Expr) -> list[Expr]:
        keeps, wins = x.equals(out), value.equals(p.gather(out, index, axis))
        share = g / p.index_update(
            p.cast(keeps, g.dtype), p.cast(wins, g.dtype), index, axis, "add"
        )
        by_x = p.where(keeps, share, 0) if include_self else p.index_update(g, 0, index, axis)
        return [by_x, p.where(wins, p.gather(share, index, axis), 0)]

    return p.custom(out, [x, value], gradient)


@lowers("bincount", NUMBERS)
def bincount(x: Expr, weights: Expr | None, out: Meta) -> Expr:
    index = checked_index(x, out.shape[0], wrap=False)
    return p.index_update(p.const(0, out.dtype, out.shape), weights or 1, index, 0, "add")
