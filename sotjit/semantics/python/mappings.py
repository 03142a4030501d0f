"""Rules for the methods of dicts and sets."""

from __future__ import annotations

import functools
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from typing import Any

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.guards.checks import Contains
from sotjit.semantics.python import id_keys, operators
from sotjit.semantics.python.attributes import call_special, find_attribute
from sotjit.semantics.python.iteration import iterate, snapshot, unpack
from sotjit.semantics.python.operators import NOT_IMPLEMENTED
from sotjit.semantics.python.sequences import methods
from sotjit.semantics.tracer import Tracer, polyfill, rule
from sotjit.values.base import NONE, Constant, Value, boolean, is_none
from sotjit.values.containers import Mapping, Sequence, is_plain_key
from sotjit.values.iterators import MappingIterator, MappingView
from sotjit.values.sets import Set

_DICTS = (dict, OrderedDict)
_KINDS = ("keys", "values", "items")
_VIEWS = {kind: type(getattr({}, kind)()) for kind in _KINDS}
_ORDERED_VIEWS = [type(getattr(OrderedDict(), kind)()) for kind in _KINDS]


def _changes(name: str) -> Any:
    """Register a rule for the mutating method `name` of both dict and OrderedDict.

    The rule declines a call that would bypass an OrderedDict's order or a subclass's overrides.
    """

    def register(implementation: Any) -> Any:
        def checked(owner: type, t: Tracer, self: Mapping, /, *args: Value, **kwargs: Value) -> Any:
            ordered = self.base is OrderedDict
            overridable = ordered and self.cls is not OrderedDict and name in ("pop", "setdefault")
            if ordered != (owner is OrderedDict) or overridable:
                return None
            return implementation(t, self, *args, **kwargs)

        for owner in _DICTS:
            rule(vars(owner)[name])(functools.partial(checked, owner))
        return implementation

    return register


def pairs(t: Tracer, source: Value, only_mappings: bool = False) -> Iterable[tuple[Value, Value]]:
    """The symbolic (key, value) pairs that `dict.update(source)` would store."""
    if isinstance(source, Mapping) and (
        source.cls in _DICTS or t.heap.class_attribute(source.cls, "__iter__") is dict.__iter__
    ):
        t.heap.journal.note_read(source)
        return list(source.load().values())
    if keys := find_attribute(t, source, "keys"):
        listed = list(iterate(t, t.call(keys)))
        return ((key, operators.get_item(t, source, key)) for key in listed)
    if only_mappings:
        raise t.error(TypeError)
    return (_pair(t, item) for item in iterate(t, source))


def _pair(t: Tracer, item: Value) -> tuple[Value, Value]:
    if len(parts := unpack(t, item)) != 2:
        raise t.error(ValueError)
    return parts[0].force(), parts[1]


@_changes("__init__")
@_changes("update")
def update(t: Tracer, self: Mapping, source: Value | None = None, /, **more: Value) -> Value:
    entries = pairs(t, source) if source else []
    for key, value in itertools.chain(entries, zip(map(Constant, more), more.values())):
        if self.base is OrderedDict and self.cls is not OrderedDict:
            operators.set_item(t, self, key, value.force())
        else:
            self.store(key, value)
    return NONE


@rule(defaultdict.__init__)
def init_default(
    t: Tracer, self: Mapping, factory: Value = NONE, /, *args: Value, **more: Value
) -> Any:
    if not (is_none(factory) or t.heap.classes.lookup(factory.cls, "__call__")):
        return None
    self.set_field("default_factory", vars(defaultdict)["default_factory"], factory)
    return update(t, self, *args, **more)


@polyfill(defaultdict.copy)
def copy_default(self: defaultdict[Any, Any]) -> defaultdict[Any, Any]:
    return type(self)(self.default_factory, self)


@rule(defaultdict.__missing__)
def missing(t: Tracer, self: Mapping, key: Value) -> Value:
    factory = self.field("default_factory")
    if factory is None or is_none(factory):
        raise t.error(KeyError)
    value = t.call(factory)
    operators.set_item(t, self, key, value)
    return value


def _look_up(t: Tracer, self: Mapping, key: Value) -> Value | None:
    if id_keys.applies(t, self, key):
        return id_keys.look_up(t, self, key)
    t.heap.journal.note_read(self, mirror := key.key())
    return self.get(mirror)


@rule(dict.__getitem__)
def get_item(t: Tracer, self: Mapping, key: Value) -> Value:
    if found := _look_up(t, self, key) or call_special(t, self, "__missing__", key):
        return found.force()
    raise t.error(KeyError)


@rule(dict.get)
def get(t: Tracer, self: Mapping, key: Value, default: Value = NONE, /) -> Value:
    return (_look_up(t, self, key) or default).force()


@rule(dict.__contains__)
def contains(t: Tracer, self: Mapping, key: Value) -> Value:
    return boolean(_look_up(t, self, key))


@rule(dict.__len__)
def length(t: Tracer, self: Mapping) -> Value:
    t.heap.journal.note_read(self)
    return Constant(len(self.load())) if self.loaded or self.writes else self.real_length()


@_changes("__setitem__")
def set_item(t: Tracer, self: Mapping, key: Value, value: Value) -> Value:
    if self.source:
        id_keys.require_steady(key)
    self.store(key, value)
    return NONE


@_changes("__delitem__")
def delete_item(t: Tracer, self: Mapping, key: Value) -> Value:
    if not self.remove(key):
        raise t.error(KeyError)
    return NONE


@_changes("pop")
def pop(t: Tracer, self: Mapping, key: Value, default: Value | None = None, /) -> Value:
    if (found := _look_up(t, self, key) or default) is None:
        raise t.error(KeyError)
    self.remove(key)
    return found.force()


@_changes("setdefault")
def set_default(t: Tracer, self: Mapping, key: Value, default: Value = NONE, /) -> Value:
    if _look_up(t, self, key) is None:
        self.store(key, default)
    return get(t, self, key)


@_changes("clear")
def clear(t: Tracer, self: Mapping) -> Value:
    if self.source and self.cls is dict:
        t.heap.journal.forget_changes(self)
    self.clear()
    return NONE


@rule(dict.popitem)
def pop_item(t: Tracer, self: Mapping) -> Value | None:
    if self.base is OrderedDict or not self.load():
        return None
    entry = next(reversed(self.entries.values()))
    self.remove(entry[0])
    return Sequence(t.heap, tuple, entry)


@methods("copy", *_DICTS)
def copy(t: Tracer, self: Mapping) -> Value | None:
    if self.cls not in _DICTS:
        return None
    t.heap.journal.note_read(self)
    result = Mapping(t.heap, self.cls)
    result.entries = dict(self.load())
    return result


@rule(dict.__or__)
def merge(t: Tracer, self: Mapping, other: Value) -> Value | None:
    if not isinstance(other, Mapping):
        return NOT_IMPLEMENTED
    result = Mapping(t.heap)
    for source in (self, other):
        update(t, result, source)
    return result


@rule(dict.__ior__)
def merge_in_place(t: Tracer, self: Mapping, other: Value) -> Value | None:
    return None if self.base is OrderedDict else update(t, self, other) and self


def _compare(wanted: bool, t: Tracer, self: Mapping, other: Value) -> Value:
    if not isinstance(other, Mapping):
        return NOT_IMPLEMENTED
    mine, theirs = self.load(), other.load()
    same = mine.keys() == theirs.keys() and all(
        operators.equal(t, value.force(), theirs[key][1].force())
        for key, (_, value) in mine.items()
    )
    return boolean(same == wanted)


rule(dict.__eq__)(functools.partial(_compare, True))
rule(dict.__ne__)(functools.partial(_compare, False))


def _view(base: Any, kind: str, t: Tracer, self: Mapping) -> MappingView:
    if base is dict and self.base is OrderedDict:  # Its order may differ from the dict's.
        raise Break(graph_breaks.UNSUPPORTED, "a dict's method on an OrderedDict")
    t.heap.journal.note_read(self)
    return MappingView(self, base, kind)


for _base in _DICTS:
    rule(_base.__iter__)(lambda t, self, base=_base: MappingIterator(_view(base, "keys", t, self)))
    for _kind in _KINDS:
        rule(vars(_base)[_kind])(functools.partial(_view, _base, _kind))


@methods("__iter__", *_VIEWS.values(), *_ORDERED_VIEWS)
def iterate_view(t: Tracer, view: Value) -> Value | None:
    return MappingIterator(view) if isinstance(view, MappingView) else None


@methods("__len__", *_VIEWS.values())
def view_length(t: Tracer, view: Value) -> Value | None:
    return length(t, view.mapping) if isinstance(view, MappingView) else None


@rule(_VIEWS["keys"].__contains__)
def view_contains(t: Tracer, view: Value, key: Value) -> Value | None:
    return contains(t, view.mapping, key) if isinstance(view, MappingView) else None


@rule(set.__init__, set.update)
def add_all(t: Tracer, self: Set, *iterables: Value) -> Value | None:
    for iterable in iterables:
        if self.source is None and isinstance(iterable, Constant) and iterable.cls is frozenset:
            self.change("update", iterable)
        elif isinstance(iterable, Set) or iterable.cls is dict:
            # These are merged wholesale, which gives another order than adding one by one.
            keys = iterable.load()  # type: ignore[attr-defined]
            self.load().update(keys if isinstance(iterable, Mapping) else keys.copy())
            if self.source:
                return None
            self.escape_break = _derived(t)
        else:
            for item in iterate(t, iterable):
                self.change("add", item)
    return NONE


def _derived(t: Tracer) -> Break:
    return Break(
        graph_breaks.UNSUPPORTED, "a set made from others that outlives the graph", t.origin()
    )


@rule(set.add)
def add(t: Tracer, self: Set, item: Value, /) -> Value:
    self.change("add", item)
    return NONE


@rule(set.discard)
def discard(t: Tracer, self: Set, item: Value, /) -> Value:
    self.change("discard", item)
    return NONE


@rule(set.remove)
def remove(t: Tracer, self: Set, item: Value, /) -> Value:
    if not self.contains(item.key()):
        raise t.error(KeyError)
    t.heap.journal.note_removal(self)
    return discard(t, self, item)


@rule(set.pop)
def pop_member(t: Tracer, self: Set) -> Value | None:
    if self.source or not self.ordered():
        return None
    self.escape_break = self.escape_break or _derived(t)
    return t.heap.made(self.members.pop())


@rule(set.__contains__)
def set_contains(t: Tracer, self: Set, item: Value) -> Value:
    t.heap.journal.note_read(self, item.key())
    return boolean(self.contains(item.key()))


@rule(frozenset.__contains__)
def frozenset_contains(t: Tracer, self: Value, item: Value) -> Value | None:
    """Trace `in` on an external frozenset that is not a constant, such as one of classes."""
    if self.cls is not frozenset or not self.source or not is_plain_key(key := item.key()):
        return None
    t.heap.guards.require(Contains(self.source, key, found := key in self.real))
    return boolean(found)


@rule(set.__len__)
def set_length(t: Tracer, self: Set) -> Value:
    return Constant(len(self.load())) if self.loaded or self.history else self.real_length()


@rule(set.__iter__)
def iterate_set(t: Tracer, self: Set) -> Value:
    iterator: Any = snapshot(t, type(iter(set())), list(map(t.heap.made, self.ordered())))
    size = len(self.members)
    iterator.is_valid = lambda: len(self.members) == size
    return iterator


def _set_algebra(name: str, t: Tracer, self: Set, *others: Value) -> Value | None:
    operands: list[Any] = []
    for other in others:
        if isinstance(other, Set):
            operands.append(other.load())
        elif other.cls is frozenset:
            operands.append(other.python())
        elif not name.startswith("__"):
            operands.append([item.key() for item in iterate(t, other)])
        else:
            return None if isinstance(other, MappingView) else NOT_IMPLEMENTED
    answer = getattr(self.load(), name)(*operands)
    if type(answer) is bool:
        return boolean(answer)
    result = Set(t.heap)
    result.members, result.escape_break = answer, _derived(t)
    return result


for _name in """copy union intersection difference symmetric_difference issubset issuperset
    isdisjoint __or__ __and__ __sub__ __xor__ __eq__ __ne__ __le__ __lt__ __ge__ __gt__""".split():
    rule(vars(set)[_name])(functools.partial(_set_algebra, _name))
