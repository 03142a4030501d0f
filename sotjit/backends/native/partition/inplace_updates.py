"""Turns writes into part of an input, such as a KV cache, into updates that a segment can make.

A write through a view would have to stay eager, and split the segment at every layer. So the write
is redirected to the whole input, and loses its result. The view is taken again where it is read:

    k = cache[2]                  k = cache[2]
    k[:, t] = new           ->    cache[2, :, t] = new
    y = matmul(q, k)              k_again = cache[2]
                                  y = matmul(q, k_again)
                                  count_change(cache)

Now no view is alive across the write, and escape analysis lets all of it run natively.
"""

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
    """A view of the input `whole` by leading integer indices only, as in `cache[layer]`."""

    whole: Var
    numbers: tuple[Size, ...] = ()
    view: Node | None = None


def redirect_writes(graph: Graph) -> dict[Node, Node]:
    """Return the rewritten nodes in order, each mapped to the original node that it came from."""
    has_updates = any(node.op.inplace_update and node.op.writes for node in graph.nodes)
    if not has_updates or tapes.has_live_outputs(graph):
        return {node: node for node in graph.nodes}
    return dict(_rewritten(graph))


def _rewritten(graph: Graph) -> Iterator[tuple[Node, Node]]:
    slices = {x: _InputSlice(x) for x in graph.inputs if x.meta.stop_gradient}
    renames: dict[Var, Var] = {}  # The earlier name of each tensor that was written.
    changed: list[tuple[Var, Node]] = []
    for position, original in enumerate(graph.nodes):
        node = renamed(original, renames)
        x, result = (next(iter(each), None) for each in (node.inputs, node.outputs))
        part = slices.get(x) if x and node.rule_applies and node.params else None
        if x and result and part and _is_partial_write(node, part) and result not in graph.outputs:
            renames[result] = x
            changed.append((part.whole, original))
            node = _as_update(node, part)
        elif node.writes:
            slices = {var: each for var, each in slices.items() if var not in node.writes}
        elif result and part and (numbers := _only_numbers(node)):
            slices[result] = _InputSlice(part.whole, part.numbers + numbers, node)
        for var in dict.fromkeys(node.inputs) if changed else ():
            # A view that is taken again need not live through the writes before.
            if var in slices and (view := slices[var].view):
                fresh = Var(f"{var}_{position}", var.meta)
                yield _on_whole(replace(view, outputs=(fresh,)), slices[var], ()), original
                node = renamed(node, {var: fresh})
        yield node, original
    for x, original in changed:
        yield functionalize.version_bump(x, graph), original


def _is_partial_write(node: Node, part: _InputSlice) -> bool:
    is_plain = node.op.inplace_update and node.writes and not tapes.differentiable_inputs(node)
    return bool(is_plain and (node.op.subscripts or not part.view))


def _only_numbers(node: Node) -> tuple[Size, ...]:
    keys = keys_of(node)
    return keys if leading_numbers(keys) == keys else ()


def _as_update(node: Node, part: _InputSlice) -> Node:
    node = replace(
        node, outputs=(), views=False, op=replace(node.op, writes=None, has_results=False)
    )
    return (
        replace(_on_whole(node, part, keys_of(node)), writes=(part.whole,)) if part.view else node
    )


def _on_whole(node: Node, part: _InputSlice, keys: tuple[Any, ...]) -> Node:
    """Rewrite the subscript `part[keys]` as a subscript of the whole input."""
    index = (*part.numbers, *keys)
    params = {**(node.params or {}), "x": part.whole, "index": index}
    return replace(node, args=(part.whole, index, *node.args[2:]), params=params)
