"""Takes part of a value from the pieces that it was assembled from, without assembling it.

    before:  y = slice(concat(a, b), where b lies)
    after:   y = b

Boxes are compared by what the sizes' bounds prove, so a symbolic overlap leaves a slice as it is.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from sotjit.graph import sizes
from sotjit.graph.sizes import Size
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Box, Parts, Permutation, Regrouping
from sotjit.prims.build import Expr, ExprShape


class Span(NamedTuple):
    """Consecutive positions along one axis."""

    start: Size
    length: Size

    def contains(self, other: Span) -> bool:
        return _at_most(self.start, other.start) and _at_most(sum(other), sum(self))

    def precedes(self, other: Span) -> bool:
        return _at_most(sum(self), other.start)


def _at_most(small: Size, large: Size) -> bool:
    return sizes.bounds(large - small)[0] >= 0


def spans_of(box: Box, shape: ExprShape) -> list[Span] | None:
    """A box's span along each axis, or None if it skips elements."""
    is_dense = all(step == 1 or n == 1 for step, n in zip(box.steps, shape))
    return [*map(Span, box.starts, shape)] if is_dense else None


def box_of(spans: Sequence[Span]) -> Box:
    return Box(tuple(span.start for span in spans), (1,) * len(spans))


def source_axes(view: Expr) -> dict[int, int] | None:
    """Map a view's axes to its argument's, if it only moves axes or adds or drops unit ones."""
    if view.prim is prims.PERMUTE:
        return dict(enumerate(view.attrs_as(Permutation).order))
    if view.prim is prims.SPLIT:
        groups = view.attrs_as(Regrouping).groups
        if all(len(new) == 1 for _, new in groups):
            return {new[0]: old[0] for old, new in groups}
    return None


def forwarded(x: Expr, spans: Sequence[Span]) -> Expr | None:
    """The `spans` of `x` as pieces of an `assemble` under it, or None if it must be assembled."""
    shape = tuple(span.length for span in spans)
    if x.prim is prims.ASSEMBLE:
        return _from_parts(x, spans)
    if x.prim is prims.SLICE and (outer := spans_of(x.attrs_as(Box), x.shape)):
        return forwarded(
            x.args[0], [Span(a.start + b.start, b.length) for a, b in zip(outer, spans)]
        )
    if (axes := source_axes(x)) is None:
        return None
    inner = [Span(0, 1)] * x.args[0].rank
    for new, old in axes.items():
        inner[old] = spans[new]
    if (found := forwarded(x.args[0], inner)) is None:
        return None
    return p.rebuilt(x, [found]) if x.prim is prims.PERMUTE else p.reshape(found, shape)


def sliced(x: Expr, spans: Sequence[Span]) -> Expr:
    """The `spans` of `x`, forwarded if they can be."""
    shape = tuple(span.length for span in spans)
    if shape == x.shape:
        return x
    return forwarded(x, spans) or p.take(x, box_of(spans), shape)


def _from_parts(x: Expr, spans: Sequence[Span]) -> Expr | None:
    (boxes, overlap), terms = x.attrs_as(Parts), list[Expr]()
    for part, box in zip(x.args[::-1], boxes[::-1]):
        if (own := spans_of(box, part.shape)) is None:
            return None
        if any(a.precedes(b) or b.precedes(a) for a, b in zip(own, spans)):
            continue
        if not all(a == Span(0, n) or a.contains(b) for a, b, n in zip(own, spans, x.shape)):
            return None
        piece = sliced(part, [Span(b.start - a.start, b.length) for a, b in zip(own, spans)])
        if overlap != "add":
            return piece
        if not (terms and piece.number == 0):
            terms.insert(0, piece)
    return sum(terms[1:], terms[0]) if terms else None
