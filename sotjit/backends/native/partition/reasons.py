"""Says why a node runs eagerly, for the reports."""

from __future__ import annotations

from collections.abc import Container, Sequence

from sotjit.backends.native.partition.extern_calls import can_call
from sotjit.backends.native.partition.plain import is_plain, is_tracked_index
from sotjit.graph import loops, tapes
from sotjit.graph.ir import Node
from sotjit.prims import lowerings
from sotjit.prims.lowerings.registry import rule_of


def why_eager(
    node: Node, nodes: Sequence[Node], lowerable: Container[Node], native: Container[Node]
) -> str:
    """Finish the sentence "It runs eagerly, as ...". `lowerable` nodes have a valid lowering."""
    if tapes.is_gradients(node):
        if not (eager := [x for x in tapes.tape_of(nodes, node) if x not in native]):
            return "an eager op comes between it and its forward pass"
        # One that could have been an extern call is to blame only if no other is.
        blamed = min(eager, key=lambda x: x not in lowerable and can_call(x, x.outputs))
        return f"it goes through the eager {blamed.name} at line {blamed.lineno}"
    if node in lowerable and any(var and is_tracked_index(var) for var in node.outputs):
        return "its indices have a history, and are returned or used by an eager op"
    if loops.is_loop(node):
        return "its body cannot be one native call, so Python calls each turn"
    if node in lowerable:
        return f"the program can see that it {'writes in place' if node.writes else 'is a view'}"
    if node.random:
        return "it draws from Paddle's generator"
    if node.defines and node.op.sized_by_data:
        return "the size of its result depends on data"
    if rule_of(node) is None:
        return "it has no native kernel"
    for var in (*lowerings.operands(node), *filter(None, node.outputs[:1])):
        if not is_plain(var, lowerings.dtypes_of(node)):
            return f"native code has no tensors of type {var.meta} on {var.meta.device}"
    return "its native kernel does not cover these arguments"
