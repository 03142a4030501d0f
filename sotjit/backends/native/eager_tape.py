"""What eager's own autograd nodes would do for a gradient boundary, beyond computing gradients."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from sotjit.graph import aliases, tapes
from sotjit.graph.ir import Graph, Node, Var
from sotjit.prims.attributes import Box, Permutation
from sotjit.prims.build import Expr
from sotjit.prims.primitives import Kind

# Their second gradient reaches every operand, with zeros where it does not depend on one.
_COUPLING = frozenset("multiply divide bmm linear_v2 pow batch_norm instance_norm".split())
# They keep a strided operand as it is. Any other op keeps a contiguous copy.
_KEEPING_STRIDED = frozenset(
    """abs amax amin conv2d cos divide elu hardtanh leaky_relu linear linear_v2 log log10 log1p log2
    logsigmoid matmul max maximum meshgrid min minimum mish multiply prod remainder silu sin
    softplus softsign square tan""".split()
)


class EagerTape(NamedTuple):
    """The numbers are places among a segment's inputs and outputs."""

    watchers: Mapping[int, Set[int]]  # Each kept tensor, with the ends whose gradients need it.
    copied: Set[int]  # The kept tensors of which eager would keep a copy if they were strided.

    def watched(self, wanted: Collection[int]) -> list[int]:
        return [place for place, ends in self.watchers.items() if not ends.isdisjoint(wanted)]


def couplings(nodes: Iterable[Node]) -> dict[Var, list[Var]]:
    """As in `Computation`."""
    chosen = (node for node in nodes if _name(node) in _COUPLING and not _scales(node))
    found = ((node, node.outputs[0]) for node in chosen)
    return {var: tapes.sources(node) for node, var in found if var and tapes.sources(node)}


def _scales(node: Node) -> bool:
    """Eager makes a `scale` of these ops with a number."""
    return _name(node) in ("multiply", "divide") and len(node.inputs) == 1


def copied_views(
    node: Node, values: Mapping[Var, Expr], is_visible: Callable[[Var], bool]
) -> list[Var]:
    """The strided views of which the node keeps a copy, among those whose memory a caller has."""
    kept = (var for var in node.kept if var in values and is_visible(var))
    return [var for var in kept if _is_strided(values[var])] if _copies_strided(node) else []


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
    return _name(node) not in _KEEPING_STRIDED


def _name(node: Node) -> str:
    return node.name.removesuffix("_")


class EagerTapes:
    """Describes the tapes of one segment."""

    def __init__(self, graph: Graph, places: Mapping[Var, int]) -> None:
        self.nodes, self.places, self.bases = graph.nodes, places, aliases.sure_bases(graph)
        self.sharers = collections.defaultdict[Var, list[Var]](list)
        for var in places:
            self.sharers[self.bases.get(var, var)].append(var)

    def of(self, result: Var, ends: Sequence[Var], kept: Set[Var]) -> EagerTape:
        """Of all that shares memory with what an op keeps, only the `kept` tensors count."""
        leads = {var: {self.places[var]} for var in ends}
        watchers = collections.defaultdict[int, set[int]](set)
        strided = set[int]()
        for node in tapes.behind(self.nodes, [result], leads):
            found = set[int]().union(*(leads.get(var, ()) for var in tapes.sources(node)))
            leads.update((var, found) for var in node.outputs if var and var not in leads)
            shared = (x for var in node.kept for x in self.sharers[self.bases.get(var, var)])
            for place in (self.places[var] for var in shared if var in kept):
                watchers[place] |= found
                strided.update(() if _copies_strided(node) else [place])
        return EagerTape(dict(watchers), watchers.keys() - strided)
