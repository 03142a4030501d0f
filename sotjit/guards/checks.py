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
    """Each one also fails if reading one of its sources does."""

    subject: SourceOperand


@dataclass(slots=True, eq=False)
class Exists(Guard):
    """The subject can be read, though nothing may look at its value."""


@dataclass(slots=True, eq=False)
class HasType(Guard):
    """`type(subject) is cls`"""

    cls: type


@dataclass(slots=True, eq=False)
class Is(Guard):
    """`(subject is other) == outcome`"""

    other: SourceOperand
    outcome: bool = True


@dataclass(slots=True, eq=False)
class IsCode(Guard):
    """`subject is reference()`, for a code object that `description` names."""

    reference: weakref.ref[CodeType]
    description: str


@dataclass(slots=True, eq=False)
class Equals(Guard):
    """`subject == value`"""

    value: object


@dataclass(slots=True, eq=False)
class Exactly(Guard):
    """The subject prints as the value does. Unlike `==`, that tells 0.0 from -0.0 and finds NaN."""

    value: object


@dataclass(slots=True, eq=False)
class AtLeast(Guard):
    """`subject >= bound`"""

    bound: int


@dataclass(slots=True, eq=False)
class HasShape(Guard):
    """The subject, a tensor's `shape`, has these sizes."""

    sizes: tuple[int, ...]


@dataclass(slots=True, eq=False)
class Truth(Guard):
    """`bool(subject) == outcome`"""

    outcome: bool


@dataclass(slots=True, eq=False)
class Contains(Guard):
    """`(key in subject) == outcome`, by the method of `base` if the subject is of a subclass."""

    key: object
    outcome: bool
    base: type[dict[object, object] | set[object]] | None = None


@dataclass(slots=True, eq=False)
class LongerThan(Guard):
    """`(len(subject) > count) == outcome`, for a range, which may be too long for `len`."""

    count: int
    outcome: bool


@dataclass(slots=True, eq=False)
class Claim(Guard):
    """`bool(test) == outcome`. It reads as the subject, the phrase and then the objects."""

    phrase: str
    test: Source
    outcome: bool = True
    objects: tuple[SourceOperand, ...] = ()


class Guards:
    """The checks of one trace, in the order they must run."""

    def __init__(self) -> None:
        self.checks: list[Guard] = []
        self.symbols: dict[Sym, Source] = {}
        # By id: objects that exist for this trace only, each with what to raise if code needs it.
        self.trace_local: dict[int, Exception] = {}

    def require(self, guard: Guard) -> None:
        if not is_trusted(guard.subject):
            self.checks.append(guard)

    def drop_implied(self) -> None:
        """Once the trace has ended. A guard on a value also shows that it exists."""
        read = {id(guard.subject) for guard in self.checks if type(guard) in (HasType, Is)}
        self.checks = [x for x in self.checks if type(x) is not Exists or id(x.subject) not in read]

    def name(self, source: Source) -> Name:
        """What the user would call it, by the labels so far."""
        return source.label or Names(self.symbols).of(source)
