"""Which tensors of a graph may share memory. Inputs count as distinct."""

from __future__ import annotations

from dataclasses import dataclass, field

from sotjit.graph.ir import Graph, Node, Var

_VIEWS = ("transpose", "getitem", "slice", "unbind", "detach")
_RESHAPES = ("reshape", "view_shape", "flatten", "squeeze", "unsqueeze")


@dataclass(eq=False)
class Memory:
    """The tensors that may lie in one piece of memory, and the nodes that view and write it."""

    # In program order, each with the first one that it surely shares with if inputs are contiguous.
    tensors: dict[Var, Var]
    views: list[Node] = field(default_factory=list)
    writes: list[Node] = field(default_factory=list)

    @property
    def base(self) -> Var:
        """The first tensor to have it."""
        return next(iter(self.tensors))


def memories(graph: Graph) -> dict[Var, Memory]:
    """The memory of each tensor."""
    found = {var: Memory({var: var}) for var in graph.inputs}
    strided: set[Var] = set()
    for node in graph.nodes:
        results = [var for var in node.outputs if var]
        for var in node.writes:  # A subgraph may lack one whose old contents are not read.
            found.setdefault(var, Memory({var: var})).writes.append(node)
        if not (node.views and (inputs := node.inputs)):
            found.update((var, Memory({var: var})) for var in results)
            continue
        source = (node.writes or inputs)[0]
        memory = found[source]
        if not node.writes:
            memory.views.append(node)
        always = len(inputs) == 1 and node.name in _VIEWS
        sure = always or (len(inputs) == 1 and node.name in _RESHAPES and source not in strided)
        strided.update(results if always else ())
        for var in results:
            found[var], memory.tensors[var] = memory, memory.tensors[source] if sure else var
    return found


def bases(graph: Graph) -> dict[Var, Var]:
    """For each tensor, the first one that may have its memory."""
    return {var: memory.base for var, memory in memories(graph).items()}


def sure_bases(graph: Graph) -> dict[Var, Var]:
    """For each tensor, the first one that surely has its memory."""
    return {var: memory.tensors[var] for var, memory in memories(graph).items()}


def mutable(graph: Graph) -> set[Var]:
    """The tensors whose memory some node writes."""
    return {var for var, memory in memories(graph).items() if memory.writes}
