"""Joins the lowered nodes of a segment into one computation, with its gradient boundaries."""

from __future__ import annotations

from collections.abc import Mapping

from sotjit.backends.native import precision
from sotjit.config import Options
from sotjit.graph import aliases
from sotjit.graph.ir import Graph, Node, Var
from sotjit.prims import build as p
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation
from sotjit.prims.lowerings import Lowering


def lower_segment(graph: Graph, lowered: Mapping[Node, Lowering], options: Options) -> Computation:
    inputs = {
        x: p.parameter(x.meta.shape, x.meta.dtype, not x.meta.stop_gradient) for x in graph.inputs
    }
    owners, values = _owners(graph, lowered), dict(inputs)
    checks: list[Expr] = []
    boundaries: list[Var] = []
    leaving = precision.leaving_guard(graph.nodes, options.precision)
    for node in graph.nodes:
        made, new_checks = lowered[node].inline(values)
        made |= {var: precision.rounded(made[var], "float16") for var in made if var in leaving}
        values |= made
        checks += new_checks
        for var in node.outputs:
            if var in made and owners.get(var) is var:
                values[var] = p.grad_boundary(made[var])
                boundaries.append(var)
    updated = [var for var in graph.inputs if values[var] is not inputs[var]]
    kept = _kept(graph, owners) if boundaries else {}
    return Computation(
        inputs,
        values,
        list(dict.fromkeys([*graph.outputs, *boundaries])),
        updated,
        checks,
        {var: kept[var] for var in boundaries},
        frozenset(graph.parameters),
        frozen=options.freeze and bool(graph.parameters) and not (boundaries or updated),
        half_dtype=precision.HALF_DTYPES[options.precision],
    )


def _owners(graph: Graph, lowered: Mapping[Node, Lowering]) -> dict[Var, Var]:
    """For each tensor that a gradient passes, the boundary whose backward pass handles it.

    Every differentiable output is a gradient boundary, so that hooks and `paddle.grad` see it, and
    so is every tensor that two of them share.
    """
    owners = {var: var for var in graph.outputs if not var.meta.stop_gradient}
    for node in reversed(graph.nodes):
        for owner in [owners[var] for var in node.outputs if var in owners]:
            for var in lowered[node].operands:
                if not var.meta.stop_gradient and owners.setdefault(var, owner) is not owner:
                    owners[var] = var
    return owners


def _kept(graph: Graph, owners: Mapping[Var, Var]) -> dict[Var, set[Var]]:
    """For each gradient boundary, the tensors whose memory eager's backward pass would read."""
    bases = aliases.sure_bases(graph)
    held: dict[Var, set[Var]] = {owner: set() for owner in owners.values()}
    for node in graph.nodes:
        for owner in {owners[var] for var in node.outputs if var and var in owners}:
            held[owner].update(bases.get(var, var) for var in node.kept)
    sharers: dict[Var, list[Var]] = {}
    for var, base in bases.items():
        sharers.setdefault(base, []).append(var)
    return {
        owner: each.union(*(sharers.get(base, ()) for base in each)) for owner, each in held.items()
    }
