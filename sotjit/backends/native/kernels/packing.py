"""Packing: copies a block of a matrix into panels, in the order in which a microkernel reads it.

A panel holds `width` columns, row after row. With a width of 2:

    a b c d      becomes      a b e f | c d g h
    e f g h
"""

from __future__ import annotations

from collections.abc import Sequence

from sotjit.backends.native.executable.descriptors import Table
from sotjit.backends.native.kernels.arrays import Strided
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.llvm.irbuilder import INT, Pointer, Register

_ROWS_AHEAD = 8  # The hardware does not prefetch rows that lie pages apart.
_SHUFFLE_BITS = 128  # Shuffles are cheap within this many bits.


def run_length(f: KernelBuilder) -> int:
    """How many elements fit in 128 bits, which is the side of the squares that are transposed."""
    return _SHUFFLE_BITS // f.element.bits


def _concatenate(parts: Sequence[Register]) -> Register:
    if len(parts) == 1:
        return parts[0]
    low, high = _concatenate(parts[: len(parts) // 2]), _concatenate(parts[len(parts) // 2 :])
    return low.shuffle(high, range(2 * low.type.lanes))


def _transpose_squares(f: KernelBuilder, vectors: list[Register]) -> list[Register]:
    """Transpose `run_length` vectors within each group of that many lanes, by interleaving them."""
    run = run_length(f)
    low = [i - i % run + i % run // 2 + i % 2 * f.lanes for i in range(f.lanes)]
    orders = (low, [lane + run // 2 for lane in low])
    for _ in range(run.bit_length() - 1):
        pairs = zip(vectors, vectors[run // 2 :])
        vectors = [first.shuffle(second, order) for first, second in pairs for order in orders]
    return vectors


def load_transposed(
    f: KernelBuilder, rows: Sequence[Pointer], start: Register | int
) -> list[Register]:
    """Load `run_length` elements from `start` of each row, as vectors with a lane for each row."""
    run = run_length(f)
    pieces = [(row + start).load(run) for row in rows]
    return _transpose_squares(f, [_concatenate(pieces[i::run]) for i in range(run)])


def store_transposed(
    f: KernelBuilder, rows: Sequence[Pointer], start: int, vectors: list[Register]
) -> None:
    """Store `run_length` vectors, which have a lane for each row, from `start` of those rows."""
    run, squares = run_length(f), _transpose_squares(f, vectors)
    for i, row in enumerate(rows):
        square, first = squares[i % run], i - i % run
        (row + start).store(square.shuffle(square, range(first, first + run)))


def _parameters(
    f: KernelBuilder, b_dtype: str | None
) -> tuple[Pointer, Pointer, Pointer, Pointer, Register, Register, Register]:
    """Declare the parameters of a packing kernel.

    Element (k, n) of the block is `source[rows[k] + columns[n]]`, for k below `depth` and n below
    `count`.
    """
    (source, target), (rows, columns) = f.pointers(2), f.pointers(2, INT)
    depth, count, panel_stride = f.integers(3)
    return f.widening(source, b_dtype), target, rows, columns, depth, count, panel_stride


@kernel
def pack_rows(f: KernelBuilder, width: int, b_dtype: str | None) -> None:
    """The packing kernel for a source whose rows are contiguous."""
    source, target, rows, columns, depth, count, panel_stride = _parameters(f, b_dtype)
    panels, first = count // width, source + columns[0]
    for k in f.range(0, depth):
        row, slot = first + rows[k], target + k * width
        upcoming = first + rows[(k + _ROWS_AHEAD).at_most(depth - 1)]
        for panel in f.range(0, panels):
            (upcoming + panel * width).prefetch()
            (slot + panel * panel_stride).store((row + panel * width).load(width))
        with f.when(panels * width < count):
            rest = (row + panels * width).load(width, f.first_lanes(count % width, width))
            (slot + panels * panel_stride).store(rest)


@kernel
def pack_columns(f: KernelBuilder, width: int, b_dtype: str | None) -> None:
    """The packing kernel for any source. If its columns are contiguous, it transposes vectors."""
    source, target, rows, columns, depth, count, panel_stride = _parameters(f, b_dtype)
    run = run_length(f)
    transposed = f["adjacent"].differs(0).select(depth & -run, 0)
    for n in f.range(0, count, f.lanes):
        starts = [source + columns[(n + lane).at_most(count - 1)] for lane in range(f.lanes)]
        slot, first = target + n // width * panel_stride + n % width, rows[0]
        ahead = first + columns[(n + f.lanes).at_most(count - 1)] - columns[n]
        for k in f.range(0, transposed, run):
            for start in starts:
                (start + (ahead + k)).prefetch()
            for i, vector in enumerate(load_transposed(f, starts, first + k)):
                (slot + (k + i) * width).store(vector)
        for k in f.range(transposed, depth):
            offset = rows[k]
            (slot + k * width).store(f.vector([start[offset] for start in starts]))


def packer(
    vectors: Vectors, rows: Strided, columns: Strided, width: int, b_dtype: str | None = None
) -> Table:
    """The closure that packs a matrix with these layouts of rows and columns into panels."""
    if columns.flat_stride == 1:
        return pack_rows(vectors, width, b_dtype)
    return pack_columns(vectors, width, b_dtype, adjacent=rows.flat_stride == 1)
