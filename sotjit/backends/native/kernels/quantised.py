"""Products with a matrix of small integers, for which the activations are rounded too.

The matrix starts with the scales of its rows, by which the activations are multiplied instead.
A panel of it is a row of blocks. Each has a scale for each column, and then rows of words
with one for each column. A row of activations is a row of records: a block's words, its scale, and
what to add to its sums for the weights' `excess`.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence

from sotjit.backends.native.kernels import microkernels
from sotjit.backends.native.kernels.kernel import LINE_BYTES, Kernel, Vectors, kernel
from sotjit.backends.native.llvm import halves
from sotjit.backends.native.llvm.dots import WORD, Dot
from sotjit.backends.native.llvm.irbuilder import Pointer, Register, Type, Variable
from sotjit.prims.weight_formats import BLOCK, WeightFormat

TILE_ROWS = 4
_TILE_VECTORS = 2
_AHEAD = 256  # Words.
_SMALLEST = 2.0**-100  # Smaller blocks are not scaled up any further, which could overflow.


def panel_width(vectors: Vectors) -> int:
    return _TILE_VECTORS * vectors.lanes


def record_words(dot: Dot) -> int:
    return dot.activation_bits + 2


def _block(f: Kernel, panel: Pointer, number: Register, dot: Dot) -> tuple[Pointer, Pointer]:
    """The scales and the words of a block of a panel."""
    width = panel_width(f.vectors)
    start = panel.to(WORD) + number * (width // 2 + dot.weight_bits * width)
    return start.to(Type("i16")), start + width // 2


def _scales(scales: Pointer, lanes: int) -> Register:
    return halves.widen(scales.load(lanes), "bfloat16", False)


def _larger(x: Register, y: Register) -> Register:
    """Magnitudes compare as integers, among which NaN is the largest."""
    return x.intrinsic("smax", y)


def _magnitude(x: Register) -> Register:
    return abs(x).cast("bitcast", "i32")


def _rounded(x: Register, low: int, high: int) -> Register:
    """NaN becomes the lowest number. Its block's scale is NaN too."""
    return x.function.constant(x.type, low).at_least(x).at_most(high).intrinsic("rint")


def _best_scale(f: Kernel, source: Pointer, width: int, format: WeightFormat) -> Register:
    """The element of the largest magnitude goes to the negative side, which has one more step."""
    peak, half = f.variable(f.wide), 2 ** (format.bits - 1)
    for k in f.range(0, BLOCK):
        x = (source + k * width).load(f.lanes)
        peak.set((_magnitude(x) > _magnitude(peak)).select(x, peak))
    if len(format.peaks) == 1:
        return peak / -format.peaks[0]
    unit = 1 / (abs(peak) < _SMALLEST).select(_SMALLEST, peak)
    best, step = f.variable(f.wide), f.variable(f.wide, -1 / half)
    for place in format.peaks:
        along, length = f.variable(f.wide), f.variable(f.wide)
        for k in f.range(0, BLOCK):
            x = (source + k * width).load(f.lanes) * unit
            number = _rounded(x * -place, -half, half - 1)
            weighted = number * x * x  # Large weights matter most to a model.
            along.set(weighted.fma(x, along))
            length.set(weighted.fma(number, length))
        fitted = along / length
        step.set((fitted * along > best).select(fitted, step))
        best.set(best.at_least(fitted * along))
    return (abs(peak) < _SMALLEST).select(peak / -half, step * peak)


def encode(
    f: Kernel, source: Pointer, panel: Pointer, depth: Register, format: WeightFormat
) -> None:
    """`source` is a panel of floats, with zeros up to the end of the last block."""
    dot, width = Dot.best(f.vectors.target, format.bits), panel_width(f.vectors)
    for first in f.range(0, depth, BLOCK):
        scales, words = _block(f, panel, first // BLOCK, dot)
        for column in f.range(0, width, f.lanes):
            block = source + first * width + column
            stored = halves.narrow(_best_scale(f, block, width, format), "bfloat16", False)
            (scales + column).store(stored)
            scale = halves.widen(stored, "bfloat16", False)
            for start in f.range(0, BLOCK, count := WORD.bits // format.bits):
                word = f.constant(WORD.vector(f.lanes), 0)
                for k in range(count):
                    x = (block + (start + k) * width).load(f.lanes) / scale
                    number = _rounded(x, -dot.zero, dot.zero - 1).cast("fptosi", "i32")
                    word |= (number + dot.zero) << dot.place(k)[1]
                (words + start // count * width + column).store(word)


def decode(f: Kernel, panel: Pointer, column: Register, number: Register, dot: Dot) -> Register:
    """One block of a column, as a vector of floats."""
    (scales, words), width = _block(f, panel, number, dot), panel_width(f.vectors)
    rows, shifts = zip(*map(dot.place, range(BLOCK)))
    held = f.vector([words[column + row * width] for row in range(dot.weight_bits)])
    spread = held.shuffle(held, rows) >> f.constant(WORD.vector(BLOCK), shifts)
    numbers = (spread & 2 * dot.zero - 1) - dot.zero
    return numbers.cast("sitofp", "float") * _scales(scales + column, 0)


@kernel
def round_rows(f: Kernel, dot: Dot) -> None:
    operands, _, task = f.stage()
    source, scales, target = f.operands(operands, 3)
    limit, depth, size = 2 ** (dot.activation_bits - 1) - 1, f["depth"], record_words(dot)

    def round_block(row: Pointer, records: Pointer, block: Register, mask: Register | None) -> None:
        x = (row + block * BLOCK).load(BLOCK, mask) * (scales + block * BLOCK).load(BLOCK, mask)
        record = records + block * size
        peak = _magnitude(x).reduce(_larger).cast("bitcast", "float").at_least(_SMALLEST)
        numbers = (x * (limit / peak)).intrinsic("rint").cast("fptosi", "i32")
        numbers = f.emit(numbers.type, f"freeze {numbers}")  # Of NaN, which the scale passes on.
        narrow = numbers.cast("trunc", f"i{dot.activation_bits}")
        record.to(narrow.type.vector(0)).store(narrow)
        record[size - 2] = peak * (1 / limit)
        record.to(WORD)[size - 1] = numbers.reduce(operator.add) * -dot.excess

    for row in f.range(task * f["rows"] // f["tasks"], (task + 1) * f["rows"] // f["tasks"]):
        start, records = source + f.table("starts")[row], target + row * f["stride"]
        for block in f.range(0, whole := depth // BLOCK):
            round_block(start, records, block, None)
        with f.when(whole * BLOCK < depth):
            round_block(start, records, whole, f.first_lanes(depth % BLOCK, BLOCK))


def _tile(
    f: Kernel, dot: Dot, rows: Sequence[Pointer], panels: Sequence[Pointer], blocks: Register
) -> list[list[Variable]]:
    """For each row, the vectors of all the panels' columns."""
    width, size, words = panel_width(f.vectors), record_words(dot), WORD.vector(f.lanes)
    columns = range(0, width, f.lanes)
    totals = [[f.variable(f.wide) for _ in panels for _ in columns] for _ in rows]
    for number in f.range(0, blocks):
        records = [row + number * size for row in rows]
        for at, panel in enumerate(panels):
            scales, weights = _block(f, panel, number, dot)
            sums = [[f.variable(words) for _ in columns] for _ in rows]
            lines = range(0, (dot.weight_bits + 1) * width, LINE_BYTES // 4)
            for offset in lines if len(panels) == 1 else ():  # Several would only hold it up.
                (weights + (_AHEAD + offset)).prefetch()
            for word, plane in itertools.product(range(dot.weight_bits), range(dot.planes)):
                stored = [(weights + (word * width + n)).load(f.lanes) for n in columns]
                factors = [dot.plane(each, plane) for each in stored]
                for record, own in zip(records, sums):
                    activations = record.to(WORD)[word * dot.planes + plane].splat(f.lanes)
                    for each, factor in zip(own, factors):
                        each.set_now(dot.add(each.get(), factor, activations))
            steps = [_scales(scales + n, f.lanes) for n in columns]
            for record, own, results in zip(records, sums, totals):
                scale, start = record[size - 2], record.to(WORD)[size - 1]
                for each, step, total in zip(own, steps, results[at * len(columns) :]):
                    exact = (dot.total(each.get()) + start).cast("sitofp", "float")
                    total.add_product(exact * step, scale.splat(f.lanes))
    return totals


@kernel
def multiply_integers(f: Kernel, dot: Dot) -> None:
    """A microkernel whose depth is in blocks, and is always the whole."""
    block, width = microkernels.parameters(f), panel_width(f.vectors)
    for column in f.range(0, block.columns, width):
        panel = block.b + column // width * block.b_panel
        for group, height in microkernels.groups(f, block.rows, TILE_ROWS):
            rows = [group * height + i for i in range(height)]
            tile = _tile(f, dot, [block.a + block.a_rows[i] for i in rows], [panel], block.depth)
            places = [block.c + block.c_rows[i] + column for i in rows]
            microkernels.store_rows(f, places, tile, block.columns - column)


@kernel
def multiply_integer_row(f: Kernel, dot: Dot) -> None:
    """The same for one row, which waits for memory."""
    block, width = microkernels.parameters(f), panel_width(f.vectors)
    for numbers in microkernels.streams(f, (block.columns + width - 1) // width):
        panels = [block.b + number * block.b_panel for number in numbers]
        (row,) = _tile(f, dot, [block.a + block.a_rows[0]], panels, block.depth)
        for at, number in zip(range(0, len(row), _TILE_VECTORS), numbers):
            place, room = block.c + block.c_rows[0] + number * width, block.columns - number * width
            microkernels.store_rows(f, [place], [row[at : at + _TILE_VECTORS]], room)
