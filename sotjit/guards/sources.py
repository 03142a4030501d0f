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
    """What a source tells of a value, which decides the hint when it changes."""

    VALUE = enum.auto()
    FLAG = enum.auto()
    TYPE = enum.auto()
    DTYPE = enum.auto()
    RANK = enum.auto()
    SIZE = enum.auto()
    LENGTH = enum.auto()


class Name(NamedTuple):
    """What the user would call a value."""

    text: str
    internal: bool = False  # It belongs to Python or to a library, not to the user's program.
    aspect: Aspect = Aspect.VALUE
    depth: int = 0  # How many attributes lie on the way to it.
    compound: bool = False  # As an operand it needs brackets.


@dataclass(slots=True, eq=False)
class Source:
    label: Name | None = field(default=None, kw_only=True)  # From the code that first read it.
    # What our own polyfills refer to never changes, and needs no guard.
    trusted: bool = field(default=False, kw_only=True)


@dataclass(slots=True, eq=False)
class State(Source):
    """The list that a fragment is called with."""


@dataclass(slots=True, eq=False)
class Fixed(Source):
    """An object that is the same in every call."""

    value: object


@dataclass(slots=True, eq=False)
class ClassEntry(Source):
    """What the first class in the MRO that defines the name has under it, or MISSING."""

    cls: type
    name: str


@dataclass(slots=True, eq=False)
class Derived(Source):
    """Read from another source."""

    base: Source

    def __post_init__(self) -> None:
        self.trusted = self.base.trusted


@dataclass(slots=True, eq=False)
class Item(Derived):
    """`base[key]`"""

    key: SourceOperand


@dataclass(slots=True, eq=False)
class Attribute(Derived):
    """`base.name`"""

    name: str


@dataclass(slots=True, eq=False)
class Method(Derived):
    """`base.name()`"""

    name: str


@dataclass(slots=True, eq=False)
class Namespace(Derived):
    """`base.__dict__`"""


@dataclass(slots=True, eq=False)
class Length(Derived):
    """`len(base)`"""


@dataclass(slots=True, eq=False)
class Call(Source):
    """`function(*args)`"""

    function: Callable[..., object] | Source
    args: tuple[SourceOperand, ...] = ()

    def __post_init__(self) -> None:
        self.trusted = bool(self.args) and is_trusted(self.args[0])


@dataclass(slots=True, eq=False)
class Collection(Source):
    """`cls(items)`, for a list or tuple."""

    cls: type
    items: tuple[SourceOperand, ...]


@dataclass(slots=True, eq=False)
class Indirect(Source):
    """The value that `meaning` names, read by a call that has none of its effects or overrides."""

    meaning: Source
    function: Callable[..., object]
    args: tuple[SourceOperand, ...]

    def __post_init__(self) -> None:
        self.trusted = self.meaning.trusted


def is_trusted(operand: Any) -> bool:
    # `isinstance` would ask a constant for its `__class__`, which may be the user's code.
    return issubclass(type(operand), Source) and operand.trusted


STATE = State()
