"""Transform pruning: skips the work on bins that are zero or unused, and picks each algorithm.

A spectral layer keeps a few low frequencies, and transforms back a spectrum that is mostly zeros:

    before:  y = dft(x)[:8]                    z = dft(overwrite(zeros, w, [:8]))
    after:   y = x @ matrix[:, :8]             z = w @ matrix[:8]

Along its own axis, a transform becomes a matrix product if that is quicker than the FFT kernel, as
it also is for short lengths. Along the other axes it just leaves out the unneeded signals. Its
result is then padded with zeros to the old shape, and the slices of it are forwarded, so that the
padded value is seldom made.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from sotjit.graph.sizes import hint
from sotjit.prims import build as p
from sotjit.prims import fourier, slicing
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Box, Parts, Transform
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation
from sotjit.prims.slicing import Span
from sotjit.prims.traversal import reachable

Spans: TypeAlias = list[Span]  # Along one axis, in order and with no overlap.
Region: TypeAlias = list[Spans]  # All combinations of these, one for each axis.

# The multiplications of a matrix product that take as long as the FFT kernel needs for one real
# element. Most of that time moves data, so it barely grows with the length. Along an axis other
# than the last, the kernel must often move single elements.
_FFT_COST, _STRIDED_FFT_COST = 36, 96
_DEEPEST = 16  # The search for zeros stops here, as it visits a shared value once for each path.
_ADDITIVE = (prims.ADD, prims.SUB, prims.NEG)


def prune_transforms(computation: Computation) -> Computation:
    values = reachable(computation.results)
    if not any(value.prim is prims.DFT for value in values):
        return computation
    needed, after = _needed(values, computation.results), set[Expr]()

    def rule(value: Expr, args: Sequence[Expr]) -> Expr | None:
        if value.prim is prims.DFT or not after.isdisjoint(value.args):
            after.add(value)
        if value.prim is prims.DFT:
            return _pruned(value, args, needed[value])
        if value.prim is prims.SLICE and value in after:
            spans = slicing.spans_of(value.attrs_as(Box), value.shape)
            return slicing.forwarded(args[0], spans) if spans else None
        return None

    return computation.rewritten(rule)


def _whole(x: Expr) -> Region:
    return [[Span(0, n)] for n in x.shape]


def _union(spans: Iterable[Span], x: Expr, axis: int) -> Spans:
    """Spans that cover these along an axis of `x`. It is the whole axis if they may overlap."""
    found: Spans = []
    for span in sorted(spans, key=lambda each: (hint(each.start), -hint(each.length))):
        if not found or found[-1].precedes(span):
            found.append(span)
        elif not found[-1].contains(span):
            return [Span(0, x.shape[axis])]
    is_sparse = sum(hint(span.length) for span in found) < hint(x.shape[axis])
    return found if is_sparse else [Span(0, x.shape[axis])]


def _needed(values: Sequence[Expr], results: Iterable[Expr]) -> dict[Expr, Region]:
    """For each value, a region that covers all the elements that are read."""
    asked = collections.defaultdict[Expr, list[Region]](list)
    for result in results:
        asked[result].append(_whole(result))
    needed = {}
    for value in reversed(values):
        columns = enumerate(zip(*asked[value]))
        region = [_union((x for each in spans for x in each), value, k) for k, spans in columns]
        needed[value] = region
        for position, arg in enumerate(value.args):
            asked[arg].append(_read(value, position, region))
    return needed


def _read(value: Expr, position: int, region: Region) -> Region:
    """The region of one argument from which a `region` of `value` is computed."""
    arg = value.args[position]
    read = _whole(arg)
    if value.prim is prims.SLICE and (box := slicing.spans_of(value.attrs_as(Box), value.shape)):
        return [[Span(a.start + x.start, x.length) for x in own] for a, own in zip(box, region)]
    for new, old in _same_axes(value, position).items():
        read[old] = region[new]
    return read


def _same_axes(value: Expr, position: int) -> dict[int, int]:
    """Map the axes of `value` along which an argument's elements keep their place to its axes."""
    if value.prim is prims.DFT and position == 0:
        return {k: k for k in range(1, value.rank) if k != value.attrs_as(Transform).axis}
    if value.prim is prims.ASSEMBLE:
        arg, box = value.args[position], value.attrs_as(Parts).boxes[position]
        return {k: k for k, n in enumerate(value.shape) if (arg.shape[k], box.steps[k]) == (n, 1)}
    return slicing.source_axes(value) or {}


def _nonzero(x: Expr, axis: int, depth: int = _DEEPEST) -> Spans:
    """Spans along an axis, outside of which `x` is zero."""
    if x.number == 0:
        return []
    if not depth:
        return [Span(0, x.shape[axis])]
    if x.prim in _ADDITIVE:
        return _union((span for arg in x.args for span in _nonzero(arg, axis, depth - 1)), x, axis)
    if x.prim is prims.ASSEMBLE:
        found = []
        for position, (part, box) in enumerate(zip(x.args, x.attrs_as(Parts).boxes)):
            if axis in _same_axes(x, position):
                found += _nonzero(part, axis, depth - 1)
            elif own := slicing.spans_of(box, part.shape):
                found += [own[axis]] if part.number != 0 else []
            else:
                found.append(Span(0, x.shape[axis]))
        return _union(found, x, axis)
    old = (slicing.source_axes(x) or {}).get(axis)
    return [Span(0, x.shape[axis])] if old is None else _nonzero(x.args[0], old, depth - 1)


def _kept(x: Expr, axis: int, spans: Spans) -> Expr:
    """The `spans` of `x` along an axis, end to end. An `assemble` is made in that size."""
    whole = [Span(0, n) for n in x.shape]
    if spans == [whole[axis]]:
        return x
    shape = p.resized(x.shape, axis, sum(span.length for span in spans))
    if x.prim is prims.CONST:
        return p.const(x.number, x.dtype, shape)
    if x.prim in _ADDITIVE and _count(_nonzero(x, axis)) < hint(x.shape[axis]):
        return Expr(x.prim, (_kept(arg, axis, spans) for arg in x.args), shape, x.dtype)
    if (old := (slicing.source_axes(x) or {}).get(axis)) is not None:
        inner = _kept(x.args[0], old, spans)
        return p.rebuilt(x, [inner]) if x.prim is prims.PERMUTE else p.reshape(inner, shape)
    if x.prim is prims.ASSEMBLE and (parts := _kept_parts(x, axis, spans)):
        return _assembled(shape, parts, x.attrs_as(Parts))
    pieces = [slicing.sliced(x, [*whole[:axis], span, *whole[axis + 1 :]]) for span in spans]
    return p.concat(pieces, axis)


def _kept_parts(x: Expr, axis: int, spans: Spans) -> list[tuple[Expr, Box]] | None:
    """The parts of `_kept(x)`, or None if a part of `x` lies across the end of a span."""
    parts = []
    for position, (part, box) in enumerate(zip(x.args, x.attrs_as(Parts).boxes)):
        if axis in _same_axes(x, position):
            parts.append((_kept(part, axis, spans), box))
            continue
        if not (boxed := slicing.spans_of(box, part.shape)):
            return None
        own, before = boxed[axis], 0
        for span in spans:
            if span.contains(own):
                starts = p.resized(box.starts, axis, before + own.start - span.start)
                parts.append((part, box._replace(starts=starts)))
            elif not (span.precedes(own) or own.precedes(span)):
                return None
            before += span.length
    return parts


def _assembled(shape: p.ExprShape, parts: Sequence[tuple[Expr, Box]], like: Parts) -> Expr:
    """An `assemble`, or its last part if that is all that shows."""
    last, box = parts[-1]
    hides = like.overlap != "add" or all(part.number == 0 for part, _ in parts[:-1])
    if hides and last.shape == shape and box == Box.along(len(shape)):
        return last
    return p.assemble(shape, parts, like.overlap)


def _padded(x: Expr, axis: int, spans: Spans, like: Expr) -> Expr:
    """Undo `_kept`, with zeros between the spans."""
    if spans == [Span(0, like.shape[axis])]:
        return x
    shape = p.resized(x.shape, axis, like.shape[axis])
    parts, before = [(p.const(0, x.dtype, shape), Box.along(x.rank))], 0
    for start, length in spans:
        parts.append((p.narrow(x, axis, before, length), Box.along(x.rank, axis, start)))
        before += length
    return p.assemble(shape, parts, "over")


def _count(spans: Spans) -> int:
    return sum(hint(span.length) for span in spans)


def _pruned(value: Expr, args: Sequence[Expr], needed: Region) -> Expr:
    (x, roots), transform = args, value.attrs_as(Transform)
    axis, planes = transform.axis, hint(value.shape[0])
    nonzero = [_nonzero(x, k) for k in range(x.rank)]
    if not all(nonzero):
        return p.const(0, value.dtype, value.shape)
    made = {k: min(needed[k], nonzero[k], key=_count) for k in _same_axes(value, 0)}
    for k, spans in made.items():
        x = _kept(x, k, spans)
    if _product_is_quicker(x, value, _count(nonzero[axis]), _count(needed[axis])):
        given, made[axis] = nonzero[axis], needed[axis]
        result = fourier.as_product(_kept(x, axis, given), transform, planes, given, needed[axis])
    else:
        shape = p.resized((planes, *x.shape[1:]), axis, value.shape[axis])
        result = Expr(prims.DFT, (x, roots), shape, x.dtype, transform)
    for k, spans in made.items():
        result = _padded(result, k, spans, value)
    return result


def _product_is_quicker(x: Expr, value: Expr, given: int, wanted: int) -> bool:
    transform, planes = value.attrs_as(Transform), hint(x.shape[0] * value.shape[0])
    multiplications, n = given * wanted * planes, hint(transform.length)
    if not isinstance(transform.length, int):
        # A product is quick at every length only if one side is fixed, and each call builds it.
        signals = math.prod(map(hint, p.resized(x.shape, transform.axis)[1:]))
        is_pruned = given < hint(x.shape[transform.axis]) or wanted < hint(
            value.shape[transform.axis]
        )
        if not is_pruned or signals < 64:
            return False
    cost = _FFT_COST if transform.axis == x.rank - 1 else _STRIDED_FFT_COST
    return multiplications <= (cost * planes // 2 + 2 * _largest_factor(n)) * n


def _largest_factor(n: int) -> int:
    """The largest prime factor of a length, if that is too large for a butterfly, or else 0."""
    factor = 2
    while factor * factor <= n:
        n, factor = (n, factor + 1) if n % factor else (n // factor, factor)
    return n if n > 5 else 0
