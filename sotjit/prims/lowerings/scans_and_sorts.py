"""Lowerings of cumulative sums, sorting, top-k and binary search."""

from __future__ import annotations

import math
from typing import NamedTuple

from sotjit.graph.dtypes import FLOATS, INTEGERS, NUMBERS
from sotjit.graph.ir import Meta
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Ordering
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


def _ordered(x: Expr, axis: int, ordering: Ordering, out: Meta) -> list[Expr]:
    """Sort along an axis, and return as many values and indices as `out` has room for."""
    rows = p.move_axis(p.detach(x), axis, -1)
    shape = p.resized(rows.shape, -1, out.shape[axis])
    positions = p.move_axis(Expr(prims.ORDER, (rows,), shape, "int64", ordering), -1, axis)
    return [p.gather(x, positions, axis), positions]


@lowers("argsort", NUMBERS)
def argsort(x: Expr, axis: int, descending: bool, stable: bool, out: Meta) -> list[Expr]:
    return _ordered(x, axis, Ordering(descending, "stable" if stable else "sort"), out)


@lowers("topk", NUMBERS)
def topk(x: Expr, axis: int, largest: bool, sorted: bool, out: Meta) -> list[Expr]:
    return _ordered(x, axis, Ordering(largest, "top" if sorted else "unsorted_top"), out)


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
