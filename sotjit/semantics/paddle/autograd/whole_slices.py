"""Breaks the graph at a slice of a whole tensor, where autograd could show that it is no view.

For `x[:]`, or `x[:n]` with all rows, Paddle makes a second Python object for the same autograd
variable. A graph has it as a view with a history of its own, which mostly comes to the same. These
are the exceptions:

    y = x[:]
    paddle.grad(loss, y)        also counts the uses of x
    y.stop_gradient = True      also holds for x
    y.add_(b)                   gives x a history from b

CPython then takes the slice, and alias_guards.py deals with the two objects.
"""

from __future__ import annotations

from collections.abc import Sequence

from sotjit.directives import graph_breaks
from sotjit.directives.graph_breaks import Break, Origin
from sotjit.graph import tapes
from sotjit.graph.assumptions import Assumptions
from sotjit.graph.ir import Node, Var
from sotjit.graph.ops.indexing import keeps_order, keys_of
from sotjit.graph.schema import Writes


def require_views(
    nodes: Sequence[Node], origins: Sequence[Origin], outputs: list[Var], facts: Assumptions
) -> None:
    """Break at the first such slice. Sizes are compared, and guarded, only where it matters."""
    slices = [at for at, x in enumerate(nodes) if x.name == "getitem" and keeps_order(keys_of(x))]
    if not slices:
        return
    changes = {
        x: at for at, node in enumerate(nodes) if _changes_variable(node) for x in node.writes
    }
    last_uses = {x: at for at, node in enumerate(nodes) for x in node.inputs}
    last_uses |= dict.fromkeys(outputs, len(nodes))
    differentiated = {x for node in nodes for x in tapes.differentiable_inputs(node)}
    passes = map(tapes.gradient_args, filter(tapes.is_gradients, nodes))
    ends = {x for each in passes for x in (*each.wrt, *each.blocked)}
    for at in slices:
        x, (y,) = nodes[at].inputs[0], nodes[at].outputs
        if y is None:
            continue
        outlives_change = x in changes and last_uses.get(y, at) > changes[x]
        lacks_history = not nodes[at].grad_enabled and y in differentiated
        if (y in ends or y in changes or outlives_change or lacks_history) and _is_all(y, x, facts):
            raise Break(graph_breaks.WHOLE_SLICE, origin=origins[at])


def _changes_variable(node: Node) -> bool:
    """Whether a node changes more of a tensor than its elements."""
    if not node.writes or not (result := next(iter(node.outputs), None)):
        return False
    is_recorded = node.grad_enabled and not result.meta.stop_gradient
    return is_recorded or node.op.writes is Writes.FLAG or result.meta != node.writes[0].meta


def _is_all(part: Var, whole: Var, facts: Assumptions) -> bool:
    """Whether it is, or may be, depending on data."""
    return all(
        a is None or b is None or facts.depends_on_data(a - b) or facts.holds("eq", a, b)
        for a, b in zip(part.meta.shape, whole.meta.shape)
    )
