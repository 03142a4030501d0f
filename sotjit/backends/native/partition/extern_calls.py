"""Chooses the eager nodes that a training step runs inside its segment, as extern calls.

A backward pass is compiled only if its whole tape is in one segment. An op with no lowering would
end the segment, and leave all gradients to Paddle's autograd. As an extern call it stays inside:

    h = linear(x, w)                       native
    s = svdvals(h)              ->         extern call, and another for its gradient
    g = gradients([sum(s)], wrt=[w])       native

`prims/extern.py` has the primitives, and `phases.py` compiles such a segment.
"""

from __future__ import annotations

from collections.abc import Container, Iterator

from sotjit.backends.native.partition.plain import is_plain
from sotjit.graph import data_sizes, tapes
from sotjit.graph.dtypes import COMPLEX, FLOATS, STORED, real_of
from sotjit.graph.ir import Graph, Node, Var
from sotjit.graph.sizes import Sym
from sotjit.prims import build as p
from sotjit.prims import extern
from sotjit.prims.attributes import Lambda
from sotjit.prims.lowerings import Lowering
from sotjit.prims.primitives import DETACH


def needed_inside(graph: Graph, native: Container[Node]) -> Iterator[Node]:
    """Yield the eager nodes before the last backward pass that cannot be moved ahead of the step.

    Those are on a tape, need something that the step computes, follow an assertion, or draw random
    numbers after one.
    """
    backward = [node for node in graph.nodes if tapes.is_gradients(node)]
    taped = {each for node in backward for each in tapes.tape_of(graph.nodes, node)}
    inside, has_drawn = set[Var | Sym | None](), False
    is_shielded = False
    for node in graph.nodes[: graph.nodes.index(backward[-1])]:
        if node in native:
            inside.update(node.outputs)
            is_shielded |= node.op.shields
        elif (
            node in taped
            or is_shielded
            or not inside.isdisjoint([*node.inputs, *data_sizes.symbols_of(node)])
            or (node.random and has_drawn)
        ):
            inside.update([*node.outputs, *data_sizes.defined_by([node])])
            has_drawn |= node.random
            yield node


def can_call(node: Node, used: Container[Var | None]) -> bool:
    """Whether the node does the same on copies of its operands, which native code can hold."""
    op, results = node.op, [var for var in node.outputs if var and var in used]
    if node.writes or op.needs_strides or op.returns_argument or op.sparse_gradient:
        return False
    if node.random and node.marks.recomputed is not None:
        return False
    if not all(is_plain(var, (*STORED, *COMPLEX)) for var in (*node.inputs, *results)):
        return False
    operands = tapes.differentiable_inputs(node)
    tracked = [var for var in results if not var.meta.stop_gradient]
    return not tracked or (
        bool(operands) and all(real_of(var.meta.dtype) in FLOATS for var in (*operands, *tracked))
    )


def lowering(node: Node, position: int) -> Lowering:
    """Lower a node to an extern call. `position` is the node's in its segment."""
    differentiable = tapes.differentiable_inputs(node)
    inputs = {x: p.parameter(x.meta.shape, x.meta.dtype, x in differentiable) for x in node.inputs}
    call = extern.call(extern.CallOfNode(position), [*inputs.values()])
    operands = [
        x if var in differentiable or x.dtype not in FLOATS else _detached(x)
        for var, x in inputs.items()
    ]
    made = {
        var: extern.result(call, number, var.meta.shape, var.meta.dtype)
        for number, var in enumerate(node.outputs)
        if var and None not in var.meta.shape
    }
    tracked = [var for var in made if not var.meta.stop_gradient]
    made |= zip(tracked, extern.differentiable([made[var] for var in tracked], operands))
    # As a check, the call runs even if nothing reads its results.
    effects = [call] if node.random or node.fallible else []
    return Lowering([*inputs], made, Lambda((*inputs.values(),), (*made.values(), *effects)))


def _detached(parameter: p.Expr) -> p.Expr:
    """The value that a lowering is inlined on may be tracked, though its parameter is not."""
    return p.Expr(DETACH, [parameter], parameter.shape, parameter.dtype)
