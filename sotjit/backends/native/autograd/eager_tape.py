"""What eager's own autograd nodes would do for a gradient boundary, beyond computing gradients."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from sotjit.graph import aliases, tapes
from sotjit.graph.ir import Graph, Node, Var
from sotjit.graph.schema import View
from sotjit.paddle_compat.versions import KEEPING_STRIDED
from sotjit.prims.attributes import Box, Permutation
from sotjit.prims.build import Expr
from sotjit.prims.computation import Coupling
from sotjit.prims.primitives import Kind

# Their second gradient reaches every operand but a bias, if only with zeros.
_COUPLING = frozenset("multiply divide bmm linear_v2 pow batch_norm instance_norm".split())
# Theirs does so only if the first pass has computed the gradients of both factors.
_PRODUCTS = frozenset("matmul linear conv2d".split())
# Their second gradient keeps less than their first.
_FORGETTING = frozenset("divide elu pool2d take_along_axis".split())


class EagerTape(NamedTuple):
    """The numbers are places among a segment's inputs and outputs."""

    watchers: Mapping[int, Set[int]]  # Each kept tensor, with the ends whose gradients need it.
    copied: Set[int]  # The kept tensors of which eager would keep a copy if they were strided.
    forgotten: Set[int]  # The kept tensors that a second gradient may not keep.

    def watched(self, wanted: Collection[int]) -> list[int]:
        return [place for place, ends in self.watchers.items() if not ends.isdisjoint(wanted)]

    def watched_again(self, end: int) -> set[int]:
        """By a second pass that goes from this end's gradient all the way to the seed."""
        return set(self.watched([end])) - self.forgotten


def couplings(nodes: Iterable[Node]) -> dict[Var, Coupling[Var]]:
    found = {}
    for node in nodes:
        result, operands = next(iter(node.outputs), None), tapes.sources(node)
        if result and operands and _name(node) in _COUPLING and not _scales(node):
            bias = (node.params or {}).get("bias")
            found[result] = Coupling([x for x in operands if x is not bias], is_certain=True)
        elif result and _name(node) in _PRODUCTS and operands[:2] == node.inputs[:2]:
            found[result] = Coupling(operands[:2], is_certain=False)
    return found


def _scales(node: Node) -> bool:
    """Eager makes a `scale` of these ops with a number."""
    return _name(node) in ("multiply", "divide") and len(node.inputs) == 1


class Views:
    """Follows which of a segment's tensors eager's ops keep, while the segment is lowered."""

    def __init__(self, graph: Graph) -> None:
        self.bases = {var: var for var in graph.inputs}  # The first tensor with the same memory.
        maybe = aliases.bases(graph)
        self._visible = {maybe[var] for var in (*graph.inputs, *graph.outputs) if var in maybe}
        self._copied: dict[Node, list[Var]] = {}
        self._maybe = maybe
        self._uncopied = {
            maybe.get(x, x)
            for node in graph.nodes
            for x in node.saved_tensors
            if maybe.get(x, x) is x or not _copies_strided(node)
        }

    def copied_by(self, node: Node, values: Mapping[Var, Expr]) -> list[Var]:
        """The strided views of which it keeps a copy, among those whose memory a caller has."""
        views = (x for x in node.saved_tensors if self.bases.get(x, x) in self._visible)
        found = [x for x in views if self.bases.get(x, x) is not x and _is_strided(values[x])]
        return self._copied.setdefault(node, found if _copies_strided(node) else [])

    def is_also_kept(self, view: Var) -> bool:
        """Whether some op keeps the view's memory itself, and so sees later writes to it."""
        return self._maybe.get(view, view) in self._uncopied

    def add(self, node: Node, values: Mapping[Var, Expr]) -> None:
        """For a node that has been lowered. Only a reshape that joins strided axes is a copy."""
        is_view = node.views and len(node.inputs) == 1 and not node.writes
        is_view &= node.op.view in (View.ALIAS, View.STRIDED, View.RESHAPE)
        for var in filter(None, node.outputs):
            value = values.get(var)
            is_copy = value and value.kind is Kind.MERGE and _is_strided(value.args[0])
            shares = is_view and not is_copy
            self.bases[var] = self.bases.get(node.inputs[0], node.inputs[0]) if shares else var

    def kept_by(self, node: Node) -> list[Var]:
        """The first tensors with the memory that it keeps."""
        return [
            self.bases.get(x, x) for x in node.saved_tensors if x not in self._copied.get(node, ())
        ]


def _is_strided(view: Expr) -> bool:
    while view.kind in (Kind.VIEW, Kind.MARKER):
        long = [axis for axis, n in enumerate(view.shape) if n != 1]
        if isinstance(view.attrs, Permutation):
            order = [view.attrs.order[axis] for axis in long]
            if order != sorted(order):
                return True
        elif isinstance(view.attrs, Box) and long:
            rest = slice(long[0] + 1, None)
            if view.shape[rest] != view.args[0].shape[rest] or view.attrs.steps[long[0]] != 1:
                return True
        view = view.args[0]
    return False


def _copies_strided(node: Node) -> bool:
    return _name(node) not in KEEPING_STRIDED


def _name(node: Node) -> str:
    return node.name.removesuffix("_")


class EagerTapes:
    """Describes the tapes of one segment."""

    def __init__(self, graph: Graph, places: Mapping[Var, int]) -> None:
        self.nodes, self.places, self.bases = graph.nodes, places, aliases.bases(graph)
        self.sharers = collections.defaultdict[Var, list[Var]](list)
        for var in places:
            self.sharers[self.bases.get(var, var)].append(var)

    def of(self, result: Var, ends: Sequence[Var], kept: Set[Var]) -> EagerTape:
        """Of all that shares memory with what an op keeps, only the `kept` tensors count."""
        leads = {var: {self.places[var]} for var in ends}
        watchers = collections.defaultdict[int, set[int]](set)
        strided, forgotten = set[int](), set[int]()
        for node in tapes.behind(self.nodes, [result], leads):
            found = set[int]().union(*(leads.get(var, ()) for var in tapes.sources(node)))
            leads.update((var, found) for var in node.outputs if var and var not in leads)
            if _name(node) == "linear":  # Eager adds the bias in an op that keeps nothing.
                found = set[int]().union(*(leads.get(var, ()) for var in node.inputs[:2]))
            shared = (
                x for var in node.saved_tensors for x in self.sharers[self.bases.get(var, var)]
            )
            for place in (self.places[var] for var in shared if var in kept):
                watchers[place] |= found
                strided.update(() if _copies_strided(node) else [place])
                forgotten.update([place] if _name(node) in _FORGETTING else ())
        return EagerTape(dict(watchers), watchers.keys() - strided, forgotten)
