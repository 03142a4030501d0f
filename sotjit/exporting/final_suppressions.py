"""Lets a function end in non-maximum suppression, though the data decides how many rows it gives.

The graph returns the padded twin's results (`graph/ops/suppression.py`), which the machine cuts:

    rows: float32[?, 6] = multiclass_nms3(...)    ->    room, total = padded_multiclass_nms3(...)
    return rows                                         return room, total
"""

from __future__ import annotations

from dataclasses import replace

from sotjit.backends.native.partition.measuring import padded_and_cut
from sotjit.graph.ir import Graph, Var
from sotjit.graph.ops.suppression import TWINS


def padded(graph: Graph) -> tuple[Graph, dict[Var, tuple[Var, Var]]]:
    """The new graph, and for each output that it no longer gives, its room and its total."""
    read = {var for node in graph.nodes for var in node.inputs}
    nodes, cuts = [], dict[Var, tuple[Var, Var]]()
    for node in graph.nodes:
        if node.name in TWINS and node.params and node.rule_applies:
            twin, cut = padded_and_cut(node, node.params)
            if read.isdisjoint(cut.outputs):
                total, *rooms = cut.args
                cuts |= {var: (room, total) for var, room in zip(cut.outputs, rooms) if var}
                node = twin
        nodes.append(node)
    outputs = dict.fromkeys(x for var in graph.outputs for x in cuts.get(var, [var]))
    return replace(graph, nodes=nodes, outputs=[*outputs]), cuts
