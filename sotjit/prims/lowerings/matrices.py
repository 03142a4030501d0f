"""Lowerings of the products other than `matmul`, and of the ops on a matrix's diagonal."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from sotjit.graph import sizes
from sotjit.graph.dtypes import FLOATS, NUMBERS
from sotjit.graph.ir import Meta
from sotjit.graph.ops.matrices import ANY_AXIS
from sotjit.graph.sizes import Number
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Box
from sotjit.prims.build import Expr, Operand
from sotjit.prims.lowerings.movement import diagonal
from sotjit.prims.lowerings.products import matmul
from sotjit.prims.lowerings.registry import axes_of, lowers

_MOST_LISTED = 2**16  # The largest matrix whose indices are held as a constant.


@lowers("dot", NUMBERS)
def dot(x: Expr, y: Expr) -> Expr:
    return p.reduce(prims.SUM, x * y, [-1])


@lowers("mv", FLOATS)
def mv(x: Expr, y: Expr) -> Expr:
    return matmul(x, y, False, False)


@lowers("addmm baddbmm", FLOATS)
def added_product(base: Expr, x: Expr, y: Expr, beta: Number, alpha: Number) -> Expr:
    """Lower `addmm`. As in BLAS, a term whose factor is 0 is dropped even if it is not finite."""

    def scaled(term: Expr, number: Number) -> Expr:
        factor = p.single(number, term)
        return p.custom(p.where(factor.equals(0), 0, term * factor), [term], lambda g: [g * factor])

    product = p.matmul(x, y)
    return (product if alpha == 1 else scaled(product, alpha)) + (
        base if beta == 1 else scaled(base, beta)
    )


@lowers("multi_dot", FLOATS)
def multi_dot(xs: list[Expr]) -> Expr:
    """Lower `multi_dot` in the order that needs the fewest multiplications at the traced sizes."""
    first, *middle, last = xs
    xs = [p.reshape(first, (1, *first.shape)[-2:]), *middle, p.reshape(last, (*last.shape, 1)[:2])]
    sides = [sizes.hint(n) for n in (xs[0].shape[0], *(x.shape[1] for x in xs))]

    @functools.cache
    def best(start: int, stop: int) -> tuple[int, int]:
        """The least cost of multiplying xs[start:stop], and where to split them for it."""
        ends = sides[start] * sides[stop]
        splits = range(start + 1, stop)
        costs = ((best(start, k)[0] + best(k, stop)[0] + ends * sides[k], k) for k in splits)
        return min(costs, default=(0, 0))

    def product(start: int, stop: int) -> Expr:
        split = best(start, stop)[1]
        return p.matmul(product(start, split), product(split, stop)) if split else xs[start]

    return product(0, len(xs))


@lowers("bilinear", FLOATS)
def bilinear(x: Expr, y: Expr, weight: Expr, bias: Expr | None) -> Expr:
    rows, (outputs, left, right) = x.shape[0], weight.shape
    halves = p.matmul(y, p.transposed(p.reshape(weight, (outputs * left, right))))
    terms = p.reshape(halves, (rows, outputs, left)) * p.reshape(x, (rows, 1, left))
    result = p.reshape(p.reduce(prims.SUM, terms, [2]), (rows, outputs))
    return result + bias if bias else result


@lowers("kron", NUMBERS)
def kron(x: Expr, y: Expr) -> Expr:
    outer = p.reshape(x, [n for size in x.shape for n in (size, 1)])
    return outer * p.reshape(y, [n for size in y.shape for n in (1, size)])


@lowers("cross", NUMBERS)
def cross(x: Expr, y: Expr, axis: int, out: Meta) -> Expr:
    axis = out.shape.index(3) if axis == ANY_AXIS else axis
    a, b = ([p.narrow(each, axis, k, 1) for k in range(3)] for each in (x, y))
    return p.concat([a[k - 2] * b[k - 1] - a[k - 1] * b[k - 2] for k in range(3)], axis)


def _on_diagonal(shape: p.ExprShape, offset: int, axes: Sequence[int]) -> Expr:
    return (p.iota(shape, axes[0]) + offset).equals(p.iota(shape, axes[1]))


@lowers("trace", NUMBERS)
def trace(x: Expr, offset: int, axis1: int, axis2: int) -> Expr:
    axes = [axis1, axis2]
    return p.reduce(prims.SUM, p.where(_on_diagonal(x.shape, offset, axes), x, 0), axes)


def _with_diagonal(rest: Operand, x: Expr, offset: int, axes: list[int], out: Meta) -> Expr:
    """`rest`, with the vectors along the last axis of `x` on a diagonal of two of its `axes`."""
    rank = len(out.shape)
    first, second = axes_of(axes, rank)
    order = [*(at for at in range(rank) if at not in (first, second)), first, second]
    along = -2 if offset >= 0 else -1
    length, whole = x.shape[-1], out.shape[order[along]]
    x = p.reshape(x, (*(out.shape[at] for at in order[:-2]), length))
    if whole != length:
        x = p.overwrite(p.const(0, x.dtype, (*x.shape[:-1], whole)), x, Box.along(x.rank))
    spread = p.reshape(x, (*x.shape, 1) if along == -2 else (*x.shape[:-1], 1, whole))
    spread = p.permute(spread, [order.index(at) for at in range(rank)])
    return p.where(_on_diagonal(out.shape, offset, (first, second)), spread, rest)


@lowers("diag_embed", NUMBERS)
def diag_embed(x: Expr, offset: int, axis1: int, axis2: int, out: Meta) -> Expr:
    return _with_diagonal(0, x, offset, [axis1, axis2], out)


@lowers("diag", NUMBERS)
def diag(x: Expr, offset: int, padding: float, out: Meta) -> Expr:
    if x.rank == 2:
        return diagonal(x, offset, 0, 1, out)
    return _with_diagonal(p.single(padding, x), x, offset, [0, 1], out)


@lowers("fill_diagonal_tensor")
def fill_diagonal_tensor(x: Expr, y: Expr, offset: int, axis1: int, axis2: int, out: Meta) -> Expr:
    return _with_diagonal(x, y, offset, [axis1, axis2], out)


@lowers("fill_diagonal")
def fill_diagonal(x: Expr, value: float, offset: int) -> Expr:
    """Lower `fill_diagonal`, but for a tall matrix, in which Paddle may start the diagonal anew."""
    p.require(sizes.bounds(x.shape[1] - x.shape[0])[0] >= 0)
    return p.where(_on_diagonal(x.shape, offset, (0, 1)), p.single(value, x), x)


@lowers("tril_indices triu_indices")
def triangle_indices(rows: int, columns: int, offset: int, name: str, out: Meta) -> Expr:
    p.require(rows * columns <= _MOST_LISTED)
    return p.array(np.array(getattr(np, name)(rows, offset, columns), out.dtype))
