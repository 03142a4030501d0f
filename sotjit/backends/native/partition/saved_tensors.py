"""Finds the tensors that eager's autograd keeps alive, which cost a segment no extra memory."""

from __future__ import annotations

from sotjit.graph import tapes
from sotjit.graph.ir import Graph, Var


def saved_by_live_history(graph: Graph) -> set[Var]:
    """Return the saved tensors of the history behind any output, write or backward pass.

    Eager frees the rest of the history, and what it has saved, while the function runs.
    """
    return {var for node in tapes.reachable_history(graph) for var in node.saved_tensors}
