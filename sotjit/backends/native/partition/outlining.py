"""Cuts a long segment where it repeats itself, so that one compiled block serves many times.

Tracing unrolls loops, and compile time grows with the number of nodes. This finds the longest
periodic run of fingerprints, and cuts it where the fewest bytes cross. Numbers that differ from
block to block become arguments:

    h = layer(h, w0, cache[0])         block(h, w, n) = layer(h, w, cache[n])
    h = layer(h, w1, cache[1])   ->    h = block(h, w0, 0)
    h = layer(h, w2, cache[2])         h = block(h, w1, 1)
    ...                                ...
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sotjit.backends.native.partition import functionalize
from sotjit.backends.native.partition.escape_analysis import updates
from sotjit.backends.native.partition.fingerprint import Fingerprint, with_numbers
from sotjit.graph import sizes
from sotjit.graph.ir import Node
from sotjit.graph.sizes import Sym

# In nodes. Each block is a call of its own, and nothing is fused across its ends.
_SHORTEST_BLOCK, _LEAST_SAVING = 96, 400
_PERIODS_TRIED = 16


class OutlinedBlock(NamedTuple):
    """A run of nodes that is compiled as one call. `arguments` has the values of its symbols."""

    nodes: list[Node]
    # For each number in the fingerprints: itself, or a symbol if it differs among the blocks.
    numbers: list[int | float | Sym]
    arguments: dict[Sym, int | float]

    def lifted(self) -> list[Node]:
        """Return the nodes with symbols for the numbers that vary. Only their `params` change."""
        rest = iter(self.numbers)
        return [replace(x, params=with_numbers(x, lambda _: next(rest))) for x in self.nodes]


def blocks_of(
    nodes: list[Node], fingerprints: Mapping[Node, Fingerprint]
) -> Iterator[OutlinedBlock]:
    """Split a segment's nodes into blocks. One with an in-graph backward pass stays whole."""
    can_cut = len(nodes) > _LEAST_SAVING and not any(map(functionalize.is_autograd_node, nodes))
    if not (cuts := can_cut and _cuts(nodes, fingerprints)):
        yield from _with_symbols([nodes], fingerprints) if nodes else ()
        return
    yield from blocks_of(nodes[: cuts[0]], fingerprints)
    yield from _with_symbols([nodes[a:b] for a, b in itertools.pairwise(cuts)], fingerprints)
    yield from blocks_of(nodes[cuts[-1] :], fingerprints)


def _cuts(nodes: Sequence[Node], fingerprints: Mapping[Node, Fingerprint]) -> range:
    """Where the blocks of the longest repetition start, and where the last one ends."""
    kinds: dict[object, int] = {}
    has_updates = any(map(updates, nodes))  # Their eager calls may be needed, with plain numbers.
    keys = ((fingerprints[x].text, has_updates and repr(fingerprints[x].numbers)) for x in nodes)
    row = np.array([kinds.setdefault(key, len(kinds)) for key in keys])
    best = range(0)
    for period in _likely_periods(row.tolist()):
        edges = np.flatnonzero(np.diff(row[period:] == row[:-period], prepend=0, append=0))
        if len(edges):
            start, end = max(edges.reshape(-1, 2).tolist(), key=lambda run: run[1] - run[0])
            length = period * -(-_SHORTEST_BLOCK // period)
            found = range(start, end + period + 1, length)
            best = found if _saving(found) > _saving(best) else best
    if _saving(best) < _LEAST_SAVING:
        return range(0)
    crossing = _crossing_bytes(nodes)
    start = min(range(best.start, best.start + best.step), key=lambda k: crossing[k + best.step])
    return range(start, best.stop, best.step)


def _saving(cuts: range) -> int:
    """The number of nodes that need no compiling, as their block repeats the first."""
    return max(len(cuts) - 2, 0) * cuts.step


def _likely_periods(row: Sequence[int]) -> list[int]:
    """Guess the periods of `row`, from the commonest distances between equal elements."""
    earlier: dict[int, collections.deque[int]] = {}
    distances: list[int] = []
    for at, kind in enumerate(row):
        positions = earlier.setdefault(kind, collections.deque(maxlen=8))
        distances += [at - position for position in positions]
        positions.append(at)
    return sorted(each for each, _ in collections.Counter(distances).most_common(_PERIODS_TRIED))


def _crossing_bytes(nodes: Sequence[Node]) -> list[int]:
    """For each gap between nodes, the bytes of the tensors made before it and read after it.

    A tensor that lives through many blocks adds about the same everywhere.
    """
    changes = [0] * (len(nodes) + 2)
    last = {var: at for at, node in enumerate(nodes) for var in node.inputs}
    for at, node in enumerate(nodes):
        for var in node.outputs:
            if var and var in last:
                changes[at + 1] += (size := var.meta.traced_bytes)
                changes[last[var] + 1] -= size
    return list(itertools.accumulate(changes))


def _with_symbols(
    parts: Sequence[list[Node]], fingerprints: Mapping[Node, Fingerprint]
) -> Iterator[OutlinedBlock]:
    rows = [[number for node in part for number in fingerprints[node].numbers] for part in parts]
    symbols: dict[str, Sym] = {}
    shared: list[int | float | Sym] = []
    for column in zip(*rows):
        if len(set(map(repr, column))) == 1:
            shared.append(column[0])
            continue
        if repr(column) not in symbols:
            symbol = symbols[repr(column)] = sizes.symbol(f"n{len(symbols)}", column[0])
            if type(symbol.hint) is int:
                symbol.low, symbol.high = min(column), max(column)
        shared.append(symbols[repr(column)])
    for part, row in zip(parts, rows):
        yield OutlinedBlock(part, shared, {x: n for x, n in zip(shared, row) if isinstance(x, Sym)})
