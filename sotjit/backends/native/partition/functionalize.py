"""Rewrites the in-place ops of a training graph as pure ops and stores, so that it is one segment.

An in-place op returns an alias of its operand, so on an input it would have to stay eager, and
would split the step. A store has no result, and a segment can make it. For a moving average:

    t = scale_(avg, 0.9)         t_new = scale(avg, 0.9)
    u = t * x              ->    write_over(avg, t_new)
                                 u = avg * x
                                 count_change(avg)

Likewise, setting `stop_gradient = False` on an intermediate tensor becomes a pure `new_leaf` node.
A sparse `embedding` is lowered as a dense one, since no backward pass in a graph goes through it.
These rewrites apply only if no later backward pass can start from the graph's outputs.

An in-place op that Paddle must run, such as `normal_`, works on a copy if nothing else can see its
operand. It can then be an extern call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from typing import Any

from sotjit.graph import aliases, tapes
from sotjit.graph.ir import Graph, Node, Var
from sotjit.graph.ops import OPS
from sotjit.graph.ops.updates import write_over
from sotjit.graph.schema import OpSchema, Splits, View, Writes
from sotjit.graph.subgraphs import renamed
from sotjit.paddle_compat.ops import c_ops
from sotjit.paddle_compat.tensors import bump_version
from sotjit.prims.lowerings.registry import rule_of

NEW_LEAF = OpSchema(view=View.ALIAS, gradient="", saves="")


def is_autograd_node(node: Node) -> bool:
    """Whether it is a `gradients` or `new_leaf` node, which have no lowering of their own."""
    return tapes.is_gradients(node) or node.op is NEW_LEAF


def functionalize(graph: Graph) -> dict[Node, Node]:
    """Return the rewritten nodes in order, each mapped to the original node that it came from."""
    return dict(_rewritten(graph))


def _rewritten(graph: Graph) -> Iterator[tuple[Node, Node]]:
    alias_sets, is_closed = aliases.alias_sets(graph), not tapes.has_live_outputs(graph)
    input_names, renames = set(graph.inputs), dict[Var, Var]()
    changed: list[tuple[Var, Node]] = []
    shared = {*graph.inputs, *graph.outputs}.union(*(x.saved_tensors for x in graph.nodes))
    passes = sum(map(tapes.is_gradients, graph.nodes))  # That are still to come.
    for original in graph.nodes:
        node, passes = renamed(original, renames), passes - tapes.is_gradients(original)
        if node.op.sparse_gradient and is_closed:  # Backward passes stop at its result.
            params = {**(node.params or {}), "sparse": False}
            node = replace(node, params=params, op=replace(node.op, sparse_gradient=False))
        if node.op.writes and (result := node.outputs[0]):
            (x,), is_flag = node.writes, node.op.writes is Writes.FLAG
            if x in input_names and is_closed and not is_flag and _is_pointwise_write(node):
                yield from ((part, original) for part in _as_pure_op_and_store(node))
                renames[result] = x
                changed.append((x, original))
                continue
            if x in input_names:
                input_names.add(result)
            elif is_flag and is_closed and _makes_private_leaf(node, graph.outputs, alias_sets):
                node = replace(node, name="new_leaf", target=tapes.new_leaf, op=NEW_LEAF, writes=())
            elif passes and _is_private_eager_write(node, shared, alias_sets[x], input_names):
                node = _on_a_copy(node)
        yield node, original
    for x, original in changed:
        yield version_bump(x, graph), original


def _is_pointwise_write(node: Node) -> bool:
    (x,), (result,) = node.writes, node.outputs
    is_alike = result is not None and result.meta == x.meta and node.rule_applies
    return (
        is_alike
        and node.op.splits is Splits.POINTWISE
        and not (tapes.differentiable_inputs(node) or node.random)
    )


def _as_pure_op_and_store(node: Node) -> list[Node]:
    """Split an in-place op into the same op on a copy, and a store of its result."""
    (x,) = node.writes
    value = Var(f"{node.outputs[0]}_new", x.meta._replace(stop_gradient=True))
    pure = replace(_on_a_copy(node), outputs=(value,), grad_enabled=False)
    store = replace(pure, name="write_over", target=write_over, op=OPS["write_over"], outputs=())
    store.args, store.kwargs, store.params = (x, value), {}, {"x": x, "value": value}
    store.writes = (x,)
    return [pure, store]


def _is_private_eager_write(
    node: Node, shared: Container[Var], memory: aliases.AliasSet, inputs: Container[Var]
) -> bool:
    """Whether the node has no lowering, and only its result shows what it writes."""
    (x,) = node.writes
    is_private = not (x in shared or memory.views or memory.base in inputs)
    is_first = bool(node.args) and node.args[0] is x and node.inputs.count(x) == 1
    has_own_history = node.grad_enabled or x.meta.stop_gradient
    is_leaf = any(each.op.writes is Writes.FLAG for each in memory.writes)
    is_eager = node.random or not rule_of(node)
    return is_private and is_first and has_own_history and is_eager and not is_leaf


def _on_a_copy(node: Node) -> Node:
    target, op = functools.partial(_call_on_a_copy, node.target), replace(node.op, writes=None)
    return replace(node, target=target, op=op, writes=(), views=False)


def _call_on_a_copy(target: Callable[..., Any], x: Any, /, *args: Any, **kwargs: Any) -> Any:
    return target(c_ops.assign(x), *args, **kwargs)


def version_bump(x: Var, graph: Graph) -> Node:
    """Return a node that bumps the version of `x`, as an eager in-place op would.

    A backward pass through ops from before the graph then raises if they had saved `x`.
    """
    return Node("count_change", _count_change, (x,), {}, None, (), graph.grad_enabled)


def is_version_bump(node: Node) -> bool:
    return node.target is _count_change


def _count_change(x: Any) -> None:
    bump_version(x)


def _makes_private_leaf(node: Node, outputs: Container[Var], alias_sets: aliases.AliasSets) -> bool:
    """Whether the node sets `stop_gradient` on a tensor that nothing else writes or returns."""
    (x,), (result,) = node.writes, node.outputs
    is_alone = alias_sets[x].writes == [node] and result not in outputs
    return is_alone and x.meta.stop_gradient
