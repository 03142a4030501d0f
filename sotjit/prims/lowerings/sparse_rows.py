"""A sparse gradient as primitives: a list of row numbers, and a matrix with a row for each."""

from __future__ import annotations

from sotjit.graph.dtypes import FLOATS
from sotjit.graph.sizes import Size
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.build import Expr
from sotjit.prims.lowerings.registry import lowers
from sotjit.prims.primitives import Kind, Primitive

# For each of a list of integers, the position at which it first occurs.
FIRST_OCCURRENCE = Primitive(
    "first_occurrence",
    Kind.COMPOUND,
    1,
    ("int64",),
    shapes_fit=lambda _, out, keys: out == keys and len(keys) == 1,
)
# For each of an unsorted list of integers, 1 if a binary search finds it, or else 0.
IS_FOUND = Primitive(
    "is_found", Kind.COMPOUND, 1, ("int64",), shapes_fit=FIRST_OCCURRENCE.shapes_fit
)


def column(rows: Expr) -> Expr:
    return p.reshape(rows, (rows.shape[0], 1))


def _first(rows: Expr) -> Expr:
    return column(Expr(FIRST_OCCURRENCE, (rows,), rows.shape, "int64"))


@lowers("merge_rows", FLOATS)
def merge_rows(rows: Expr, values: Expr) -> Expr:
    return p.index_update(p.const(0, values.dtype, values.shape), values, _first(rows), 0, "add")


def row_totals(rows: Expr, values: Expr) -> Expr:
    """For each of the `rows`, the sum of all the `values` that have its number."""
    return p.gather(merge_rows(rows, values), _first(rows), 0)


def as_dense(rows: Expr, values: Expr, height: Size) -> tuple[Expr, Expr]:
    """The gradient of the whole table, and a mask of the rows that it has.

    Only an integer for each row is stored, as the rest fuses into the update.
    """
    places = p.index_update(p.const(-1, "int64", (height, 1)), _first(rows), column(rows), 0)
    return p.where(places >= 0, p.gather(merge_rows(rows, values), places, 0), 0), places >= 0


def as_searched(rows: Expr, values: Expr, height: Size) -> Expr:
    """The gradient of the whole table, as eager's Momentum and RMSProp see it.

    They look up each row by binary search, but sort the rows only if some number is repeated. So
    they miss some rows otherwise.
    """
    repeats = p.reduce(prims.MAX, _first(rows).differs(p.iota((rows.shape[0], 1), 0)), [0])
    is_found = column(Expr(IS_FOUND, (rows,), rows.shape, "int64")) > 0
    return as_dense(rows, p.where(repeats | is_found, values, 0), height)[0]
