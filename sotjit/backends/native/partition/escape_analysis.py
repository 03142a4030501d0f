"""Finds the views and in-place ops that must stay eager, because their aliasing is visible.

Native code treats tensors as values: a view is a copy, and an in-place op makes a new tensor. That
is correct only while no one can tell, which is so if the shared memory does not *escape*:

    h = x * 2                    h = x * 2
    v = h[0]                     v = h[0]
    return v + 1                 return h, v

On the left all nodes are native. On the right the caller could write to `v` and see `h` change, so
`h[0]` stays an eager view. Aliasing also escapes through an input, through a tensor that autograd
saves, and through an alias that is read after a write.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping, Set

from sotjit.graph import aliases, subgraphs, tapes
from sotjit.graph.aliases import AliasSet
from sotjit.graph.ir import Graph, Node, Var
from sotjit.graph.schema import View, Writes


def updates(node: Node) -> bool:
    """Whether the node writes to tensors other than its results, as an optimizer does."""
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
        """Whether `var` is made before `node` and read after it."""
        return self.made.get(var, -1) < self.position[node] < self.read.get(var, -1)


def escaping_nodes(graph: Graph, native: Container[Node], copies: Set[Var]) -> Iterator[Node]:
    """Yield the views and writes that must run eagerly, given the nodes that could be `native`.

    The outputs in `copies` may be returned as copies, though they are views.
    """
    inputs, outputs = set(graph.inputs), set(graph.outputs) - copies
    alias_sets = aliases.alias_sets(graph)
    lives, freed = _LiveRanges(graph), tapes.freed_results(graph.nodes)
    saved = {
        alias_sets[x]
        for node in tapes.reachable_history(graph)
        if freed.isdisjoint(node.outputs)
        for x in node.saved_tensors
    }
    # Any two inputs may overlap, so a write to one may show in a view of another.
    changes = [
        x for var in inputs for x in alias_sets[var].writes if x.op.writes is not Writes.FLAG
    ]
    inputs_change = not all(map(updates, changes))

    def is_visible(write: Node, alias_set: AliasSet) -> bool:
        targets = [var for var in write.writes if var in alias_set.tensors]
        if any(lives.spans(var, write) for var in alias_set.tensors if var not in targets):
            return True
        if not updates(write):
            return alias_set.base in inputs or alias_set in saved
        has_history = any(not x.meta.stop_gradient and x not in inputs for x in targets)
        if write.op.has_results:
            return alias_set.base not in inputs
        return alias_set in saved or has_history

    for alias_set in {each for each in alias_sets.values() if each.views or each.writes}:
        views = alias_set.views
        writes = [node for node in alias_set.writes if node.op.writes is not Writes.FLAG]
        if any(node not in native or is_visible(node, alias_set) for node in writes):
            yield from (*writes, *views)
            continue
        if alias_set.base in inputs:
            for view in views:
                is_stale = any(lives.spans(var, x) for x in changes for var in view.outputs)
                if inputs_change or is_stale or view.op.needs_strides:
                    yield from subgraphs.leading_to(views, filter(None, view.outputs))
        returned = outputs.intersection(alias_set.tensors)
        path = subgraphs.leading_to([*views, *alias_set.writes], returned) if views else []
        alone = alias_set.base not in inputs and len(returned) == 1
        if not (alone and all(x in native and x.op.view is View.RESHAPE for x in path)):
            yield from subgraphs.leading_to(views, returned)
            yield from (*writes, *views) if alias_set.writes and path else ()


def views_saved_elsewhere(graph: Graph, segment_of: Mapping[Node, int]) -> Iterator[Node]:
    """Yield the native views of inputs that an op in another segment, or an eager op, saves.

    Such a view would leave its segment as a copy, so a later backward pass would miss what the
    caller has written to the input in between.
    """
    if not tapes.has_live_outputs(graph):
        return
    inputs, alias_sets = set(graph.inputs), aliases.alias_sets(graph)
    for node in tapes.history_of(
        graph.nodes, set(graph.outputs) - tapes.freed_results(graph.nodes)
    ):
        for var in node.saved_tensors:
            if alias_sets[var].base in inputs:
                views = [
                    x for x in subgraphs.leading_to(alias_sets[var].views, [var]) if x in segment_of
                ]
                if any(segment_of[view] != segment_of.get(node) for view in views):
                    yield from views
