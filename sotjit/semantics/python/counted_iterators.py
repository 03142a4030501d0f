"""Iterators whose length is symbolic. A `for` loop over one can be rolled into a `loop` node."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.graph.sizes import Size, Sym, hint
from sotjit.guards.checks import LongerThan
from sotjit.semantics.tracer import Tracer
from sotjit.values.base import Constant, Emitter, Value
from sotjit.values.iterators import Iterator


class CountedIterator(Iterator):
    """A symbolic iterator that can give the item at a symbolic position.

    `site` names the instruction that made it, and `over` is what it iterates.
    """

    taken: Any  # A `Sym` from a rolled turn on.

    def __init__(
        self,
        t: Tracer,
        cls: type,
        site: Hashable,
        over: Value,
        length: Callable[[], Size],
        pick: Callable[[Size], Value],
    ) -> None:
        super().__init__(t.heap, cls)
        self.site, self.over, self.length, self.pick = site, over, length, pick
        self.escape_break = Break(
            graph_breaks.UNSUPPORTED, "an iterator that outlives the graph", t.origin()
        )

    def item(self, index: Size) -> Value | None:
        return self.pick(index) if self.heap.shapes.holds("lt", index, self.length()) else None


class _RangeIterator(CountedIterator):
    is_reversed = False

    def item(self, index: Size) -> Value | None:
        if isinstance(index, Sym):
            return super().item(index)
        exists = index < hint(self.length())
        self.heap.guards.require(LongerThan(self.over.source, index, exists))
        return self.pick(index) if exists else None

    def create(self, out: Emitter) -> str:
        return out.define(self, "reversed({})" if self.is_reversed else "iter({})", self.over)


def over_range(t: Tracer, over: Value, is_reversed: bool = False) -> CountedIterator | None:
    """An iterator over a range whose ends vary between calls, or None if it is to be unrolled."""
    if not (isinstance(over, Constant) and over.range_arguments and over.varies()):
        return None
    if (site := t.loop_site()) is None:
        return None
    given = over.range_arguments
    ends = [x.number() for x in given[:2]]
    start, stop = ends if len(ends) == 2 else (0, *ends)
    step = given[2].python() if len(given) == 3 else 1
    length = ((stop - start if step > 0 else start - stop) + abs(step) - 1) // abs(step)
    if not isinstance(length, Sym):
        return None
    if is_reversed:
        start, step = start + (length - 1) * step, -step
    pick = lambda position: t.heap.number(t.heap.shapes.simplify(start + position * step))
    iterator = _RangeIterator(t, type(iter(over.real)), site, over, lambda: length, pick)
    iterator.escape_break, iterator.is_reversed = None, is_reversed
    return iterator


def over_items(
    t: Tracer, over: Value, length: Size, item: Callable[[Value], Value], is_reversed: bool = False
) -> CountedIterator | None:
    """An iterator over `item(0)` to `item(length - 1)`, or None if it is to be unrolled."""
    if not isinstance(length, Sym) or t.heap.shapes.depends_on_data(length):
        return None
    if (site := t.loop_site()) is None:
        return None
    pick = lambda position: item(t.heap.number(length - 1 - position if is_reversed else position))
    cls = reversed if is_reversed else _SEQUENCE_ITERATOR
    return CountedIterator(t, cls, site, over, lambda: length, pick)


class _Indexed:
    def __getitem__(self, index: int) -> None: ...


_SEQUENCE_ITERATOR = type(iter(_Indexed()))
