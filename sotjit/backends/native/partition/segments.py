"""Decides which nodes run natively, and gathers them into segments between the eager ones.

A node is native if it has a lowering and escape analysis allows it. Each segment is one call, and
nothing fuses across its edges, so an eager node is moved before or after a segment where it can be.
If `eig` has no lowering:

    a = x * 2             f = eig(x)              eager, moved up
    f = eig(x)      ->    a, b = segment(x)       x * 2 and tanh, fused
    b = tanh(a)           g = eig(a)              eager
    g = eig(a)

An eager node splits a segment only if it depends on it and a later native node needs its result, if
its writes, random draws or errors must stay in order, or if moving it would hold too much memory.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Hashable, Iterable, Iterator, Mapping, Set
from typing import NamedTuple, TypeAlias

from sotjit.backends.joinable import joinable
from sotjit.backends.native import precision
from sotjit.backends.native.partition import extern_calls, functionalize, saved_tensors
from sotjit.backends.native.partition.escape_analysis import (
    escaping_nodes,
    updates,
    views_saved_elsewhere,
)
from sotjit.backends.native.partition.fingerprint import Fingerprint
from sotjit.backends.native.partition.plain import is_plain, is_tracked_index
from sotjit.graph import aliases, data_sizes, tapes
from sotjit.graph.ir import Graph, Node, Var
from sotjit.graph.schema import View
from sotjit.graph.sizes import Sym
from sotjit.prims import build, lowerings
from sotjit.prims.attributes import Lambda
from sotjit.prims.lowerings import Lowering

NodeOrSegment: TypeAlias = Node | list[Node]  # An eager node or a segment.

_MOST_WAITING = 2**23  # Bytes.


def used_in(graph: Graph) -> set[Var]:
    return set(graph.outputs).union(*(node.inputs for node in graph.nodes))


class _Lowerer:
    """Lowers nodes, and reuses one lowering for all nodes with the same fingerprint."""

    def __init__(self, graph: Graph, mode: str, fingerprints: Mapping[Node, Fingerprint]) -> None:
        self.used, self.mode, self.fingerprints = used_in(graph), mode, fingerprints
        self.known: dict[Hashable, tuple[Lowering | None, list[Var]]] = {}

    def lower(self, node: Node) -> Lowering | None:
        text, numbers, tensors = self.fingerprints[node]
        key = text, repr(numbers), *(var in self.used for var in node.outputs)
        if key not in self.known:
            self.known[key] = (
                lower_node(node, self.used, precision.is_half(node, self.mode)),
                tensors,
            )
        first, theirs = self.known[key]
        if first is None or theirs is tensors:
            return first
        own = dict(zip(theirs, tensors))
        made = {own[var]: value for var, value in first.made.items()}
        return Lowering([own[var] for var in first.operands], made, first.function)


def lower_node(node: Node, used: set[Var], half: bool) -> Lowering | None:
    """Return the node's lowering, or None if it must run eagerly.

    A lowering must give every result that is used, with a gradient exactly where eager has one.
    """
    results = [var for var in node.outputs if var and (var in used or var is node.outputs[0])]
    dtypes = lowerings.dtypes_of(node)
    if (
        node.random
        or node.defines
        or not all(is_plain(x, dtypes) for x in [*lowerings.operands(node), *results])
    ):
        return None
    try:
        lowering = lowerings.lower(node, half)
    except build.NotLowerable:
        return None
    made, needed = lowering.made, used.intersection(results)
    agrees = lambda var: made[var].tracked != var.meta.stop_gradient or is_tracked_index(var)
    return lowering if all(var in made and agrees(var) for var in needed) else None


def _with_visible_indices(
    graph: Graph, native: Mapping[Node, Lowering], segment_of: Mapping[Node, int]
) -> Iterator[Node]:
    """Yield the native nodes whose tracked indices would leave their segment, with no history."""
    makers = {var: node for node in native for var in node.outputs if var and is_tracked_index(var)}
    yield from (makers[var] for var in graph.outputs if var in makers and var not in graph.numbers)
    for node in graph.nodes if makers else ():
        is_lowered = node in native and native[node].function.parameters  # And no placeholder.
        for maker in (makers[var] for var in node.inputs if var in makers):
            if not (is_lowered and segment_of[node] == segment_of[maker]):
                yield maker


class Partition(NamedTuple):
    """How a graph runs: which nodes are in segments, and the order of all parts."""

    lowered: dict[Node, Lowering]  # The nodes in segments.
    externs: set[Node]  # Those among them that Paddle runs, as extern calls.
    parts: list[NodeOrSegment]
    lowerable: Container[Node]  # The nodes that have a lowering, even if they must stay eager.


def plan(
    graph: Graph,
    mode: str,
    fingerprints: Mapping[Node, Fingerprint],
    eager: Container[Node],
    copies: Set[Var],
) -> Partition:
    """Partition a graph, and choose its backward passes' route from `docs/gradients.md`.

    `mode` is the `precision` option, and the nodes in `eager` stay eager. `copies` is as in
    `escaping_nodes`.
    """
    lowerer, candidates = _Lowerer(graph, mode, fingerprints), joinable(graph.nodes)
    tried = {node: lowerer.lower(node) for node in candidates if node not in eager}
    lowered = {node: lowering for node, lowering in tried.items() if lowering}
    for node in [*_slices_of_eager_views(candidates, lowered)]:
        del lowered[node]
    autograd_nodes = filter(functionalize.is_autograd_node, graph.nodes)
    if own := {x: placeholder(x) for x in autograd_nodes if all(map(is_plain, x.inputs))}:
        native, parts = _arranged(graph, lowered | own, copies)
        if _backward_fits_in_graph(graph, parts):
            return Partition(native, set(), parts, lowered)  # The in-graph route.
        if candidates is graph.nodes and (
            found := _with_extern_calls(graph, lowered | own, copies)
        ):
            return found
    native, parts = _arranged(graph, lowered, copies)
    return Partition(native, set(), parts, lowered)  # Any `gradients` node is replayed.


def _slices_of_eager_views(nodes: Iterable[Node], lowered: Container[Node]) -> Iterator[Node]:
    """These stay eager too. A segment would copy the whole view, which may repeat its elements."""
    strided = set[Var | None]()
    for node in (x for x in nodes if x.op.view is View.STRIDED and not x.writes):
        if node not in lowered:
            strided.update(node.outputs)
        elif node.op.subscripts and node.inputs[0] in strided:
            strided.update(node.outputs)
            yield node


def placeholder(node: Node) -> Lowering:
    """Stands for the lowering of a node that `lower_segment` expands by itself."""
    return Lowering(node.inputs, {}, Lambda((), ()))


def _with_extern_calls(
    graph: Graph, lowered: dict[Node, Lowering], copies: Set[Var]
) -> Partition | None:
    """The in-graph route, with the eager nodes in its way as extern calls, if that is possible."""
    backward = [node for node in graph.nodes if tapes.is_gradients(node)]
    if not backward:
        return None
    externs, used = set(extern_calls.needed_inside(graph, lowered)), used_in(graph)
    if not (externs and all(extern_calls.can_call(node, used) for node in externs)):
        return None
    # Such a segment has no gradient boundaries, so history that outlives the graph must follow it.
    live, inside = tapes.live_history(graph), {node: placeholder(node) for node in externs}
    first_live = next((node for node in graph.nodes if node in live), None)
    if first_live and graph.nodes.index(first_live) <= graph.nodes.index(backward[-1]):
        return None
    native, parts = _arranged(graph, lowered | inside, copies, live)
    segment_of = _segment_numbers(parts)
    is_one = len({segment_of.get(node) for node in (*externs, *backward)}) == 1
    fits = is_one and _backward_fits_in_graph(graph, parts)
    return Partition(native, externs, parts, lowered) if fits else None


def _arranged(
    graph: Graph, lowered: dict[Node, Lowering], copies: Set[Var], apart: Set[Node] = frozenset()
) -> tuple[dict[Node, Lowering], list[NodeOrSegment]]:
    """Drop the lowered nodes whose aliasing would be visible, and form segments of the rest."""
    escaping = set(escaping_nodes(graph, lowered, copies))
    saved = saved_tensors.saved_by_live_history(graph)
    while True:
        native = {node: lowering for node, lowering in lowered.items() if node not in escaping}
        parts = list(_segments(graph, native, saved, apart))
        segment_of = _segment_numbers(parts)
        visible = {
            *views_saved_elsewhere(graph, segment_of),
            *_with_visible_indices(graph, native, segment_of),
        }
        if not visible:
            return native, parts
        escaping |= visible


def _segment_numbers(parts: list[NodeOrSegment]) -> dict[Node, int]:
    """Map each native node to a number that identifies its segment."""
    return {node: id(part) for part in parts if isinstance(part, list) for node in part}


def _backward_fits_in_graph(graph: Graph, parts: list[NodeOrSegment]) -> bool:
    """Whether each `gradients` node is in one segment with its tape, and each new leaf with its
    users.
    """
    segment_of = _segment_numbers(parts)
    leaves = {
        node.outputs[0]: segment_of[node]
        for node in segment_of
        if node.op is functionalize.NEW_LEAF
    }
    for node in graph.nodes:
        if any(
            leaves.get(var, segment_of.get(node)) != segment_of.get(node) for var in node.inputs
        ):
            return False
        if tapes.is_gradients(node):
            found = {segment_of.get(each) for each in (node, *tapes.tape_of(graph.nodes, node))}
            if None in found or len(found) > 1:
                return False
    return True


def _bytes_or_more(var: Var) -> int:
    """The tensor's traced size in bytes, or a generous floor if its shape is symbolic."""
    shape, size = var.meta.shape, var.meta.traced_bytes
    return size if all(type(n) is int for n in shape) else max(size, _MOST_WAITING // 8)


def _segments(
    graph: Graph, native: Collection[Node], saved: Container[Var], apart: Container[Node]
) -> Iterator[NodeOrSegment]:
    """Yield the eager nodes and the segments, in an order with the same effects as the graph's.

    An eager node goes before or after the open segment where it can, and otherwise ends it. Moving
    a node keeps tensors alive for longer, so the segment also ends once those exceed
    `_MOST_WAITING`. The `saved` tensors do not count, as autograd holds them anyway. The nodes in
    `apart` do not join a segment that has a backward pass.
    """
    waiting = 0  # Bytes.
    alias_sets = aliases.alias_sets(graph)
    updated = {alias_sets[var] for node in native if updates(node) for var in node.writes}
    overwrites = False  # The open segment has an update of what may be any input's memory.
    segment: list[Node] = []
    after: list[Node] = []
    inside: set[Var | None] = set()
    later: set[Var | None] = set()
    defined: set[Sym] = set()  # By the open segment's extern calls.
    for node in graph.nodes:
        needs = node.inputs
        uses_size = bool(defined) and not defined.isdisjoint(data_sizes.symbols_of(node))
        waits = not later.isdisjoint(needs)
        if node not in native:
            waits = waits or uses_size or not inside.isdisjoint(needs)
            barrier = bool(node.writes) or any(
                overwrites or alias_sets[x] in updated for x in needs
            )
            if waits and not (barrier or node.random or node.fallible):
                after.append(node)
                later.update(node.outputs)
                waiting += sum(
                    _bytes_or_more(var) for var in needs if var in inside and var not in saved
                )
                continue
            if segment:
                waiting += sum(
                    _bytes_or_more(var) for var in node.outputs if var and var not in saved
                )
            waits = waits or barrier or any(x.op.shields for x in segment)
        elif not node.op.has_results:
            waits = bool(after)
        elif node in apart:
            waits = waits or any(map(tapes.is_gradients, segment))
        if (waits or waiting > _MOST_WAITING) and segment:
            yield segment
            yield from after
            segment, after, inside, later, defined = [], [], set(), set(), set()
            waiting, overwrites = 0, False
        if node in native:
            overwrites |= not node.op.has_results
            segment.append(node)
            inside.update(node.outputs)
            defined.update(each.symbol for each in node.defines)
        else:
            yield node
    if segment:
        yield segment
        yield from after
