"""Symbolic lists, tuples, deques and dicts, their subclasses, and slices.

An external container is read only as far as the code looks, so that appending to a list or reading
one key of a dict puts no guard on the rest of it.
"""

from __future__ import annotations

import contextlib
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from sotjit.cpython._objects import MISSING
from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.guards.checks import Contains, Equals, Exists
from sotjit.guards.sources import Call, Indirect, Item, Length, Source, SourceOperand
from sotjit.paddle_compat import versions
from sotjit.values.base import (
    MUTATION,
    AbstractHeap,
    Constant,
    Emitter,
    Lazy,
    Location,
    Object,
    Value,
)
from sotjit.values.transcript import reader

MAX_ITEMS = 100_000  # The most that is read from an external container.
_MOST_READS = 100  # Tries to read all of one at once.


class Container(Object):
    """The base of the symbolic lists, tuples, deques, dicts and sets.

    `base` is the built-in type that `cls` derives from.
    """

    bases: tuple[type, ...]

    def __init__(self, heap: AbstractHeap, cls: type) -> None:
        super().__init__(heap, cls)
        self.base: Any = cls
        if type(cls) is not type or cls not in self.bases:
            self.base = next(base for base in self.bases if issubclass(cls, base))

    def raw(self, plain: Source, method: Callable[..., object], *args: SourceOperand) -> Source:
        """The source `plain`, read by the built-in `method` so that no subclass override runs."""
        return plain if self.cls is self.base else Indirect(plain, method, (self.source, *args))

    @reader
    def real_length(self) -> Constant:
        assert self.source
        source = self.raw(Length(self.source), self.base.__len__)
        self.observed.append((source, self.base.__len__, self))
        return self.heap.integer(source, self.base.__len__(self.real))

    def snapshot(self) -> list[Any]:
        """A list of the real container's items, with a guard on their number."""
        if self.base.__len__(self.real) > MAX_ITEMS:
            raise Break(
                graph_breaks.UNSUPPORTED, f"a {self.cls.__name__} of over {MAX_ITEMS} items"
            )
        for _ in range(_MOST_READS):  # Another thread may change it in between.
            length = self.real_length()
            try:
                reals = [*self.base.__iter__(self.real)]
            except RuntimeError:
                continue
            if length.real == len(reals):
                length.python()
                return reals
        raise Break(
            graph_breaks.UNSUPPORTED, f"a {self.cls.__name__} whose length and items disagree"
        )

    def require_contains(self, key: object, outcome: bool) -> None:
        base = None if self.cls is self.base else self.base
        self.heap.guards.require(Contains(self.source, key, outcome, base))
        self.observed.append((outcome, self.base.__contains__, self, key))

    def mutate(self, method: str, *args: Any) -> None:
        self.record(MUTATION, getattr(self.base, method), self, *args)

    def location(self, key: Hashable, operand: Value | int) -> Location:
        return Location(key, self.base.__getitem__, self.base.__setitem__, (self, operand))

    def create(self, out: Emitter) -> str:
        return out.define(self, "{}.__new__({})", self.base, self.cls)


class Sequence(Container):
    """A symbolic list, tuple or deque.

    An external one is `loaded` only once all items are needed.
    """

    bases = (list, tuple, deque)

    def __init__(self, heap: AbstractHeap, cls: type, items: Iterable[Value] = ()) -> None:
        super().__init__(heap, cls)
        self.known: Any = list(items)  # While not `loaded`, only what the trace has appended.
        self.loaded = True
        self.read: dict[int, Value] = {}
        # While not `loaded`: the items taken from the front, or if negative from the back.
        self.popped = 0

    @property
    @reader
    def items(self) -> Any:
        """All the items, as a list or deque of values that may be lazy. It guards the length."""
        if not self.loaded:
            reals = self.snapshot()
            old = [self._item(index, real) for index, real in enumerate(reals)]
            old = old[: self.popped] if self.popped < 0 else old[self.popped :]
            self.known, self.loaded = old + self.known, True
            if self.base is deque:
                self.known = deque(self.known, self.field("maxlen", deque.maxlen).python())
        return self.known

    def _item(self, index: int, real: Any) -> Value:
        if index not in self.read:
            assert self.source
            source = self.raw(Item(self.source, index), self.base.__getitem__, index)
            self.read[index] = Lazy(self.heap, source, real)
            self.observed.append((source, self.base.__getitem__, self, index))
        return self.read[index]

    def forced(self) -> list[Value]:
        return [item.force() for item in self.items]

    @reader
    def item(self, index: int) -> Value:
        """The item at `index`, with no guard on the length if possible. It may raise IndexError."""
        if not (self.loaded or self.popped) and self.base is list:
            if -len(self.known) <= index < 0:
                return self.known[index].force()
            size = list.__len__(self.real)
            if (0 if self.known else -size) <= index < size:
                with contextlib.suppress(IndexError):  # Another thread has shortened it.
                    return self._item(index, list.__getitem__(self.real, index)).force()
        return self.items[index].force()

    def item_at(self, index: Constant) -> Value | None:
        """The item of an unmutated external list or tuple at an index that varies between calls.

        The index gets no guard. The result is None where that is not possible.
        """
        untouched = self.cls in (list, tuple) and self not in self.heap.mutated
        found = self.real[index.real : index.real + 1 or None] if self.source and untouched else ()
        if not (self.source and found and -len(self.real) <= index.real):
            return None
        value = self.heap.wrap(Item(self.source, index.part()), found[0])
        if isinstance(value, Constant):
            value.computed = True
        return value

    def take(self, from_front: bool) -> Value | None:
        """Pop an item from one end of an external sequence, with no guard on its length.

        The result is None, and nothing is popped, where that is not possible.
        """
        if self.loaded or self.known or (self.popped and from_front != (self.popped > 0)):
            return None
        index = self.popped if from_front else self.popped - 1
        try:
            item = self._item(index, self.base.__getitem__(self.real, index))
        except IndexError:
            return None
        self.heap.guards.require(Exists(item.source))
        self.popped += 1 if from_front else -1
        return item

    def note_eviction(self, at: int) -> None:
        """Log the item that a full external deque drops at index `at` when it is appended to."""
        limit = self.source and self.base is deque and self.field("maxlen", deque.maxlen)
        if not limit or limit.real is None:
            return
        if self.loaded:
            self.heap.journal.note_drop(
                self.known[at] if 0 < len(self.known) == limit.python() else None
            )
        else:
            assert self.source
            where = max(self.popped, 0) + len(self.known)
            source = Indirect(Item(self.source, where), _item_or_none, (self.source, where))
            self.heap.journal.note_drop(Lazy(self.heap, source, _item_or_none(self.real, where)))

    def append(self, value: Value) -> None:
        self.note_eviction(0)
        self.known.append(value)
        self.mutate("append", value)

    def parts(self) -> list[Any]:
        return [*super().parts(), *self.known]

    def python(self) -> Any:
        if self.cls not in (list, tuple) and self.cls is not versions.Size:
            return super().python()
        return self.cls([item.python() for item in self.forced()])

    def key(self) -> Any:
        if (
            self.base is not tuple
            or self.heap.class_attribute(self.cls, "__eq__") is not tuple.__eq__
        ):
            return super().key()
        return tuple(item.key() for item in self.forced())

    def create(self, out: Emitter) -> str:
        if self.base is tuple:
            items = f"({''.join(out(item) + ', ' for item in self.known)})"
            form = items if self.cls is tuple else f"tuple.__new__({{}}, {items})"
            return out.define(self, form, self.cls)
        if self.cls is versions.Size:
            return out.define(self, "{}([])", self.cls)
        return out.define(self, "[]") if self.cls is list else super().create(out)

    def fill(self, out: Emitter) -> None:
        if self.base is deque:
            out.run("{}.__init__({}, (), {})", deque, self, getattr(self.known, "maxlen", None))
        if self.base is not tuple and self.known:
            out.run(
                f"{{}}.extend({{}}, ({'{}, ' * len(self.known)}))", self.base, self, *self.known
            )


class Mapping(Container):
    """A symbolic dict, OrderedDict or defaultdict.

    `entries` maps `key.key()` to the symbolic (key, value), and `version` counts changes to the set
    of keys. An external one is `loaded` only once all entries are needed.
    """

    bases = (OrderedDict, defaultdict, dict)

    def __init__(self, heap: AbstractHeap, cls: type = dict, owner: Object | None = None) -> None:
        super().__init__(heap, cls)
        self.owner = owner  # The virtual object whose `__dict__` this is.
        self.entries: dict[Any, tuple[Value, Value]] = {}
        self.loaded = True
        self.version = 0
        self.absent: set[Any] = set()
        # Each key that was stored (True) or deleted (False), in order.
        self.writes: list[tuple[Any, bool]] = []

    @reader
    def get(self, key: Any) -> Value | None:
        """The value stored under `key`, perhaps lazy, or None. `key` comes from `Value.key`."""
        if entry := self.entries.get(key):
            return entry[1]
        if self.loaded or key in self.absent:
            return None
        if not is_plain_key(key):
            return self.load().get(key, (None, None))[1]
        real = dict.get(self.real, key, MISSING)
        if real is MISSING:
            self.absent.add(key)
            self.require_contains(key, False)
            return None
        value = self._value(key, real)
        assert value.source
        self.heap.guards.require(Exists(value.source))
        self.entries[key] = (self.heap.made(key), value)
        return value

    def _value(self, key: Any, real: Any) -> Lazy:
        assert self.source
        source: Source = Item(self.source, key)
        if self.cls not in (dict, OrderedDict):
            source = Indirect(source, _stored_item, (self.source, key))
        self.observed.append((source, dict.get, self, key, MISSING))
        return Lazy(self.heap, source, real)

    @reader
    def load(self) -> dict[Any, tuple[Value, Value]]:
        """All the entries in order. For an external dict this guards the whole list of keys."""
        if self.loaded:
            return self.entries
        keys, guards = self.snapshot(), self.heap.guards
        listed = self.raw(Call(list, (self.source,)), _stored_keys, self.base)
        entries: dict[Any, Any] = {}
        if all(type(key) is str for key in keys):
            guards.require(Equals(listed, keys))
            for key in keys:
                entries[key] = Constant(key), self._value(key, dict.get(self.real, key))
        else:
            for index, real in enumerate(keys):
                source = Item(listed, index)
                name = self.heap.wrap(source, real)
                mirror = name.key()
                entries[mirror] = name, self._value(source, dict.get(self.real, real))
        for key, stayed in self.writes:
            entries.setdefault(key, None) if stayed else entries.pop(key, None)
        known = self.entries  # Its keys may be equal ones of another type; its values are newer.
        self.entries = {
            key: (entry[0], known.get(key, entry)[1]) if entry else known[key]
            for key, entry in entries.items()
        }
        self.loaded = True
        return self.entries

    def store(self, key: Value, value: Value) -> None:
        mirror, journal = key.key(), self.heap.journal
        if self.source and (restored := journal.cancel_store(self, mirror, value)):
            self.entries[mirror] = self.entries[mirror][0], restored
            return
        if not self.loaded and type(mirror) is not str:
            self.get(mirror)  # An equal key of another type would stay.
        elif self.source and (self._has_stored(mirror, value) or self._holds(mirror, value)):
            return
        old = self.entries.get(mirror)
        self.assign(self.location(mirror, key), old[1] if old else self._unread(mirror), value)
        if self.source:
            journal.note_store(self, mirror, old[1] if old else None)
        self.version += old is None
        self.entries[mirror] = (old[0] if old else key, value)
        self.writes.append((mirror, True))

    def _unread(self, key: Any) -> Value | None:
        """A lazy value for what the real dict has under a key that the trace has not read."""
        if self.loaded or key in self.absent:
            return None
        assert self.source
        source = Indirect(Item(self.source, key), dict.get, (self.source, key))
        return Lazy(self.heap, source, dict.get(self.real, key))

    def _has_stored(self, key: Any, value: Value) -> bool:
        """Whether the trace knows that `key` holds `value` already, so a store can be skipped."""
        old = self.entries.get(key, (None, None))[1]
        if type(old) is Lazy and old.forced is value:
            return self.get(key) is old and old.force() is value
        if type(old) is not Constant or type(value) is not Constant or value.cls is not str:
            return False
        is_same = old is value or (old.real is value.real and not (old.source or value.source))
        return is_same and self.get(key) is old

    def _holds(self, key: Any, flag: Value) -> bool:
        """Whether the real dict already has this bool, None or string literal under `key`.

        The store is then replaced by a guard, as when a Layer sets the same flag on each call.
        """
        is_literal = type(flag) is Constant and flag.cls is str and not flag.source
        if (
            not (is_literal or type(flag.real) in (bool, type(None)))
            or type(key) is not str
            or key in self.absent
            or dict.get(self.real, key, ...) is not flag.real
        ):
            return False
        old = self.get(key)
        return (
            old is not None
            and old.real is flag.real
            and old.force().python() is flag.force().python()
        )

    def remove(self, key: Value) -> bool:
        mirror = key.key()
        if (old := self.get(mirror)) is None:
            return False
        self.heap.journal.note_removal(self, self.entries[mirror][0], old)
        del self.entries[mirror]
        self.version += 1
        self.absent.add(mirror)
        self.writes.append((mirror, False))
        self.mutate("__delitem__", key)
        return True

    def parts(self) -> list[Any]:
        return [*super().parts(), *(part for entry in self.entries.values() for part in entry)]

    def clear(self) -> None:
        if self.loaded:  # The code may have depended on the contents.
            self.heap.journal.note_removal(self)
        for key, value in self.load().values() if self.source else ():
            self.heap.journal.note_drop(key)
            self.heap.journal.note_drop(value)
        self.version += bool(self.entries)
        self.entries.clear()
        self.mutate("clear")

    def python(self) -> Any:
        if self.cls is not dict:
            return super().python()
        return {key.python(): value.force().python() for key, value in self.load().values()}

    def create(self, out: Emitter) -> str:
        if self.owner:
            return out.define(self, "instance_dict({})", self.owner)
        return out.define(self, "{{}}") if self.cls is dict else super().create(out)

    def fill(self, out: Emitter) -> None:
        form = "{1}[{2}] = {3}" if self.cls is self.base else "{0}.__setitem__({1}, {2}, {3})"
        for key, value in self.entries.values():
            out.run(form, self.base, self, key, value)


class Slice(Object):
    """A symbolic `slice`, whose bounds may be any symbolic values, such as tensors."""

    constructor = ("slice({}, {}, {})", "start", "stop", "step")

    def converted(self, convert: Callable[[Value], object]) -> slice:
        """A real slice, made by applying `convert` to this one's start, stop and step."""
        return slice(*(convert(self.field(name)) for name in self.constructor[1:]))


def _item_or_none(items: deque[object], index: int) -> object:
    try:
        return deque.__getitem__(items, index)
    except IndexError:
        return None


def _stored_item(mapping: dict[object, object], key: object) -> object:
    """`mapping[key]`, with no call of `__missing__`."""
    if not dict.__contains__(mapping, key):
        raise KeyError
    return dict.get(mapping, key)


def _stored_keys(mapping: dict[object, object], base: type[dict[object, object]]) -> list[object]:
    return [*base.__iter__(mapping)]


def is_plain_key(key: Any) -> bool:
    """Whether a result of `Value.key` is an ordinary object, with no symbolic value in it."""
    return all(map(is_plain_key, key)) if type(key) is tuple else not issubclass(type(key), Value)
