"""Symbolic values for sets and their subclasses."""

from __future__ import annotations

from typing import Any

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.guards.checks import Claim
from sotjit.guards.sources import Call
from sotjit.values.base import AbstractHeap, Emitter, Value
from sotjit.values.containers import Container, is_plain_key
from sotjit.values.transcript import reader


class Set(Container):
    """A symbolic set.

    `members` is a real set of keys that gets the same operations in the same order, so that it
    iterates as the program's set would.
    """

    bases = (set,)

    def __init__(self, heap: AbstractHeap, cls: type = set) -> None:
        super().__init__(heap, cls)
        self.members: set[Any] = set()
        self.history: list[tuple[str, Value]] = []
        self.loaded = True

    @reader
    def load(self) -> set[Any]:
        if not self.loaded:
            reals = self.snapshot()
            if not all(type(real) in (str, int) for real in reals):
                raise Break(graph_breaks.UNSUPPORTED, "a set of other things than strings and ints")
            test = Call(_has_members, (self.source, [(type(real), real) for real in reals]))
            self.heap.guards.require(Claim(self.source, "has the members", test, objects=(reals,)))
            self.members, self.loaded = set(reals), True
            for method, argument in self.history:
                getattr(self.members, method)(argument.key())
        return self.members

    @reader
    def contains(self, key: Any) -> bool:
        if self.loaded or self.history or not is_plain_key(key):
            return key in self.load()
        found = set.__contains__(self.real, key)
        self.require_contains(key, found)
        return found

    def change(self, method: str, argument: Value) -> None:
        """Apply the set method `add` or `discard`.

        A virtual set also takes `update` by a frozenset.
        """
        getattr(self.members, method)(argument.key())
        self.history.append((method, argument))
        self.heap.journal.note_write(self, argument.key())
        self.mutate(method, argument)

    def parts(self) -> list[Any]:
        return [*super().parts(), *(argument for _, argument in self.history)]

    def ordered(self) -> list[Any]:
        members = self.load()
        if not all(map(is_plain_key, members)) or (self.source and self.history):
            raise Break(graph_breaks.UNSUPPORTED, "the order of this set")
        return self.snapshot() if self.source else list(members)

    def python(self) -> Any:
        if self.cls is not set:
            return super().python()
        self.ordered()
        return self.real if self.source else self.members.copy()

    def fill(self, out: Emitter) -> None:
        for method, argument in self.history:
            out.run(f"set.{method}({{}}, {{}})", self, argument)


def _has_members(members: set[object], typed: list[tuple[type, object]]) -> bool:
    return [(type(member), member) for member in set.__iter__(members)] == typed
