"""Decides which nodes run natively, and gathers them into segments between the eager ones.

A segment has fresh outputs, and changes an input only as a whole, as an optimizer does. So a view
or a write stays eager wherever its aliasing could be seen.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Hashable, Iterator, Mapping

from sotjit.backends.joinable import joinable
from sotjit.backends.native import precision
from sotjit.backends.native.partition import functionalize, saved_tensors
from sotjit.backends.native.partition.escape_analysis import kept_elsewhere, observable, updates
from sotjit.backends.native.partition.fingerprint import Fingerprint
from sotjit.backends.native.partition.saved_tensors import NodeOrSegment
from sotjit.graph import aliases, tapes
from sotjit.graph.dtypes import DTYPES
from sotjit.graph.ir import Graph, Node, Var
from sotjit.prims import build, lowerings
from sotjit.prims.attributes import Lambda
from sotjit.prims.lowerings import Lowering

_MOST_WAITING = 2**23  # Bytes.


def used_in(graph: Graph) -> set[Var]:
    return set(graph.outputs).union(*(node.inputs for node in graph.nodes))


def is_plain(var: Var, dtypes: Container[str] = DTYPES) -> bool:
    meta = var.meta
    return meta.dtype in dtypes and meta.device == "cpu" and not {None, 0} & set(meta.shape)


class _Lowerer:
    """Lowers one node of each form."""

    def __init__(self, graph: Graph, mode: str, forms: Mapping[Node, Fingerprint]) -> None:
        self.used, self.mode, self.forms = used_in(graph), mode, forms
        self.known: dict[Hashable, tuple[Lowering | None, list[Var]]] = {}

    def lower(self, node: Node) -> Lowering | None:
        text, numbers, tensors = self.forms[node]
        key = text, repr(numbers), *(var in self.used for var in node.outputs)
        if key not in self.known:
            self.known[key] = _lower(node, self.used, precision.is_half(node, self.mode)), tensors
        first, theirs = self.known[key]
        if first is None or theirs is tensors:
            return first
        own = dict(zip(theirs, tensors))
        made = {own[var]: value for var, value in first.made.items()}
        return Lowering([own[var] for var in first.operands], made, first.function)


def _lower(node: Node, used: set[Var], half: bool) -> Lowering | None:
    """None unless a rule gives every result that is used, with a gradient where eager has one."""
    results = [var for var in node.outputs if var and (var in used or var is node.outputs[0])]
    dtypes = lowerings.dtypes_of(node)
    if node.random or not all(is_plain(x, dtypes) for x in [*lowerings.operands(node), *results]):
        return None
    try:
        lowering = lowerings.lower(node, half)
    except build.NotLowerable:
        return None
    made, needed = lowering.made, used.intersection(results)
    whole = all(var in made and made[var].tracked != var.meta.stop_gradient for var in needed)
    return lowering if whole else None


def plan(
    graph: Graph, mode: str, forms: Mapping[Node, Fingerprint], eager: Container[Node] = ()
) -> tuple[dict[Node, Lowering], list[NodeOrSegment]]:
    """The nodes that run natively, each lowered for the precision `mode`, and the `segments`.

    Unless each backward pass has its whole tape in its own segment, Paddle's autograd runs them.
    """
    lowerer = _Lowerer(graph, mode, forms)
    tried = {node: lowerer.lower(node) for node in joinable(graph.nodes) if node not in eager}
    lowered = {node: lowering for node, lowering in tried.items() if lowering}
    if passes := {
        node: Lowering(node.inputs, {}, Lambda((), ()))  # `lowering` knows these.
        for node in filter(functionalize.is_autograds, graph.nodes)
        if all(map(is_plain, node.inputs))
    }:
        native, parts = _arranged(graph, lowered | passes)
        if _holds_its_tapes(graph, parts):
            return native, parts
    return _arranged(graph, lowered)


def _arranged(
    graph: Graph, lowered: dict[Node, Lowering]
) -> tuple[dict[Node, Lowering], list[NodeOrSegment]]:
    seen = set(observable(graph, lowered))
    held = saved_tensors.held_by_history(graph)
    while True:
        native = {node: lowering for node, lowering in lowered.items() if node not in seen}
        parts = list(_segments(graph, native, held))
        if not (views := set(kept_elsewhere(graph, _homes(parts)))):
            return native, parts
        seen |= views


def _homes(parts: list[NodeOrSegment]) -> dict[Node, int]:
    """The segment of each native node."""
    return {node: id(part) for part in parts if isinstance(part, list) for node in part}


def _holds_its_tapes(graph: Graph, parts: list[NodeOrSegment]) -> bool:
    home = _homes(parts)
    leaves = {node.outputs[0]: home[node] for node in home if node.op is functionalize.NEW_LEAF}
    for node in graph.nodes:
        if any(leaves.get(var, home.get(node)) != home.get(node) for var in node.inputs):
            return False
        if tapes.is_gradients(node):
            places = {home.get(each) for each in (node, *tapes.tape_of(graph.nodes, node))}
            if None in places or len(places) > 1:
                return False
    return True


def _bytes(var: Var) -> int:
    """A size that is not fixed may turn out large."""
    shape, size = var.meta.shape, var.meta.traced_bytes
    return size if all(type(n) is int for n in shape) else max(size, _MOST_WAITING // 8)


def _segments(
    graph: Graph, native: Collection[Node], kept: Container[Var]
) -> Iterator[NodeOrSegment]:
    """The eager nodes and the segments, in an order that does what the graph does.

    An eager node goes before the open segment or after it where it can, and only otherwise ends it.
    But tensors wait in memory for it then, and the segment also ends once those are too many.
    """
    waiting = 0  # Bytes.
    alias_sets = aliases.alias_sets(graph)
    updated = {alias_sets[var] for node in native if updates(node) for var in node.writes}
    overwrites = False  # The open segment has an update of what may be any input's memory.
    segment: list[Node] = []
    after: list[Node] = []
    inside: set[Var | None] = set()
    later: set[Var | None] = set()
    for node in graph.nodes:
        needs = node.inputs
        waits = not later.isdisjoint(needs)
        if node not in native:
            waits = waits or not inside.isdisjoint(needs)
            barrier = bool(node.writes) or any(
                overwrites or alias_sets[x] in updated for x in needs
            )
            if waits and not (barrier or node.random or node.fallible):
                after.append(node)
                later.update(node.outputs)
                waiting += sum(_bytes(var) for var in needs if var in inside and var not in kept)
                continue
            if segment:
                waiting += sum(_bytes(var) for var in node.outputs if var and var not in kept)
            waits = waits or barrier
        elif not node.op.has_results:
            waits = bool(after)
        if (waits or waiting > _MOST_WAITING) and segment:
            yield segment
            yield from after
            segment, after, inside, later = [], [], set(), set()
            waiting, overwrites = 0, False
        if node in native:
            overwrites |= not node.op.has_results
            segment.append(node)
            inside.update(node.outputs)
        else:
            yield node
    if segment:
        yield segment
        yield from after
