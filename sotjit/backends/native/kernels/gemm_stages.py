"""Adds a GEMM, or a batch of them, to a plan, and divides it among threads."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from sotjit.backends.native.executable.planning import (
    any_of,
    ceil_div,
    equal,
    less,
    select,
)
from sotjit.backends.native.kernels import packing
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided, one_axis
from sotjit.backends.native.kernels.epilogue import Epilogue, epilogue_closure
from sotjit.backends.native.kernels.gemm import BlockedGemm, Gemm, blocked
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.plan import StagePlan
from sotjit.backends.native.kernels.tasks import TaskGrid, block_bounds, chunk_size, num_tasks_for
from sotjit.graph.sizes import Size, hint


class Batch(NamedTuple):
    """A batch of GEMMs of one shape: the layouts of the offsets at which their a, b and c start.

    Each GEMM's result lies `columns` further along the rows than that of the one before, as the
    groups of a convolution do. The batch is run in `rounds` equal parts, one after another, so the
    results of different rounds may overlap.
    """

    a: Strided = one_axis(1)
    b: Strided = one_axis(1)
    c: Strided = one_axis(1)
    columns: Size = 0
    rounds: Size = 1


@kernel
def multiply_task(f: KernelBuilder, b_dtype: str | None) -> None:
    """The task that computes one block of rows and columns of one GEMM of a batch."""
    operands, scratch, task = f.stage()
    a, b, out = f.operands(operands, 3)
    b = f.widening(b, b_dtype)
    item, part = task // f["parts"], task % f["parts"]
    bounds, shift = block_bounds(f, part), item % f["items"] * f["shift"]
    f.invoke(
        f["blocks"],
        *(a + f.table("a_starts")[item], b + f.table("b_starts")[item], out, scratch, operands + 3),
        *(*bounds, f["depth"], f["accumulate"], f.table("c_starts")[item], shift),
    )


@kernel
def pack_task(f: KernelBuilder) -> None:
    """The task that packs a whole matrix into panels."""
    source, target = f.operands(f.stage()[0], 2)
    tables = f.table("rows"), f.table("columns")
    f.invoke(f["pack"], source, target, *tables, f["depth"], f["count"], f["panel"])


def panels_of_b(vectors: Vectors, product: Gemm) -> tuple[Size, Size]:
    """The distance between the panels of a packed `b`, and the elements of all of them."""
    (_, depth, columns), nr = product.sizes, product.microkernel_for(vectors).nr
    panel = vectors.padded_stride(depth * nr)
    return panel, ceil_div(columns, nr) * panel


def add_packing(plan: StagePlan, b: ArrayRef, target: ArrayRef, product: Gemm) -> None:
    """Add the stage that packs all of `b` into the panels `target`."""
    (_, depth, columns), nr = product.sizes, product.microkernel_for(plan.vectors).nr
    body = pack_task(
        plan.vectors,
        pack=packing.packer(plan.vectors, product.b_depth, product.b_columns, nr),
        rows=product.b_depth.offsets(),
        columns=product.b_columns.offsets(),
        depth=depth,
        count=columns,
        panel=panels_of_b(plan.vectors, product)[0],
    )
    plan.add(body, [b, target], 1, 1)


def pack_b(plan: StagePlan, b: ArrayRef, product: Gemm, frozen: bool) -> tuple[ArrayRef, Size]:
    """Pack all of `b` into panels. Returns the packed array and the distance between its panels.

    A `frozen` weight is packed once for all calls, and any other in each call.
    """
    panel, size = panels_of_b(plan.vectors, product)
    if frozen:
        fill = functools.partial(add_packing, product=product)
        return plan.packed((product.b_depth, product.b_columns), size, fill), panel
    add_packing(plan, b, packed := plan.temporary(one_axis(size)), product)
    return packed, panel


def add_gemm(
    plan: StagePlan,
    arrays: tuple[ArrayRef, ArrayRef, ArrayRef],
    product: Gemm,
    batch: Batch | None = None,
    epilogue: Epilogue | None = None,
    frozen: bool = False,
    accumulate: bool = False,
) -> None:
    """Add the stages for `c = a @ b` to the plan, or `c += a @ b`. `arrays` are a, b and c."""
    (a, b, c), rows, panel = arrays, product.a_rows.size, None
    if frozen and (batch is None or batch.b.size == 1) and hint(rows) > 2:
        b, panel = pack_b(plan, b, product, frozen)
    closure = blocked(plan.vectors, product, epilogue_closure(plan.vectors, epilogue), panel)
    cycles = product.cycles(plan.vectors)
    add_gemm_stage(plan, (a, b, c), product, closure, cycles, panel is None, batch, accumulate)


def add_gemm_stage(
    plan: StagePlan,
    arrays: Sequence[ArrayRef],
    product: Gemm,
    closure: BlockedGemm,
    cycles: Size,
    packs_b: bool,
    batch: Batch | None = None,
    accumulate: bool = False,
) -> None:
    """Add the stage that runs an already blocked GEMM, on as many threads as its `cycles` repay.

    `arrays` are a, b, c and any that the closure takes before the epilogue's extras. `packs_b` says
    that a task may pack `b` itself. Tasks are then kept few, as each repeats that work.
    """
    (rows, depth, columns), batch = product.sizes, batch or Batch()
    items, micro = batch.c.size // batch.rounds, product.microkernel_for(plan.vectors)
    num_threads = plan.num_threads(items * cycles)
    parts = select(
        any_of(equal(items % num_threads, 0), less(4 * num_threads, items)), 1, num_threads
    )
    blocks = TaskGrid(rows, columns, rows, columns)
    if plan.bands:
        blocks = plan.bands.grid(columns)
    elif parts != 1:
        # Each thread packs all the columns that it uses, so it splits rows only if they are many.
        by_rows = less(columns, rows)
        strips = parts if packs_b else num_tasks_for(parts)
        blocks = blocks._replace(
            block_rows=select(by_rows, chunk_size(rows, strips, micro.mr), rows),
            block_columns=select(by_rows, columns, chunk_size(columns, strips, micro.nr)),
        )
    body = multiply_task(
        plan.vectors,
        micro.narrow_dtype,
        blocks=closure.closure,
        **blocks.fields(),
        parts=blocks.tasks,
        items=items,
        a_starts=batch.a.offsets(),
        b_starts=batch.b.offsets(),
        c_starts=batch.c.offsets(),
        shift=batch.columns,
        depth=depth,
        accumulate=accumulate,
    )
    plan.add(
        body,
        [*arrays, *plan.extras],
        items * blocks.tasks,
        num_threads,
        closure.scratch,
        batch.rounds,
    )
