"""The kernel of `lanewise_matmul`, in which each lane of a vector works on another matrix."""

from __future__ import annotations

from sotjit.backends.native.executable.planning import ceil_div, smallest
from sotjit.backends.native.kernels.arrays import Strided
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.plan import PlannedLaunch, StagePlan
from sotjit.backends.native.kernels.registry import implements
from sotjit.prims.lanewise import LANEWISE_MATMUL

_KC = 256  # Summing block by block keeps long sums accurate.


@kernel
def multiply_lanes(f: KernelBuilder, mr: int, nr: int) -> None:
    """The task that computes `nr` columns of every product, in tiles of `mr` rows.

    A tile that reaches past an edge repeats the last row or column, and stores the same sums twice.
    """
    operands, _, task = f.stage()
    a, b, out = f.operands(operands, 3)
    columns = [(task * nr + j).at_most(f["columns"] - 1) for j in range(nr)]
    for lane, mask in f.vector_range(0, f["batch"]):
        right = [b + (n * f["b_column"] + lane) for n in columns]
        for top in f.range(0, f["rows"], mr):
            rows = [(top + i).at_most(f["rows"] - 1) for i in range(mr)]
            left = [a + (m * f["a_row"] + lane) for m in rows]
            places = [
                out + (m * f["out_row"] + n * f["out_column"] + lane) for m in rows for n in columns
            ]
            for start in f.range(0, f["depth"], _KC):
                sums = [f.variable(f.vector_type) for _ in places]
                for k in f.range(start, (start + _KC).at_most(f["depth"])):
                    ys = [(y + k * f["b_depth"]).load(f.lanes, mask) for y in right]
                    for i, row in enumerate(left):
                        x = (row + k * f["a_depth"]).load(f.lanes, mask)
                        for j, y in enumerate(ys):
                            sums[i * nr + j].add_product(x, y)
                with f.when(start > 0):
                    for total, place in zip(sums, places):
                        total.set(total + place.load(f.lanes, mask))
                for total, place in zip(sums, places):
                    place.store(total.get(), mask)


@implements(LANEWISE_MATMUL)
def lanewise_matmul(vectors: Vectors, a: Strided, b: Strided, out: Strided) -> PlannedLaunch:
    plan = StagePlan(vectors, [a, b, out])
    left, right = (
        plan.readable(x, x.layout.strides[2] == 1, Strided.dense(x.layout.shape))
        for x in plan.operands[:2]
    )
    (rows, depth, batch), columns = a.shape, b.shape[1]
    mr, nr = (4, 4) if vectors.target.has("avx512f") else (4, 2)
    body = multiply_lanes(
        vectors,
        mr,
        nr,
        rows=rows,
        depth=depth,
        columns=columns,
        batch=batch,
        a_row=left.layout.strides[0],
        a_depth=left.layout.strides[1],
        b_depth=right.layout.strides[0],
        b_column=right.layout.strides[1],
        out_row=out.strides[0],
        out_column=out.strides[1],
    )
    tasks = ceil_div(columns, nr)
    num_threads = smallest(plan.num_threads(out.size * depth // vectors.lanes), tasks)
    plan.add(body, [left, right, plan.operands[2]], tasks, num_threads)
    return plan.finish()
