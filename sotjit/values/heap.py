"""The heap: maps each real object that a trace meets to one symbolic value, and guards it.

`Heap.wrap` takes an object and the source that led to it. The kind of object decides the guard:

    def f(x, n, a, b):          # Called with a tensor, 3, and the same list twice.
        a.append(n)
        return F.relu(x) * len(b)

    read    value                    guard
    n       Constant                 type(n) is int; its value only if the trace depends on it
    a       Sequence                 type(a) is list; its items only as they are read
    F       pinned Object            F is that very module
    x       Tensor                   type(x) is Tensor; shape and dtype once an op uses it
    b       the same Sequence as a   b is a

As one mutable object has one value, `len(b)` sees the append. The real list is unchanged until the
fragment replays the journal (journal.py). Attributes of classes are in class_table.py, and the
guards that distinct objects stay distinct are in alias_guards.py.
"""

from __future__ import annotations

import enum
import math
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from sotjit.cpython._objects import MISSING
from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break, Origin
from sotjit.graph.builder import GraphBuilder
from sotjit.graph.ir import Var
from sotjit.graph.sizes import Number, Sym
from sotjit.guards.checks import Equals, Exactly, HasType, Is
from sotjit.guards.dynamic_shapes import Shapes
from sotjit.guards.source_names import describe
from sotjit.guards.sources import Fixed, Source
from sotjit.paddle_compat import versions
from sotjit.paddle_compat.autograd import leaf_state
from sotjit.values.arrays import ExternalArray
from sotjit.values.base import AbstractHeap, Constant, Object, Value
from sotjit.values.class_table import ClassTable
from sotjit.values.containers import Mapping, Sequence, Slice
from sotjit.values.deferred import DeferredItem
from sotjit.values.immutables import (
    BY_EQUALITY,
    BY_IDENTITY,
    FOLDED_TYPES,
    SHARED_FREELY,
    SINGLETONS,
    is_constant,
    is_pinned,
)
from sotjit.values.inlined_calls import InlinedCalls
from sotjit.values.iterators import PEEKABLE, Lookahead
from sotjit.values.journal import CallStack, Journal
from sotjit.values.lifetimes import Lifetimes
from sotjit.values.sets import Set
from sotjit.values.tensors import ConstantArray, Tensor


class Heap(AbstractHeap):
    """The symbolic values of one trace, with the graph, guards and journal that they feed."""

    resumed = False  # The trace starts after a break.

    def __init__(
        self,
        shapes: Shapes,
        builder: GraphBuilder,
        stack: CallStack,
        shape_of: Callable[[paddle.Tensor], list[int]] | None,
    ) -> None:
        self.builder, self.shape_of = builder, shape_of
        self.shapes, self.guards, self.origin = shapes, shapes.guards, stack.origin
        self.stack, self.lifetimes = stack, Lifetimes()
        self.shared_iterators = False
        self.externals: dict[int, Object] = {}
        # The external tensors of each autograd variable, with where the trace met them.
        self.variables: dict[int, list[tuple[Tensor, Origin | None]]] = {}
        self.inputs: dict[Var, Tensor] = {}
        self.widened = {}
        self.arrays: set[Value] = set()  # The NumPy arrays that enter or leave the graph.
        self.items: dict[tuple[str, int], list[DeferredItem]] = {}  # By the line that read them.
        self.inlined_calls: dict[Object, InlinedCalls] = {}  # By the cached function.
        self.journal: Journal = Journal(self, stack)
        self.mutated, self.changed = {}, []
        self.unaliased = {}
        self.lookaheads, self.holders = {}, set()
        self.classes = ClassTable(self)
        # Guarded reads of process and thread state, by function and arguments.
        self.state_reads: dict[Any, Value] = {}

    def wrap(self, source: Source, real: Any) -> Value:
        """The symbolic value for the real object at `source`, guarded by type or by identity."""
        value = self.wrap_member(source, real)
        value.is_ambient = True
        return value

    def wrap_member(self, source: Source, real: Any) -> Value:
        """Like `wrap`, but for use inside a `reader`, so the value is not marked `is_ambient`."""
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
        if isinstance(value, Tensor):
            names = self.variables.setdefault(leaf_state.variable_of(real), [])
            names.append((value, self.origin() if names else None))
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
        """A new, empty symbolic value of the kind that models instances of `cls`."""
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
        """The symbolic value for an object that is the same in every call, so needs no guard."""
        value = self.externals.get(id(real))
        if value is None:
            self.externals[id(real)] = value = self._external(Fixed(real), real)
            value.pinned = True
        return value

    def polyfill(self, function: Any) -> Value:
        """The symbolic value for one of sotjit's own functions, whose parts need no guards."""
        if id(function) not in self.externals:
            source = Fixed(function, trusted=True)
            self.externals[id(function)] = self._external(source, function)
        return self.externals[id(function)]

    def made(self, real: Any) -> Value:
        """The virtual value for a literal, or for the real result of constant folding."""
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

    def number(self, number: Number) -> Constant:
        """The `Constant` for a plain number or for a symbolic one."""
        if not isinstance(number, Sym):
            return Constant(number)
        constant = Constant(number.hint)
        constant.heap, constant.sym, constant.pending = self, number, True
        return constant

    def integer(self, source: Source, real: int) -> Constant:
        """The `Constant` for a source that always gives an int, so its type needs no guard."""
        constant = Constant(real)
        if not source.trusted:
            constant.heap, constant.source, constant.pending = self, source, True
        return constant

    def mapping(self, values: dict[Any, Value]) -> Mapping:
        """A new virtual dict with these constant keys and symbolic values."""
        result = Mapping(self)
        result.entries = {key: (self.made(key), value) for key, value in values.items()}
        return result

    def specialise(self, value: Constant) -> None:
        """Guard that a constant, so far guarded only by type, keeps the value that it has now."""
        if value.cls is not bool and value.depends_on_data:
            raise self.shapes.needs_data()
        # In a loop with breaks, one more break costs less than a translation per iteration.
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
        """Pin an external value: guard that its source keeps giving this very object."""
        if not value.pinned:
            value.pinned = True
            self.guards.require(Is(value.source, value.real))

    def namespace(self, owner: Object) -> Mapping | None:
        """The symbolic value of an object's `__dict__`, or None if its class gives it none."""
        if owner.namespace is None and not type.__getattribute__(owner.cls, "__dictoffset__"):
            return None
        if owner.source:
            return owner.attributes()
        if owner.namespace is None:
            owner.namespace = Mapping(self, owner=owner)
        return owner.namespace

    def class_attribute(self, cls: type, name: str) -> Any:
        """The real attribute `name` from the MRO of `cls`, or MISSING. The lookup is guarded."""
        value = self.classes.lookup(cls, name)
        return MISSING if value is None else value.real

    def identity_key(self, value: Object) -> Any:
        """The key that represents an object in the tracer's model of a dict or set.

        It breaks the graph unless the object hashes and compares by identity.
        """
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
        """Tell the summary builder that the trace depends on which object `value` is."""
        if self.transcript:
            self.transcript.keys.append(value)

    def has_dropped_owned(self) -> bool:
        """Whether the traced frames have dropped the last reference to an external object."""
        return not self.lifetimes.owned.keys() <= self.stack.held()
