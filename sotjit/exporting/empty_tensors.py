"""Removes the ops on empty tensors, which have no kernels, where no element depends on them.

    boxes: float32[0, 6] = slice(found, 0, 0)
    scaled: float32[0, 6] = multiply(boxes, factor)      ->    all = assign(kept)
    all = concat([kept, scaled])

An empty output stays an output of the fragment. Its register needs only a shape.
"""

from __future__ import annotations

from dataclasses import replace

from sotjit.graph.assumptions import Assumptions
from sotjit.graph.calls import CallContext, node_for
from sotjit.graph.ir import Graph, Node, Var
from sotjit.paddle_compat.ops import c_ops


def pruned(graph: Graph) -> Graph:
    """The graph without its empty outputs, and without the nodes that only give empty tensors."""
    if not any(_is_empty(var) for node in graph.nodes for var in (*node.inputs, *node.outputs)):
        return graph
    outputs = [var for var in graph.outputs if not _is_empty(var)]
    needed, nodes = set(outputs), list[Node]()
    for node in map(_without_empty_parts, reversed(graph.nodes)):
        results = [var for var in node.outputs if var]
        is_idle = results and all(map(_is_empty, results)) and needed.isdisjoint(results)
        if not is_idle:
            nodes.append(node)
            needed.update(node.inputs)
    return replace(graph, nodes=nodes[::-1], outputs=outputs)


def _is_empty(var: Var | None) -> bool:
    return var is not None and 0 in var.meta.shape


def _without_empty_parts(node: Node) -> Node:
    if node.target is not c_ops.concat or not any(map(_is_empty, node.inputs)):
        return node
    parts, axis = [var for var in node.args[0] if not _is_empty(var)], node.args[1]
    if not parts:
        return node
    context = CallContext(node.grad_enabled, node.marks, node.filename, node.lineno)
    shorter = node_for(node.target, (parts, axis), {}, context, Assumptions())
    return replace(shorter, outputs=node.outputs)
