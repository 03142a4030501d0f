"""What eager's backward pass holds, so that a native one holds little more."""

from __future__ import annotations

from typing import TypeAlias

from sotjit.graph import tapes
from sotjit.graph.ir import Graph, Node, Var

NodeOrSegment: TypeAlias = Node | list[Node]  # An eager node or a segment.


def held_by_history(graph: Graph) -> set[Var]:
    """Eager frees a history that no result, write or backward pass has."""
    users = [node for node in graph.nodes if node.writes or tapes.is_gradients(node)]
    ends = [*graph.outputs, *(var for node in users for var in node.inputs)]
    return {
        var for node in (*users, *tapes.behind(graph.nodes, ends)) for var in node.saved_tensors
    }
