"""The operands of an integer GEMM as *words*: 32 bits with the integers of neighbouring channels.

One instruction multiplies two words and adds up their products. A word holds four int8 or two
int16, as the target's instruction needs. A packed weight has the sum of each column, its *total*,
and then its panels.
"""

from __future__ import annotations

from typing import NamedTuple

from sotjit.backends.native.executable.planning import ceil_div, round_up
from sotjit.backends.native.kernels.arrays import ArrayRef, Strided, one_axis
from sotjit.backends.native.kernels.kernel import KernelBuilder, Vectors, kernel
from sotjit.backends.native.kernels.microkernels import table
from sotjit.backends.native.kernels.plan import StagePlan
from sotjit.backends.native.llvm.dots import WORD, reinterpret
from sotjit.backends.native.llvm.irbuilder import Pointer, Register, Type
from sotjit.graph.sizes import Size

FINER = 254  # The steps of a weight's remainder in one step of the weight.
ROUNDER = 1.5 * 2**23  # A float plus this has the nearest integer in its low bits.


def row_words(vectors: Vectors, channels: Size) -> Size:
    """The words that one pixel, or one row of a matrix, takes."""
    return ceil_div(channels, table.for_words(vectors.target).kr)


class WordWriter:
    """Writes the code that stores an input's integers."""

    def __init__(self, f: KernelBuilder) -> None:
        micro = table.for_words(f.vectors.target)
        self.f, self.kr, self.integer = f, micro.kr, Type(f"i{WORD.bits // micro.kr}")
        self.lowest = 0 if micro.instruction.is_unsigned else -128

    def _low_bits(self, rounded: Register) -> Register:
        return rounded.cast("bitcast", "i32").cast("trunc", self.integer.element)

    def store(self, words: Pointer, channel: Register, rounded: Register) -> None:
        """Store a vector of channels, as floats to which `ROUNDER` has been added."""
        (words.to(self.integer) + channel).store(self._low_bits(rounded))

    def fill(self, words: Pointer, count: Register, zero: Register) -> None:
        """Set every integer of `count` words to the zero point."""
        zeros = reinterpret(self._low_bits(zero + ROUNDER).splat(self.f.lanes * self.kr), "i32")
        for at, mask in self.f.vector_range(0, count):
            (words.to(WORD) + at).store(zeros, mask)


class PackedWords(NamedTuple):
    """A packed weight. Its remainders, if it has any, are laid out alike, `plane` further on."""

    totals: ArrayRef
    panels: ArrayRef
    panel: Size  # From one panel to the next.
    plane: Size


@kernel
def pack_words(f: KernelBuilder, is_remainder: bool) -> None:
    """The task that rounds and packs one panel of a weight, and adds up each of its columns.

    A tap's rounding error is carried to the next tap. Neighbouring pixels are alike, so the errors
    then cancel.
    """
    operands, _, panel = f.stage()
    w, totals, panels = f.operands(operands, 3)
    micro = table.for_words(f.vectors.target)
    integer, nr, kr = Type(f"i{WORD.bits // micro.kr}"), micro.nr, micro.kr
    integers = (panels + panel * f["panel"]).to(integer)
    for column in f.range(panel * nr, (panel * nr + nr).at_most(f["columns"])):
        total = f.variable(WORD)
        for channel in f.range(0, f["channels"]):
            source, error = (
                w + (column * f["column_stride"] + channel * f["channel_stride"]),
                f.variable(f.element),
            )
            for tap in f.range(0, f["tap_count"]):
                x = source[f.table("taps")[tap]] + error
                rounded = x.intrinsic("rint").at_most(127)
                error.set(x - rounded)
                number = ((error * FINER).intrinsic("rint") if is_remainder else rounded).cast(
                    "fptosi", "i32"
                )
                number = f.emit(WORD, f"freeze {number}")  # Of NaN, which its scale passes on.
                word = (tap * f["words"] + channel // kr) * nr + column % nr
                integers[word * kr + channel % kr] = number.cast("trunc", integer.element)
                total.set(total + number)
        totals[column] = total.cast("sitofp", "float")


def add_packing(plan: StagePlan, w: Strided, frozen: bool, planes: int = 1) -> PackedWords:
    """Pack a weight with the axes (columns, channels, *taps). A second plane has its remainders."""
    vectors, (columns, channels), taps = plan.vectors, w.shape[:2], w.axes(2)
    nr, words = table.for_words(vectors.target).nr, row_words(vectors, channels)
    panel, first = vectors.padded_stride(taps.size * words * nr), round_up(columns, nr)
    plane = first + ceil_div(columns, nr) * panel

    def fill(once: StagePlan, source: ArrayRef, target: ArrayRef) -> None:
        once.copy(None, target)
        for number in range(planes):
            body = pack_words(
                vectors,
                number == 1,
                columns=columns,
                column_stride=w.strides[0],
                channels=channels,
                channel_stride=w.strides[1],
                taps=taps.offsets(),
                tap_count=taps.size,
                words=words,
                panel=panel,
            )
            places = (target.view(target.layout, number * plane + at) for at in (0, first))
            once.add(body, [source, *places], ceil_div(columns, nr), once.num_threads(w.size))

    if frozen:
        packed = plan.packed(("words", w, planes), planes * plane, fill)
    else:
        fill(plan, plan.operands[1], packed := plan.temporary(one_axis(planes * plane)))
    return PackedWords(packed, packed.view(packed.layout, first), panel, plane)
