"""Cuts a matrix product into blocks that fit the caches, and into tasks for threads."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from sotjit.backends.native.executable.descriptors import Address, Table, Word, choice
from sotjit.backends.native.executable.planning import (
    Condition,
    all_of,
    any_of,
    at_most,
    ceil_div,
    equal,
    even_blocks,
    less,
    select,
    smallest,
)
from sotjit.backends.native.kernels import microkernels, packing
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided, line
from sotjit.backends.native.kernels.epilogue import Epilogue, finisher
from sotjit.backends.native.kernels.kernel import Kernel, Vectors, kernel
from sotjit.backends.native.kernels.microkernels import TILE_ROWS, panel_width
from sotjit.backends.native.kernels.plan import StagePlan
from sotjit.backends.native.kernels.tasks import TaskGrid, block_of, parts_for, share
from sotjit.backends.native.llvm.irbuilder import PTR, Pointer, Register
from sotjit.graph.sizes import Size, Sym, hint

BLOCK_BYTES = 256 << 10  # A block of `b` stays in half of a small second-level cache.
SMALL_BYTES = 32 << 10  # A `b` of this size stays in the first-level cache, packed or not.
BLOCK_DEPTH = 512
BLOCK_ROWS = 4 * TILE_ROWS
PACKED_ROWS, PACKED_DEPTH = 8 * TILE_ROWS, 128  # A block of an `a` that is packed.
FEW_ROWS = 16  # Packing `b` does not pay for so few rows of `a`.
# A large `b` is streamed once for up to so many rows, and read in place for up to so many.
STREAMED_ROWS, UNPACKED_ROWS = 8, 96
UNPACKED_DEPTH, UNPACKED_COLUMNS = 64, 512  # A block of a `b` that is read in place.
THIN_DEPTH = 4096  # Summing block by block keeps long sums accurate.
THIN_COLUMNS = 4096


class Gemm(NamedTuple):
    """The layouts of `c = a @ b`. Each of the three indices may run over several axes."""

    a_rows: Strided
    a_steps: Strided
    b_steps: Strided
    b_columns: Strided
    c_rows: Strided  # The columns of `c` are adjacent.
    stored: str | None = None  # The dtype of `b`, if that is narrow.

    @property
    def sizes(self) -> tuple[Size, Size, Size]:
        return self.a_rows.size, self.a_steps.size, self.b_columns.size

    def cycles(self, vectors: Vectors) -> Size:
        rows, depth, columns = self.sizes
        return (rows + 3) * (depth + 4) * columns // (2 * vectors.lanes)


class Blocked(NamedTuple):
    """A closure of `multiply_blocks`, and the elements of scratch that it needs."""

    closure: Address
    scratch: Size


def _index(name: str, layout: Strided, block: Size) -> dict[str, Word]:
    """The fields of an index. If it is evenly spaced, one block's table serves all blocks."""
    step = layout.step
    table = (layout if step is None else line(smallest(block, layout.size), step)).offsets()
    return {name: table, f"{name}_shift": step or 0, f"{name}_advance": step is None}


def _seek(f: Kernel, name: str, start: Register) -> tuple[Register, Pointer]:
    """The offset of a block of an `_index`, and the table of offsets within the block."""
    return start * f[f"{name}_shift"], f.table(name) + start * f[f"{name}_advance"]


@kernel
def multiply_blocks(f: Kernel, stored: str | None) -> None:
    """Compute a range of rows and columns. The result starts at `out[origin + shift]`."""
    (a, b, out, scratch), (extras,) = f.pointers(4), f.pointers(1, PTR)
    first_row, last_row, first_column, last_column, total_depth = f.integers(5)
    accumulate, origin, shift = f.integers(3)
    b, packed_a = f.widening(b, stored), scratch + f["packed_a"]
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


class ProductMethod(NamedTuple):
    """A microkernel, the blocks that it is given, and how it finds the panels of `b`."""

    multiply: Table
    block_depth: Size
    block_columns: Size
    b_step: Size
    b_panel: Size
    width: int
    packs_a: bool = False
    packs_b: bool = False


def block_columns(columns: Size, column_bytes: Size, width: int) -> Size:
    return even_blocks(columns, BLOCK_BYTES // column_bytes, width)


def _methods(
    vectors: Vectors, product: Gemm, panel: Size | None
) -> Iterator[tuple[Condition, ProductMethod]]:
    """The ways to multiply. The first whose condition holds is the one to use."""
    (rows, depth, columns), width, stored = product.sizes, panel_width(vectors), product.stored
    b_step, column_step = product.b_steps.step, product.b_columns.step
    plain_rows = b_step if column_step == 1 else None
    multiply_tiles = microkernels.tiles_for(vectors, columns, stored)
    prepacked, thin = panel is not None, (THIN_DEPTH, THIN_COLUMNS)

    def tiled(condition: Condition, packs_a: bool) -> Iterator[tuple[Condition, ProductMethod]]:
        block_depth = even_blocks(depth, PACKED_DEPTH if packs_a else BLOCK_DEPTH, 4)
        block = block_depth, block_columns(columns, block_depth * vectors.itemsize, width)
        if panel is not None:
            yield condition, ProductMethod(multiply_tiles, *block, width, panel, width, packs_a)
            return
        if plain_rows is not None:
            small = at_most(depth * plain_rows * vectors.itemsize, SMALL_BYTES)
            in_place = ProductMethod(multiply_tiles, *block, plain_rows, width, width, packs_a)
            yield all_of(condition, small), in_place
        tiles, own = (
            microkernels.tiles_for(vectors, columns),
            vectors.staggered(block_depth * width),
        )
        yield condition, ProductMethod(tiles, *block, width, own, width, packs_a, packs_b=True)

    if panel is not None:
        multiply_row = microkernels.multiply_row(vectors, stored)
        yield equal(rows, 1), ProductMethod(multiply_row, *thin, width, panel, width)
    # The long strides of a transposed `a` would evict its own lines from the cache.
    if product.a_rows.step == 1 and product.a_steps.step != 1:
        yield from tiled(all_of(less(FEW_ROWS, rows), less(UNPACKED_DEPTH, depth)), packs_a=True)
    if not prepacked and product.a_steps.step == b_step == 1 and column_step is not None:
        narrow = all_of(at_most(smallest(rows, columns), 4), at_most(64, depth))
        dots = ProductMethod(microkernels.multiply_dots(vectors, stored), *thin, 1, column_step, 1)
        yield any_of(at_most(rows, 2), narrow), dots
    if not prepacked and plain_rows is not None:
        in_place = plain_rows, width, width
        is_large = less(BLOCK_BYTES, depth * columns * vectors.itemsize)
        streams, height = all_of(is_large, at_most(rows, STREAMED_ROWS)), width // vectors.lanes
        for condition, at_once in (equal(rows, 1), 1), (streams, height):
            streaming = microkernels.multiply_streaming(vectors, at_once, stored)
            yield condition, ProductMethod(streaming, *thin, *in_place)
        shallow = even_blocks(depth, UNPACKED_DEPTH, 1), UNPACKED_COLUMNS
        most = select(is_large, UNPACKED_ROWS, FEW_ROWS)
        yield at_most(rows, most), ProductMethod(multiply_tiles, *shallow, *in_place)
    yield from tiled(True, packs_a=False)


def _closure(
    vectors: Vectors, product: Gemm, method: ProductMethod, finish: Table | None
) -> Blocked:
    _, block_depth, block_columns, b_step, b_panel, width, packs_a, packs_b = method
    packed_a = block_columns // width * b_panel if packs_b else 0
    a_panel, block_rows = TILE_ROWS * block_depth, PACKED_ROWS if packs_a else BLOCK_ROWS
    strips = Strided((block_rows // TILE_ROWS, TILE_ROWS), (a_panel, 1))
    b_axes = product.b_steps, product.b_columns
    closure = multiply_blocks(
        vectors,
        product.stored,
        multiply=method.multiply,
        finish=finish,
        **_index("a_rows", product.a_rows, block_rows),
        **_index("a_steps", product.a_steps, block_depth),
        **_index("b_steps", product.b_steps, block_depth if packs_b else 0),
        **_index("b_columns", product.b_columns, block_columns if packs_b else 0),
        **_index("c_rows", product.c_rows, block_rows),
        block_rows=block_rows,
        block_depth=block_depth,
        block_columns=block_columns,
        b_step=b_step,
        b_panel=b_panel,
        panel_width=width,
        pack_b=packing.packer(vectors, *b_axes, width, product.stored) if packs_b else None,
        pack_a=packing.pack_rows(vectors, TILE_ROWS, None) if packs_a else None,
        packed_a=packed_a,
        a_panel=a_panel,
        strip_rows=strips.offsets() if packs_a else None,
        strip_steps=line(block_depth, TILE_ROWS).offsets() if packs_a else None,
    )
    return Blocked(closure, packed_a + (block_rows * block_depth if packs_a else 0))


def blocked(
    vectors: Vectors, product: Gemm, finish: Table | None = None, panel: Size | None = None
) -> Blocked:
    """Choose the microkernel, what to pack and the sizes of the blocks.

    If `b` is packed already, `panel` is the distance between its panels.
    """
    return first_that_holds(vectors, product, _methods(vectors, product, panel), finish)


def first_that_holds(
    vectors: Vectors,
    product: Gemm,
    methods: Iterator[tuple[Condition, ProductMethod]],
    finish: Table | None,
) -> Blocked:
    condition, method = next(each for each in methods if each[0] is not False)
    chosen = _closure(vectors, product, method, finish)
    if not isinstance(condition, Sym):
        return chosen
    other = first_that_holds(vectors, product, methods, finish)
    closure = choice(condition, chosen.closure, other.closure)
    return Blocked(closure, select(condition, chosen.scratch, other.scratch))


class Batch(NamedTuple):
    """Where each of several products starts. `columns` shifts a result within its rows.

    The products may come in `rounds` of equal length, whose results then may overlap.
    """

    a: Strided = line(1)
    b: Strided = line(1)
    c: Strided = line(1)
    columns: Size = 0
    rounds: Size = 1


@kernel
def multiply_task(f: Kernel, stored: str | None) -> None:
    operands, scratch, task = f.stage()
    a, b, out = f.operands(operands, 3)
    b = f.widening(b, stored)
    item, part = task // f["parts"], task % f["parts"]
    bounds, shift = block_of(f, part), item % f["items"] * f["shift"]
    f.invoke(
        f["blocks"],
        *(a + f.table("a_starts")[item], b + f.table("b_starts")[item], out, scratch, operands + 3),
        *(*bounds, f["depth"], f["accumulate"], f.table("c_starts")[item], shift),
    )


@kernel
def pack_task(f: Kernel) -> None:
    source, target = f.operands(f.stage()[0], 2)
    tables = f.table("steps"), f.table("columns")
    f.invoke(f["pack"], source, target, *tables, f["depth"], f["count"], f["panel"])


def in_panels(plan: StagePlan, b: ArrayRef, product: Gemm, frozen: bool) -> tuple[ArrayRef, Size]:
    """All of `b` packed, only once if it is `frozen`, and the distance between its panels."""
    (_, depth, columns), width = product.sizes, panel_width(plan.vectors)
    panel = plan.vectors.staggered(depth * width)

    def fill(once: StagePlan, source: ArrayRef, target: ArrayRef) -> None:
        body = pack_task(
            plan.vectors,
            pack=packing.packer(plan.vectors, product.b_steps, product.b_columns, width),
            steps=product.b_steps.offsets(),
            columns=product.b_columns.offsets(),
            depth=depth,
            count=columns,
            panel=panel,
        )
        once.add(body, [source, target], 1, 1)

    size = ceil_div(columns, width) * panel
    if frozen:
        return plan.packed((product.b_steps, product.b_columns), size, fill), panel
    fill(plan, b, packed := plan.temporary(line(size)))
    return packed, panel


def add_product(
    plan: StagePlan,
    arrays: tuple[ArrayRef, ArrayRef, ArrayRef],
    product: Gemm,
    batch: Batch | None = None,
    epilogue: Epilogue | None = None,
    frozen: bool = False,
    accumulate: bool = False,
) -> None:
    """Add a stage that multiplies the first two arrays into the third."""
    (a, b, c), rows, panel = arrays, product.a_rows.size, None
    if frozen and (batch is None or batch.b.size == 1) and hint(rows) > 2:
        b, panel = in_panels(plan, b, product, frozen)
    closure = blocked(plan.vectors, product, finisher(plan.vectors, epilogue), panel)
    cycles = product.cycles(plan.vectors)
    add_blocked(plan, (a, b, c), product, closure, cycles, panel is None, batch, accumulate)


def add_blocked(
    plan: StagePlan,
    arrays: tuple[ArrayRef, ArrayRef, ArrayRef],
    product: Gemm,
    closure: Blocked,
    cycles: Size,
    packs: bool,
    batch: Batch | None = None,
    accumulate: bool = False,
) -> None:
    """Share a product of so many `cycles` among threads. `packs`: each may have to pack `b`."""
    (a, b, c), (rows, depth, columns), batch = arrays, product.sizes, batch or Batch()
    items = batch.c.size // batch.rounds
    num_threads = plan.num_threads(items * cycles)
    parts = select(
        any_of(equal(items % num_threads, 0), less(4 * num_threads, items)), 1, num_threads
    )
    blocks = TaskGrid(rows, columns, rows, columns)
    if parts != 1:
        # Each thread packs all the columns that it uses, so it splits rows only if they are many.
        by_rows = less(columns, rows)
        strips = parts if packs else parts_for(parts)
        blocks = blocks._replace(
            block_rows=select(by_rows, share(rows, strips, TILE_ROWS), rows),
            block_columns=select(
                by_rows, columns, share(columns, strips, panel_width(plan.vectors))
            ),
        )
    body = multiply_task(
        plan.vectors,
        product.stored,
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
        [a, b, c, *plan.extras],
        items * blocks.tasks,
        num_threads,
        closure.scratch,
        batch.rounds,
    )
