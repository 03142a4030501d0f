"""Tells a graph which of its caches it may grow in place, as nothing will refer to them again.

    self.keys = concat([self.keys, k])

The trace shows that the old `self.keys` is dropped and not kept. Whether anything else refers to it
may differ from call to call, so that is not a guard. The graph gets the answer as a symbol.
"""

from __future__ import annotations

from sotjit.codegen.function_writer import FunctionWriter
from sotjit.cpython._finalizers import are_last
from sotjit.graph import growing_caches, sizes
from sotjit.graph.ir import Donation, Graph
from sotjit.guards.sources import Call, Item, Namespace, Source
from sotjit.values.heap import Heap


def offer_caches(graph: Graph, heap: Heap, writer: FunctionWriter) -> None:
    """Set `graph.donation`. All that the fragment keeps must have been written to `writer`."""
    dropped = {drop.old.source for drop in heap.lifetimes.drops}
    paths = {
        cache.old: path
        for cache in growing_caches.find(graph)
        if (path := _path_from(dropped, heap.inputs[cache.old].source))
        if not any(map(writer.uses, path))
    }
    if paths:
        flag, sources = sizes.symbol("is_donated", 1), dict.fromkeys(sum(paths.values(), []))
        heap.guards.symbols[flag] = Call(are_last, (1, *sources))
        graph.symbols, graph.donation = [*graph.symbols, flag], Donation(tuple(paths), flag)


def _path_from(dropped: set[Source | None], source: Source | None) -> list[Source]:
    """The sources from `source` up to a dropped container of it, or none if there is no such."""
    path: list[Source] = []
    while isinstance(source, Item | Namespace):
        path.append(source)
        if source in dropped:
            return path
        source = source.base
    return []
