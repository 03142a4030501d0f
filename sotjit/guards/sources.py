"""Sources: how to reach a value from the state of a call, without running the user's code.

They compare and hash by identity, which costs the same at the end of a long chain. They are not
frozen, since the tracer learns their labels later.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from sotjit.graph.sizes import Sym

SourceOperand: TypeAlias = "Source | Sym | object"  # Any other object stands for itself.


class Aspect(enum.Enum):
    """Which property of a value a source gives. It selects the hint for a recompilation."""

    VALUE = enum.auto()
    FLAG = enum.auto()
    TYPE = enum.auto()
    DTYPE = enum.auto()
    RANK = enum.auto()
    SIZE = enum.auto()
    LENGTH = enum.auto()
    DATA_SIZE = enum.auto()
    # Only a guard's statement has these.
    PRESENCE = enum.auto()
    IDENTITY = enum.auto()
    TEST = enum.auto()
    NEEDED_SIZE = enum.auto()


class Name(NamedTuple):
    """The readable name of a source in reports, such as `self.weight`."""

    text: str
    internal: bool = False  # It belongs to Python or to a library, not to the user's program.
    aspect: Aspect = Aspect.VALUE
    depth: int = 0  # How many attributes lie on the way to it.
    compound: bool = False  # As an operand it needs brackets.


@dataclass(slots=True, eq=False)
class Source:
    """The way from a fragment's state to an external value."""

    label: Name | None = field(default=None, kw_only=True)  # From the code that first read it.
    # What our own polyfills refer to never changes, and needs no guard.
    trusted: bool = field(default=False, kw_only=True)


@dataclass(slots=True, eq=False)
class State(Source):
    """The root source: the state, which is the list that a fragment is called with."""


@dataclass(slots=True, eq=False)
class Fixed(Source):
    """A source for an object that is the same in every call."""

    value: object


@dataclass(slots=True, eq=False)
class ClassEntry(Source):
    """A source for the unbound attribute `name` in the MRO of `cls`. It gives MISSING if absent."""

    cls: type
    name: str


@dataclass(slots=True, eq=False)
class Derived(Source):
    """A source that is read from another source, `base`."""

    base: Source

    def __post_init__(self) -> None:
        self.trusted = self.base.trusted


@dataclass(slots=True, eq=False)
class Item(Derived):
    """The source `base[key]`."""

    key: SourceOperand


@dataclass(slots=True, eq=False)
class Attribute(Derived):
    """The source `base.name`."""

    name: str


@dataclass(slots=True, eq=False)
class Method(Derived):
    """The source `base.name()`."""

    name: str


@dataclass(slots=True, eq=False)
class Namespace(Derived):
    """The source `base.__dict__`."""


@dataclass(slots=True, eq=False)
class Length(Derived):
    """The source `len(base)`."""


@dataclass(slots=True, eq=False)
class Call(Source):
    """The source `function(*args)`, whose arguments may be sources themselves."""

    function: Callable[..., object] | Source
    args: tuple[SourceOperand, ...] = ()

    def __post_init__(self) -> None:
        self.trusted = bool(self.args) and is_trusted(self.args[0])


@dataclass(slots=True, eq=False)
class Collection(Source):
    """The source `cls(items)`: a list or tuple of other sources and constants."""

    cls: type
    items: tuple[SourceOperand, ...]


@dataclass(slots=True, eq=False)
class Indirect(Source):
    """A source that is read as `function(*args)`, but that reports show as `meaning`.

    The call gets the same value without side effects or user overrides, like `dict.get(d, k)` for
    `d[k]`.
    """

    meaning: Source
    function: Callable[..., object]
    args: tuple[SourceOperand, ...]

    def __post_init__(self) -> None:
        self.trusted = self.meaning.trusted


def is_trusted(operand: Any) -> bool:
    # `isinstance` would ask a constant for its `__class__`, which may be the user's code.
    return issubclass(type(operand), Source) and operand.trusted


STATE = State()
