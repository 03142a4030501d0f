"""Alias analysis: which tensors of a graph may share memory.

The graph's inputs are treated as distinct, although they may alias each other at run time.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from sotjit.graph.ir import Graph, Node, Var
from sotjit.graph.schema import Writes


@dataclass(eq=False)
class AliasSet:
    """A group of tensors that may share memory, with the nodes that view or write that memory."""

    tensors: dict[Var, None]  # In program order.
    views: list[Node] = field(default_factory=list)
    writes: list[Node] = field(default_factory=list)

    @property
    def base(self) -> Var:
        """The earliest tensor of the set, of which all the others are views or later versions."""
        return next(iter(self.tensors))

    @property
    def is_written(self) -> bool:
        """Whether some node changes the memory's contents, and not just `stop_gradient`."""
        return any(node.op.writes is not Writes.FLAG for node in self.writes)


class AliasSets(dict[Var, AliasSet]):
    """Maps each tensor to its alias set. A tensor not seen before gets a set of its own."""

    def __missing__(self, var: Var) -> AliasSet:
        return self.setdefault(var, AliasSet({var: None}))

    def add(self, node: Node) -> None:
        """Extend the analysis by the next node in program order."""
        results = [var for var in node.outputs if var]
        for var in node.writes:
            self[var].writes.append(node)
        if not (node.views and (inputs := node.inputs)):
            for var in results:
                self[var] = AliasSet({var: None}, [], [])
            return
        alias_set = self[(node.writes or inputs)[0]]
        if not node.writes:
            alias_set.views.append(node)
        for var in results:
            self[var], alias_set.tensors[var] = alias_set, None

    def remove(self, node: Node) -> None:
        """Undo `add` for the last node."""
        for alias_set in {self[var] for var in (*node.writes, *node.outputs) if var}:
            alias_set.views[:] = [x for x in alias_set.views if x is not node]
            alias_set.writes[:] = [x for x in alias_set.writes if x is not node]
        for var in filter(None, node.outputs):
            del self.pop(var).tensors[var]


def alias_sets(graph: Graph) -> AliasSets:
    found = AliasSets()
    found.update((var, AliasSet({var: None})) for var in graph.inputs)
    for node in graph.nodes:
        found.add(node)
    return found


def bases(graph: Graph) -> dict[Var, Var]:
    """Map each tensor of the graph to the earliest tensor that may share its memory."""
    return {var: alias_set.base for var, alias_set in alias_sets(graph).items()}


def mutable(graph: Graph) -> set[Var]:
    """The tensors of the graph whose memory some node writes in place."""
    return {var for var, alias_set in alias_sets(graph).items() if alias_set.writes}
