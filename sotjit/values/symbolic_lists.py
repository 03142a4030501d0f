"""Lists of tensors whose length is symbolic, such as one that a rolled loop has appended to."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break
from sotjit.graph.sizes import Size
from sotjit.values.base import Emitter, Value
from sotjit.values.containers import Sequence
from sotjit.values.tensors import Tensor


class Unroll(Exception):
    """Raised to trace again, with the loops at `sites` unrolled.

    With `may_settle`, one more turn is peeled first, as later turns may be alike.
    """

    def __init__(self, sites: Iterable[Hashable], may_settle: bool = False) -> None:
        self.sites, self.may_settle = tuple(sites), may_settle


@dataclass(eq=False)
class Rows:
    """A run of a list's items, which are the rows of one tensor. With None they cannot be read."""

    tensor: Tensor | None
    count: Size
    taken: dict[Size, Tensor] = field(default_factory=dict)  # Each row is one object.


class SymbolicList(Sequence):
    """A virtual list in which some `entries` stand for a symbolic number of items.

    A use that needs all its items one by one unrolls the loops at `sites`, which made it.
    """

    entries: list[Value | Rows]
    sites: tuple[Hashable, ...]

    @classmethod
    def convert(cls, plain: Sequence, sites: Iterable[Hashable]) -> SymbolicList:
        """Turn a virtual list into a symbolic one in place, as the trace has references to it."""
        if not isinstance(plain, cls):
            vars(plain).update(entries=vars(plain).pop("known"), sites=())
            plain.__class__ = cls
            plain.escape_break = Break(graph_breaks.UNSUPPORTED, "a list of symbolic length")
        assert isinstance(plain, cls)
        plain.sites = tuple(dict.fromkeys([*plain.sites, *sites]))
        return plain

    def unroll(self, *_: object) -> NoReturn:
        raise Unroll(self.sites)

    known = property(unroll, unroll)

    @property
    def length(self) -> Size:
        return sum(x.count if isinstance(x, Rows) else 1 for x in self.entries)

    def append(self, value: Value) -> None:
        self.entries.append(value)
        self.mutate("append", value)

    def parts(self) -> list[Any]:
        return [x.tensor if isinstance(x, Rows) else x for x in self.entries]

    def reconstruct(self, out: Emitter) -> str:
        self.unroll()
