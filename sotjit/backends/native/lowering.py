"""Lowers a segment's nodes to primitives, and differentiates them from cut to cut."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from sotjit.backends.native import precision
from sotjit.graph.ir import Graph, Var
from sotjit.prims import autodiff, lowerings
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.build import Expr

# The ops whose results surely share memory with their input; for a reshape, if that is contiguous.
_VIEWS = ("transpose", "getitem", "slice", "unbind", "detach")
_RESHAPES = ("reshape", "view_shape", "flatten", "squeeze", "unsqueeze")


class Gradients(NamedTuple):
    """The gradients for one cut, by the inputs and earlier cuts that they belong to."""

    seed: Expr
    gradients: dict[Var, Expr]


def _owners(graph: Graph) -> dict[Var, Var]:
    """For each tensor that a gradient passes, the cut whose backward pass handles it.

    A cut becomes one node for autograd. Every differentiable output is one, so that hooks and
    `paddle.grad` see it, and so is every tensor that two cuts share.
    """
    owners = {var: var for var in graph.outputs if not var.meta.stop_gradient}
    for node in reversed(graph.nodes):
        for owner in [owners[var] for var in node.outputs if var in owners]:
            for var in lowerings.operands(node):
                if not var.meta.stop_gradient and owners.setdefault(var, owner) is not owner:
                    owners[var] = var
    return owners


def _kept(graph: Graph, owners: Mapping[Var, Var]) -> dict[Var, set[Var]]:
    """For each cut, the tensors whose memory eager's backward pass would read."""
    kept: dict[Var, set[Var]] = {cut: set() for cut in owners.values()}
    bases: dict[Var | None, Var] = {}
    strided: set[Var | None] = set()
    for node in graph.nodes:
        source = node.inputs[0] if len(node.inputs) == 1 else None
        if source and (node.name in _VIEWS or (node.name in _RESHAPES and source not in strided)):
            bases.update(dict.fromkeys(node.outputs, bases.get(source, source)))
            strided.update(node.outputs if node.name in _VIEWS else ())
        for cut in {owners[var] for var in node.outputs if var and var in owners}:
            kept[cut].update(
                x for var in lowerings.kept_by(node) for x in (var, bases.get(var, var))
            )
    for held in kept.values():
        held.update([view for view, base in bases.items() if view and base in held])
    return kept


class Lowering:
    """`values` has each tensor's last value, and `names` the tensor of each input and cut."""

    def __init__(self, graph: Graph, mode: str) -> None:
        self.inputs = {
            x: p.parameter(x.meta.shape, x.meta.dtype, not x.meta.stop_gradient)
            for x in graph.inputs
        }
        self.values = dict(self.inputs)
        self.names = {value: var for var, value in self.inputs.items()}
        self.checks: list[Expr] = []
        self.backwards: dict[Var, Gradients] = {}
        owners = _owners(graph)
        for node in graph.nodes:
            before = {self.values[var] for var in lowerings.operands(node)}
            lowered = lowerings.lower(node, self.values)
            made = [x for x in p.reachable(lowered.values(), before) if x not in before]
            self.checks += (value for value in made if value.prim is prims.CHECK)
            for value in made:
                value.half = precision.is_half(node, mode)
            for var, value in lowered.items():
                self.values[var] = self._cut(var, value) if owners.get(var) is var else value
        self.updated = [var for var in graph.inputs if self.values[var] is not self.inputs[var]]
        kept = _kept(graph, owners)
        self.kept = {cut: kept[cut].difference(self.updated) for cut in self.backwards}

    def _cut(self, var: Var, value: Expr) -> Expr:
        seed = p.parameter(value.shape, value.dtype, tracked=True)
        found = autodiff.differentiate(value, seed)
        self.backwards[var] = Gradients(seed, {self.names[x]: g for x, g in found.items()})
        cut = Expr(prims.GRAD_BOUNDARY, (value,), value.shape, value.dtype)
        self.names[cut] = var
        return cut
