"""Makes a replayed `backward()` free its tape as it goes, as eager's does.

A `gradients` node runs as `paddle.grad`, which works on a copy of the tape, so every activation
lives until that has ended. Only a real `backward()` frees them, and it writes to `.grad`. So
the graph gives each leaf a private alias on the same memory, and differentiates that:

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
    """Rewrite a graph so that its `backward()` nodes run as real backward passes on private leaves.

    The graph is unchanged if an output is differentiable, as its history must reach the user's
    leaves.
    """
    backward_nodes = [node for node in graph.nodes if tapes.frees_its_tape(node)]
    if not backward_nodes or tapes.has_live_outputs(graph):
        return graph
    private = {
        x: Var(f"{x}_leaf", x.meta)
        for node in backward_nodes
        for x in tapes.gradient_args(node).wrt
    }
    return replace(graph, nodes=list(_rewritten(graph, private)))


def _rewritten(graph: Graph, private: dict[Var, Var]) -> Iterator[Node]:
    def new_leaves(tensors: Sequence[Var | None], grad_enabled: bool) -> Iterator[Node]:
        for x in filter(private.__contains__, tensors):
            assert x
            yield Node(
                "new_leaf", tapes.new_leaf, (x, False), {}, None, (private[x],), grad_enabled
            )

    yield from new_leaves(graph.inputs, graph.grad_enabled)
    for node in graph.nodes:
        if tapes.frees_its_tape(node):
            yield replace(renamed(node, private), target=_backward)
        else:
            yield (
                renamed(node, private)
                if tapes.is_gradients(node) or tapes.differentiable_inputs(node)
                else node
            )
        yield from new_leaves(node.outputs, node.grad_enabled)


def _backward(outputs: list[Any], seeds: list[Any], leaves: list[Any], *_: object) -> list[Any]:
    run_backward(outputs, tapes.explicit_seeds(outputs, seeds), False, None)
    return [_take_gradient(leaf) for leaf in leaves]


def _take_gradient(leaf: Any) -> Any:
    if (gradient := stored_gradient(leaf)) is None:
        return None
    result = gradient.detach().clone()
    leaf.clear_gradient(False)
    return result
