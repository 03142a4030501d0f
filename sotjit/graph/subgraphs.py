"""Extracts some of a graph's nodes as a subgraph, and makes the node that calls it."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace

from sotjit.graph.ir import Graph, Node, Var, map_leaves


def extract(
    graph: Graph,
    nodes: Sequence[Node],
    wanted: Container[Var],
    reads: Callable[[Node], Iterable[Var]] = lambda node: node.inputs,
) -> Graph:
    """Make a graph of some of the nodes of another.

    Its inputs are the tensors that the nodes read and do not produce. Its outputs are their results
    that are in `wanted`.
    """
    made = dict.fromkeys(var for node in nodes for var in node.outputs if var)
    inputs = dict.fromkeys(var for node in nodes for var in reads(node) if var not in made)
    outputs = [var for var in made if var in wanted]
    parameters = [var for var in graph.parameters if var in inputs]
    return Graph([*inputs], graph.symbols, [*nodes], outputs, graph.grad_enabled, parameters)


def leading_to(
    nodes: Sequence[Node], results: Iterable[Var], known: Container[Var] = ()
) -> list[Node]:
    """The nodes that `results` depend on, in program order. The search stops at `known` tensors."""
    needed, found = set(results), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            found.append(node)
            needed.update(var for var in node.inputs if var not in known)
    return found[::-1]


def call_of(subgraph: Graph, name: str, run: Callable[..., object]) -> Node:
    """A node that calls the compiled subgraph."""
    arguments = (*subgraph.inputs, *subgraph.symbols)
    return Node(name, run, arguments, {}, None, tuple(subgraph.outputs), subgraph.grad_enabled)


def renamed(node: Node, names: dict[Var, Var]) -> Node:
    """The node with its operands replaced according to `names`."""
    if names.keys().isdisjoint(node.inputs):
        return node
    rename = lambda leaf: names.get(leaf, leaf) if isinstance(leaf, Var) else leaf
    args, kwargs, params, writes = map_leaves(
        rename, (node.args, node.kwargs, node.params, node.writes)
    )
    return replace(node, args=args, kwargs=kwargs, params=params, writes=writes)
