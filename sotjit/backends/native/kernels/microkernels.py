"""The innermost loops of a matrix product, which keep a tile of the result in registers.

All compute `c[c_rows[m] + n] (+)= sum(a[a_rows[m] + a_steps[k]] * b(k, n))`. Tables of offsets
let one kernel serve every layout of `a`, and convolutions without unfolding their input.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sotjit.backends.native.kernels.kernel import Kernel, Vectors, kernel
from sotjit.backends.native.llvm.irbuilder import INT, Pointer, Register

TILE_ROWS = 6
_SHORT_ROWS = 4
_STREAMS = 4
_DOTS = 8


def panel_width(vectors: Vectors) -> int:
    """A tile takes three quarters of the registers; a row of `b` and an element of `a` the rest."""
    return vectors.target.vector_registers // 8 * vectors.lanes


class Block(NamedTuple):
    """The parameters of a microkernel. Panel `p` of `b` starts at `p * b_panel`."""

    a: Pointer
    b: Pointer
    c: Pointer
    a_rows: Pointer
    a_steps: Pointer
    c_rows: Pointer
    rows: Register
    depth: Register
    columns: Register
    b_step: Register
    b_panel: Register
    accumulate: Register


def _block(f: Kernel) -> Block:
    return Block._make([*f.pointers(3), *f.pointers(3, INT), *f.integers(6)])


def _write(
    f: Kernel, block: Block, places: list[Pointer], sums: Sequence[Register], mask: Register | None
) -> None:
    for adding in f.either(block.accumulate.differs(0)):
        # All loads come first, since a short strip repeats its last row.
        totals = [s + p.load(s.type.lanes, mask) if adding else s for p, s in zip(places, sums)]
        for place, total in zip(places, totals):
            place.store(total, mask)


def _strip(f: Kernel, block: Block, first: Register, height: int) -> None:
    rows = [(first + i).at_most(block.rows - 1) for i in range(height)]
    sources = [block.a + block.a_rows[row] for row in rows]
    targets = [block.c + block.c_rows[row] for row in rows]
    width = panel_width(f.kind)

    def tile(b: Pointer, column: Register, vectors: int, mask: Register | None) -> None:
        places = [target + column + j * f.lanes for target in targets for j in range(vectors)]
        sums = [f.variable(f.wide) for _ in places]
        for target in targets:
            (target + column).prefetch()
        for k in f.range(0, block.depth, unroll=1 if vectors == 1 else 2):
            step, row = block.a_steps[k], b + k * block.b_step
            if height < TILE_ROWS:  # Few rows leave little time to wait for `b`.
                (row + 2 * block.b_panel).prefetch()
            factors = [(row + j * f.lanes).load(f.lanes, mask) for j in range(vectors)]
            for i, source in enumerate(sources):
                element = source[step].splat(f.lanes)
                for total, factor in zip(sums[i * vectors :], factors):
                    total.set(element.fma(factor, total))
        if mask is None:
            return _write(f, block, places, sums, None)
        for whole in f.either(column + f.lanes <= block.columns):  # Masked stores can be slow.
            _write(f, block, places, sums, None if whole else mask)

    panels = block.columns // width
    for panel in f.range(0, panels):
        tile(block.b + panel * block.b_panel, panel * width, width // f.lanes, None)
    for column in f.range(panels * width, block.columns, f.lanes):
        mask = f.first_lanes(block.columns - column, f.lanes)
        tile(block.b + panels * block.b_panel + column % width, column, 1, mask)


@kernel
def multiply_tiles(f: Kernel) -> None:
    """The general case."""
    block = _block(f)
    # Four rows take as long as one, so seven or eight rows are best done as two short strips.
    left = block.rows % TILE_ROWS
    short = left.equals(0).select(0, (left <= 2).select(left + TILE_ROWS, left))
    tall = (left > _SHORT_ROWS).select(block.rows, (block.rows - short).at_least(0))
    for first in f.range(0, tall, TILE_ROWS):
        _strip(f, block, first, TILE_ROWS)
    for first in f.range(tall, block.rows, _SHORT_ROWS):
        _strip(f, block, first, _SHORT_ROWS)


def _groups(f: Kernel, count: Register, size: int) -> Iterator[tuple[Register, int]]:
    """Loop over the numbers of groups of `size`, and then over the single items that are left."""
    for group in f.range(0, count // size):
        yield group, size
    for item in f.range(count - count % size, count):
        yield item, 1


@kernel
def multiply_streaming(f: Kernel) -> None:
    """For a vector times a matrix, whose time goes into reading `b`: several whole rows at once."""
    block = _block(f)
    a, c = block.a + block.a_rows[0], block.c + block.c_rows[0]
    with f.when(block.accumulate.equals(0)):
        for n, mask in f.vectors(0, block.columns):
            (c + n).store(f.constant(f.wide, 0), mask)
    for group, count in _groups(f, block.depth, _STREAMS):
        # Rows from different parts of `b` make long streams, which the hardware prefetches well.
        steps = [group + i * (block.depth // count) for i in range(count)]
        elements = [a[block.a_steps[k]].splat(f.lanes) for k in steps]
        rows = [block.b + k * block.b_step for k in steps]
        for n, mask in f.vectors(0, block.columns):
            total = f.constant(f.wide, 0)
            for element, row in zip(elements, rows):
                total = element.fma((row + n).load(f.lanes, mask), total)
            (c + n).store(total + (c + n).load(f.lanes, mask), mask)


@kernel
def multiply_dots(f: Kernel) -> None:
    """For few rows, where both operands are contiguous along k. A panel is one column."""
    block = _block(f)
    for group, count in _groups(f, block.columns, _DOTS):
        n = group * count
        columns = [block.b + (n + i) * block.b_panel for i in range(count)]
        for m in f.range(0, block.rows):
            a = block.a + block.a_rows[m] + block.a_steps[0]
            sums = [f.variable(f.wide) for _ in columns]
            for k, mask in f.vectors(0, block.depth):
                factor = (a + k).load(f.lanes, mask)
                for total, column in zip(sums, columns):
                    total.set(factor.fma((column + k).load(f.lanes, mask), total))
            dots = f.vector([total.reduce(operator.add) for total in sums])
            _write(f, block, [block.c + block.c_rows[m] + n], [dots], None)
