"""The inner loops of GEMMs with int8 or int4 weights, and the code that quantizes for them.

Both operands are quantized in *blocks* of 32 elements along the depth, each with its own scale. A
block's products are summed exactly in int32, then scaled and added to a float32 total.

- The packed weights start with a scale for each row, which is applied to the inputs instead.
- A panel of weights is a sequence of blocks. Each has `nr` bfloat16 scales, and then rows of `nr`
  words, one for each column. Weights are stored unsigned, with a zero point added.
- A row of inputs is a sequence of *records*, one for each block: its integers, its scale, and the
  correction that cancels the weights' zero point in the sums.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence

from sotjit.backends.native.executable.descriptors import Table
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.microkernels.interface import (
    FloatPanel,
    Microkernel,
    groups,
    panel_streams,
    parameters,
    store_rows,
)
from sotjit.backends.native.llvm import halves
from sotjit.backends.native.llvm.dots import WORD, reinterpret
from sotjit.backends.native.llvm.irbuilder import Pointer, Register, Type, Variable
from sotjit.backends.native.tuning import CACHE_LINE_BYTES
from sotjit.graph.sizes import Size
from sotjit.prims.weight_formats import BLOCK, WeightFormat

_BITS = {"int4": 4, "int8": 8, "int16": 16}
_PREFETCH_AHEAD = 256  # Words.
_SMALLEST = 2.0**-100  # Smaller blocks are not scaled up any further, which could overflow.


def record_words(micro: Microkernel) -> int:
    """The words that one block of a row of inputs takes: its integers, scale and correction."""
    return BLOCK // micro.kr + 2


def _weight_words(micro: Microkernel) -> int:
    """The words that the integers of one block of a column of weights take."""
    return BLOCK * _BITS[micro.weight_dtype] // WORD.bits


def _planes(micro: Microkernel) -> int:
    """How many instructions' weights share a word, as weights may be narrower than inputs."""
    return _BITS[micro.input_dtype] // _BITS[micro.weight_dtype]


def _zero_point(micro: Microkernel) -> int:
    """The stored number that means a weight of 0."""
    return 1 << (_BITS[micro.weight_dtype] - 1)


def _place(micro: Microkernel, position: int) -> tuple[int, int]:
    """The word that holds the weight at a position of a block, and its first bit in that word."""
    group, slot = divmod(position, micro.kr)
    word, plane = divmod(group, _planes(micro))
    return word, slot * _BITS[micro.input_dtype] + plane * _BITS[micro.weight_dtype]


def _unpack(micro: Microkernel, words: Register, plane: int) -> Register:
    """One plane of a vector of stored words, as the instruction takes its weights."""
    bits = _BITS[micro.weight_dtype]
    if _planes(micro) > 1:
        mask = (2**bits - 1) * (0x101 if micro.input_dtype == "int8" else 1)
        words = reinterpret((reinterpret(words, "i16") >> plane * bits) & mask, "i32")
    if micro.instruction.is_unsigned:
        return words
    return reinterpret(
        reinterpret(words, f"i{_BITS[micro.input_dtype]}") - _zero_point(micro), "i32"
    )


def _block(panel: Pointer, number: Register, micro: Microkernel) -> tuple[Pointer, Pointer]:
    """Pointers to the scales and to the integers of block `number` of a panel of weights."""
    nr = micro.nr
    start = panel.to(WORD) + number * (nr // 2 + _weight_words(micro) * nr)
    return start.to(Type("i16")), start + nr // 2


def _scales(scales: Pointer, lanes: int) -> Register:
    return halves.widen(scales.load(lanes), "bfloat16", False)


def _larger(x: Register, y: Register) -> Register:
    """The larger of two results of `_magnitude`."""
    return x.intrinsic("smax", y)


def _magnitude(x: Register) -> Register:
    """The bits of `abs(x)` as an integer. These order as the magnitudes do, with NaN largest."""
    return abs(x).cast("bitcast", "i32")


def _rounded(x: Register, low: int, high: int) -> Register:
    """`x` clamped and rounded to a whole number. NaN becomes `low`; its block's scale stays NaN."""
    return x.function.constant(x.type, low).at_least(x).at_most(high).intrinsic("rint")


def _best_scale(f: KernelBuilder, source: Pointer, nr: int, format: WeightFormat) -> Register:
    """Write code that finds the quantization scale of one block, for a vector of columns.

    The element of the largest magnitude is mapped to the negative side, which has one more level.
    If the format offers several `peaks` for it, a weighted least-squares fit chooses among them.
    """
    peak, half = f.variable(f.vector_type), 2 ** (format.bits - 1)
    for k in f.range(0, BLOCK):
        x = (source + k * nr).load(f.lanes)
        peak.set((_magnitude(x) > _magnitude(peak)).select(x, peak))
    if len(format.peaks) == 1:
        return peak / -format.peaks[0]
    unit = 1 / (abs(peak) < _SMALLEST).select(_SMALLEST, peak)
    best, ratio = f.variable(f.vector_type), f.variable(f.vector_type, -1 / half)
    for place in format.peaks:
        along, length = f.variable(f.vector_type), f.variable(f.vector_type)
        for k in f.range(0, BLOCK):
            x = (source + k * nr).load(f.lanes) * unit
            number = _rounded(x * -place, -half, half - 1)
            weighted = number * x * x  # Large weights matter most to a model.
            along.set(weighted.fma(x, along))
            length.set(weighted.fma(number, length))
        fitted = along / length
        ratio.set((fitted * along > best).select(fitted, ratio))
        best.set(best.at_least(fitted * along))
    return (abs(peak) < _SMALLEST).select(peak / -half, ratio * peak)


def pack_panel(f: KernelBuilder, micro: Microkernel, source: FloatPanel, panel: Pointer) -> None:
    """Write code that quantizes a panel of float32 weights, and stores it block by block."""
    (floats, depth, row_scales, format), nr, zero = source, micro.nr, _zero_point(micro)
    for row in f.range(0, depth):
        (floats + row * nr).store((floats + row * nr).load(nr) / row_scales[row])
    for first in f.range(0, depth, BLOCK):
        scales, words = _block(panel, first // BLOCK, micro)
        for column in f.range(0, nr, f.lanes):
            block = floats + first * nr + column
            stored = halves.narrow(_best_scale(f, block, nr, format), "bfloat16", False)
            (scales + column).store(stored)
            scale = halves.widen(stored, "bfloat16", False)
            for start in f.range(0, BLOCK, count := WORD.bits // format.bits):
                word = f.constant(WORD.vector(f.lanes), 0)
                for k in range(count):
                    x = (block + (start + k) * nr).load(f.lanes) / scale
                    number = _rounded(x, -zero, zero - 1).cast("fptosi", "i32")
                    word |= (number + zero) << _place(micro, k)[1]
                (words + start // count * nr + column).store(word)


def dequantize_block(
    f: KernelBuilder, panel: Pointer, column: Register, number: Register, micro: Microkernel
) -> Register:
    """Write code that reads block `number` of one column of a panel, as a vector of floats."""
    (scales, words), nr = _block(panel, number, micro), micro.nr
    rows, shifts = zip(*(_place(micro, k) for k in range(BLOCK)))
    held = f.vector([words[column + row * nr] for row in range(_weight_words(micro))])
    spread = held.shuffle(held, rows) >> f.constant(WORD.vector(BLOCK), shifts)
    numbers = (spread & 2 * _zero_point(micro) - 1) - _zero_point(micro)
    return numbers.cast("sitofp", "float") * _scales(scales + column, 0)


@kernel
def quantize_rows(f: KernelBuilder, micro: Microkernel) -> None:
    """The task that quantizes some rows of float32 inputs into records, one for each block."""
    operands, _, task = f.stage()
    source, scales, target = f.operands(operands, 3)
    bits, depth, size = _BITS[micro.input_dtype], f["depth"], record_words(micro)
    limit = 2 ** (bits - 1) - 1
    excess = _zero_point(micro) if micro.instruction.is_unsigned else 0

    def quantize_block(
        row: Pointer, records: Pointer, block: Register, mask: Register | None
    ) -> None:
        x = (row + block * BLOCK).load(BLOCK, mask) * (scales + block * BLOCK).load(BLOCK, mask)
        record = records + block * size
        peak = _magnitude(x).reduce(_larger).cast("bitcast", "float").at_least(_SMALLEST)
        numbers = (x * (limit / peak)).intrinsic("rint").cast("fptosi", "i32")
        numbers = f.emit(numbers.type, f"freeze {numbers}")  # Of NaN, which the scale passes on.
        narrow = numbers.cast("trunc", f"i{bits}")
        record.to(narrow.type.vector(0)).store(narrow)
        record[size - 2] = peak * (1 / limit)
        record.to(WORD)[size - 1] = numbers.reduce(operator.add) * -excess

    for row in f.range(task * f["rows"] // f["tasks"], (task + 1) * f["rows"] // f["tasks"]):
        start, records = source + f.table("starts")[row], target + row * f["stride"]
        for block in f.range(0, whole := depth // BLOCK):
            quantize_block(start, records, block, None)
        with f.when(whole * BLOCK < depth):
            quantize_block(start, records, whole, f.first_lanes(depth % BLOCK, BLOCK))


def _tile(
    f: KernelBuilder,
    micro: Microkernel,
    rows: Sequence[Pointer],
    panels: Sequence[Pointer],
    blocks: Register,
) -> list[list[Variable]]:
    """Write the products of quantized `rows` with `panels`, over `blocks` blocks of the depth.

    Returns for each row its float32 totals: the vectors of all the panels' columns.
    """
    nr, size, words = micro.nr, record_words(micro), WORD.vector(f.lanes)
    columns = range(0, nr, f.lanes)
    totals = [[f.variable(f.vector_type) for _ in panels for _ in columns] for _ in rows]
    # A prefetch slows several streams down.
    prefetches = len(panels) == 1 and not (len(rows) == 1 and f.vectors.tuning.has_fast_prefetcher)
    for number in f.range(0, blocks):
        records = [row + number * size for row in rows]
        for at, panel in enumerate(panels):
            scales, weights = _block(panel, number, micro)
            sums = [[f.variable(words) for _ in columns] for _ in rows]
            lines = range(0, (_weight_words(micro) + 1) * nr, CACHE_LINE_BYTES // 4)
            for offset in lines if prefetches else ():
                (weights + (_PREFETCH_AHEAD + offset)).prefetch()
            for word, plane in itertools.product(
                range(_weight_words(micro)), range(_planes(micro))
            ):
                stored = [(weights + (word * nr + n)).load(f.lanes) for n in columns]
                factors = [_unpack(micro, each, plane) for each in stored]
                for record, own in zip(records, sums):
                    inputs = record.to(WORD)[word * _planes(micro) + plane].splat(f.lanes)
                    for each, factor in zip(own, factors):
                        each.set_now(micro.instruction.accumulate(each.get(), factor, inputs))
            weight_scales = [_scales(scales + n, f.lanes) for n in columns]
            for record, own, results in zip(records, sums, totals):
                scale, start = record[size - 2], record.to(WORD)[size - 1]
                for each, weight_scale, total in zip(
                    own, weight_scales, results[at * len(columns) :]
                ):
                    exact = (micro.instruction.total(each.get()) + start).cast("sitofp", "float")
                    total.add_product(exact * weight_scale, scale.splat(f.lanes))
    return totals


def gemm(vectors: Vectors, micro: Microkernel, columns: Size) -> Table:
    return multiply_integers(vectors, micro)


@kernel
def multiply_integers(f: KernelBuilder, micro: Microkernel) -> None:
    """The kernel that computes a block of a quantized GEMM in tiles of `mr` by `nr`.

    It always takes the whole depth, counted in quantization blocks, and overwrites `c`.
    """
    block, nr = parameters(f, micro), micro.nr
    for column in f.range(0, block.columns, nr):
        panel = block.b + column // nr * block.panel_stride
        for group, height in groups(f, block.rows, micro.mr):
            rows = [group * height + i for i in range(height)]
            tile = _tile(f, micro, [block.a + block.a_rows[i] for i in rows], [panel], block.depth)
            places = [block.c + block.c_rows[i] + column for i in rows]
            store_rows(f, places, tile, block.columns - column)


@kernel
def gemv(f: KernelBuilder, micro: Microkernel) -> None:
    """The kernel for one quantized row times panels of weights, read several at a time."""
    block, nr = parameters(f, micro), micro.nr
    for numbers, panels in panel_streams(f, micro, block):
        (row,) = _tile(f, micro, [block.a + block.a_rows[0]], panels, block.depth)
        for at, number in zip(range(0, len(row), micro.nr_vectors), numbers):
            place, room = block.c + block.c_rows[0] + number * nr, block.columns - number * nr
            store_rows(f, [place], [row[at : at + micro.nr_vectors]], room)
