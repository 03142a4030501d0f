"""Lets the parts of a concatenation or a padded tensor be computed in place, in the whole's buffer.

    before:  a = pool(x);  b = conv(x);  y[:, :8] = copy(a);  y[:, 8:] = copy(b)
    after:   y[:, :8] = pool(x);  y[:, 8:] = conv(x)

Any other reader of a part finds it there too.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterator, Mapping, Sequence

from sotjit.backends.native.schedule import layout
from sotjit.backends.native.schedule.layout import Access
from sotjit.graph.sizes import hint
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Box, Parts, Permutation, Regrouping
from sotjit.prims.build import Expr
from sotjit.prims.primitives import Kind

_WORTH_PLACING = 2**12  # Elements.
_SHORTEST_RUN = 16  # Adjacent elements. With fewer, a part's readers would waste each cache line.
# The whole's buffer is live from its first part on. So that it adds little to the peak, at most
# this many times its size may be allocated until it is complete.
_LONGEST_WAIT = 4


def parts_of(whole: Expr) -> list[tuple[Expr, Box]]:
    """The values that an `assemble` writes, in order. Of a padding, that is just the border."""
    parts = list(zip(whole.args, whole.attrs_as(Parts).boxes))
    return [*_border(parts[0][0], *parts[1]), parts[1]] if _is_padding(whole) else parts


def _is_padding(whole: Expr) -> bool:
    boxes, overlap = whole.attrs_as(Parts)
    return (
        (overlap, len(boxes), whole.args[0].prim) == ("over", 2, prims.CONST)
        and all(step == 1 for step in boxes[1].steps)
        and whole.args[1].count >= _WORTH_PLACING
    )


def _border(fill: Expr, inside: Expr, box: Box) -> Iterator[tuple[Expr, Box]]:
    """The slabs of the constant `fill` that lie before and after `inside`, along each axis."""
    for axis, (start, length, side) in enumerate(zip(box.starts, inside.shape, fill.shape)):
        for first, count in (0, start), (start + length, side - start - length):
            if count != 0:
                slab = Box.along(fill.rank, axis, first)
                yield p.take(fill, slab, p.resized(fill.shape, axis, count)), slab


def place_of(part: Expr, box: Box, whole: Expr, storage: Mapping[Expr, Access]) -> Access:
    """Where one part of a stored `assemble` belongs."""
    return layout.locate(Expr(prims.SLICE, (whole,), part.shape, whole.dtype, box), storage)


def place_parts(roots: Sequence[Expr], storage: dict[Expr, Access], fixed: Container[Expr]) -> None:
    """Move roots in `storage` to their places in the wholes that they are parts of.

    `roots` are in the order of computing. Those that are `fixed` stay where they are.
    """
    allocated = dict(zip(roots, itertools.accumulate(root.nbytes for root in roots)))
    moved: set[Expr] = set()
    for whole in filter(_has_disjoint_parts, reversed(roots)):  # A whole may be a part in turn.
        if (buffer := storage[whole].buffer) is None or buffer.space == "update":
            continue
        for part, box in zip(whole.args, whole.attrs_as(Parts).boxes):
            root, place = part, place_of(part, box, whole, storage)
            if part.prim is prims.PERMUTE:
                strides = tuple(place.strides[k] for k in part.attrs_as(Permutation).inverse)
                root, place = part.args[0], place._replace(strides=strides)
            if root not in allocated or root in fixed or root in moved:
                continue
            is_soon = allocated[whole] - allocated[root] <= _LONGEST_WAIT * whole.nbytes
            if is_soon and _takes_strides(root) and _suits(root, storage[root], place):
                storage[root] = place
                moved.add(root)


def _has_disjoint_parts(value: Expr) -> bool:
    if value.prim is not prims.ASSEMBLE:
        return False
    return value.attrs_as(Parts).overlap == "disjoint" or _is_padding(value)


def _takes_strides(root: Expr) -> bool:
    """Whether the launches of a root can write it into part of a buffer, as quickly."""
    if root.prim is prims.MERGE:
        return all(len(group.new) == 1 for group in root.attrs_as(Regrouping).groups)
    is_plain = root.kind is Kind.POINTWISE or root.prim is prims.GATHER
    return is_plain or root.prim.gives_image or _has_disjoint_parts(root)


def _suits(root: Expr, own: Access, place: Access) -> bool:
    """Whether a place has the order of axes that was chosen for the root, and long enough runs."""
    order = layout.order_by(own.strides, root.shape)
    if root.count < _WORTH_PLACING or order != layout.order_by(place.strides, root.shape):
        return False
    same = itertools.takewhile(lambda axis: own.strides[axis] == place.strides[axis], order[::-1])
    return math.prod(hint(root.shape[axis]) for axis in same) >= _SHORTEST_RUN
