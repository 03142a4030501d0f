"""Joins the lowered nodes of a segment into one computation, with its gradient boundaries."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from dataclasses import replace

from sotjit.backends.native import precision
from sotjit.backends.native.autograd import eager_tape, in_graph
from sotjit.backends.native.autograd.boundary_placement import BoundaryPlacement
from sotjit.backends.native.partition import extern_calls, functionalize
from sotjit.backends.native.partition.escape_analysis import updates
from sotjit.config import Options
from sotjit.graph.ir import Graph, Node, Var
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims import rewriting
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation
from sotjit.prims.lowerings import Lowering
from sotjit.prims.passes.attention import attention_rule
from sotjit.prims.traversal import reachable


def lower_segment(
    graph: Graph, lowered: Mapping[Node, Lowering], externs: Set[Node], options: Options
) -> Computation:
    """Inline each node's lowering, in program order, and return the segment as primitives.

    The nodes in `externs` become extern calls.
    """
    calls = {x: extern_calls.lowering(x, k) for k, x in enumerate(graph.nodes) if x in externs}
    lowered = {**lowered, **calls}
    inputs = {
        x: p.parameter(x.meta.shape, x.meta.dtype, not x.meta.stop_gradient) for x in graph.inputs
    }
    backward = in_graph.InGraphBackward(graph.nodes)
    # No later backward pass can go through a segment that has extern calls.
    placement = BoundaryPlacement(replace(graph, outputs=[]) if calls else graph, lowered, backward)
    leaving = precision.leaving_guard(graph.nodes, options.precision)
    work, boundaries = _Inliner(inputs), []
    for node in graph.nodes:
        if node in backward.tapes:
            work.fuse_attention()  # The fused primitive's gradient needs far less memory.
            made = in_graph.differentiate(node, inputs, work.values)
        elif node.op is functionalize.NEW_LEAF:
            x = work.values[node.inputs[0]]
            made = {var: Expr(prims.LEAF, [x], x.shape, x.dtype) for var in node.outputs if var}
        else:
            copied = placement.copied_operands(node, work.values)
            made = work.inline(node, lowered[node], backward.detached_for(node), copied)
        placement.views.add(node, made)
        for var, value in made.items():
            work.values[var] = value
            if var in leaving:
                work.wrap(var, precision.rounded(value, "float16"))
            if var in backward.endpoints and var in node.outputs:
                work.wrap(var, p.standing_for(work.values[var], work.values[var]))
            if placement.is_boundary(var) and var in node.outputs:
                work.wrap(var, p.grad_boundary(work.values[var]))
                boundaries.append(var)
    updated = [var for var in graph.inputs if work.values[var] is not inputs[var]]
    saved_tensors = placement.saved_tensors() if boundaries else {}
    is_fixed = bool(graph.parameters) and set(updated).isdisjoint(graph.parameters)
    is_fixed &= all(node.op.inplace_update for node in graph.nodes if updates(node))
    return Computation(
        inputs,
        work.values,
        list(dict.fromkeys([*graph.outputs, *boundaries])),
        updated,
        work.checks,
        {var: saved_tensors[var] for var in boundaries},
        frozenset(graph.parameters),
        frozen=options.freeze and is_fixed and not (boundaries or backward.tapes),
        half_dtype=precision.HALF_DTYPES.get(options.precision),
        weight_format=options.weights or "fp32",
        couplings=eager_tape.couplings(graph.nodes) if boundaries else {},
    )


class _Inliner:
    """Maps a segment's tensors to their values as primitives, while its nodes are inlined."""

    def __init__(self, inputs: Mapping[Var, Expr]) -> None:
        self.values, self.checks = dict(inputs), list[Expr]()
        # Within `recompute`, each tensor's values for the forward and the backward pass.
        self.twice: dict[Var, tuple[Expr, Expr]] = {}
        self.region: int | None = None

    def wrap(self, var: Var, marked: Expr) -> None:
        self.values[var] = marked
        self.twice.pop(var, None)

    def inline(
        self, node: Node, lowering: Lowering, detached: Set[Var], copied: Iterable[Var]
    ) -> dict[Var, Expr]:
        """Return the values of a node's results, after detaching and copying the given operands.

        A node under `recompute` is inlined twice, and only the backward pass reads the second copy.
        """
        if node.marks.recomputed != self.region:
            self.twice, self.region = {}, node.marks.recomputed
        given = {var: self.values[var] for var in lowering.operands}
        given |= {var: p.detach(given[var]) for var in given if var in detached}
        given |= {var: p.copy(given[var]) for var in copied if var in given}
        first, second = (
            given | {var: self.twice[var][k] for var in given if var in self.twice} for k in (0, 1)
        )
        made, checks = lowering.inline(first)
        self.checks += checks
        if self.region is None:
            return made
        repeated, known = lowering.inline(second)[0], set(second.values())
        for value in reachable(repeated.values(), known):
            value.recomputed |= value not in known
        self.twice |= {var: (made[var], repeated[var]) for var in made}
        return {var: p.standing_for(made[var], repeated[var]) for var in made}

    def fuse_attention(self) -> None:
        new = rewriting.rewrite([*self.values.values(), *self.checks], attention_rule)
        self.values = {var: new[value] for var, value in self.values.items()}
        self.checks, self.twice = [new[check] for check in self.checks], {}
