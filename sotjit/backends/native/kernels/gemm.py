"""Cuts a matrix product into blocks that fit the caches, and into tasks for threads."""

from __future__ import annotations

from typing import NamedTuple

from sotjit.backends.native.kernels import microkernels, packing
from sotjit.backends.native.kernels.arrays import Array, Strided, line
from sotjit.backends.native.kernels.epilogue import Epilogue, finisher
from sotjit.backends.native.kernels.kernel import (
    Closure,
    Kernel,
    Table,
    ceil_div,
    itemsize,
    kernel,
    lanes,
    round_up,
    staggered,
)
from sotjit.backends.native.kernels.microkernels import TILE_ROWS, panel_width
from sotjit.backends.native.kernels.plan import Frozen, Plan
from sotjit.backends.native.llvm.irbuilder import PTR, Pointer, Register
from sotjit.backends.native.runtime import threads

BLOCK_BYTES = 256 << 10  # A block of `b` stays in half of a small second-level cache.
SMALL_BYTES = 32 << 10  # A `b` of this size stays in the first-level cache, packed or not.
BLOCK_DEPTH = 512
BLOCK_ROWS = 4 * TILE_ROWS
PACKED_ROWS, PACKED_DEPTH = 8 * TILE_ROWS, 128  # A block of an `a` that is packed.
FEW_ROWS = 16  # Packing `b` does not pay for so few rows of `a`.
UNPACKED_DEPTH, UNPACKED_COLUMNS = 64, 512  # A block of a `b` that is read in place.
THIN_DEPTH = 4096  # Summing block by block keeps long sums accurate.
THIN_COLUMNS = 4096


class Product(NamedTuple):
    """The layouts of `c = a @ b`. Each of the three indices may run over several axes."""

    a_rows: Strided
    a_steps: Strided
    b_steps: Strided
    b_columns: Strided
    c_rows: Strided  # The columns of `c` are adjacent.

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.a_rows.size, self.a_steps.size, self.b_columns.size

    def cycles(self, dtype: str) -> float:
        rows, depth, columns = self.sizes
        return (rows + 3) * (depth + 4) * columns / (2 * lanes(dtype))


class Blocked(NamedTuple):
    """A closure of `multiply_blocks`, and the elements of scratch that it needs."""

    closure: Closure
    scratch: int


def _index(name: str, layout: Strided, block: int) -> dict[str, Table | int]:
    """The fields of an index. If it is evenly spaced, one block's table serves all blocks."""
    step = layout.step
    table = (layout if step is None else line(block, step)).offsets()
    return {name: table, f"{name}_shift": step or 0, f"{name}_advance": step is None}


def _seek(f: Kernel, name: str, start: Register) -> tuple[Register, Pointer]:
    """The offset of a block of an `_index`, and the table of offsets within the block."""
    return start * f[f"{name}_shift"], f.table(name) + start * f[f"{name}_advance"]


@kernel
def multiply_blocks(f: Kernel) -> None:
    """Compute a range of rows and columns. The result starts at `out[origin + shift]`."""
    (a, b, out, scratch), (extras,) = f.pointers(4), f.pointers(1, PTR)
    first_row, last_row, first_column, last_column, total_depth = f.integers(5)
    accumulate, origin, shift = f.integers(3)
    packed_a = scratch + f["packed_a"]
    for n in f.range(first_column, last_column, f["block_columns"]):
        columns = (last_column - n).at_most(f["block_columns"])
        for k in f.range(0, total_depth, f["block_depth"]):
            depth = (total_depth - k).at_most(f["block_depth"])
            with f.when(packs_b := f["pack_b"].differs(0)):
                down, steps = _seek(f, "b_steps", k)
                across, offsets = _seek(f, "b_columns", n)
                block = b + down + across, scratch, steps, offsets, depth, columns
                f.invoke(f["pack_b"], *block, f["b_panel"])
            in_place = b + k * f["b_step"] + n // f["panel_width"] * f["b_panel"]
            panels = packs_b.select(scratch.value, in_place.value)
            for m in f.range(first_row, last_row, f["block_rows"]):
                rows = (last_row - m).at_most(f["block_rows"])
                (down, a_rows), (across, a_steps) = _seek(f, "a_rows", m), _seek(f, "a_steps", k)
                top, c_rows = _seek(f, "c_rows", m)
                for packs_a in f.either(f["pack_a"].differs(0)):
                    source, tables = a + down + across, (a_rows, a_steps)
                    if packs_a:
                        block = source, packed_a, a_steps, a_rows, depth, rows
                        f.invoke(f["pack_a"], *block, f["a_panel"])
                        source, tables = packed_a, (f.table("strip_rows"), f.table("strip_steps"))
                    f.invoke(
                        f["multiply"],
                        *(source, panels, out + origin + top + shift + n, *tables, c_rows),
                        *(rows, depth, columns, f["b_step"], f["b_panel"], accumulate | k),
                    )
                with f.when(f["finish"].differs(0) & (k + depth).equals(total_depth)):
                    span = shift + n, shift + n + columns
                    f.invoke(f["finish"], out, extras, c_rows, rows, origin + top, *span)


def even_blocks(size: int, limit: int, multiple: int) -> int:
    """The size of equal blocks of about `limit` or less."""
    return round_up(ceil_div(size, ceil_div(size, max(limit, multiple))), multiple)


def _frozen_panel(dtype: str, depth: int) -> int:
    return staggered(depth * panel_width(dtype), dtype)


def _uses_dots(product: Product) -> bool:
    rows, depth, columns = product.sizes
    along_depth = product.a_steps.step == product.b_steps.step == 1
    few = rows <= 2 or (min(rows, columns) <= 4 and depth >= 64)
    return along_depth and few and product.b_columns.step is not None


def _has_plain_rows(product: Product) -> bool:
    return product.b_columns.step == 1 and product.b_steps.step is not None


def blocked(
    dtype: str, product: Product, finish: Closure | None = None, prepacked: bool = False
) -> Blocked:
    """Choose the microkernel, what to pack and the sizes of the blocks."""
    (rows, depth, columns), width = product.sizes, panel_width(dtype)
    capacity = BLOCK_BYTES // itemsize(dtype)
    multiply, pack_a, pack_b = microkernels.multiply_tiles, None, None
    b_step, b_panel = product.b_steps.step, width
    # The long strides of a transposed `a` would evict its own lines from the cache.
    is_transposed = product.a_rows.step == 1 and product.a_steps.step != 1
    if is_transposed and rows > FEW_ROWS and depth > UNPACKED_DEPTH:
        pack_a = packing.pack_rows(dtype, TILE_ROWS)
    block_depth = even_blocks(depth, PACKED_DEPTH if pack_a else BLOCK_DEPTH, 4)
    block_columns = even_blocks(columns, capacity // block_depth, width)
    if prepacked:
        b_step, b_panel = width, _frozen_panel(dtype, depth)
    elif _uses_dots(product):
        multiply, width, b_panel = microkernels.multiply_dots, 1, product.b_columns.step or 0
        block_depth, block_columns = THIN_DEPTH, THIN_COLUMNS
    elif _has_plain_rows(product) and rows == 1:
        multiply = microkernels.multiply_streaming
        block_depth, block_columns = THIN_DEPTH, THIN_COLUMNS
    elif _has_plain_rows(product) and rows <= FEW_ROWS:
        block_depth, block_columns = even_blocks(depth, UNPACKED_DEPTH, 1), UNPACKED_COLUMNS
    elif not _has_plain_rows(product) or depth * (b_step or 0) * itemsize(dtype) > SMALL_BYTES:
        pack_b = packing.packer(dtype, product.b_steps, product.b_columns, width)
        b_step, b_panel = width, staggered(block_depth * width, dtype)
    packed_a = block_columns // width * b_panel if pack_b else 0
    a_panel = TILE_ROWS * block_depth
    block_rows = PACKED_ROWS if pack_a else BLOCK_ROWS
    strips = Strided((block_rows // TILE_ROWS, TILE_ROWS), (a_panel, 1))
    closure = multiply_blocks(
        dtype,
        multiply=multiply(dtype),
        finish=finish,
        **_index("a_rows", product.a_rows, block_rows),
        **_index("a_steps", product.a_steps, block_depth),
        **_index("b_steps", product.b_steps, block_depth),
        **_index("b_columns", product.b_columns, block_columns),
        **_index("c_rows", product.c_rows, block_rows),
        block_rows=block_rows,
        block_depth=block_depth,
        block_columns=block_columns,
        b_step=b_step,
        b_panel=b_panel,
        panel_width=width,
        pack_b=pack_b,
        pack_a=pack_a,
        packed_a=packed_a,
        a_panel=a_panel,
        strip_rows=pack_a and strips.offsets(),
        strip_steps=pack_a and line(block_depth, TILE_ROWS).offsets(),
    )
    return Blocked(closure, packed_a + (block_rows * block_depth if pack_a else 0))


class Batch(NamedTuple):
    """Where each of several products starts. `columns` shifts a result within its rows."""

    a: Strided = line(1)
    b: Strided = line(1)
    c: Strided = line(1)
    columns: int = 0


@kernel
def multiply_task(f: Kernel) -> None:
    operands, scratch, task = f.stage()
    a, b, out = f.operands(operands, 3)
    item, part = task // f["parts"], task % f["parts"]
    bounds = [f.table("bounds")[4 * part + i] for i in range(4)]
    f.invoke(
        f["blocks"],
        *(a + f.table("a_starts")[item], b + f.table("b_starts")[item], out, scratch, operands + 3),
        *(*bounds, f["depth"], f["accumulate"], f.table("c_starts")[item], item * f["shift"]),
    )


@kernel
def pack_task(f: Kernel) -> None:
    source, target = f.operands(f.stage()[0], 2)
    tables = f.table("steps"), f.table("columns")
    f.invoke(f["pack"], source, target, *tables, f["depth"], f["count"], f["panel"])


def _prepack(plan: Plan, product: Product, weight: Frozen) -> Array:
    (_, depth, columns), width = product.sizes, panel_width(plan.dtype)
    panel = _frozen_panel(plan.dtype, depth)

    def fill(once: Plan, source: Array, target: Array) -> None:
        body = pack_task(
            plan.dtype,
            pack=packing.packer(plan.dtype, product.b_steps, product.b_columns, width),
            steps=product.b_steps.offsets(),
            columns=product.b_columns.offsets(),
            depth=depth,
            count=columns,
            panel=panel,
        )
        once.add(body, [source, target], 1, 1)

    form = product.b_steps, product.b_columns
    return plan.packed(weight, form, ceil_div(columns, width) * panel, fill)


def split(size: int, parts: int, multiple: int) -> list[tuple[int, int]]:
    """At most `parts` ranges that cover `size`."""
    length = round_up(ceil_div(size, parts), multiple)
    return [(start, min(start + length, size)) for start in range(0, size, length)]


def add_product(
    plan: Plan,
    arrays: tuple[Array, Array, Array],
    product: Product,
    batch: Batch | None = None,
    epilogue: Epilogue | None = None,
    frozen: Frozen | None = None,
    accumulate: bool = False,
) -> None:
    """Add a stage that multiplies the first two arrays into the third."""
    (a, b, c), (rows, depth, columns), batch = arrays, product.sizes, batch or Batch()
    if frozen and batch.b.size == 1 and rows > 2:
        b = _prepack(plan, product, frozen)
    blocks = blocked(plan.dtype, product, finisher(plan.dtype, epilogue), b is not arrays[1])
    items = batch.c.size
    team = threads.worth(items * product.cycles(plan.dtype))
    parts = 1 if items % team == 0 or items > 4 * team else team
    # Each thread packs all the columns that it uses, so it splits rows only if they are many.
    if rows > columns:
        bounds = [(*span, 0, columns) for span in split(rows, parts, TILE_ROWS)]
    else:
        bounds = [(0, rows, *span) for span in split(columns, parts, panel_width(plan.dtype))]
    body = multiply_task(
        plan.dtype,
        blocks=blocks.closure,
        parts=len(bounds),
        bounds=Table([bound for part in bounds for bound in part]),
        a_starts=batch.a.offsets(),
        b_starts=batch.b.offsets(),
        c_starts=batch.c.offsets(),
        shift=batch.columns,
        depth=depth,
        accumulate=accumulate,
    )
    plan.add(body, [a, b, c, *plan.extras], items * len(bounds), team, blocks.scratch)
