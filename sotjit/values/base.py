"""The base classes of symbolic values.

A value is *external* if its object existed before the call. It then has a `source`, and whatever is
read from it is guarded. Otherwise it is *virtual*: the traced code made it, and its real object is
reconstructed only if it outlives the fragment.
"""

from __future__ import annotations

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from types import CellType
from typing import Any, NamedTuple, Protocol

import numpy as np
import paddle

from sotjit.cpython._objects import MISSING, instance_dict, lookup
from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break, Origin, Reason
from sotjit.graph.builder import GraphBuilder
from sotjit.graph.ir import Var
from sotjit.graph.sizes import Number, Sym
from sotjit.guards.checks import Claim, Guards, Truth
from sotjit.guards.dynamic_shapes import Shapes
from sotjit.guards.sources import (
    Attribute,
    Call,
    ClassEntry,
    Indirect,
    Name,
    Namespace,
    Source,
    SourceOperand,
)
from sotjit.values.atomicity import WHOLE
from sotjit.values.lifetimes import Lifetimes
from sotjit.values.transcript import Transcript, reader

new_serial = itertools.count().__next__
_NUMBERS: dict[type, type] = {int: int, float: float, np.int64: int, np.float64: float}


class AbstractHeap(ABC):
    """The part of `Heap` that symbolic values use, declared here to avoid an import cycle."""

    shapes: Shapes
    guards: Guards
    builder: GraphBuilder
    # The backend's own way to read an input's shape, if it has one.
    shape_of: Callable[[paddle.Tensor], Sequence[int]] | None
    origin: Callable[[], Origin]
    inputs: dict[Var, Any]  # The tensor for each input of the graph.
    # With `weights=`, half parameters are traced as float32. This has their real dtypes.
    widened: dict[Var, str]
    widens_weights = False
    journal: AbstractJournal
    mutated: dict[Object, None]  # The external objects that the trace has mutated.
    unaliased: dict[Object, None]  # Objects that no second source may lead to.
    changed: list[int]  # The `serial` of each mutated object, external or virtual, in order.
    lookaheads: dict[Object, Origin]  # Each external iterator that was read, and where first.
    shared_iterators: bool  # The trace advances an iterator that other code can reach.
    lifetimes: Lifetimes
    holders: set[Source]  # The sources of Layers and functions, whose tensors are `InputRole.HELD`.
    transcript: Transcript | None = None  # While a call is being summarised.

    def forbid_summaries(self) -> None:
        """Prevent the calls now being traced from being memoised.

        A rule calls this when its result depends on state that no `reader` method reports.
        """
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
    def note_store(self, owner: Object, key: Hashable, old: Value | None) -> None: ...
    @abstractmethod
    def cancel_store(self, owner: Object, key: Hashable, new: Value) -> Value | None: ...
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
    """An assignable item or attribute. `read(*path)` gets it and `write(*path, value)` sets it."""

    key: Hashable
    read: Any
    write: Any
    path: tuple[Any, ...]


class Emitter(Protocol):
    """The interface through which a virtual value emits the Python code that reconstructs it.

    Each `form` is a format string, filled in with the expressions for `parts`.
    """

    names: dict[Value, str]  # The variable of each value that has been defined.

    def __call__(self, part: Any) -> str:
        """The Python expression for a symbolic value, a source or a constant."""

    def number(self, var: Var) -> str:
        """The variable for a graph output, which may hold the tensor or only its one element."""

    def define(self, value: Value, form: str, *parts: Any) -> str:
        """Emit the expression that creates the object for `value`, and return its variable."""

    def run(self, form: str, *parts: Any) -> None:
        """Emit a statement, such as one that fills in an object that was just created."""

    def later(self, form: str, *parts: Any) -> None:
        """Emit a statement that runs after all reconstruction and all replayed side effects."""


class Value:
    """A symbolic value: what the interpreter holds in place of a Python object of class `cls`.

    An external value also has a `source`, and the `real` object that it had in the traced call.
    """

    cls: Any
    source: Source | None = None
    real: Any = MISSING
    pinned = False  # Guards keep it the very same object, as for a class or a module.
    is_ambient = False  # It was reached without a `reader`, for example through a class.

    def force(self) -> Value:
        """The usable form of this value.

        Forcing a lazy value adds its guard; others return self.
        """
        return self

    def if_forced(self) -> Value:
        """The result of an earlier `force`, or self if there was none. This adds no guard."""
        return self

    def python(self) -> Any:
        """The real Python object, guarded to stay equal. Breaks the graph if it is not constant."""
        raise Break(graph_breaks.UNSUPPORTED, f"this use of a {self.cls.__name__}")

    def key(self) -> Any:
        """The hashable object that represents this value in the tracer's model of a dict or set."""
        return self.python()

    def reconstruct(self, out: Emitter) -> str:
        """Emit the code that makes the real object for a virtual value; return its expression."""
        raise NotImplementedError(f"cannot reconstruct a {self.cls.__name__}")


class Lazy(Value):
    """An external value that the trace has not used yet. It gets its first guard when forced."""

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
    """A symbolic value for an immutable object, such as a number or a string.

    An external constant's type is guarded at once, and its value only when the trace depends on it.
    If it has differed between translations, it `varies`: arithmetic and pure functions on it then
    give expressions that the fragment evaluates, so one trace serves all its values.
    """

    heap: AbstractHeap
    sym: Sym | None = None
    pending = False  # The value has no guard yet.
    computed = False  # It was computed from constants that vary.
    range_arguments: Sequence[Constant] = ()  # If it is a range that was computed so.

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
        """The truth of an external constant. Only the truth is guarded, not the value."""
        if self.pending:
            self.heap.guards.require(Truth(self.source, bool(self.real)))
        return bool(self.real)

    def varies(self) -> bool:
        """Whether this constant has changed between translations, and is not yet specialised."""
        if not self.pending:
            return False
        if self.sym is not None:
            return isinstance(self.heap.shapes.simplify(self.sym), Sym)
        assert self.source
        return self.computed or self.heap.shapes.varies(self.source, self.real)

    def number(self) -> Any:
        """This constant as a `Sym` if it is a number that varies, otherwise its guarded value."""
        if not self.varies() or (self.sym is None and self.cls not in _NUMBERS):
            return self.python()
        if self.sym is None:
            assert self.source
            kind = _NUMBERS[self.cls]
            source = self.source if kind is self.cls else Call(kind, (self.source,))
            self.sym = self.heap.shapes.new_symbol(source, kind(self.real))
        return self.heap.shapes.simplify(self.sym)

    @property
    def depends_on_data(self) -> bool:
        """Whether this is a number that has no value until the graph has defined a data size."""
        return self.sym is not None and self.heap.shapes.depends_on_data(self.sym)

    def part(self) -> SourceOperand:
        """This constant as a source's operand: symbolic if it varies, else its guarded value."""
        if self.depends_on_data:
            raise self.heap.shapes.needs_data()
        if self.sym is not None and self.heap.shapes.latest_data_size(self.sym):
            return self.number()
        return (self.source or self.sym) if self.varies() else self.python()

    def reconstruct(self, out: Emitter) -> str:
        return out(self.real if self.sym is None else self.sym)


NONE, TRUE, FALSE = Constant(None), Constant(True), Constant(False)


def boolean(truth: object) -> Constant:
    return TRUE if truth else FALSE


def is_none(value: Value) -> bool:
    return value.cls is type(None)


class Opaque(Value):
    """A symbolic value of which only the type is known.

    Any other use raises `needed`, a graph break at the instruction that produced the value.
    """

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
    """A symbolic value for an object that has an identity and may be mutable.

    `fields` holds its slots and the attributes that are stored in C. For a virtual object,
    `constructor` says how to reconstruct it: a format string and then its arguments, of which a
    string names a field.
    """

    escape_break: Break | None = None  # Raised if it would have to be reconstructed.
    # Set if it only has the contents of another object: raised if it is changed, reconstructed or
    # asked for its identity.
    stands_in: Exception | None = None
    namespace: Any = None  # The value of its `__dict__`, once that was needed.
    constructor: tuple[Any, ...] | None = None
    is_made_by_source = False  # Each read of its source gives a new object, as `array[1:]` does.
    is_thread_local = False  # It is the `__dict__` of a `threading.local`.

    def __init__(self, heap: AbstractHeap, cls: type, **fields: Value | None) -> None:
        self.heap, self.cls, self.fields, self.serial = heap, cls, fields, new_serial()
        # Reads that an atomic section checks again, as (result, function, *args).
        self.observed: list[tuple[Any, ...]] = []

    def python(self) -> Any:
        return self.real if self.pinned else super().python()

    def key(self) -> Any:
        self.require_identity()
        return self.heap.identity_key(self)

    def require_identity(self) -> None:
        """Raise if another symbolic value may stand for the same object."""
        if self.stands_in:
            raise self.stands_in

    @reader
    def attributes(self) -> Any:
        """The symbolic value of an external object's `__dict__`."""
        if self.namespace is None:
            assert self.source
            self.namespace = self.heap.wrap_member(Namespace(self.source), instance_dict(self.real))
        return self.namespace

    @reader
    def field(self, name: str, descriptor: Any = None) -> Any:
        """The symbolic value of a slot or C-level attribute, or None if it is unset."""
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
        """Record that the item or attribute at `place` changes from `old` to `new`."""
        self.record(
            MUTATION, *(self.heap.journal.assignment(self, place, old, new) if self.source else ())
        )

    def record(self, form: str, *parts: Any) -> None:
        """Record a mutation of this object.

        Only an external object gets a journal entry, as a virtual one is reconstructed in its final
        state.
        """
        if self.stands_in:
            raise self.stands_in
        if self.source is not None:
            self.heap.journal.record(self, form, parts)
        self.heap.changed.append(self.serial)

    def parts(self) -> list[Any]:
        """The symbolic values that this virtual object refers to. Unset ones appear as None."""
        return [*self.fields.values(), self.namespace]

    def create(self, out: Emitter) -> str:
        """Emit the code that allocates this object, without contents that may refer back to it."""
        if self.constructor is None:
            return out.define(self, "object.__new__({})", self.cls)
        form, *names = self.constructor
        return out.define(self, form, *(self.fields[n] if type(n) is str else n for n in names))

    def fill(self, out: Emitter) -> None:
        """Emit the code that gives this object its contents, once `create` has allocated it."""

    def reconstruct(self, out: Emitter) -> str:
        if refusal := self.escape_break or self.stands_in:
            raise refusal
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
    """The result of `getter(*args)` for a slot or a closure cell, or MISSING if that is empty."""
    try:
        return getter(*args)
    except (AttributeError, ValueError):
        return MISSING


def _read_slot(instance: object, declarer: type, name: str) -> object:
    """Read a slot by name. A guard that held the descriptor would keep its class alive."""
    return lookup(declarer, name).__get__(instance)


def _slot_method(declarer: type, name: str, method: str) -> Source:
    return Attribute(ClassEntry(declarer, name), method)


def _slot_or_none(instance: object, declarer: type, name: str) -> object:
    found = read(lookup(declarer, name).__get__, instance)
    return None if found is MISSING else found


def _is_unset(instance: object, declarer: type, name: str) -> bool:
    return read(lookup(declarer, name).__get__, instance) is MISSING


class Raised(Exception):
    """Carries an exception of the traced program up the interpreter, to that program's handler."""

    def __init__(self, exception: Object) -> None:
        self.exception = exception
