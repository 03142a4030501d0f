"""Lowers the loss of connectionist temporal classification (CTC), as warp-ctc computes it.

A label `a b` has the *states* `- a - b -`, where `-` is the blank. With each frame, an alignment
stays in its state, goes on to the next, or skips a blank between two different characters. Only the
sums over those alignments need a kernel. The softmax and the gradient's formula are plain loops.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from sotjit.graph.dtypes import FLOATS
from sotjit.prims import build as p
from sotjit.prims import primitives as prims
from sotjit.prims.build import Expr
from sotjit.prims.lowerings.indexing import outside
from sotjit.prims.lowerings.registry import lowers
from sotjit.prims.primitives import Kind, Primitive

MARGIN = 2  # The longest move, in states.


class Direction(NamedTuple):
    """The attribute of `align`: whether it starts from the last frame and the last state."""

    backward: bool


# (log-probabilities by row, frame and state, each state's 0 if a skip may end there or else -inf,
# frames of each row, states of each row). The result has the log of the total probability of the
# alignments up to each frame and state, and -inf outside a row's lengths. It has one more frame and
# `MARGIN` more states at each end.
ALIGN = Primitive(
    "align",
    Kind.COMPOUND,
    4,
    FLOATS,
    Direction,
    fixed_dtypes={2: "int64", 3: "int64"},
    shapes_fit=lambda _, out, scores, skips, frames, states: (
        out == (scores[0], scores[1] + 2, scores[2] + 2 * MARGIN)
        and skips == scores[::2]
        and frames == states == scores[:1]
    ),
)


def _log_add(first: Expr, second: Expr) -> Expr:
    top = p.maximum(first, second)
    total = top + p.pointwise(prims.LOG1P, p.exp(-p.absolute(first - second)))
    return p.where(top.equals(-math.inf), top, total)


@lowers("warpctc", FLOATS)
def ctc_loss(
    x: Expr, label: Expr, lengths: Expr, label_lengths: Expr, blank: int, norm_by_times: bool
) -> Expr:
    """Lower `warpctc`. A row with too few frames for its label has no loss and no gradient."""
    # Eager computes the gradient in its forward pass, so later writes must not change it.
    label, label_lengths = p.copy(label), p.copy(label_lengths)
    (frames, rows, classes), longest = x.shape, label.shape[1]
    width, logits = 2 * longest + 1, p.permute(p.copy(p.detach(x)), (1, 0, 2))
    duration, length = (p.reshape(each, (rows, 1, 1)) for each in (lengths, label_lengths))
    state, characters = p.iota((rows, 1, width), 2), p.reshape(label, (rows, 1, longest))

    def class_at(position: Expr) -> Expr:
        character = p.gather(characters, p.pointwise(prims.QUOTIENT, position, 2), 2)
        is_character = (position & 1).equals(1) & (position > 0) & (position < 2 * length)
        return p.where(is_character, p.cast(character, "int64"), blank)

    shown = class_at(state)
    is_repeat = (state & 1).equals(1) & (state > 1) & (state < 2 * length)
    is_repeat &= shown.equals(class_at(state - 2))
    is_feasible = length + p.reduce(prims.SUM, p.cast(is_repeat, "int64"), [2]) <= duration

    top = p.reduce(prims.MAX, logits, [2])
    powers = p.exp(logits - top)
    total = p.reduce(prims.SUM, powers, [2])
    least = float(np.finfo(x.dtype).tiny)  # warp-ctc raises smaller probabilities to this.
    scores = p.maximum(p.gather(logits, shown, 2) - top - p.log(total), math.log(least))

    def aligned(backward: bool) -> Expr:
        may_skip = shown.differs(blank) & shown.differs(class_at(state + (2 if backward else -2)))
        skips = p.reshape(p.where(may_skip, p.const(0, x.dtype), -math.inf), (rows, width))
        args = scores, skips, lengths, 2 * label_lengths + 1
        shape = rows, frames + 2, width + 2 * MARGIN
        return Expr(ALIGN, args, shape, x.dtype, Direction(backward))

    forward = aligned(backward=False)
    flat = p.reshape(forward, (rows, 1, math.prod(forward.shape[1:])))
    end = duration * p.size(forward.shape[2], "int64") + 2 * length + MARGIN
    likelihood = _log_add(p.gather(flat, end, 2), p.gather(flat, end - 1, 2))

    def gradient(g: Expr) -> list[Expr]:
        through = p.narrow(
            p.narrow(forward + aligned(backward=True), 1, 1, frames), 2, MARGIN, width
        )
        # warp-ctc takes a sum of exactly 0, which means certainty, for one that it never set.
        is_unset = through.equals(-math.inf) | through.equals(0)
        shares = p.where(is_unset, 0, -p.exp(through - scores - likelihood))
        slope = p.index_update(powers / total, shares, shown, 2, "add")
        counted = is_feasible & (p.iota((rows, frames, 1), 1) < duration)
        result = p.where(counted, slope, 0) * g
        if norm_by_times:
            result *= 1 / p.cast(duration, x.dtype)
        return [p.permute(result, (1, 0, 2))]

    loss = p.custom(p.where(is_feasible, -likelihood, 0), [x], gradient)
    # Eager raises on these, or reads outside its arrays, or leaves a pattern of NaNs of its own.
    bad = (
        outside(duration, frames + 1) | outside(length, longest + 1) | (duration + length).equals(0)
    )
    bad |= p.reduce(prims.MAX, outside(shown, classes), [2]) | loss.differs(loss)
    return p.checked(loss, bad)
