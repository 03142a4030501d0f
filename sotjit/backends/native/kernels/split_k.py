"""Split-K: a few rows times a large row-major matrix, which is cut along its depth.

Threads that shared its columns would each read short pieces of every row, at half the memory's
speed. The cuts follow from the matrix alone, so the number of threads never changes the result:

    partial[part] = a[:, part] @ b[part]
    c = sum(partial)
"""

from __future__ import annotations

import math

from sotjit.backends.native.executable.planning import Condition, at_most
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided, one_axis
from sotjit.backends.native.kernels.epilogue import Epilogue, epilogue_closure
from sotjit.backends.native.kernels.gemm import STREAMED_ROWS, Gemm
from sotjit.backends.native.kernels.gemm_stages import Batch, add_gemm
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.plan import StagePlan

_MOST_PARTS, _LEAST_BYTES, _LEAST_DEPTH = 8, 192 << 10, 64  # The last two are of a part.


def _parts(vectors: Vectors, product: Gemm) -> int:
    (_, depth, columns), strides = product.sizes, (product.ldb, product.a_depth.flat_stride)
    if not (isinstance(depth, int) and isinstance(columns, int)) or None in strides:
        return 1
    most = min(depth * columns * vectors.itemsize // _LEAST_BYTES, depth // _LEAST_DEPTH)
    return math.gcd(depth, _MOST_PARTS, 1 << max(most.bit_length() - 1, 0))


def applies(vectors: Vectors, product: Gemm) -> Condition:
    return _parts(vectors, product) > 1 and at_most(product.a_rows.size, STREAMED_ROWS)


@kernel
def add_partials(f: KernelBuilder) -> None:
    """The task that adds up the parts' results, and applies the epilogue."""
    operands = f.stage()[0]
    (partials, out), rows, columns = f.operands(operands, 2), f["rows"], f["columns"]
    for row in f.range(0, rows):
        for at, mask in f.vector_range(0, columns):
            total = f.variable(f.vector_type)
            for part in f.range(0, f["parts"]):
                total.set(
                    total + (partials + (part * rows + row) * columns + at).load(f.lanes, mask)
                )
            (out + f.table("c_rows")[row] + at).store(total, mask)
    with f.when(f["epilogue"].differs(0)):
        f.invoke(f["epilogue"], out, operands + 2, f.table("c_rows"), rows, 0, 0, columns)


def add_split_gemm(
    plan: StagePlan,
    arrays: tuple[ArrayRef, ArrayRef, ArrayRef],
    product: Gemm,
    epilogue: Epilogue | None,
) -> None:
    """Add the stages for `c = a @ b`, where split-K `applies`. `arrays` are a, b and c."""
    (a, b, c), (rows, depth, columns), parts = arrays, product.sizes, _parts(plan.vectors, product)
    partials = plan.temporary(Strided.dense((parts, rows, columns)))
    a_stride, b_stride, length = product.a_depth.flat_stride, product.ldb, depth // parts
    assert a_stride is not None and b_stride is not None
    part = product._replace(
        a_depth=one_axis(length, a_stride),
        b_depth=one_axis(length, b_stride),
        c_rows=partials.layout.axes(1, 2),
    )
    a_starts, b_starts = (one_axis(parts, length * stride) for stride in (a_stride, b_stride))
    add_gemm(plan, (a, b, partials), part, Batch(a_starts, b_starts, partials.layout.axes(0, 1)))
    body = add_partials(
        plan.vectors,
        parts=parts,
        rows=rows,
        columns=columns,
        c_rows=product.c_rows.offsets(),
        epilogue=epilogue_closure(plan.vectors, epilogue),
    )
    plan.add(body, [partials, c, *plan.extras], 1, 1)
