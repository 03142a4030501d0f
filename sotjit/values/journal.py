"""The journal: the side effects of a trace, which its fragment replays after the graph.

Tracing never changes a real object. It changes the object's symbolic value, so that later reads see
the change, and appends an entry:

    log.append(y)        (MUTATION, (list.append, log, y))
    self.calls += 1      (MUTATION, (augment, operator.add, 1, read, write, vars(self), "calls"))
    psdb.print(y)        ("print(*{}, **{})", ((y,), {}))

A virtual object gets no entries, as it is reconstructed in its final state. The journal also passes
each read and write on to atomicity.py, and each dropped reference to lifetimes.py.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

from sotjit.cpython._atomic import augment
from sotjit.directives.graph_breaks import Origin
from sotjit.values.atomicity import WHOLE, Accesses, Read, Section, TracePoint, Write
from sotjit.values.base import (
    MUTATION,
    AbstractHeap,
    AbstractJournal,
    Constant,
    Location,
    Object,
    Value,
)

# MUTATION or a statement's format string, and the values, sources or constants that fill it in.
Entry = tuple[str, tuple[Any, ...]]
CANCELLED: Entry = MUTATION, ()  # Takes an entry's place, so that later ones keep their positions.


class Store(NamedTuple):
    """A store by a library into one of its own dicts, as when `auto_cast` is entered."""

    owner: Object
    key: str
    old: Value
    position: int  # In the journal.
    change: int  # Its index in `heap.changed`.


class CallStack(Protocol):
    """What the heap and the journal need to know about the interpreter's frames."""

    def origin(self) -> Origin: ...

    def user_frame(self) -> int | None:
        """The innermost frame's serial number, or None if it changes only a library's state."""

    def serials(self) -> list[int]: ...

    def held(self) -> set[int]:
        """The ids of the real objects that the frames' locals and stacks refer to."""


class Journal(list[Entry], AbstractJournal):
    """The side effects of one trace, in program order."""

    def __init__(self, heap: AbstractHeap, stack: CallStack) -> None:
        self.heap, self.stack, self.accesses = heap, stack, Accesses()
        self._changes: list[tuple[int, Object]] = []  # The entries that only change an object.
        self._store: Store | None = None  # The latest one.
        self.undone: dict[int, Store] = {}  # By the index in `heap.changed` of what undid each.

    def record(self, value: Object, form: str, parts: tuple[Any, ...]) -> None:
        """Append an entry that mutates the external object `value`."""
        self._changes.append((len(self), value))
        self.append((form, parts))
        self.heap.mutated[value] = self.heap.unaliased[value] = None

    def forget_changes(self, value: Object) -> None:
        """Cancel the latest mutations of a container that is about to be cleared.

        The items that were put in meanwhile then need no reconstruction.
        """
        for expected, (at, owner) in zip(reversed(range(len(self))), self._changes[::-1]):
            if at != expected:  # An effect such as `print` may have seen it.
                break
            if owner is value:
                self[at] = CANCELLED

    def note_store(self, owner: Object, key: Hashable, old: Value | None) -> None:
        """Remember the newest entry, which has replaced `old`, in case the next one undoes it."""
        if old and type(key) is str and self.stack.user_frame() is None:
            self._store = Store(owner, key, old, len(self) - 1, len(self.heap.changed) - 1)

    def cancel_store(self, owner: Object, key: Hashable, new: Value) -> Value | None:
        """If a library puts back what the newest entry replaced, cancel that entry and return it.

        A call that only sets a mode for a while then has no side effect, and can be summarised.
        """
        store, changed = self._store, self.heap.changed
        if not store or store.owner is not owner or store.position != len(self) - 1:
            return None
        is_undone = type(key) is str and key == store.key and store.old.if_forced() is new
        if not is_undone or self[-1] is CANCELLED or self.stack.user_frame() is not None:
            return None
        self[-1], self.undone[len(changed)] = CANCELLED, store
        changed.append(owner.serial)
        return store.old

    def atomic_sections(self) -> list[Section]:
        return self.accesses.sections(self.heap.lifetimes.is_private)

    def now(self) -> TracePoint:
        return TracePoint(self.stack.origin(), len(self.heap.builder.nodes), len(self))

    def note_read(self, owner: Value, key: Hashable = WHOLE) -> None:
        """Log a read of an external object's item or attribute, for finding atomic sections."""
        if owner.source and (frame := self.stack.user_frame()) is not None:
            self.accesses.reads.setdefault(owner, []).append(Read(key, frame, self.now()))

    def note_removal(self, owner: Object, *removed: Value) -> None:
        """Log a mutation that takes items out of an external container, such as `pop`."""
        if owner.source:
            self.note_write(owner, WHOLE, removed[-1] if removed else None)
            for value in removed:
                self.note_drop(value)

    def note_drop(self, old: Value | None, new: Value | None = None) -> None:
        """Log that an external object drops its reference to `old`, perhaps in favour of `new`.

        It breaks the graph if that could run a finalizer.
        """
        known = old and old.if_forced()
        if known is None or known is new or isinstance(known, Constant) or known.pinned:
            return
        if self.stack.user_frame() is not None:
            self.heap.lifetimes.displace(known, new, self.now())

    def assignment(
        self, owner: Object, place: Location, old: Value | None, new: Value
    ) -> tuple[Any, ...]:
        """The call, as (function, *args), that replays a store into an external object.

        For a counter such as `self.n += 1` the call adds to the value that it finds, so that no
        other thread's update is lost.
        """
        self.note_drop(old, new)
        increment = self.accesses.increment
        if not (increment and old and increment.new is new and increment.old is old.if_forced()):
            self.note_write(owner, place.key, old)
            return place.write, *place.path, new
        self.note_write(owner, place.key, is_increment=True)
        return augment, increment.operator, increment.operand, place.read, place.write, *place.path

    def note_write(
        self, owner: Object, key: Hashable, old: Value | None = None, is_increment: bool = False
    ) -> None:
        """Log a write to an external object's item or attribute, for finding atomic sections."""
        if owner.source and self.stack.user_frame() is not None:
            write = Write(owner, key, old, is_increment, self.stack.serials(), self.now())
            self.accesses.writes.append(write)
