"""Chooses the residuals: which forward values to save for the backward pass, and which to
recompute.

A value is recomputed if the values that it is computed from take about as much memory or less. The
tensors that eager would save, such as inputs, cost nothing, as they are alive anyway. For a large
`y = matmul(relu(h), w)` where the gradients need both `h` and `relu(h)`:

    every needed value    saves h and relu(h)
    rematerialized        saves h, and the backward pass computes relu(h) again

The choice must not be visible. A user may overwrite a saved tensor without changing its version, as
`set_value` does. Eager's backward pass then sees the new data in what a gradient op computes from
that tensor, but not in the stored results of forward ops. So such a result is never recomputed from
a tensor that the user can reach.
"""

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
    """The residuals that one gradient boundary's backward pass reads."""

    saved: set[Expr]  # The values that go into residual blocks, which the user cannot reach.
    tensors: dict[Expr, Var]  # The inputs and outputs that it reads, as eager's would.


class ForwardStorage(NamedTuple):
    """The values that a forward pass stores in memory, and which of them are residuals."""

    roots: set[Expr]
    op_results: set[Expr]  # The results of eager's ops.
    plans: dict[Var, ResidualPlan]  # By gradient boundary.


def stored_by(computation: Computation) -> ForwardStorage:
    """Choose the roots of a computation's forward pass, and each boundary's residuals."""
    results, inputs = computation.forward, computation.inputs
    values = reachable([*results, *inputs.values()])
    roots = _roots(values, results, ())
    known, outputs = set(values), set(computation.outputs)
    op_results = {_stored_form(value, roots) for value in computation.values.values()}
    op_results.update(value for value in known if value.prim is prims.COPY)
    simplifier, plans = Simplifier(computation.lineage), {}
    for boundary, gradients in computation.gradients.items():
        saved_tensors = computation.saved_tensors[boundary] - set(computation.updated)
        tensors = {computation.values[var]: var for var in saved_tensors if var in outputs}
        tensors = {
            x: var for x, var in tensors.items() if x in roots and _stored_form(x, roots) is x
        }
        tensors |= {inputs[var]: var for var in saved_tensors if var in inputs}
        results = list(gradients.values.values())
        needed = known.intersection(reachable(results, known))
        # So that the first order saves no more, higher ones run ops again from their operands.
        later, operands = (
            simplifier(_higher_orders(gradients, computation.names)),
            needed | op_results,
        )
        needed |= operands.intersection(reachable(later, operands))
        saved = _Rematerializer(roots, tensors, op_results).saved_for(needed)
        read = reachable([*results, *later], {*saved, *tensors})
        plans[boundary] = ResidualPlan(
            saved.intersection(read), {x: tensors[x] for x in read if x in tensors}
        )
    return ForwardStorage(roots, op_results, plans)


def _higher_orders(gradients: Gradients, stops: Iterable[Expr]) -> list[Expr]:
    """Return expressions that read every forward value which a higher-order gradient may need.

    Higher orders go through the values inside a composite op's gradient rule. They also read values
    that the first order has folded away, such as the base of a power of 0.
    """
    result, values = gradients.differentiable
    passed = {gradients.seed, *stops}
    passed.update(autodiff.tape_of([result], passed))
    reads = autodiff.reads_of(values.values(), gradients.seed.serial)
    return [*reads, *autodiff.lookahead(reads, passed)]


def saved_by_backward(
    results: Sequence[Expr],
    later: Iterable[Expr],
    own: Set[Expr],
    stored: Set[Expr],
    saved_tensors: Container[Expr],
    op_results: Set[Expr],
) -> list[Expr]:
    """Choose the residuals that a backward pass under `create_graph` saves for the next order.

    The backward pass computes its `own` values to get `results`, and the next order computes
    `later`. The `stored` values are in memory already, and all others can be computed from them.
    """
    values = reachable(results, stored)
    saver = _Rematerializer(_roots(values, results, stored), saved_tensors, op_results, stored)
    needed = own & set(reachable(later, own | stored))
    return sorted(saver.saved_for(needed) - stored, key=lambda value: value.serial)


def _roots(values: Sequence[Expr], results: Iterable[Expr], stored: Container[Expr]) -> set[Expr]:
    return fusion.choose_roots(values, map(p.viewed, map(p.under_reshapes, results)), stored)


def _stored_form(value: Expr, roots: Container[Expr]) -> Expr:
    """The value in memory behind any views, and behind casts from half precision."""
    value = p.viewed(value)
    widened = value.prim is prims.CAST and value.args[0].dtype in HALVES
    if widened or (value.prim is prims.MERGE and p.viewed(value.args[0]) in roots):
        return _stored_form(value.args[0], roots)
    return value


class _Rematerializer:
    """Decides for each needed value whether to save it, or the roots that it is computed from.

    `saved_tensors` cost nothing, but the user may overwrite them. `op_results` are the results of
    eager's ops, which must not change if that happens.
    """

    def __init__(
        self,
        roots: set[Expr],
        saved_tensors: Container[Expr],
        op_results: Container[Expr],
        stored: Set[Expr] = frozenset(),  # The residuals of earlier passes.
    ) -> None:
        self.roots, self.saved_tensors, self.op_results = roots, saved_tensors, op_results
        self.stored, self.saved = stored, set(stored)

    def saved_for(self, needed: Iterable[Expr]) -> set[Expr]:
        """Return the values to save, from which all `needed` ones can be read or recomputed."""
        roots, saved = self.roots, self.saved
        sources = {_stored_form(value, roots) for value in needed}
        for value in sorted(sources, key=lambda x: (x not in roots, x.serial)):
            if not self._follows_saved_tensors(value):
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

    def _follows_saved_tensors(self, value: Expr) -> bool:
        """Whether the value is a saved tensor, or is computed pointwise from such inside one op."""

        def inside(x: Expr) -> bool:
            plain = x.kind in (Kind.POINTWISE, Kind.VIEW, Kind.MERGE, Kind.FORMULA)
            plain |= x.prim is prims.ASSEMBLE  # As when a sum of products becomes one product.
            return x.prim is prims.SCALAR or (plain and x not in self.op_results)

        def edges(x: Expr) -> Sequence[Expr]:
            return x.args if inside(x) else ()

        return all(
            x in self.saved_tensors or inside(x)
            for x in reachable([value], self.saved_tensors, edges)
        )

    def _changes_with_saved_tensors(self, value: Expr) -> bool:
        return self._follows_saved_tensors(value) and any(
            x in self.saved_tensors for x in reachable([value], self.saved_tensors)
        )

    def _leaves(self, value: Expr, room: float) -> set[Expr] | None:
        """Return the roots to save so that `value` can be recomputed.

        Returns None if the new ones take `room` bytes or more, or if recomputing would differ from
        eager after a write to a saved tensor.
        """
        body = reachable(
            [value], edges=lambda x: () if x in self.roots and x is not value else x.args
        )
        changing: set[Expr] = set()
        leaves = set()
        for x in body:
            if x in self.roots and x is not value:
                leaf = _stored_form(x, self.roots)
                changing.add(x) if self._changes_with_saved_tensors(leaf) else leaves.add(leaf)
            elif not changing.isdisjoint(x.args):
                if x in self.op_results:
                    return None
                changing.add(x)
        if any(x.prim is prims.GATHER for x in changing):  # Eager looks its elements up again.
            return leaves
        return leaves if sum(x.nbytes for x in leaves - self.saved) < room else None
