"""Converts the inputs of a quantised export's products, which are whole floats, to words.

They need no scale, and their zero point is fixed. But an integer cannot be NaN. So a row with a NaN
gets it as its zero point, and an image with one asks for the plan's fallback.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from sotjit.backends.native.kernels.arrays import ArrayRef, Strided, one_axis
from sotjit.backends.native.kernels.kernel import KernelBuilder, kernel
from sotjit.backends.native.kernels.plan import StagePlan, fail_unless_finite
from sotjit.backends.native.kernels.quantisation import (
    ROUNDER,
    QuantisedImages,
    Quantiser,
    lines_of,
    row_words,
    walk_over,
)
from sotjit.backends.native.kernels.windows import (
    Window,
    channels_last,
    pixels,
    with_adjacent_channels,
)
from sotjit.backends.native.llvm.dots import WORD
from sotjit.backends.native.llvm.irbuilder import INT, Pointer, Register, Variable
from sotjit.graph.sizes import Size, hint


class _Converter(Quantiser):
    """Writes the conversions, and adds up in `total` all that they read, to find any NaN."""

    def __init__(self, f: KernelBuilder) -> None:
        super().__init__(f, None)
        self.zero = f.constant(f.element, self.lowest + 128)
        self.total: Variable = f.variable(f.vector_type)

    def integers(self, x: Register) -> Register:
        """A vector with each number's integer in the low bits of its lane."""
        self.total.set(self.total + x)
        return (x + (self.zero + ROUNDER)).cast("bitcast", "i32")

    def convert_row(self, row: Pointer, words: Pointer) -> None:
        for channel in self.channels():
            integers = self.integers((row + channel).load(self.f.lanes))
            (words.to(self.integer) + channel).store(integers.cast("trunc", self.integer.element))

    def convert_planes(self, line: Pointer, words: Pointer) -> None:
        """Convert a line of pixels whose channels lie in planes, to one plane for each word."""
        f, kr, bits = self.f, self.micro.kr, self.integer.bits
        for word in f.range(0, f["words"]):
            for pixel, mask in f.vector_range(0, f["width"]):
                packed = f.constant(WORD.vector(f.lanes), 0)
                for k in range(kr):  # A word's spare places meet weights of 0.
                    plane = line + (word * kr + k).at_most(f["channels"] - 1) * f["plane"]
                    integers = self.integers((plane + pixel).load(f.lanes, mask))
                    packed |= (integers & 2**bits - 1) << k * bits
                (words.to(WORD) + (word * f["word_plane"] + pixel)).store(packed, mask)


@kernel
def convert_rows(f: KernelBuilder) -> None:
    """`quantisation.quantise_rows` for whole numbers. It writes no scales."""
    (source, _, _, words, _, zeros), (offsets,) = f.pointers(6), f.pointers(1, INT)
    (count,), converter = f.integers(1), _Converter(f)
    for i in f.range(0, count):
        converter.convert_row(source + offsets[i], words + i * f["words"])
        zeros[i] = converter.zero
    with f.when(((abs(converter.total) < math.inf) ^ 1).any()):
        for i in f.range(0, count):
            for channel in f.range(0, f["channels"]):
                zeros[i] = source[offsets[i] + channel].fma(0, zeros[i])


@kernel
def clear_image(f: KernelBuilder) -> None:
    """The task that fills one padded image with zero points."""
    operands, _, image = f.stage()
    (padded, zeros), converter = f.operands(operands, 2), _Converter(f)
    zeros[image] = converter.zero
    converter.fill(padded + image * f["size"], f["size"], converter.zero)


@kernel
def convert_image(f: KernelBuilder, is_planar: bool) -> None:
    """The task that converts one part of an image into its padded copy."""
    operands, _, task = f.stage()
    (x, padded, failed), converter = f.operands(operands, 3), _Converter(f)
    _, first, end = lines_of(f, task)
    for line in f.range(first, end):
        source, target = x + f.table("sources")[line], padded + f.table("targets")[line]
        if is_planar:
            converter.convert_planes(source, target)
            continue
        for pixel in f.range(0, f["width"]):
            converter.convert_row(source + pixel * f["stride"], target + pixel * f["words"])
    fail_unless_finite(f, failed.value, converter.total)


def add_images(
    plan: StagePlan, x: ArrayRef, shape: Sequence[Size], window: Window
) -> QuantisedImages:
    """Add the stages that convert images, and pad them to `shape`.

    With less than a vector of channels, as in a model's input, vectors run along the lines.
    """
    vectors, (images, channels, *spatial) = plan.vectors, x.layout.shape
    words = row_words(vectors, channels)
    if is_planar := hint(channels) < vectors.lanes:
        x = plan.readable(x, x.layout.strides[-1] == 1, Strided.dense(x.layout.shape))
    else:
        x = with_adjacent_channels(plan, x)
    layout = (Strided.dense if is_planar else channels_last)((images, words, *shape[2:]))
    padded, zeros = plan.temporary(layout), plan.temporary(one_axis(images))
    inside = window.interior(padded, Strided.dense((images, words, *spatial)))
    walk, tasks, num_threads = walk_over(plan, x.layout)
    plan.add(clear_image(vectors, size=layout.axes(1).size), [padded, zeros], images, num_threads)
    body = convert_image(
        vectors,
        is_planar,
        **walk,
        targets=pixels(inside.layout).axes(0, -1).offsets(),
        words=words,
        plane=x.layout.strides[1],
        word_plane=layout.strides[1],
    )
    plan.add(body, [x, inside, plan.failed], tasks, num_threads)
    return QuantisedImages(padded, zeros, zeros)  # It has no scales.
