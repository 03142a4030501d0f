"""Prepares a graph that has a backward pass or an update, so that all of it can be one segment."""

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
from sotjit.paddle_compat.tensors import bump_version

NEW_LEAF = OpSchema(view=View.ALIAS, gradient="", saves="")


def is_autograds(node: Node) -> bool:
    return tapes.is_gradients(node) or node.op is NEW_LEAF


def prepared(graph: Graph) -> dict[Node, Node]:
    """Nodes that do the same, each with the graph's node that it stands for."""
    return dict(_rewritten(graph))


def _rewritten(graph: Graph) -> Iterator[tuple[Node, Node]]:
    alias_sets, is_closed = aliases.alias_sets(graph), not tapes.has_live_outputs(graph)
    own, same = set(graph.inputs), dict[Var, Var]()  # `own` has all the names of the inputs.
    changed: list[tuple[Var, Node]] = []
    for original in graph.nodes:
        node = renamed(original, same)
        if node.op.writes and (result := node.outputs[0]):
            (x,), is_flag = node.writes, node.op.writes is Writes.FLAG
            if x in own and is_closed and not is_flag and _is_plain_write(node):
                yield from ((part, original) for part in _as_update(node))
                same[result] = x
                changed.append((x, original))
                continue
            if x in own:
                own.add(result)
            elif is_flag and is_closed and _starts_history(node, graph.outputs, alias_sets):
                node = replace(node, name="new_leaf", target=tapes.new_leaf, op=NEW_LEAF, writes=())
        yield node, original
    for x, original in changed:
        yield change_count(x, graph), original


def _is_plain_write(node: Node) -> bool:
    (x,), (result,) = node.writes, node.outputs
    same = result is not None and result.meta == x.meta and node.rule_applies
    return same and node.op.splits is Splits.POINTWISE and not (tapes.sources(node) or node.random)


def _as_update(node: Node) -> list[Node]:
    """An in-place op as its pure twin, and a copy."""
    (x,) = node.writes
    value = Var(f"{node.outputs[0]}_new", x.meta._replace(stop_gradient=True))
    pure = replace(node, outputs=(value,), writes=(), views=False, grad_enabled=False)
    pure.target, pure.op = functools.partial(_on_a_copy, node.target), replace(node.op, writes=None)
    store = replace(pure, name="write_over", target=write_over, op=OPS["write_over"], outputs=())
    store.args, store.kwargs, store.params = (x, value), {}, {"x": x, "value": value}
    store.writes = (x,)
    return [pure, store]


def _on_a_copy(target: Callable[..., Any], x: Any, /, *args: Any, **kwargs: Any) -> Any:
    return target(x.detach().clone(), *args, **kwargs)


def change_count(x: Var, graph: Graph) -> Node:
    """So that history from before the graph refuses the tensor, as it would in eager."""
    return Node("count_change", _count_change, (x,), {}, None, (), graph.grad_enabled)


def _count_change(x: Any) -> None:
    bump_version(x)


def _starts_history(node: Node, outputs: Container[Var], alias_sets: aliases.AliasSets) -> bool:
    """Whether it turns a tensor into a leaf that only this graph knows."""
    (x,), (result,) = node.writes, node.outputs
    is_alone = alias_sets[x].writes == [node] and result not in outputs
    return is_alone and x.meta.stop_gradient
