"""Finds the read-modify-writes of a trace that another thread must not come between.

A fragment reads at its start and writes at its end, and the GIL is released in between. CPython
does `work.pop()` or `self.n += 1` in one go, so each needs care here:

    self.calls += 1        A counter. The replay adds to whatever it finds there.
    item = work.pop()      An atomic section: a write, with the reads that it depends on. The commit
    ticket = self.n        checks that those still hold (`codegen.side_effects`). If it could not
    self.n = ticket + 1    start over, the section gets its own fragment (`runtime.fragment_cuts`).
    done.append(y)         A blind write, which is as good late as early.

A tensor op releases the GIL in eager too, so a section never spans one.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from sotjit.directives.graph_breaks import Origin

WHOLE = object()  # In place of a key: the container's length, order or members.


class TracePoint(NamedTuple):
    """A point in a trace: its origin, and how many nodes and journal entries precede it."""

    origin: Origin
    nodes: int  # How many the graph has by then.
    effects: int  # The length of the journal.


class Read(NamedTuple):
    """A read of an external object's item or attribute by the user's code."""

    key: Hashable
    frame: int  # The serial number of the frame that read.
    at: TracePoint


class Increment(NamedTuple):
    """The result of `+=` or `-=` on numbers, remembered until the store that follows it."""

    operator: Any
    old: Any
    operand: Any
    new: Any


class Write(NamedTuple):
    """A write to an external object's item or attribute by the user's code."""

    owner: Any
    key: Hashable
    old: Any  # The value that it replaces or removes, if any. It may be lazy.
    is_increment: bool
    # The running frames. Reads by finished ones are ignored, as a summary may have skipped them.
    frames: Collection[int]
    at: TracePoint


@dataclass
class Section:
    """An atomic section: a write to `owner`, from the first read that it depends on."""

    start: TracePoint
    end: TracePoint
    owner: Any
    old: Any  # The value that it takes out of the owner, if any. It may be lazy.

    @property
    def line(self) -> tuple[str, int]:
        return self.end.origin.filename, self.end.origin.lineno


class Accesses:
    """The log of reads and writes of external objects, from which atomic sections are found."""

    def __init__(self) -> None:
        self.reads: dict[Any, list[Read]] = {}
        self.writes: list[Write] = []
        self.increment: Increment | None = None

    def sections(self, is_private: Callable[[Any], bool]) -> list[Section]:
        return [x for x in map(self._section, self.writes) if x and not is_private(x.owner)]

    def _section(self, write: Write) -> Section | None:
        reads = [x for x in self.reads.get(write.owner, ()) if x.frame in write.frames]
        near = [x for x in reads if x.at.nodes == write.at.nodes]
        if write.key is not WHOLE:
            near = [x for x in near if x.key == write.key]
            if not near or near[0].at.effects > write.at.effects:
                return None
            # Code that also reads the counter across an op counts on being its only writer.
            is_racy = any(x.key == write.key and x.at.nodes < write.at.nodes for x in reads)
            if write.is_increment and (len(near) == 1 or is_racy):
                return None
        start = near[0].at if near and near[0].at.effects <= write.at.effects else write.at
        return Section(start, write.at, write.owner, write.old)
