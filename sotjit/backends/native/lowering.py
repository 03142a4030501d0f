"""Joins the lowered nodes of a segment into one computation, with its gradient boundaries."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Set

from sotjit.backends.native import precision
from sotjit.backends.native.autograd import eager_tape
from sotjit.backends.native.partition import functionalize
from sotjit.backends.native.partition.escape_analysis import updates
from sotjit.backends.native.partition.segments import is_plain
from sotjit.config import Options
from sotjit.graph import tapes
from sotjit.graph.ir import Graph, Node, Var
from sotjit.graph.sizes import hint, product
from sotjit.prims import autodiff, rewriting
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation
from sotjit.prims.lowerings import Lowering
from sotjit.prims.passes.attention import attention_rule
from sotjit.prims.traversal import reachable

_TINY = 2**16  # Elements, which take less time than one more node for Paddle's autograd.


def lower_segment(graph: Graph, lowered: Mapping[Node, Lowering], options: Options) -> Computation:
    inputs = {
        x: p.parameter(x.meta.shape, x.meta.dtype, not x.meta.stop_gradient) for x in graph.inputs
    }
    passes = {x: tapes.tape_of(graph.nodes, x) for x in graph.nodes if tapes.is_gradients(x)}
    spent, taped = tapes.spent(graph.nodes), {node for tape in passes.values() for node in tape}

    def cut(node: Node) -> Set[Var]:
        """A result that lives on must not keep what a backward pass has used up."""
        return frozenset() if node in taped else spent

    def upstream(node: Node) -> Iterable[Var]:
        whole = [node, *passes.get(node, ())]
        reads = (var for each in whole for var in lowered[each].operands)
        return (
            var for var in reads if var not in cut(node) and node.op is not functionalize.NEW_LEAF
        )

    owners = _owners(graph, set(graph.outputs).difference(spent, graph.numbers), upstream)
    watched = {x for args in map(tapes.gradient_args, passes) for x in (*args.wrt, *args.blocked)}
    leaving = precision.leaving_guard(graph.nodes, options.precision)
    work, boundaries, views = _Inliner(inputs), [], eager_tape.Views(graph)
    for node in graph.nodes:
        if node in passes:
            made = work.differentiate(node)
        elif node.op is functionalize.NEW_LEAF:
            x = work.values[node.inputs[0]]
            made = {var: Expr(prims.LEAF, [x], x.shape, x.dtype) for var in node.outputs if var}
        else:
            is_taped = not owners.keys().isdisjoint(node.outputs)
            # Then a backward pass saves a slice and not all that it was cut from, and never reads
            # a copy from memory that may have been overwritten.
            copied = [
                x
                for x in (views.copied_by(node, work.values) if is_taped else ())
                if work.values[x].count < p.viewed(work.values[x]).count or views.is_also_kept(x)
            ]
            made = work.inline(node, lowered[node], cut(node), copied)
        views.add(node, made)
        for var, value in made.items():
            work.values[var] = value
            if var in leaving:
                work.wrap(var, precision.rounded(value, "float16"))
            if var in watched and var in node.outputs:  # Now it is no other tensor's value.
                work.wrap(var, p.standing_for(work.values[var], work.values[var]))
            if var in owners.get(var, ()) and var in node.outputs:
                work.wrap(var, p.grad_boundary(work.values[var]))
                boundaries.append(var)
    updated = [var for var in graph.inputs if work.values[var] is not inputs[var]]
    kept = _kept(graph, owners, views) if boundaries else {}
    is_fixed = bool(graph.parameters) and set(updated).isdisjoint(graph.parameters)
    is_fixed &= all(node.op.inplace_update for node in graph.nodes if updates(node))
    return Computation(
        inputs,
        work.values,
        list(dict.fromkeys([*graph.outputs, *boundaries])),
        updated,
        work.checks,
        {var: kept[var] for var in boundaries},
        frozenset(graph.parameters),
        frozen=options.freeze and is_fixed and not (boundaries or passes),
        half_dtype=precision.HALF_DTYPES[options.precision],
        weight_format=options.weights or "fp32",
        couplings=eager_tape.couplings(graph.nodes) if boundaries else {},
    )


class _Inliner:
    """The values of a segment's tensors, while its nodes are being lowered in turn."""

    def __init__(self, inputs: Mapping[Var, Expr]) -> None:
        self.inputs, self.values, self.checks = inputs, dict(inputs), list[Expr]()
        # Within `recompute`, each tensor's values for the forward and the backward pass.
        self.twice: dict[Var, tuple[Expr, Expr]] = {}
        self.region: int | None = None

    def wrap(self, var: Var, marked: Expr) -> None:
        self.values[var] = marked
        self.twice.pop(var, None)

    def inline(
        self, node: Node, lowering: Lowering, detached: Set[Var], copied: Iterable[Var]
    ) -> dict[Var, Expr]:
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

    def differentiate(self, node: Node) -> dict[Var, Expr]:
        args = tapes.gradient_args(node)
        # The fused primitive's gradient needs far less memory.
        new = rewriting.rewrite([*self.values.values(), *self.checks], attention_rule)
        values = self.values = {var: new[value] for var, value in self.values.items()}
        self.checks, self.twice = [new[check] for check in self.checks], {}
        roots = [
            (values[y], values[seed] if seed else p.const(1, y.meta.dtype, y.meta.shape))
            for y, seed in zip(args.outputs, args.seeds)
        ]
        # An input is the same leaf before and after an update.
        leaves = [self.inputs.get(var) or values[var] for var in args.wrt]
        stops = {self.inputs.get(var) or values[var] for var in args.blocked}
        found = autodiff.gradients(roots, leaves, stops)
        made = {}
        for var, leaf in zip(node.outputs, leaves):
            if var:
                gradient = found.get(leaf) or p.const(0, leaf.dtype, leaf.shape)
                made[var] = p.detach(gradient) if var.meta.stop_gradient else gradient
        return made


def _owners(
    graph: Graph, outputs: Iterable[Var], upstream: Callable[[Node], Iterable[Var]]
) -> dict[Var, set[Var]]:
    """For each tensor that a gradient passes, the boundaries whose backward passes handle it.

    Every differentiable output is a gradient boundary, so that hooks and `paddle.grad` see it. So
    is every tensor that two of them share, unless it costs less to do the shared work in each.
    """
    owners = {var: {var} for var in outputs if not var.meta.stop_gradient}
    sizes = [
        product(var.meta.shape) for node in graph.nodes for var in node.inputs if is_plain(var)
    ]
    is_tiny = (
        all(type(size) is int for size in sizes) and sum(map(hint, sizes)) * len(owners) < _TINY
    )
    for node in reversed(graph.nodes):
        for owner in set[Var]().union(*(owners.get(var, ()) for var in node.outputs if var)):
            for var in upstream(node):
                found = set() if var.meta.stop_gradient else owners.setdefault(var, {owner})
                if is_tiny and var not in found:
                    found.add(owner)
                elif found and owner not in found:
                    owners[var] = {var}
    return owners


def _kept(
    graph: Graph, owners: Mapping[Var, Set[Var]], views: eager_tape.Views
) -> dict[Var, set[Var]]:
    """For each gradient boundary, the tensors whose memory eager's backward pass would read."""
    held: dict[Var, set[Var]] = {owner: set() for some in owners.values() for owner in some}
    for node in graph.nodes:
        for owner in set[Var]().union(*(owners.get(var, ()) for var in node.outputs if var)):
            held[owner].update(views.kept_by(node))
    sharers: dict[Var, list[Var]] = {}
    for var, base in views.bases.items():
        sharers.setdefault(base, []).append(var)
    return {
        owner: each.union(*(sharers.get(base, ()) for base in each)) for owner, each in held.items()
    }
