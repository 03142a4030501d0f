"""What a computation's forward pass has in memory, and what of that it saves for the gradients."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence, Set
from typing import NamedTuple

from sotjit.backends.native.schedule import fusion
from sotjit.graph.dtypes import HALVES
from sotjit.graph.ir import Var
from sotjit.prims import autodiff
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation, Gradients
from sotjit.prims.passes.simplify import Simplifier
from sotjit.prims.primitives import Kind
from sotjit.prims.traversal import reachable

_WORTH_RECOMPUTING = 2**17  # Bytes.


class ResidualPlan(NamedTuple):
    """What one backward pass starts from."""

    saved: set[Expr]  # In memory that only the backward pass knows.
    tensors: dict[Expr, Var]  # The inputs and outputs that it reads, as eager's would.


class ForwardStorage(NamedTuple):
    roots: set[Expr]
    named: set[Expr]  # The results of eager's ops.
    starts: dict[Var, ResidualPlan]  # By gradient boundary.


def stored_by(computation: Computation) -> ForwardStorage:
    results, inputs = computation.forward, computation.inputs
    values = reachable([*results, *inputs.values()])
    roots = _roots(values, results, ())
    known, outputs = set(values), set(computation.outputs)
    named = {_source(value, roots) for value in computation.values.values()}
    named.update(value for value in known if value.prim is prims.COPY)
    simplifier, starts = Simplifier(computation.lineage), {}
    for boundary, gradients in computation.gradients.items():
        kept = computation.saved_tensors[boundary] - set(computation.updated)
        tensors = {computation.values[var]: var for var in kept if var in outputs}
        tensors = {x: var for x, var in tensors.items() if x in roots and _source(x, roots) is x}
        tensors |= {inputs[var]: var for var in kept if var in inputs}
        results = list(gradients.values.values())
        needed = known.intersection(reachable(results, known))
        # So that the first order saves no more, higher ones run ops again from their operands.
        later, operands = simplifier(_higher_orders(gradients, computation.names)), needed | named
        needed |= operands.intersection(reachable(later, operands))
        saved = _Rematerializer(roots, tensors, named).saved_for(needed)
        read = reachable([*results, *later], {*saved, *tensors})
        starts[boundary] = ResidualPlan(
            saved.intersection(read), {x: tensors[x] for x in read if x in tensors}
        )
    return ForwardStorage(roots, named, starts)


def _higher_orders(gradients: Gradients, ends: Iterable[Expr]) -> list[Expr]:
    """Values that read what gradients of higher orders read, and the first order may not.

    The rule of a composite reads values inside it, and only higher orders go through those. They
    also read what the first order has folded away, as the base of a power of 0.
    """
    result, values = gradients.differentiable
    passed = {gradients.seed, *ends}
    passed.update(autodiff.tape_of([result], passed))
    reads = autodiff.reads_of(values.values(), gradients.seed.serial)
    return [*reads, *autodiff.lookahead(reads, passed)]


def saved_by_backward(
    results: Sequence[Expr],
    later: Iterable[Expr],
    own: Set[Expr],
    stored: Set[Expr],
    kept: Container[Expr],
    named: Set[Expr],
) -> list[Expr]:
    """What a backward pass saves of its `own` values, under `create_graph`, for the `later` ones.

    The `stored` values are in memory already, and all others can be computed from them.
    """
    values = reachable(results, stored)
    saver = _Rematerializer(_roots(values, results, stored), kept, named, stored)
    needed = own & set(reachable(later, own | stored))
    return sorted(saver.saved_for(needed) - stored, key=lambda value: value.serial)


def _roots(values: Sequence[Expr], results: Iterable[Expr], stored: Container[Expr]) -> set[Expr]:
    return fusion.choose_roots(values, map(p.viewed, map(p.under_reshapes, results)), stored)


def _source(value: Expr, roots: Container[Expr]) -> Expr:
    """What is stored in a value's place."""
    value = p.viewed(value)
    widened = value.prim is prims.CAST and value.args[0].dtype in HALVES
    if widened or (value.prim is prims.MERGE and p.viewed(value.args[0]) in roots):
        return _source(value.args[0], roots)
    return value


class _Rematerializer:
    """A value is recomputed from roots if these take no more memory. The `kept` tensors are free.

    But those may change unnoticed, as by `set_value`. Eager's backward pass then sees the change in
    all that an op computes from them for its gradient, and not in any op's results, the `named`.
    """

    def __init__(
        self,
        roots: set[Expr],
        kept: Container[Expr],
        named: Container[Expr],
        stored: Set[Expr] = frozenset(),  # What an earlier program has saved.
    ) -> None:
        self.roots, self.kept, self.named = roots, kept, named
        self.stored, self.saved = stored, set(stored)

    def saved_for(self, needed: Iterable[Expr]) -> set[Expr]:
        roots, saved = self.roots, self.saved
        sources = {_source(value, roots) for value in needed}
        for value in sorted(sources, key=lambda x: (x not in roots, x.serial)):
            if not self._follows_kept(value):
                leaves = None if value in roots else self._leaves(value, 1.5 * value.nbytes)
                saved |= {value} if leaves is None else leaves
        sources = set()
        for value in sorted(saved, key=lambda x: -x.serial):
            large = value.kind is Kind.POINTWISE and value.nbytes >= _WORTH_RECOMPUTING
            # As for an activation and its input.
            if large and value not in sources and value not in self.stored:
                if (leaves := self._leaves(value, value.nbytes / 8)) is not None:
                    saved.remove(value)
                    saved |= leaves
                    sources |= leaves
        return {x for x in saved if x.prim not in (prims.ARRAY, prims.SCALAR)}

    def _follows_kept(self, value: Expr) -> bool:
        """Whether it is a kept tensor, or is computed from such by element inside one op."""

        def inside(x: Expr) -> bool:
            plain = x.kind in (Kind.POINTWISE, Kind.VIEW, Kind.MERGE, Kind.FORMULA)
            return x.prim is prims.SCALAR or (plain and x not in self.named)

        def edges(x: Expr) -> Sequence[Expr]:
            return x.args if inside(x) else ()

        return all(x in self.kept or inside(x) for x in reachable([value], self.kept, edges))

    def _changes_with_kept(self, value: Expr) -> bool:
        return self._follows_kept(value) and any(
            x in self.kept for x in reachable([value], self.kept)
        )

    def _leaves(self, value: Expr, room: float) -> set[Expr] | None:
        """What else must be saved to recompute it, unless that is wrong or takes too much room."""
        body = reachable(
            [value], edges=lambda x: () if x in self.roots and x is not value else x.args
        )
        changing: set[Expr] = set()
        leaves = set()
        for x in body:
            if x in self.roots and x is not value:
                leaf = _source(x, self.roots)
                changing.add(x) if self._changes_with_kept(leaf) else leaves.add(leaf)
            elif not changing.isdisjoint(x.args):
                if x in self.named:
                    return None
                changing.add(x)
        if any(x.prim is prims.GATHER for x in changing):  # Eager looks its elements up again.
            return leaves
        return leaves if sum(x.nbytes for x in leaves - self.saved) < room else None
