"""Symbolic iterators over built-in containers. Most can be reconstructed when partly consumed."""

from __future__ import annotations

import gc
import sys
from collections import OrderedDict, deque
from collections.abc import Callable
from itertools import islice
from typing import Any

from sotjit.cpython._atomic import is_only_thread
from sotjit.cpython._objects import MISSING
from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.guards.checks import Equals, Is, LongerThan
from sotjit.guards.sources import Attribute, Call, Indirect, Item
from sotjit.values.base import MUTATION, AbstractHeap, Constant, Emitter, Object, Value
from sotjit.values.containers import Mapping, Sequence


class Iterator(Object):
    """The base of symbolic iterators. A subclass gives its items by index, through `item`."""

    taken = 0
    finished = False

    def next(self) -> Value | None:
        """Advance the iterator and return its next item, or None if it is exhausted."""
        item = None if self.finished else self.item(self.taken)
        self.finished = item is None
        self.taken += 0 if item is None else 1
        return item

    def item(self, index: int) -> Value | None:
        raise NotImplementedError

    def fill(self, out: Emitter) -> None:
        if self.taken or self.finished:
            out.later("{}({}, {})", skip, self, None if self.finished else self.taken)


def skip(iterator: Any, count: int | None) -> None:
    deque(islice(iterator, count), 0)


class SequenceIterator(Iterator):
    """A symbolic iterator over a list or tuple. It sees changes made to the list meanwhile."""

    def __init__(self, sequence: Sequence) -> None:
        super().__init__(sequence.heap, type(iter(sequence.base())))
        self.sequence = sequence

    def item(self, index: int) -> Value | None:
        items = self.sequence.items
        return items[index].force() if index < len(items) else None

    def create(self, out: Emitter) -> str:
        base = self.sequence.base
        if self.finished:
            return out.define(self, "iter({}())", base)
        return out.define(self, "{}.__iter__({})", base, self.sequence)

    def fill(self, out: Emitter) -> None:
        out.later("{}.__setstate__({})", self, self.taken)


class ConstantIterator(Iterator):
    """A symbolic iterator over a string, bytes, frozenset or range. A range's length may vary."""

    def __init__(self, heap: AbstractHeap, over: Constant) -> None:
        super().__init__(heap, type(iter(over.real)))
        self.over = over
        if over.cls is range and over.varies():
            assert over.source
            for name in ("start", "step"):
                heap.guards.require(Equals(Attribute(over.source, name), getattr(over.real, name)))
        else:
            over.python()
        self.rest = iter(over.real)

    def item(self, index: int) -> Value | None:
        real = next(self.rest, MISSING)
        if self.over.pending:
            self.heap.guards.require(LongerThan(self.over.source, index, real is not MISSING))
        return None if real is MISSING else self.heap.made(real)

    def create(self, out: Emitter) -> str:
        return out.define(self, "iter({})", self.over)


class SnapshotIterator(Iterator):
    """A symbolic iterator over items that were all listed when it was made.

    It cannot be reconstructed, so if it outlives the trace the graph breaks where it was made.
    """

    def __init__(
        self, heap: AbstractHeap, cls: type, items: list[Value], escape_break: Break
    ) -> None:
        super().__init__(heap, cls)
        self.items = items
        self.escape_break = self.needs_origin = escape_break
        self.is_valid: Callable[[], bool] = lambda: True

    def item(self, index: int) -> Value | None:
        if not self.is_valid():
            raise self.needs_origin
        return self.items[index].force() if index < len(self.items) else None


class MappingView(Object):
    """A symbolic `keys()`, `values()` or `items()` view of a dict. `kind` names the method."""

    def __init__(self, mapping: Mapping, base: Any, kind: str) -> None:
        super().__init__(mapping.heap, type(getattr(base(), kind)()))
        self.mapping, self.base, self.kind = mapping, base, kind

    def create(self, out: Emitter) -> str:
        return out.define(self, f"{{}}.{self.kind}({{}})", self.base, self.mapping)


class MappingIterator(Iterator):
    """A symbolic iterator over a dict view. Changing the dict's keys breaks the graph."""

    def __init__(self, view: MappingView) -> None:
        super().__init__(view.heap, type(iter(getattr(view.base(), view.kind)())))
        self.view, self.keys = view, list(view.mapping.load())
        self.version, self.origin = view.mapping.version, view.heap.origin()

    def _check_unchanged(self) -> None:
        if self.view.mapping.version != self.version and not self.finished:
            raise Break(
                graph_breaks.UNSUPPORTED, "a loop over a dict that changes size", self.origin
            )

    def item(self, index: int) -> Value | None:
        self._check_unchanged()
        if index >= len(self.keys):
            return None
        key, value = self.view.mapping.entries[self.keys[index]]
        if self.view.kind == "items":
            return Sequence(self.heap, tuple, (key, value))
        return (key if self.view.kind == "keys" else value).force()

    def create(self, out: Emitter) -> str:
        self._check_unchanged()
        if self.view.mapping in self.heap.mutated:  # It would be made before the changes.
            raise Break(
                graph_breaks.UNSUPPORTED, "a loop over a dict that was changed", self.origin
            )
        return out.define(self, "iter({})", self.view)


class Lookahead(Iterator):
    """A symbolic value for an iterator that existed before the call.

    Its items are read with `peek`, and the real iterator advances only when the journal is
    replayed.
    """

    def item(self, index: int) -> Value | None:
        heap = self.heap
        if index >= graph_breaks.MAX_LOOKAHEAD:
            raise Break(graph_breaks.LONG_LOOP)
        try:
            real = peek(self.real, index)
        except (TypeError, RuntimeError):
            raise Break(
                graph_breaks.UNSUPPORTED, f"an existing {self.cls.__name__} iterator"
            ) from None
        meaning = Item(Call(list, (self.source,)), index) if index else Call(next, (self.source,))
        peeker = _peek_indexed if self.cls in _INDEXED else peek
        source = Indirect(meaning, peeker, (self.source, index))
        heap.lookaheads.setdefault(self, heap.origin())
        if not heap.lifetimes.is_private(self):
            if not is_only_thread():
                raise Break(graph_breaks.SHARED_ITERATOR)
            heap.shared_iterators = True
        self.record(MUTATION, next, self, None)
        if real is MISSING:
            heap.guards.require(Is(source, MISSING))
            return None
        return heap.wrap(source, real)


_PLAIN_SEQUENCES = (range, list, tuple)
_INDEXED = {type(iter(over)) for over in ([0], (0,), range(0))}
_LISTED = {
    type(iter(getattr(base(), kind)()))
    for base in (dict, OrderedDict)
    for kind in ("keys", "values", "items")
}
PEEKABLE = {*_INDEXED, *_LISTED, enumerate, zip}


def peek(iterator: Any, ahead: int) -> Any:
    """The item that an iterator would give after `ahead` others, or MISSING, without advancing it.

    It raises TypeError for an iterator that cannot be inspected so.
    """
    kind = type(iterator)
    if kind not in PEEKABLE:
        raise TypeError
    if kind in _LISTED and any(map(_is_long, gc.get_referents(iterator))):
        raise TypeError  # Each peek would list all the rest.
    if kind in _INDEXED or kind in _LISTED:
        return _peek_indexed(iterator, ahead)
    _, args, *state = iterator.__reduce__()
    inner = range(1 if kind is enumerate else len(args))
    # An inner iterator that something else refers to could advance in between. The counted
    # references are the tuple's (for zip, its own tuple), the call's and enumerate's.
    if state or not inner or any(sys.getrefcount(args[i]) > 2 + (kind is enumerate) for i in inner):
        raise TypeError
    items = tuple(peek(args[i], ahead) for i in inner)
    if any(item is MISSING for item in items):
        return MISSING
    return (args[1] + ahead, items[0]) if kind is enumerate else items


def _is_long(part: Any) -> bool:
    return issubclass(type(part), dict) and dict.__len__(part) > graph_breaks.MAX_LOOKAHEAD


def _peek_indexed(iterator: Any, ahead: int) -> Any:
    """`peek` for an iterator whose `__reduce__` gives a sequence and perhaps a position in it."""
    reduced = iterator.__reduce__()
    whole = reduced[1][0]
    if type(whole) not in _PLAIN_SEQUENCES:
        raise TypeError
    at = ahead + (len(reduced) > 2 and reduced[2] or 0)
    return whole[at] if at < len(whole) else MISSING


def iterates_over(iterator: Any, container: object) -> bool:
    """Whether an iterator, or one nested in it, takes its items from `container`."""
    parts = iterator.__reduce__()[1] if type(iterator) is zip else gc.get_referents(iterator)
    return any(
        part is container or (type(part) in PEEKABLE and iterates_over(part, container))
        for part in parts
    )
