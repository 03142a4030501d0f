"""The order in which eager's backward pass would reach a segment's inputs, and fire their hooks."""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping
from typing import NamedTuple

from sotjit.graph.ir import Node, Var
from sotjit.graph.schema import Splits


class _MatmulNode(NamedTuple):
    """The first of the two nodes that eager makes for a product with a bias."""

    node: Node


def upstream_of(result: Var, producers: Mapping[Var, Node], upstream: Collection[Var]) -> list[Var]:
    """Sort `upstream` so that the tensor which eager's backward pass reaches last comes first.

    Paddle visits nodes breadth first, each once all its gradients have arrived, but a leaf at once.
    """

    def edges(vertex: Node | _MatmulNode | Var) -> list[Node | _MatmulNode | Var]:
        if isinstance(vertex, Var):
            return []
        inputs = vertex.node.inputs[:2] if isinstance(vertex, _MatmulNode) else vertex.inputs
        biased = (
            isinstance(vertex, Node) and vertex.op.splits is Splits.PRODUCT and len(inputs) == 3
        )
        tracked = (var for var in inputs[2 * biased :] if not var.meta.stop_gradient)
        found = [
            var if var in upstream or var not in producers else producers[var] for var in tracked
        ]
        return [_MatmulNode(vertex), *found] if isinstance(vertex, Node) and biased else [*found]

    waiting: collections.Counter[Node | _MatmulNode | Var] = collections.Counter()
    queue: collections.deque[Node | _MatmulNode | Var] = collections.deque([producers[result]])
    while queue:
        for vertex in edges(queue.pop()):
            waiting[vertex] += 1
            if waiting[vertex] == 1:
                queue.append(vertex)
    queue.append(producers[result])
    reached = []
    while queue:
        reached.append(current := queue.popleft())
        for vertex in edges(current):
            waiting[vertex] -= 1
            if not waiting[vertex]:
                queue.appendleft(vertex) if isinstance(vertex, Var) else queue.append(vertex)
    order = {vertex: at for at, vertex in enumerate(reached)}
    return sorted(upstream, key=lambda var: -order.get(var, 0))
