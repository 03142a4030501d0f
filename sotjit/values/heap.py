"""The objects that one trace has seen, each with one value, and the journal of their mutations."""

from __future__ import annotations

import enum
import math
import types
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import numpy as np
import paddle

from sotjit.cpython._atomic import augment
from sotjit.cpython._objects import MISSING, distinct, lookup
from sotjit.cpython.flags import IMMUTABLE_TYPE
from sotjit.directives import graph_breaks, markers
from sotjit.directives.graph_breaks import Break, Origin
from sotjit.graph.builder import GraphBuilder
from sotjit.graph.ir import Var
from sotjit.graph.sizes import Sym
from sotjit.guards.checks import Claim, Equals, Exactly, HasType, Is
from sotjit.guards.dynamic_shapes import Shapes
from sotjit.guards.source_names import describe
from sotjit.guards.sources import Attribute, Call, ClassEntry, Fixed, Indirect, Item, Length, Source
from sotjit.paddle_compat import versions
from sotjit.values.arrays import ExternalArray
from sotjit.values.atomicity import WHOLE, Accesses, Read, Section, TracePoint, Write
from sotjit.values.base import MUTATION, NONE, AbstractHeap, Constant, Lazy, Location, Object, Value
from sotjit.values.containers import Container, Mapping, Sequence, Slice
from sotjit.values.immutables import (
    BY_EQUALITY,
    BY_IDENTITY,
    FOLDED_TYPES,
    SHARED_FREELY,
    SINGLETONS,
    is_constant,
    is_pinned,
)
from sotjit.values.iterators import PEEKABLE, Lookahead, iterates_over
from sotjit.values.lifetimes import Lifetimes
from sotjit.values.sets import Set
from sotjit.values.tensors import ConstantArray, Tensor


def _own_entry(cls: type, name: str) -> object:
    return type.__getattribute__(cls, "__dict__").get(name, MISSING)


class CallStack(Protocol):
    """What the heap needs to know of the frames."""

    def origin(self) -> Origin: ...

    def user_frame(self) -> int | None:
        """The serial number of the innermost frame, unless it only keeps a library's books."""

    def serials(self) -> list[int]: ...

    def held(self) -> set[int]:
        """The ids of the existing objects that the frames refer to."""


class Heap(AbstractHeap):
    resumed = False  # The trace starts after a break.

    def __init__(
        self,
        shapes: Shapes,
        builder: GraphBuilder,
        stack: CallStack,
        shape_of: Callable[[Any], list[int]] | None,
    ) -> None:
        self.builder, self.shape_of = builder, shape_of
        self.shapes, self.guards, self.origin = shapes, shapes.guards, stack.origin
        self.stack, self.accesses, self.lifetimes = stack, Accesses(), Lifetimes()
        self.shared_iterators = False
        self.externals: dict[int, Object] = {}
        self.inputs: dict[Var, Tensor] = {}
        self.arrays: set[Value] = set()  # Those that enter or leave the graph.
        self.journal: list[tuple[str, tuple[Any, ...]]] = []
        self._changes: list[tuple[int, Object]] = []  # The entries that only change an object.
        self.mutated, self.changed = {}, []
        self.unaliased: dict[Object, None] = {}  # No other source may lead to one of these.
        self.lookaheads, self.holders = {}, set()
        self.class_attributes: dict[tuple[int, str], Value | None] = {}
        self.class_writes: dict[str, dict[int, Value | None]] = {}
        self.state_reads: dict[Any, Value] = {}  # Of process and thread state, by what was asked.

    def wrap(self, source: Source, real: Any) -> Value:
        """The value for an object that `source` leads to, with a guard on its type."""
        value = self.wrap_member(source, real)
        value.is_ambient = True
        return value

    def wrap_member(self, source: Source, real: Any) -> Value:
        """The same for a `reader`."""
        cls = type(real)
        if is_constant(real):
            constant = Constant(real)
            if cls in SINGLETONS:
                self.guards.require(Is(source, real))
            elif not source.trusted:
                self.guards.require(HasType(source, cls))
                constant.heap, constant.source, constant.pending = self, source, True
            return constant
        if is_pinned(real):
            self.guards.require(Is(source, real))
            return self.known(real)
        if source.trusted:
            return self._external(source, real)
        if cls in SHARED_FREELY:
            self.guards.require(HasType(source, cls))
            return self._external(source, real)
        if seen := self.externals.get(id(real)):
            self.guards.require(Is(source, seen.source))
            return seen
        self.guards.require(HasType(source, cls))
        self.externals[id(real)] = value = self._external(source, real)
        return value

    def _external(self, source: Source, real: Any) -> Object:
        value = self.blank(type(real))
        value.source, value.real = source, real
        if type.__subclasscheck__(paddle.nn.Layer, value.cls) or value.cls is types.FunctionType:
            self.holders.add(source)
        if isinstance(value, Sequence | Mapping | Set):
            value.loaded = False
        return value

    def blank(self, cls: type) -> Object:
        """An empty value of the kind that suits the class."""
        if issubclass(cls, paddle.Tensor):
            return Tensor(self, cls)
        if cls is np.ndarray:
            return ExternalArray(self, cls)
        if cls is slice:
            return Slice(self, cls)
        for kind in (Sequence, Mapping, Set):
            if issubclass(cls, kind.bases):
                return kind(self, cls)
        return (Lookahead if type(cls) is type and cls in PEEKABLE else Object)(self, cls)

    def known(self, real: Any) -> Object:
        """The value for an object that is the same in every call."""
        value = self.externals.get(id(real))
        if value is None:
            self.externals[id(real)] = value = self._external(Fixed(real), real)
            value.pinned = True
        return value

    def polyfill(self, function: Any) -> Value:
        """The value for a polyfill."""
        if id(function) not in self.externals:
            source = Fixed(function, trusted=True)
            self.externals[id(function)] = self._external(source, function)
        return self.externals[id(function)]

    def made(self, real: Any) -> Value:
        """The value for a literal or for the result of a pure function."""
        cls = type(real)
        if is_constant(real):
            return Constant(real)
        if cls in (tuple, list, versions.Size):
            return Sequence(self, cls, map(self.made, real))
        if cls is dict:
            return self.mapping({key: self.made(item) for key, item in real.items()})
        if cls is np.ndarray and real.dtype.kind in "biufc":
            array = ConstantArray(self, real)
            if real.base is not None:
                array.escape_break = Break(
                    graph_breaks.UNSUPPORTED, "a view of an array", self.origin()
                )
            return array
        if is_pinned(real):
            return self.known(real)
        if cls in FOLDED_TYPES:
            return Constant(real)
        raise Break(graph_breaks.UNSUPPORTED, f"a new {cls.__name__}")

    def number(self, number: Any) -> Constant:
        """The value for a plain number or a `Sym`."""
        if not isinstance(number, Sym):
            return Constant(number)
        constant = Constant(number.hint)
        constant.heap, constant.sym, constant.pending = self, number, True
        return constant

    def integer(self, source: Source, real: int) -> Constant:
        """The value for a source that always gives an int."""
        constant = Constant(real)
        if not source.trusted:
            constant.heap, constant.source, constant.pending = self, source, True
        return constant

    def mapping(self, values: dict[Any, Value]) -> Mapping:
        result = Mapping(self)
        result.entries = {key: (self.made(key), value) for key, value in values.items()}
        return result

    def specialise(self, value: Constant) -> None:
        """Guard the value of a constant that is `pending`."""
        # In a loop of breaks, one more break is cheaper than a translation for each turn.
        if self.resumed and value.cls is not bool and value.varies():
            origin = self.origin()
            if self.shapes.keeps_changing((origin.filename, origin.lineno), describe(value.real)):
                raise Break(graph_breaks.KEEPS_CHANGING)
        value.pending = False
        if value.sym is not None:
            self.shapes.specialise(value.sym)
        else:
            assert value.source
            self._require_equal(value.source, value.real)

    def _require_equal(self, source: Source, real: Any) -> None:
        cls = type(real)
        self.shapes.varies(source, real)
        if cls is float and real == 0:  # The quick half of the test first.
            self.guards.require(Equals(source, real))
        if cls in BY_IDENTITY:
            self.guards.require(Is(source, real))
        elif cls in BY_EQUALITY or (cls is float and real and not math.isnan(real)):
            self.guards.require(Equals(source, real))
        else:
            self.guards.require(Exactly(source, real))

    def require_same(self, value: Object) -> None:
        """Guard that an external object stays this very one."""
        if not value.pinned:
            value.pinned = True
            self.guards.require(Is(value.source, value.real))

    def namespace(self, owner: Object) -> Mapping | None:
        """The value of an object's `__dict__`."""
        if owner.namespace is None and not type.__getattribute__(owner.cls, "__dictoffset__"):
            return None
        if owner.source:
            return owner.attributes()
        if owner.namespace is None:
            owner.namespace = Mapping(self, owner=owner)
        return owner.namespace

    def mro(self, cls: type) -> tuple[type, ...]:
        """A class's MRO. For one of the user's, a guard sees an assignment to `__bases__`."""
        order = type.__getattribute__(cls, "__mro__")
        if (key := (id(cls), "mro")) not in self.state_reads and not markers.is_library_class(cls):
            self.state_reads[key] = NONE
            if id(cls) not in self.guards.trace_local:
                source = Attribute(Fixed(cls), "__mro__")
                self.guards.require(Equals(Length(source), len(order)))
                for at, base in enumerate(order[1:-1], 1):
                    self.guards.require(Is(Item(source, at), base))
        return order

    def class_value(self, cls: type, name: str) -> Value | None:
        """What the first class in the MRO that defines the name has under it."""
        if name in self.class_writes or id(cls) in self.guards.trace_local:
            for base in self.mro(cls):
                if value := self.own_value(base, name):
                    return value
            return None
        key = id(cls), name
        if key not in self.class_attributes:
            source = ClassEntry(cls, name)
            self.class_attributes[key] = self._class_entry(cls, source, lookup(cls, name))
        return self.class_attributes[key]

    def own_value(self, cls: type, name: str) -> Value | None:
        """What this very class has under the name."""
        if id(cls) in (writes := self.class_writes.get(name, {})):
            return (value := writes[id(cls)]) and value.force()
        key = id(cls), f".{name}"
        if key not in self.class_attributes:
            source = Indirect(ClassEntry(cls, name), _own_entry, (cls, name))
            self.class_attributes[key] = self._class_entry(cls, source, _own_entry(cls, name))
        return self.class_attributes[key]

    def replaced_entry(self, cls: Object, name: str) -> Value | None:
        """What a store on the class takes the place of, with no guard unless it was read."""
        if name in self.class_writes:
            return self.class_value(cls.real, name)
        if (known := self.class_attributes.get((id(cls.real), name))) and known.source:
            cls.observed.append((known.source, lookup, cls, name))
        return known or Lazy(self, ClassEntry(cls.real, name), lookup(cls.real, name))

    def _class_entry(self, cls: type, source: Source, real: Any) -> Value | None:
        immutable = type.__getattribute__(cls, "__flags__") & IMMUTABLE_TYPE
        source.trusted = bool(immutable) or id(cls) in self.guards.trace_local
        if real is not MISSING:
            return self.wrap(source, real)
        self.guards.require(Is(source, MISSING))
        return None

    def adopt_class(self, mirror: type, members: dict[str, Value], escapes: Break) -> Object:
        """The value for a class that the traced code defines."""
        self.guards.trace_local[id(mirror)] = escapes
        for name, value in members.items():
            self.class_writes.setdefault(name, {})[id(mirror)] = value
        cls = self.known(mirror)
        assert cls.source
        cls.source.trusted = True
        return cls

    def class_attribute(self, cls: type, name: str) -> Any:
        """The real object under the name, for comparing with a known one."""
        value = self.class_value(cls, name)
        return MISSING if value is None else value.real

    def identity_key(self, value: Object) -> Any:
        """The key for an object that compares by identity."""
        if not isinstance(value, Tensor):  # Its hash is its id, so `==` is never asked.
            hashed = self.class_attribute(value.cls, "__hash__")
            if type(hashed) is types.FunctionType and "hashes_as" in vars(hashed):
                return value.field(vars(hashed)["hashes_as"]).key()  # A decorated Layer.
            by_identity = hashed is object.__hash__ or hashed is enum.Enum.__hash__
            equal = self.class_attribute(value.cls, "__eq__")
            built_in = value.pinned and equal in (int.__eq__, str.__eq__)  # As in an IntEnum.
            if not built_in and not (by_identity and equal is object.__eq__):
                raise Break(graph_breaks.UNSUPPORTED, f"a {value.cls.__name__} as a key")
        if value.pinned:
            return value.real
        if value.source:
            self.unaliased[value] = None
        self.note_identity(value)
        return value

    def note_identity(self, value: Value) -> None:
        """For a rule whose answer depends on which object this is, as no summary can tell."""
        if self.transcript:
            self.transcript.keys.append(value)

    def record(self, value: Object, form: str, parts: tuple[Any, ...]) -> None:
        self._changes.append((len(self.journal), value))
        self.journal.append((form, parts))
        self.mutated[value] = self.unaliased[value] = None

    def forget_changes(self, value: Object) -> None:
        """For a container that is about to be emptied. What it held meanwhile need not be built."""
        for expected, (at, owner) in zip(reversed(range(len(self.journal))), self._changes[::-1]):
            if at != expected:  # An effect such as `print` may have seen it.
                break
            if owner is value:
                self.journal[at] = MUTATION, ()

    def has_dropped_owned(self) -> bool:
        """Whether the frames have dropped the last reference to an object."""
        return not self.lifetimes.owned.keys() <= self.stack.held()

    def atomic_sections(self) -> list[Section]:
        return self.accesses.sections(self.lifetimes.is_private)

    def now(self) -> TracePoint:
        return TracePoint(self.origin(), len(self.builder.nodes), len(self.journal))

    def note_read(self, owner: Value, key: Hashable = WHOLE) -> None:
        """For a read that a later write of the same place may depend on."""
        if owner.source and (frame := self.stack.user_frame()) is not None:
            self.accesses.reads.setdefault(owner, []).append(Read(key, frame, self.now()))

    def note_removal(self, owner: Object, *removed: Value) -> None:
        """For a mutation that depends on what a container holds, as `pop` does."""
        if owner.source:
            self.note_write(owner, WHOLE, removed[-1] if removed else None)
            for value in removed:
                self.note_drop(value)

    def note_drop(self, old: Value | None, new: Value | None = None) -> None:
        """For a value that an existing object is about to let go of."""
        known = old and old.if_forced()
        if known is None or known is new or isinstance(known, Constant) or known.pinned:
            return
        if self.stack.user_frame() is not None:
            self.lifetimes.displace(known, new, self.now())

    def assignment(
        self, owner: Object, place: Location, old: Value | None, new: Value
    ) -> tuple[Any, ...]:
        """The mutation that stores a value in an existing object."""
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
        if owner.source and self.stack.user_frame() is not None:
            write = Write(owner, key, old, is_increment, self.stack.serials(), self.now())
            self.accesses.writes.append(write)

    def require_no_aliases(self) -> None:
        """Guard that objects which were distinct stay so, wherever that matters."""
        groups: dict[int, list[Object]] = {id(value.cls): [] for value in self.unaliased}
        for value in self.externals.values():
            if id(value.cls) in groups and value not in self.unaliased:
                groups[id(value.cls)].append(value)
        for kind, others in groups.items():
            leading = [value for value in self.unaliased if id(value.cls) == kind]
            sources = [v.source for v in leading + others if v.source and not v.source.trusted]
            if len(sources) > 1 and not leading[0].pinned:
                test = Call(distinct, (len(leading), *sources))
                self.guards.require(Claim(sources[0], "is an object of its own", test))
        for iterator, origin in self.lookaheads.items():
            for value in self.mutated:
                if isinstance(value, Container):
                    if iterates_over(iterator.real, value.real):
                        raise Break(graph_breaks.UNSUPPORTED, "a loop over what it changes", origin)
                    test = Call(iterates_over, (iterator.source, value.source))
                    self.guards.require(
                        Claim(
                            iterator.source, "does not iterate over", test, False, (value.source,)
                        )
                    )
