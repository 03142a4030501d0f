"""The inner loops of GEMMs that accumulate in floats.

`multiply_tiles` is the general one. The others are for an `a` of one or a few rows, where the time
goes into reading `b`.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence

from sotjit.backends.native.executable.descriptors import Table
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.microkernels.interface import (
    BlockParameters,
    FloatPanel,
    Microkernel,
    panel_streams,
    parameters,
    store_rows,
    streams,
)
from sotjit.backends.native.llvm import arithmetic
from sotjit.backends.native.llvm.irbuilder import Pointer, Register, Type, Variable
from sotjit.graph.sizes import Size

_SHORT_ROWS = 4  # The height of the strips that take the rows left over by whole tiles.
_PREFETCH_AHEAD = 128  # Elements.


def _add_existing(
    block: BlockParameters,
    places: list[Pointer],
    sums: list[Variable],
    masks: Sequence[Register | None],
) -> None:
    """If the call accumulates, add what `c` holds at `places` to `sums`.

    All these loads must precede the stores, because a strip past the last row repeats that row.
    """
    with block.accumulate.function.when(block.accumulate.differs(0)):
        for place, total, mask in zip(places, sums, itertools.cycle(masks)):
            total.set(total + place.load(total.type.lanes, mask))


def _strip(
    f: KernelBuilder,
    micro: Microkernel,
    block: BlockParameters,
    first: Register,
    height: int,
    tail: int,
) -> None:
    """Write the tiles of `height` rows from row `first`, across all columns of the block."""
    rows = [(first + i).at_most(block.rows - 1) for i in range(height)]
    sources = [block.a + block.a_rows[row] for row in rows]
    targets = [block.c + block.c_rows[row] for row in rows]

    def tile(b: Pointer, column: Register, vectors: int, last: Register | None) -> None:
        """Write one tile, `vectors` wide. Its last vector has `last` columns, or all if None."""
        places = [target + column + j * f.lanes for target in targets for j in range(vectors)]
        sums = [f.variable(f.vector_type) for _ in places]
        masks = [None] * (vectors - 1) + [None if last is None else f.first_lanes(last, f.lanes)]
        for target in targets:
            (target + column).prefetch()
        for k in f.range(0, block.depth, unroll=2 if last is None else 1):
            offset, row = block.a_depth[k], b + k * block.ldb
            if height < micro.mr:  # Few rows leave little time to wait for `b`.
                (row + 2 * block.panel_stride).prefetch()
            factors = [(row + j * f.lanes).load(f.lanes, mask) for j, mask in enumerate(masks)]
            for i, source in enumerate(sources):
                element = source[offset].splat(f.lanes)
                for total, factor in zip(sums[i * vectors :], factors):
                    total.set_now(micro.instruction.accumulate(total, factor, element))
        _add_existing(block, places, sums, masks)
        ends = slice(vectors - 1, None, vectors)
        for count, (place, total) in enumerate(zip(places, sums), 1):
            if last is None or count % vectors:
                place.store(total)
        if last is not None:
            for whole in f.either(last >= f.lanes):
                if not whole:
                    f.store_first(places[ends], sums[ends], last)
                    continue
                for place, total in zip(places[ends], sums[ends]):
                    place.store(total)

    panels = block.columns // micro.nr
    for panel in f.range(0, panels):
        tile(block.b + panel * block.panel_stride, panel * micro.nr, micro.nr // f.lanes, None)
    for column in f.range(panels * micro.nr, block.columns, tail * f.lanes):
        last = block.columns - column - (tail - 1) * f.lanes
        tile(block.b + panels * block.panel_stride + column % micro.nr, column, tail, last)


def gemm(vectors: Vectors, micro: Microkernel, columns: Size) -> Table:
    """The closure of the tiled inner loop, for a GEMM with this many columns."""
    left = columns % micro.nr if isinstance(columns, int) else 0
    return multiply_tiles(vectors, micro, max(-(-left // micro.lanes), 1))


@kernel
def multiply_tiles(f: KernelBuilder, micro: Microkernel, tail: int) -> None:
    """The kernel that computes a block of a GEMM in tiles of `mr` rows by `nr` columns.

    The columns after the last whole panel are taken `tail` vectors at a time.
    """
    block = parameters(f, micro)
    # A short strip takes as long for one row as for four, so two of them are best for 7 or 8 rows.
    left = block.rows % micro.mr
    short = left.equals(0).select(
        0, (left <= 2 * _SHORT_ROWS - micro.mr).select(left + micro.mr, left)
    )
    tall = (left > _SHORT_ROWS).select(block.rows, (block.rows - short).at_least(0))
    for first in f.range(0, tall, micro.mr):
        _strip(f, micro, block, first, micro.mr, tail)
    for first in f.range(tall, block.rows, _SHORT_ROWS):
        _strip(f, micro, block, first, _SHORT_ROWS, tail)


@kernel
def multiply_streaming(f: KernelBuilder, micro: Microkernel, height: int) -> None:
    """The kernel for a few rows times a large row-major `b`, which it reads once, in order.

    It takes several whole rows of `b` at once, for `height` rows of `a` at a time.
    """
    block = parameters(f, micro)
    with f.when(block.accumulate.equals(0)):
        for m in f.range(0, block.rows):
            target = block.c + block.c_rows[m]
            for n, mask in f.vector_range(0, block.columns):
                (target + n).store(f.constant(f.vector_type, 0), mask)
    for depths in streams(f, block.depth):
        starts = [block.b + k * block.ldb for k in depths]
        for first in f.range(0, block.rows, height):
            rows = [(first + i).at_most(block.rows - 1) for i in range(height)]
            sources = [block.a + block.a_rows[m] for m in rows]
            elements = [[a[block.a_depth[k]].splat(f.lanes) for k in depths] for a in sources]
            targets = [block.c + block.c_rows[m] for m in rows]
            for n, mask in f.vector_range(0, block.columns):
                factors, totals = [(start + n).load(f.lanes, mask) for start in starts], []
                for start in () if f.vectors.tuning.has_fast_prefetcher else starts:
                    (start + n + 3 * _PREFETCH_AHEAD).prefetch()
                for row, target in zip(elements, targets):
                    total = f.constant(f.vector_type, 0)
                    for element, factor in zip(row, factors):
                        total = element.fma(factor, total)
                    totals.append(total + (target + n).load(f.lanes, mask))
                for target, total in zip(targets, totals):  # Last, as a row may be repeated.
                    (target + n).store(total, mask)


@kernel
def gemv(f: KernelBuilder, micro: Microkernel) -> None:
    """The kernel for one row of `a` times a `b` that is packed in panels."""
    block = parameters(f, micro)
    a, c = block.a + block.a_rows[0], block.c + block.c_rows[0]
    for numbers, starts in panel_streams(f, micro, block):
        sums = [[f.variable(f.vector_type) for _ in range(0, micro.nr, f.lanes)] for _ in numbers]
        for k in f.range(0, block.depth):
            element = a[block.a_depth[k]].splat(f.lanes)
            for start, totals in zip(starts, sums):
                if not f.vectors.tuning.has_fast_prefetcher:
                    (start + k * micro.nr + _PREFETCH_AHEAD).prefetch()
                for j, total in enumerate(totals):
                    factor = (start + k * micro.nr + j * f.lanes).load(f.lanes)
                    total.set_now(micro.instruction.accumulate(total, factor, element))
        for number, totals in zip(numbers, sums):
            place, room = c + number * micro.nr, block.columns - number * micro.nr
            places = [place + j for j in range(0, micro.nr, f.lanes)]
            masks = [f.first_lanes(room - j, f.lanes) for j in range(0, micro.nr, f.lanes)]
            _add_existing(block, places, totals, masks)
            store_rows(f, [place], [totals], room)


@kernel
def multiply_dots(f: KernelBuilder, micro: Microkernel) -> None:
    """The kernel for few rows of `a` times a column-major `b`: a dot product for each result.

    Each column of `b` counts as a panel.
    """
    block = parameters(f, micro)
    for numbers in streams(f, block.columns):
        columns = [block.b + n * block.panel_stride for n in numbers]
        for m in f.range(0, block.rows):
            a = block.a + block.a_rows[m] + block.a_depth[0]
            sums = [f.variable(f.vector_type) for _ in columns]
            for k, mask in f.vector_range(0, block.depth):
                factor = (a + k).load(f.lanes, mask)
                for total, column in zip(sums, columns):
                    total.set(factor.fma((column + k).load(f.lanes, mask), total))
            dots = [f.vector([total.reduce(operator.add)]) for total in sums]
            places = [block.c + block.c_rows[m] + n for n in numbers]
            results = [f.variable(dot.type, dot) for dot in dots]
            _add_existing(block, places, results, [None] * len(places))
            for place, result in zip(places, results):
                place.store(result)


def pack_panel(f: KernelBuilder, micro: Microkernel, source: FloatPanel, panel: Pointer) -> None:
    """Write code that stores a panel of float32 weights in the microkernel's weight dtype."""
    for at in f.range(0, source.depth * micro.nr, f.lanes):
        x = (source.elements + at).load(f.lanes)
        if dtype := micro.narrow_dtype:
            x = arithmetic.cast(x, "float32", dtype, f.vectors.target.converts_halves)
        (panel.to(Type(x.type.element)) + at).store(x)
