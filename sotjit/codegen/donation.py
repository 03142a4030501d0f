"""Tells a graph which of its caches it may grow in place, as nothing will refer to them again.

    self.keys = concat([self.keys, k])

The trace shows that the old `self.keys` is dropped and not kept. Whether anything else refers to it
may differ from call to call, so that is not a guard. The graph gets the answer as a symbol.

A cache in a dropped container, such as a tuple, is not offered. Another thread could take the
container while the graph runs, which the graph could not tell from the tensor.
"""

from __future__ import annotations

from sotjit.codegen.function_writer import FunctionWriter
from sotjit.cpython._finalizers import are_last
from sotjit.graph import growing_caches, sizes
from sotjit.graph.ir import Donation, Graph
from sotjit.guards.sources import Call
from sotjit.values.heap import Heap


def offer_caches(graph: Graph, heap: Heap, writer: FunctionWriter) -> None:
    """Set `graph.donation`. All that the fragment keeps must have been written to `writer`."""
    dropped = {drop.old.source for drop in heap.lifetimes.drops}
    sources = {x.old: heap.inputs[x.old].source for x in growing_caches.find(graph)}
    offered = {old: x for old, x in sources.items() if x and x in dropped and not writer.uses(x)}
    if offered:
        flag = sizes.symbol("is_donated", 1)
        heap.guards.symbols[flag] = Call(are_last, (1, *offered.values()))
        graph.symbols, graph.donation = [*graph.symbols, flag], Donation(tuple(offered), flag)
