"""The kernel of scans. It takes one element after another, to round as Paddle does."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sotjit.backends.native.executable.planning import smallest
from sotjit.backends.native.kernels.arrays import Strided
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.plan import PlannedLaunch, StagePlan
from sotjit.backends.native.kernels.registry import implements
from sotjit.backends.native.llvm import vmath
from sotjit.backends.native.llvm.arithmetic import OPERATIONS
from sotjit.backends.native.llvm.irbuilder import Pointer, Register
from sotjit.prims import primitives as prims
from sotjit.prims.attributes import Scan
from sotjit.prims.lowerings.scans_and_sorts import DISCOUNTED_SUM

_CYCLES_PER_SUM = 4


def _logaddexp(total: Register, x: Register) -> Register:
    low, high = total.at_most(x), total.at_least(x)
    return vmath.log1p(vmath.exp(low - high)) + high


@kernel
def scan_rows(
    f: KernelBuilder, combine: str, exclusive: bool, discounts: bool, in_columns: bool
) -> None:
    """The task that scans some rows. With `discounts`, a second operand scales each running total.

    With `in_columns`, each row is a matrix whose adjacent columns are scanned side by side in
    vectors.
    """
    operands, _, task = f.stage()
    bases = f.operands(operands, 2 + discounts)

    def run(starts: Sequence[Pointer], lanes: int, mask: Register | None) -> None:
        total = f.variable(f.element.vector(lanes), int(combine == "mul"))
        if combine == "logaddexp":
            total.set(float(np.finfo(f.vectors.dtype).min))
        elif combine in ("maximum", "minimum"):
            total.set(starts[0].load(lanes, mask))
        for at in f.range(0, f["length"]):
            source, *factors, target = (x + at * f[f"stride{k}"] for k, x in enumerate(starts))
            join = _logaddexp if combine == "logaddexp" else OPERATIONS[combine]
            before = total.get()
            after = join(before, source.load(lanes, mask))
            target.store(before if exclusive else after, mask)
            total.set(after * factors[0].load(lanes, mask) if discounts else after)

    for row in f.range(task * f["rows"] // f["tasks"], (task + 1) * f["rows"] // f["tasks"]):
        starts = [base + f.table(f"rows{k}")[row] for k, base in enumerate(bases)]
        if in_columns:
            for column, mask in f.vector_range(0, f["columns"]):
                run([start + column for start in starts], f.lanes, mask)
        else:
            run(starts, 1, None)


@implements(prims.SCAN)
@implements(DISCOUNTED_SUM)
def scan(vectors: Vectors, *operands: Strided, attrs: Scan) -> PlannedLaunch:
    axis, exclusive, reverse, combine = attrs
    shape = operands[0].shape
    others = [each for each in range(len(shape)) if each != axis and shape[each] != 1]
    columns = next((k for k in others if all(x.strides[k] == 1 for x in operands)), None)
    rows = [each.permute(*(k for k in others if k != columns)) for each in operands]
    first, direction = (shape[axis] - 1, -1) if reverse else (0, 1)
    plan = StagePlan(vectors, list(operands))
    num_threads = smallest(plan.num_threads(operands[0].size * _CYCLES_PER_SUM), rows[0].size)
    body = scan_rows(
        vectors,
        combine,
        exclusive,
        len(operands) > 2,
        columns is not None,
        **{f"rows{k}": rows[k].offsets(first * x.strides[axis]) for k, x in enumerate(operands)},
        **{f"stride{k}": direction * x.strides[axis] for k, x in enumerate(operands)},
        rows=rows[0].size,
        columns=1 if columns is None else shape[columns],
        tasks=num_threads,
        length=shape[axis],
    )
    plan.add(body, plan.operands, num_threads, num_threads)
    return plan.finish()
