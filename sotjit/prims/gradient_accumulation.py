"""Adds up the terms of one value's gradient as they come, so that few are alive at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from sotjit.graph import sizes
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Axis, Box
from sotjit.prims.build import Expr

_MIN_PENDING = 2**20  # Elements.


class SliceGradient(NamedTuple):
    """The gradient of a slice, which is zero elsewhere."""

    value: Expr
    box: Box


class Accumulator:
    """Terms that are made from less than the whole wait, and are then computed together."""

    def __init__(self, of: Expr) -> None:
        self.of = of
        self.dense: Expr | None = None
        self.parts: list[SliceGradient] = []
        self.scatters: list[Expr] = []
        self.products: list[Expr] = []
        self.pending_elements = 0  # The elements that those hold.

    def add(self, term: Expr | SliceGradient) -> None:
        if isinstance(term, SliceGradient):
            self.parts.append(term)
            self.pending_elements += term.value.count
        elif term.prim is prims.SCATTER and all(x.attrs == term.attrs for x in self.scatters[:1]):
            self.scatters.append(term)
            self.pending_elements += term.args[0].count
        elif _is_thin_product(term):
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
    """Whether the parts lie end to end along one axis, and cover the value."""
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
    """All the lookups in one table add into one table."""
    if len(terms) == 1:
        return terms[0]
    axis = terms[0].attrs_as(Axis).axis
    return terms[0].with_args(p.concat(args, axis) for args in zip(*(x.args for x in terms)))


def _is_thin_product(term: Expr) -> bool:
    is_product = term.prim is prims.MATMUL and term.rank == 2
    return is_product and sum(arg.count for arg in term.args) <= 2 * term.count


def _joined_products(terms: Sequence[Expr]) -> Expr:
    """A weight that a recurrence uses at each step gets one long product, not many thin ones."""
    if len(terms) == 1:
        return terms[0]
    left = p.transposed(p.concat([p.transposed(term.args[0]) for term in terms], 0))
    return terms[0].with_args((left, p.concat([term.args[1] for term in terms], 0)))
