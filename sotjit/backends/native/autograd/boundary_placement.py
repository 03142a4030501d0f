"""Chooses the tensors of a segment that become gradient boundaries, for a later backward pass.

Every differentiable output is a boundary, so that hooks and `paddle.grad` see it. So is every
tensor that two boundaries share, unless the segment is so small that repeating the work is cheaper:

    h = tanh(matmul(x, w))      h is a boundary too, so the gradients from a and b are added
    a, b = h * 2, exp(h)        before they go through `tanh` and `matmul`, once.
    return a, b
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping

from sotjit.backends.native.autograd import eager_tape
from sotjit.backends.native.autograd.in_graph import InGraphBackward
from sotjit.backends.native.partition import functionalize
from sotjit.backends.native.partition.plain import is_plain, is_tracked_index
from sotjit.graph.ir import Graph, Node, Var
from sotjit.graph.sizes import hint, product
from sotjit.prims import build as p
from sotjit.prims.build import Expr
from sotjit.prims.lowerings import Lowering

_TINY = 2**16  # Elements, which take less time than one more node for Paddle's autograd.


def _gets_gradient(var: Var) -> bool:
    return not (var.meta.stop_gradient or is_tracked_index(var))


class BoundaryPlacement:
    """The gradient boundaries of one segment, and the tensors that eager would save for each."""

    def __init__(
        self, graph: Graph, lowered: Mapping[Node, Lowering], in_graph: InGraphBackward
    ) -> None:
        self.graph, self.lowered, self.in_graph = graph, lowered, in_graph
        self.views = eager_tape.Views(graph)
        # For each tensor that gets a gradient, the boundaries whose backward passes go through it.
        self._covering: dict[Var, set[Var]] = {}
        self._place()

    def is_boundary(self, var: Var) -> bool:
        return var in self._covering.get(var, ())

    def copied_operands(self, node: Node, values: Mapping[Var, Expr]) -> list[Var]:
        """Return the strided views that `node` must copy, as eager does before it saves them.

        The backward pass then saves a slice and not the whole tensor that it was cut from, and does
        not see later writes to that tensor.
        """
        if self._covering.keys().isdisjoint(node.outputs):
            return []
        return [
            x
            for x in self.views.copied_by(node, values)
            if values[x].count < p.viewed(values[x]).count or self.views.is_also_saved(x)
        ]

    def saved_tensors(self) -> dict[Var, set[Var]]:
        """For each boundary, return the tensors whose memory eager's backward pass would read."""
        saved = {x: set[Var]() for x in itertools.chain(*self._covering.values())}
        for node in self.graph.nodes:
            for boundary in self._boundaries_over(node):
                saved[boundary].update(self.views.saved_by(node))
        sharers: dict[Var, list[Var]] = {}
        for var, base in self.views.bases.items():
            sharers.setdefault(base, []).append(var)
        return {
            boundary: bases.union(*(sharers.get(base, ()) for base in bases))
            for boundary, bases in saved.items()
        }

    def _place(self) -> None:
        graph, covering = self.graph, self._covering
        outputs = set(graph.outputs).difference(self.in_graph.freed, graph.numbers)
        covering |= {var: {var} for var in outputs if _gets_gradient(var)}
        sizes = [product(x.meta.shape) for node in graph.nodes for x in node.inputs if is_plain(x)]
        is_fixed = all(type(size) is int for size in sizes)
        is_tiny = is_fixed and sum(map(hint, sizes)) * len(covering) < _TINY
        for node in reversed(graph.nodes):
            for boundary in self._boundaries_over(node):
                for x in self._upstream(node):
                    found = covering.setdefault(x, {boundary}) if _gets_gradient(x) else set()
                    if is_tiny and x not in found:
                        found.add(boundary)
                    elif found and boundary not in found:
                        covering[x] = {x}

    def _boundaries_over(self, node: Node) -> set[Var]:
        return set[Var]().union(*(self._covering.get(var, ()) for var in node.outputs if var))

    def _upstream(self, node: Node) -> Iterable[Var]:
        """The tensors that a gradient may reach next. A `gradients` node reads its whole tape."""
        if node.op is functionalize.NEW_LEAF:
            return ()
        readers = [node, *self.in_graph.tapes.get(node, ())]
        detached = self.in_graph.detached_for(node)
        return (x for each in readers for x in self.lowered[each].operands if x not in detached)
