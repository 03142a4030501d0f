"""Moves the nodes that only a training step's caller can tell from copies to the end of the graph.

A view that is returned must be a real view, and a leaf that is returned must be a real leaf. As
eager nodes they would cut the step in two. So native code works on its own version of each, and the
real one is made after the step:

    y = linear(x, w)                       y = linear(x, w)
    u = y[:, 0]                 ->         u = y[:, 0]                  native
    g = gradients([u], wrt=[w])            g = gradients([u], wrt=[w])
    return u, g                            u_out = y[:, 0]              eager, afterwards
                                           return u_out, g

If a later backward pass could start from `u`, its history must stay. Then the native copy is
returned, and takes the memory of `u_out`. A leaf that such a pass would reach is not moved.
"""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace
from typing import NamedTuple

import paddle

from sotjit.backends.native.partition.functionalize import NEW_LEAF
from sotjit.graph import aliases, subgraphs, tapes
from sotjit.graph.ir import Graph, Node, Var
from sotjit.graph.schema import View, Writes
from sotjit.paddle_compat.tensors import share_data_to


class SplitGraph(NamedTuple):
    """A graph without its output aliases, and the eager nodes that make those after it."""

    core: dict[Node, Node]  # Each node, with the original that it stands for.
    afterwards: list[Node]
    outputs: list[Var]  # In place of the original graph's.
    copies: Set[Var] = frozenset()  # Views that the core may return as copies.


def split(graph: Graph) -> SplitGraph:
    """Take the returned views and the flags of returned leaves out of a graph that trains."""
    if not any(map(tapes.is_gradients, graph.nodes)):
        return SplitGraph({node: node for node in graph.nodes}, [], graph.outputs)
    alias_sets, inputs = aliases.alias_sets(graph), set(graph.inputs)
    history = tapes.live_history(graph)
    live = {var for node in history for var in (*node.outputs, *tapes.differentiable_inputs(node))}
    flags = [
        node
        for node in graph.nodes
        if _makes_visible_leaf(node, graph, alias_sets) and node.outputs[0] not in live
    ]
    # A view of an input is saved for the backward pass as the input itself, which may be updated.
    movable = [x for x in graph.outputs if x not in live or alias_sets[x].base not in inputs]
    # What each tensor of the core is called afterwards. There, a leaf is the tensor it was made of.
    names = {leaf: node.writes[0] for node in flags for leaf in node.outputs if leaf}
    afterwards = []
    for node in _views_behind(movable, graph, alias_sets, set(flags)):
        views = tuple(var and _untracked(var) for var in node.outputs)
        afterwards.append(
            replace(subgraphs.renamed(node, names), outputs=views, grad_enabled=False)
        )
        names |= {old: new for old, new in zip(node.outputs, views) if old and new}
    copies = [
        var for var in graph.outputs if var in live and var in names and var not in graph.numbers
    ]
    for var in copies:
        afterwards.append(Node("share_data", _share_data, (names.pop(var), var), {}, None, ()))
    core = {node: node for node in graph.nodes}
    for node in flags:
        (leaf,) = filter(None, node.outputs)
        names[leaf] = Var(f"{leaf}_out", leaf.meta)
        afterwards.append(replace(node, outputs=(names[leaf],)))
        core[node] = replace(node, name="new_leaf", target=tapes.new_leaf, op=NEW_LEAF, writes=())
    outputs = [var if var in graph.numbers else names.get(var, var) for var in graph.outputs]
    return SplitGraph({new: old for old, new in core.items()}, afterwards, outputs, set(copies))


def _share_data(view: paddle.Tensor, copy: paddle.Tensor) -> None:
    share_data_to(view, copy)


def _untracked(var: Var) -> Var:
    return Var(f"{var}_out", var.meta._replace(stop_gradient=True))


def _makes_visible_leaf(node: Node, graph: Graph, alias_sets: aliases.AliasSets) -> bool:
    """Whether the node turns an input or an output into a leaf, and nothing else writes it."""
    if node.op.writes is not Writes.FLAG or not (leaf := node.outputs[0]):
        return False
    (x,) = node.writes
    is_visible = x in graph.inputs or leaf in graph.outputs
    is_only_write = alias_sets[x].writes == [node] and alias_sets[x].base is x
    return is_visible and is_only_write and x.meta.stop_gradient and not leaf.meta.stop_gradient


def _views_behind(
    outputs: list[Var], graph: Graph, alias_sets: aliases.AliasSets, flags: set[Node]
) -> list[Node]:
    """The view nodes that lead to these outputs, where making them later gives the same views."""
    found, inputs = set[Node](), set(graph.inputs)
    for var in set(outputs).difference(graph.numbers):
        alias_set = alias_sets[var]
        path = subgraphs.leading_to(alias_set.views, [var])
        # A view that may be a copy would have the contents that an input has after the step.
        may_copy = any(x.op.view not in (View.ALIAS, View.STRIDED) for x in path)
        is_pure = all(
            len(x.inputs) == 1 and not (x.fallible or x.op.returns_argument) for x in path
        )
        is_unchanged = flags.issuperset(alias_set.writes)
        if is_pure and is_unchanged and not (may_copy and alias_set.base in inputs):
            found.update(path)
    return [node for node in graph.nodes if node in found]
