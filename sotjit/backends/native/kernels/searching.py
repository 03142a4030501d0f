"""The kernel of `searchsorted`: a binary search for each value in its row of a sequence."""

from __future__ import annotations

from sotjit.backends.native.kernels.arrays import Strided
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.plan import PlannedLaunch, StagePlan
from sotjit.backends.native.kernels.registry import implements
from sotjit.backends.native.llvm.irbuilder import INT
from sotjit.prims.lowerings.scans_and_sorts import SEARCH, Side

_CYCLES_PER_SEARCH = 50


@kernel
def bisect(f: KernelBuilder, right: bool) -> None:
    """The task that finds the insertion points of its share of the values.

    It probes the same elements as `std::lower_bound` and `std::upper_bound`, which Paddle calls, so
    the two agree even if a sequence is not sorted or holds NaN.
    """
    operands, _, task = f.stage()
    sequences, values, out = f.operands(operands, 3)
    for i in f.range(task * f["count"] // f["tasks"], (task + 1) * f["count"] // f["tasks"]):
        row, column = i // f["columns"], i % f["columns"]
        sequence = sequences + f.table("sequence_rows")[row]
        value = values[f.table("value_rows")[row] + column * f["value_stride"]]
        low, high = f.variable(INT, 0), f.variable(INT, f["length"])
        with f.repeat(lambda: low < high):  # noqa: B023
            middle = (low + high) >> 1
            probe = sequence[middle * f["sequence_stride"]]
            is_after = (value < probe) ^ 1 if right else probe < value
            low.set(is_after.select(middle + 1, low))
            high.set(is_after.select(high, middle))
        out.to(INT)[f.table("out_rows")[row] + column * f["out_stride"]] = low


@implements(SEARCH)
def search(
    vectors: Vectors, sequence: Strided, values: Strided, out: Strided, *, attrs: Side
) -> PlannedLaunch:
    """Plan a search along the last axis of `sequence` for each element of `values`."""
    plan = StagePlan(vectors, [sequence, values, out])
    num_threads = plan.num_threads(out.size * _CYCLES_PER_SEARCH)
    body = bisect(
        vectors,
        attrs.right,
        sequence_rows=sequence.axes(0, -1).offsets(),
        sequence_stride=sequence.strides[-1],
        value_rows=values.axes(0, -1).offsets(),
        value_stride=values.strides[-1],
        out_rows=out.axes(0, -1).offsets(),
        out_stride=out.strides[-1],
        length=sequence.shape[-1],
        columns=out.shape[-1],
        count=out.size,
        tasks=num_threads,
    )
    plan.add(body, plan.operands, num_threads, num_threads)
    return plan.finish()
