"""Looks up attributes of classes under guards, and tracks the trace's writes to classes."""

from __future__ import annotations

from typing import Any

from sotjit.cpython._objects import MISSING, lookup
from sotjit.cpython.flags import IMMUTABLE_TYPE
from sotjit.directives import markers
from sotjit.directives.graph_breaks import Break
from sotjit.guards.checks import Equals, Is
from sotjit.guards.sources import Attribute, ClassEntry, Fixed, Indirect, Item, Length, Source
from sotjit.values.base import AbstractHeap, Lazy, Object, Value


class ClassTable:
    """The class attributes that one trace has read or written. Each read is guarded once."""

    def __init__(self, heap: AbstractHeap) -> None:
        self.heap, self.guards = heap, heap.guards
        self.writes: dict[str, dict[int, Value | None]] = {}  # By name, then by the class's id.
        self._entries: dict[tuple[int, str], Value | None] = {}
        self._guarded_mros: set[int] = set()

    def mro(self, cls: type) -> tuple[type, ...]:
        """The MRO of `cls`. For a user's class it is guarded, as `__bases__` can be assigned."""
        order = type.__getattribute__(cls, "__mro__")
        if id(cls) not in self._guarded_mros and not markers.is_library_class(cls):
            self._guarded_mros.add(id(cls))
            if id(cls) not in self.guards.trace_local:
                source = Attribute(Fixed(cls), "__mro__")
                self.guards.require(Equals(Length(source), len(order)))
                for at, base in enumerate(order[1:-1], 1):
                    self.guards.require(Is(Item(source, at), base))
        return order

    def lookup(self, cls: type, name: str) -> Value | None:
        """The symbolic value of attribute `name` in the MRO of `cls`, or None if it is absent."""
        if name in self.writes or id(cls) in self.guards.trace_local:
            for base in self.mro(cls):
                if value := self.lookup_own(base, name):
                    return value
            return None
        key = id(cls), name
        if key not in self._entries:
            source = ClassEntry(cls, name)
            self._entries[key] = self._class_entry(cls, source, lookup(cls, name))
        return self._entries[key]

    def lookup_own(self, cls: type, name: str) -> Value | None:
        """The symbolic value of `cls.__dict__[name]`, ignoring base classes, or None."""
        if id(cls) in (writes := self.writes.get(name, {})):
            return (value := writes[id(cls)]) and value.force()
        key = id(cls), f".{name}"
        if key not in self._entries:
            source = Indirect(ClassEntry(cls, name), _own_entry, (cls, name))
            self._entries[key] = self._class_entry(cls, source, _own_entry(cls, name))
        return self._entries[key]

    def replaced_entry(self, cls: Object, name: str) -> Value | None:
        """The value that assigning to the class attribute `name` would replace.

        If the trace has not read that attribute, the value is lazy and adds no guard.
        """
        if name in self.writes:
            return self.lookup(cls.real, name)
        if (known := self._entries.get((id(cls.real), name))) and known.source:
            cls.observed.append((known.source, lookup, cls, name))
        return known or Lazy(self.heap, ClassEntry(cls.real, name), lookup(cls.real, name))

    def _class_entry(self, cls: type, source: Source, real: Any) -> Value | None:
        immutable = type.__getattribute__(cls, "__flags__") & IMMUTABLE_TYPE
        source.trusted = bool(immutable) or id(cls) in self.guards.trace_local
        if real is not MISSING:
            return self.heap.wrap(source, real)
        self.guards.require(Is(source, MISSING))
        return None

    def adopt(self, mirror: type, members: dict[str, Value], escapes: Break) -> Object:
        """Register a class that the traced code defines, and return its symbolic value.

        `mirror` is the real class made for this trace only, and `escapes` is the break to raise if
        the class would outlive the trace.
        """
        self.guards.trace_local[id(mirror)] = escapes
        for name, value in members.items():
            self.writes.setdefault(name, {})[id(mirror)] = value
        cls = self.heap.known(mirror)
        assert cls.source
        cls.source.trusted = True
        return cls


def _own_entry(cls: type, name: str) -> object:
    return type.__getattribute__(cls, "__dict__").get(name, MISSING)
