"""Turns writes into part of an input, such as a cache, into updates that a segment can make."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from sotjit.backends.native.partition import functionalize
from sotjit.graph import tapes
from sotjit.graph.ir import Graph, Node, Var
from sotjit.graph.ops.indexing import keys_of, leading_numbers
from sotjit.graph.sizes import Size
from sotjit.graph.subgraphs import renamed


class _InputSlice(NamedTuple):
    """What an index of only numbers, as in `cache[layer]`, takes of an input."""

    whole: Var
    numbers: tuple[Size, ...] = ()
    view: Node | None = None


def prepared(graph: Graph) -> dict[Node, Node]:
    """Nodes that do the same, each with the graph's node that it stands for."""
    has_puts = any(node.op.inplace_update and node.op.writes for node in graph.nodes)
    if not has_puts or tapes.has_live_outputs(graph):
        return {node: node for node in graph.nodes}
    return dict(_rewritten(graph))


def _rewritten(graph: Graph) -> Iterator[tuple[Node, Node]]:
    blocks = {x: _InputSlice(x) for x in graph.inputs if x.meta.stop_gradient}
    same: dict[Var, Var] = {}  # The earlier name of each tensor that was written.
    changed: list[tuple[Var, Node]] = []
    for position, original in enumerate(graph.nodes):
        node = renamed(original, same)
        x, result = (next(iter(each), None) for each in (node.inputs, node.outputs))
        block = blocks.get(x) if x and node.rule_applies and node.params else None
        if x and result and block and _is_put(node, block) and result not in graph.outputs:
            same[result] = x
            changed.append((block.whole, original))
            node = _as_update(node, block)
        elif node.writes:
            blocks = {var: each for var, each in blocks.items() if var not in node.writes}
        elif result and block and (numbers := _only_numbers(node)):
            blocks[result] = _InputSlice(block.whole, block.numbers + numbers, node)
        for var in dict.fromkeys(node.inputs) if changed else ():
            # A view that is taken again need not live through the writes before.
            if var in blocks and (view := blocks[var].view):
                fresh = Var(f"{var}_{position}", var.meta)
                yield _on_whole(replace(view, outputs=(fresh,)), blocks[var], ()), original
                node = renamed(node, {var: fresh})
        yield node, original
    for x, original in changed:
        yield functionalize.change_count(x, graph), original


def _is_put(node: Node, block: _InputSlice) -> bool:
    is_plain = node.op.inplace_update and node.writes and not tapes.sources(node)
    return bool(is_plain and (node.op.subscripts or not block.view))


def _only_numbers(node: Node) -> tuple[Size, ...]:
    keys = keys_of(node)
    return keys if leading_numbers(keys) == keys else ()


def _as_update(node: Node, block: _InputSlice) -> Node:
    node = replace(
        node, outputs=(), views=False, op=replace(node.op, writes=None, has_results=False)
    )
    return (
        replace(_on_whole(node, block, keys_of(node)), writes=(block.whole,))
        if block.view
        else node
    )


def _on_whole(node: Node, block: _InputSlice, keys: tuple[Any, ...]) -> Node:
    """A subscript of the block as one of the input."""
    index = (*block.numbers, *keys)
    params = {**(node.params or {}), "x": block.whole, "index": index}
    return replace(node, args=(block.whole, index, *node.args[2:]), params=params)
