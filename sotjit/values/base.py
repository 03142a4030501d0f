"""The kinds of symbolic value that all others build on.

A value is *external* if it existed before the call: then it has a `source`, and all that is read
from it is guarded. Otherwise it is *virtual*: made by the traced code, and built for real only if
it outlives the fragment.
"""

from __future__ import annotations

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from types import CellType
from typing import Any, NamedTuple, Protocol

import numpy as np

from sotjit.cpython._objects import MISSING, instance_dict, lookup
from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break, Origin, Reason
from sotjit.graph.builder import GraphBuilder
from sotjit.graph.ir import Var
from sotjit.graph.sizes import Number, Sym
from sotjit.guards.checks import Claim, Guards, Truth
from sotjit.guards.dynamic_shapes import Shapes
from sotjit.guards.sources import Attribute, Call, ClassEntry, Indirect, Name, Namespace, Source
from sotjit.values.atomicity import WHOLE
from sotjit.values.lifetimes import Lifetimes
from sotjit.values.transcript import Transcript, reader

new_serial = itertools.count().__next__
_NUMBERS: dict[type, type] = {int: int, float: float, np.int64: int, np.float64: float}


class AbstractHeap(ABC):
    """What a value needs from the heap that it belongs to."""

    shapes: Shapes
    guards: Guards
    builder: GraphBuilder
    shape_of: Callable[[Any], Sequence[int]] | None  # For inputs, in place of their own shapes.
    origin: Callable[[], Origin]
    inputs: dict[Var, Any]  # The tensor for each input of the graph.
    journal: AbstractJournal
    mutated: dict[Object, None]  # The external objects that the trace has mutated.
    unaliased: dict[Object, None]  # Objects that no second source may lead to.
    changed: list[int]  # The `serial` of the object of each mutation, also of a virtual one.
    lookaheads: dict[Object, Origin]  # The external iterators that were read, and where first.
    shared_iterators: bool  # The trace advances one that is not the frames' own.
    lifetimes: Lifetimes
    holders: set[Source]  # Those of Layers and functions.
    transcript: Transcript | None = None  # While a call is being summarised.

    def forbid_summaries(self) -> None:
        """For a rule that goes by something that no `reader` gives."""
        if self.transcript:
            self.transcript.incomplete()

    @abstractmethod
    def wrap(self, source: Source, real: Any) -> Value: ...
    @abstractmethod
    def wrap_member(self, source: Source, real: Any) -> Value: ...
    @abstractmethod
    def known(self, real: Any) -> Object: ...
    @abstractmethod
    def made(self, real: Any) -> Value: ...
    @abstractmethod
    def number(self, number: Number) -> Constant: ...
    @abstractmethod
    def integer(self, source: Source, real: int) -> Constant: ...
    @abstractmethod
    def mapping(self, values: dict[Any, Value]) -> Object: ...
    @abstractmethod
    def specialise(self, value: Constant) -> None: ...
    @abstractmethod
    def class_attribute(self, cls: type, name: str) -> Any: ...
    @abstractmethod
    def identity_key(self, value: Object) -> Any: ...


class AbstractJournal(ABC):
    """The part of `Journal` that values call when they are read or mutated."""

    @abstractmethod
    def record(self, value: Object, form: str, parts: tuple[Any, ...]) -> None: ...
    @abstractmethod
    def note_read(self, owner: Value, key: Hashable = WHOLE) -> None: ...
    @abstractmethod
    def note_write(self, owner: Object, key: Hashable) -> None: ...
    @abstractmethod
    def note_removal(self, owner: Object, *removed: Value) -> None: ...
    @abstractmethod
    def note_drop(self, old: Value | None, new: Value | None = None) -> None: ...
    @abstractmethod
    def assignment(
        self, owner: Object, place: Location, old: Value | None, new: Value
    ) -> tuple[Any, ...]: ...


# In the journal, the form of a call that runs no Python code. Its parts are (function, *args).
MUTATION = "mutation"


class Location(NamedTuple):
    """An item or attribute, which `read(*path)` gives and `write(*path, value)` replaces."""

    key: Hashable
    read: Any
    write: Any
    path: tuple[Any, ...]


class Emitter(Protocol):
    """What a value needs to write the code that makes it real."""

    def __call__(self, part: Any) -> str:
        """An expression for a value, a source or a constant."""

    def number(self, var: Var) -> str:
        """The name of a graph's result, which may be the tensor or its one element."""

    def define(self, value: Value, form: str, *parts: Any) -> str:
        """Create the value's object. Later parts may refer back to it."""

    def run(self, form: str, *parts: Any) -> None:
        """Add a statement that fills an object in."""

    def later(self, form: str, *parts: Any) -> None:
        """Add a statement that runs once all objects are complete and all effects replayed."""


class Value:
    cls: Any
    source: Source | None = None
    real: Any = MISSING
    pinned = False  # Guards keep it the very same object, as for a class or a module.
    is_ambient = False  # The trace has come to it otherwise than by a `reader`, as through a class.

    def force(self) -> Value:
        return self

    def if_forced(self) -> Value:
        """What `force` has given, if it was called. This adds no guard."""
        return self

    def python(self) -> Any:
        """The value as a real object that guards keep the same, or else a break."""
        raise Break(graph_breaks.UNSUPPORTED, f"this use of a {self.cls.__name__}")

    def key(self) -> Any:
        """What stands for the value in the dicts and sets that mirror traced ones."""
        return self.python()

    def reconstruct(self, out: Emitter) -> str:
        """Make a virtual value real, and give an expression for it."""
        raise NotImplementedError(f"cannot reconstruct a {self.cls.__name__}")


class Lazy(Value):
    """An external value that nothing has looked at, and that has no guard so far."""

    def __init__(self, heap: AbstractHeap, source: Source, real: Any) -> None:
        self.heap, self.source, self.real = heap, source, real
        self.forced: Value | None = None

    @reader
    def force(self) -> Value:
        if self.forced is None:
            assert self.source
            self.forced = self.heap.wrap_member(self.source, self.real)
        return self.forced

    def if_forced(self) -> Value:
        return self.forced or self


class Constant(Value):
    """An immutable value. Its type is known; the value itself is guarded only once it is used.

    One that was seen to change `varies`: arithmetic and pure functions then carry it along as an
    expression, so that the trace holds for other values too.
    """

    heap: AbstractHeap
    sym: Sym | None = None
    pending = False  # The value has no guard yet.
    computed = False  # From other values that vary.

    def __init__(self, real: Any) -> None:
        self.real, self.cls = real, type(real)

    def python(self) -> Any:
        return self._guarded() if self.pending or self.source else self.real

    @reader
    def _guarded(self) -> Any:
        if self.pending:
            self.heap.specialise(self)
        return self.real

    @reader
    def guarded_truth(self) -> bool:
        """For one that has a source. The guard lets the value itself change."""
        if self.pending:
            self.heap.guards.require(Truth(self.source, bool(self.real)))
        return bool(self.real)

    def varies(self) -> bool:
        if not self.pending:
            return False
        if self.sym is not None:
            return isinstance(self.heap.shapes.simplify(self.sym), Sym)
        assert self.source
        return self.computed or self.heap.shapes.varies(self.source, self.real)

    def number(self) -> Any:
        """A `Sym` if this is a number that varies, otherwise the guarded value."""
        if not self.varies() or (self.sym is None and self.cls not in _NUMBERS):
            return self.python()
        if self.sym is None:
            assert self.source
            kind = _NUMBERS[self.cls]
            source = self.source if kind is self.cls else Call(kind, (self.source,))
            self.sym = self.heap.shapes.new_symbol(source, kind(self.real))
        return self.heap.shapes.simplify(self.sym)

    def part(self) -> Any:
        """The value as a part of a source."""
        return (self.source or self.sym) if self.varies() else self.python()

    def reconstruct(self, out: Emitter) -> str:
        return out(self.real if self.sym is None else self.sym)


NONE, TRUE, FALSE = Constant(None), Constant(True), Constant(False)


def boolean(truth: object) -> Constant:
    return TRUE if truth else FALSE


def is_none(value: Value) -> bool:
    return value.cls is type(None)


class Opaque(Value):
    """A value of which only the type is known. To use it, the graph must break at its `origin`."""

    truth: bool | None = None

    def __init__(self, cls: type, origin: Origin, reason: Reason, subject: str = "") -> None:
        self.cls, self.needed = cls, Break(reason, subject, origin)

    def python(self) -> Any:
        raise self.needed

    def attribute(self, name: str) -> Value:
        raise self.needed

    def reconstruct(self, out: Emitter) -> str:
        raise self.needed


class Object(Value):
    """Any object with an identity. `fields` holds its slots and its attributes kept in C.

    A virtual one is built by `constructor`: a function, or a name in `fields`, for each argument.
    """

    escape_break: Break | None = None
    namespace: Any = None  # The value of its `__dict__`, once that was needed.
    constructor: tuple[Any, ...] | None = None
    is_thread_local = False  # It is the `__dict__` of a `threading.local`.

    def __init__(self, heap: AbstractHeap, cls: type, **fields: Value | None) -> None:
        self.heap, self.cls, self.fields, self.serial = heap, cls, fields, new_serial()
        # What was read of an external one, each as (answer, function, *args), to be asked again.
        self.observed: list[tuple[Any, ...]] = []

    def python(self) -> Any:
        return self.real if self.pinned else super().python()

    def key(self) -> Any:
        return self.heap.identity_key(self)

    @reader
    def attributes(self) -> Any:
        """The value of an external object's `__dict__`."""
        if self.namespace is None:
            assert self.source
            self.namespace = self.heap.wrap_member(Namespace(self.source), instance_dict(self.real))
        return self.namespace

    @reader
    def field(self, name: str, descriptor: Any = None) -> Any:
        """A field's value, or None if it is empty."""
        if name not in self.fields:
            if self.source is None:
                return None
            self.fields[name] = self._read_field(name, descriptor)
        found = self.fields[name]
        return found and found.force()

    def _read_field(self, name: str, descriptor: Any) -> Value | None:
        assert self.source
        source: Source = Attribute(self.source, name)
        real = read(descriptor.__get__, self.real) if descriptor else read(getattr, self.real, name)
        slot = self.source, descriptor.__objclass__ if descriptor else self.cls, name
        if real is MISSING:
            self.heap.guards.require(Claim(self.source, f"has no {name}", Call(_is_unset, slot)))
            return None
        source = Indirect(source, _read_slot, slot) if descriptor else source
        # Other fields, such as a builtin's `__name__`, may be a new object on each read.
        if slot[1] is CellType or lookup(slot[1], "__slots__") is not MISSING:
            self.observed.append((source, _slot_method(slot[1], name, "__get__"), self))
        return Lazy(self.heap, source, real)

    def set_field(self, name: str, descriptor: Any, value: Value | None) -> None:
        method = functools.partial(_slot_method, descriptor.__objclass__, name)
        old = self.fields.get(name)
        if self.source and name not in self.fields:
            held = Call(_slot_or_none, (self.source, descriptor.__objclass__, name))
            held.label = Name(f"{self.heap.guards.name(self.source).text}.{name}")
            old = Lazy(self.heap, held, _slot_or_none(self.real, descriptor.__objclass__, name))
        if value is None:
            self.heap.journal.note_removal(self, *filter(None, [old]))
            self.record(MUTATION, method("__delete__"), self)
        else:
            self.assign(Location(name, method("__get__"), method("__set__"), (self,)), old, value)
        self.fields[name] = value

    def assign(self, place: Location, old: Value | None, new: Value) -> None:
        """Note that an item or attribute is replaced."""
        self.record(
            MUTATION, *(self.heap.journal.assignment(self, place, old, new) if self.source else ())
        )

    def record(self, form: str, *parts: Any) -> None:
        """Note a mutation for replay. A virtual object is built in its last state instead."""
        if self.source is not None:
            self.heap.journal.record(self, form, parts)
        self.heap.changed.append(self.serial)

    def parts(self) -> list[Any]:
        """What a virtual one holds. There may be None among them."""
        return [*self.fields.values(), self.namespace]

    def create(self, out: Emitter) -> str:
        """Define the bare object."""
        if self.constructor is None:
            return out.define(self, "object.__new__({})", self.cls)
        form, *names = self.constructor
        return out.define(self, form, *(self.fields[n] if type(n) is str else n for n in names))

    def fill(self, out: Emitter) -> None:
        """Give the bare object its contents."""

    def reconstruct(self, out: Emitter) -> str:
        if self.escape_break:
            raise self.escape_break
        name = self.create(out)
        self.fill(out)
        given = self.constructor or ()
        for field, value in self.fields.items():
            if value is not None and not any(type(n) is str and n == field for n in given):
                out.run(f"lookup({{0}}, {field!r}).__set__({{1}}, {{2}})", self.cls, self, value)
        if self.namespace is not None and self.namespace.entries:
            out(self.namespace)
        return name


def read(getter: Callable[..., Any], *args: Any) -> Any:
    """A slot's or cell's content, or MISSING."""
    try:
        return getter(*args)
    except (AttributeError, ValueError):
        return MISSING


def _read_slot(instance: object, declarer: type, name: str) -> object:
    """To hold the slot's descriptor instead would keep its class alive."""
    return lookup(declarer, name).__get__(instance)


def _slot_method(declarer: type, name: str, method: str) -> Source:
    return Attribute(ClassEntry(declarer, name), method)


def _slot_or_none(instance: object, declarer: type, name: str) -> object:
    found = read(lookup(declarer, name).__get__, instance)
    return None if found is MISSING else found


def _is_unset(instance: object, declarer: type, name: str) -> bool:
    return read(lookup(declarer, name).__get__, instance) is MISSING


class Raised(Exception):
    """An exception of the traced program, on its way to one of that program's handlers."""

    def __init__(self, exception: Object) -> None:
        self.exception = exception
