"""Emits the code that replays the journal. Consecutive mutations become one atomic `commit`.

The first such call also checks what the atomic sections have read (values/atomicity.py). If another
thread has changed that, nothing is written, and the fragment starts over:

    if not commit(((x, list.__getitem__, work, -1),), (list.pop, work), (list.append, done, y)):
        return RETRY
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from sotjit.codegen.reconstruct import Reconstructor
from sotjit.cpython._atomic import commit
from sotjit.guards.sources import Source
from sotjit.values.atomicity import Section
from sotjit.values.base import MUTATION, Constant, Object
from sotjit.values.heap import Heap
from sotjit.values.journal import Entry

RETRY = True  # The outcome of a fragment that has done nothing, and wants to be tried again.

# The lines of sections for which a graph has run in vain. They now get fragments of their own.
CONTENDED: set[tuple[str, int]] = set()


class SideEffectWriter:
    """Emits the statements that replay the journal after the graph.

    With `may_retry` the graph is pure, so the fragment can start over if another thread has
    interfered.
    """

    def __init__(self, out: Reconstructor, heap: Heap, may_retry: bool) -> None:
        self.out, self.heap = out, heap
        # The index in `out.lines` of the commit that checks, and its mutations as text.
        self.first: tuple[int, str] | None = None
        runs = itertools.groupby(heap.journal, lambda entry: entry[0] == MUTATION)
        for number, (are_mutations, entries) in enumerate(runs):
            if not are_mutations:
                for form, parts in entries:
                    out.run(form, *parts)
            elif calls := "".join(f", {self._row(parts)}" for parts in _live_stores(entries)):
                self.first = (len(out.lines), calls) if may_retry and not number else self.first
                out.lines.append(f"{out(commit)}((){calls})")

    def _row(self, parts: tuple[Any, ...]) -> str:
        return f"({', '.join(map(self.out, parts))},)"

    def validate(self, is_costly: bool) -> None:
        """Make the first commit check that what the atomic sections read is unchanged.

        Call this last, once all the fragment's reads are known. If `is_costly`, a conflict also
        marks the sections as contended.
        """
        sections = self.heap.journal.atomic_sections() if self.first else []
        if self.first and (checks := "".join(f"{self._row(x)}, " for x in self._reads(sections))):
            (at, calls), hold = self.first, self.out.writer.hold
            conflict = functools.partial(_conflict, {x.line for x in sections if is_costly})
            line = f"if not {self.out(commit)}(({checks}){calls}): return {hold(conflict)}()"
            self.out.lines[at] = line

    def _reads(self, sections: list[Section]) -> Iterator[tuple[Any, ...]]:
        located = self.out.writer.checklist.locations
        # What a section takes may have been taken, changed and put back meanwhile.
        taken = [x.old.if_forced() for x in sections if x.old]
        written = [
            x.owner for x in self.heap.journal.accesses.writes if sections and not x.is_increment
        ]
        values = [
            *(x.owner for x in sections),
            *written,
            *taken,
            *(x.namespace for x in taken if isinstance(x, Object)),
        ]
        for value in dict.fromkeys(x for x in values if isinstance(x, Object)):
            for expected, *read in value.observed:
                if not isinstance(expected, Source) or expected in located:
                    yield expected, *read


def _live_stores(entries: Iterable[Entry]) -> list[tuple[Any, ...]]:
    """The mutations of one commit. Of the stores to one key of a dict, only the last value counts.

    It takes the place of the first, which decides the dict's order.
    """
    rows, places = list[tuple[Any, ...]](), dict[tuple[int, str], int]()
    for parts in (parts for _, parts in entries if parts):
        is_store = parts[0] is dict.__setitem__ and isinstance(key := parts[2], Constant)
        if not (is_store and type(key.real) is str and not key.pending):
            places.clear()  # It may read what was stored.
            rows.append(parts)
        elif (at := places.setdefault((id(parts[1]), key.real), len(rows))) < len(rows):
            rows[at] = parts
        else:
            rows.append(parts)
    return rows


def _conflict(lines: set[tuple[str, int]]) -> bool:
    CONTENDED.update(lines)
    return RETRY
