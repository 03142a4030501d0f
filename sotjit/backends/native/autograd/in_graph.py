"""Lowers a `gradients` node to primitives, so that a backward pass compiles with its segment.

Autodiff replaces the node by primitives. The forward pass, the backward pass and the optimizer are
then scheduled as one computation, and Paddle's autograd takes no part:

    y = matmul(x, w)                  y = matmul(x, w)
    g = gradients([y], wrt=[w])  ->   g = matmul(transpose(x), ones_like(y))
    sgd_(w, g)                        w = w - rate * g
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set

from sotjit.graph import tapes
from sotjit.graph.ir import Node, Var
from sotjit.prims import autodiff
from sotjit.prims import build as p
from sotjit.prims.build import Expr


class InGraphBackward:
    """The `gradients` nodes of one segment, and what they mean for its other nodes."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.tapes = {x: tapes.tape_of(nodes, x) for x in nodes if tapes.is_gradients(x)}
        self.freed = tapes.freed_results(nodes)
        # The tensors at which autodiff stops. Each needs a value that no other tensor shares.
        self.endpoints = {
            var for args in map(tapes.gradient_args, self.tapes) for var in args.wrt + args.blocked
        }
        self._on_a_tape = {node for tape in self.tapes.values() for node in tape}

    def detached_for(self, node: Node) -> Set[Var]:
        """Return the tensors that `node` must read detached, as their history has been freed.

        Otherwise a result that outlives the segment would hold on to that history.
        """
        return frozenset() if node in self._on_a_tape else self.freed


def differentiate(
    node: Node, inputs: Mapping[Var, Expr], values: Mapping[Var, Expr]
) -> dict[Var, Expr]:
    """Return the value of each result of a `gradients` node.

    `inputs` has the segment's inputs as they arrived, and `values` every tensor's latest value.
    """
    args = tapes.gradient_args(node)
    roots = [
        (values[y], values[seed] if seed else p.const(1, y.meta.dtype, y.meta.shape))
        for y, seed in zip(args.outputs, args.seeds)
    ]
    # An input is the same leaf before and after an update.
    leaves = [inputs.get(var) or values[var] for var in args.wrt]
    stops = {inputs.get(var) or values[var] for var in args.blocked}
    found = autodiff.gradients(roots, leaves, stops)
    made = {}
    for var, leaf in zip(node.outputs, leaves):
        if var:
            gradient = found.get(leaf) or p.const(0, leaf.dtype, leaf.shape)
            made[var] = p.detach(gradient) if var.meta.stop_gradient else gradient
    return made
