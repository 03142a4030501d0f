"""The kernel for a batch of products of tiny matrices, such as rotations or covariances.

A row of the result fits one vector. Setting up a blocked GEMM would take longer than the product.
"""

from __future__ import annotations

from sotjit.backends.native.executable.planning import smallest
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided
from sotjit.backends.native.kernels.epilogue import Epilogue, EpilogueWriter
from sotjit.backends.native.kernels.gemm_stages import Batch
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.plan import StagePlan

_MOST_ROWS = _MOST_DEPTH = 8


def is_tiny(vectors: Vectors, a: Strided, b: Strided) -> bool:
    limits = zip((*a.shape[-2:], b.shape[-1]), (_MOST_ROWS, _MOST_DEPTH, vectors.lanes))
    return all(isinstance(size, int) and size <= limit for size, limit in limits)


@kernel
def multiply_tiny(f: KernelBuilder, depth: int, epilogue: Epilogue | None) -> None:
    """The task for some products. It holds all of `b` in registers."""
    operands, _, task = f.stage()
    all_a, all_b, out = f.operands(operands, 3)
    finish = epilogue and EpilogueWriter(f, epilogue, operands + 3)
    mask, zero = f.first_lanes(f["columns"], f.lanes), f.constant(f["columns"].type, 0)
    for item in f.range(task * f["count"] // f["tasks"], (task + 1) * f["count"] // f["tasks"]):
        a, b = all_a + f.table("a_starts")[item], all_b + f.table("b_starts")[item]
        starts = (b + k * f["b_down"] for k in range(depth))
        b_rows = [f.load_strided(start, f["b_across"], f["columns"]) for start in starts]
        for i in f.range(0, f["rows"]):
            total = f.constant(f.vector_type, 0)
            for k, b_row in enumerate(b_rows):
                total = b_row.fma(a[i * f["a_down"] + k * f["a_across"]], total)
            at = f.table("c_starts")[item] + i * f["c_down"]
            total = finish(total, at, zero, mask) if finish else total
            for is_whole in f.either(f["columns"].equals(f.lanes)):
                if is_whole:
                    (out + at).store(total)
                else:
                    f.store_first([out + at], [total], f["columns"])


def add_tiny_products(
    plan: StagePlan, arrays: tuple[ArrayRef, ...], batch: Batch, epilogue: Epilogue | None
) -> None:
    """Add the stage for `c = a @ b`, where `arrays` are those three and c has adjacent columns."""
    a, b, c = (array.layout for array in arrays)
    rows, depth = a.shape[-2:]
    tasks = smallest(plan.num_threads(batch.c.size * rows * (depth + 4)), batch.c.size)
    body = multiply_tiny(
        plan.vectors,
        depth,
        epilogue,
        a_starts=batch.a.offsets(),
        b_starts=batch.b.offsets(),
        c_starts=batch.c.offsets(),
        a_down=a.strides[-2],
        a_across=a.strides[-1],
        b_down=b.strides[-2],
        b_across=b.strides[-1],
        c_down=c.strides[-2],
        rows=rows,
        columns=b.shape[-1],
        count=batch.c.size,
        tasks=tasks,
    )
    plan.add(body, [*arrays, *plan.extras], tasks, tasks)
