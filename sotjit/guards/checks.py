"""Guards: what must hold of the sources for a trace to be valid for another call."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from types import CodeType

from sotjit.graph.sizes import Sym
from sotjit.guards.source_names import Names
from sotjit.guards.sources import Name, Source, SourceOperand, is_trusted


@dataclass(slots=True, eq=False)
class Guard:
    """A condition on `subject` that must hold. It also fails if reading a source raises."""

    subject: SourceOperand


@dataclass(slots=True, eq=False)
class Exists(Guard):
    """Guards that reading the subject succeeds, whatever its value is."""


@dataclass(slots=True, eq=False)
class HasType(Guard):
    """Guards that `type(subject) is cls`."""

    cls: type


@dataclass(slots=True, eq=False)
class Is(Guard):
    """Guards that `(subject is other) == outcome`."""

    other: SourceOperand
    outcome: bool = True


@dataclass(slots=True, eq=False)
class IsCode(Guard):
    """Guards that the subject is a given code object, which the guard refers to only weakly."""

    reference: weakref.ref[CodeType]
    description: str


@dataclass(slots=True, eq=False)
class Equals(Guard):
    """Guards that `subject == value`."""

    value: object


@dataclass(slots=True, eq=False)
class Exactly(Guard):
    """Guards that the subject prints as `value` does.

    Unlike `==`, that tells 0.0 from -0.0, and matches NaN.
    """

    value: object


@dataclass(slots=True, eq=False)
class AtLeast(Guard):
    """Guards that `subject >= bound`."""

    bound: int


@dataclass(slots=True, eq=False)
class HasShape(Guard):
    """Guards that the subject, a tensor's `shape`, equals `sizes`."""

    sizes: tuple[int, ...]


@dataclass(slots=True, eq=False)
class Truth(Guard):
    """Guards that `bool(subject) == outcome`."""

    outcome: bool


@dataclass(slots=True, eq=False)
class Contains(Guard):
    """Guards that `(key in subject) == outcome`.

    If `base` is given, its `__contains__` is used, to bypass a subclass's override.
    """

    key: object
    outcome: bool
    base: type[dict[object, object] | set[object]] | None = None


@dataclass(slots=True, eq=False)
class LongerThan(Guard):
    """Guards that `(len(subject) > count) == outcome`, for a range that may overflow `len`."""

    count: int
    outcome: bool


@dataclass(slots=True, eq=False)
class Claim(Guard):
    """Guards that `bool(test) == outcome`, for a condition that no other guard expresses.

    Reports word it as the subject, `phrase` and then `objects`, as in "x is contiguous".
    """

    phrase: str
    test: Source
    outcome: bool = True
    objects: tuple[SourceOperand, ...] = ()
    counts_references: bool = False  # It fails after another guard has loaded what it counts.


class Guards:
    """The guards of one trace, in the order that they must run, and the source of each symbol."""

    def __init__(self) -> None:
        self.checks: list[Guard] = []
        self.symbols: dict[Sym, Source] = {}
        # By id: objects that exist for this trace only, each with what to raise if code needs it.
        self.trace_local: dict[int, Exception] = {}

    def require(self, guard: Guard) -> None:
        if not is_trusted(guard.subject):
            self.checks.append(guard)

    def adopt(self, other: Guards) -> None:
        """Append the guards of another trace of the same call, except those that must run early."""
        self.checks += (x for x in other.checks if not (type(x) is Claim and x.counts_references))
        self.symbols |= other.symbols

    def drop_implied(self) -> None:
        """Remove each `Exists` guard whose subject also has a type or identity guard."""
        read = {id(guard.subject) for guard in self.checks if type(guard) in (HasType, Is)}
        self.checks = [x for x in self.checks if type(x) is not Exists or id(x.subject) not in read]

    def name(self, source: Source) -> Name:
        """The name by which reports refer to a source, such as the user's variable for it."""
        return source.label or Names(self.symbols).of(source)
