"""The forward and backward recursions of CTC, in log space, with vectors along the states."""

from __future__ import annotations

import math

from sotjit.backends.native.executable.planning import smallest
from sotjit.backends.native.kernels.arrays import Strided
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.plan import PlannedLaunch, StagePlan
from sotjit.backends.native.kernels.registry import implements
from sotjit.backends.native.llvm import vmath
from sotjit.backends.native.llvm.irbuilder import INT, Register
from sotjit.prims.lowerings.ctc import ALIGN, MARGIN, Direction

_CYCLES_PER_VECTOR = 60


def _log_sum(first: Register, second: Register, third: Register) -> Register:
    """The log of the sum of three exponentials. It is NaN if `first` is."""
    high, low = first.at_least(second), second.at_most(first)
    top, middle = high.at_least(third), third.at_most(high)
    # Clipped, so that no lane computes with subnormal numbers, which is slow.
    terms = [
        (x - top > -80).select(vmath.exp_moderate((x - top).at_least(-80)), 0)
        for x in (low, middle)
    ]
    return top + vmath.log1p(terms[0] + terms[1])


@kernel
def align_rows(f: KernelBuilder, backward: bool) -> None:
    """The task that runs the recursion for some rows of the batch.

    The rows take turns at each frame, since one row alone would wait for its own last result.
    """
    operands, _, task = f.stage()
    scores, skips, durations, counts, out = f.operands(operands, 5)
    first, last = task * f["rows"] // f["tasks"], (task + 1) * f["rows"] // f["tasks"]
    pitch, step = f["width"] + 2 * MARGIN, -1 if backward else 1
    plane, never = (f["frames"] + 2) * pitch, f.constant(f.vector_type, -math.inf)

    def lengths(row: Register) -> tuple[Register, Register]:
        duration = durations.to(INT)[row * f["duration_stride"]].at_least(0).at_most(f["frames"])
        return duration, counts.to(INT)[row * f["count_stride"]].at_least(1).at_most(f["width"])

    for at, mask in f.vector_range(first * plane, last * plane):
        (out + at).store(never, mask)
    for row in f.range(first, last):
        duration, count = lengths(row)
        out[row * plane + MARGIN + ((duration + 1) * pitch + count - 1 if backward else 0)] = 0
    for turn in f.range(0, f["frames"]):
        frame = f["frames"] - 1 - turn if backward else turn
        for row in f.range(first, last):
            duration, count = lengths(row)
            target = out + (row * plane + (frame + 1) * pitch + MARGIN)
            source, own = target + -step * pitch, row * f["score_row"] + frame * f["score_frame"]
            for state in f.range(0, (frame < duration).select(count, 0), f.lanes):
                mask = f.first_lanes(count - state, f.lanes)
                stay, move, skip = (
                    (source + (state - step * k)).load(f.lanes, mask) for k in range(3)
                )
                skip += (skips + (row * f["skip_row"] + state)).load(f.lanes, mask)
                score = (scores + (own + state)).load(f.lanes, mask)
                (target + state).store(_log_sum(stay, move, skip) + score, mask)


@implements(ALIGN)
def align(vectors: Vectors, *layouts: Strided, attrs: Direction) -> PlannedLaunch:
    """Plan one direction of CTC's recursion."""
    plan = StagePlan(vectors, layouts)
    *inputs, durations, counts, out = plan.operands
    scores, skips = (
        plan.readable(x, x.layout.axes(-1).flat_stride == 1, Strided.dense(x.layout.shape))
        for x in inputs
    )
    rows, frames, width = scores.layout.shape
    cycles = scores.layout.size * _CYCLES_PER_VECTOR // vectors.lanes
    num_threads = smallest(plan.num_threads(cycles), rows)
    body = align_rows(
        vectors,
        attrs.backward,
        rows=rows,
        frames=frames,
        width=width,
        tasks=num_threads,
        score_row=scores.layout.strides[0],
        score_frame=scores.layout.strides[1],
        skip_row=skips.layout.strides[0],
        duration_stride=durations.layout.strides[0],
        count_stride=counts.layout.strides[0],
    )
    with plan.writable(out, out.layout.flat_stride == 1, Strided.dense(out.layout.shape)) as target:
        plan.add(body, [scores, skips, durations, counts, target], num_threads, num_threads)
    return plan.finish()
