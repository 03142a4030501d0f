"""Finds the views and writes whose aliasing could be seen, so that a fresh copy would not do."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping

from sotjit.graph import aliases, subgraphs, tapes
from sotjit.graph.aliases import AliasSet
from sotjit.graph.ir import Graph, Node, Var
from sotjit.graph.schema import View, Writes


def updates(node: Node) -> bool:
    """Whether it writes to tensors other than its results, as batch norm and optimizers do."""
    return bool(node.writes) and not node.views


class _LiveRanges:
    """When each tensor is made and last read, as positions among the nodes."""

    def __init__(self, graph: Graph) -> None:
        self.position = {node: number for number, node in enumerate(graph.nodes)}
        self.made = {var: at for node, at in self.position.items() for var in node.outputs}
        self.read: dict[Var | None, float] = {
            var: at for node, at in self.position.items() for var in node.inputs
        }
        self.read |= dict.fromkeys([*graph.inputs, *graph.outputs], math.inf)

    def spans(self, var: Var | None, node: Node) -> bool:
        return self.made.get(var, -1) < self.position[node] < self.read.get(var, -1)


def observable(graph: Graph, native: Container[Node]) -> Iterator[Node]:
    inputs, outputs, alias_sets = set(graph.inputs), set(graph.outputs), aliases.alias_sets(graph)
    lives, spent = _LiveRanges(graph), tapes.spent(graph.nodes)
    kept = {
        alias_sets[x]
        for node in graph.nodes
        if spent.isdisjoint(node.outputs)
        for x in node.saved_tensors
    }
    # Any two inputs may overlap, so a write to one may show in a view of another.
    changes = [
        x for var in inputs for x in alias_sets[var].writes if x.op.writes is not Writes.FLAG
    ]
    inputs_change = not all(map(updates, changes))

    def is_seen(write: Node, memory: AliasSet) -> bool:
        targets = [var for var in write.writes if var in memory.tensors]
        if any(lives.spans(var, write) for var in memory.tensors if var not in targets):
            return True
        if not updates(write):
            return memory.base in inputs or memory in kept
        has_history = any(not x.meta.stop_gradient and x not in inputs for x in targets)
        if write.op.has_results:
            return memory.base not in inputs
        return memory in kept or has_history

    for memory in {each for each in alias_sets.values() if each.views or each.writes}:
        views = memory.views
        writes = [node for node in memory.writes if node.op.writes is not Writes.FLAG]
        if any(node not in native or is_seen(node, memory) for node in writes):
            yield from (*writes, *views)
            continue
        if memory.base in inputs:
            for view in views:
                is_stale = any(lives.spans(var, x) for x in changes for var in view.outputs)
                if inputs_change or is_stale or view.op.needs_strides:
                    yield from subgraphs.leading_to(views, filter(None, view.outputs))
        returned = outputs.intersection(memory.tensors)
        path = subgraphs.leading_to([*views, *memory.writes], returned) if views else []
        alone = memory.base not in inputs and len(returned) == 1
        if not (alone and all(x in native and x.op.view is View.RESHAPE for x in path)):
            yield from subgraphs.leading_to(views, returned)
            yield from (*writes, *views) if memory.writes and path else ()


def kept_elsewhere(graph: Graph, homes: Mapping[Node, int]) -> Iterator[Node]:
    """The native views of inputs that an op outside their segment keeps for a later backward pass.

    They would leave the segment as copies, and miss what the caller writes before that pass.
    """
    if not tapes.has_live_outputs(graph):
        return
    inputs, alias_sets = set(graph.inputs), aliases.alias_sets(graph)
    for node in tapes.behind(graph.nodes, set(graph.outputs) - tapes.spent(graph.nodes)):
        for var in node.saved_tensors:
            if alias_sets[var].base in inputs:
                views = [
                    x for x in subgraphs.leading_to(alias_sets[var].views, [var]) if x in homes
                ]
                if any(homes[view] != homes.get(node) for view in views):
                    yield from views
