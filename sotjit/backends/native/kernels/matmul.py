"""Matrix products, with batches that broadcast."""

from __future__ import annotations

from contextlib import AbstractContextManager

from sotjit.backends.native.kernels.arrays import ArrayRef, Strided
from sotjit.backends.native.kernels.epilogue import Epilogue, extra_count
from sotjit.backends.native.kernels.gemm import Batch, Gemm, add_product
from sotjit.backends.native.kernels.kernel import Vectors
from sotjit.backends.native.kernels.plan import PlannedLaunch, StagePlan


def product_of(a: Strided, b: Strided, c: Strided) -> Gemm:
    """The product of the last two axes."""
    return Gemm(a.axes(-2, -1), a.axes(-1), b.axes(-2, -1), b.axes(-1), c.axes(-2, -1))


def transposed(layout: Strided) -> Strided:
    return layout.permute(*range(len(layout.shape) - 2), -1, -2)


def batch_of(layout: Strided, like: Strided) -> Strided:
    return layout.axes(0, -2).broadcast(like.shape[:-2])


def writable_rows(plan: StagePlan, array: ArrayRef) -> AbstractContextManager[ArrayRef]:
    shape, strides = array.layout
    return plan.writable(array, shape[-1] == 1 or strides[-1] == 1, Strided.dense(shape))


def matmul(
    vectors: Vectors,
    a: Strided,
    b: Strided,
    out: Strided,
    epilogue: Epilogue | None = None,
    stored: str | None = None,
) -> PlannedLaunch:
    """`out = a @ b`, all of rank two or more. `stored` is the dtype of `b`, if that is narrow."""
    plan = StagePlan(vectors, [a, b, out], extra_count(epilogue))
    left, right, result = plan.operands
    # Vectors run along the rows of the result, so a result in columns is computed transposed.
    in_columns = out.shape[-1] == 1 or out.strides[-1] != 1
    if in_columns and out.axes(-2, -1).step == 1 and not (epilogue or stored):
        left, right = right, left
        a, b, result = transposed(b), transposed(a), result.view(transposed(out))
    with writable_rows(plan, result) as target:
        c = target.layout
        product, batch = product_of(a, b, c), Batch(batch_of(a, c), batch_of(b, c), c.axes(0, -2))
        if not any(batch.b.strides):  # One `b` serves all, so the batch is just more rows.
            a_rows, c_rows = batch.a.times(product.a_rows), batch.c.times(product.c_rows)
            product = Gemm(a_rows, product.a_steps, product.b_steps, product.b_columns, c_rows)
            batch = Batch()
        product = product._replace(stored=stored)
        add_product(plan, (left, right, target), product, batch, epilogue)
    return plan.step()
