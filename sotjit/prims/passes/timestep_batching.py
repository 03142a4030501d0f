"""Time-step batching: turns one matrix product per time step into one for the whole sequence.

A recurrent cell in a Python loop multiplies each time step's input by the same weight. Those
products do not depend on the state, and one large product is faster than many thin ones:

    before                  after
                            all = x @ w
    a0 = x[:, 0] @ w        a0 = all[:, 0]
    a1 = x[:, 1] @ w        a1 = all[:, 1]
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence

from sotjit.graph.sizes import hint
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Box
from sotjit.prims.build import Expr
from sotjit.prims.computation import Computation
from sotjit.prims.traversal import reachable

# How many times larger than the sequence the batched product may be. This admits the four gates of
# a cell that is twice as wide as its input.
_MOST_GROWTH = 8


def _time_step_of(product: Expr) -> tuple[Expr, int] | None:
    """If a product's left operand is one time step of a sequence, that slice and its axis."""
    if product.prim is not prims.MATMUL or product.args[1].rank != 2:
        return None
    left = product.args[0]
    time_step = left.args[0] if left.prim is prims.SPLIT else left
    if time_step.prim is not prims.SLICE or time_step.shape[-1] != left.shape[-1]:
        return None
    whole = time_step.args[0]
    for axis, start in enumerate(time_step.attrs_as(Box).starts[:-1]):
        if time_step.shape == p.resized(whole.shape, axis, 1) and time_step.attrs == Box.along(
            whole.rank, axis, start
        ):
            return time_step, axis
    return None


def batch_time_steps(computation: Computation) -> Computation:
    time_steps = {x: found for x in reachable(computation.results) if (found := _time_step_of(x))}
    keys = {
        x: (time_step.args[0], x.args[1], axis, x.recomputed)
        for x, (time_step, axis) in time_steps.items()
    }
    counts = collections.Counter(keys.values())
    batched = {x: key for x, key in keys.items() if counts[key] == key[0].shape[key[2]]}
    # Batching keeps the products of all time steps alive at once, where eager has one.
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
        (time_step, axis), product = (
            time_steps[value],
            products.setdefault(batched[value], p.matmul(*args)),
        )
        product.marked_like(value)
        start = time_step.attrs_as(Box).starts[axis]
        return p.reshape(p.narrow(product, axis, start, 1), value.shape)

    return computation.rewritten(rule, edges=edges)
