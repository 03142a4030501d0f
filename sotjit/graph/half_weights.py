"""Makes a graph that was traced with float32 weights take the half weights that the model has.

Each op gets a cast of its own, so that the cast lies in the op's segment, where a backend can fuse
it and needs no float32 copy:

    graph(x: float32, w: float32):            graph(x: float32, w: bfloat16):
        y = matmul(x, w)               ->         w_0 = cast(w, float32)
                                                  y = matmul(x, w_0)
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import paddle

from sotjit.graph import subgraphs
from sotjit.graph.assumptions import Assumptions
from sotjit.graph.calls import CallContext, node_for
from sotjit.graph.ir import Graph, Node, Var
from sotjit.paddle_compat.ops import c_ops


def with_casts(graph: Graph, dtypes: Mapping[Var, str], assumptions: Assumptions) -> Graph:
    """The graph, with the inputs in `dtypes` in those dtypes. No node may write them."""
    stored = {x: Var(x.name, x.meta._replace(dtype=dtypes[x])) for x in graph.inputs if x in dtypes}
    if not stored:
        return graph
    nodes: list[Node] = []
    for node in graph.nodes:
        context = CallContext(node.grad_enabled, node.marks, node.filename, node.lineno)
        widened = {}
        for var in filter(stored.__contains__, dict.fromkeys(node.inputs)):
            meta = var.meta._replace(stop_gradient=var.meta.stop_gradient or not node.grad_enabled)
            widened[var] = Var(f"{var}_{len(nodes)}", meta)
            cast = node_for(c_ops.cast, (stored[var], paddle.float32), {}, context, assumptions)
            nodes.append(replace(cast, outputs=(widened[var],)))
        nodes.append(subgraphs.renamed(node, widened))
    inputs, parameters = ([stored.get(x, x) for x in xs] for xs in (graph.inputs, graph.parameters))
    return replace(graph, inputs=inputs, nodes=nodes, parameters=parameters)
