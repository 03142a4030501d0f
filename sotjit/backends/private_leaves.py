"""Makes a replayed `backward()` free its tape as it goes, as eager's does.

A `gradients` node runs as `paddle.grad`, which works on a copy of the tape, so every activation
lives until the pass has ended. Only a real backward pass frees them, and it writes to `.grad`. So
the graph gives each leaf a private twin on the same memory, and differentiates that:

    t1 = matmul(x, w)                  w_leaf = new_leaf(w)
    t2 = gradients([t1], [w])    ->    t1 = matmul(x, w_leaf)
    sgd_(w, t2)                        t2 = backward([t1], [w_leaf])
                                       sgd_(w, t2)
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from sotjit.graph import tapes
from sotjit.graph.ir import Graph, Node, Var
from sotjit.graph.subgraphs import renamed
from sotjit.paddle_compat.autograd.engine import run_backward
from sotjit.paddle_compat.tensors import stored_gradient


def with_private_leaves(graph: Graph) -> Graph:
    """The graph itself if a later pass could reach a leaf, which must then be the user's."""
    passes = [node for node in graph.nodes if tapes.frees_its_tape(node)]
    if not passes or tapes.has_live_outputs(graph):
        return graph
    twins = {x: Var(f"{x}_leaf", x.meta) for node in passes for x in tapes.gradient_args(node).wrt}
    return replace(graph, nodes=list(_rewritten(graph, twins)))


def _rewritten(graph: Graph, twins: dict[Var, Var]) -> Iterator[Node]:
    def twins_of(tensors: Sequence[Var | None], grad_enabled: bool) -> Iterator[Node]:
        for x in filter(twins.__contains__, tensors):
            assert x
            yield Node("new_leaf", tapes.new_leaf, (x, False), {}, None, (twins[x],), grad_enabled)

    yield from twins_of(graph.inputs, graph.grad_enabled)
    for node in graph.nodes:
        if tapes.frees_its_tape(node):
            yield replace(renamed(node, twins), target=_backward)
        else:
            yield renamed(node, twins) if tapes.is_gradients(node) or tapes.sources(node) else node
        yield from twins_of(node.outputs, node.grad_enabled)


def _backward(outputs: list[Any], seeds: list[Any], leaves: list[Any], *_: object) -> list[Any]:
    run_backward(outputs, tapes.filled(outputs, seeds), False, None)
    return [_take_gradient(leaf) for leaf in leaves]


def _take_gradient(leaf: Any) -> Any:
    if (gradient := stored_gradient(leaf)) is None:
        return None
    result = gradient.detach().clone()
    leaf.clear_gradient(False)
    return result
