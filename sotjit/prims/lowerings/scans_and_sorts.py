"""Lowerings of scans, sorting, top-k and binary search."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from sotjit.graph.dtypes import FLOATS, INTEGERS, NUMBERS
from sotjit.graph.ir import Meta
from sotjit.graph.sizes import Size
from sotjit.paddle_compat import versions
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Ordering, Scan
from sotjit.prims.build import Expr
from sotjit.prims.lowerings.registry import lowers
from sotjit.prims.primitives import Kind, Primitive


@lowers("cumsum", NUMBERS)
def cumsum(x: Expr, axis: int, exclusive: bool, reverse: bool, out: Meta) -> Expr:
    """Lower `cumsum`. Like Paddle, it copies a one-element tensor even if the sum is exclusive."""
    x, count = p.cast(p.reshape(x, out.shape), out.dtype), math.prod(out.shape)
    if count == 1:
        return x
    sums = p.scan(x, axis, exclusive, reverse)
    if exclusive and not any(isinstance(n, int) and n > 1 for n in x.shape):
        return p.where(p.size(count, "int64", x.shape).equals(1), x, sums)
    return sums


def _running(x: Expr, scan: Scan) -> Expr:
    """A scan that no gradient flows through."""
    attrs = scan._replace(axis=scan.axis % x.rank)
    return Expr(prims.SCAN, (p.detach(x),), x.shape, x.dtype, attrs)


# (terms, factors): running sums, each of which is multiplied by its factor before the next term.
DISCOUNTED_SUM = Primitive(
    "discounted_sum",
    Kind.COMPOUND,
    2,
    FLOATS,
    Scan,
    shapes_fit=lambda _, out, terms, factors: out == terms == factors,
)


@lowers("cumprod", NUMBERS)
def cumprod(x: Expr, axis: int, exclusive: bool, reverse: bool) -> Expr:
    """Lower `cumprod`. Its gradient does not divide, so it holds at zeros too."""
    p.require(not (exclusive or reverse))
    axis %= x.rank
    result = _running(x, Scan(axis, False, False, "mul"))

    def gradient(g: Expr) -> list[Expr]:
        backwards = Scan(axis, exclusive=False, reverse=True)
        after = Expr(DISCOUNTED_SUM, (p.detach(g), p.detach(x)), x.shape, x.dtype, backwards)
        ones = p.const(1, x.dtype, p.resized(x.shape, axis, 1))
        return [p.narrow(p.concat([ones, result], axis), axis, 0, x.shape[axis]) * after]

    return p.custom(result, [x], gradient)


@lowers("logcumsumexp", FLOATS)
def logcumsumexp(x: Expr, axis: int, exclusive: bool, reverse: bool, out: Meta) -> Expr:
    """Lower `logcumsumexp`. The gradient sums positive and negative terms apart, as logarithms."""
    p.require(not (exclusive or reverse))
    x = p.reshape(x, out.shape)
    result = _running(x, Scan(axis, False, False, "logaddexp"))

    def positive_part(g: Expr) -> Expr:
        terms = p.where(g > 0, p.log(g), float(np.finfo(x.dtype).min)) - result
        return p.exp(_running(terms, Scan(axis, False, True, "logaddexp")) + x)

    return p.custom(result, [x], lambda g: [positive_part(g) - positive_part(-g)])


def _last_where(mask: Expr, axis: int) -> Expr:
    """For each position along an axis, the last one up to it at which `mask` holds, or 0."""
    positions = p.where(mask, p.iota(mask.shape, axis), 0)
    return _running(positions, Scan(axis, False, False, "maximum"))


@lowers("cummax cummin", NUMBERS)
def running_extremum(name: str, x: Expr, axis: int, outs: list[Meta]) -> list[Expr]:
    """Lower `cummax` and `cummin`. A NaN wins, and so does the last of equal elements."""
    best = _running(x, Scan(axis, False, False, "maximum" if name == "cummax" else "minimum"))
    positions = _last_where(x.equals(best) | x.differs(x), axis)
    return [p.gather(x, positions, axis), p.cast(positions, outs[1].dtype)]


def _ordered(x: Expr, axis: int, ordering: Ordering, count: Size) -> list[Expr]:
    """Sort along an axis, and return the first `count` values and their indices."""
    p.require(versions.HAS_GCC_SORTS or ordering.method == "stable")
    rows = p.move_axis(p.detach(x), axis, -1)
    shape = p.resized(rows.shape, -1, count)
    positions = p.move_axis(Expr(prims.ORDER, (rows,), shape, "int64", ordering), -1, axis)
    return [p.gather(x, positions, axis), positions]


@lowers("argsort", NUMBERS)
def argsort(x: Expr, axis: int, descending: bool, stable: bool, out: Meta) -> list[Expr]:
    return _ordered(x, axis, Ordering(descending, "stable" if stable else "sort"), out.shape[axis])


@lowers("topk", NUMBERS)
def topk(x: Expr, axis: int, largest: bool, sorted: bool, out: Meta) -> list[Expr]:
    return _ordered(
        x, axis, Ordering(largest, "top" if sorted else "unsorted_top"), out.shape[axis]
    )


@lowers("kthvalue", NUMBERS)
def kthvalue(x: Expr, k: Size, axis: int) -> list[Expr]:
    position = p.narrow(_ordered(x, axis, Ordering(False, "unsorted_top"), k)[1], axis, k - 1, 1)
    return [p.gather(x, position, axis), position]


@lowers("mode", NUMBERS)
def mode(x: Expr, axis: int) -> list[Expr]:
    """Lower `mode`: the end of the first longest run of equal elements, in sorted order."""
    values, positions = _ordered(x, axis, Ordering(False, "sort"), x.shape[axis])
    ranks = p.iota(x.shape, axis)
    runs = ranks - _last_where(values.differs(p.gather(values, ranks - 1, axis)), axis)
    is_longest = runs.equals(p.reduce(prims.MAX, runs, [axis]))
    end = p.reduce(prims.MIN, p.where(is_longest, ranks, p.size(x.shape[axis], "int64")), [axis])
    position = p.gather(positions, end, axis)
    return [p.gather(x, position, axis), position]


class Side(NamedTuple):
    right: bool  # A value goes after the elements that equal it, and not before them.


# (sequence, values): where each value would be inserted into its row of the sequence.
SEARCH = Primitive(
    "search",
    Kind.COMPOUND,
    2,
    NUMBERS,
    Side,
    result_dtype="int64",
    shapes_fit=lambda _, out, sequence, values: out == values and out[:-1] == sequence[:-1],
)


@lowers("searchsorted", INTEGERS)
def searchsorted(sequence: Expr, values: Expr, right: bool, out: Meta) -> Expr:
    """As in Paddle, a value that is not finite goes to the end, even if it is minus infinity."""
    p.require(sequence.dtype == values.dtype)
    if sequence.rank == 1:
        values = p.reshape(values, (math.prod(values.shape),))
    positions = Expr(SEARCH, (sequence, values), values.shape, "int64", Side(right))
    if values.dtype in FLOATS:
        end = p.size(sequence.shape[-1], "int64", values.shape)
        positions = p.where(p.absolute(values) < math.inf, positions, end)
    return p.cast(positions, out.dtype)


@lowers("repeat_interleave_with_tensor_index", NUMBERS)
def repeat_by_tensor(x: Expr, repeats: Expr, axis: int, out: Meta) -> Expr:
    """Lower `repeat_interleave` with a count for each slice, by a search in their running sum."""
    count, ends = out.shape[axis], p.scan(p.cast(repeats, "int64"), 0)
    sources = Expr(SEARCH, (ends, p.iota((count,), 0)), (count,), "int64", Side(right=True))
    total = p.narrow(ends, 0, ends.shape[0] - 1, 1)
    sources = p.checked(p.checked(sources, repeats < 0), total.differs(p.size(count, "int64")))
    return p.gather(x, p.reshape(sources, p.resized((1,) * x.rank, axis, count)), axis)
