"""Decides which nodes run natively, and gathers them into segments between the eager ones.

A segment is a pure function of its inputs with fresh outputs, apart from batch norm's running
statistics. So a view or a write stays eager wherever its aliasing could be seen.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Container, Iterator

from sotjit.backends import self_test
from sotjit.backends.native import precision
from sotjit.graph import aliases, subgraphs
from sotjit.graph.dtypes import DTYPES, ITEM_SIZES
from sotjit.graph.ir import Graph, Node, Var
from sotjit.graph.records import View
from sotjit.graph.sizes import hint
from sotjit.prims import build, lowerings
from sotjit.prims.lowerings import Lowering

_MOST_WAITING = 2**23  # Bytes.


def used_in(graph: Graph) -> set[Var]:
    return set(graph.outputs).union(*(node.inputs for node in graph.nodes))


def is_plain(var: Var) -> bool:
    meta = var.meta
    return meta.dtype in DTYPES and meta.device == "cpu" and not {None, 0} & set(meta.shape)


def _lower(node: Node, used: set[Var], half: bool) -> Lowering | None:
    """None unless a rule gives every result that is used, with a gradient where eager has one."""
    results = [var for var in node.outputs if var and (var in used or var is node.outputs[0])]
    if node.random or not all(map(is_plain, [*lowerings.operands(node), *results])):
        return None
    try:
        lowering = lowerings.lower(node, half)
    except build.Unsupported:
        return None
    made, needed = lowering.made, used.intersection(results)
    whole = all(var in made and made[var].tracked != var.meta.stop_gradient for var in needed)
    return lowering if whole else None


def _updates(node: Node) -> bool:
    """Whether it writes to tensors other than its results, as batch norm does to its statistics."""
    return bool(node.writes) and not node.views


def _observable(graph: Graph, native: Container[Node]) -> Iterator[Node]:
    """The views and writes for which a fresh copy would not do."""
    inputs, outputs, memories = set(graph.inputs), set(graph.outputs), aliases.memories(graph)
    kept = {var for node in graph.nodes for var in node.kept}
    # Any two inputs may overlap, so a write to one may show in a view of another.
    inputs_change = not all(_updates(node) for var in inputs for node in memories[var].writes)
    for memory in {each for each in memories.values() if each.views or each.writes}:
        views, writes = memory.views, memory.writes
        if memory.base in inputs:
            if views or not all(map(_updates, writes)):
                yield from writes
            yield from (x for x in views if inputs_change or x.op.needs_strides)
        else:
            yield from (x for x in writes if views or _updates(x) or x.writes[0] in kept)
        returned = outputs.intersection(memory.tensors)
        path = subgraphs.leading_to(views, returned)
        alone = memory.base not in inputs and len(returned) == 1
        if writes:
            yield from views
        elif not (alone and all(x in native and x.op.view is View.RESHAPE for x in path)):
            yield from path


def native_nodes(graph: Graph, mode: str) -> dict[Node, Lowering]:
    """The nodes that run natively, each lowered for the precision `mode`."""
    used = used_in(graph)
    tried = {
        node: _lower(node, used, precision.is_half(node, mode))
        for node in self_test.joinable(graph.nodes)
    }
    native = {node: lowering for node, lowering in tried.items() if lowering}
    observable = set(_observable(graph, native))
    return {node: lowering for node, lowering in native.items() if node not in observable}


def _bytes(var: Var) -> int:
    """A size that is not fixed may turn out large."""
    shape = var.meta.shape
    size = math.prod(hint(n) or 1 for n in shape) * ITEM_SIZES.get(var.meta.dtype, 8)
    return size if all(type(n) is int for n in shape) else max(size, _MOST_WAITING // 8)


def segments(graph: Graph, native: Collection[Node]) -> Iterator[Node | list[Node]]:
    """The eager nodes and the segments, in an order that does what the graph does.

    An eager node goes before the open segment or after it where it can, and only otherwise ends it.
    But tensors wait in memory for it then, and the segment also ends once those are too many.
    """
    kept = {var for node in graph.nodes for var in node.kept}
    waiting = 0  # Bytes.
    statistics = {var for node in native if _updates(node) for var in node.writes}
    segment: list[Node] = []
    after: list[Node] = []
    inside: set[Var | None] = set()
    later: set[Var | None] = set()
    for node in graph.nodes:
        needs = node.inputs
        waits = not later.isdisjoint(needs)
        if node not in native:
            waits = waits or not inside.isdisjoint(needs)
            barrier = bool(node.writes) or not statistics.isdisjoint(needs)
            if waits and not (barrier or node.random or node.fallible):
                after.append(node)
                later.update(node.outputs)
                waiting += sum(_bytes(var) for var in needs if var in inside and var not in kept)
                continue
            if segment:
                waiting += sum(_bytes(var) for var in node.outputs if var and var not in kept)
            waits = waits or barrier
        if (waits or waiting > _MOST_WAITING) and segment:
            yield segment
            yield from after
            segment, after, inside, later = [], [], set(), set()
            waiting = 0
        if node in native:
            segment.append(node)
            inside.update(node.outputs)
        else:
            yield node
    if segment:
        yield segment
        yield from after
