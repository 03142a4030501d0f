"""Copies a block of a matrix into panels, in the order in which the microkernel reads them."""

from __future__ import annotations

from collections.abc import Sequence

from sotjit.backends.native.executable.descriptors import Table
from sotjit.backends.native.kernels.arrays import Strided
from sotjit.backends.native.kernels.kernel import Kernel, Vectors, kernel
from sotjit.backends.native.llvm.irbuilder import INT, Pointer, Register

_ROWS_AHEAD = 8  # The hardware does not prefetch rows that lie pages apart.
_SHUFFLE_BITS = 128  # Shuffles are cheap within this many bits.


def run_length(f: Kernel) -> int:
    """How many consecutive elements of each row `load_transposed` takes."""
    return _SHUFFLE_BITS // f.element.bits


def _concatenate(parts: Sequence[Register]) -> Register:
    if len(parts) == 1:
        return parts[0]
    low, high = _concatenate(parts[: len(parts) // 2]), _concatenate(parts[len(parts) // 2 :])
    return low.shuffle(high, range(2 * low.type.lanes))


def _transpose_squares(f: Kernel, vectors: list[Register]) -> list[Register]:
    """Transpose each square of `run_length` lanes, by rounds of interleaving."""
    run = run_length(f)
    low = [i - i % run + i % run // 2 + i % 2 * f.lanes for i in range(f.lanes)]
    orders = (low, [lane + run // 2 for lane in low])
    for _ in range(run.bit_length() - 1):
        pairs = zip(vectors, vectors[run // 2 :])
        vectors = [first.shuffle(second, order) for first, second in pairs for order in orders]
    return vectors


def load_transposed(f: Kernel, rows: Sequence[Pointer], start: Register | int) -> list[Register]:
    """Vectors of `row[start]`, `row[start + 1]` and so on, with one lane for each row."""
    run = run_length(f)
    pieces = [(row + start).load(run) for row in rows]
    return _transpose_squares(f, [_concatenate(pieces[i::run]) for i in range(run)])


def store_transposed(
    f: Kernel, rows: Sequence[Pointer], start: int, vectors: list[Register]
) -> None:
    """The inverse of `load_transposed`."""
    run, squares = run_length(f), _transpose_squares(f, vectors)
    for i, row in enumerate(rows):
        square, first = squares[i % run], i - i % run
        (row + start).store(square.shuffle(square, range(first, first + run)))


def _parameters(
    f: Kernel, stored: str | None
) -> tuple[Pointer, Pointer, Pointer, Pointer, Register, Register, Register]:
    """Element (k, n) is `source[steps[k] + columns[n]]`. A panel holds `depth` short rows."""
    (source, target), (steps, columns) = f.pointers(2), f.pointers(2, INT)
    depth, count, panel_stride = f.integers(3)
    return f.widening(source, stored), target, steps, columns, depth, count, panel_stride


@kernel
def pack_rows(f: Kernel, width: int, stored: str | None) -> None:
    """For a source with adjacent columns."""
    source, target, steps, columns, depth, count, panel_stride = _parameters(f, stored)
    panels, first = count // width, source + columns[0]
    for k in f.range(0, depth):
        row, slot = first + steps[k], target + k * width
        upcoming = first + steps[(k + _ROWS_AHEAD).at_most(depth - 1)]
        for panel in f.range(0, panels):
            (upcoming + panel * width).prefetch()
            (slot + panel * panel_stride).store((row + panel * width).load(width))
        with f.when(panels * width < count):
            rest = (row + panels * width).load(width, f.first_lanes(count % width, width))
            (slot + panels * panel_stride).store(rest)


@kernel
def pack_columns(f: Kernel, width: int, stored: str | None) -> None:
    """For any source, and quick where `adjacent` says that a column is contiguous."""
    source, target, steps, columns, depth, count, panel_stride = _parameters(f, stored)
    run = run_length(f)
    transposed = f["adjacent"].differs(0).select(depth & -run, 0)
    for n in f.range(0, count, f.lanes):
        starts = [source + columns[(n + lane).at_most(count - 1)] for lane in range(f.lanes)]
        slot, first = target + n // width * panel_stride + n % width, steps[0]
        ahead = first + columns[(n + f.lanes).at_most(count - 1)] - columns[n]
        for k in f.range(0, transposed, run):
            for start in starts:
                (start + (ahead + k)).prefetch()
            for i, vector in enumerate(load_transposed(f, starts, first + k)):
                (slot + (k + i) * width).store(vector)
        for k in f.range(transposed, depth):
            step = steps[k]
            (slot + k * width).store(f.vector([start[step] for start in starts]))


def packer(
    vectors: Vectors, steps: Strided, columns: Strided, width: int, stored: str | None = None
) -> Table:
    if columns.step == 1:
        return pack_rows(vectors, width, stored)
    return pack_columns(vectors, width, stored, adjacent=steps.step == 1)
