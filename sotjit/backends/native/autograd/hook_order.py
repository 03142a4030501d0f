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


def upstream_of(result: Var, makers: Mapping[Var, Node], ends: Collection[Var]) -> list[Var]:
    """The `ends`, with the last to be reached first.

    Paddle goes breadth first to each node whose gradients are all there, but to a leaf at once.
    """

    def edges(step: Node | _MatmulNode | Var) -> list[Node | _MatmulNode | Var]:
        if isinstance(step, Var):
            return []
        inputs = step.node.inputs[:2] if isinstance(step, _MatmulNode) else step.inputs
        biased = isinstance(step, Node) and step.op.splits is Splits.PRODUCT and len(inputs) == 3
        tracked = (var for var in inputs[2 * biased :] if not var.meta.stop_gradient)
        found = [var if var in ends or var not in makers else makers[var] for var in tracked]
        return [_MatmulNode(step), *found] if isinstance(step, Node) and biased else [*found]

    waiting: collections.Counter[Node | _MatmulNode | Var] = collections.Counter()
    queue: collections.deque[Node | _MatmulNode | Var] = collections.deque([makers[result]])
    while queue:
        for step in edges(queue.pop()):
            waiting[step] += 1
            if waiting[step] == 1:
                queue.append(step)
    queue.append(makers[result])
    reached = []
    while queue:
        reached.append(current := queue.popleft())
        for step in edges(current):
            waiting[step] -= 1
            if not waiting[step]:
                queue.appendleft(step) if isinstance(step, Var) else queue.append(step)
    places = {step: at for at, step in enumerate(reached)}
    return sorted(ends, key=lambda var: -places.get(var, 0))
