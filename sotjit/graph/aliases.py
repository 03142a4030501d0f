"""Which tensors of a graph may share memory."""

from __future__ import annotations

from sotjit.graph.ir import Graph, Var


def bases(graph: Graph) -> dict[Var, Var]:
    """For each tensor, the first one to have its memory. Inputs count as distinct."""
    base = {var: var for var in graph.inputs}
    for node in graph.nodes:
        source = (node.writes or node.inputs)[0] if node.views and node.inputs else None
        base.update((var, base[source] if source else var) for var in node.outputs if var)
    return base


def mutable(graph: Graph) -> set[Var]:
    """The tensors whose memory some node writes."""
    base = bases(graph)
    written = {base[var] for node in graph.nodes for var in node.writes}
    return {var for var in base if base[var] in written}
