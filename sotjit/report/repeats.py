"""Folds the runs of ops that repeat in a graph, as a stack of layers or an unrolled loop gives."""

from __future__ import annotations

import bisect
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

from sotjit.graph.ir import Node

_WORTH_FOLDING = 8  # Nodes that a fold must hide.
_PERIODS_TRIED = 64  # From each node, to its next lookalikes.


@dataclass(frozen=True)
class Repeat:
    """Consecutive iterations of `period` nodes with equal ops, source lines and result types.

    `body` is the first iteration.
    """

    nodes: Sequence[Node]
    period: int
    body: Sequence[Node | Repeat]

    @property
    def times(self) -> int:
        return len(self.nodes) // self.period


def fold(nodes: Sequence[Node], native: Container[Node]) -> list[Node | Repeat]:
    kinds: dict[object, int] = {}
    keys = (
        (x.name, x.filename, x.lineno, x in native, *(var and str(var.meta) for var in x.outputs))
        for x in nodes
    )
    return _fold(nodes, [kinds.setdefault(key, len(kinds)) for key in keys])


def rows(parts: Sequence[Node | Repeat], depth: int = 0) -> Iterator[tuple[int, Node | Repeat]]:
    """Flatten nested repeats to (depth, part) pairs, with each repeat before its body."""
    for part in parts:
        yield depth, part
        if isinstance(part, Repeat):
            yield from rows(part.body, depth + 1)


def _fold(nodes: Sequence[Node], kinds: list[int]) -> list[Node | Repeat]:
    places: dict[int, list[int]] = {}
    for at, kind in enumerate(kinds):
        places.setdefault(kind, []).append(at)
    differs: dict[int, int] = {}  # By period, the first node that differs from the next turn's.

    def hidden(start: int, period: int) -> int:
        end = max(start, differs.get(period, 0))
        while end + period < len(kinds) and kinds[end] == kinds[end + period]:
            end += 1
        differs[period] = end
        return (end - start) // period * period

    parts: list[Node | Repeat] = []
    start = 0
    while start < len(nodes):
        alike = places[kinds[start]]
        after = bisect.bisect_right(alike, start)
        periods = [at - start for at in alike[after : after + _PERIODS_TRIED]]
        period = max(periods, key=lambda period: hidden(start, period), default=0)
        if period and (saved := hidden(start, period)) >= _WORTH_FOLDING:
            first = slice(start, start + period)
            body = _fold(nodes[first], kinds[first])
            parts.append(Repeat(nodes[start : first.stop + saved], period, body))
            start = first.stop + saved
        else:
            parts.append(nodes[start])
            start += 1
    return parts
