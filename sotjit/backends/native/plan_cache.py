"""Keeps the plan of a graph on disk, so that another process need not lower its nodes again.

A plan says which nodes form which segments. It names the graph's own nodes, tensors and symbols by
their positions, and each compiled segment by its key in the disk cache.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from sotjit import disk_cache
from sotjit.backends.native import cache
from sotjit.backends.native.partition.fingerprint import exact_digest_of
from sotjit.graph import loops
from sotjit.graph.ir import Definition, Graph, Node
from sotjit.graph.sizes import Sym

FEWEST_NODES = 64  # A smaller graph is planned about as quickly as a plan is loaded.


class SegmentCall(NamedTuple):
    """A step of a plan that runs a segment."""

    segment: Graph
    key: str  # Of its `CompiledSegment`.
    arguments: tuple[int | float, ...]  # The numbers that differ among repeated blocks.
    defines: tuple[Definition, ...]
    has_externs: bool


class Plan(NamedTuple):
    """How a graph runs: its segments and eager nodes in order, and which nodes are native."""

    steps: list[SegmentCall | Node]
    native: set[Node]
    reasons: dict[Node, str]  # Why each of the others is eager.


class Entry:
    """The place in the disk cache for the plan of one graph."""

    def __init__(self, key: str, parts: Sequence[object]) -> None:
        self.key, self.parts = key, parts

    def load(self) -> Plan | None:
        if not (data := disk_cache.load(self.key)):
            return None
        return _Unpickler(data, self.parts).load()

    def save(self, plan: Plan) -> None:
        _Pickler(data := io.BytesIO(), self.parts).dump(plan)
        disk_cache.store(self.key, data.getvalue())


def entry_for(graph: Graph, symbols: Sequence[Sym], *facts: object) -> Entry | None:
    """The entry for a graph, or None if its plan is not kept.

    `symbols` includes those that nodes define. `facts` is all else that the plan depends on, and
    may hold the graph's tensors.
    """
    if len(graph.nodes) < FEWEST_NODES or any(map(loops.is_loop, graph.nodes)):
        return None  # The digest does not cover a loop's body.
    if not (digest := exact_digest_of(graph, symbols, facts)):
        return None
    results = (var for node in graph.nodes for var in node.outputs if var)
    return Entry(cache.key_of("plan", digest), [*graph.nodes, *graph.inputs, *results, *symbols])


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, parts: Sequence[object]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.positions = {id(part): at for at, part in enumerate(parts)}

    def persistent_id(self, value: Any) -> int | None:
        return self.positions.get(id(value))


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, parts: Sequence[object]) -> None:
        super().__init__(io.BytesIO(data))
        self.parts = parts

    def persistent_load(self, position: int) -> object:
        return self.parts[position]
