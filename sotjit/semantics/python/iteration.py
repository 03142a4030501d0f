"""Traces the iterator protocol, `enumerate` and `zip`."""

from __future__ import annotations

import collections.abc
import functools
import operator
import types
from typing import Any

import paddle

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.semantics.python.attributes import call_special
from sotjit.semantics.python.constant_folding import fold
from sotjit.semantics.python.counted_iterators import CountedIterator, over_items, over_range
from sotjit.semantics.python.generators import advance
from sotjit.semantics.tracer import Tracer, rule
from sotjit.values.base import FALSE, NONE, Constant, Emitter, Object, Raised, Value
from sotjit.values.containers import Sequence
from sotjit.values.invocations import Generator
from sotjit.values.iterators import ConstantIterator, Iterator, SnapshotIterator
from sotjit.values.tensors import ConstantArray, Tensor


@rule(iter)
def get_iterator(t: Tracer, value: Value) -> Value:
    if isinstance(value, Iterator | Generator):
        return value
    if isinstance(value, Constant):
        if value.cls not in (str, bytes, range, frozenset):
            raise t.error(TypeError)
        return over_range(t, value) or ConstantIterator(t.heap, value)
    if isinstance(value, ConstantArray) and value.contents.ndim:
        return snapshot(t, type(iter(value.contents.flat)), value.rows())
    method = t.heap.classes.lookup(value.cls, "__iter__")
    if method and method.cls is types.WrapperDescriptorType:
        if t.heap.classes.lookup(method.real.__objclass__, "__next__"):
            return value  # A built-in iterator.
    if result := call_special(t, value, "__iter__"):
        if not t.heap.classes.lookup(result.cls, "__next__"):
            raise t.error(TypeError)
        return result
    if not t.heap.classes.lookup(value.cls, "__getitem__") or issubclass(value.cls, dict):
        raise t.error(TypeError)
    if counted := counted_rows(t, value):
        return counted
    return t.call(t.heap.polyfill(_rows if isinstance(value, Tensor) else _by_index), value)


def counted_rows(t: Tracer, value: Value, is_reversed: bool = False) -> Value | None:
    """An iterator over the rows of a tensor, if their number is symbolic."""
    if not (isinstance(value, Tensor) and value.cls is paddle.Tensor and value.shape):
        return None
    row = functools.partial(t.call, t.heap.known(operator.getitem), value)
    return over_items(t, value, value.shape[0], row, is_reversed)


def _rows(tensor: Any) -> collections.abc.Iterator[Any]:
    for row in range(len(tensor)):
        yield tensor[row]


def _by_index(sequence: Any) -> collections.abc.Iterator[Any]:
    index = 0
    while True:
        try:
            item = sequence[index]
        except (IndexError, StopIteration):
            return
        yield item
        index += 1


def snapshot(t: Tracer, cls: type, items: list[Value]) -> Value:
    escapes = Break(
        graph_breaks.UNSUPPORTED, f"a {cls.__name__} that outlives the graph", t.origin()
    )
    return SnapshotIterator(t.heap, cls, items, escapes)


def next_item(t: Tracer, iterator: Value) -> Value | None:
    """Advance any symbolic iterator and return its next item, or None if it is exhausted."""
    if isinstance(iterator, Iterator):
        return iterator.next()
    if isinstance(iterator, Generator):
        value, returned = advance(t, iterator, NONE)
        return None if returned else value
    try:
        result = call_special(t, iterator, "__next__")
    except Raised as raised:
        if not issubclass(raised.exception.cls, StopIteration):
            raise
        return None
    if result is None:
        raise t.error(TypeError)
    return result


def iterate(t: Tracer, value: Value) -> collections.abc.Iterator[Value]:
    iterator = get_iterator(t, value)
    while item := next_item(t, iterator):
        t.count_instruction()
        yield item


def unpack(t: Tracer, value: Value) -> list[Value]:
    """All the items of a symbolic iterable, as a list of values that may be lazy."""
    if isinstance(value, Sequence) and value.cls in (tuple, list):
        t.heap.journal.note_read(value)
        return list(value.items)
    return list(iterate(t, value))


@rule(next)
def next_(t: Tracer, iterator: Value, default: Value | None = None) -> Value | None:
    polyfilled = isinstance(iterator, Generator) and iterator.cls is not types.GeneratorType
    if default is None and not polyfilled and not isinstance(iterator, Iterator):
        return call_special(t, iterator, "__next__")
    if item := next_item(t, iterator) or default:
        return item
    raise t.error(StopIteration, value=NONE)


class Enumerate(Iterator):
    """A symbolic `enumerate` over any symbolic iterator. It can be reconstructed half consumed."""

    def __init__(self, t: Tracer, inner: Value, count: Value) -> None:
        super().__init__(t.heap, enumerate)
        self.t, self.inner, self.count = t, inner, count

    def next(self) -> Value | None:
        if (item := next_item(self.t, self.inner)) is None:
            return None
        count, self.count = self.count, fold(self.t, operator.add, self.count, Constant(1))
        return Sequence(self.heap, tuple, (count, item))

    def create(self, out: Emitter) -> str:
        return out.define(self, "enumerate({}, {})", self.inner, self.count)


class Zip(Iterator):
    """A symbolic `zip` over symbolic iterators. It can be reconstructed half consumed."""

    def __init__(self, t: Tracer, inners: list[Value], strict: bool) -> None:
        super().__init__(t.heap, zip)
        self.t, self.inners, self.strict = t, inners, strict

    def next(self) -> Value | None:
        items: list[Value] = []
        for inner in self.inners:
            if (item := next_item(self.t, inner)) is None:
                if self.strict and (items or any(next_item(self.t, i) for i in self.inners[1:])):
                    raise self.t.error(ValueError)
                return None
            items.append(item)
        return Sequence(self.heap, tuple, items) if items else None

    def create(self, out: Emitter) -> str:
        return out.define(
            self, f"zip({'{}, ' * len(self.inners)}strict={self.strict})", *self.inners
        )


def counted_parts(iterator: Value) -> list[CountedIterator]:
    """The iterators that `iterator` advances, if all of them are counted."""
    if isinstance(iterator, Enumerate):
        return counted_parts(iterator.inner)
    if isinstance(iterator, Zip):
        parts = [*map(counted_parts, iterator.inners)]
        found = [each for part in parts for each in part]
        return found if all(parts) and len({*found}) == len(found) else []
    return [iterator] if isinstance(iterator, CountedIterator) else []


@rule(enumerate)
def enumerate_(t: Tracer, iterable: Value, start: Value = Constant(0)) -> Value | None:  # noqa: B008
    return Enumerate(t, get_iterator(t, iterable), start) if start.cls is int else None


@rule(zip)
def zip_(t: Tracer, *iterables: Value, strict: Value = FALSE) -> Value:
    return Zip(t, [get_iterator(t, iterable) for iterable in iterables], bool(strict.python()))


def disguised(cls: type, value: Any) -> Any:
    """Make a polyfill's generator or function appear to traced code as an instance of `cls`.

    It exists only to be traced: `disguise` is its rule.
    """
    raise NotImplementedError("this function is only ever traced")


@rule(disguised)
def disguise(t: Tracer, cls: Value, value: Object) -> Value:
    name = cls.real.__name__
    escapes = Break(
        graph_breaks.UNSUPPORTED, f"a {name} object that outlives the graph", t.origin()
    )
    if isinstance(value, Generator):
        value.cls, value.escapes = cls.real, escapes
        return value
    result = Object(t.heap, cls.real, polyfill=value)
    result.escape_break = escapes
    return result


@rule(operator.itemgetter.__call__, operator.attrgetter.__call__)
def call_disguised(t: Tracer, function: Object, argument: Value) -> Value | None:
    return None if function.source else t.call(function.field("polyfill"), argument)
