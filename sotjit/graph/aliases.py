"""Which tensors of a graph may share memory. Inputs count as distinct."""

from __future__ import annotations

from dataclasses import dataclass, field

from sotjit.graph.ir import Graph, Node, Var
from sotjit.graph.schema import Writes


@dataclass(eq=False)
class AliasSet:
    """The tensors that may lie in one piece of memory, and the nodes that view and write it."""

    tensors: dict[Var, None]  # In program order.
    views: list[Node] = field(default_factory=list)
    writes: list[Node] = field(default_factory=list)

    @property
    def base(self) -> Var:
        """The first tensor to have it."""
        return next(iter(self.tensors))

    @property
    def is_written(self) -> bool:
        return any(node.op.writes is not Writes.FLAG for node in self.writes)


class AliasSets(dict[Var, AliasSet]):
    """The memory of each tensor. One that no node has made has its own."""

    def __missing__(self, var: Var) -> AliasSet:
        return self.setdefault(var, AliasSet({var: None}))

    def add(self, node: Node) -> None:
        results = [var for var in node.outputs if var]
        for var in node.writes:
            self[var].writes.append(node)
        if not (node.views and (inputs := node.inputs)):
            self.update((var, AliasSet({var: None})) for var in results)
            return
        alias_set = self[(node.writes or inputs)[0]]
        if not node.writes:
            alias_set.views.append(node)
        for var in results:
            self[var], alias_set.tensors[var] = alias_set, None


def alias_sets(graph: Graph) -> AliasSets:
    found = AliasSets()
    found.update((var, AliasSet({var: None})) for var in graph.inputs)
    for node in graph.nodes:
        found.add(node)
    return found


def bases(graph: Graph) -> dict[Var, Var]:
    """For each tensor, the first one that may have its memory."""
    return {var: alias_set.base for var, alias_set in alias_sets(graph).items()}


def mutable(graph: Graph) -> set[Var]:
    """The tensors whose memory some node writes."""
    return {var for var, alias_set in alias_sets(graph).items() if alias_set.writes}
