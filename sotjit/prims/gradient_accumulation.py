"""Sums the contributions to one value's gradient, without a full-size tensor for each.

A value that is used many times gets one gradient term from each use. Many terms are much cheaper
than their full size suggests: the gradient of a slice or a gather is mostly zeros, and that of a
weight at one time step is a product of two thin matrices. Such terms are held back and combined.
For a weight `w` that is used as `x1 @ w` and `x2 @ w`, the sum

    x1.T @ g1 + x2.T @ g2

becomes one product:

    concat(x1, x2).T @ concat(g1, g2)

Likewise the gradients of `x[0]` and `x[1]` become one `assemble`, and those of several lookups in
one table become one `scatter`. Terms that are held back keep their operands alive, so they are
flushed into the running sum once they take much more memory than the gradient itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from sotjit.graph import sizes
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Axis, Box
from sotjit.prims.build import Expr

_MIN_PENDING = 2**20  # Pending terms are never flushed for holding fewer elements than this.


class SliceGradient(NamedTuple):
    """A gradient term that is `value` inside `box`, and zero elsewhere."""

    value: Expr
    box: Box


class Accumulator:
    """The running sum of the gradient of the value `of`.

    Dense terms are added at once. Slices, scatters and thin products are held back and combined.
    """

    def __init__(self, of: Expr) -> None:
        self.of = of
        self.dense: Expr | None = None
        self.parts: list[SliceGradient] = []
        self.scatters: list[Expr] = []
        self.products: list[Expr] = []
        self.pending_elements = 0  # How many elements the terms in those three lists keep alive.

    def add(self, term: Expr | SliceGradient) -> None:
        if isinstance(term, SliceGradient):
            self.parts.append(term)
            self.pending_elements += term.value.count
        elif term.prim is prims.SCATTER and all(x.attrs == term.attrs for x in self.scatters[:1]):
            self.scatters.append(term)
            self.pending_elements += term.args[0].count
        elif is_thin_product(term) and not _may_hold_much(term):
            self.products.append(term)
            self.pending_elements += sum(arg.count for arg in term.args)
        else:
            self._add_dense(term)
        if self.pending_elements > max(2 * self.of.count, _MIN_PENDING):
            self._flush()

    def total(self) -> Expr:
        self._flush()
        assert self.dense
        return self.dense

    def _add_dense(self, term: Expr) -> None:
        self.dense = self.dense + term if self.dense else term

    def _flush(self) -> None:
        of, parts = self.of, self.parts
        if self.products:
            self._add_dense(_joined_products(self.products))
        if self.scatters:
            self._add_dense(_joined_scatters(self.scatters))
        if parts and _tile(of, parts):
            self._add_dense(p.assemble(of.shape, parts, "disjoint"))
        elif parts:
            base = self.dense or p.const(0, of.dtype, of.shape)
            self.dense = p.assemble(of.shape, [(base, Box.along(of.rank)), *parts], "add")
        self.parts, self.scatters, self.products, self.pending_elements = [], [], [], 0


def _tile(of: Expr, parts: Sequence[SliceGradient]) -> bool:
    """Whether the slices lie end to end along one axis and cover the value `of` exactly."""
    shorter = [axis for axis, n in enumerate(parts[0].value.shape) if n != of.shape[axis]]
    if len(shorter) != 1:
        return False
    axis, end = shorter[0], 0
    for value, box in sorted(parts, key=lambda part: sizes.hint(part.box.starts[axis])):
        in_line = p.resized(value.shape, axis) == p.resized(of.shape, axis)
        if not in_line or box != Box.along(of.rank, axis, end):
            return False
        end += value.shape[axis]
    return bool(end == of.shape[axis])


def _joined_scatters(terms: Sequence[Expr]) -> Expr:
    """The sum of several scatters into one shape, as a single scatter."""
    if len(terms) == 1:
        return terms[0]
    axis = terms[0].attrs_as(Axis).axis
    elements = p.concat([term.args[0] for term in terms], axis)
    # Indices that are the same along an axis stay so, which lets whole vectors be added.
    indices = [term.args[1] for term in terms]
    compact = [x.args[0] if x.prim is prims.EXPAND else x for x in indices]
    others = p.broadcast_shapes(*(p.resized(x.shape, axis, 1) for x in compact))
    parts = [
        p.broadcast(x, p.resized(others, axis, y.shape[axis])) for x, y in zip(compact, indices)
    ]
    return terms[0].with_args([elements, p.broadcast(p.concat(parts, axis), elements.shape)])


def is_thin_product(term: Expr) -> bool:
    is_product = term.prim is prims.MATMUL and term.rank == 2
    return is_product and sum(arg.count for arg in term.args) <= 2 * term.count


def _may_hold_much(product: Expr) -> bool:
    """Whether a product keeps a value of `recompute` alive whose size may grow without limit."""
    is_symbolic = isinstance(product.args[1].shape[0], sizes.Sym)
    return is_symbolic and any(x.recomputed for x in map(p.viewed, product.args))


def _joined_products(terms: Sequence[Expr]) -> Expr:
    """The sum of several matrix products, as one product of the concatenated operands."""
    if len(terms) == 1:
        return terms[0]
    left = p.transposed(p.concat([p.transposed(term.args[0]) for term in terms], 0))
    return terms[0].with_args((left, p.concat([term.args[1] for term in terms], 0)))
