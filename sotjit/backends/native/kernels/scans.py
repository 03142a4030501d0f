"""The kernel of cumulative sums. It adds one element after another, to round as Paddle does."""

from __future__ import annotations

from sotjit.backends.native.executable.planning import smallest
from sotjit.backends.native.kernels.arrays import Strided
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.plan import PlannedLaunch, StagePlan
from sotjit.backends.native.kernels.registry import implements
from sotjit.backends.native.llvm.irbuilder import Pointer, Register
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Scan

_CYCLES_PER_SUM = 4


@kernel
def scan_rows(f: KernelBuilder, exclusive: bool, in_columns: bool) -> None:
    """The task that computes the cumulative sums of some rows.

    With `in_columns`, each row is a matrix whose adjacent columns are summed side by side in
    vectors.
    """
    operands, _, task = f.stage()
    sources, targets = f.operands(operands, 2)

    def run(source: Pointer, target: Pointer, lanes: int, mask: Register | None) -> None:
        total = f.variable(f.element.vector(lanes))
        for at in f.range(0, f["length"]):
            before = total.get()
            total.set(before + (source + at * f["source_stride"]).load(lanes, mask))
            (target + at * f["target_stride"]).store(before if exclusive else total.get(), mask)

    for row in f.range(task * f["rows"] // f["tasks"], (task + 1) * f["rows"] // f["tasks"]):
        source, target = sources + f.table("sources")[row], targets + f.table("targets")[row]
        if in_columns:
            for column, mask in f.vector_range(0, f["columns"]):
                run(source + column, target + column, f.lanes, mask)
        else:
            run(source, target, 0, None)


@implements(prims.SCAN)
def scan(vectors: Vectors, x: Strided, out: Strided, *, attrs: Scan) -> PlannedLaunch:
    axis, exclusive, reverse = attrs
    length = x.shape[axis]
    others = [each for each in range(len(x.shape)) if each != axis and x.shape[each] != 1]
    columns = next((each for each in others if x.strides[each] == out.strides[each] == 1), None)
    source, target = (each.permute(*(k for k in others if k != columns)) for each in (x, out))
    first, direction = (length - 1, -1) if reverse else (0, 1)
    plan = StagePlan(vectors, [x, out])
    num_threads = smallest(plan.num_threads(x.size * _CYCLES_PER_SUM), source.size)
    body = scan_rows(
        vectors,
        exclusive,
        columns is not None,
        sources=source.offsets(first * x.strides[axis]),
        targets=target.offsets(first * out.strides[axis]),
        source_stride=direction * x.strides[axis],
        target_stride=direction * out.strides[axis],
        rows=source.size,
        columns=1 if columns is None else x.shape[columns],
        tasks=num_threads,
        length=length,
    )
    plan.add(body, plan.operands, num_threads, num_threads)
    return plan.finish()
