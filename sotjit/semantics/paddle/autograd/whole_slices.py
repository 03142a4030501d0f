"""Breaks the graph at a slice of a whole tensor, where autograd could show that it is no view.

For `x[:]`, or `x[:n]` with all rows, Paddle makes a second Python object for the same autograd
variable. A graph has it as a view with a history of its own, which mostly comes to the same. These
are the exceptions:

    y = x[:]
    paddle.grad(loss, y)        also counts the uses of x
    y.grad                      is x.grad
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
from sotjit.graph.ir import Var
from sotjit.graph.ops.indexing import keeps_order, keys_of
from sotjit.semantics.paddle.autograd.history import AutogradHistory


def require_views(
    history: AutogradHistory, origins: Sequence[Origin], outputs: list[Var], facts: Assumptions
) -> None:
    """Break at the first such slice. Sizes are compared, and guarded, only where it matters."""
    nodes = history.nodes
    slices = {
        y: (node.inputs[0], at)
        for at, node in enumerate(nodes)
        if node.name == "getitem" and keeps_order(keys_of(node)) and (y := node.outputs[0])
    }
    if not slices:
        return
    changes = {
        x: at for at, node in enumerate(nodes) if tapes.changes_variable(node) for x in node.writes
    }
    last_uses = {x: at for at, node in enumerate(nodes) for x in node.inputs}
    for var, at in (*history.flag_reads.items(), *((x, len(nodes)) for x in outputs)):
        last_uses[var] = max(at, last_uses.get(var, at))
    for y, (x, at) in reversed(slices.items()):  # A slice of a slice may be the same variable too.
        last_uses[x] = max(last_uses[x], last_uses.get(y, at))
    differentiated = {x for node in nodes for x in tapes.differentiable_inputs(node)}
    passes = [*map(tapes.gradient_args, filter(tapes.is_gradients, nodes))]
    ends = {x for each in passes for x in (*each.wrt, *each.blocked)}
    receivers = {x for each in passes for x in each.wrt}
    for y, (x, at) in slices.items():
        shows = (
            (y in ends or y in changes or y in history.with_slots)
            or (x in changes and last_uses.get(y, at) > changes[x])
            or (not nodes[at].grad_enabled and y in differentiated)
            # Later code could ask it for the gradient that this graph gives the leaf.
            or (x in receivers and last_uses.get(y) == len(nodes))
        )
        if shows and _is_all(y, x, facts):
            raise Break(graph_breaks.WHOLE_SLICE, origin=origins[at])


def _is_all(part: Var, whole: Var, facts: Assumptions) -> bool:
    """Whether it is, or may be, depending on data."""
    return all(
        a is None or b is None or facts.depends_on_data(a - b) or facts.holds("eq", a, b)
        for a, b in zip(part.meta.shape, whole.meta.shape)
    )
