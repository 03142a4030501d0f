"""The kernel of the `matmul` primitive: a batch of GEMMs, where the batch axes broadcast."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial

from sotjit.backends.native.kernels import split_k
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided
from sotjit.backends.native.kernels.epilogue import Epilogue, extra_count
from sotjit.backends.native.kernels.gemm import Gemm
from sotjit.backends.native.kernels.gemm_stages import Batch, add_gemm
from sotjit.backends.native.kernels.kernel import Vectors
from sotjit.backends.native.kernels.microkernels import table
from sotjit.backends.native.kernels.microkernels.interface import Microkernel
from sotjit.backends.native.kernels.plan import PlannedLaunch, StagePlan, select_launch
from sotjit.backends.native.kernels.registry import implements
from sotjit.backends.native.kernels.tiny_matmul import add_tiny_products, is_tiny
from sotjit.prims import primitives as prims


def gemm_of(a: Strided, b: Strided, c: Strided) -> Gemm:
    """The GEMM `c = a @ b` over the last two axes of these layouts."""
    return Gemm(a.axes(-2, -1), a.axes(-1), b.axes(-2, -1), b.axes(-1), c.axes(-2, -1))


def transposed(layout: Strided) -> Strided:
    return layout.permute(*range(len(layout.shape) - 2), -1, -2)


def batch_of(layout: Strided, like: Strided) -> Strided:
    """The batch axes of `layout`, which are all but its last two, broadcast to those of `like`."""
    return layout.axes(0, -2).broadcast(like.shape[:-2])


def readable_rows(plan: StagePlan, array: ArrayRef) -> ArrayRef:
    """`StagePlan.readable` for a kernel that needs the last axis of an input to be contiguous."""
    shape, strides = array.layout
    return plan.readable(array, shape[-1] == 1 or strides[-1] == 1, Strided.dense(shape))


def writable_rows(plan: StagePlan, array: ArrayRef) -> AbstractContextManager[ArrayRef]:
    """`StagePlan.writable` for a kernel that needs the last axis of its result to be contiguous."""
    shape, strides = array.layout
    return plan.writable(array, shape[-1] == 1 or strides[-1] == 1, Strided.dense(shape))


@implements(prims.MATMUL)
def matmul(
    vectors: Vectors,
    a: Strided,
    b: Strided,
    out: Strided,
    *,
    epilogue: Epilogue | None = None,
    dtypes: Sequence[str] = (),
) -> PlannedLaunch:
    """Plan `out = a @ b`, all of rank two or more. `b` may be narrow, such as bfloat16."""
    micro = None
    if dtypes and dtypes[1] != vectors.dtype:  # The float microkernel widens `b` as it loads it.
        micro = table.select(vectors.target, vectors.dtype)._replace(weight_dtype=dtypes[1])
    layouts = a, b, out
    left, right, result = StagePlan(vectors, layouts).operands
    # Vectors run along the rows of the result, so a result in columns is computed transposed.
    in_columns = out.shape[-1] == 1 or out.strides[-1] != 1
    if in_columns and out.axes(-2, -1).flat_stride == 1 and not (epilogue or micro):
        left, right = right, left
        a, b, result = transposed(b), transposed(a), result.view(transposed(out))
    whole, batch = _product(a, b, result.layout, micro)
    splits = batch.b.size == 1 and split_k.applies(vectors, whole)

    def planned(is_split: bool, _: bool) -> PlannedLaunch:
        plan = StagePlan(vectors, layouts, extra_count(epilogue))
        with writable_rows(plan, result) as target:
            product, batch = _product(a, b, target.layout, micro)
            if is_split:
                split_k.add_split_gemm(plan, (left, right, target), product, epilogue)
            elif batch.b.size != 1 and not micro and is_tiny(vectors, a, b):
                add_tiny_products(plan, (left.view(a), right.view(b), target), batch, epilogue)
            else:
                add_gemm(plan, (left, right, target), product, batch, epilogue)
        return plan.finish()

    return select_launch(splits, partial(planned, True), partial(planned, False))


def _product(a: Strided, b: Strided, c: Strided, micro: Microkernel | None) -> tuple[Gemm, Batch]:
    product, batch = gemm_of(a, b, c), Batch(batch_of(a, c), batch_of(b, c), c.axes(0, -2))
    if not any(batch.b.strides):  # One `b` serves all, so the batch is just more rows.
        a_rows, c_rows = batch.a.concat(product.a_rows), batch.c.concat(product.c_rows)
        product, batch = product._replace(a_rows=a_rows, c_rows=c_rows), Batch()
    return product._replace(microkernel=micro), batch
