"""Rules for the methods of lists, tuples, deques and `paddle.Size`."""

from __future__ import annotations

import functools
import math
import operator
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.graph import sizes
from sotjit.guards.checks import Claim
from sotjit.guards.sources import Call
from sotjit.paddle_compat.versions import Size
from sotjit.semantics.python import classes, operators
from sotjit.semantics.python.constant_folding import fold
from sotjit.semantics.python.iteration import iterate as items_of
from sotjit.semantics.python.iteration import snapshot, unpack
from sotjit.semantics.python.operators import NOT_IMPLEMENTED, equal, truth
from sotjit.semantics.tracer import Tracer, rule
from sotjit.values.atomicity import WHOLE
from sotjit.values.base import FALSE, NONE, Constant, Value, boolean, is_none
from sotjit.values.containers import MAX_ITEMS, Sequence, Slice
from sotjit.values.iterators import SequenceIterator

_ALL = slice(None)


def methods(name: str, *owners: type) -> Any:
    """Register a rule for the method `name` of each of `owners` that defines it.

    The default owners are list, tuple and deque.
    """
    return rule(
        *(vars(owner)[name] for owner in owners or (list, tuple, deque) if name in vars(owner))
    )


@contextmanager
def _errors(t: Tracer) -> Iterator[None]:
    """A context that passes the tracer's own IndexError or ValueError to the traced program."""
    try:
        yield
    except (IndexError, ValueError) as error:
        raise t.error(type(error)) from None


def position(t: Tracer, key: Value) -> Any:
    """Convert a symbolic index or slice to a real int or slice, guarding its numbers."""
    if not isinstance(key, Slice):
        return operators.index(t, key).python()
    return key.converted(lambda end: None if is_none(end) else operators.index(t, end).python())


def _like(sequence: Sequence, items: Any) -> Sequence:
    """A new virtual sequence of `items`, of the type that slicing or adding `sequence` gives."""
    if sequence.base is deque:
        raise Break(graph_breaks.UNSUPPORTED, "this use of a deque")
    if sequence.cls is Size and not all(item.force().cls is int for item in items):
        raise Break(graph_breaks.UNSUPPORTED, "a paddle.Size of other things than ints")
    return Sequence(sequence.heap, Size if sequence.cls is Size else sequence.base, items)


@rule(list)
def new_list(t: Tracer, iterable: Value | None = None, /) -> Value:
    return Sequence(t.heap, list, unpack(t, iterable) if iterable else ())


@rule(tuple)
def new_tuple(t: Tracer, iterable: Value | None = None, /) -> Value:
    if iterable and iterable.cls is tuple:
        return iterable
    return Sequence(t.heap, tuple, unpack(t, iterable) if iterable else ())


@rule(Size)
def new_size(t: Tracer, items: Value, /) -> Value | None:
    return _like(Sequence(t.heap, Size), items.items) if isinstance(items, Sequence) else None


@rule(tuple.__new__)
def new_tuple_subclass(t: Tracer, cls: Value, iterable: Value | None = None, /) -> Value:
    instance = classes.allocate(t, tuple, cls)
    instance.known = unpack(t, iterable) if iterable else []  # type: ignore[attr-defined]
    return instance


@rule(list.__init__, deque.__init__)
def initialise(t: Tracer, self: Sequence, iterable: Any = None, maxlen: Value = NONE) -> Any:
    if self.source or (self.base is list and not is_none(maxlen)):
        return None
    with _errors(t):
        self.known = [] if self.base is list else deque((), maxlen.python())
    return extend(t, self, iterable) if iterable else NONE


@methods("__len__")
def length(t: Tracer, self: Sequence) -> Value:
    t.heap.journal.note_read(self)
    if self.loaded or self.base is tuple or (self.base is deque and self.known):
        return Constant(len(self.items))
    real, change = self.real_length(), len(self.known) - abs(self.popped)
    return fold(t, operator.add, real, Constant(change)) if change else real


@methods("__iter__")
def iterate(t: Tracer, self: Sequence) -> Value:
    t.heap.journal.note_read(self)
    if self.base is deque:
        return _watching(t, self, type(iter(deque())), list(self.items))
    return SequenceIterator(self)


def _watching(t: Tracer, self: Sequence, cls: type, items: list[Value]) -> Value:
    iterator: Any = snapshot(t, cls, items)
    before = list(self.items)
    iterator.is_valid = lambda: list(self.items) == before
    return iterator


@methods("__reversed__")
def iterate_backwards(t: Tracer, self: Sequence) -> Value:
    return _watching(t, self, type(reversed(self.base())), list(self.items)[::-1])


@methods("__getitem__", list, tuple, deque, Size)
def get_item(t: Tracer, self: Sequence, key: Value) -> Value:
    if (
        isinstance(key, Constant)
        and key.cls is int
        and key.varies()
        and (item := self.item_at(key))
    ):
        return item
    at = position(t, key)
    if at == slice(None) and self.cls is tuple:
        return self
    t.heap.journal.note_read(self, WHOLE if type(at) is slice else at)
    with _errors(t):
        return _like(self, list(self.items)[at]) if type(at) is slice else self.item(at)


@methods("__setitem__")
def set_item(t: Tracer, self: Sequence, key: Value, value: Value) -> Value | None:
    at = position(t, key)
    if type(at) is slice and self.base is deque:
        return None
    new: Any = unpack(t, value) if type(at) is slice else value
    with _errors(t):
        old, self.items[at] = self.items[at], new
    if type(at) is slice:
        staying = set(new)
        t.heap.journal.note_removal(self, *(item for item in old if item not in staying))
        self.mutate("__setitem__", at, Sequence(t.heap, tuple, new))
    else:
        self.assign(self.location(at, at), old, value)
    return NONE


@methods("append")
def append(t: Tracer, self: Sequence, value: Value, /) -> Value:
    self.append(value)
    return NONE


@methods("extend")
def extend(t: Tracer, self: Sequence, iterable: Value, /) -> Value:
    # A generator may look at what has been appended so far.
    for item in unpack(t, iterable) if isinstance(iterable, Sequence) else items_of(t, iterable):
        self.append(item)
    return NONE


@methods("__iadd__")
def extend_in_place(t: Tracer, self: Sequence, iterable: Value) -> Value:
    extend(t, self, iterable)
    return self


def _mirrored(name: str, t: Tracer, self: Sequence, *plain: Any) -> Value | None:
    """Apply a method that only moves or removes items to a symbolic sequence, and journal it."""
    items = self.items
    try:
        with _errors(t):
            result = getattr(items, name)(*plain)
    except TypeError:
        return None
    if result:
        t.heap.journal.note_removal(self, result)
    self.mutate(name, *plain)
    return result.force() if result else NONE


def rearrange(name: str, t: Tracer, self: Sequence, *args: Value) -> Value | None:
    return _mirrored(name, t, self, *(position(t, at) for at in args[:1]), *args[1:])


for _name in ("insert", "rotate", "reverse"):
    methods(_name)(functools.partial(rearrange, _name))


@methods("appendleft")
def append_left(t: Tracer, self: Sequence, value: Value, /) -> Value | None:
    if self.items:
        self.note_eviction(-1)
    return _mirrored("appendleft", t, self, value)


def _pop(name: str, t: Tracer, self: Sequence, *args: Value) -> Value | None:
    plain = [position(t, at) for at in args]
    ends = ([], [0], [-1]) if self.base is list else ([],)
    if plain in ends and (item := self.take(from_front=name == "popleft" or plain == [0])):
        t.heap.journal.note_removal(self, item)
        self.mutate(name, *plain)
        return item.force()
    return _mirrored(name, t, self, *plain)


for _name in ("pop", "popleft"):
    methods(_name)(functools.partial(_pop, _name))


@methods("__delitem__")
def delete_item(t: Tracer, self: Sequence, key: Value) -> Value | None:
    at = position(t, key)
    if self.source:
        with _errors(t):
            removed = list(self.items)[at]
        t.heap.journal.note_removal(self, *(removed if type(at) is slice else [removed]))
    return _mirrored("__delitem__", t, self, at)


@methods("clear")
def clear(t: Tracer, self: Sequence) -> Value | None:
    if self.loaded:  # The code may have depended on the contents.
        t.heap.journal.note_removal(self)
    for item in self.items if self.source else ():
        t.heap.journal.note_drop(item)
    return _mirrored("clear", t, self)


def _find(t: Tracer, self: Sequence, value: Value, within: slice = _ALL) -> Iterator[int]:
    t.heap.journal.note_read(self)
    return (at for at, item in [*enumerate(self.items)][within] if equal(t, item.force(), value))


def _search(t: Tracer, search: Callable[..., int], self: Sequence, *args: Value) -> Constant | None:
    """Leave a search of a list of ints to the fragment, if the list's length keeps changing.

    Such a list often comes from `tolist()`. The result is None for any other search.
    """
    if self.loaded or self.cls not in (list, tuple) or self in t.heap.mutated:
        return None
    numbers = [x for x in args if isinstance(x, Constant) and x.cls is int]
    if len(numbers) < len(args) or not _has_only_ints(self.real):
        return None
    if not self.real_length().varies():
        return None
    assert self.source
    t.heap.forbid_summaries()
    t.heap.journal.note_read(self)
    t.heap.guards.require(Claim(self.source, "has only ints", Call(_has_only_ints, (self.source,))))
    source = Call(search, (self.source, *(number.part() for number in numbers)))
    self.observed.append((source, search, self, *numbers))
    result = t.heap.integer(source, search(self.real, *(number.real for number in numbers)))
    result.computed = True
    return result


def _has_only_ints(items: list[Any]) -> bool:
    return {*map(type, items)} <= {int}


def index_or_minus_one(items: list[int], *args: int) -> int:
    try:
        return items.index(*args)
    except ValueError:
        return -1


def _is_found(t: Tracer, at: Value) -> bool:
    return truth(t, operators.compare(t, "ge", at, Constant(0)))


@methods("__contains__")
def contains(t: Tracer, self: Sequence, value: Value) -> Value:
    if at := _search(t, index_or_minus_one, self, value):
        return boolean(_is_found(t, at))
    return boolean(next(_find(t, self, value), None) is not None)


@methods("count")
def count(t: Tracer, self: Sequence, value: Value, /) -> Value:
    return _search(t, self.base.count, self, value) or Constant(len(list(_find(t, self, value))))


@methods("index")
def index(t: Tracer, self: Sequence, value: Value, /, *bounds: Value) -> Value:
    if len(bounds) > 2:
        raise t.error(TypeError)
    if found := _search(t, index_or_minus_one, self, value, *bounds):
        if not _is_found(t, found):
            raise t.error(ValueError)
        return found
    within = slice(
        *(operators.index(t, end).python() for end in bounds), *[None] * (2 - len(bounds))
    )
    if (at := next(_find(t, self, value, within), None)) is None:
        raise t.error(ValueError)
    return Constant(at)


@methods("remove")
def remove(t: Tracer, self: Sequence, value: Value, /) -> Value | None:
    return delete_item(t, self, index(t, self, value))


@methods("copy", list)
def copy(t: Tracer, self: Sequence) -> Value:
    t.heap.journal.note_read(self)
    return Sequence(t.heap, list, self.items)


@methods("__add__", list, tuple, Size)
def concatenate(t: Tracer, self: Sequence, other: Value) -> Value:
    if not isinstance(other, Sequence) or (other.base is not self.base and self.cls is not Size):
        return NOT_IMPLEMENTED
    return _like(self, [*self.items, *other.items])


@methods("__radd__", Size)
def prepend(t: Tracer, self: Sequence, other: Value) -> Value | None:
    if not isinstance(other, Sequence):
        return None
    items = [*other.forced(), *self.items]
    if other.base is list and not all(item.force().cls is int for item in items):
        return None
    return _like(self, items)


@methods("__mul__", list, tuple, Size)
@methods("__rmul__", list, tuple, Size)
def repeat(t: Tracer, self: Sequence, times: Value) -> Value | None:
    number = operators.index(t, times).python()
    return _like(self, self.items * number) if len(self.items) * number < MAX_ITEMS else None


@methods("numel", Size)
def element_count(t: Tracer, self: Sequence) -> Value:
    return t.call(t.heap.known(math.prod), self)


def _all_equal(t: Tracer, left: list[Any], right: list[Any]) -> bool:
    """Whether two equally long lists of symbolic values are equal item by item.

    Unequal shapes get one guard on the whole comparison, which holds more often than a guard for
    each size.
    """
    if all(isinstance(item, Constant) and item.cls is int for item in left + right):
        tests = [sizes.apply("eq", a.number(), b.number()) for a, b in zip(left, right)]
        if not all(map(sizes.hint, tests)):
            if not any(test is False for test in tests):
                unknown = [test for test in tests if test is not True]
                t.heap.shapes.decide(
                    functools.reduce(functools.partial(sizes.apply, "and"), unknown)
                )
            return False
    return all(equal(t, a, b) for a, b in zip(left, right))


def _compare(name: str, t: Tracer, self: Sequence, other: Value) -> Value:
    if not isinstance(other, Sequence) or (other.base is not self.base and self.cls is not Size):
        return NOT_IMPLEMENTED
    if name in ("eq", "ne"):
        same = len(self.items) == len(other.items) and _all_equal(t, self.forced(), other.forced())
        return boolean(same == (name == "eq"))
    for a, b in zip(self.forced(), other.forced()):
        if not equal(t, a, b):
            return operators.compare(t, name, a, b)
    return boolean(getattr(operator, name)(len(self.items), len(other.items)))


for _name in operators.COMPARISONS.values():
    methods(f"__{_name}__", list, tuple, deque, Size)(functools.partial(_compare, _name))


@rule(sorted)
def sorted_(t: Tracer, iterable: Value, /, *, key: Value = NONE, reverse: Value = FALSE) -> Value:
    items = [item.force() for item in unpack(t, iterable)]
    keys: Any = items if is_none(key) else [t.call(key, item) for item in items]
    # CPython's own sort decides which comparisons are made.
    less: Any = functools.cmp_to_key(
        lambda a, b: -truth(t, operators.compare(t, "lt", keys[a], keys[b]))
    )
    order = sorted(range(len(items)), key=less, reverse=truth(t, reverse))
    return Sequence(t.heap, list, (items[at] for at in order))


@rule(list.sort)
def sort(t: Tracer, self: Sequence, /, *, key: Value = NONE, reverse: Value = FALSE) -> Any:
    ordered = sorted_(t, copy(t, self), key=key, reverse=reverse)
    return set_item(t, self, operators.make_slice(t, NONE, NONE), ordered)
