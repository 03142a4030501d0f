"""Models what eager's autograd nodes do besides computing gradients, for a boundary to copy.

Eager raises if a saved tensor was overwritten, copies some strided views before it saves them, and
gives some operands a second-order gradient of zeros where None would be expected.
"""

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
# Theirs does so only if the first order has computed the gradients of both factors.
_PRODUCTS = frozenset("matmul linear conv2d".split())
# Theirs multiplies the result's gradient by zeros, for a factor whose gradient was not used.
_FILLING = frozenset("multiply matmul linear".split())
# Their second gradient saves less than their first.
_FORGETTING = frozenset("divide elu pool2d take_along_axis".split())


class EagerTape(NamedTuple):
    """The tensors that eager would save behind one boundary, as indices of the call's tensors."""

    version_checks: Mapping[int, Set[int]]  # Each saved tensor, and whose gradients need it.
    copied: Set[int]  # The saved tensors that eager would copy if they were strided.
    forgotten: Set[int]  # The saved tensors that a second-order gradient may not save.

    def checked(self, wanted: Collection[int]) -> list[int]:
        """Return the saved tensors whose versions eager checks for the `wanted` gradients."""
        return [
            index
            for index, upstream in self.version_checks.items()
            if not upstream.isdisjoint(wanted)
        ]

    def checked_at_second_order(self, upstream_index: int) -> set[int]:
        """Return the saved tensors that eager checks to differentiate that tensor's gradient."""
        return set(self.checked([upstream_index])) - self.forgotten


def couplings(nodes: Iterable[Node]) -> dict[Var, Coupling[Var]]:
    """Map each op's result to the operands that eager's second-order gradient always reaches."""
    found = {}
    for node in nodes:
        result, operands = next(iter(node.outputs), None), tapes.differentiable_inputs(node)
        fills_zeros = _name(node) in _FILLING and set(node.inputs[:2]) <= set(operands)
        if result and operands and _name(node) in _COUPLING and not _scales(node):
            bias = (node.params or {}).get("bias")
            found[result] = Coupling([x for x in operands if x is not bias], True, fills_zeros)
        elif result and _name(node) in _PRODUCTS and operands[:2] == node.inputs[:2]:
            found[result] = Coupling(operands[:2], False, fills_zeros)
    return found


def _scales(node: Node) -> bool:
    """Whether the node multiplies or divides by a number, which eager runs as a `scale` op."""
    return _name(node) in ("multiply", "divide") and len(node.inputs) == 1


class Views:
    """Tracks which of a segment's tensors would share memory in eager, while it is lowered."""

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
        """Return the strided views of inputs and outputs that eager's op would save a copy of."""
        views = (x for x in node.saved_tensors if self.bases.get(x, x) in self._visible)
        found = [x for x in views if self.bases.get(x, x) is not x and _is_strided(values[x])]
        return self._copied.setdefault(node, found if _copies_strided(node) else [])

    def is_also_saved(self, view: Var) -> bool:
        """Whether some op saves the view's memory with no copy, and so sees later writes to it."""
        return self._maybe.get(view, view) in self._uncopied

    def add(self, node: Node, values: Mapping[Var, Expr]) -> None:
        """Record the bases of a lowered node's results. Merging strided axes makes a copy."""
        is_view = node.views and len(node.inputs) == 1 and not node.writes
        is_view &= node.op.view in (View.ALIAS, View.STRIDED, View.RESHAPE)
        for var in filter(None, node.outputs):
            value = values.get(var)
            is_copy = value and value.kind is Kind.MERGE and _is_strided(value.args[0])
            shares = is_view and not is_copy
            self.bases[var] = self.bases.get(node.inputs[0], node.inputs[0]) if shares else var

    def saved_by(self, node: Node) -> list[Var]:
        """Return the base of each tensor that the node saves with no copy."""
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
    """Builds the `EagerTape` of each gradient boundary in one segment."""

    def __init__(self, graph: Graph, indices: Mapping[Var, int]) -> None:
        self.nodes, self.indices, self.bases = graph.nodes, indices, aliases.bases(graph)
        self.sharers = collections.defaultdict[Var, list[Var]](list)
        for var in indices:
            self.sharers[self.bases.get(var, var)].append(var)

    def of(self, result: Var, upstream: Sequence[Var], saved: Set[Var]) -> EagerTape:
        """Describe eager's tape from `result` back to the `upstream` tensors.

        Of the tensors that share memory with what an op saves, only those in `saved` are listed.
        """
        leads = {var: {self.indices[var]} for var in upstream}
        version_checks = collections.defaultdict[int, set[int]](set)
        strided, forgotten = set[int](), set[int]()
        for node in tapes.history_of(self.nodes, [result], leads):
            found = set[int]().union(
                *(leads.get(var, ()) for var in tapes.differentiable_inputs(node))
            )
            leads.update((var, found) for var in node.outputs if var and var not in leads)
            if _name(node) == "linear":  # Eager adds the bias in an op that saves nothing.
                found = set[int]().union(*(leads.get(var, ()) for var in node.inputs[:2]))
            shared = (
                x for var in node.saved_tensors for x in self.sharers[self.bases.get(var, var)]
            )
            for index in (self.indices[var] for var in shared if var in saved):
                version_checks[index] |= found
                strided.update(() if _copies_strided(node) else [index])
                forgotten.update([index] if _name(node) in _FORGETTING else ())
        return EagerTape(dict(version_checks), version_checks.keys() - strided, forgotten)
