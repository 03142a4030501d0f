"""Multiplies all steps of a sequence by a weight at once, where a loop did so one by one."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence

from sotjit.graph.sizes import hint
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Box
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation

_MOST_GROWTH = 8  # Of the sequence. The four gates of a cell that is twice as wide still fit.


def _time_step_of(product: Expr) -> tuple[Expr, int] | None:
    """The slice on the left of a product and its axis, if it is one whole step of a sequence."""
    if product.prim is not prims.MATMUL or product.args[1].rank != 2:
        return None
    left = product.args[0]
    step = left.args[0] if left.prim is prims.SPLIT else left
    if step.prim is not prims.SLICE or step.shape[-1] != left.shape[-1]:
        return None
    whole = step.args[0]
    for axis, start in enumerate(step.attrs_as(Box).starts[:-1]):
        if step.shape == p.resized(whole.shape, axis, 1) and step.attrs == Box.along(
            whole.rank, axis, start
        ):
            return step, axis
    return None


def batch_time_steps(computation: Computation) -> Computation:
    steps = {x: found for x in p.reachable(computation.results) if (found := _time_step_of(x))}
    keys = {x: (step.args[0], x.args[1], axis, x.recomputed) for x, (step, axis) in steps.items()}
    counts = collections.Counter(keys.values())
    batched = {x: key for x, key in keys.items() if counts[key] == key[0].shape[key[2]]}
    # The products of all steps are then alive at once, where eager has one.
    widths = {x: (hint(x.shape[-1]), hint(key[0].shape[-1])) for x, key in batched.items()}
    batched = {x: batched[x] for x, (new, old) in widths.items() if new <= _MOST_GROWTH * old}
    if not batched:
        return computation
    products: dict[Hashable, Expr] = {}

    def edges(value: Expr) -> Sequence[Expr]:
        return batched[value][:2] if value in batched else value.args

    def rule(value: Expr, args: Sequence[Expr]) -> Expr | None:
        if value not in batched:
            return None
        (step, axis), product = steps[value], products.setdefault(batched[value], p.matmul(*args))
        product.marked_like(value)
        start = step.attrs_as(Box).starts[axis]
        return p.reshape(p.narrow(product, axis, start, 1), value.shape)

    return computation.rewritten(rule, edges=edges)
